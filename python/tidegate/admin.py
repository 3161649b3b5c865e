"""Looking into a shared store without knowing its limiters' rates, for support and operations."""

from dataclasses import dataclass

from tidegate._stats import Rate
from tidegate._tidegate import Admin

__all__ = ["Admin", "Listing", "Node", "Status"]


@dataclass(frozen=True, slots=True)
class Node:
    """One live node of a limiter."""

    host: str
    pid: int
    rates: tuple[Rate, ...]
    """The rates that this node applies."""


@dataclass(frozen=True, slots=True)
class Listing:
    """A limiter that a store knows of."""

    name: str
    dry_run: bool
    """Whether these are the separate counts of a dry run."""
    rates: tuple[Rate, ...]
    """Each rate in use, with the limit that a node announced last."""
    nodes: tuple[Node, ...]


@dataclass(frozen=True, slots=True)
class Status:
    """What one key has used of one rate."""

    rate: Rate
    used: int
    """The cost in use, which can be over the limit."""
    remaining: int
    """The cost that could be admitted now."""
    retry_after: float
    """Seconds until a cost of 1 is admitted."""
    reset_after: float
    """Seconds until nothing is in use."""
