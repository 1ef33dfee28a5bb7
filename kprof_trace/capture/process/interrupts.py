"""Saves before SIGTERM and Ctrl-C have their usual effect, even when the main thread is stuck."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from kprof_trace import _native
from kprof_trace.capture.process import handlers, hidden
from kprof_trace.capture.process.patches import Patches

_STUCK_SECONDS = 1.5

# Takes the signal, whether it will end the process, and whether the main thread is stuck.
Save = Callable[[int, bool, bool], None]


class Interrupts:
    """Our handler stays in front. The job sees, and replaces, only the handler behind it."""

    def __init__(self, save: Save) -> None:
        self._save = save
        self._behind: dict[int, Any] = {}
        self._patches = Patches()
        self._heard = threading.Event()
        self._holds = 0
        self._held: list[tuple[int, FrameType | None]] = []
        self._watchdog_gone: threading.Event | None = None  # None while this is not open

    def open(self) -> None:
        """Python lets only the main thread handle signals."""
        if not handlers.on_main_thread():
            return
        _native.start_tapping()
        self._watchdog_gone = hidden.start(self._watch)
        for number in handlers.INTERRUPTS:
            if (handler := handlers.lookup(number)) is not None:  # None is a handler that native code set
                self._stand_before(number, handler)
        self._patches.wrap(_signal, "signal", self._replace_behind)
        self._patches.wrap(_signal, "getsignal", lambda original, number: self._behind.get(number, original(number)))

    def close(self, forked: bool = False) -> None:
        watchdog_gone, self._watchdog_gone = self._watchdog_gone, None
        if watchdog_gone is None:
            return
        self._patches.undo()
        for number, handler in self._behind.items():
            with contextlib.suppress(ValueError):  # off the main thread ours stays, and only passes signals on
                handlers.install(number, handler)
        _native.stop_tapping()
        if not forked:
            self._heard.set()
            watchdog_gone.wait()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """A handler runs between any two bytecodes, so one that comes while we save waits until we are done."""
        on_main = handlers.on_main_thread()
        with handlers.deferred():
            self._set_holds(self._holds + on_main)
            try:
                yield
            finally:
                self._set_holds(self._holds - on_main)
                while on_main and self._held and not self._holds:
                    self._handle(*self._held.pop(0))

    def _set_holds(self, holds: int) -> None:
        self._holds = holds
        _native.set_saving(holds > 0)

    def _stand_before(self, number: int, handler: Any) -> None:
        self._behind[number] = handler
        handlers.install(number, handler if handler == signal.SIG_IGN else self._handle)
        _native.tap_signal(number, handler == signal.SIG_DFL)

    def _replace_behind(self, original: Callable[..., Any], number: int, handler: Any) -> Any:
        is_ours = number in self._behind and handlers.on_main_thread()
        if not is_ours or not (callable(handler) or handler in (signal.SIG_DFL, signal.SIG_IGN)):
            return original(number, handler)
        previous = self._behind[number]
        self._stand_before(number, handler)
        return previous

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._heard.set()
        handler = self._behind[number]
        if self._holds and (number != signal.SIGINT or not self._held):  # a second Ctrl-C will not wait
            self._held.append((number, frame))
            return
        if not self._holds and self._watchdog_gone is not None:
            with self.held():
                self._save(number, handler == signal.SIG_DFL, False)
        if callable(handler):
            try:
                handler(number, frame)
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # leave this frame out
                raise
        elif handler == signal.SIG_DFL:
            _native.die_of_signal(number)

    def _watch(self) -> None:
        while number := _native.await_signal():
            if not self._heard.wait(_STUCK_SECONDS) and not self._holds:
                fatal = self._behind[number] == signal.SIG_DFL
                self._save(number, fatal, True)
                if fatal:
                    _native.die_of_signal(number)
                hidden.unlist()
            self._heard.clear()
