from abc import ABCMeta
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from types import TracebackType
from typing import (
    Any,
    Literal,
    NoReturn,
    SupportsIndex,
    TypeAlias,
    final,
    overload,
    type_check_only,
)
from uuid import UUID

from typing_extensions import Self, disjoint_base

from tidegate._stats import Rate, Stats, Status
from tidegate.admin import Control, Listing, LogEntry, Top, _Limiters

__all__ = [
    "ADMISSION",
    "ROUTE_VERDICTS",
    "Admin",
    "Bell",
    "Bridge",
    "Claim",
    "Decision",
    "Entrance",
    "Gate",
    "InFlight",
    "Limit",
    "Limiter",
    "ManualClock",
    "Pacer",
    "Paths",
    "Pause",
    "Permit",
    "Reader",
    "Reporter",
    "Reservation",
    "Sandbox",
    "Sender",
    "StoreError",
    "Ticket",
    "Verdict",
    "__version__",
    "acheck_all",
    "check_all",
    "close_after_interpreter",
    "close_all",
    "close_and_exit",
    "pause_logging",
    "rate_text",
    "rejoin_all",
    "resume_logging",
    "run_command",
    "start_logging",
    "stop_logging",
]

_Address: TypeAlias = IPv4Address | IPv6Address | IPv4Network | IPv6Network
_Key: TypeAlias = str | bytes | int | bytearray | memoryview | SupportsIndex | UUID | _Address
_Keys: TypeAlias = list[Any] | tuple[_Key, ...] | set[Any] | frozenset[_Key]
_Time: TypeAlias = float | timedelta
_Check: TypeAlias = tuple[Limiter, _Key] | tuple[Limiter, _Key, int]
_Reason: TypeAlias = Literal["over_limit", "never_fits", "store_unreachable", "blocked"]

__version__: str
ADMISSION: str
ROUTE_VERDICTS: str

class StoreError(Exception):
    """The store could not be reached, or refused. The message never holds a password."""

@final
class ManualClock:
    """A clock that moves only when told to, so that tests need not sleep."""

    def __new__(cls, start: _Time = 0.0) -> Self: ...
    def advance(self, seconds: _Time) -> None: ...
    def now(self) -> float: ...

@final
class Sandbox:
    """The clock and the store of the limiters in a `tidegate.testing.sandbox()`."""

    outage: bool
    """While it is true, limiters on Redis act as if that were unreachable."""
    @staticmethod
    def _open(start: _Time) -> Sandbox: ...
    def _close(self) -> None: ...
    def advance(self, seconds: _Time) -> None: ...
    def now(self) -> float: ...

@final
class Decision:
    """The answer to a check, true if it is allowed. Times are in seconds."""

    def __new__(
        cls,
        allowed: bool,
        limit: int | None,
        window: _Time,
        remaining: int | None,
        retry_after: _Time,
        reset_after: _Time,
        reason: _Reason | None = None,
        name: str | None = None,
    ) -> Self: ...
    @property
    def allowed(self) -> bool: ...
    @property
    def limit(self) -> int | None: ...
    @property
    def window(self) -> float: ...
    @property
    def remaining(self) -> int | None: ...
    @property
    def retry_after(self) -> float: ...
    @property
    def reset_after(self) -> float: ...
    @property
    def reason(self) -> _Reason | None: ...
    @property
    def name(self) -> str | None: ...
    def __bool__(self) -> bool: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

@final
class Reservation:
    """A check for an estimate, true if it was admitted. Left unsettled, the estimate stands."""

    @property
    def decision(self) -> Decision: ...
    def settle(self, actual: int) -> None:
        """Makes `actual` the cost, once, in the windows that were charged. It never waits."""
    def __bool__(self) -> bool: ...

@final
class Permit:
    """One of a key's places under an `InFlight`, true if it was granted."""

    @property
    def granted(self) -> bool: ...
    @property
    def reason(self) -> _Reason | None: ...
    @property
    def limit(self) -> int: ...
    @property
    def remaining(self) -> int: ...
    def release(self) -> None:
        """Gives it back. It never waits, and a second call does nothing."""
    def __bool__(self) -> bool: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None: ...
    def __aenter__(self) -> Coroutine[Any, Any, Self]: ...
    def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> Coroutine[Any, Any, None]: ...

@type_check_only
class _Acquisition(
    Coroutine[Any, Any, Permit], AbstractAsyncContextManager[Permit, None], metaclass=ABCMeta
): ...

@final
class Ticket:
    """Permission to make one call. Left unsettled, its estimate stands."""

    def observe(self, status: int, headers: Mapping[Any, Any] | Iterable[tuple[Any, Any]]) -> None:
        """Brings the fleet in line with what the partner's response says is left."""
    def settle(self, **costs: int) -> None:
        """Makes these the call's costs. A second time it does nothing."""
    def read_body(self, part: bytes) -> None:
        """Settles tokens from OpenAI's or Anthropic's `usage` in a response's body."""
    def cancel(self) -> None:
        """For a call that was not sent: gives back its whole cost and its place in flight."""
    def release(self) -> None:
        """Frees its place in flight."""
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        _kind: type[BaseException] | None,
        _error: BaseException | None,
        _traceback: TracebackType | None,
        /,
    ) -> None: ...
    def __aenter__(self) -> Coroutine[Any, Any, Self]: ...
    def __aexit__(
        self,
        _kind: type[BaseException] | None,
        _error: BaseException | None,
        _traceback: TracebackType | None,
        /,
    ) -> Coroutine[Any, Any, None]: ...

@type_check_only
class _PendingTicket(
    Coroutine[Any, Any, Ticket], AbstractAsyncContextManager[Ticket], metaclass=ABCMeta
):
    """Await it, or use it in `async with`."""

@final
class Pacer:
    """Spends a partner's allowance evenly across a fleet, by priority and tenant."""

    def __new__(
        cls,
        limits: str | Mapping[str, str],
        *,
        name: str | None = None,
        store: str | None = None,
        on_outage: Literal["local", "divide", "deny"] | None = None,
        timeout: _Time | None = None,
        in_flight: int | None = None,
    ) -> Self: ...
    def acquire(
        self,
        key: _Key = "",
        *,
        priority: Literal["high", "normal", "low"] | None = None,
        tenant: _Key | None = None,
        timeout: _Time | None = None,
        **costs: int,
    ) -> Ticket:
        """Waits until every cost fits, and charges them together, or raises `TimeoutError`."""
    def aacquire(
        self,
        key: _Key = "",
        *,
        priority: Literal["high", "normal", "low"] | None = None,
        tenant: _Key | None = None,
        timeout: _Time | None = None,
        **costs: int,
    ) -> _PendingTicket: ...
    def estimate(self, path: str, body: bytes) -> dict[str, int]:
        """If the pacer counts tokens and this is a call to OpenAI or Anthropic, their estimate."""
    def flush(self, timeout: _Time = 5.0) -> None:
        """Returns when the store has all that tickets have reported, or raises `StoreError`."""
    def _after_fork(self) -> None: ...
    @property
    def limits(self) -> dict[str, str]: ...
    @property
    def name(self) -> str | None: ...
    @property
    def store(self) -> str: ...

@final
class InFlight:
    """At most `limit` holders for each key at once. Times are in seconds."""

    def __new__(
        cls,
        limit: int,
        *,
        name: str | None = None,
        store: str | None = None,
        on_outage: str | None = None,
        timeout: _Time | None = None,
        max_keys: int | None = None,
    ) -> Self: ...
    def with_limit(self, limit: int) -> InFlight:
        """One that shares this one's holders and options, and judges by another limit."""
    def acquire(self, key: _Key, timeout: _Time | None = 0.0) -> Permit:
        """Takes a permit, waiting up to `timeout` for one. It is false if it was refused."""
    def aacquire(self, key: _Key, timeout: _Time | None = 0.0) -> _Acquisition:
        """`acquire` that never blocks the event loop. Await it, or use it in `async with`."""
    def flush(self, timeout: _Time = 5.0) -> None:
        """Returns when the store knows of every permit released so far, or raises `StoreError`."""
    @property
    def limit(self) -> int: ...
    @property
    def name(self) -> str | None: ...
    @property
    def store(self) -> str: ...
    @property
    def on_outage(self) -> str: ...
    @property
    def timeout(self) -> float: ...
    @property
    def may_wait(self) -> bool: ...

@final
class Limiter:
    """A rate limiter, from a rate such as "100/minute". Times are in seconds."""

    def __new__(
        cls,
        rate: str,
        *,
        name: str | None = None,
        store: str | None = None,
        algorithm: str | None = None,
        mode: str | None = None,
        on_outage: str | None = None,
        sync_interval: _Time | None = None,
        timeout: _Time | None = None,
        max_keys: int | None = None,
        dry_run: bool = False,
        clock: ManualClock | None = None,
        time_zone: str | None = None,
        ban: _Time | Sequence[_Time] | None = None,
        reveal_keys: bool = False,
        node: str | None = None,
    ) -> Self: ...
    def with_rate(self, rate: str) -> Limiter:
        """A limiter that shares this one's counts and options, and judges by another rate."""
    def allow(self, key: _Key, /) -> bool:
        """Admits and charges one request, or refuses it and charges nothing."""
    def check(self, key: _Key, cost: int = 1) -> Decision:
        """`allow` for any cost, with the figures behind the answer."""
    def try_check(self, key: _Key, cost: int = 1) -> Decision | None:
        """`check` if that needs no wait on the store. `None` means that nothing was charged."""
    def peek(self, key: _Key, cost: int = 1) -> Decision:
        """What `check` would answer, with nothing charged."""
    def wait(self, key: _Key, cost: int = 1, timeout: _Time | None = None) -> Decision:
        """Sleeps until the cost is admitted, in order of arrival, for `timeout` at most."""
    def reserve(self, key: _Key, cost: int = 1) -> Reservation:
        """`check` for an estimate, which the `Reservation` can correct once."""
    def usage(self, key: _Key) -> list[Status]:
        """What a key has used of each rate, shortest window first. It asks Redis in every mode."""
    def known_usage(self, key: _Key) -> list[Status]:
        """`usage` as this node knows it. It never waits or fails."""
    def block(self, key: _Key, seconds: _Time) -> None:
        """Refuses a key on every node for this long. A second block keeps the later end."""
    def reset_all(self) -> None:
        """Forgets every key's use and lifts every block, for tests on memory:// and shm://."""
    def charge(self, key: _Key, cost: int) -> None:
        """Charges a cost whether or not it fits. It never waits."""
    def refund(self, key: _Key, cost: int) -> None:
        """Gives back cost, but never more than is in use. It never waits."""
    def reset(self, key: _Key) -> None:
        """Forgets what a key has used and lifts its block, on every node."""
    def set_rate(self, rate: str) -> None:
        """Changes this process's limits and bursts, never a window."""
    def flush(self, timeout: _Time = 5.0) -> None:
        """Returns when the store has every count admitted so far, or raises `StoreError`."""
    def acheck(self, key: _Key, cost: int = 1) -> Coroutine[Any, Any, Decision]: ...
    def apeek(self, key: _Key, cost: int = 1) -> Coroutine[Any, Any, Decision]: ...
    def wait_async(
        self, key: _Key, cost: int = 1, timeout: _Time | None = None
    ) -> Coroutine[Any, Any, Decision]: ...
    def areserve(self, key: _Key, cost: int = 1) -> Coroutine[Any, Any, Reservation]: ...
    def ausage(self, key: _Key) -> Coroutine[Any, Any, list[Status]]: ...
    def ablock(self, key: _Key, seconds: _Time) -> Coroutine[Any, Any, None]: ...
    def areset(self, key: _Key) -> Coroutine[Any, Any, None]: ...
    def aflush(self, timeout: _Time = 5.0) -> Coroutine[Any, Any, None]: ...
    def stats(self) -> Stats:
        """A snapshot of the limiter's health. It never waits for the store."""
    def after_fork(self) -> None:
        """In a forked child, joins the store and catches up. `os.fork` calls it for you."""
    def close(self) -> None:
        """Flushes for a bounded time and leaves the store. Later checks follow `on_outage`."""
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None: ...
    @property
    def rate(self) -> str: ...
    @property
    def rates(self) -> tuple[Rate, ...]: ...
    @property
    def name(self) -> str | None: ...
    @property
    def store(self) -> str: ...
    @property
    def _origin(self) -> Limiter: ...
    @property
    def _built_as_dry_run(self) -> bool: ...
    @property
    def time_zone(self) -> str | None: ...
    @property
    def mode(self) -> str: ...
    @property
    def on_outage(self) -> str: ...
    @property
    def timeout(self) -> float: ...
    @property
    def dry_run(self) -> bool: ...
    @property
    def may_wait(self) -> bool: ...

def check_all(checks: Iterable[_Check], /) -> Decision:
    """Charges every `(limiter, key[, cost])` or none. The decision is the tightest."""

def acheck_all(checks: Iterable[_Check], /) -> Coroutine[Any, Any, Decision]: ...

@final
class Admin:
    """A view of a Redis or shm:// store. It does not count as a node."""

    def __new__(cls, store: str, *, timeout: _Time = 5.0) -> Self: ...
    def limiters(self) -> list[Listing]:
        """The store's limiters, by name."""
    def status(self, name: str, key: _Key) -> list[Status]:
        """What a key has used of each of a limiter's rates, shortest window first."""
    def reset(self, name: str, key: _Key, *, reason: str | None = None) -> None:
        """Forgets what a key has used and lifts its block, on every node."""
    @overload
    def block(
        self, name: str, key: _Key, seconds: _Time = 86400.0, *, reason: str | None = None
    ) -> Control:
        """Refuses a key or a network, or each of a list."""
    @overload
    def block(
        self, name: str, key: _Keys, seconds: _Time = 86400.0, *, reason: str | None = None
    ) -> list[Control]: ...
    @overload
    def block(
        self,
        name: _Limiters,
        key: _Key | _Keys,
        seconds: _Time = 86400.0,
        *,
        reason: str | None = None,
    ) -> list[Control]: ...
    @overload
    def exempt(
        self, name: str, key: _Key, seconds: _Time = 86400.0, *, reason: str | None = None
    ) -> Control:
        """Admits a key or a network whatever it has used, or each of a list."""
    @overload
    def exempt(
        self, name: str, key: _Keys, seconds: _Time = 86400.0, *, reason: str | None = None
    ) -> list[Control]: ...
    @overload
    def exempt(
        self,
        name: _Limiters,
        key: _Key | _Keys,
        seconds: _Time = 86400.0,
        *,
        reason: str | None = None,
    ) -> list[Control]: ...
    def override(
        self,
        name: str,
        key: _Key,
        rate: str,
        seconds: _Time = 86400.0,
        *,
        reason: str | None = None,
    ) -> Control:
        """Gives a key another rate. A window that it leaves out is not affected."""
    def set(
        self,
        name: str | _Limiters,
        rate: str | None = None,
        *,
        at_most: str | None = None,
        dry_run: bool | None = None,
        seconds: _Time = 86400.0,
        reason: str | None = None,
    ) -> list[Control]:
        """Replaces the rate in the code, caps every rate, or turns the dry run on or off."""
    def unset(
        self, name: str | _Limiters, key: _Key | _Keys | None = None, *, reason: str | None = None
    ) -> list[Control]:
        """Lifts the controls of keys or networks, or with no key what `set` did."""
    def controls(self, name: str, key: _Key | None = None) -> list[Control]:
        """The controls in force on a limiter and its keys, or those that bear on one key."""
    def top(
        self,
        name: str | None = None,
        count: int = 10,
        *,
        by: Literal["refused", "admitted"] = "refused",
        group: int | None = None,
        addresses: bool = False,
        since: _Time = 60.0,
    ) -> Top:
        """The keys or networks that were refused or admitted most, of one limiter or of all."""
    def log(self) -> list[LogEntry]:
        """The last 1,000 changes by operators, oldest first."""

@final
class Reader:
    def __new__(
        cls,
        is_asgi: bool,
        trusted_proxies: Sequence[str],
        ipv6_prefix: int,
        root_path: str | None = None,
    ) -> Self: ...
    @staticmethod
    def preflight_key(key: _Key) -> bytes: ...
    def client_key(self, request: Any, /) -> str: ...
    def path(self, request: Any, /) -> str: ...

@final
class Limit:
    def __new__(
        cls, limiter: Any, in_flight: Any, key: Any, cost: Any, refund_if: Any, route_of: Any
    ) -> Self: ...

@final
class Gate:
    """A check gives a `Claim` only if its limit has an `in_flight`."""

    def __new__(
        cls,
        reader: Reader,
        *,
        is_middleware: bool,
        headers: str,
        limit: Limit | None,
        routes: Sequence[tuple[str, Limit | None]],
        methods: Sequence[str] | None,
        exempt: Paths | Callable[[Any], Any] | None,
        observe: Callable[[Verdict], None],
        bridge: Bridge,
    ) -> Self: ...
    def check_one(self, limit: Limit, request: Any, is_repeated: bool, /) -> Any: ...
    def check(self, request: Any, raw: Any, ledger: Any, /) -> Verdict | Any | None: ...
    def begin(
        self, request: Any, raw: Any, ledger: Any, needs_key: bool = False, /
    ) -> Verdict | Pause | Any | None: ...

@final
class Bridge:
    def __new__(cls, wsgi: object, asgi: object) -> Self: ...

@final
class Claim:
    @property
    def in_flight(self) -> InFlight: ...
    @property
    def key(self) -> bytes: ...
    @property
    def verdict(self) -> Verdict | None: ...
    def settle(self, permit: Permit, /) -> Verdict | None: ...

@final
class Pause:
    @property
    def awaitable(self) -> Awaitable[Any] | None: ...
    def resume(self, answer: Any, /) -> Verdict | Pause | None: ...

@final
class Paths:
    def __new__(cls, patterns: Sequence[str]) -> Self: ...
    def __contains__(self, path: object, /) -> bool: ...

@final
class Reporter:
    def __new__(cls, folder: str, token: str) -> Self: ...
    def add(
        self, limiter: Limiter, entries: Sequence[tuple[str, str, bytes, bytes]], is_inherited: bool
    ) -> None: ...
    def copy(self) -> None: ...

@final
class Verdict:
    def __new__(cls, limiter: Limiter, decision: Decision, headers: str) -> Self: ...
    @property
    def limiter(self) -> Limiter: ...
    @property
    def allowed(self) -> bool: ...
    @property
    def decision(self) -> Decision: ...
    @property
    def status(self) -> int: ...
    @property
    def message(self) -> str: ...
    @property
    def retry_after(self) -> int | None: ...
    def conclude(self, status: int, /) -> None: ...
    def add_to(self, response: Any, /) -> Any: ...
    def add_asgi_lines(self, status: int, lines: list[tuple[bytes, bytes]], /) -> None: ...
    def add_wsgi_lines(self, status: int, lines: list[tuple[str, str]], /) -> None: ...
    def add_django_lines(self, status: int, store: dict[str, tuple[str, str]], /) -> None: ...
    def add_to_starlette(self, response: Any, /) -> None: ...
    def wsgi_headers(
        self, status: str, headers: Iterable[tuple[str, str]], /
    ) -> list[tuple[str, str]]: ...
    def changes(self, status: int, headers: Any, /) -> list[tuple[str, str]]: ...

@disjoint_base
class Entrance:
    def __new__(cls, *_args: Any, **_options: Any) -> Self: ...
    def _set_up(self, gate: Gate, /) -> None: ...
    async def __call__(self, scope: Any, receive: Any, send: Any) -> None: ...

@final
class Sender:
    def __new__(cls, scope: Any, send: Any, verdict: Verdict | None) -> Self: ...
    def __call__(self, message: Any) -> Awaitable[None]: ...
    def conclude(self, status: int, /) -> None: ...

@final
class Bell:
    def __new__(cls) -> Self: ...
    def fileno(self) -> int: ...
    def drain(self) -> list[int]: ...

def rate_text(
    limit: int | None, window: float, burst: int | None, billing_day: int | None
) -> str: ...
def run_command(arguments: Sequence[str], python: str, options: Sequence[str]) -> int: ...
def start_logging() -> None: ...
def stop_logging() -> None: ...
def pause_logging() -> None: ...
def resume_logging() -> None: ...
def close_after_interpreter(limiters: Sequence[Limiter]) -> None: ...
def close_all(objects: Sequence[object]) -> None: ...
def close_and_exit(
    objects: Sequence[object], exit: Callable[[int], NoReturn], status: int
) -> NoReturn: ...
def rejoin_all(limiters: Sequence[Limiter]) -> None: ...
