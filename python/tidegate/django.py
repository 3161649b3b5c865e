"""Limits on Django's views."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.core.exceptions import SynchronousOnlyOperation  # type: ignore[import-untyped, unused-ignore]
from django.http import HttpRequest, HttpResponse  # type: ignore[import-untyped, unused-ignore]

from tidegate import _django, _drf_login, _web
from tidegate._tidegate import ADMISSION, Verdict

__all__ = ["rate_limit"]

_View = TypeVar("_View", bound=Callable[..., Any])

# Methods of Django's and DRF's views whose result is not the response to a request.
_SETUP_METHODS = {
    "setup",
    "initial",
    "initialize_request",
    "perform_authentication",
    "check_permissions",
    "check_object_permissions",
    "check_throttles",
}
_NOT_REQUESTS = {"context", "form", "instance", "queryset", "serializer"}


def rate_limit(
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
) -> Callable[[_View], _View]:
    """A decorator that checks each request to a view, plain or async.

    `limiter`, `key`, `cost` and `exempt` may be functions of the request, and async ones for an
    async view. `exempt` may also be paths. `refusal(request, decision)` returns an `HttpResponse`.
    `refund_if(status)` says which responses cost nothing. The default key is the client's address.
    On a view of Django REST Framework, the functions are called after its authentication.
    """
    reads_request = any(map(callable, (limiter, key, cost, exempt)))
    exempt = _django.by_path_info(exempt)
    methods = None if methods is None else _web.words("methods", methods)
    reader = _web.reader(False, trusted_proxies, ipv6_prefix)
    new_guard = functools.partial(
        _web.Guard, reader, methods=methods, refund_if=refund_if, headers=headers
    )
    guard = new_guard(limiter, key=key, cost=cost, exempt=exempt, refusal=refusal)
    limiter, key, cost, exempt, async_refusal = map(
        _may_query, (limiter, key, cost, exempt, refusal)
    )
    check = guard.gate.check
    begin = new_guard(limiter, key=key, cost=cost, exempt=exempt, refusal=async_refusal).gate.begin

    def refuse(request: Any, verdict: Verdict, custom: _web.Refusal) -> Any:
        if custom is not None:
            return custom(request, verdict.decision)
        return HttpResponse(f"{verdict.message}\n", content_type=_web.PLAIN_TEXT)

    def decorate(view: _View) -> _View:
        _web.require_view(view)
        method = _method_being_decorated(view)
        if method is not None:
            _require_handler(method)
        else:
            _require_request_first(view)
        new_api_view = _drf_login.view_factory(view) if reads_request else None

        def limited(request: Any, *args: Any, **kwargs: Any) -> Any:
            ledger = _django.ledger_of(request)
            earlier, verdict = ledger.get(ADMISSION), None
            try:
                # A method such as `get` is given DRF's own request, which has logged in.
                if new_api_view is not None and isinstance(request, HttpRequest):
                    verdict, response = _drf_login.call_with_check(
                        functools.partial(view, request, *args, **kwargs),
                        functools.partial(check, request, request.META, ledger),
                        request,
                        new_api_view,
                    )
                else:
                    verdict = check(request, request.META, ledger)
                    if verdict is None or verdict.allowed:
                        response = view(request, *args, **kwargs)
            except Exception as error:
                _django.conclude(verdict, error)
                raise
            finally:
                _django.restore(ledger, earlier)
            if verdict is not None and not verdict.allowed:
                response = _web.now(refuse(request, verdict, refusal))
            return _django.add_headers(verdict, response)

        async def limited_async(request: Any, *args: Any, **kwargs: Any) -> Any:
            ledger = _django.ledger_of(request)
            earlier = ledger.get(ADMISSION)
            verdict = await _web.finish(begin(request, request.META, ledger))
            if verdict is not None and not verdict.allowed:
                return _django.add_headers(
                    verdict, await _web.settled(refuse(request, verdict, async_refusal))
                )
            try:
                return _django.add_headers(verdict, await view(request, *args, **kwargs))
            except Exception as error:
                _django.conclude(verdict, error)
                raise
            finally:
                _django.restore(ledger, earlier)

        if not _is_async(view):
            # Whether `dispatch` is async depends on its class, which is not known yet.
            if method is None:
                guard.require_plain_hooks("a synchronous view")
            return cast(_View, functools.wraps(view)(limited))
        if new_api_view is not None and hasattr(view, "cls"):
            raise TypeError("an async DRF view has not logged in yet; use tidegate.drf.throttle")
        return cast(_View, functools.wraps(view)(limited_async))

    return decorate


def _may_query(hook: Any) -> Any:
    """A plain hook for an async view. Django lets it load `request.user` only in a thread."""
    if not callable(hook) or iscoroutinefunction(hook):
        return hook

    def call(*args: Any) -> Any:
        try:
            return hook(*args)
        except SynchronousOnlyOperation:
            return sync_to_async(hook)(*args)

    return call


def _method_being_decorated(view: Any) -> Any:
    """At set-up `method_decorator` shows a decorator only a dummy. Its frame has the method."""
    if getattr(view, "__qualname__", None) != "_update_method_wrapper.<locals>.dummy":
        return None
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_name != "_multi_decorate":
        frame = frame.f_back
    return frame.f_locals.get("method", view)


def _require_handler(method: Any) -> None:
    name, parameters = getattr(method, "__name__", ""), inspect.signature(method).parameters
    after_self = [
        parameter
        for parameter in parameters.values()
        if parameter.name != "self" and parameter.kind < parameter.KEYWORD_ONLY
    ]
    if name in _SETUP_METHODS or not after_self or after_self[0].name in _NOT_REQUESTS:
        raise TypeError(
            f"rate_limit cannot refuse a request from {name}(); decorate dispatch, or a handler "
            "such as get or post"
        )


def _require_request_first(view: Any) -> None:
    if inspect.isfunction(view):
        names = view.__code__.co_varnames[: view.__code__.co_argcount]
        if names[:1] == ("self",) or names[1:2] == ("request",):
            raise TypeError(
                "rate_limit needs the request as the first argument; to decorate a method, pass "
                "rate_limit(...) to method_decorator"
            )


def _is_async(view: Any) -> bool:
    """The `dispatch` of an async class is a plain method, which `method_decorator` gives bound."""
    return iscoroutinefunction(view) or getattr(_django.instance_of(view), "view_is_async", False)
