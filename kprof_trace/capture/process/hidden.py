"""Threads that the job cannot notice: `threading` does not list them, and they take none of its signals."""

from __future__ import annotations

import _thread
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

idents: set[int] = set()


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """A thread that starts in this block stays so. Otherwise it would take a signal that the job means to `sigwait`."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def start(function: Callable[[], None]) -> threading.Event:
    """Run a function on a new thread, which does not hold up the exit. The event is set when it is over."""
    is_over = threading.Event()

    def run() -> None:
        idents.add(threading.get_ident())
        try:
            function()
        finally:
            unlist()
            idents.discard(threading.get_ident())
            is_over.set()

    with signals_blocked():
        _thread.start_new_thread(run, ())
    return is_over


def unlist() -> None:
    """Hide this thread again. `threading` lists any that asks who it is, as logging does."""
    getattr(threading, "_active", {}).pop(threading.get_ident(), None)
