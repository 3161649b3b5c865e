"""Limits on Flask's views."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar, cast

import flask
from werkzeug.exceptions import HTTPException

from tidegate import _web
from tidegate._tidegate import Verdict

__all__ = ["rate_limit"]

_View = TypeVar("_View", bound=Callable[..., Any])

_REFUSED = "tidegate.refused"

# Each attribute that is read through the proxy takes as long as a check.
_current_request = flask.request._get_current_object  # type: ignore[attr-defined]

_examined_apps: weakref.WeakSet[flask.Flask] = weakref.WeakSet()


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
    """A decorator that checks each request to a view.

    `limiter`, `key`, `cost` and `exempt` may be functions of the request. `exempt` may also be
    paths. A refusal calls `abort`, unless `refusal(request, decision)` returns what a view would.
    `refund_if(status)` says which responses cost nothing. The default key is the client's address.
    """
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
    )
    guard.require_plain_hooks("Flask")
    check = guard.gate.check

    def abort(verdict: Verdict) -> NoReturn:
        """It raises, because Flask ignores what some of its callbacks return."""
        flask.request.environ[_REFUSED] = True
        if refusal is None:
            flask.abort(verdict.status, verdict.message, retry_after=verdict.retry_after)
        flask.abort(flask.make_response(_web.now(refusal(flask.request, verdict.decision))))

    def check_late(request: flask.Request, given: Exception | flask.Response) -> Any:
        """For an error handler or `after_request`, where Flask makes any exception a 500.

        Returns the response to a refusal, or `None`.
        """
        environ = request.environ
        verdict = None if _REFUSED in environ else check(request, environ, environ)
        if verdict is None:
            return None
        if not verdict.allowed:
            try:
                abort(verdict)
            except HTTPException as error:
                response = flask.make_response(flask.current_app.handle_http_exception(error))
                return verdict.add_to(response)
        if isinstance(given, flask.Response):
            verdict.add_to(given)
        else:
            flask.after_this_request(verdict.add_to)
        return None

    def decorate(view: _View) -> _View:
        if (
            isinstance(view, flask.Flask | flask.Blueprint)
            or getattr(view, "__name__", None) == "wsgi_app"
        ):
            raise TypeError(
                "rate_limit decorates functions; to limit every view of an application or a "
                "blueprint, decorate a function that is registered with its before_request"
            )
        _web.require_view(view)
        is_async = inspect.iscoroutinefunction(view)

        @functools.wraps(view)
        def limited(*args: Any, **kwargs: Any) -> Any:
            request = _current_request()
            environ = request.environ
            # Flask gives a view its arguments by name, and these callbacks theirs by position.
            if args and isinstance(args[-1], Exception | flask.Response):
                refused = check_late(request, args[-1])
                if refused is not None:
                    return refused
            elif (verdict := check(request, environ, environ)) is not None:
                if not verdict.allowed:
                    flask.after_this_request(verdict.add_to)
                    abort(verdict)

                # It has no annotations, which would be evaluated for each request.
                def add_headers(response):  # type: ignore[no-untyped-def]
                    verdict.add_wsgi_lines(response.status_code, response.headers._list)
                    return response

                flask.after_this_request(add_headers)
            if is_async:
                return flask.current_app.ensure_sync(view)(*args, **kwargs)
            return view(*args, **kwargs)

        if inspect.isfunction(view):
            vars(view)["_tidegate_limited"] = limited
        return cast(_View, limited)

    return decorate


@flask.request_started.connect
def _limit_functions_registered_too_early(app: flask.Flask, **_: object) -> None:
    """Below `@rate_limit`, `@app.route` and its like register a function that nothing limits."""
    if app in _examined_apps:
        return
    places = list(_places(app))
    reachable = {id(layer) for table, at in places for layer in _web.layers(table[at])}
    for table, at in places:
        # `functools.wraps` copies the mark to other wrappers, where it does not point back.
        while (limited := getattr(table[at], "_tidegate_limited", None)) is not None:
            if limited.__wrapped__ is not table[at] or id(limited) in reachable:
                break
            table[at] = limited
    _examined_apps.add(app)


def _places(app: flask.Flask) -> Iterator[tuple[Any, Any]]:
    """Each dict or list, with a key or index, that holds a function called for a request."""
    handlers = [table for codes in app.error_handler_spec.values() for table in codes.values()]
    tables: list[Any] = [app.view_functions, *handlers]
    for table in tables:
        yield from ((table, key) for key in table)
    for lists in (app.url_value_preprocessors, app.before_request_funcs, app.after_request_funcs):
        for functions in lists.values():
            yield from ((functions, index) for index in range(len(functions)))
