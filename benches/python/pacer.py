"""The pacer beside pyrate-limiter and aiolimiter.

Arguments choose among `speed`, `queues`, `tidegate` and `pyrate`. All but the first are the trials
of examples/python/pacer, on Redis; the last two show how much of an allowance each library uses.
With `distant` as well, Redis is 20 ms away.
"""

import asyncio
import contextlib
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import demo
import httpx2
import pyrate_limiter as pyrate
import redis
import tidegate
from aiolimiter import AsyncLimiter
from distant import distant
from servers import Redis

CALLS = range(2000)


class PyrateTransport(httpx2.AsyncBaseTransport):
    """Waits for each limit in turn, in pyrate-limiter's sliding log, with the exact cost."""

    def __init__(self, transport: Any, limits: dict[str, int], name: str, store: str) -> None:
        self._transport, client = transport, redis.Redis.from_url(store)
        rates = {unit: [pyrate.Rate(limit, demo.WINDOW * 1000)] for unit, limit in limits.items()}
        self._limiters = {
            unit: pyrate.Limiter(pyrate.RedisBucket.init(rate, client, f"{name}-{unit}"))
            for unit, rate in rates.items()
        }

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        tokens = json.loads(request.content)["max_tokens"] + 2
        await self._limiters["tokens"].try_acquire_async(weight=tokens)
        await self._limiters["requests"].try_acquire_async()
        return await self._transport.handle_async_request(request)


def medians(contenders: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Nanoseconds of processor time for each call, in interleaved rounds."""
    times: dict[str, list[float]] = {label: [] for label in contenders}
    for label in [*contenders] * 31:
        started = time.thread_time_ns()
        contenders[label]()
        times[label].append((time.thread_time_ns() - started) / len(CALLS))
    return {label: statistics.median(rounds) for label, rounds in times.items()}


def show_speed() -> None:
    loop, ample = asyncio.new_event_loop(), 10**9
    pacer = tidegate.Pacer(f"{ample}/second")
    both = tidegate.Pacer({"requests": f"{ample}/second", "tokens": f"{1000 * ample}/second"})
    aio, aio_tokens = AsyncLimiter(ample, 1), AsyncLimiter(1000 * ample, 1)
    bucket = pyrate.Limiter(pyrate.StateBucket([pyrate.Rate(ample, 1000)]))

    def plain(call: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: [call() and None for _ in CALLS]

    def awaited(call: Callable[[], Any]) -> Callable[[], Any]:
        async def calls() -> None:
            for _ in CALLS:
                await call()

        return lambda: loop.run_until_complete(calls())

    async def two_limiters() -> None:
        await aio.acquire()
        await aio_tokens.acquire(1200)

    class Answering(httpx2.BaseTransport):
        def handle_request(self, _: httpx2.Request) -> httpx2.Response:
            return httpx2.Response(200, headers=headers, stream=httpx2.ByteStream(answer))

    messages = [{"role": "user", "content": "Tell me about tides. " * 100}]
    body = {"model": "any", "messages": messages, "max_tokens": 500}
    request = httpx2.Request("POST", "http://127.0.0.1/v1/chat/completions", json=body)
    usage = {"prompt_tokens": 520, "completion_tokens": 300}
    answer = json.dumps({"choices": messages, "usage": usage}).encode()
    headers = {f"x-other-{number}": "value" for number in range(12)}
    for unit in ("requests", "tokens"):
        headers[f"x-ratelimit-remaining-{unit}"] = str(1000 * ample)
        headers[f"x-ratelimit-reset-{unit}"] = "20ms"
    bare, paced = Answering(), tidegate.httpx.PacedTransport(both, Answering())

    times = medians(
        {
            "`acquire()`": plain(pacer.acquire),
            "`await aacquire()`": awaited(pacer.aacquire),
            "aiolimiter": awaited(aio.acquire),
            "pyrate-limiter, GCRA": plain(bucket.try_acquire),
            "`acquire(tokens=1200)`": plain(lambda: both.acquire(tokens=1200)),
            "`await aacquire(tokens=1200)`": awaited(lambda: both.aacquire(tokens=1200)),
            "two aiolimiters": awaited(two_limiters),
            "bare": plain(lambda: bare.handle_request(request).read()),
            "paced": plain(lambda: paced.handle_request(request).read()),
        }
    )
    times["what `PacedTransport` adds to a chat call of 2 KB"] = times.pop("paced") - times.pop(
        "bare"
    )
    print("\n| with room, on `memory://` | ns |\n|---|--:|")
    for label, nanoseconds in times.items():
        print(f"| {label} | {nanoseconds:,.0f} |")


if __name__ == "__main__":
    chosen = sys.argv[1:] or ["speed", "queues", "tidegate", "pyrate"]
    if "speed" in chosen:
        show_speed()
    with tempfile.TemporaryDirectory() as folder, demo.fleet() as run:
        server = Redis(folder)

        def script_calls() -> int:
            return server.client.info("commandstats").get("cmdstat_evalsha", {}).get("calls", 0)

        with contextlib.ExitStack() as stack:
            stack.callback(server.stop)
            url = stack.enter_context(distant(server, 0.02)) if "distant" in chosen else server.url
            if "queues" in chosen:
                demo.show_queues(run, url, script_calls)
            wrappers = {"tidegate": demo.paced, "pyrate": PyrateTransport}
            if names := [name for name in wrappers if name in chosen]:
                used = {it: demo.use_allowances(run, url, wrappers[it]) for it in names}
                demo.show_allowances(used)
