"""Pacing with `wait`: 5,000 tasks in one process, and four processes on one key."""

import asyncio
import multiprocessing
import tempfile
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from servers import Redis
from tidegate import Limiter

RATE = "50/second burst 1"
MODES = ("eventual", "leased", "strict")
SECONDS = 6


async def queue(redis: Redis, **options: Any) -> tuple[float, float]:
    """The percentage of a core used, and the Redis calls for each admission."""

    def read() -> tuple[float, float, int, int]:
        calls = redis.client.info("commandstats").get("cmdstat_evalsha", {}).get("calls", 0)
        return time.process_time(), time.monotonic(), calls, sum(task.done() for task in tasks)

    with Limiter(RATE, name=uuid.uuid4().hex, **options) as limiter:
        tasks = [asyncio.ensure_future(limiter.wait_async("k")) for _ in range(5000)]
        await asyncio.sleep(1)
        before = read()
        await asyncio.sleep(SECONDS / 2)
        cpu, elapsed, calls, admitted = (now - was for now, was in zip(read(), before, strict=True))
        for task in tasks:
            task.cancel()
    return 100 * cpu / elapsed, calls / admitted


def pace(until: int, options: dict[str, Any]) -> list[int]:
    """The Unix second of each admission."""
    seconds = []
    with Limiter(RATE, **options) as limiter:
        while limiter.wait("k") and (now := int(time.time())) < until:
            seconds.append(now)
    return seconds


def report(redis: Redis) -> None:
    print("\n| 5,000 waiters | % of a core, under 3 | Redis calls for each admission, about 1 |")
    print("|---|--:|--:|")
    stores = {"memory": {}, **{mode: {"store": redis.url, "mode": mode} for mode in MODES}}
    for label, options in stores.items():
        percent, calls = asyncio.run(queue(redis, **options))
        print(f"| {label} | {percent:.2f} | {calls:.2f} |", flush=True)

    print("\n| 4 processes | calls in each second, 48 to 51 | by process, an eighth or more |")
    print("|---|---|---|")
    for mode in MODES:
        start = int(time.time()) + 2
        named = {**stores[mode], "name": uuid.uuid4().hex, "node": "process"}
        with ProcessPoolExecutor(4, multiprocessing.get_context("fork")) as pool:
            nodes = list(pool.map(pace, [start + SECONDS] * 4, [named] * 4))
        calls_by_second = [sum(it.count(start + at) for it in nodes) for at in range(SECONDS)]
        calls_by_node = [sum(second >= start for second in it) for it in nodes]
        print(f"| {mode} | {calls_by_second} | {calls_by_node} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        server = Redis(folder)
        try:
            report(server)
        finally:
            server.stop()
