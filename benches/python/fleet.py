"""How many of 40 requests, 5 ms apart, a fresh gunicorn with 8 workers admits at 5/minute."""

import time
import uuid
from pathlib import Path

from workers import Gunicorn


def admitted(url: str, folder: Path, preload: bool) -> int:
    server = Gunicorn(folder, "5/minute", preload=preload, name=uuid.uuid4().hex, store=url)
    try:
        count = 0
        for _ in range(40):
            count += server.get()[0] == 200
            time.sleep(0.005)
        return count
    finally:
        server.stop()


def report(url: str, folder: Path, runs: int) -> None:
    print("\n| gunicorn, 8 workers, Redis, 5/minute | admitted of 40, in each run |\n|---|---|")
    for label, preload in (("without `--preload`", False), ("with `--preload`", True)):
        counts = [str(admitted(url, folder, preload)) for _ in range(runs)]
        print(f"| {label} | {', '.join(counts)} |", flush=True)
