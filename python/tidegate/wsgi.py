"""Rate limiting for any WSGI application."""

import functools
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import Any, TypeAlias

from tidegate import _app_routes, _holding, _web
from tidegate._tidegate import Claim, InFlight, Verdict
from tidegate._web import Route

__all__ = ["RateLimitMiddleware", "Route", "client_key"]

Environ: TypeAlias = dict[str, Any]
App: TypeAlias = Callable[[Environ, Any], Iterable[bytes]]


class RateLimitMiddleware:
    """Checks each request before `app` sees it.

    `routes` maps patterns such as `"POST /login"` to a limiter or a `Route`, which applies in place
    of `limiter`, or to `None`, which exempts. `per_route` counts each of the application's routes
    apart under `limiter`. `refund_if(status)` says which responses cost nothing. A permit of
    `in_flight` is held until the response ends or the client goes.

    `limiter`, `key`, `cost` and `exempt` may be functions of the environ. `exempt` may also be
    paths. `refusal(environ, decision)` returns a WSGI application, such as a Werkzeug response.
    The default key is the client's address.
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
        reader = _web.reader(False, trusted_proxies, ipv6_prefix)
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
        guard.require_plain_hooks("WSGI middleware")
        self._gate = guard.gate
        self._check = guard.gate.check

    def __call__(self, environ: Environ, start_response: Any) -> Iterable[bytes]:
        verdict = self._check(environ, environ, environ)
        if type(verdict) is Verdict:
            return self._answer(self.app, verdict, environ, start_response)
        if isinstance(verdict, list):
            return self._check_each(_web.Readings(self._gate, verdict), environ, start_response)
        return self._enter(self.app, verdict, environ, start_response)

    def _check_each(
        self, readings: _web.Readings, environ: Environ, start_response: Any
    ) -> Iterable[bytes]:
        verdict = readings.without_second_permit(readings.check_next(environ))
        app = functools.partial(self._check_each, readings) if readings.has_next() else self.app
        return self._enter(app, verdict, environ, start_response)

    def _enter(
        self, app: App, verdict: Verdict | Claim | None, environ: Environ, start_response: Any
    ) -> Iterable[bytes]:
        if not isinstance(verdict, Claim):
            return self._answer(app, verdict, environ, start_response)
        permit = verdict.in_flight.acquire(verdict.key)
        answer = functools.partial(self._answer, app, verdict.settle(permit))
        return _holding.Body(permit, answer, environ, start_response)

    def _answer(
        self, app: App, verdict: Verdict | None, environ: Environ, start_response: Any
    ) -> Iterable[bytes]:
        if verdict is None:
            return app(environ, start_response)
        if not verdict.allowed:
            return self._refuse(verdict, environ, start_response)
        try:
            # A lambda, because annotations would be evaluated for each request.
            return app(
                environ,
                lambda status, headers, exc_info=None: start_response(
                    status, verdict.wsgi_headers(status, headers), exc_info
                ),
            )
        except Exception:
            verdict.conclude(500)
            raise

    def _refuse(self, verdict: Verdict, environ: Environ, start_response: Any) -> Iterable[bytes]:
        def start(status: str, headers: Any, exc_info: Any = None) -> Any:
            if status.startswith("200"):
                status = f"{verdict.status} {HTTPStatus(verdict.status).phrase}"
            return start_response(status, verdict.wsgi_headers(status, headers), exc_info)

        if self._refusal is not None:
            response: App = _web.now(self._refusal(environ, verdict.decision))
            return response(environ, start)
        body = f"{verdict.message}\n".encode()
        start("200 OK", [("Content-Type", _web.PLAIN_TEXT), ("Content-Length", str(len(body)))])
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]


def client_key(environ: Environ, trusted_proxies: _web.Proxies = (), ipv6_prefix: int = 64) -> str:
    """The default key of a request, such as `192.0.2.1` or `2001:db8::/64`."""
    return _web.reader(False, trusted_proxies, ipv6_prefix).client_key(environ)
