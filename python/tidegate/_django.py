"""What the decorator and the throttle need of Django's requests and views."""

from typing import Any

from tidegate import _web
from tidegate._tidegate import ADMISSION, Verdict


def by_path_info(exempt: _web.Exempt) -> _web.Exempt:
    """Django has decoded the path in `META` already, so patterns are not matched with that."""
    if exempt is None or callable(exempt):
        return exempt
    paths = _web.paths(exempt)
    return lambda request: request.path_info in paths


def ledger_of(request: Any) -> Any:
    """The scope or environ that a middleware around Django saw."""
    own = getattr(request, "_request", request)
    return getattr(own, "scope", None) or own.META


def restore(ledger: Any, admission: object) -> None:
    """Ends a view's part in a request, so that a test can give the same request to it again."""
    if admission is None:
        ledger.pop(ADMISSION, None)
    else:
        ledger[ADMISSION] = admission


def add_headers(verdict: Verdict | None, response: Any) -> Any:
    if verdict is None:
        return response
    try:
        status, store = response.status_code, response.headers._store
    except AttributeError:
        # What is no response is for Django to complain of, or for a library over it to convert.
        return verdict.add_to(response) if hasattr(response, "status_code") else response
    if not verdict.allowed:
        return verdict.add_to(response)
    verdict.add_django_lines(status, store)
    return response


def conclude(verdict: Verdict | None, error: Exception) -> None:
    """Gives `refund_if` the status with which Django answers an exception."""
    from django.core import exceptions  # type: ignore[import-untyped, unused-ignore]
    from django.http import Http404, multipartparser  # type: ignore[import-untyped, unused-ignore]

    bad = (
        exceptions.BadRequest,
        exceptions.SuspiciousOperation,
        multipartparser.MultiPartParserError,
    )
    statuses = {Http404: 404, exceptions.PermissionDenied: 403, bad: 400, Exception: 500}
    if verdict is not None:
        verdict.conclude(next(code for kind, code in statuses.items() if isinstance(error, kind)))


def instance_of(view: Any) -> Any:
    """The view object, if this is one of its methods as `method_decorator` gives it."""
    for layer in _web.layers(view):
        if (instance := getattr(getattr(layer, "func", None), "__self__", None)) is not None:
            return instance
    return None
