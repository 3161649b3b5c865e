"""Every verb that waits lets gevent's other greenlets run."""

import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import PATIENCE, run_python, until

PRELUDE = """
import gevent, os, sys, tidegate
from tidegate.admin import Admin

shared = {"store": sys.argv[1], "name": sys.argv[2]}
"""

APP = """
import os, gevent.event, tidegate

shared = {"store": os.environ["STORE"], "name": "app", "timeout": 60}
limiter = tidegate.Limiter("15/366 days", mode="strict", **shared)
permits = tidegate.InFlight(2, **shared)
entered = []

def app(environ, start_response):
    is_served = True
    if environ["PATH_INFO"] == "/check":
        entered.append(None)
        is_served = limiter.allow("k")
    elif environ["PATH_INFO"] == "/permit":
        with permits.acquire("k", timeout=30) as is_served:
            gevent.sleep(0.05)
    start_response("200 OK" if is_served else "429 Too Many Requests", [])
    return [b"%d" % len(entered)]
"""


def run(source, redis, name):
    return run_python(PRELUDE + textwrap.dedent(source), redis.url, name)


@pytest.mark.parametrize("timeout", [0.4, 60], ids=["brief", "long"])
def test_each_verb_yields_to_the_hub(start_redis, name, timeout):
    source = f"""
        import redis, signal
        shared["timeout"] = {timeout}
        # No verb waits in an outage. With this interval, a call that times out starts none.
        limiter = tidegate.Limiter("100/366 days", mode="strict", sync_interval=600, **shared)
        permits, admin = tidegate.InFlight(9, **shared), Admin(sys.argv[1])
        local = tidegate.Limiter("10/second burst 1")
        while not limiter.stats().connected:
            gevent.sleep(0.005)
        server = redis.Redis.from_url(sys.argv[1]).info()["process_id"]
        for call in '''
            permits.acquire("k").release()
            limiter.allow("k")
            limiter.check("k", 2)
            limiter.peek("k")
            limiter.reserve("k")
            limiter.wait("k")
            limiter.usage("k")
            limiter.block("other", 1)
            limiter.reset("other")
            limiter.charge("k", 1), limiter.flush({timeout})
            tidegate.check_all([(limiter, "a"), (limiter, "b")])
            any(local.wait("k") and other.dead for _ in range(100))
            admin.limiters()
            tidegate.Limiter("1/day", **{{**shared, "name": "another"}})
            limiter.charge("k", 1), limiter.close()
        '''.strip().splitlines():
            # Redis cannot answer until the other greenlet has run.
            os.kill(server, signal.SIGSTOP)
            other = gevent.spawn(os.kill, server, signal.SIGCONT)
            try:
                eval(call.strip())
            except tidegate.StoreError:
                assert {timeout} < 1, "only a brief timeout can pass on a loaded machine"
            assert other.dead, call
    """
    run(source, start_redis(), name)


def test_a_wait_that_is_killed_or_times_out_takes_nothing(redis_server, name):
    source = """
        permits = tidegate.InFlight(1)
        held = permits.acquire("k")
        killed, served = (gevent.spawn(permits.acquire, "k", None) for _ in range(2))
        with gevent.Timeout(0.01, False):
            permits.acquire("k", None)
            raise AssertionError("it was granted")
        killed.kill()
        held.release()
        assert served.get(timeout=60)
        assert gevent.wait(timeout=60), "nothing keeps the hub running"
    """
    run(source, redis_server, name)


def test_a_child_and_its_parent_each_wake_their_own_greenlets(redis_server, name):
    source = """
        limiter = tidegate.Limiter("100/366 days", mode="strict", timeout=60, **shared)
        local = tidegate.Limiter("100/second burst 1")
        waiting = [gevent.spawn(local.wait, "k") for _ in range(20)]
        gevent.sleep(0)
        child = gevent.fork()
        assert all(limiter.allow("k") for _ in range(20))
        assert len(gevent.joinall(waiting, timeout=60)) == 20
        if child == 0:
            os._exit(0)
        assert gevent.os.waitpid(child, 0)[1] == 0
    """
    run(source, redis_server, name)
    assert redis_server.count(name) == 40


@pytest.mark.parametrize("preload", [[], ["--preload"]], ids=["plain", "preload"])
def test_a_gunicorn_worker_serves_others_while_requests_wait(serve, start_redis, tmp_path, preload):
    (tmp_path / "green.py").write_text(APP)
    redis = start_redis()
    options = ["--bind", "fd://{fd}", "--worker-class=gevent", "--no-control-socket", *preload]
    server = serve("gunicorn", *options, "green:app", env={"STORE": redis.url})
    assert server.get()[0] == 200
    with ThreadPoolExecutor(20) as clients:
        with redis.frozen():
            checks = [clients.submit(server.get, "/check") for _ in range(20)]
            until(lambda: server.get()[2] == b"20", "all 20 checks to wait at once")
        assert sorted(check.result(PATIENCE)[0] for check in checks) == [200] * 15 + [429] * 5
        assert [answer[0] for answer in clients.map(server.get, ["/permit"] * 4)] == [200] * 4
