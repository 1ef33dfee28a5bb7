"""Runs one save at a time beside the job."""

from __future__ import annotations

import threading
from collections.abc import Callable

from kprof_trace._native import raw_clock_ns
from kprof_trace.capture.process import hidden


class Background:
    def __init__(self) -> None:
        self._is_over: threading.Event | None = None
        self._span: tuple[int, int] | None = None

    def start(self, work: Callable[[], object]) -> None:
        def timed() -> None:
            start = raw_clock_ns()
            work()
            self._span = start, raw_clock_ns()

        try:
            self._is_over = hidden.start(timed)
        except RuntimeError:  # the interpreter is ending, or has too many threads
            work()

    def wait(self) -> None:
        if self._is_over:
            self._is_over.wait()

    def take_span(self) -> tuple[int, int] | None:
        """Return when the last save ran, once."""
        span, self._span = self._span, None
        return span
