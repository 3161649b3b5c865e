"""One gunicorn gevent worker with Redis 5 ms away: a `strict` check beside a redis-py `INCR`."""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from distant import distant
from servers import Redis, WebServer

CLIENTS, SECONDS, ROUNDS = 50, 2, 5

APP = """
import os, redis, tidegate

url = os.environ["STORE"]
limiter = tidegate.Limiter("1000000000/day", name="bench", store=url, mode="strict")
client = redis.Redis.from_url(url)

def app(environ, start_response):
    allowed = limiter.allow("k") if environ["PATH_INFO"] == "/tidegate" else client.incr("k")
    start_response("200 OK" if allowed else "429 Too Many Requests", [("Content-Length", "0")])
    return []
"""


async def requests_a_second(port: int, path: str) -> float:
    async def client() -> int:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        served = 0
        while time.monotonic() < end:
            writer.write(f"GET {path} HTTP/1.1\r\nHost: bench\r\n\r\n".encode())
            served += (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
        writer.close()
        return served

    end = time.monotonic() + SECONDS
    return sum(await asyncio.gather(*(client() for _ in range(CLIENTS)))) / SECONDS


def report(folder: str, url: str) -> None:
    Path(folder, "green.py").write_text(APP)
    options = ["--bind", "fd://{fd}", "--worker-class=gevent", "--no-control-socket"]
    server = WebServer(folder, "gunicorn", *options, "green:app", env={"STORE": url})
    try:
        server.get("/tidegate")
        rounds: dict[str, list[float]] = {"/tidegate": [], "/incr": []}
        for path in [*rounds] * ROUNDS:
            rounds[path].append(asyncio.run(requests_a_second(server.port, path)))
    finally:
        server.stop()
    print(f"\n| a gevent worker, {CLIENTS} clients | requests a second |\n|---|--:|")
    for label, path in (("Tidegate, `strict`", "/tidegate"), ("redis-py `INCR`", "/incr")):
        print(f"| {label} | {statistics.median(rounds[path]):,.0f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        redis = Redis(folder)
        try:
            with distant(redis, 0.005) as url:
                report(folder, url)
        finally:
            redis.stop()
