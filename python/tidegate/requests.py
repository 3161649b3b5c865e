"""An adapter that paces a session of `requests`."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from requests import PreparedRequest, Response
from requests.adapters import HTTPAdapter

from tidegate import _pacing
from tidegate._tidegate import Pacer, Ticket

__all__ = ["PacedAdapter"]


class PacedAdapter(HTTPAdapter):
    """Makes each request wait for `pacer`, and shows the pacer each response.

    `key(request)` gives a key, and `cost(request)` a dict of costs or a number of requests. A
    request that has waited for `timeout` seconds raises `TimeoutError`. Other options go to
    `HTTPAdapter`; the retries of `max_retries` happen beneath the pacer, which does not see them.
    """

    def __init__(
        self,
        pacer: Pacer,
        *,
        key: _pacing.KeyOf = None,
        cost: _pacing.CostOf = None,
        timeout: float | timedelta | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._policy = _pacing.Policy(pacer, key, cost, timeout)

    def send(self, request: PreparedRequest, *args: Any, **options: Any) -> Response:
        path = request.path_url.partition("?")[0]
        arguments, tokens = self._policy.plan(request, path, request.body)
        ticket = self._policy.pacer.acquire(**arguments)
        try:
            response = super().send(request, *args, **options)
        except BaseException as error:
            _pacing.failed(ticket, error)
            raise
        has_usage = _pacing.answered(ticket, tokens, response.status_code, response.headers)
        response.raw = _Body(response.raw, ticket, has_usage)
        return response


class _Body:
    """urllib3's response, which holds the call's place in flight until it ends or is closed."""

    def __init__(self, raw: Any, ticket: Ticket, has_usage: bool) -> None:
        vars(self).update(_raw=raw, _ticket=ticket, _has_usage=has_usage)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raw, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._raw, name, value)

    def __iter__(self) -> Iterator[bytes]:
        with self._ticket:
            yield from self._raw

    def stream(self, *args: Any, **options: Any) -> Iterator[bytes]:
        with self._ticket:
            for part in self._raw.stream(*args, **options):
                if self._has_usage:
                    self._ticket.read_body(part)
                yield part

    def close(self) -> None:
        self._ticket.release()
        self._raw.close()
