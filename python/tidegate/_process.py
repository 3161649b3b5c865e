"""Keeps shared limiters and the log right across a fork and an exit."""

import atexit
import contextlib
import importlib
import operator
import os
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import NoReturn

from tidegate._tidegate import (
    InFlight,
    Limiter,
    Pacer,
    close_after_interpreter,
    close_all,
    close_and_exit,
    pause_logging,
    rejoin_all,
    resume_logging,
    start_logging,
    stop_logging,
)

# Not a WeakSet, which cannot be listed while another thread adds to it.
_live: set[weakref.ref[Limiter | InFlight | Pacer]] = set()
_has_tracked = False
_pid = os.getpid()

is_joining = False
"""True while a forked child joins its stores, when no greenlet of its parent's may run yet."""

fork_observers: list[Callable[[], None]] = []
"""Called in a forked child, once its limiters have joined their stores."""


def track(limiter: Limiter | InFlight | Pacer) -> None:
    global _has_tracked
    _live.add(weakref.ref(limiter, _live.discard))
    if not _has_tracked:
        _has_tracked = True
        _pause_logging_at_forks()
        _close_at_os_exit()


def watch() -> None:
    atexit.register(lambda: close_after_interpreter(_limiters()))
    atexit.register(stop_logging)
    atexit.register(lambda: close_all(_pacers()))
    os.register_at_fork(after_in_child=notice_fork)
    if (uwsgi := sys.modules.get("uwsgi")) and hasattr(uwsgi, "worker_id"):
        _watch_uwsgi(uwsgi)
    else:
        start_logging()


def notice_fork() -> None:
    """Does nothing unless this process is new since the last call."""
    global _pid, is_joining
    if _pid != os.getpid():
        _pid = os.getpid()
        start_logging()
        for pacer in _pacers():
            pacer._after_fork()
        is_joining = True
        try:
            rejoin_all(_limiters())
        finally:
            is_joining = False
            for observe in fork_observers:
                observe()


def _pause_logging_at_forks() -> None:
    # Its own hooks must be registered first: they hold its lock across the fork and then replace
    # it, so a line written before that would wait for ever.
    importlib.import_module("logging")
    os.register_at_fork(
        before=pause_logging, after_in_parent=resume_logging, after_in_child=resume_logging
    )


def _watch_uwsgi(uwsgi: ModuleType) -> None:
    """uWSGI forks from C, and by default calls only the one function in its `post_fork_hook`."""
    # Not in the process that forks: if a thread there waited for the GIL, a new worker would wait
    # for ever to hand it over.
    if uwsgi.worker_id() > 0:
        start_logging()
    hooks = [start_logging, notice_fork, getattr(uwsgi, "post_fork_hook", None)]
    # Its first import replaces the hook, so that must not come later. It raises a bare `Exception`
    # when there is no master process.
    with contextlib.suppress(Exception):
        importlib.import_module("uwsgidecorators")
    hooks.append(getattr(uwsgi, "post_fork_hook", None))

    def after_fork() -> None:
        for hook in dict.fromkeys(filter(None, hooks)):
            hook()

    uwsgi.post_fork_hook = after_fork  # type: ignore[attr-defined]


def _limiters() -> list[Limiter]:
    return [limiter for ref in _live.copy() if isinstance(limiter := ref(), Limiter)]


def _pacers() -> list[Pacer]:
    return [pacer for ref in _live.copy() if isinstance(pacer := ref(), Pacer)]


def _close_at_os_exit() -> None:
    """The children of `multiprocessing`, RQ and Celery end by `os._exit`, which runs no handler."""
    exit_at_once = os._exit

    def _exit(status: int) -> NoReturn:
        status = operator.index(status)
        close_and_exit([ref() for ref in _live.copy()], exit_at_once, status)

    # So that it can still be pickled, as by `pool.submit(os._exit, 1)`.
    _exit.__module__, _exit.__qualname__, _exit.__doc__ = "os", "_exit", exit_at_once.__doc__
    os._exit = _exit
