"""Limiters' health as metrics of `prometheus_client`. Checks record nothing.

In one process the figures are read when a scrape arrives. Under several workers a scrape reaches
only one, so with `PROMETHEUS_MULTIPROC_DIR` set each worker copies its figures there every second.
Without it each series has a `pid` label, so that one worker's figures never pass for another's.
"""

import atexit
import contextlib
import os
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Metric, generate_latest
from prometheus_client.mmap_dict import MmapedDict, mmap_key
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from prometheus_client.values import MultiProcessValue

from tidegate import _process, _web
from tidegate._stats import Stats
from tidegate._tidegate import Limiter, Reporter, Verdict

__all__ = ["render", "watch"]

_SHARED_FOLDER = os.environ.get("PROMETHEUS_MULTIPROC_DIR")

# The field of `Stats`, how workers combine as prometheus_client's files name it, and the help.
_METRICS = [
    ("evictions", "counter", "Live keys forgotten to make room."),
    ("dropped", "counter", "Admitted cost that will never be stored."),
    ("overshoot", "counter", "Cost admitted over the limit."),
    ("would_refuse", "counter", "Requests a dry run would refuse."),
    ("refused", "counter", "Requests that were refused, by any verb."),
    ("keys", "gauge_livemax", "Keys in the table."),
    ("connected", "gauge_livemin", "1 if the store is answering."),
    ("unsent", "gauge_livesum", "Admitted cost that the store has not confirmed."),
    ("behind", "gauge_livemax", "1 if the store is answering, but too slowly."),
    ("nodes", "gauge_livemax", "Live nodes with this limiter's name."),
    ("processes", "gauge_livemax", "Live processes that share this node."),
    ("disagreeing_nodes", "gauge_livemax", "Nodes whose rates differ."),
    ("last_sync_age", "gauge_livemax", "The time since the store last answered."),
]
_REFUSED = "tidegate_http_refused"
_REFUSED_HELP = "Requests that a web integration refused."
_REFUSED_LABELS = ("limiter", "reason")

_lock = threading.Lock()


def watch(*limiters: Limiter) -> None:
    """Reports these limiters, and the refusals of every web integration, from now on.

    A limiter from `with_rate` is reported as the one that it came from.
    """
    for limiter in limiters:
        if not isinstance(limiter, Limiter):
            raise TypeError(f"watch() takes limiters, not {type(limiter).__name__}")
    _process.notice_fork()
    with _lock:
        if _count_refusal not in _web.refusal_observers:
            _report.start()
            _process.fork_observers.append(_restart_in_child)
            _web.refusal_observers.append(_count_refusal)
        for limiter in limiters:
            _report.add(limiter._origin)


def render() -> bytes:
    """The body of a `/metrics` response: all the application's metrics, from all its workers."""
    _process.notice_fork()
    return _report.render()


class _ThisProcess(Collector):
    """Reads the figures at a scrape."""

    def __init__(self) -> None:
        self._inherited: dict[Limiter, Stats | None] = {}
        self.restart()

    def start(self) -> None:
        REGISTRY.register(self)

    def add(self, limiter: Limiter) -> None:
        self._inherited.setdefault(limiter, None)

    def restart(self) -> None:
        self._inherited = {limiter: limiter.stats() for limiter in self._inherited}
        self._refused = Counter(_REFUSED, _REFUSED_HELP, _REFUSED_LABELS, registry=None)

    def count_refusal(self, labels: tuple[str, str | None]) -> None:
        self._refused.labels(*labels).inc()

    def render(self) -> bytes:
        return generate_latest()

    def collect(self) -> Iterator[Metric]:
        pid = {"pid": str(os.getpid())}
        read = [
            (limiter, limiter.stats(), inherited)
            for limiter, inherited in self._inherited.copy().items()
        ]
        for field, kind, description in _METRICS:
            # Limiters with the same labels make one series.
            values: dict[tuple[tuple[str, str], ...], float] = {}
            for limiter, stats, inherited in read:
                for figure, labels in _series(limiter, field):
                    series, value = tuple(labels.items()), _read(stats, figure)
                    if kind == "counter":
                        growth = value - _read(inherited, figure) if inherited else value
                        value = values.get(series, 0) + max(0, growth)
                    if value is not None:
                        values[series] = float(value)
            name, sample_name = _names(field, kind)
            family = Metric(name, description, kind.partition("_")[0])
            for series, value in values.items():
                family.add_sample(sample_name, dict(series) | pid, value)
            yield family
        for family in self._refused.collect():
            family.samples = [s._replace(labels=s.labels | pid) for s in family.samples]
            yield family


class _AllWorkers:
    """Has the figures copied to files of this worker's own in the shared folder."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._entries: dict[Limiter, list[tuple[str, str, bytes, bytes]]] = {}
        self._reporter: Reporter | None = None

    def start(self) -> None:
        self.restart()
        atexit.register(self._copy)

    def add(self, limiter: Limiter) -> None:
        if limiter not in self._entries and self._reporter is not None:
            entries = [
                (kind, figure, *_entry(field, kind, description, labels))
                for field, kind, description in _METRICS
                for figure, labels in _series(limiter, field)
            ]
            self._entries[limiter] = entries
            self._reporter.add(limiter, entries, False)

    def restart(self) -> None:
        self._reporter = Reporter(self._folder, uuid.uuid4().hex)
        for limiter, entries in self._entries.items():
            self._reporter.add(limiter, entries, True)
        # Not a `Counter`, whose file the interpreters of one process would overwrite in turn.
        token = uuid.uuid4().hex
        self._new_value: Any = MultiProcessValue(lambda: f"{os.getpid()}-{token}")  # type: ignore[no-untyped-call]
        self._refused: dict[tuple[str, str | None], Any] = {}

    def count_refusal(self, labels: tuple[str, str | None]) -> None:
        if (value := self._refused.get(labels)) is None:
            names = (_REFUSED, f"{_REFUSED}_total", _REFUSED_LABELS)
            new = self._new_value("counter", *names, labels, _REFUSED_HELP)
            value = self._refused.setdefault(labels, new)
        value.inc(1)

    def render(self) -> bytes:
        self._copy()
        registry = CollectorRegistry()
        MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return generate_latest(registry)

    def _copy(self) -> None:
        if self._reporter is not None:
            # The folder may be being emptied, or the disk full.
            with contextlib.suppress(OSError):
                self._reporter.copy()


_report = _ThisProcess() if _SHARED_FOLDER is None else _AllWorkers(_SHARED_FOLDER)


def _restart_in_child() -> None:
    """What the parent had counted is the parent's to report, and its lock may be held."""
    global _lock
    _lock = threading.Lock()
    _report.restart()


def _entry(field: str, kind: str, description: str, labels: dict[str, str]) -> tuple[bytes, bytes]:
    """The bytes before and after a series' value, as this prometheus_client writes them."""
    key = mmap_key(*_names(field, kind), list(labels), list(labels.values()), description)
    with tempfile.TemporaryDirectory(dir=_SHARED_FOLDER) as folder:
        file = Path(folder, "entry")
        values: Any = MmapedDict(str(file))  # type: ignore[no-untyped-call]
        values.read_value(key)
        values.close()
        content = file.read_bytes()
    # After 8 bytes that start with the length in use come the key, a value of 0 and a timestamp.
    entry = content[8 : int.from_bytes(content[:4], sys.byteorder)]
    before = entry.rstrip(b"\0")
    return before, entry[len(before) + 8 :]


def _names(field: str, kind: str) -> tuple[str, str]:
    """Of the metric, and of its samples."""
    name = f"tidegate_{field}_seconds" if field == "last_sync_age" else f"tidegate_{field}"
    return name, f"{name}_total" if kind == "counter" else name


def _count_refusal(verdict: Verdict) -> None:
    _report.count_refusal((_label(verdict.limiter._origin), verdict.decision.reason))


def _series(limiter: Limiter, field: str) -> list[tuple[str, dict[str, str]]]:
    """A metric's figures, each a field of `Stats` or a refusal's reason, with their labels."""
    label = {"limiter": _label(limiter)}
    if field == "refused":
        return [(it, label | {"reason": it}) for it in limiter.stats().refused_by_reason]
    return [(field, label | {"dry_run": "true" if limiter._built_as_dry_run else "false"})]


def _read(stats: Stats, figure: str) -> Any:
    by_reason = stats.refused_by_reason
    return by_reason[figure] if figure in by_reason else getattr(stats, figure)


def _label(limiter: Limiter) -> str:
    return limiter.name or limiter.rate
