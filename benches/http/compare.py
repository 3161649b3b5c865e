"""Loads each server in turn with wrk, and prints what share of the bare throughput it keeps."""

import argparse
import contextlib
import http.client
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from servers import Redis, free_port, until

CONNECTIONS = 32


@dataclass
class Server:
    framework: str
    variant: str
    title: str
    has_headers: bool
    port: int = 0
    rates: list[float] = field(default_factory=list)


SERVERS = [
    Server("FastAPI", "bare", "none", False),
    Server("FastAPI", "tidegate", "Tidegate, Redis", True),
    Server("FastAPI", "tidegate-quiet", "Tidegate, Redis, no headers", False),
    Server("FastAPI", "slowapi-memory", "slowapi, memory", True),
    Server("FastAPI", "slowapi-redis", "slowapi, Redis", True),
    Server("axum", "bare", "none", False),
    Server("axum", "tidegate", "Tidegate `around`, Redis", True),
    Server("axum", "tidegate-layer", "Tidegate in `Router::layer`, Redis", True),
    Server("axum", "governor", "tower_governor, memory", True),
    Server("axum", "tidegate-quiet", "Tidegate `around`, Redis, no headers", False),
    Server("axum", "governor-quiet", "tower_governor, memory, no headers", False),
]


def on_core(index: int) -> list[str]:
    """A server has the first core to itself, sync thread included. wrk has the last."""
    return ["taskset", "-c", str(sorted(os.sched_getaffinity(0))[index])]


def first_response(port: int) -> http.client.HTTPResponse | None:
    with contextlib.suppress(ConnectionRefusedError):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/", headers={"Connection": "close"})
        return connection.getresponse()
    return None


def start(server: Server, program: list[str], redis: Redis, running: contextlib.ExitStack) -> None:
    server.port = free_port()
    process = subprocess.Popen([*on_core(0), *program, server.variant, str(server.port), redis.url])
    running.enter_context(process)
    running.callback(process.terminate)
    with until(lambda: first_response(server.port), f"{server} to start") as response:
        assert response.status == 200, server
        assert ("X-RateLimit-Remaining" in response.headers) == server.has_headers, server


def load(server: Server, seconds: int) -> float:
    url = f"http://127.0.0.1:{server.port}/"
    wrk = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", url]
    report = subprocess.check_output([*on_core(-1), *wrk], text=True)
    assert "Non-2xx" not in report and "Socket errors" not in report, report
    return float(re.findall(r"Requests/sec:\s+(\S+)", report)[0])


def print_table(servers: list[Server]) -> None:
    print("| server | limiter | requests/s | kept | middle half of rounds |")
    print("|---|---|--:|--:|--:|")
    bare = {server.framework: server.rates for server in servers if server.variant == "bare"}
    for server in servers:
        median, base = statistics.median(server.rates), bare[server.framework]
        ratios = [rate / against for rate, against in zip(server.rates, base, strict=True)]
        low, _, high = statistics.quantiles(ratios, method="inclusive")
        kept = f"{median / statistics.median(base):.3f} | {low:.2f} to {high:.2f}"
        print(f"| {server.framework} | {server.title} | {median:,.0f} | {kept} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("axum_server")
    parser.add_argument("--rounds", type=int, default=50, help="at least 2")
    parser.add_argument("--seconds", type=int, default=1, help="of load on a server in a round")
    parser.add_argument("--only", choices=["FastAPI", "axum"])
    options = parser.parse_args()
    programs = {
        "FastAPI": [sys.executable, str(Path(__file__).with_name("fastapi_server.py"))],
        "axum": [options.axum_server],
    }
    servers = [server for server in SERVERS if options.only in (None, server.framework)]

    with contextlib.ExitStack() as running:
        redis = Redis(running.enter_context(tempfile.TemporaryDirectory()))
        running.callback(redis.stop)
        for server in servers:
            start(server, programs[server.framework], redis, running)
            load(server, 1)
            if server.variant.startswith("tidegate"):
                name = "fastapi" if server.framework == "FastAPI" else server.variant
                assert redis.client.keys(f"tidegate:*:{name}:b:*"), f"{server} does not sync"
        for _ in range(options.rounds):
            for server in random.sample(servers, len(servers)):
                server.rates.append(load(server, options.seconds))
    print_table(servers)


if __name__ == "__main__":
    main()
