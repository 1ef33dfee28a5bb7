"""Saves before SIGTERM and Ctrl-C have their usual effect, even when the main thread is stuck."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from kprof_trace import _native
from kprof_trace.capture.process.patches import Patches

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_STUCK_SECONDS = 1.5

# Takes the signal, whether it will end the process, and whether the main thread is stuck.
Save = Callable[[int, bool, bool], None]


class Interrupts:
    """Our handler stays in front. The job sees, and replaces, only the handler behind it."""

    def __init__(self, save: Save) -> None:
        self._save = save
        self._behind: dict[int, Any] = {}
        self._install, self._lookup = _signal.signal, _signal.getsignal
        self._patches = Patches()
        self._heard = threading.Event()
        self._holds = 0
        self._held: list[tuple[int, FrameType | None]] = []
        self._pipe: tuple[int, int] | None = None
        self._watchdog: threading.Thread | None = None

    def open(self) -> None:
        """Python lets only the main thread handle signals."""
        if threading.current_thread() is not threading.main_thread():
            return
        self._pipe = os.pipe()
        os.set_blocking(self._pipe[1], False)
        for number in _SIGNALS:
            if (handler := self._lookup(number)) is not None:  # None is a handler that native code set
                self._stand_before(number, handler)
        self._patches.wrap(_signal, "signal", self._replace_behind)
        self._patches.wrap(_signal, "getsignal", lambda original, number: self._behind.get(number, original(number)))
        self._watchdog = threading.Thread(
            target=self._watch, args=self._pipe[:1], name="kprof_trace watchdog", daemon=True
        )
        self._watchdog.start()

    def close(self, forked: bool = False) -> None:
        pipe, self._pipe = self._pipe, None
        if pipe is None:
            return
        self._patches.undo()
        _native.stop_tapping()
        for number, handler in self._behind.items():
            _native.set_signal_fatal(number, False)
            with contextlib.suppress(ValueError):  # off the main thread ours stays, and only passes signals on
                self._install(number, handler)
        os.close(pipe[1])
        if self._watchdog and not forked:
            self._heard.set()
            self._watchdog.join()
        os.close(pipe[0])

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """A handler runs between any two bytecodes, so one that comes while we save waits until we are done."""
        on_main = threading.current_thread() is threading.main_thread()
        self._set_holds(self._holds + on_main)
        try:
            yield
        finally:
            self._set_holds(self._holds - on_main)
            while on_main and self._held and not self._holds:
                self._handle(*self._held.pop(0))

    def _set_holds(self, holds: int) -> None:
        self._holds = holds
        for number, handler in self._behind.items():
            # Saving a large trace keeps the GIL for long, too.
            _native.set_signal_fatal(number, handler == signal.SIG_DFL and not holds and self._pipe is not None)

    def _stand_before(self, number: int, handler: Any) -> None:
        assert self._pipe is not None
        self._install(number, handler if handler == signal.SIG_IGN else self._handle)
        self._behind[number] = handler
        _native.tap_signal(number, self._pipe[1])
        self._set_holds(self._holds)

    def _replace_behind(self, original: Callable[..., Any], number: int, handler: Any) -> Any:
        if number not in self._behind or not (callable(handler) or handler in (signal.SIG_DFL, signal.SIG_IGN)):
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
        if not self._holds and self._pipe is not None:
            with self.held():
                self._save(number, handler == signal.SIG_DFL, False)
        if callable(handler):
            handler(number, frame)
        elif handler == signal.SIG_DFL:
            _native.die_of_signal(number)

    def _watch(self, descriptor: int) -> None:
        while number := _native.await_signal(descriptor):
            if not self._heard.wait(_STUCK_SECONDS) and not self._holds:
                fatal = self._behind[number] == signal.SIG_DFL
                self._save(number, fatal, True)
                if fatal:
                    _native.die_of_signal(number)
            self._heard.clear()
