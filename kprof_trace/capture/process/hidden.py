"""Threads that the job cannot notice: `threading` does not list them, and they take none of its signals."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from kprof_trace import _native

idents: set[int] = set()


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """Threads that start in this block inherit the mask, and so cannot take a signal that the job `sigwait`s for.

    SIGBUS stays open. A write to a truncated buffer raises it on the writer's thread, and if blocked it ends the job.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGBUS})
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

    if sys.is_finalizing():  # the thread would never get the GIL
        raise RuntimeError("the interpreter is ending")
    with signals_blocked():
        _native.start_thread(run)
    return is_over


class Worker:
    """Runs functions on one thread, which starts when it is first needed and lasts as long as the process."""

    def __init__(self) -> None:
        self.tid = -1
        self._pid = 0  # that the thread is in
        self._tasks: queue.SimpleQueue[tuple[Callable[[], object], Future[None]]]

    def run(self, function: Callable[[], object]) -> None:
        """Run a function, wait for it, and raise what it raises. Only one thread may call this at a time."""
        if self._pid != os.getpid():
            self._tasks = queue.SimpleQueue()
            start(self._serve)
            self._pid = os.getpid()
        outcome: Future[None] = Future()
        self._tasks.put((function, outcome))
        outcome.result()

    def _serve(self) -> None:
        self.tid = threading.get_native_id()
        while True:
            self._perform(*self._tasks.get())

    @staticmethod
    def _perform(function: Callable[[], object], outcome: Future[None]) -> None:
        try:
            function()
            unlist()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)


def unlist() -> None:
    """Hide this thread again. `threading` lists any that asks who it is, as logging does."""
    getattr(threading, "_active", {}).pop(threading.get_ident(), None)
