"""Limiters' health as metrics of `prometheus_client`. Checks record nothing.

In one process the figures are read when a scrape arrives. Under several workers a scrape reaches
only one, so with `PROMETHEUS_MULTIPROC_DIR` set each worker copies its figures there every second.
Without it each series has a `pid` label, so that one worker's figures never pass for another's.
"""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Metric, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector, mark_process_dead
from prometheus_client.registry import Collector

from tidegate import _web
from tidegate._stats import Stats
from tidegate._tidegate import Limiter, Verdict

__all__ = ["render", "watch"]

_SHARED_FOLDER = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
_COPY_INTERVAL = 1.0
_LABELS = ("limiter", "dry_run")


def _counter(name: str, description: str) -> Counter:
    return Counter(f"tidegate_{name}", description, _LABELS, registry=None)


def _gauge(name: str, mode: Literal["livemin", "livemax", "livesum"], description: str) -> Gauge:
    return Gauge(f"tidegate_{name}", description, _LABELS, registry=None, multiprocess_mode=mode)


# Keyed by the field of `Stats` that each reports.
_COUNTERS = {
    "evictions": _counter("evictions", "Live keys forgotten to make room."),
    "dropped": _counter("dropped", "Admitted cost that will never be stored."),
    "overshoot": _counter("overshoot", "Cost admitted over the limit."),
    "would_refuse": _counter("would_refuse", "Requests a dry run would refuse."),
}
_GAUGES = {
    "keys": _gauge("keys", "livemax", "Keys in the table."),
    "connected": _gauge("connected", "livemin", "1 if the store is answering."),
    "unsent": _gauge("unsent", "livesum", "Admitted cost that the store has not confirmed."),
    "nodes": _gauge("nodes", "livemax", "Live nodes with this limiter's name."),
    "disagreeing_nodes": _gauge("disagreeing_nodes", "livemax", "Nodes whose rates differ."),
    "last_sync_age": _gauge(
        "last_sync_age_seconds", "livemax", "The time since the store last answered."
    ),
}
_REFUSED = Counter(
    "tidegate_http_refused",
    "Requests that a web integration refused.",
    ("limiter", "reason"),
    registry=None,
)

# Held across a fork, so that no child inherits a lock of prometheus_client in mid-copy.
_lock = threading.RLock()
_last_copied: dict[Limiter, Stats | None] = {}


def watch(*limiters: Limiter) -> None:
    """Reports these limiters, and the refusals of every web integration, from now on."""
    for limiter in limiters:
        if not isinstance(limiter, Limiter):
            raise TypeError(f"watch() takes limiters, not {type(limiter).__name__}")
    with _lock:
        for limiter in limiters:
            _last_copied.setdefault(limiter, None)
        if _count_refusal not in _web.refusal_observers:
            _web.refusal_observers.append(_count_refusal)
            _start()


def render() -> bytes:
    """The body of a `/metrics` response: all the application's metrics, from all its workers."""
    if _SHARED_FOLDER is None:
        return generate_latest()
    _copy()
    registry = CollectorRegistry()
    MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return generate_latest(registry)


class _ThisProcess(Collector):
    def collect(self) -> Iterator[Metric]:
        _copy()
        pid = {"pid": str(os.getpid())}
        for metric in (*_COUNTERS.values(), *_GAUGES.values(), _REFUSED):
            for family in metric.collect():
                family.samples = [s._replace(labels=s.labels | pid) for s in family.samples]
                yield family


def _start() -> None:
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_restart_in_child
    )
    if _SHARED_FOLDER is None:
        REGISTRY.register(_ThisProcess())
    else:
        atexit.register(_copy_at_exit)
        _start_copying()


def _restart_in_child() -> None:
    _lock.release()
    # What the parent had counted is the parent's to report.
    for limiter in _last_copied:
        _last_copied[limiter] = limiter.stats()
    if _SHARED_FOLDER is not None:
        _start_copying()


def _start_copying() -> None:
    def copy_for_ever() -> None:
        while True:
            time.sleep(_COPY_INTERVAL)
            # The folder may be being emptied, or the disk full. The next copy catches up.
            with contextlib.suppress(OSError):
                _copy()

    threading.Thread(target=copy_for_ever, name="tidegate-metrics", daemon=True).start()


def _copy_at_exit() -> None:
    with contextlib.suppress(OSError):
        _copy()


def _copy() -> None:
    with _lock:
        is_first_worker = os.getpid() == min(_live_workers(), default=os.getpid())
        for limiter, before in _last_copied.items():
            stats = limiter.stats()
            labels = (_label(limiter), "true" if limiter.dry_run else "false")
            for field, counter in _COUNTERS.items():
                growth = max(0, getattr(stats, field) - getattr(before, field, 0))
                # Workers on shm:// share one table, and so all see the same evictions.
                is_shared = field == "evictions" and limiter.store.lower().startswith("shm:")
                counter.labels(*labels).inc(growth if is_first_worker or not is_shared else 0)
            _last_copied[limiter] = stats
            for field, gauge in _GAUGES.items():
                if (level := getattr(stats, field)) is not None:
                    gauge.labels(*labels).set(level)


def _live_workers() -> Iterator[int]:
    """Also retires the gauges of dead ones, since not every server has a hook for that."""
    if _SHARED_FOLDER is None:
        return
    for file in Path(_SHARED_FOLDER).glob("gauge_livemin_*.db"):
        name = file.stem.removeprefix("gauge_livemin_")
        if not name.isdecimal():
            continue
        try:
            os.kill(int(name), 0)
        except ProcessLookupError:
            with contextlib.suppress(FileNotFoundError):
                mark_process_dead(name)  # type: ignore[no-untyped-call]
            continue
        except PermissionError:
            pass
        yield int(name)


def _count_refusal(verdict: Verdict) -> None:
    _REFUSED.labels(_label(verdict.limiter), verdict.decision.reason).inc()


def _label(limiter: Limiter) -> str:
    return limiter.name or limiter.rate
