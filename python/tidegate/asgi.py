"""Rate limiting for any ASGI application."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, TypeAlias

from tidegate import _app_routes, _holding, _web
from tidegate._tidegate import Claim, Entrance, InFlight, Sender, Verdict
from tidegate._web import Route

__all__ = ["RateLimitMiddleware", "Route", "client_key"]

Scope: TypeAlias = MutableMapping[str, Any]
Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
App: TypeAlias = Callable[[Scope, Receive, Send], Awaitable[None]]


class RateLimitMiddleware(Entrance):
    """Checks each request and WebSocket handshake before `app` sees it.

    `routes` maps patterns such as `"POST /login"` to a limiter or a `Route`, which applies in place
    of `limiter`, or to `None`, which exempts. `per_route` counts each of the application's routes
    apart under `limiter`. `refund_if(status)` says which responses cost nothing. A permit of
    `in_flight` is held until the response ends or the client goes.

    `limiter`, `key`, `cost` and `exempt` may be functions of the scope, plain or async. `exempt`
    may also be paths. `refusal(scope, decision)` returns an ASGI application, such as a Starlette
    response. The default key is the client's address.
    """

    def __init__(
        self,
        app: App,
        limiter: _web.Limiters | InFlight | None = None,
        *,
        routes: _web.Routes = None,
        per_route: _web.PerRoute = False,
        in_flight: _web.InFlights = None,
        key: _web.Key = None,
        cost: _web.Cost = 1,
        exempt: _web.Exempt = None,
        methods: _web.Methods = None,
        refund_if: _web.RefundIf = None,
        refusal: _web.Refusal = None,
        trusted_proxies: _web.Proxies = (),
        ipv6_prefix: int = 64,
        headers: _web.Headers = "x-ratelimit",
    ) -> None:
        self.app = app
        self._refusal = refusal
        reader = _web.reader(True, trusted_proxies, ipv6_prefix, _app_routes.root_path(app))
        guard = _web.Guard(
            reader,
            limiter,
            key=key,
            cost=cost,
            exempt=exempt,
            methods=methods,
            refund_if=refund_if,
            refusal=refusal,
            headers=headers,
            routes=routes,
            in_flight=in_flight,
            per_route=per_route,
            route_finder=lambda: _app_routes.finder(app, reader),
        )
        self._gate = guard.gate
        self._set_up(guard.gate)

        async def call(scope: Scope, receive: Receive, send: Send) -> None:
            await self(scope, receive, send)

        # Servers take an application for ASGI 2 unless this attribute is a coroutine function.
        # A call goes to the type, and so never pays for it.
        vars(self)["__call__"] = call

    async def _finish(self, step: object, scope: Scope, receive: Receive, send: Send) -> None:
        """Takes over a request that needs more than headers on its response."""
        if isinstance(step, list):
            return await self._check_each(_web.Readings(self._gate, step), scope, receive, send)
        await self._enter(self.app, await _web.finish(step), scope, receive, send)

    async def _check_each(
        self, readings: _web.Readings, scope: Scope, receive: Receive, send: Send
    ) -> None:
        verdict = readings.without_second_permit(await _web.finish(readings.check_next(scope)))
        app = functools.partial(self._check_each, readings) if readings.has_next() else self.app
        await self._enter(app, verdict, scope, receive, send)

    async def _enter(
        self, app: App, verdict: Verdict | Claim | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if not isinstance(verdict, Claim):
            return await self._answer(app, verdict, scope, receive, send)
        permit = await verdict.in_flight.aacquire(verdict.key)
        with contextlib.closing(_holding.Connection(permit, receive, send)) as client:
            await self._answer(app, verdict.settle(permit), scope, client.receive, client.send)

    async def _answer(
        self, app: App, verdict: Verdict | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if verdict is not None and not verdict.allowed:
            return await self._send_refusal(verdict, scope, receive, send)
        await _web.serve(app, scope, receive, Sender(scope, send, verdict))

    async def _send_refusal(
        self, verdict: Verdict, scope: Scope, receive: Receive, send: Send
    ) -> None:
        prefix = ""
        if scope["type"] == "websocket":
            await receive()
            if "websocket.http.response" not in (scope.get("extensions") or ()):
                return await send({"type": "websocket.close"})
            prefix = "websocket."
        send_with_headers = Sender(scope, send, verdict)

        def send_refusal(message: Message) -> Awaitable[None]:
            if message.get("status") == 200:
                message = {**message, "status": verdict.status}
            return send_with_headers(message)

        if self._refusal is not None:
            response = await _web.settled(self._refusal(scope, verdict.decision))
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


def client_key(scope: Scope, trusted_proxies: _web.Proxies = (), ipv6_prefix: int = 64) -> str:
    """The default key of a request, such as `192.0.2.1` or `2001:db8::/64`."""
    return _web.reader(True, trusted_proxies, ipv6_prefix).client_key(scope)
