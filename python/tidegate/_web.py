"""What the web integrations share: their options, and the path from a request to a verdict."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, replace
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import Any, Literal, TypeAlias, TypeVar
from uuid import UUID

from tidegate._tidegate import (
    Bridge,
    Claim,
    Decision,
    Gate,
    InFlight,
    Limit,
    Limiter,
    Paths,
    Pause,
    Reader,
    Sender,
    Verdict,
)

_T = TypeVar("_T")

Hook: TypeAlias = Callable[[Any], _T | Awaitable[_T]]
Limiters: TypeAlias = Limiter | Hook[Limiter]
InFlights: TypeAlias = InFlight | Hook[InFlight | None] | None
Address: TypeAlias = IPv4Address | IPv6Address | IPv4Network | IPv6Network
Key: TypeAlias = Hook[str | bytes | int | UUID | Address | None] | None
Cost: TypeAlias = int | Hook[int]
Exempt: TypeAlias = str | Iterable[str] | Hook[bool] | None
Refusal: TypeAlias = Callable[[Any, Decision], Any] | None
RefundIf: TypeAlias = Callable[[int], object] | None
Methods: TypeAlias = str | Iterable[str] | None
PerRoute: TypeAlias = bool | Hook[str | None]
Proxy: TypeAlias = str | Address
Proxies: TypeAlias = Proxy | Iterable[Proxy] | None
# Spelled as a union, because stubtest takes one `Literal` of several values for a function.
Headers: TypeAlias = Literal["x-ratelimit"] | Literal["ietf-draft-10"] | Literal["none"]

PLAIN_TEXT = "text/plain; charset=utf-8"

refusal_observers: list[Callable[[Verdict], None]] = []

_BRIDGE = Bridge(
    ContextVar("tidegate.wsgi", default=None), ContextVar("tidegate.asgi", default=None)
)


@dataclass(frozen=True)
class Route:
    """A limit in `routes` with options of its own.

    A `key`, `cost`, `refund_if` or `in_flight` that it leaves out is the middleware's.
    """

    limiter: Limiters | InFlight
    _: KW_ONLY
    in_flight: InFlights = None
    key: Key = None
    cost: Cost | None = None
    refund_if: RefundIf = None
    per_route: PerRoute = False


Routes: TypeAlias = Mapping[str, Route | Limiters | InFlight | None] | None


def reader(
    is_asgi: bool, trusted_proxies: Proxies, ipv6_prefix: int, root_path: str | None = None
) -> Reader:
    given = () if trusted_proxies is None else trusted_proxies
    # A network is iterable too, over every one of its addresses.
    entries = [given] if isinstance(given, Proxy) or not isinstance(given, Iterable) else given
    return Reader(is_asgi, [str(entry) for entry in entries], ipv6_prefix, root_path)


class Guard:
    """The options of one middleware or decorator, checked and made into a `gate`.

    Only a middleware has `routes`, `in_flight` and `route_finder`,
    which makes the function behind `per_route=True`.
    """

    def __init__(
        self,
        reader: Reader,
        limiter: Limiters | InFlight | None,
        *,
        key: Key,
        cost: Cost,
        exempt: Exempt,
        methods: Methods,
        refund_if: RefundIf,
        refusal: Refusal,
        headers: Headers,
        routes: Routes = None,
        in_flight: InFlights = None,
        per_route: PerRoute = False,
        route_finder: Callable[[], Hook[str | None]] | None = None,
    ) -> None:
        self._hooks: list[tuple[str, object]] = []
        self._add_hook("refusal", refusal)

        def limit(route: Route) -> Limit:
            route_of = route.per_route or None
            if route_of is True and route_finder is not None:
                route_of = route_finder()
            own = replace(
                route,
                in_flight=route.in_flight or in_flight,
                key=route.key or key,
                cost=cost if route.cost is None else route.cost,
                refund_if=route.refund_if or refund_if,
            )
            return self._limit(own, route_of, is_middleware=route_finder is not None)

        if not isinstance(routes, Mapping | None):
            raise TypeError(f"routes must be a dict, not {type(routes).__name__}")
        listed: list[tuple[str, Limit | None]] = []
        for pattern, value in (routes or {}).items():
            if not isinstance(pattern, str):
                raise TypeError(f"a route must be a str such as 'POST /login', not {pattern!r}")
            try:
                route = value if isinstance(value, Route | None) else Route(value)
                listed.append((pattern, None if route is None else limit(route)))
            except (TypeError, ValueError) as error:
                raise type(error)(f"route {pattern!r}: {error}") from None
        own = None
        if limiter is not None or in_flight is not None or per_route or not listed:
            own = limit(Route(limiter, per_route=per_route))  # type: ignore[arg-type]
        if callable(exempt):
            self._add_hook("exempt", exempt)
        self.gate = Gate(
            reader,
            is_middleware=route_finder is not None,
            headers=headers,
            limit=own,
            routes=listed,
            methods=None if methods is None else words("methods", methods),
            exempt=exempt if exempt is None or callable(exempt) else paths(exempt),
            observe=_observe,
            bridge=_BRIDGE,
        )

    def _limit(self, route: Route, route_of: object, is_middleware: bool) -> Limit:
        limiter: Any = route.limiter
        in_flight, cost = route.in_flight, route.cost
        if isinstance(limiter, InFlight):
            if not is_middleware:
                raise TypeError(
                    "only the ASGI and WSGI middleware can hold a permit of an InFlight"
                )
            limiter, in_flight = None, limiter
        has_only_permits = limiter is None and in_flight is not None
        if not (isinstance(limiter, Limiter) or callable(limiter) or has_only_permits):
            raise TypeError(
                f"limiter must be a tidegate.Limiter or a function that returns one: {limiter!r}"
            )
        if not callable(cost) and not (isinstance(cost, int) and cost >= 0):
            raise ValueError(f"cost must be a function or an int from 0 up, not {cost!r}")
        if inspect.iscoroutinefunction(route.refund_if):
            raise TypeError("refund_if cannot be async")
        self._hooks += [("limiter", limiter), ("in_flight", in_flight), ("cost", cost)]
        self._add_hook("key", route.key)
        self._add_hook("refund_if", route.refund_if)
        self._add_hook("per_route", route_of)
        return Limit(limiter, in_flight, route.key, cost, route.refund_if, route_of)

    def _add_hook(self, option: str, hook: Any) -> None:
        if hook is not None and not callable(hook):
            raise TypeError(f"{option} must be a function, not {type(hook).__name__}")
        self._hooks.append((option, hook))

    def require_plain_hooks(self, caller: str) -> None:
        for option, hook in self._hooks:
            if inspect.iscoroutinefunction(hook):
                raise TypeError(f"{option} is async, which {caller} cannot await")


class Readings:
    """The limits of a path that can be read in several ways, which stack as middleware does."""

    def __init__(self, gate: Gate, limits: list[Limit]) -> None:
        self._gate = gate
        self._limits = limits
        self._checked = 0
        self._claimed: list[tuple[InFlight, bytes]] = []

    def has_next(self) -> bool:
        return self._checked < len(self._limits)

    def check_next(self, request: Any) -> Any:
        self._checked += 1
        return self._gate.check_one(self._limits[self._checked - 1], request, self._checked > 1)

    def without_second_permit(self, outcome: Any) -> Any:
        if isinstance(outcome, Claim):
            if (outcome.in_flight, outcome.key) in self._claimed:
                return outcome.verdict
            self._claimed.append((outcome.in_flight, outcome.key))
        return outcome


async def finish(step: object, put_off: Callable[[], bool] | None = None) -> Verdict | Any | None:
    """Runs a check that `Gate.begin` began to its end.

    If it needs a key and finds none, a true `put_off()` ends it with `None`.
    """
    while isinstance(step, Pause):
        if step.awaitable is not None:
            step = step.resume(await step.awaitable)
        elif put_off is not None and put_off():
            return None
        else:
            step = step.resume(None)
    return step


async def serve(app: Any, scope: Any, receive: Any, sender: Sender) -> None:
    """Runs an ASGI application, whose exception the server will answer with a 500."""
    try:
        await app(scope, receive, sender)
    except Exception:
        sender.conclude(500)
        raise


def _observe(refusal: Verdict) -> None:
    for observe in refusal_observers:
        observe(refusal)


def now(result: Any) -> Any:
    if hasattr(result, "__await__"):
        if inspect.iscoroutine(result):
            result.close()
        raise TypeError("a synchronous view or middleware cannot call an async function")
    return result


async def settled(result: Any) -> Any:
    return await result if hasattr(result, "__await__") else result


def require_view(view: Any) -> None:
    if hasattr(view, "as_view"):
        raise TypeError("rate_limit cannot decorate a class; decorate the result of its as_view()")
    if not callable(view):
        raise TypeError(f"rate_limit(limiter) decorates a view, not a {type(view).__name__}")


def layers(view: Any) -> Iterator[Any]:
    """A view, and each one under its decorators."""
    while view is not None:
        yield view
        view = getattr(view, "__wrapped__", None)


def paths(exempt: str | Iterable[str]) -> Paths:
    if not isinstance(exempt, Iterable):
        raise TypeError(f"exempt must be a function or paths, not {type(exempt).__name__}")
    patterns = words("exempt", exempt)
    for path in patterns:
        if not path.startswith("/"):
            raise ValueError(f"an exempt path must start with '/', not {path!r}")
    return Paths(patterns)


def words(option: str, given: str | Iterable[str]) -> list[str]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for word in listed:
        if not isinstance(word, str):
            raise TypeError(f"{option} must be made of str, not {word!r}")
    return listed
