"""Keeps limiters with a shared store right across `os.fork`, exit and `multiprocessing`."""

import atexit
import os
import threading
import weakref

from tidegate._tidegate import Limiter, close_after_interpreter, close_all, rejoin_all

# Not a WeakSet, which cannot be listed while another thread adds to it.
_live: set[weakref.ref[Limiter]] = set()
_watching_multiprocessing = False


def track(limiter: Limiter) -> None:
    global _watching_multiprocessing
    _live.add(weakref.ref(limiter, _live.discard))
    if not _watching_multiprocessing:
        _watching_multiprocessing = True
        _watch_multiprocessing()


def watch() -> None:
    atexit.register(lambda: close_after_interpreter(_limiters()))
    os.register_at_fork(after_in_child=lambda: rejoin_all(_limiters()))


def _limiters() -> list[Limiter]:
    return [limiter for ref in _live.copy() if (limiter := ref()) is not None]


def _watch_multiprocessing() -> None:
    """Its forked children leave by `os._exit`, which skips the core's flush at exit."""
    # Imported late, because a program with no shared store need not pay for it.
    from multiprocessing import parent_process, util

    def close_at_end(_: object = None) -> None:
        util.Finalize(None, _close_after_threads, exitpriority=-100)

    util.register_after_fork(Limiter, close_at_end)
    if parent_process() is not None:
        close_at_end()


def _close_after_threads() -> None:
    """A child runs its finalizers before it waits for its threads, which may still be checking."""
    ending = threading.current_thread()

    def running() -> list[threading.Thread]:
        ours = (ending, threading.current_thread(), threading.main_thread())
        return [t for t in threading.enumerate() if t.is_alive() and not t.daemon and t not in ours]

    def close() -> None:
        while threads := running():
            threads[0].join()
        close_all(_limiters())

    if running():
        threading.Thread(target=close, name="tidegate-close", daemon=False).start()
    else:
        close()
