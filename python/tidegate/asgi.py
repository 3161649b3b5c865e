"""Rate limiting for any ASGI application."""

from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from typing import Any, TypeAlias

from tidegate import _web
from tidegate._tidegate import Limiter, Verdict

__all__ = ["RateLimitMiddleware", "client_key"]

Scope: TypeAlias = MutableMapping[str, Any]
Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
App: TypeAlias = Callable[[Scope, Receive, Send], Awaitable[None]]

ROUTE_VERDICTS = "tidegate.verdicts"
"""Where in the scope a route's limits leave their verdicts, for a middleware to show."""

_STARTS = frozenset(["http.response.start", "websocket.http.response.start"])


class RateLimitMiddleware:
    """Checks each request and WebSocket handshake before `app` sees it.

    `limiter`, `key`, `cost` and `exempt` may be functions of the scope, plain or async. `exempt`
    may also be paths. `refusal(scope, decision)` returns an ASGI application, such as a Starlette
    response. The default key is the client's address.
    """

    def __init__(
        self,
        app: App,
        limiter: _web.Limiters,
        *,
        key: _web.Key = None,
        cost: _web.Cost = 1,
        exempt: _web.Exempt = None,
        refusal: _web.Refusal = None,
        trusted_proxies: _web.Proxies = (),
        headers: _web.Headers = "x-ratelimit",
    ) -> None:
        self.app = app
        gate = _web.gate(True, trusted_proxies, headers)
        self._guard = _web.Guard(gate, limiter, key, cost, exempt, refusal, path_of)
        self._try_check = gate.try_check
        # With no hook to call, a request needs no coroutine of its own.
        has_hooks = key is not None or cost != 1 or exempt is not None
        self._plain = limiter if isinstance(limiter, Limiter) and not has_hooks else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        verdict = None if self._plain is None else self._try_check(self._plain, scope)
        if verdict is None:
            verdict = await self._guard.acheck(scope, scope)
        elif not verdict.allowed:
            _web.observed(verdict)
        if verdict is None or verdict.allowed:
            return await self.app(scope, receive, with_headers(scope, send, verdict))
        await self._refuse(verdict, scope, receive, send)

    async def _refuse(self, verdict: Verdict, scope: Scope, receive: Receive, send: Send) -> None:
        prefix = ""
        if scope["type"] == "websocket":
            await receive()
            if "websocket.http.response" not in (scope.get("extensions") or ()):
                return await send({"type": "websocket.close"})
            prefix = "websocket."
        send_with_headers = with_headers(scope, send, verdict)

        def send_refusal(message: Message) -> Awaitable[None]:
            if message.get("status") == 200:
                message = {**message, "status": verdict.status}
            return send_with_headers(message)

        if self._guard.refusal is not None:
            response = await _web.settled(self._guard.refusal(scope, verdict.decision))
            await response(scope, receive, send_refusal)
            return
        body = f"{verdict.message}\n".encode()
        lines = [
            (b"content-type", _web.PLAIN_TEXT.encode()),
            (b"content-length", b"%d" % len(body)),
        ]
        start = {"type": f"{prefix}http.response.start", "status": verdict.status, "headers": lines}
        await send_refusal(start)
        await send({"type": f"{prefix}http.response.body", "body": body})


def client_key(scope: Scope, trusted_proxies: _web.Proxies = ()) -> str:
    """The default key of a request, such as `192.0.2.1` or `2001:db8::/64`."""
    return _web.gate(True, trusted_proxies).key(scope).decode()


def path_of(scope: Scope) -> str:
    """The path as the application's routes spell it."""
    path: str = scope["path"]
    below_root = path.removeprefix(scope.get("root_path", ""))
    return below_root if below_root.startswith("/") else path


def with_headers(scope: Scope, send: Send, verdict: Verdict | None) -> Send:
    """A `send` that shows the tightest of this verdict and those of the route."""

    # Not a coroutine, which would cost each chunk of a body another frame.
    def send_with_headers(message: "Message") -> "Awaitable[None]":
        if message["type"] in _STARTS:
            status = message["status"]
            lines: Sequence[Sequence[bytes]] = message.get("headers", ())
            if ROUTE_VERDICTS in scope:
                for of_route in scope[ROUTE_VERDICTS]:
                    lines = of_route.asgi_headers(status, lines)
            if verdict is not None:
                lines = verdict.asgi_headers(status, lines)
            message = {**message, "headers": lines}
        return send(message)

    return send_with_headers
