"""When a session records: all the time, for some steps, or between two moments."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from kprof_trace.capture.process import hidden
from kprof_trace.errors import TraceError
from kprof_trace.model.number_sets import Numbers, NumberSet

_NEVER = sys.maxsize
_RETRY_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class Window:
    first_step: int = 0
    end_step: int = _NEVER  # the first that is not recorded
    flush_every: int | None = None
    # For a window that a timer opens and closes. They are on the monotonic clock, which a host's processes share.
    opens_at: float | None = None
    closes_at: float | None = None

    def warms_up_in(self, step: int) -> bool:
        return step == self.first_step - 1

    def opens_with(self, step: int) -> bool:
        return step == self.first_step and (self.opens_at is None or time.monotonic() >= self.opens_at)

    def closes_with(self, step: int) -> bool:
        return step >= self.end_step

    def is_cut_short_at(self, step: int) -> bool:
        return step < self.end_step < _NEVER

    def flushes_after(self, steps_recorded: int) -> bool:
        return self.flush_every is not None and steps_recorded % self.flush_every == 0

    def depends_on(self, steps_so_far: int) -> bool:
        """Whether those steps have decided anything yet. If not, they can be taken back."""
        has_flushed = self.flush_every is not None and steps_so_far >= self.flush_every
        return has_flushed or self != Window(flush_every=self.flush_every)

    def has_timed_out(self) -> bool:
        return self.closes_at is not None and time.monotonic() >= self.closes_at


def checked_window(steps: Numbers | None, flush_every: int | None) -> Window:
    if flush_every is not None and (not isinstance(flush_every, int) or flush_every < 1):
        raise TraceError(f"flush_every: {flush_every!r} is not a positive number of steps")
    if steps is None:
        return Window(flush_every=flush_every)
    ranges = sorted(NumberSet.of(steps, "steps").ranges, key=lambda numbers: numbers.start)
    whole = range(ranges[0].start, ranges[-1].stop) if ranges else range(0)
    if not whole or whole.start < 0 or sum(map(len, ranges)) != len(whole):
        raise TraceError(f"steps: {steps!r} is not one run of steps, such as 3:7")
    return Window(first_step=whole.start, end_step=whole.stop, flush_every=flush_every)


class Timer:
    """Opens and closes a timed window, from a thread of its own. For any other window it does nothing."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self._cancelled = threading.Event()

    def start(self, open_window: Callable[[], None], close_window: Callable[[], bool]) -> None:
        """`close_window` is called again for as long as it returns False."""

        def keep_time() -> None:
            for moment, action in ((self._window.opens_at, open_window), (self._window.closes_at, close_window)):
                if moment is None or self._cancelled.wait(moment - time.monotonic()):
                    return
                while action() is False and not self._cancelled.wait(_RETRY_SECONDS):
                    pass
                hidden.unlist()

        if self._window.opens_at is not None:
            hidden.start(keep_time)

    def cancel(self) -> None:
        self._cancelled.set()
