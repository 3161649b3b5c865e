"""`unlimited`, `known_usage`, growing bans, and times as `timedelta`."""

import asyncio
import dataclasses
import pickle
from datetime import timedelta

import pytest
from servers import PATIENCE, until
from tidegate import Decision, InFlight, Limiter, ManualClock, Status


def test_an_unlimited_window_has_no_limit_to_show():
    limiter = Limiter("unlimited/day", clock=ManualClock())
    decision, (status,) = limiter.check("k", 7), limiter.known_usage("k")
    assert decision and (decision.limit, decision.remaining) == (None, None)
    assert pickle.loads(pickle.dumps(decision)) == decision
    assert (status.used, status.remaining, status.rate.limit) == (7, None, None)
    assert status == limiter.usage("k")[0] == Status(limiter.rates[0], 7, None, 0, 86400)
    assert dataclasses.asdict(status)["rate"]["burst"] is None


@pytest.mark.parametrize(
    "text",
    ["100/minute", "10/second burst 20", "5/15 minutes", "9/month from day 17", "unlimited/month"],
)
def test_the_str_of_a_rate_is_its_text(text):
    assert str(Limiter(text).rates[0]) == text


def test_known_usage_hears_of_other_nodes_and_answers_in_an_outage(start_redis):
    redis = start_redis()
    options = {"name": "api", "store": redis.url, "timeout": PATIENCE, "node": "process"}
    with Limiter("100/366 days", **options) as here, Limiter("100/366 days", **options) as there:
        assert there.check("k", 100)
        until(lambda: here.known_usage("k")[0].used == 100, "the news")
        with redis.frozen():
            assert here.check("j", 80) and here.known_usage("j")[0].remaining == 20


def test_a_timedelta_works_wherever_a_time_does():
    minute, clock = timedelta(minutes=1), ManualClock(timedelta(days=1))
    limiter = Limiter(
        "1/second", clock=clock, ban=[minute, 600], timeout=minute, sync_interval=minute
    )
    assert limiter.timeout == 60 and limiter.wait("k", timeout=minute)
    for seconds in (60, 600, 600):
        assert not limiter.check("k") or not limiter.check("k")
        assert limiter.peek("k").retry_after == seconds
        clock.advance(timedelta(seconds=seconds))

    async def twins():
        await limiter.ablock("a", minute)
        await limiter.aflush(minute)
        assert not await limiter.wait_async("a", timeout=timedelta(0))
        assert await InFlight(1, timeout=minute).aacquire("k", minute)

    asyncio.run(twins())
    limiter.block("b", minute)
    limiter.flush(minute)
    assert limiter.peek("b").retry_after == 60 and InFlight(1).acquire("k", minute)
    assert Decision(False, 1, minute, 0, minute, minute).window == 60
    with pytest.raises(ValueError, match="0 or more"):
        limiter.block("b", -minute)
    with pytest.raises(TypeError, match="seconds or a timedelta, not str"):
        limiter.block("b", "1h")
    with pytest.raises(ValueError, match="from 1 to 32"):
        Limiter("1/second", ban=[])
