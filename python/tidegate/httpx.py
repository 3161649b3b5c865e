"""Transports that pace a client of `httpx` or `httpx2`, such as OpenAI's or Anthropic's."""

import contextlib
import sys
import zlib
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from tidegate import _pacing
from tidegate._tidegate import Pacer, Ticket

__all__ = ["AsyncPacedTransport", "PacedTransport"]

if TYPE_CHECKING:
    # It stands for the base class of either library.
    _Base = Any
else:
    _Base = object

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS

_stream_classes: dict[type, type] = {}


class _Paced(_Base):  # type: ignore[misc]
    _default_transport: str

    def __init__(
        self,
        pacer: Pacer,
        transport: Any = None,
        *,
        key: _pacing.KeyOf = None,
        cost: _pacing.CostOf = None,
        timeout: float | timedelta | None = None,
    ) -> None:
        self._policy = _pacing.Policy(pacer, key, cost, timeout)
        self._transport = transport

    def _prepare(self, request: Any) -> tuple[dict[str, Any], dict[str, int]]:
        # Only a request shows which of the two libraries this is.
        if self._transport is None:
            made = getattr(_library(type(request)), self._default_transport)()
            self._transport = self._transport or made
        body = getattr(request, "_content", None)
        arguments, tokens = self._policy.plan(request, request.url.path, body)
        # The answer's `usage` must be in an encoding that the standard library reads.
        if tokens and (accepted := request.headers.get("accept-encoding", "")) != "gzip, deflate":
            request.headers["accept-encoding"] = "gzip" if "gzip" in accepted else "identity"
        return arguments, tokens


class PacedTransport(_Paced):
    """Makes each request wait for `pacer`, and shows the pacer each response.

    `transport` sends the requests, and is by default the library's own. `key(request)` gives a key,
    and `cost(request)` a dict of costs or a number of requests. A request that has waited for
    `timeout` seconds raises `TimeoutError`.
    """

    _default_transport = "HTTPTransport"

    def handle_request(self, request: Any) -> Any:
        arguments, tokens = self._prepare(request)
        ticket = self._policy.pacer.acquire(**arguments)
        try:
            response = self._transport.handle_request(request)
        except BaseException as error:
            _pacing.failed(ticket, error)
            raise
        return _watched(response, ticket, tokens)

    def close(self) -> None:
        if self._transport is not None:
            self._transport.close()

    def __enter__(self) -> "PacedTransport":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncPacedTransport(_Paced):
    """`PacedTransport` for an `AsyncClient`."""

    _default_transport = "AsyncHTTPTransport"

    async def handle_async_request(self, request: Any) -> Any:
        arguments, tokens = self._prepare(request)
        ticket = await self._policy.pacer.aacquire(**arguments)
        try:
            response = await self._transport.handle_async_request(request)
        except BaseException as error:
            _pacing.failed(ticket, error)
            raise
        return _watched(response, ticket, tokens)

    async def aclose(self) -> None:
        if self._transport is not None:
            await self._transport.aclose()

    async def __aenter__(self) -> "AsyncPacedTransport":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def _library(kind: type) -> Any:
    names = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return sys.modules[next(name for name in names if name in ("httpx", "httpx2"))]


def _watched(response: Any, ticket: Ticket, tokens: dict[str, int]) -> Any:
    has_usage = _pacing.answered(ticket, tokens, response.status_code, response.headers.raw)
    if not response.is_closed:
        response.stream = _stream_class(type(response))(response.stream, ticket, has_usage)
        return response
    if has_usage:
        ticket.read_body(response.content)
    ticket.release()
    return response


def _stream_class(kind: type) -> type:
    """Each library wants its own base classes."""
    if kind not in _stream_classes:
        library = _library(kind)
        bases = (_Stream, library.SyncByteStream, library.AsyncByteStream)
        _stream_classes[kind] = type("PacedStream", bases, {})
    return _stream_classes[kind]


class _Stream:
    """A response's body, which holds the call's place in flight until it is closed."""

    def __init__(self, stream: Any, ticket: Ticket, has_usage: bool) -> None:
        self._stream, self._ticket, self._has_usage = stream, ticket, has_usage
        self._inflater: Any = None

    def _read(self, part: bytes) -> None:
        # JSON and events start with a printable character that is not zlib's `x`.
        if self._inflater is None and part:
            self._inflater = part[0] in b"\x1fx" and zlib.decompressobj(_GZIP_OR_ZLIB)
        if not self._inflater:
            return self._ticket.read_body(part)
        with contextlib.suppress(zlib.error):
            self._ticket.read_body(self._inflater.decompress(part))

    def __iter__(self) -> Iterator[bytes]:
        with self._ticket:
            for part in self._stream:
                if self._has_usage:
                    self._read(part)
                yield part

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._ticket:
            async for part in self._stream:
                if self._has_usage:
                    self._read(part)
                yield part

    def close(self) -> None:
        self._ticket.release()
        self._stream.close()

    async def aclose(self) -> None:
        self._ticket.release()
        await self._stream.aclose()
