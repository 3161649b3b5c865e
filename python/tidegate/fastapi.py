"""Limits on FastAPI's routes and routers."""

import contextlib
import functools
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from fastapi import HTTPException, Response
from fastapi.dependencies.utils import solve_dependencies
from fastapi.requests import HTTPConnection
from starlette.exceptions import HTTPException as StarletteHTTPException

from tidegate import _fastapi_login, _fastapi_status, _web, asgi
from tidegate._tidegate import ROUTE_VERDICTS, Decision, Pause, Sender, Verdict

__all__ = ["RateLimit", "RateLimitHeaders"]

# Where FastAPI keeps the exit stack of a request's dependencies, since 0.118.
_EXIT_STACK = "fastapi_inner_astack"


class RateLimit:
    """A dependency that checks a request: `dependencies=[Depends(RateLimit(limiter))]`.

    `limiter`, `key`, `cost` and `exempt` may be functions of the `Request`, plain or async.
    `exempt` may also be paths. A refusal raises `HTTPException`, unless
    `refusal(request, decision)` returns a `Response`. The default key is the client's address.

    `refund_if(status)` says which responses cost nothing.

    In `dependencies`, a limit whose functions do not find the user yet is checked after the route's
    other dependencies, one of which may be the login.

    Its value is the `Decision`, or `None` for an exempt request.
    """

    def __init__(
        self,
        limiter: _web.Limiters,
        *,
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
        reader = _web.reader(True, trusted_proxies, ipv6_prefix)
        self._begin = _web.Guard(
            reader,
            limiter,
            key=key,
            cost=cost,
            exempt=exempt,
            methods=methods,
            refund_if=refund_if,
            refusal=refusal,
            headers=headers,
        ).gate.begin
        self._custom_refusal = refusal
        self._refunds = refund_if is not None

    async def __call__(self, request: HTTPConnection, response: Response) -> Decision | None:
        scope = request.scope
        stack = scope[_EXIT_STACK]
        if self._refunds and _fastapi_status.IS_WATCHED not in scope:
            _fastapi_status.watch(request)
        try:
            step = self._begin(request, scope, scope, True)
            if type(step) is Pause:
                hold = functools.partial(self._hold, request, response, stack)
                step = await _web.finish(step, hold)
        except AttributeError:
            # As from `request.state.user`.
            if self._hold(request, response, stack):
                return None
            raise
        if not isinstance(step, Verdict):
            return None
        if not step.allowed:
            raise await self._refusal(request, step)
        self._admit(scope, response, stack, step)
        return step.decision

    # FastAPI spends almost as long on a generator as on a trivial route, so only one that keeps
    # its exit stack to itself is given one.
    if not TYPE_CHECKING and _EXIT_STACK not in solve_dependencies.__code__.co_consts:
        _check = __call__

        async def __call__(
            self, request: HTTPConnection, response: Response
        ) -> AsyncIterator[Decision | None]:
            async with contextlib.AsyncExitStack() as stack:
                request.scope[_EXIT_STACK] = stack
                yield await self._check(request, response)

    def _hold(
        self, request: HTTPConnection, response: Response, stack: contextlib.AsyncExitStack
    ) -> bool:
        """Moves the check behind the route's other dependencies, if there are any."""
        is_held = True

        async def check() -> None:
            nonlocal is_held
            is_held = False
            scope = request.scope
            verdict = await _web.finish(self._begin(request, scope, scope))
            if verdict is not None and not verdict.allowed:
                raise await self._refusal(request, verdict)
            if verdict is not None:
                self._admit(scope, response, stack, verdict)

        async def check_after_failure(_kind: object, error: object, _traceback: object) -> None:
            # A failed login counts too, if the functions can do without a user.
            if is_held and isinstance(error, Exception):
                with contextlib.suppress(AttributeError):
                    await check()

        if not _fastapi_login.hold(request, check, RateLimit):
            return False
        stack.push_async_exit(check_after_failure)
        return True

    def _admit(
        self, scope: Any, response: Response, stack: contextlib.AsyncExitStack, verdict: Verdict
    ) -> None:
        scope.setdefault(ROUTE_VERDICTS, []).append(verdict)
        # What remains after a refund is known only once the response starts.
        if not self._refunds:
            verdict.add_asgi_lines(response.status_code or 200, response.raw_headers)
            on_error = _HeadersOnError()
            on_error.verdict = verdict
            stack.push(on_error)

    async def _refusal(self, request: HTTPConnection, verdict: Verdict) -> Exception:
        request.scope.setdefault(ROUTE_VERDICTS, []).append(verdict)
        if self._custom_refusal is None:
            headers = dict(verdict.changes(verdict.status, {}))
            return HTTPException(verdict.status, verdict.message, headers)
        custom = await _web.settled(self._custom_refusal(request, verdict.decision))
        # A dependency can end a request only by raising, and is too late to call
        # `add_exception_handler`.
        _fastapi_status.exception_handlers(request).setdefault(_Refused, _send_response)
        verdict.add_to_starlette(custom)
        return _Refused(custom)


class RateLimitHeaders:
    """Middleware that puts the headers of `RateLimit` on every response of a limited route.

    FastAPI drops a dependency's headers when a route returns a `Response` of its own, or raises
    anything but an `HTTPException`. `tidegate.asgi.RateLimitMiddleware` restores them too.
    """

    def __init__(self, app: asgi.App) -> None:
        self.app = app

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        scope[_fastapi_status.IS_WATCHED] = True
        await _web.serve(self.app, scope, receive, Sender(scope, send, None))


class _HeadersOnError:
    """Puts a verdict's headers on an `HTTPException` that the route raises."""

    __slots__ = ("verdict",)
    verdict: Verdict

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None and isinstance(error, StarletteHTTPException):
            raise _with_headers(error, self.verdict) from error.__cause__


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
