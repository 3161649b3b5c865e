"""What a limiter reports about itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tidegate._tidegate import rate_text


@dataclass(frozen=True, slots=True)
class Rate:
    """One limit over one window. Its `str` is its text, such as "100/minute"."""

    limit: int | None
    """The cost admitted per window, or `None` if it is unlimited."""
    window: float
    """The length of the window in seconds. For a calendar month, the average."""
    burst: int | None
    """The most that is admitted at once: the limit, unless a burst was given."""
    algorithm: str
    billing_day: int | None = None
    """For a calendar month, the day on which it starts."""

    def __str__(self) -> str:
        return rate_text(self.limit, self.window, self.burst, self.billing_day)


# `status.rs` sets these fields by name.
@dataclass(frozen=True, slots=True)
class Status:
    """What one key has used of one rate."""

    rate: Rate
    used: int
    """The cost in use, which can be over the limit."""
    remaining: int | None
    """The cost that could be admitted now, or `None` if the rate is unlimited."""
    retry_after: float
    """Seconds until a cost of 1 is admitted."""
    reset_after: float
    """Seconds until nothing is in use."""
    blocked_for: float = 0.0
    """Seconds left of the key's block or ban."""
    route: str | None = None
    """Under `per_route`, the route that these figures are for: the one with the least left."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """A snapshot of one limiter on this node. Refusals are this process's own."""

    keys: int
    """Keys in the table, including lapsed ones whose room has not been needed yet."""
    evictions: int
    """Live keys forgotten to make room at `max_keys`."""
    connected: bool
    """Whether the store is answering. Always true for a store on this host."""
    last_error: str | None
    """The latest failure of the store or the sync thread. It stays after recovery."""
    last_sync_age: float | None
    """Seconds since the store last answered, if it ever has."""
    unsent: int
    """Cost admitted here that the store has not yet confirmed."""
    behind: bool = False
    """Whether Redis is answering, and yet updates have been due for over a second."""
    dropped: int
    """Cost admitted here that will never reach the store."""
    nodes: int
    """Live nodes with this limiter's name, this one included."""
    disagreeing_nodes: int
    """Those of them whose rates or algorithms differ from this node's."""
    overshoot: int
    """Cost admitted here that the store then showed to be over the limit."""
    would_refuse: int
    """Requests that `dry_run` admitted and would otherwise have refused."""
    refused: int = 0
    """Requests that were refused, by any verb."""
    refused_by_reason: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The same for each `Decision.reason`."""
    processes: int = 1
    """The live processes that are this node, this one included."""
    alone_because: str | None = None
    """On Redis, why this process is a node by itself and does not share its host's."""
