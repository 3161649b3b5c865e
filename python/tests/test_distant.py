"""Many tasks that await a Redis which is a long round trip away."""

import asyncio
from collections import Counter

import pytest
import uvloop
from distant import distant
from tidegate import Limiter

# Calls that queue for a pool of threads or connections run out of time. Pipelined calls have
# seconds to spare, even on a loaded machine.
ROUND_TRIP, TIMEOUT = 0.5, 6


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_thousand_strict_tasks_are_all_answered_by_redis(run, redis_server, name):
    async def task(key):
        return tuple([(await limiter.acheck(key)).reason for _ in range(3)])

    async def main():
        return Counter(await asyncio.gather(*map(task, range(1000))))

    with (
        distant(redis_server, ROUND_TRIP) as url,
        Limiter("2/366 days", name=name, store=url, mode="strict", timeout=TIMEOUT) as limiter,
    ):
        assert run(main()) == {(None, None, "over_limit"): 1000}
    assert redis_server.count(name) == 2000
