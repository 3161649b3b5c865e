"""Fork, exit and Ctrl-C, each in an interpreter of its own."""

import contextlib
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from servers import PATIENCE, run_python

PRELUDE = """
import os, posix, sys, threading, time, tidegate

def build(rate="1000000000/366 days", **options):
    defaults = {"store": sys.argv[1], "name": sys.argv[2], "timeout": 60}
    return tidegate.Limiter(rate, **{**defaults, **options})

def in_children(count, work):
    for _ in range(count):
        if os.fork() == 0:
            work()
            sys.exit()
    assert [os.wait()[1] for _ in range(count)] == [0] * count
"""


def script(source):
    return PRELUDE + textwrap.dedent(source)


@pytest.fixture
def counted(redis_server, name):
    """Runs a script, and returns what Redis then holds."""

    def run(source):
        run_python(script(source), redis_server.url, name)
        return redis_server.count(name)

    return run


@pytest.fixture
def paused(start_redis, name):
    """Runs a script up to its `input("?")`, freezes Redis, and lets it go on."""
    with contextlib.ExitStack() as running:

        def run(source):
            redis, pipe = start_redis(), subprocess.PIPE
            command = [sys.executable, "-u", "-c", script(source), redis.url, name]
            process = running.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe))
            running.callback(process.kill)
            assert process.stdout.read(1) == b"?"
            running.enter_context(redis.frozen())
            process.stdin.write(b"\n")
            process.stdin.flush()
            return process

        yield run


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "del limiter; posix._exit(0)",
        "limiter.close(); posix._exit(0)",
        "os._exit(0)",
        "import ctypes; ctypes.pythonapi.Py_IncRef(ctypes.py_object(limiter))",
        "threading.Thread(target=lambda: [*iter(lambda: limiter.flush(), 0)], daemon=True).start()",
    ],
    ids=["exit", "drop", "close", "os_exit", "leaked", "daemon"],
)
@pytest.mark.parametrize("mode", ["eventual", "leased"])
def test_one_check_is_in_redis_when_the_script_ends(counted, mode, ending):
    source = f"limiter = build(mode={mode!r}, sync_interval=600); limiter.allow('k'); {ending}"
    assert counted(source) == 1


def test_an_unhandled_ctrl_c_flushes_too(redis_server, name):
    source = """
        import ctypes
        limiter = build(sync_interval=600)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(limiter))
        limiter.allow("k")
        raise KeyboardInterrupt
    """
    done = subprocess.run([sys.executable, "-c", script(source), redis_server.url, name])
    assert done.returncode == -signal.SIGINT and redis_server.count(name) == 1


def test_exit_handlers_can_still_check(redis_server, name):
    early = "import atexit; atexit.register(lambda: print(limiter.allow('k')))"
    source = early + script("limiter = build(mode='leased')")
    assert run_python(source, redis_server.url, name) == "True\n"
    assert redis_server.count(name) == 1


@pytest.mark.parametrize("ending", ["", "os._exit(0)"], ids=["exit", "os_exit"])
def test_exit_waits_for_a_frozen_redis_once_for_all_limiters(paused, ending):
    process = paused(f"""
        limiters = [build(name=f"limiter-{{number}}", timeout=3) for number in range(60)]
        input("?")
        assert all(limiter.allow("k") for limiter in limiters)
        print(time.monotonic())
        {ending}
    """)
    started = float(process.stdout.readline())
    assert process.stdout.read() == b""
    # Ending the process takes a moment more, but less than a second wait would.
    assert 3 <= time.monotonic() - started < 2 * 3
    assert process.wait(PATIENCE) == 0


def test_os_exit_keeps_its_status_and_no_other_thread_finds_a_limiter_closed(redis_server, name):
    source = """
        import pickle
        limiter = build(mode="leased")
        assert pickle.loads(pickle.dumps(os._exit)) is os._exit
        try:
            os._exit("not a status")
        except TypeError:
            assert limiter.allow("k")

        def busy():
            while limiter.allow("k"):
                time.sleep(0)
            posix._exit(1)

        # The other thread then asks for the GIL while the limiter closes.
        sys.setswitchinterval(1e-6)
        threading.Thread(target=busy).start()
        os._exit(7)
    """
    done = subprocess.run([sys.executable, "-c", script(source), redis_server.url, name])
    assert done.returncode == 7


@pytest.mark.parametrize("ending", ["", "del limiter; posix._exit(0)"], ids=["exit", "drop"])
def test_a_limiter_from_with_rate_forks_and_flushes_without_the_first(counted, ending):
    source = f"""
        limiter = build("1/366 days", sync_interval=600).with_rate("9/366 days")
        assert limiter.check("k", 2)

        def work():
            assert limiter.allow("k")

        in_children(3, work)
        {ending}
    """
    assert counted(source) == 5


def test_children_do_not_send_their_parents_counts(counted):
    source = """
        limiter = build(sync_interval=600)
        assert limiter.check("k", 3)
        in_children(4, lambda: limiter.allow("k"))
    """
    assert counted(source) == 7


def test_a_thousand_forks_among_busy_threads_lose_and_double_nothing(redis_server, name):
    source = """
        limiter, done, counts = build(sync_interval=0.05, max_keys=1000), threading.Event(), []
        sys.setswitchinterval(0.0002)

        def busy():
            count = 0
            while not done.is_set():
                count += sum(limiter.allow(key) for key in range(20))
                limiter.flush(60)
            counts.append(count)

        def child():
            assert limiter.allow(0)
            limiter.flush(60)
            limiter.close()
            os._exit(0)

        threads = [threading.Thread(target=busy, daemon=True) for _ in range(2)]
        [thread.start() for thread in threads]
        for _ in range(250):
            in_children(4, child)
        done.set()
        [thread.join() for thread in threads]
        print(sum(counts))
    """
    by_threads = int(run_python(script(source), redis_server.url, name))
    assert by_threads > 0 and redis_server.count(name) == by_threads + 1000


def test_a_fork_waits_once_for_a_frozen_redis(paused):
    process = paused("""
        limiters = [build(name=f"limiter-{number}", timeout=0.5) for number in range(20)]
        input("?")
        started = time.monotonic()
        in_children(1, lambda: posix._exit(not all(limiter.allow("k") for limiter in limiters)))
        print(time.monotonic() - started)
    """)
    assert float(process.stdout.readline()) < 20 * 0.5 / 2


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("built", ["at_import", "in_child"])
def test_multiprocessing_children_flush(redis_server, name, tmp_path, method, built):
    source = f"""
        import multiprocessing
        limiter = build(sync_interval=600) if {built == "at_import"} else None

        def late():
            threading.main_thread().join()
            assert limiter.allow("k")

        def work(with_thread):
            global limiter
            limiter = limiter or build(sync_interval=600)
            assert limiter.allow("k")
            if with_thread:
                threading.Thread(target=late).start()

        if __name__ == "__main__":
            for with_thread in (False, True):
                child = multiprocessing.get_context({method!r}).Process(
                    target=work, args=[with_thread])
                child.start()
                child.join()
                assert child.exitcode == 0
    """
    (tmp_path / "main.py").write_text(script(source))
    subprocess.run([sys.executable, tmp_path / "main.py", redis_server.url, name], check=True)
    assert redis_server.count(name) == 3


@pytest.mark.parametrize(
    "call",
    [
        "limiter.allow('k')",
        "limiter.peek('k')",
        "limiter.reset('k')",
        "limiter.charge('k', 1); limiter.flush(600)",
        "tidegate.check_all([(limiter, 'a'), (limiter, 'b')])",
        "local.allow('k'); local.wait('k')",
        "build(name='another', timeout=600)",
    ],
)
def test_blocking_calls_release_the_gil_and_yield_to_ctrl_c(paused, call):
    process = paused(f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        limiter = build(mode="strict", timeout=600)
        local = tidegate.Limiter("1/hour", algorithm="token_bucket")
        input("?")
        # From here the other thread runs only when this one gives up the GIL.
        sys.setswitchinterval(600)
        calling = threading.Event()
        threading.Thread(target=lambda: calling.wait() and print("released")).start()
        try:
            calling.set()
            {call}
        except KeyboardInterrupt:
            posix._exit(42)
    """)
    assert process.stdout.readline() == b"released\n"
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE) == 42
