"""Times one check from Python, beside the peers, and prints Markdown tables.

Every contender admits every call, on the same keys, in the same loop, whose own cost is included.
Rounds are interleaved, and each figure is the median of its rounds.
"""

import argparse
import asyncio
import itertools
import platform
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import fleet
import limits
import throttled
import tidegate
from servers import Redis
from tidegate.admin import Admin

LIMIT = 4_000_000_000
RATE = f"{LIMIT}/hour"
TWO_RATES = f"{LIMIT}/minute; {LIMIT}/day"
PLAN = f"{LIMIT}/minute; 5,000,000,000/month from day 17"
ROUND_SECONDS = 0.04
KEY_COUNTS = (1, 10_000)

Timer = Callable[[list[str]], float]
"""Seconds taken to check each of these keys."""

names = (f"bench-{number}" for number in itertools.count())


def timer(call: str, **scope: Any) -> Timer:
    def run(keys: list[str]) -> float:
        loop = f"for key in keys:\n if not {call}: raise RuntimeError('refused')"
        # The setup makes the names local, and turns on the collector that timeit turns off.
        setup = "; ".join([*(f"{name} = scope['{name}']" for name in scope), "gc.enable()"])
        given = {"keys": keys, "scope": scope}
        return timeit.timeit(loop, f"import gc; {setup}", number=1, globals=given)

    return run


def ours(verb: str = "allow", rate: str = RATE, **options: Any) -> Timer:
    options = {"algorithm": "fixed_window", "name": next(names), **options}
    return timer(f"limiter.{verb}(key)", limiter=tidegate.Limiter(rate, **options))


def ours_awaited(**options: Any) -> Timer:
    limiter = tidegate.Limiter(RATE, algorithm="fixed_window", name=next(names), **options)

    async def run(keys: list[str]) -> float:
        started = time.perf_counter()
        for key in keys:
            if not await limiter.acheck(key):
                raise RuntimeError("refused")
        return time.perf_counter() - started

    return lambda keys: asyncio.run(run(keys))


def with_limits(url: str) -> Timer:
    limiter = limits.strategies.FixedWindowRateLimiter(limits.storage.storage_from_string(url))
    return timer("limiter.hit(rate, key)", limiter=limiter, rate=limits.parse(RATE))


def with_throttled(store: Any) -> Timer:
    quota = throttled.per_hour(LIMIT)
    limiter = throttled.Throttled(using="fixed_window", quota=quota, store=store)
    return timer("not limiter.limit(key).limited", limiter=limiter)


def measure(timers: dict[str, Timer], key_count: int, rounds: int) -> dict[str, float]:
    """Nanoseconds a call."""
    keys = [f"10.0.{number // 256}.{number % 256}" for number in range(key_count)]
    batches = {}
    for label, run in timers.items():
        warm_up = keys * max(1, 1000 // key_count)
        each = run(warm_up) / len(warm_up)
        batches[label] = (itertools.cycle(keys), int(ROUND_SECONDS / each) + 1)
    samples: dict[str, list[float]] = {label: [] for label in timers}
    for _ in range(rounds):
        for label, run in timers.items():
            cycle, calls = batches[label]
            samples[label].append(run(list(itertools.islice(cycle, calls))) / calls * 1e9)
    return {label: statistics.median(times) for label, times in samples.items()}


def table(
    title: str,
    timers: dict[str, Timer],
    rounds: int,
    key_counts: tuple[int, ...],
    as_cost: bool = False,
) -> None:
    """The first contender is the baseline. Ratios are speed-ups, or with `as_cost` the inverse."""
    results = [measure(timers, count, rounds) for count in key_counts]
    baseline = next(iter(timers))
    ratio, power = ("times as long", -1) if as_cost else ("speed-up", 1)
    heads = [f"ns, {count:,} key{'s' * (count > 1)} | {ratio}" for count in key_counts]
    print(f"\n| {title} | {' | '.join(heads)} |\n|---|{'--:|--:|' * len(heads)}")
    for label in timers:
        cells = [f"{ns[label]:,.0f} | {(ns[baseline] / ns[label]) ** power:,.2f}" for ns in results]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def beside_allow(rounds: int) -> None:
    """Algorithms are the default ones: a bucket for the minute, and a fixed window for the day."""
    minute = f"{LIMIT}/minute"
    timers = {
        "`allow`": ours(rate=minute, algorithm=None),
        "`check`": ours("check", rate=minute, algorithm=None),
        "`allow`, two rates": ours(rate=TWO_RATES, algorithm=None),
    }
    title = "Beside `allow` on a bucket; the target is 2.5 times at most"
    table(title, timers, rounds, KEY_COUNTS, as_cost=True)
    scope = {"limiter": tidegate.Limiter("1/minute; 1/month"), "minute": minute, "both": PLAN}
    timers = {
        "`allow`": timers["`allow`"],
        "`with_rate`, one rate": timer("limiter.with_rate(minute)", **scope),
        "`with_rate`, two rates and a billing day": timer("limiter.with_rate(both)", **scope),
        "the same, and its `allow`": timer("limiter.with_rate(both).allow(key)", **scope),
    }
    table("A limiter from text, made and freed", timers, rounds, (1,), as_cost=True)


def quota_verbs(url: str, rounds: int) -> None:
    """`block` repeats on keys that are blocked already."""
    calls = {
        "`check`": "limiter.check(key, 2)",
        "`reserve`": "limiter.reserve(key, 2)",
        "`reserve` and `settle`": "not limiter.reserve(key, 2).settle(1)",
        "`wait`, with room": "limiter.wait(key, 2)",
        "`usage`": "limiter.usage(key)",
        "`block`": "not limiter.block(key, 60)",
        "`stats`": "limiter.stats()",
    }
    for label, store in (("memory", "memory://"), ("Redis, eventual", url)):
        timers = {
            verb: timer(call, limiter=tidegate.Limiter(RATE, name=next(names), store=store))
            for verb, call in calls.items()
        }
        table(f"Quota verbs, {label}", timers, rounds, (1,), as_cost=True)
    limiter = tidegate.Limiter(RATE, name=next(names), store=url)
    calls = {
        "`status`": "admin.status(name, key)",
        "`block`": "admin.block(name, key)",
        "`override`": "admin.override(name, key, '5/hour')",
        "`controls`": "admin.controls(name)",
        "`top`": "admin.top()",
    }
    timers = {
        verb: timer(call, admin=Admin(url), name=limiter.name) for verb, call in calls.items()
    }
    table("`Admin` on Redis", timers, rounds, (1,), as_cost=True)


def compare(url: str, folder: str, rounds: int) -> None:
    local = {
        "limits, memory": with_limits("memory://"),
        "throttled-py, memory": with_throttled(throttled.MemoryStore({"MAX_SIZE": 100_000})),
        "`allow`, memory": ours(),
        "`allow`, memory, token bucket": ours(algorithm="token_bucket"),
        "`allow`, shm": ours(store=f"shm://{folder}"),
        "`allow`, Redis, eventual": ours(store=url),
        "`check`, memory": ours("check"),
        "`await acheck`, memory": ours_awaited(),
        "`len(key)`, for scale": timer("len(key)"),
    }
    table("Answered in the process", local, rounds, KEY_COUNTS)
    beside_allow(rounds)
    quota_verbs(url, rounds)
    exact = {
        "limits, Redis": with_limits(url),
        "throttled-py, Redis": with_throttled(throttled.RedisStore(server=url)),
        "`allow`, strict": ours(store=url, mode="strict"),
        "`await acheck`, strict": ours_awaited(store=url, mode="strict"),
        "`allow`, leased": ours(store=url, mode="leased"),
    }
    table("Never over the limit", exact, rounds, (1,))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25)
    arguments = parser.parse_args()
    peers = (f"{name} {version(name)}" for name in ("limits", "throttled-py", "redis", "hiredis"))
    print(f"CPython {platform.python_version()}, {', '.join(peers)}; fixed windows unless stated.")
    with tempfile.TemporaryDirectory() as folder:
        redis = Redis(folder)
        try:
            compare(redis.url, folder, arguments.rounds)
            fleet.report(redis.url, Path(folder), runs=min(arguments.rounds, 5))
        finally:
            redis.stop()


if __name__ == "__main__":
    main()
