"""A host's workers on one table, beside one process and beside workers that are each a node."""

import multiprocessing
import os
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from servers import Redis
from tidegate import Limiter

KEYS = 1_000_000
IDLE_SECONDS = 3
Job = Callable[..., Any]


def memory() -> int:
    """This process's bytes, with each shared page divided among its users."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("Pss_A", "Pss_S")))


def serve(pipe: Connection, rate: str, options: dict[str, Any]) -> None:
    before, started = memory(), time.perf_counter()
    with Limiter(rate, timeout=5, **options) as limiter:
        pipe.send((time.perf_counter() - started, before))
        for job, arguments in iter(pipe.recv, None):
            pipe.send(job(limiter, *arguments))


class Worker:
    def __init__(self, rate: str, **options: Any) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.Process(target=serve, args=(theirs, rate, options))
        self.process.start()
        self.build_seconds, self.memory_before = self.pipe.recv()

    def run(self, job: Job, *arguments: Any) -> Any:
        self.pipe.send((job, arguments))
        return self.pipe.recv()


@contextmanager
def workers(urls: list[str], rate: str, **options: Any) -> Iterator[list[Worker]]:
    started = [Worker(rate, store=url, **options) for url in urls]
    try:
        yield started
    finally:
        for worker in started:
            worker.pipe.send(None)
        for worker in started:
            worker.process.join()


def fill(limiter: Limiter, keys: int) -> None:
    for key in range(keys):
        limiter.allow(key)
    limiter.flush(120)


def touch(limiter: Limiter, keys: int) -> int:
    return sum(limiter.peek(key).remaining < 100 for key in range(keys))


def memory_now(_: Limiter) -> int:
    return memory()


def flood(limiter: Limiter, start: float, gap: float, requests: int) -> int:
    admitted = 0
    for number in range(requests):
        if (ahead := start + number * gap - time.monotonic()) > 0:
            time.sleep(ahead)
        admitted += limiter.allow("flooded")
    return admitted


def commands(redis: Redis) -> int:
    return redis.client.info("stats")["total_commands_processed"]


def checks(redis: Redis) -> None:
    print("\n| `allow`, ns | on a host's table | on a private one | ratio |\n|---|--:|--:|--:|")
    for count in (1000, 150_000):
        keys = [f"customer-{number}" for number in range(count)] * (150_000 // count)
        options = {"store": redis.url, "sync_interval": 60}
        with (
            Limiter("1000000/day", name=f"h{count}", node="host", **options) as shared,
            Limiter("1000000/day", name=f"p{count}", node="process", **options) as private,
        ):

            def nanoseconds(allow: Callable[[str], bool], keys: list[str] = keys) -> float:
                started = time.thread_time_ns()
                for key in keys:
                    allow(key)
                return (time.thread_time_ns() - started) / len(keys)

            rounds = [[nanoseconds(it.allow) for it in (shared, private)] for _ in range(31)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {count:,} keys | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |", flush=True)


def time_checks(limiter: Limiter) -> float:
    keys, allow = [f"customer-{number}" for number in range(1000)] * 100, limiter.allow

    def nanoseconds() -> float:
        started = time.thread_time_ns()
        for key in keys:
            allow(key)
        return (time.thread_time_ns() - started) / len(keys)

    return statistics.median(nanoseconds() for _ in range(31))


def give_up_root(limiter: Limiter) -> None:
    os.setuid(65_534)
    # The new user's table has none of the keys.
    while limiter.stats().keys:
        time.sleep(0.01)


def changed_user(redis: Redis) -> None:
    if os.getuid() != 0:
        print("\nOnly root can time the checks of a process that changes user.")
        return
    with workers([redis.url], "1000000/day", name=uuid.uuid4().hex, sync_interval=60) as [worker]:
        before = worker.run(time_checks)
        worker.run(give_up_root)
        after = worker.run(time_checks)
    print(f"\n`allow` takes {before:.0f} ns, and {after:.0f} ns after a change of user.")


def footprint(redis: Redis) -> None:
    print(f"\n| {KEYS:,} keys | MB | connections | idle commands a second |\n|---|--:|--:|--:|")
    for label, count, node in (("one process", 1, "process"), ("16 workers", 16, "host")):
        redis.client.flushall()
        options = {"name": uuid.uuid4().hex, "node": node}
        with workers([redis.url] * count, "100/day", **options) as team:
            team[0].run(fill, KEYS)
            for worker in team[1:]:
                worker.run(touch, KEYS // 10)
            grown = sum(worker.run(memory_now) - worker.memory_before for worker in team)
            before = commands(redis)
            time.sleep(IDLE_SECONDS)
            idle = (commands(redis) - before - 1) / IDLE_SECONDS
            connections = redis.client.info("clients")["connected_clients"] - 1
            print(f"| {label} | {grown / 1e6:.0f} | {connections} | {idle:.0f} |", flush=True)
            if node == "host":
                new_worker(redis, options)


def new_worker(redis: Redis, options: dict[str, Any]) -> None:
    before = redis.client.info("stats")["total_connections_received"]
    with workers([redis.url] * 9, "100/day", **options) as new:
        took = statistics.median(worker.build_seconds for worker in new)
        known = new[0].run(touch, KEYS)
        dialled = redis.client.info("stats")["total_connections_received"] - before
    print(
        f"\nA new worker takes {took * 1e3:.1f} ms, knows {known:,} keys and dials {dialled} times."
    )


def excess(redis: Redis) -> None:
    print("\n| `1000/hour` at 50,000 a second | median excess | worst |\n|---|--:|--:|")
    # Another spelling of the URL stands for another host.
    hosts = [redis.url, redis.url.replace("127.0.0.1", "localhost")]
    for label, each, node in (
        ("2 processes", 1, "process"),
        ("2 hosts of 8 workers", 8, "host"),
        ("16 processes", 8, "process"),
    ):
        runs = []
        for _ in range(9):
            with workers(hosts * each, "1000/hour", name=uuid.uuid4().hex, node=node) as team:
                start, gap = time.monotonic() + 0.3, len(team) / 50_000
                for place, worker in enumerate(team):
                    arguments = (start + place / 50_000, gap, 5000 // len(team))
                    worker.pipe.send((flood, arguments))
                runs.append(sum(worker.pipe.recv() for worker in team) / 1000 - 1)
        print(f"| {label} | {statistics.median(runs):.1%} | {max(runs):.1%} |", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        redis = Redis(folder)
        try:
            for measure in (excess, footprint, checks, changed_user):
                measure(redis)
        finally:
            redis.stop()


if __name__ == "__main__":
    main()
