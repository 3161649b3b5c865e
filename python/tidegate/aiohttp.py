"""Middleware that paces a session of aiohttp 3.12 or later."""

from datetime import timedelta
from typing import Any

from aiohttp import (
    BytesPayload,
    ClientHandlerType,
    ClientMiddlewareType,
    ClientRequest,
    ClientResponse,
    StreamReader,
)

from tidegate import _pacing
from tidegate._tidegate import Pacer, Ticket

__all__ = ["paced"]


def paced(
    pacer: Pacer,
    *,
    key: _pacing.KeyOf = None,
    cost: _pacing.CostOf = None,
    timeout: float | timedelta | None = None,
) -> ClientMiddlewareType:
    """For `ClientSession(middlewares=[...])`. Makes each request wait for `pacer`, and shows the
    pacer each response.

    `key(request)` gives a key, and `cost(request)` a dict of costs or a number of requests. A
    request that has waited for `timeout` seconds raises `TimeoutError`.
    """
    policy = _pacing.Policy(pacer, key, cost, timeout)

    async def middleware(request: ClientRequest, handler: ClientHandlerType) -> ClientResponse:
        body = await request.body.as_bytes() if isinstance(request.body, BytesPayload) else None
        arguments, tokens = policy.plan(request, request.url.path, body)
        ticket = await pacer.aacquire(**arguments)
        try:
            response = await handler(request)
        except BaseException as error:
            _pacing.failed(ticket, error)
            raise
        if _pacing.answered(ticket, tokens, response.status, list(response.raw_headers)):
            response.content = _Content(response.content, ticket)  # type: ignore[assignment]
        if response.connection is None:
            ticket.release()
        else:
            response.connection.add_callback(ticket.release)
        return response

    return middleware


def _watching(name: str) -> Any:
    async def read(self: "_Content", *args: Any, **options: Any) -> Any:
        result = await getattr(self.reader, name)(*args, **options)
        self.ticket.read_body(result[0] if isinstance(result, tuple) else result)
        return result

    return read


class _Content:
    """A response's `StreamReader`, which shows the ticket what is read from it."""

    def __init__(self, reader: StreamReader, ticket: Ticket) -> None:
        self.reader, self.ticket = reader, ticket

    def __getattr__(self, name: str) -> Any:
        return getattr(self.reader, name)

    read, readany, readchunk = map(_watching, ("read", "readany", "readchunk"))
    readexactly, readline, readuntil = map(_watching, ("readexactly", "readline", "readuntil"))
    # These call the methods above.
    __aiter__, iter_any = StreamReader.__aiter__, StreamReader.iter_any
    iter_chunked, iter_chunks = StreamReader.iter_chunked, StreamReader.iter_chunks
