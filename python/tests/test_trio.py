"""The async verbs under trio, and under anyio on either of its backends."""

import gc
import os

import anyio
import pytest
import trio
from servers import PATIENCE, until
from tidegate import InFlight, Limiter, acheck_all

APP = """
import os, tidegate
from tidegate.asgi import RateLimitMiddleware

async def inner(scope, receive, send):
    assert scope["type"] == "http"
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body"})

shared = {"store": os.environ["STORE"], "name": os.environ["NAME"], "timeout": 60}
limiter = tidegate.Limiter("3/366 days", mode="strict", **shared)
app = RateLimitMiddleware(inner, limiter, in_flight=tidegate.InFlight(2, **shared))
"""

backends = pytest.mark.parametrize("backend", ["asyncio", "trio"])


@backends
def test_every_async_verb(backend, redis_server, name):
    shared = {"name": name, "store": redis_server.url, "timeout": PATIENCE}
    limiter, permits = Limiter("5/366 days", mode="strict", **shared), InFlight(1, **shared)

    async def main():
        assert await limiter.acheck("k") and await limiter.wait_async("k")
        assert await limiter.apeek("k") and await limiter.areserve("k")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(limiter.acheck, "k")
            tasks.start_soon(acheck_all, [(limiter, "k")])
        await limiter.aflush(PATIENCE)
        assert (await limiter.ausage("k"))[0].remaining == 0
        await limiter.areset("k")
        await limiter.ablock("k", 60)
        assert (await limiter.acheck("k")).reason == "blocked"
        async with permits.aacquire("k") as permit:
            assert permit and not await permits.aacquire("k", 0.01)

    with limiter:
        anyio.run(main, backend=backend)


@backends
def test_a_cancelled_wait_takes_nothing_and_the_next_is_served(backend):
    permits, served = InFlight(1), []

    async def wait():
        served.append(await permits.aacquire("k", None))

    async def main():
        held = permits.acquire("k")
        with anyio.move_on_after(0.01) as scope:
            await wait()
        assert scope.cancelled_caught
        with anyio.fail_after(PATIENCE):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(wait)
                await anyio.wait_all_tasks_blocked()
                held.release()

    anyio.run(main, backend=backend)
    assert len(served) == 1 and served[0]


def test_ended_runs_leave_no_descriptor():
    limiter = Limiter("100/second burst 1")

    async def main():
        assert await limiter.wait_async("k") and await limiter.wait_async("k")

    def descriptors():
        gc.collect()
        return len(os.listdir("/dev/fd"))

    trio.run(main)
    before = descriptors()
    for _ in range(10):
        trio.run(main)
    until(lambda: descriptors() <= before, "descriptors to close")


@backends
def test_hypercorn_keeps_a_strict_limit(backend, serve, tmp_path, redis_server, name):
    (tmp_path / "limited.py").write_text(APP)
    options = ["--bind", "fd://{fd}", f"--worker-class={backend}"]
    env = {"STORE": redis_server.url, "NAME": name}
    server = serve("hypercorn", *options, "limited:app", env=env)
    assert [server.get()[0] for _ in range(5)] == [200] * 3 + [429] * 2
