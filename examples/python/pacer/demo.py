"""Four processes share a provider's allowance through a pacer. It takes three minutes.

    pip install httpx2
    python examples/python/pacer/demo.py [redis://127.0.0.1]

Without a store's URL, the processes meet on shm://.
"""

import asyncio
import contextlib
import multiprocessing
import random
import statistics
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import httpx2
import tidegate
from provider import KINDS, Provider

PROCESSES = 4
WINDOW = 10
"""In seconds. Real providers count by the minute, which leaves a pacer more slack."""

SCARCE = {
    "requests": {"requests": 100, "tokens": 1_000_000},
    "tokens": {"requests": 1000, "tokens": 40_000},
}
LARGEST_CALL = 400


@dataclass(frozen=True)
class Trial:
    kind: str
    scarce: str
    stranger: str = "none"


TRIALS = [Trial(kind, scarce) for scarce in SCARCE for kind in KINDS]
TRIALS += [Trial(kind, "tokens", stranger) for stranger in ("steady", "bursts") for kind in KINDS]

Wrapper = Callable[[Any, dict[str, int], str, str], Any]


def paced(transport: Any, limits: dict[str, int], name: str, store: str) -> Any:
    rates = {unit: f"{limit}/{WINDOW} seconds" for unit, limit in limits.items()}
    pacer = tidegate.Pacer(rates, name=name, store=store)
    return tidegate.httpx.AsyncPacedTransport(pacer, transport)


@contextlib.contextmanager
def fleet() -> Iterator[Callable[..., list[Any]]]:
    """Gives a function that runs `work(number, start, *arguments)` in each process."""

    def run(work: Callable[..., Any], *arguments: Any, start: float = 0) -> list[Any]:
        start = start or time.time() + 1
        jobs = [pool.submit(run_async, work, it, start, *arguments) for it in range(PROCESSES)]
        return [job.result() for job in jobs]

    with ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(time.sleep, [1] * PROCESSES))
        yield run


def run_async(work: Callable[..., Any], *arguments: Any) -> Any:
    return asyncio.run(work(*arguments))


async def run_until(end: float, tasks: list[asyncio.Task[None]]) -> None:
    done, _ = await asyncio.wait(tasks, timeout=end - time.time(), return_when="FIRST_EXCEPTION")
    for task in done:
        task.result()


async def call_models(
    _: int, start: float, urls: dict[Trial, str], wrap: Wrapper, name: str, store: str
) -> None:
    """Keeps calls waiting for each provider, so that demand is never what limits."""

    async def keep_calling(client: httpx2.AsyncClient) -> None:
        await asyncio.sleep(start - time.time())
        while True:
            messages = [{"role": "user", "content": "Hello"}]
            longest = random.randint(10, LARGEST_CALL - 10)
            request = {"model": "any", "messages": messages, "max_tokens": longest}
            await client.post("/v1/chat/completions", json=request)

    tasks = []
    for number, (trial, url) in enumerate(urls.items()):
        plain = httpx2.AsyncHTTPTransport(verify=False)
        transport = wrap(plain, SCARCE[trial.scarce], f"{name}-{number}", store)
        client = httpx2.AsyncClient(base_url=url, transport=transport, timeout=None)
        tasks += [asyncio.create_task(keep_calling(client)) for _ in range(6)]
    await run_until(start + 4 * WINDOW, tasks)


def be_a_stranger(provider: Provider, bursts: int, start: float) -> None:
    """Spends a quarter of the tokens, in this many bursts in each window."""
    for burst in range(4 * bursts):
        time.sleep(max(start + (burst + 0.5) * WINDOW / bursts - time.time(), 0))
        for _ in range(100 // bursts):
            provider.spend({"requests": 1, "tokens": SCARCE["tokens"]["tokens"] // 400})


def use_allowances(run: Callable[..., Any], store: str, wrap: Wrapper = paced) -> list[str]:
    """For each trial, the part of its allowance that the fleet used, and its 429s."""
    # A few at a time, so that a small machine keeps up.
    batches = [TRIALS[first : first + len(KINDS)] for first in range(0, len(TRIALS), len(KINDS))]
    return [cell for batch in batches for cell in run_trials(batch, run, store, wrap)]


def run_trials(
    trials: list[Trial], run: Callable[..., Any], store: str, wrap: Wrapper
) -> list[str]:
    start, cells = time.time() + 3, []
    with contextlib.ExitStack() as running:
        providers = {
            it: running.enter_context(Provider(it.kind, WINDOW, **SCARCE[it.scarce]))
            for it in trials
        }
        for trial, provider in providers.items():
            if bursts := {"steady": 100, "bursts": 2}.get(trial.stranger):
                threading.Thread(target=be_a_stranger, args=[provider, bursts, start]).start()
        urls = {trial: provider.url for trial, provider in providers.items()}
        run(call_models, urls, wrap, uuid.uuid4().hex, store, start=start)
    for trial, provider in providers.items():
        # The first window is left out, since a bucket starts full.
        later = [costs for at, costs in provider.served if 1 <= (at - start) / WINDOW < 4]
        allowance = (
            3 * SCARCE[trial.scarce][trial.scarce] * (1 if trial.stranger == "none" else 0.75)
        )
        used, calls = sum(it[trial.scarce] for it in later), len(provider.served) + provider.refused
        cells.append(f"{used / allowance:.1%}, {provider.refused} of {calls}")
    return cells


def show_allowances(columns: dict[str, list[str]]) -> None:
    print(f"\n| provider | runs out of | a stranger's quarter | {' | '.join(columns)} |")
    print("|---" * (3 + len(columns)) + "|")
    for trial, *cells in zip(TRIALS, *columns.values(), strict=True):
        print(f"| {trial.kind} | {trial.scarce} | {trial.stranger} | {' | '.join(cells)} |")


QUEUE_RATE, QUEUE_SECONDS = 50, 6


async def queue_up(
    number: int, start: float, lanes: list[dict[str, int]], name: str, store: str
) -> tuple[Counter[str], list[float], float]:
    """Keeps calls of this process's tenants waiting. A tenant named `high` has that priority, and
    makes one call at a time. Returns the admissions, that tenant's waits, and processor time."""
    pacer = tidegate.Pacer(f"{QUEUE_RATE}/second", name=name, store=store)
    admitted: Counter[str] = Counter()
    waits = []

    async def keep_waiting(tenant: str) -> None:
        while True:
            await asyncio.sleep(random.uniform(0.1, 0.2) if tenant == "high" else 0)
            asked = time.time()
            await pacer.aacquire(tenant=tenant, priority="high" if tenant == "high" else "low")
            if time.time() >= start:
                admitted[tenant] += 1
                waits.extend([time.time() - asked] * (tenant == "high"))

    tasks = [asyncio.create_task(keep_waiting(it)) for it in Counter(lanes[number]).elements()]
    await asyncio.sleep(start - time.time())
    worked = time.process_time()
    await asyncio.sleep(start + QUEUE_SECONDS - time.time())
    assert not any(task.done() for task in tasks)
    return admitted.copy(), waits, time.process_time() - worked


def show_queues(
    run: Callable[..., Any], store: str, calls: Callable[[], int] | None = None
) -> None:
    def queue(*lanes: dict[str, int]) -> tuple[Counter[str], list[float], float]:
        admitted, waits, worked = zip(*run(queue_up, lanes, uuid.uuid4().hex, store), strict=True)
        return sum(admitted, Counter()), waits[0], sum(worked) / QUEUE_SECONDS

    print(f"\n| at {QUEUE_RATE} calls a second | result |\n|---|---|")
    waits = queue({"high": 1}, *[{"batch": 1667}] * 3)[1]
    times = f"{statistics.median(waits) * 1000:.0f} ms, and {max(waits) * 1000:.0f} ms at most"
    print(f"| a `high` call's wait, beside 5,000 `low` ones | {times} |")
    admitted = queue({"small": 30}, *[{"large": 100}] * 3)[0]
    shares = f"{admitted['large']} and {admitted['small']} calls"
    print(f"| a tenant with 300 waiting in 3 processes, and one with 30 in 1 | {shares} |")
    before = calls() if calls else 0
    admitted, _, load = queue(*[{"batch": 1250}] * 4)
    print(f"| one tenant alone | {admitted.total() / QUEUE_SECONDS / QUEUE_RATE:.1%} of the rate |")
    print(f"| its 5,000 waiters, in all 4 processes | {load:.1%} of a core |")
    if calls:
        each = (calls() - before) / admitted.total()
        print(f"| Redis calls for each admission, with those of starting up | {each:.2f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, fleet() as run:
        store = sys.argv[1] if sys.argv[1:] else f"shm://{folder}"
        show_queues(run, store)
        show_allowances({"used, and 429s": use_allowances(run, store)})
