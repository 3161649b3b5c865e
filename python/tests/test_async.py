"""The async verbs, on asyncio's loop and on uvloop."""

import asyncio
import gc
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop
from servers import PATIENCE, run_python, until
from tidegate import Limiter, ManualClock, StoreError, acheck_all

CALLS = {
    "acheck": lambda limiter: limiter.acheck("k"),
    "apeek": lambda limiter: limiter.apeek("k"),
    "wait_async": lambda limiter: limiter.wait_async("k"),
    "areset": lambda limiter: limiter.areset("k"),
    "aflush": lambda limiter: limiter.aflush(),
    "acheck_all": lambda limiter: acheck_all([(limiter, "k")]),
}


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    return request.param


def strict(redis, name, rate="1000/366 days"):
    return Limiter(rate, name=name, store=redis.url, mode="strict", timeout=PATIENCE)


@pytest.mark.parametrize("verb", CALLS)
def test_a_forgotten_await_raises(verb):
    with pytest.raises(TypeError, match=rf"{verb}\(\) has no truth value until it is awaited"):
        bool(CALLS[verb](Limiter("1/hour")))


@pytest.mark.parametrize("verb", CALLS)
def test_a_ready_answer_needs_no_loop_and_comes_once(verb):
    call = CALLS[verb](Limiter("1/hour"))
    with pytest.raises(StopIteration) as ended:
        call.send(None)
    assert ended.value.value is None if verb in ("areset", "aflush") else ended.value.value.allowed
    with pytest.raises(RuntimeError, match="already awaited"):
        call.send(None)


@pytest.mark.parametrize("tracer", [None, lambda *_: None], ids=["plain", "traced"])
def test_awaited_answers_stay_as_they_were_given(run, tracer):
    limiter = Limiter("10/hour", clock=ManualClock())

    async def main():
        decisions = [await limiter.acheck("k") for _ in range(5)]
        try:
            raise KeyError
        except KeyError:
            decisions += [await limiter.acheck("k") for _ in range(5)]
            assert [it.used for it in await limiter.ausage("k")] == [10]
            assert await limiter.areset("k") is None
        assert [it.remaining for it in decisions] == list(range(9, -1, -1))

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        run(main())
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("mode", ["eventual", "leased", "strict"])
def test_every_verb(run, redis_server, name, mode):
    patient = {"timeout": PATIENCE, "sync_interval": 10}
    limiter = Limiter("5/366 days", name=name, store=redis_server.url, mode=mode, **patient)
    other = Limiter("1/hour", clock=ManualClock())

    async def main():
        assert await limiter.acheck("k", cost=3) and await limiter.wait_async("k")
        assert await limiter.apeek("k") and not await limiter.apeek("k", 2)
        assert not await acheck_all([(other, "k"), (limiter, "k", 2)])
        assert await asyncio.create_task(acheck_all([(other, "k"), (limiter, "k")]))
        assert await limiter.aflush(PATIENCE) is None and redis_server.count(name) == 5
        assert not await limiter.wait_async("k", timeout=1)
        await limiter.areset("k")
        assert await asyncio.wait_for(limiter.acheck("k", 5), PATIENCE)

    with limiter:
        run(main())


def test_a_task_of_a_call_can_be_shown(run):
    async def main():
        task = asyncio.create_task(Limiter("1/hour").acheck("k"))
        assert "pending" in repr(task) and await task and "finished" in repr(task)

    run(main(), debug=True)


def test_several_loops_share_a_limiter(run, redis_server, name):
    async def flood():
        return sum(map(bool, await asyncio.gather(*(limiter.acheck("k") for _ in range(400)))))

    with strict(redis_server, name) as limiter, ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(lambda _: run(flood()), range(4))) == 1000


def test_a_frozen_store_holds_up_nothing_else(run, start_redis, name):
    redis = start_redis()
    limiter, local = strict(redis, name), Limiter("100/second burst 1")

    async def main():
        with redis.frozen():
            waiting, cancelled = (asyncio.create_task(limiter.acheck(key)) for key in "ab")
            assert all([await local.wait_async("k") for _ in range(3)])
            cancelled.cancel()
            with pytest.raises(asyncio.CancelledError):
                await cancelled
            limiter.charge("k", 1)
            with pytest.raises(StoreError):
                await limiter.aflush(0.01)
            assert not waiting.done()
        assert await waiting

    run(main())


def test_waiting_paces_and_does_not_spin(run):
    async def main():
        limiter = Limiter("20/second burst 1")
        started, worked = time.monotonic(), time.thread_time()
        assert all(await asyncio.gather(*(limiter.wait_async("k") for _ in range(7))))
        assert time.monotonic() - started > 0.25 and time.thread_time() - worked < 0.1

    run(main())


def test_a_cancelled_wait_charges_nothing(run):
    limiter = Limiter("1/hour", algorithm="token_bucket")

    async def main():
        assert await limiter.acheck("k")
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(limiter.wait_async("k"), 0.01)
        limiter.reset("k")
        assert await limiter.acheck("k")

    run(main())


def test_closed_loops_leave_no_descriptor(run):
    limiter = Limiter("100/second burst 1")

    async def main():
        assert await limiter.wait_async("k") and await limiter.wait_async("k")

    def descriptors():
        gc.collect()
        return len(os.listdir("/dev/fd"))

    run(main())
    before = descriptors()
    for _ in range(10):
        run(main())
    until(lambda: descriptors() <= before, "descriptors to close")


def test_a_child_runs_its_own_loop_and_not_its_parents_calls(redis_server, name):
    script = """
        import asyncio, os, sys, tidegate
        limiter = tidegate.Limiter(
            "9/366 days", store=sys.argv[1], name=sys.argv[2], mode="strict", timeout=60)

        async def main():
            assert await limiter.acheck("k")
            inherited = limiter.acheck("k")
            if os.fork() == 0:
                assert asyncio.run(limiter.acheck("k"))
                try:
                    inherited.send(None)
                except RuntimeError as error:
                    print(error, flush=True)
                os._exit(0)
            assert await inherited and os.wait()[1] == 0

        asyncio.run(main())
    """
    assert "started before a fork" in run_python(script, redis_server.url, name)
    assert redis_server.count(name) == 3
