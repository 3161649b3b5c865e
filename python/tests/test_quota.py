"""Reservations, usage, blocks and bans."""

import asyncio
import contextlib
import pickle
import time

import pytest
from servers import PATIENCE, until
from tidegate import Limiter, ManualClock, StoreError, acheck_all, check_all

DAY = 86400
REDIS_MODES = ["eventual", "leased", "strict"]


@pytest.fixture(params=["memory", "shm", *REDIS_MODES])
def build(request, redis_server, name, tmp_path):
    """Each call makes another node."""
    stores = {"memory": {}, "shm": {"store": f"shm://{tmp_path}"}}
    on_redis = {"store": redis_server.url, "mode": request.param, "node": "process"}
    # Two missed syncs start an outage, in which `usage`, `block` and `reset` fail at once.
    store = stores.get(request.param, on_redis | {"sync_interval": 2})
    with contextlib.ExitStack() as built:
        yield lambda rate, **options: built.enter_context(
            Limiter(rate, **{"name": name, "timeout": PATIENCE, **store, **options})
        )


on_shared_stores = pytest.mark.parametrize("build", ["shm", *REDIS_MODES], indirect=True)


def used(limiter, key="k"):
    return limiter.usage(key)[0].used


def test_a_reservation_is_settled_once(build):
    tokens = build("1000/366 days")
    call = tokens.reserve("k", 900)
    assert call and call.decision.name == tokens.name and "allowed=True" in repr(call)
    refused = tokens.reserve("k", 200)
    assert not refused and refused.decision.reason == "over_limit"
    refused.settle(50)
    with pytest.raises(ValueError, match="actual must not be negative"):
        call.settle(-1)
    call.settle(150)
    call.settle(0)
    assert tokens.reserve("k", 10)
    tokens.reserve("k", 40).settle(1000)
    until(lambda: used(tokens) == 1160, "the settlements")


def test_the_async_forms(build):
    async def main():
        call = await tokens.with_rate("2000/366 days").areserve("k", 1500)
        call.settle(1200)
        await tokens.ablock("k", 3600)
        assert not await tokens.areserve("k", 0)
        [status] = await tokens.ausage("k")
        assert status.rate.limit == 1000 and 3500 < status.blocked_for <= 3600

    tokens = build("1000/366 days")
    asyncio.run(main())
    until(lambda: used(tokens) == 1200, "the settlement")
    with pytest.raises(TypeError, match="until it is awaited"):
        bool(tokens.areserve("k"))


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_window"])
def test_settling_after_midnight_gives_the_new_day_nothing(build, algorithm):
    clock = ManualClock(time.time() // DAY * DAY + DAY - 1)
    tokens = build("1000/day", clock=clock, algorithm=algorithm)
    call = tokens.reserve("k", 900)
    clock.advance(2)
    admitted = sum(tokens.check("k", 100).allowed for _ in range(20))
    call.settle(0)
    admitted += sum(tokens.check("k", 100).allowed for _ in range(20))
    assert call and admitted == 10


@on_shared_stores
def test_usage_is_what_another_worker_spent(build):
    here, there = build("1,000,000/366 days"), build("1,000,000/366 days")
    assert here.check("k", 600_000)
    here.flush(PATIENCE)
    until(lambda: there.usage("k")[0].remaining == 400_000, "any credit to go back")


@on_shared_stores
def test_calls_in_flight_that_are_all_told_to_retry_stop_the_fleet_once(build):
    nodes = [build("50/second"), build("50/second")]
    began = time.monotonic()
    for number in range(11):
        nodes[number % 2].block("partner", 2)
    ended = time.monotonic()
    assert all(node.peek("partner").retry_after <= 2.01 for node in nodes)
    assert all(node.wait("partner", timeout=PATIENCE) for node in nodes)
    assert began + 1.9 < time.monotonic() < ended + 20


@on_shared_stores
def test_a_ban_holds_on_a_later_node_until_a_reset(build):
    here = build("2/366 days", ban=3600)
    assert [here.check("k").reason for _ in range(4)] == [None, None, "over_limit", "blocked"]
    here.flush(PATIENCE)
    late = build("2/366 days", ban=3600)
    assert late.check("k").reason == "blocked" and 3500 < late.usage("k")[0].blocked_for <= 3600
    late.reset("k")
    until(lambda: here.peek("k"), "the reset")


def test_refusals_by_check_all_are_counted_and_name_their_limiter(build):
    wide, narrow = Limiter("100/366 days", name="wide"), build("0/366 days")
    both = [(wide, "k"), (narrow, "k")]
    names = {check_all(both).name for _ in range(39)} | {asyncio.run(acheck_all(both)).name}
    assert names == {narrow.name}
    assert (wide.stats().refused, narrow.stats().refused) == (0, 40)
    assert narrow.stats().refused_by_reason["never_fits"] == 40


def test_a_name_is_pickled_and_not_compared():
    named, plain = (Limiter("1/day", name=it, clock=ManualClock()).check("k") for it in ("é", None))
    assert (pickle.loads(pickle.dumps(named)).name, plain.name) == ("é", None)
    assert named == plain and hash(named) == hash(plain)


def test_reset_all_is_for_stores_on_this_host(build):
    limiter = build("1/366 days")
    assert limiter.allow("a")
    limiter.block("b", 60)
    if limiter.store.startswith("redis"):
        with pytest.raises(ValueError, match="only on memory"):
            limiter.reset_all()
    else:
        limiter.reset_all()
        assert limiter.allow("a") and limiter.allow("b")


def test_without_redis_usage_fails_and_a_block_holds_here(start_redis):
    redis = start_redis()
    limiter = Limiter("5/day", name="api", store=redis.url)
    with redis.frozen():
        with pytest.raises(StoreError):
            limiter.usage("k")
        with pytest.raises(StoreError):
            limiter.block("k", 60)
        assert limiter.check("k").reason == "blocked"


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), 367 * DAY])
def test_a_bad_length_is_an_error(seconds):
    with pytest.raises(ValueError, match="must"):
        Limiter("1/day").block("k", seconds)
    with pytest.raises(ValueError, match="ban must"):
        Limiter("1/day", ban=seconds)
