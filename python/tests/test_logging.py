"""Warnings reach the `logging` logger `tidegate`. Each test has an interpreter of its own."""

import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest
from hosts import Apache, Uwsgi
from servers import PATIENCE, free_port, until
from test_hosts import host  # noqa: F401

# `tidegate` comes before `logging`, which is the harder order for their fork and exit hooks.
PRELUDE = """
import os, queue, sys, tempfile, threading, time, tidegate

def outage(node=None):
    "Warns from one of the core's threads."
    limiter = tidegate.Limiter("1000/day", name="api", store=DEAD, sync_interval=0.01, node=node)
    limiter.allow("k")
    return limiter

def damage():
    "Warns once, on this thread."
    with tempfile.TemporaryDirectory() as folder:
        options = {"name": "api", "store": f"shm://{folder}", "max_keys": 10}
        tidegate.Limiter("1/day", **options).close()
        for name in os.listdir(folder):
            if name.endswith(".tidegate"):
                with open(os.path.join(folder, name), "r+b") as table:
                    table.truncate(8)
        tidegate.Limiter("1/day", **options).close()

def handle(emit):
    import logging
    handler = logging.Handler()
    handler.handle = emit
    logging.getLogger("tidegate").addHandler(handler)

def show():
    import logging
    logging.basicConfig(stream=sys.stdout, format="%(name)s %(levelname)s %(message)s")
"""
DAMAGE = "its counts start clean"


def script(source):
    return f"DEAD = 'redis://127.0.0.1:{free_port()}'" + PRELUDE + textwrap.dedent(source)


def run(source, *arguments):
    command = [sys.executable, "-W", "ignore", "-c", script(source), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert done.returncode == 0, done.stderr
    return done


def test_an_idle_program_hears_an_outage_start_and_end(start_redis):
    redis = start_redis()
    source = """
        show()
        patient = {"timeout": 60, "sync_interval": 1}
        limiter = tidegate.Limiter("1000/day", name="100%s", store=sys.argv[1], **patient)
        print("ready", flush=True)
        sys.stdin.read()
    """
    command, pipe = [sys.executable, "-c", script(source), redis.url], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        redis.stop()
        assert process.stdout.readline().startswith("tidegate WARNING limiter `100%s`: outage, ")
        redis.start()
        assert any("the outage ended" in line for line in process.stdout)
        assert process.communicate(timeout=PATIENCE)[1] == ""


@pytest.mark.parametrize(
    "setup", ["", "import logging", "handle(lambda record: 1 / 0)"], ids=["none", "bare", "broken"]
)
def test_a_line_that_no_handler_takes_goes_to_standard_error(setup):
    assert re.fullmatch(f"tidegate: .*{DAMAGE}\n", run(f"{setup}\ndamage()").stderr)


def test_a_line_just_before_exit_is_logged_once():
    done = run("show(); sys.setswitchinterval(600); damage()")
    assert re.fullmatch(f"tidegate WARNING .*{DAMAGE}\n", done.stdout) and done.stderr == ""


def test_a_line_during_exit_goes_to_standard_error():
    done = run("""
        show()
        limiter = tidegate.Limiter("1000/day", name="api", store=DEAD)
        limiter.check("k", 12)
    """)
    assert "tidegate: limiter `api`: closed with a cost of 12 unsent" in done.stderr


def test_the_loggers_level_silences_it():
    done = run("import logging; logging.getLogger('tidegate').setLevel('ERROR'); damage()")
    assert done.stderr == ""


def test_the_thread_ends_when_there_is_nothing_to_write():
    run("""
        records = queue.Queue()
        handle(records.put)
        for _ in range(3):
            damage()
            records.get(timeout=60)
            while len(os.listdir("/proc/self/task")) > 1:
                time.sleep(0.005)
    """)


def test_counts_are_synced_through_an_outage_while_the_gil_is_held(start_redis):
    redis = start_redis()
    source = """
        import ctypes
        show()
        patient = {"timeout": 60, "sync_interval": 1}
        limiter = tidegate.Limiter("9/366 days", name="api", store=sys.argv[1], **patient)
        holding_the_gil = ctypes.PyDLL(None)
        holding_the_gil.write(1, b"ready\\n", 6)
        holding_the_gil.getchar()
        limiter.check("k", 7)
        holding_the_gil.getchar()
    """
    command, pipe = [sys.executable, "-c", script(source), redis.url], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as process:
        assert process.stdout.readline() == b"ready\n"
        redis.stop()
        threads = f"cat /proc/{process.pid}/task/*/comm"
        until(lambda: "tidegate-python" in subprocess.getoutput(threads), "a line to wait")
        process.stdin.write(b".")
        redis.start()
        until(lambda: redis.count("api") == 7, "the count to be synced")
        assert b"`api`: outage, " in process.communicate(timeout=PATIENCE)[0]


def test_a_stuck_handler_holds_up_no_caller_fork_or_exit_and_the_excess_is_not_lost():
    done = run("""
        entered = threading.Event()
        handle(lambda record: entered.set() or threading.Event().wait())
        damage()
        assert entered.wait(60)
        for _ in range(1000 + 3):
            damage()
        if os.fork() == 0:
            os._exit(0)
        assert os.wait()[1] == 0
    """)
    assert done.stderr.count(DAMAGE) == 3


def test_a_child_forked_in_an_outage_logs_its_own_lines():
    run("""
        limiter, records = outage("process"), queue.Queue()
        handle(records.put)
        for _ in range(2):
            if os.fork() == 0:
                limiter.allow("k")
                while records.get(timeout=60).process != os.getpid():
                    pass
                sys.exit()
            assert os.wait()[1] == 0
    """)


def test_no_fork_happens_inside_a_handler():
    run("""
        stream, entered, forking = threading.Lock(), threading.Event(), threading.Event()

        def emit(record):
            with stream:
                entered.set()
                forking.wait()

        handle(emit)
        damage()
        assert entered.wait(60)
        # From here the handler goes on only if the fork waits for it.
        sys.setswitchinterval(600)
        os.register_at_fork(before=forking.set)
        if os.fork() == 0:
            os._exit(stream.locked())
        assert os.wait()[1] == 0
    """)


def test_a_multiprocessing_child_logs_its_last_line():
    done = run("""
        import multiprocessing
        show()
        limiter = tidegate.Limiter("1000/day", name="api", store=DEAD, node="process")
        child = multiprocessing.get_context("fork").Process(target=limiter.check, args=["k", 12])
        child.start()
        child.join()
    """)
    assert "tidegate WARNING limiter `api`: closed with a cost of 12 unsent" in done.stdout


def test_a_sub_interpreter_logs_until_it_ends():
    inner = f"import sys; sys.path[:] = {sys.path!r}\n" + script("show(); damage()")
    source = """
        import _testcapi
        for _ in range(3):
            assert _testcapi.run_in_subinterp(sys.argv[1]) == 0
        damage()
    """
    done = run(source, inner)
    assert (done.stdout.count(DAMAGE), done.stderr.count(DAMAGE)) == (3, 1)


APP = """
    import logging
    logging.basicConfig(format="logged by %(process)d in %(name)s: %(message)s")

    def application(environ, start_response):
        damage()
        start_response("200 OK", [])
        return [b"%d" % os.getpid()]
"""


def worker_that_logged(server, path="/"):
    def ask():
        pid = int(server.get(path)[2])
        return re.search(f"logged by {pid} in tidegate: .*{DAMAGE}", server.log()) and pid

    return until(ask, "a worker to log")


@pytest.mark.parametrize("options", ["", "--master --threads 2", "--master --lazy-apps"])
def test_uwsgi_workers_log(host, options):  # noqa: F811
    assert worker_that_logged(host(Uwsgi, *options.split(), source=script(APP)))


def test_uwsgi_replaces_a_worker_after_its_master_has_warned(host, start_redis):  # noqa: F811
    redis = start_redis()
    build = f"limiter = tidegate.Limiter('1/day', name='api', store={redis.url!r}, timeout=60)"
    server = host(Uwsgi, "--master", source=script(APP) + build)
    first = worker_that_logged(server)
    redis.stop()
    until(lambda: "\ntidegate: limiter `api`: outage" in server.log(), "the master's line")
    os.kill(first, signal.SIGKILL)
    until(lambda: "Respawned" in server.log(), "a new worker")
    assert worker_that_logged(server) != first


@pytest.mark.parametrize(
    "config",
    ["", "WSGIDaemonProcess app python-path={folder}\nWSGIProcessGroup app"],
    ids=["embedded", "daemon"],
)
def test_mod_wsgi_applications_log(host, config):  # noqa: F811
    server = host(Apache, config, source=script(APP))
    assert worker_that_logged(server, "/one") and worker_that_logged(server, "/two")
