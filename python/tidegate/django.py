"""Limits on Django's views."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from asgiref.sync import iscoroutinefunction
from django.http import HttpResponse  # type: ignore[import-untyped, unused-ignore]

from tidegate import _web
from tidegate._tidegate import Verdict

__all__ = ["rate_limit"]

_View = TypeVar("_View", bound=Callable[..., Any])


def rate_limit(
    limiter: _web.Limiters,
    *,
    key: _web.Key = None,
    cost: _web.Cost = 1,
    exempt: _web.Exempt = None,
    refusal: _web.Refusal = None,
    trusted_proxies: _web.Proxies = (),
    headers: _web.Headers = "x-ratelimit",
) -> Callable[[_View], _View]:
    """A decorator that checks each request to a view, plain or async.

    `limiter`, `key`, `cost` and `exempt` may be functions of the request, and async ones for an
    async view. `exempt` may also be paths. `refusal(request, decision)` returns an `HttpResponse`.
    The default key is the client's address.
    """
    gate = _web.gate(False, trusted_proxies, headers)
    guard = _web.Guard(gate, limiter, key, cost, exempt, refusal, lambda request: request.path_info)

    def refuse(request: Any, verdict: Verdict) -> Any:
        if refusal is not None:
            return refusal(request, verdict.decision)
        return HttpResponse(f"{verdict.message}\n", content_type=_web.PLAIN_TEXT)

    def decorate(view: _View) -> _View:
        _web.refuse_view_class(view)
        if inspect.isfunction(view) and view.__code__.co_varnames[:1] == ("self",):
            raise TypeError("to decorate a method, pass rate_limit(...) to method_decorator")

        def limited(request: Any, *args: Any, **kwargs: Any) -> Any:
            verdict = guard.check(request, request.META)
            if verdict is None or verdict.allowed:
                return _finish(verdict, view(request, *args, **kwargs))
            return _finish(verdict, _web.now(refuse(request, verdict)))

        async def limited_async(request: Any, *args: Any, **kwargs: Any) -> Any:
            verdict = await guard.acheck(request, request.META)
            if verdict is None or verdict.allowed:
                return _finish(verdict, await view(request, *args, **kwargs))
            return _finish(verdict, await _web.settled(refuse(request, verdict)))

        wrapper = limited_async if _is_async(view) else limited
        return cast(_View, functools.wraps(view)(wrapper))

    return decorate


def _is_async(view: Any) -> bool:
    """The `dispatch` of an async class is a plain method, which `method_decorator` gives bound."""
    instance = getattr(getattr(view, "func", None), "__self__", None)
    return iscoroutinefunction(view) or getattr(instance, "view_is_async", False)


def _finish(verdict: Verdict | None, response: Any) -> Any:
    # Django has its own message for a view that returns nothing.
    return response if verdict is None or response is None else _web.add_headers(verdict, response)
