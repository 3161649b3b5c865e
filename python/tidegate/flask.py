"""Limits on Flask's views."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import flask

from tidegate import _web

__all__ = ["rate_limit"]

_View = TypeVar("_View", bound=Callable[..., Any])

_examined_apps: weakref.WeakSet[flask.Flask] = weakref.WeakSet()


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
    """A decorator that checks each request to a view.

    `limiter`, `key`, `cost` and `exempt` may be functions of the request. `exempt` may also be
    paths. A refusal calls `abort`, unless `refusal(request, decision)` returns what a view would.
    The default key is the client's address.
    """
    gate = _web.gate(False, trusted_proxies, headers)
    guard = _web.Guard(gate, limiter, key, cost, exempt, refusal, lambda request: request.path)

    def decorate(view: _View) -> _View:
        _web.refuse_view_class(view)
        if isinstance(view, flask.Flask | flask.Blueprint):
            raise TypeError(
                "rate_limit decorates functions; to limit every view of an application or a "
                "blueprint, decorate a function that is registered with its before_request"
            )

        @functools.wraps(view)
        def limited(*args: Any, **kwargs: Any) -> Any:
            verdict = guard.check(flask.request, flask.request.environ)
            if verdict is not None:
                flask.after_this_request(functools.partial(_web.add_headers, verdict))
                if not verdict.allowed:
                    if refusal is None:
                        flask.abort(verdict.status, verdict.message)
                    return _web.now(refusal(flask.request, verdict.decision))
            return flask.current_app.ensure_sync(view)(*args, **kwargs)

        if inspect.isfunction(view):
            vars(view)["_tidegate_limited"] = limited
        return cast(_View, limited)

    return decorate


@flask.request_started.connect
def _limit_views_routed_too_early(app: flask.Flask, **_: object) -> None:
    """Below `@rate_limit`, `@app.route` registers the bare view, which nothing would limit."""
    if app in _examined_apps:
        return
    reachable = {id(layer) for view in app.view_functions.values() for layer in _layers(view)}
    for endpoint, view in list(app.view_functions.items()):
        # `functools.wraps` copies the mark to other wrappers, where it does not point back.
        while (limited := getattr(view, "_tidegate_limited", None)) is not None:
            if limited.__wrapped__ is not view or id(limited) in reachable:
                break
            app.view_functions[endpoint] = view = limited
    _examined_apps.add(app)


def _layers(view: Any) -> list[Any]:
    return [view, *_layers(view.__wrapped__)] if hasattr(view, "__wrapped__") else [view]
