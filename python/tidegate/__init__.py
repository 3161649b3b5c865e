"""A rate limiter for fleets of servers.

>>> limiter = Limiter("2/minute")
>>> [limiter.allow("203.0.113.7") for _ in range(3)]
[True, True, False]
"""

import importlib
from typing import TYPE_CHECKING

from tidegate import _process
from tidegate._pacing import pacing
from tidegate._stats import Rate, Stats, Status
from tidegate._tidegate import (
    Decision,
    InFlight,
    Limiter,
    ManualClock,
    Pacer,
    Permit,
    Reservation,
    StoreError,
    Ticket,
    __version__,
    acheck_all,
    check_all,
)

__all__ = [
    "Decision",
    "InFlight",
    "Limiter",
    "ManualClock",
    "Pacer",
    "Permit",
    "Rate",
    "Reservation",
    "Stats",
    "Status",
    "StoreError",
    "Ticket",
    "__version__",
    "acheck_all",
    "check_all",
    "pacing",
]

_process.watch()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """`tidegate.httpx` and the other clients' modules need no import of their own."""
        if name in ("aiohttp", "httpx", "requests"):
            return importlib.import_module(f"tidegate.{name}")
        raise AttributeError(f"module 'tidegate' has no attribute {name!r}")
