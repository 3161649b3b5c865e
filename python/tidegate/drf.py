"""Limits on the views of Django REST Framework."""

import functools
from typing import Any, NoReturn

# Not `rest_framework.views`, which imports the default throttles while it is itself imported.
from rest_framework.exceptions import APIException, Throttled  # type: ignore[import-untyped, unused-ignore]

from tidegate import _django, _web
from tidegate._tidegate import ADMISSION, Gate, Verdict

__all__ = ["throttle"]


def throttle(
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
) -> type[Any]:
    """A throttle class: `throttle_classes = [throttle(limiter, key=lambda r: r.user.pk)]`.

    `limiter`, `key`, `cost` and `exempt` may be functions of DRF's request, after its login and
    permissions. `exempt` may also be paths. A refusal raises `Throttled`, unless
    `refusal(request, decision)` returns a response. `refund_if(status)` says which responses cost
    nothing. The default key is the client's address.
    """
    # Imported late, because it reads Django's settings.
    from rest_framework.throttling import BaseThrottle  # type: ignore[import-untyped, unused-ignore]

    reader = _web.reader(False, trusted_proxies, ipv6_prefix)
    exempt = _django.by_path_info(exempt)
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
    guard.require_plain_hooks("a throttle")
    options = {
        "_gate": guard.gate,
        "_refusal": staticmethod(refusal) if refusal else None,
        "_refunds": refund_if is not None,
    }
    return type("Throttle", (_Throttle, BaseThrottle), options)


class _Throttle:
    _gate: Gate
    _refusal: _web.Refusal
    _refunds: bool
    _wait: int | None = None

    def allow_request(self, request: Any, view: Any) -> bool:
        own = request._request
        ledger = _django.ledger_of(own)
        finish = view.finalize_response
        if type(finish) is not _Finish:
            finish = view.finalize_response = _Finish(finish, ledger)
        # DRF asks every throttle, but a refused request should spend no more allowances.
        if finish.is_refused:
            return True
        verdict = self._gate.check(request, own.META, ledger)
        if verdict is None:
            return True
        finish.verdicts.append(verdict)
        if verdict.allowed:
            if self._refunds:
                _conclude_on_error(view, verdict)
            return True
        finish.is_refused = True
        self._wait = verdict.retry_after
        if self._refusal is not None:
            finish.custom = _web.now(self._refusal(request, verdict.decision))
        elif verdict.status == _Unavailable.status_code:
            raise _Unavailable(verdict.message)
        elif verdict.decision.reason == "never_fits":
            raise Throttled(detail=verdict.message)
        elif getattr(view.throttled, "__qualname__", None) == "APIView.throttled":
            # DRF's own has no words for the limit. One that the application wrote stays.
            view.throttled = functools.partial(_throttled, verdict)
        return False

    def wait(self) -> int | None:
        return self._wait


def _throttled(verdict: Verdict, _request: Any, wait: float | None) -> NoReturn:
    raise Throttled(wait, verdict.message)


def _conclude_on_error(view: Any, verdict: Verdict) -> None:
    """An exception that DRF does not handle never comes to `finalize_response`."""
    raise_again = view.raise_uncaught_exception

    def conclude_and_raise(error: Exception) -> None:
        _django.conclude(verdict, error)
        raise_again(error)

    view.raise_uncaught_exception = conclude_and_raise


class _Unavailable(APIException):  # type: ignore[misc]
    status_code = 503
    default_code = "store_unreachable"


class _Finish:
    """One request's `finalize_response`, since DRF does not show a throttle the response."""

    __slots__ = ("_earlier", "_finalize", "_ledger", "custom", "is_refused", "verdicts")

    def __init__(self, finalize: Any, ledger: Any) -> None:
        self._finalize = finalize
        self._ledger = ledger
        self._earlier = ledger.get(ADMISSION)
        self.verdicts: list[Verdict] = []
        self.is_refused = False
        self.custom: Any = None

    def __call__(self, request: Any, response: Any, *args: Any, **kwargs: Any) -> Any:
        _django.restore(self._ledger, self._earlier)
        chosen = response if self.custom is None else self.custom
        response = self._finalize(request, chosen, *args, **kwargs)
        for verdict in self.verdicts:
            _django.add_headers(verdict, response)
        return response
