"""Works out whether a job is dying, and of what, from the errors, exits and signals that its session hears of."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import NamedTuple

from kprof_trace import _native
from kprof_trace._native import Tag, raw_clock_ns
from kprof_trace.capture.journal.base import Journal
from kprof_trace.capture.process import handlers
from kprof_trace.capture.process.announce import reporting_failure
from kprof_trace.model.fields import Ended, Field
from kprof_trace.util.text import abridged

_LONGEST_MESSAGE, _MOST_FRAMES = 2000, 100
_HANDLING_NS = 120 * 10**9  # a job that exits so soon after a signal does so because of it
_EXITING_NS = 10 * 10**9  # a job that lives for longer after `sys.exit` has caught that


class _Death(NamedTuple):
    how: Ended
    message: str
    time: int
    thread: int
    step: int | None
    stack: str


class Deaths:
    def __init__(self, current_step: Callable[[], tuple[int, int]]) -> None:
        """The function returns the number of the step that is under way, and its start."""
        self._current_step = current_step
        self._certain: _Death | None = None
        self._signal: _Death | None = None
        self._exit: _Death | None = None

    def note_error(self, error: BaseException | None) -> None:
        """This has ended the recorded block, or the program."""
        if isinstance(error, SystemExit | KeyboardInterrupt) and self._is_recent(self._signal, _HANDLING_NS):
            self._certain = self._signal
        elif error is not None and not isinstance(error, GeneratorExit):
            with reporting_failure():
                self._certain = self._of_error(error)

    def note_signal(self, name: str) -> None:
        main = threading.main_thread()
        frames = traceback.walk_stack(sys._current_frames().get(main.ident or 0))
        self._signal = self._here(Ended.SIGNAL, name, frames)._replace(thread=main.native_id or -1)

    def note_exit_status(self, status: object) -> None:
        if handlers.on_main_thread():
            self._exit = self._of_exit(status, sys.exception(), traceback.walk_stack(sys._getframe()))

    def note_process_ends(self, *, is_by_signal: bool = False) -> None:
        if self._certain:
            return
        if is_by_signal:
            self._certain = self._signal
        elif uncaught := _uncaught_error():
            self.note_error(uncaught)
        elif self._exit and self._is_recent(self._exit, _EXITING_NS) and self._exit.step == self._step():
            self._certain = self._signal if self._is_recent(self._signal, _HANDLING_NS) else self._exit

    def write(self, journal: Journal) -> None:
        if death := self._certain:
            values = {Field.HOW_IT_ENDED.value: death.how.value, Field.PYTHON_STACK.value: death.stack}
            step = {} if death.step is None else {Field.LAST_STEP.value: death.step}
            journal.write(Tag.ENDING, death.time, death.time, death.message, values | step, number=death.thread)

    def _of_error(self, error: BaseException) -> _Death | None:
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        if isinstance(error, SystemExit):
            death = self._of_exit(error.code, error.__context__, frames)
        elif isinstance(error, KeyboardInterrupt):
            death = self._here(Ended.SIGNAL, "SIGINT", frames)
        else:
            death = self._here(Ended.EXCEPTION, _message(error), frames)
        # The ranges that it was raised in have ended since.
        since = _native.unwinding_since(error)
        return death._replace(time=since) if death and since > self._current_step()[1] else death

    def _of_exit(
        self, status: object, handled: BaseException | None, frames: Iterable[tuple[FrameType, int]]
    ) -> _Death | None:
        """A launcher catches its worker's error, and exits. The error is then what counts."""
        if status is None or (isinstance(status, int) and not status % 256):
            return None
        if isinstance(handled, Exception):
            return self._of_error(handled)
        message = f"exit status {status:d}" if isinstance(status, int) else "exit status 1"
        return self._here(Ended.EXIT, f"{message}: {status}" if isinstance(status, str) else message, frames)

    def _here(self, how: Ended, message: str, frames: Iterable[tuple[FrameType, int]]) -> _Death:
        lines = [f"{frame.f_code.co_filename}({line}): {frame.f_code.co_name}" for frame, line in frames]
        lines = [line for line in lines if not line.endswith("_call_impl")]  # these only pass on a module's call
        message, stack = abridged(message, _LONGEST_MESSAGE), "\n".join(lines[:_MOST_FRAMES])
        return _Death(how, message, raw_clock_ns(), threading.get_native_id(), self._step(), stack)

    def _step(self) -> int | None:
        """Until its first step has ended, a job may have none."""
        return self._current_step()[0] or None

    @staticmethod
    def _is_recent(death: _Death | None, limit_ns: int) -> bool:
        return death is not None and raw_clock_ns() - death.time < limit_ns


def _message(error: BaseException) -> str:
    errors = [error] if error.__cause__ is None else [error, error.__cause__]
    return "\nIts cause: ".join("".join(traceback.format_exception_only(one)).strip() for one in errors)


def _uncaught_error() -> BaseException | None:
    """A prompt, a notebook and pytest set `sys.last_value` too, and go on."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or error.__traceback__ is None or hasattr(sys, "ps1"):
        return None
    outermost = error.__traceback__.tb_frame
    return error if not outermost.f_back and outermost.f_globals.get("__name__") in ("__main__", "runpy") else None
