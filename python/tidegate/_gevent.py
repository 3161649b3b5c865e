"""Lets other greenlets run while one waits, by a socket that gevent's hub watches."""

import os
from typing import Any

from gevent import getcurrent  # type: ignore[import-untyped]
from gevent._hub_local import get_hub_if_exists  # type: ignore[import-untyped]
from gevent.hub import Waiter  # type: ignore[import-untyped]

from tidegate import _process
from tidegate._tidegate import Bell

_READABLE = 1


class Wakeups:
    """One per hub and process."""

    def __init__(self, hub: Any) -> None:
        self.bell = Bell()
        self.pid = os.getpid()
        self._hub = hub
        self._parked: dict[int, Any] = {}
        self._watcher = hub.loop.io(self.bell.fileno(), _READABLE)

    def wait(self, ticket: int) -> None:
        """Returns when the bell has rung for this ticket."""
        if not self._parked:
            self._watcher.start(self._resume)
        waiter = self._parked[ticket] = Waiter(self._hub)
        try:
            waiter.get()
        finally:
            del self._parked[ticket]
            # An active watcher would keep `gevent.wait()` from returning.
            if not self._parked:
                self._watcher.stop()

    def leave_to_parent(self) -> None:
        """A child must not read its parent's bell. Its waiters wake, and move to one of its own."""
        self._watcher.stop()
        for waiter in self._parked.values():
            self._hub.loop.run_callback(waiter.switch, None)

    def _resume(self) -> None:
        for ticket in self.bell.drain():
            if waiter := self._parked.get(ticket):
                waiter.switch(None)
                if self.pid != os.getpid():
                    return


def running() -> Wakeups | None:
    """`None` where there is no other greenlet to run, and in the hub, which cannot yield."""
    hub = get_hub_if_exists()
    if hub is None or hub is getcurrent() or _process.is_joining:
        return None
    wakeups: Wakeups | None = getattr(hub, "tidegate_wakeups", None)
    if wakeups is None:
        wakeups = hub.tidegate_wakeups = Wakeups(hub)
    return wakeups


def _after_fork() -> None:
    hub = get_hub_if_exists()
    if hub is not None and (inherited := vars(hub).pop("tidegate_wakeups", None)):
        inherited.leave_to_parent()


_process.fork_observers.append(_after_fork)
