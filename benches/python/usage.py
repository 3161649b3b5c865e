"""Times `known_usage` on Redis, beside `check`."""

import statistics
import tempfile
import time
from collections.abc import Callable

from servers import Redis
from tidegate import Limiter

KEYS = [f"customer-{number}" for number in range(10_000)]


def nanoseconds(call: Callable[[str], object]) -> float:
    started = time.thread_time_ns()
    for key in KEYS:
        call(key)
    return (time.thread_time_ns() - started) / len(KEYS)


def main() -> None:
    print("\n| on Redis, 10,000 keys | `check`, ns | `known_usage` |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        redis = Redis(folder)
        try:
            for rate in ("100000/month", "900/minute; 100000/month"):
                with Limiter(rate, name=rate, store=redis.url) as limiter:
                    calls = (limiter.check, limiter.known_usage)
                    rounds = [[nanoseconds(call) for call in calls] for _ in range(31)]
                check, known = map(statistics.median, zip(*rounds, strict=True))
                print(f"| `{rate}` | {check:,.0f} | {known:,.0f} |")
        finally:
            redis.stop()


if __name__ == "__main__":
    main()
