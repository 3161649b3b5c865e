"""Limits on FastAPI's routes and routers."""

from collections.abc import AsyncIterator

from fastapi import HTTPException, Response
from fastapi.requests import HTTPConnection
from starlette.exceptions import HTTPException as StarletteHTTPException

from tidegate import _web, asgi
from tidegate._tidegate import ROUTE_VERDICTS, Decision, Sender, Verdict, path_of

__all__ = ["RateLimit", "RateLimitHeaders"]


class RateLimit:
    """A dependency that checks a request: `dependencies=[Depends(RateLimit(limiter))]`.

    `limiter`, `key`, `cost` and `exempt` may be functions of the `Request`, plain or async.
    `exempt` may also be paths. A refusal raises `HTTPException`, unless
    `refusal(request, decision)` returns a `Response`. The default key is the client's address.

    Its value is the `Decision`, or `None` for an exempt request.
    """

    def __init__(
        self,
        limiter: _web.Limiters,
        *,
        key: _web.Key = None,
        cost: _web.Cost = 1,
        exempt: _web.Exempt = None,
        refusal: _web.Refusal = None,
        trusted_proxies: _web.Proxies = (),
        headers: _web.Headers = "x-ratelimit",
    ) -> None:
        gate = _web.gate(True, trusted_proxies, headers)
        self._guard = _web.Guard(gate, limiter, key, cost, exempt, refusal, _path_of)

    async def __call__(
        self, request: HTTPConnection, response: Response
    ) -> AsyncIterator[Decision | None]:
        verdict = await self._guard.acheck(request, request.scope)
        if verdict is None:
            yield None
            return
        request.scope.setdefault(ROUTE_VERDICTS, []).append(verdict)
        if not verdict.allowed:
            raise await self._refusal(request, verdict)
        _web.add_headers(verdict, response)
        try:
            yield verdict.decision
        except StarletteHTTPException as error:
            raise _with_headers(error, verdict) from error.__cause__

    async def _refusal(self, request: HTTPConnection, verdict: Verdict) -> Exception:
        if self._guard.refusal is None:
            headers = dict(verdict.changes(verdict.status, {}))
            return HTTPException(verdict.status, verdict.message, headers)
        custom = await _web.settled(self._guard.refusal(request, verdict.decision))
        # A dependency can end a request only by raising, and is too late to call
        # `add_exception_handler`. This is the table that Starlette built from those calls.
        request.scope["starlette.exception_handlers"][0].setdefault(_Refused, _send_response)
        return _Refused(_web.add_headers(verdict, custom))


class RateLimitHeaders:
    """Middleware that puts the headers of `RateLimit` on every response of a limited route.

    FastAPI drops a dependency's headers when a route returns a `Response` of its own, or raises
    anything but an `HTTPException`. `tidegate.asgi.RateLimitMiddleware` restores them too, so an
    application needs only one of the two.
    """

    def __init__(self, app: asgi.App) -> None:
        self.app = app

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        await self.app(scope, receive, Sender(scope, send, None))


class _Refused(Exception):
    """Not an `HTTPException`, which a handler for its status would take first."""

    def __init__(self, response: Response) -> None:
        self.response = response


async def _send_response(_: HTTPConnection, refused: _Refused) -> Response:
    return refused.response


def _with_headers(error: StarletteHTTPException, verdict: Verdict) -> StarletteHTTPException:
    """A copy, because an application may raise one exception for every client."""
    # `copy.copy` would call a subclass's `__init__` with the wrong arguments.
    shown = type(error).__new__(type(error), *error.args)
    vars(shown).update(vars(error))
    headers = dict(error.headers or {})
    shown.headers = headers | dict(verdict.changes(error.status_code, headers))
    return shown.with_traceback(error.__traceback__)


def _path_of(request: HTTPConnection) -> str:
    return path_of(request.scope)
