"""Looking into a shared store, and acting on its limiters while they run."""

from dataclasses import dataclass
from enum import Enum
from typing import Final, Literal

from tidegate._stats import Rate, Status
from tidegate._tidegate import Admin

__all__ = [
    "ALL",
    "Admin",
    "Control",
    "Digest",
    "Listing",
    "LogEntry",
    "Node",
    "Status",
    "Top",
    "TopKey",
    "TopLimiter",
    "TopNetwork",
]


class _Limiters(Enum):
    ALL = "all"


ALL: Final = _Limiters.ALL
"""In place of a name: every limiter that the store has now."""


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


class Digest(str):
    """Stands for a key in any verb of `Admin`. `top` and `controls` give these."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Control:
    """Something that is imposed on a limiter, one of its keys or a network for a time."""

    name: str
    kind: Literal["rate", "at_most", "dry_run", "override", "exempt", "block", "ban"]
    digest: Digest | None
    """The key's, if it is on one key."""
    rate: str | None
    """The rate that it imposes, if any."""
    dry_run: bool | None
    """Whether it turns the dry run on or off, if it does either."""
    until: float
    """The Unix time at which it ends, by the store's clock."""
    left: float
    """Seconds to that, when it was read."""
    description: str
    network: str | None = None
    """Such as "198.51.100.0/24", if it is on a network."""

    def __str__(self) -> str:
        return self.description


@dataclass(frozen=True, slots=True)
class TopLimiter:
    """One limiter's count. Of `refused` and `admitted`, the one not asked for is 0."""

    name: str
    dry_run: bool
    """Whether it was built as a dry run, and so only would have refused."""
    refused: int
    admitted: int = 0


@dataclass(frozen=True, slots=True)
class TopKey:
    """One key's count in one limiter. In a flood it is an estimate."""

    name: str
    dry_run: bool
    digest: Digest
    key: str | bytes | None
    """If the limiter has `reveal_keys`; bytes unless it is UTF-8. A client may have chosen it."""
    refused: int
    admitted: int = 0
    address: str | None = None
    """Its IPv4 address or its IPv6 /48, if addresses were asked for."""


@dataclass(frozen=True, slots=True)
class TopNetwork:
    """One network's count in one limiter. In a flood it is an estimate."""

    name: str
    dry_run: bool
    network: str
    refused: int
    admitted: int


@dataclass(frozen=True, slots=True)
class Top:
    """The refusals or the admissions of a span of time across the fleet, most first."""

    limiters: tuple[TopLimiter, ...]
    keys: tuple[TopKey, ...]
    networks: tuple[TopNetwork, ...] = ()
    """In place of the keys, if those were grouped."""
    sampled_for: float | None = None
    """Seconds for which nodes have sampled what was asked for; 0 if this call had them begin."""


@dataclass(frozen=True, slots=True)
class LogEntry:
    """One change by an operator. Anyone who can write to the store may have chosen its texts."""

    time: float
    """A Unix time, by the store's clock."""
    user: str
    host: str
    name: str | None
    """The limiter's, or `None` if it was on all of them."""
    change: str
    reason: str | None
