"""The priority and tenant of the calls in a block, and what the paced transports have in common."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, Literal, TypeAlias

from tidegate._tidegate import Pacer, Ticket

KeyOf: TypeAlias = Callable[[Any], Any] | None
CostOf: TypeAlias = Callable[[Any], Mapping[str, int] | int] | None

current: ContextVar[tuple[str | None, Any] | None] = ContextVar("pacing", default=None)

# The errors and functions of httpx, requests and aiohttp that come before any of a request is sent.
_UNSENT = {"ConnectError", "ConnectTimeout", "PoolTimeout", "UnsupportedProtocol"}
_CONNECTING = {"_connect", "connect", "wait_for_connection", "_new_conn"}


@contextlib.contextmanager
def pacing(
    *, priority: Literal["high", "normal", "low"] | None = None, tenant: Any = None
) -> Iterator[None]:
    """Sets the priority and tenant of every pacer's calls inside it, in this thread or task.

    What it leaves out stays as an outer block has set it.
    """
    if priority not in (None, "high", "normal", "low"):
        raise ValueError(f"unknown priority {priority!r}; use high, normal or low")
    outer = current.get() or (None, None)
    token = current.set((priority or outer[0], outer[1] if tenant is None else tenant))
    try:
        yield
    finally:
        current.reset(token)


class Policy:
    """A transport's options."""

    def __init__(
        self, pacer: Pacer, key: KeyOf, cost: CostOf, timeout: float | timedelta | None
    ) -> None:
        if not isinstance(pacer, Pacer):
            raise TypeError(f"pacer must be a tidegate.Pacer, not {type(pacer).__name__}")
        self.pacer, self._key, self._cost, self._timeout = pacer, key, cost, timeout

    def plan(self, request: Any, path: str, body: object) -> tuple[dict[str, Any], dict[str, int]]:
        """The arguments of `acquire`, and the estimate of tokens if this is a call to a model."""
        body = body.encode(errors="replace") if isinstance(body, str) else body
        tokens = self.pacer.estimate(path, body) if isinstance(body, bytes) else {}
        arguments: dict[str, Any] = {**tokens, "timeout": self._timeout}
        if self._key is not None:
            arguments["key"] = self._key(request)
        if self._cost is not None:
            cost = self._cost(request)
            arguments.update(cost if isinstance(cost, Mapping) else {"requests": cost})
        return arguments, tokens


def answered(ticket: Ticket, tokens: dict[str, int], status: int, headers: Any) -> bool:
    """Returns whether the response's body will say how many tokens were used."""
    ticket.observe(status, headers)
    if tokens and status >= 300:
        ticket.settle(**dict.fromkeys(tokens, 0))
    return bool(tokens) and status < 300


def failed(ticket: Ticket, error: BaseException) -> None:
    """Gives the cost back if the request cannot have been sent."""
    if _was_connecting(error):
        ticket.cancel()
    ticket.release()


def _was_connecting(error: BaseException) -> bool:
    """A cancellation has no type that tells, so this goes by where the error was raised."""
    if type(error).__name__ in _UNSENT:
        return True
    if any(it.f_code.co_name in _CONNECTING for it, _ in traceback.walk_tb(error.__traceback__)):
        return True
    # requests passes urllib3's error as an argument, and that has a `reason`.
    inner = getattr(error, "reason", None) or next(iter(error.args), None)
    return isinstance(inner, BaseException) and _was_connecting(inner)
