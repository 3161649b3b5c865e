"""Loads each nginx in turn with wrk, and prints what share of the bare throughput it keeps.

Each has one worker, which answers with 43 bytes from memory and refuses nothing. The worker has
the first core to itself, with its sync threads. wrk has the last, and Redis the one before it if
there are more than two; otherwise Redis shares wrk's.
"""

import argparse
import contextlib
import os
import random
import re
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from nginx_server import Nginx
from servers import Redis, until

CONNECTIONS = 64
# The part of limit_req's throughput to keep, with Redis and a second host.
TARGET = 0.95
CORES = sorted(os.sched_getaffinity(0))


@dataclass
class Variant:
    title: str
    module: str = ""
    options: str = ""
    rates: list[float] = field(default_factory=list)
    worker_us: list[float] = field(default_factory=list)
    redis_us: list[float] = field(default_factory=list)

    def configuration(self, name: str) -> str:
        zone = f"{self.module}_req_zone $arg_key zone={name}:32m rate=10r/s {self.options};"
        use = f"{self.module}_req zone={name} burst=20 nodelay;"
        location = f"{use if self.module else ''} SERVE;"
        server = f"server {{ LISTEN; keepalive_requests 100000000; location / {{ {location} }} }}"
        return f"{zone if self.module else ''} {server}"


def threads(pid: int) -> list[Path]:
    return list(Path(f"/proc/{pid}/task").iterdir())


def pin(pid: int, core: int) -> None:
    for thread in threads(pid):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), [core])


def cpu_us(pid: int) -> float:
    return sum(int((it / "schedstat").read_text().split()[0]) for it in threads(pid)) / 1000


def await_rest(pid: int) -> None:
    """Redis goes on syncing and expiring keys after a load, which would slow the next one."""
    before = -float("inf")
    while (now := cpu_us(pid)) - before > 5000:
        before = now
        time.sleep(0.2)


def load(server: Nginx, keys: int, seconds: int) -> tuple[int, float]:
    """How many requests were answered, and how many a second."""
    script = Path(__file__).with_name("keys.lua")
    wrk = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "-s", str(script)]
    wrk += [f"http://127.0.0.1:{server.port}/", "--", str(keys), str(random.getrandbits(30))]
    report = subprocess.check_output(["taskset", "-c", str(CORES[-1]), *wrk], text=True)
    assert "Non-2xx" not in report and "Socket errors" not in report, report
    count, rate = re.findall(r"(\d+) requests in.*Requests/sec:\s+(\S+)", report, re.DOTALL)[0]
    return int(count), float(rate)


def print_table(variants: list[Variant]) -> None:
    print("| limiter | requests/s | kept | middle half of rounds | worker µs | Redis µs |")
    print("|---|--:|--:|--:|--:|--:|")
    for variant in variants:
        ratios = [rate / bare for rate, bare in zip(variant.rates, variants[0].rates, strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        figures = (variant.rates, variant.worker_us, variant.redis_us)
        rate, worker, redis = map(statistics.median, figures)
        print(
            f"| {variant.title} | {rate:,.0f} | {middle:.3f} | {low:.2f} to {high:.2f} "
            f"| {worker:.2f} | {redis:.2f} |"
        )
    print("\nThe last two columns are processor time for each request.")
    _, limit_req, _, with_redis = variants
    ratios = [ours / theirs for ours, theirs in zip(with_redis.rates, limit_req.rates, strict=True)]
    ratio = statistics.median(ratios)
    print(f"With Redis it has {ratio:.3f} of limit_req's throughput. The target is {TARGET}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module")
    parser.add_argument("--keys", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=7, help="at least 2")
    parser.add_argument("--seconds", type=int, default=2, help="of load on a server in a round")
    parser.add_argument("--zone", default="", help="more parameters for the zone on Redis")
    parser.add_argument("--hosts", type=int, default=2, help="on Redis; all but one are idle")
    options = parser.parse_args()

    with contextlib.ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        redis = Redis(folder)
        running.callback(redis.stop)
        redis_pid = redis.client.info()["process_id"]
        pin(redis_pid, CORES[-2 if len(CORES) > 2 else -1])
        variants = [
            Variant("none"),
            Variant("`limit_req`", "limit"),
            Variant("`tidegate_req`, no store", "tidegate"),
            Variant("`tidegate_req`, Redis", "tidegate", f"store={redis.url} {options.zone}"),
        ]
        runs = []
        for number, variant in enumerate(variants):
            http = variant.configuration(f"zone{number}")
            server = Nginx(folder / str(number), f'"{options.module}"', http)
            running.callback(server.stop)
            (worker,) = until(server.start().workers)
            load(server, options.keys, 1)
            pin(worker, CORES[0])
            load(server, options.keys, 2)
            if variant.options:
                until(lambda n=number: next(redis.client.scan_iter(f"*:zone{n}:b:*", 1000), None))
            runs.append((variant, server, worker))
        # The size of the fleet decides how early a node sends its counts.
        other = Variant("", "tidegate", f"{variants[-1].options} node=process")
        for host in range(1, options.hosts):
            http = other.configuration(f"zone{len(variants) - 1}")
            server = Nginx(folder / f"host{host}", f'"{options.module}"', http)
            running.callback(server.stop)
            server.start()

        for _ in range(options.rounds):
            for variant, server, worker in random.sample(runs, len(runs)):
                await_rest(redis_pid)
                before = cpu_us(worker), cpu_us(redis_pid)
                count, rate = load(server, options.keys, options.seconds)
                variant.rates.append(rate)
                variant.worker_us.append((cpu_us(worker) - before[0]) / count)
                variant.redis_us.append((cpu_us(redis_pid) - before[1]) / count)
        outages = sum(server.log().count("outage, limiting") for _, server, _ in runs)
    print_table(variants)
    if outages:
        print(f"These figures are not valid: Redis was starved into {outages} outages.")


if __name__ == "__main__":
    main()
