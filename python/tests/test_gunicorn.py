"""Eight real workers keep one limit."""

import contextlib
import os
import signal
import struct

import pytest
from servers import PATIENCE, flood_several_workers, until
from workers import Gunicorn

pytestmark = pytest.mark.parametrize("preload", [False, True], ids=["plain", "preload"])


@pytest.fixture
def gunicorn(tmp_path, name, preload):
    with contextlib.ExitStack() as running:

        def start(rate, **options):
            server = Gunicorn(tmp_path, rate, preload=preload, name=name, **options)
            running.callback(server.stop)
            return server

        yield start


def replace_workers(server):
    old = server.workers()
    for pid in old:
        os.kill(pid, signal.SIGKILL)
    until(lambda: len(server.workers()) == 2 * len(old), "new workers")
    return server.workers()[len(old) :]


def most_announced(redis):
    """The highest use that a notice has told the fleet of. See docs/internals/format.md."""
    posts = redis.client.xrange("tidegate:1:{14}:!news")
    bodies = [next(iter(fields.values())) for _, fields in posts]
    notices = [notice for body in bodies for notice in struct.iter_unpack(">B32xQ16x", body)]
    return max((used for kind, used in notices if kind == 0), default=0)


def test_redis_admits_exactly_the_limit_and_later_workers_refuse(gunicorn, start_redis, preload):
    redis = start_redis()
    server = gunicorn("5/366 days", store=redis.url, timeout=PATIENCE, node="process")
    assert [server.get("/synced")[0] for _ in range(5)] == [200] * 5
    # Asking a worker whether it has heard would make it read the key for itself. A node whose read
    # of the stream is blocked has taken in every post.
    until(lambda: most_announced(redis) == 5, "the notice")
    until(lambda: redis.client.info()["blocked_clients"] == 8 + preload, "every node to hear")
    assert [server.get("/synced")[0] for _ in range(35)] == [429] * 35
    later = replace_workers(server)
    status, _, pid = server.get()
    assert status == 429 and int(pid) in later


@pytest.mark.parametrize("store", ["shm", "strict"])
def test_exact_stores_admit_exactly_the_limit_under_load(gunicorn, redis_server, tmp_path, store):
    options = {
        "shm": {"store": f"shm://{tmp_path}"},
        "strict": {"store": redis_server.url, "mode": "strict", "timeout": PATIENCE},
    }
    server = gunicorn("100/366 days", **options[store])
    statuses = flood_several_workers(lambda _: server.get(), 300)
    assert sorted(statuses) == [200] * 100 + [429] * (len(statuses) - 100)
    replace_workers(server)
    assert server.get()[0] == 429
