"""Unit tests of code that has limiters, with no store and no sleeping."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from tidegate._tidegate import Sandbox

__all__ = ["Sandbox", "sandbox"]


@contextmanager
def sandbox(start: float | timedelta = 0.0) -> Iterator[Sandbox]:
    """Inside it, every limiter of the process counts in fresh memory, on a manual clock.

    The clock starts at a Unix time, by default where every window starts.
    """
    box = Sandbox._open(start)
    try:
        yield box
    finally:
        box._close()
