"""Holds a request's permit until its response ends or its client goes.

A permit is released just before the end is sent, so that the client's next request finds it free.
"""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tidegate import _wakeups
from tidegate._tidegate import Permit

_BODIES = ("http.response.body", "http.response.zerocopysend", "http.response.pathsend")
_ENDS = ("http.disconnect", "websocket.disconnect")


class Connection:
    """The `receive` and `send` of an ASGI request.

    A server tells of a client's leaving only through `receive`, which an application that streams
    need not call. So this calls it too, and keeps what it gets for the application.
    """

    def __init__(self, permit: Permit, receive: Any, send: Any) -> None:
        self._permit = permit
        self._receive = receive
        self._send = send
        self._unread: collections.deque[Any] = collections.deque()
        self._turn = _wakeups.new_lock()
        self._is_gone = False
        self._stop_watching: Callable[[], object] | None = None

    async def receive(self) -> Any:
        if not self._unread:
            async with self._turn:
                if not self._unread:
                    await self._read()
        return self._unread.popleft()

    async def send(self, message: Any) -> None:
        kind = message["type"]
        if kind == "websocket.close" or (kind in _BODIES and not message.get("more_body")):
            self._permit.release()
        elif self._stop_watching is None and (kind in _BODIES or _starts_a_stream(message)):
            self._stop_watching = _wakeups.start_task(self._watch)
        await self._send(message)

    def close(self) -> None:
        self._permit.release()
        if self._stop_watching is not None:
            self._stop_watching()

    async def _read(self) -> None:
        message = await self._receive()
        self._unread.append(message)
        if message["type"] in _ENDS:
            self._is_gone = True
            self._permit.release()

    async def _watch(self) -> None:
        while not self._is_gone:
            async with self._turn:
                # An upload that the application is not reading must not pile up here.
                if self._is_gone or len(self._unread) > 1:
                    return
                await self._read()


def _starts_a_stream(message: Any) -> bool:
    headers = message.get("headers", ())
    # An iterator is left for the server to read.
    names = [name.lower() for name, _ in headers] if isinstance(headers, list | tuple) else []
    return message["type"] == "http.response.start" and b"content-length" not in names


class Body:
    """The iterable of a WSGI response. The server closes it when a write to the client fails."""

    def __init__(self, permit: Permit, app: Any, environ: Any, start_response: Any) -> None:
        self._permit = permit
        self._unsent: int | None = None

        def start(status: str, headers: Any, exc_info: Any = None) -> Any:
            lengths = (value for name, value in headers if name.lower() == "content-length")
            length = str(next(lengths, ""))
            self._unsent = int(length) if length.isdecimal() else None
            return start_response(status, headers, exc_info)

        try:
            self._chunks: Iterable[bytes] = app(environ, start)
        except BaseException:
            permit.release()
            raise

    def __iter__(self) -> Iterator[bytes]:
        with self._permit:
            for chunk in self._chunks:
                if self._unsent is not None:
                    self._unsent -= len(chunk)
                    if self._unsent <= 0:
                        self._permit.release()
                yield chunk

    def close(self) -> None:
        with self._permit:
            if hasattr(self._chunks, "close"):
                self._chunks.close()
