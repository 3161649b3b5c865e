"""What differs between asyncio and trio: above all, how a call that waits is resumed.

The core's threads ring a bell, which is a socket that the event loop watches.
"""

import asyncio
import contextlib
import os
import sys
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any

from tidegate._tidegate import Bell


class Wakeups:
    """One per event loop, which keeps it alive while it runs."""

    def __init__(self) -> None:
        self.bell = Bell()
        self._parked: dict[int, Callable[[], object]] = {}

    def park(self, ticket: int) -> Generator[Any, Any, None]:
        """Sleeps until the bell rings for this ticket."""
        self._parked[ticket], woken = self._new_event()
        try:
            yield from woken.__await__()
        finally:
            self._parked.pop(ticket, None)

    def _new_event(self) -> tuple[Callable[[], object], Awaitable[object]]:
        raise NotImplementedError

    def _resume(self) -> None:
        for ticket in self.bell.drain():
            if wake := self._parked.pop(ticket, None):
                wake()


class _OnAsyncio(Wakeups):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._loop = loop
        loop.add_reader(self.bell.fileno(), self._resume)

    def _new_event(self) -> tuple[Callable[[], object], Awaitable[object]]:
        future = self._loop.create_future()
        return lambda: None if future.done() else future.set_result(None), future


class _OnTrio(Wakeups):
    def __init__(self, token: object) -> None:
        super().__init__()
        self._token = token
        self._trio = sys.modules["trio"]
        self._trio.lowlevel.spawn_system_task(self._watch)

    def _new_event(self) -> tuple[Callable[[], object], Awaitable[object]]:
        event = self._trio.Event()
        return event.set, event.wait()

    async def _watch(self) -> None:
        while True:
            await self._trio.lowlevel.wait_readable(self.bell.fileno())
            self._resume()


def _running_trio() -> Any:
    """The module, if this is one of its tasks. trio announces itself through sniffio."""
    sniffio = sys.modules.get("sniffio")
    return sys.modules["trio"] if sniffio and sniffio.thread_local.name == "trio" else None


# A value holds its loop, so the id cannot be reused. A forked child must not share a bell.
_by_loop: weakref.WeakValueDictionary[tuple[int, int], Wakeups] = weakref.WeakValueDictionary()


def running() -> Wakeups:
    trio = _running_trio()
    loop = trio.lowlevel.current_trio_token() if trio else asyncio.get_running_loop()
    key = (os.getpid(), id(loop))
    wakeups = _by_loop.get(key)
    if wakeups is None:
        wakeups = _by_loop[key] = _OnTrio(loop) if trio else _OnAsyncio(loop)
    return wakeups


def new_lock() -> contextlib.AbstractAsyncContextManager[Any]:
    lock: contextlib.AbstractAsyncContextManager[Any] = (_running_trio() or asyncio).Lock()
    return lock


def start_task(work: Callable[[], Coroutine[Any, Any, None]]) -> Callable[[], object]:
    """Runs `work` in the background, and returns a function that cancels it."""
    if not (trio := _running_trio()):
        return asyncio.create_task(work()).cancel
    scope = trio.CancelScope()

    async def run() -> None:
        # An error in a system task would end the whole server.
        with scope, contextlib.suppress(Exception):
            await work()

    trio.lowlevel.spawn_system_task(run)
    cancel: Callable[[], object] = scope.cancel
    return cancel
