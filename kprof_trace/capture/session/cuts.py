"""Says when a long recording ends a part, so that its memory stays flat and little is left to do when it stops.

Converting a part beside the job slows that a little, so a recording of usual length is left whole.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from kprof_trace import _native
from kprof_trace.capture.journal.base import Journal
from kprof_trace.capture.process import hidden

_FIRST_EVENTS, _LATER_EVENTS = 500_000, 200_000
_FASTEST_EVENTS_PER_SECOND, _SHORTEST_WAIT_SECONDS = 1_500_000, 0.05
_PARALLEL_CORES = 1.2  # a job that uses more than this computes on several threads


class Cuts:
    def __init__(self, journal: Journal, *, are_wanted: bool) -> None:
        self._journal, self._are_wanted = journal, are_wanted
        self._cancelled = threading.Event()
        self.count, self._has_spare_core = 0, True

    @property
    def is_due(self) -> bool:
        return self._are_wanted and self._events_left() <= 0

    def add(self) -> bool:
        """Count a cut, and return whether to convert its part beside the job.

        A job that fills its cores would lose more that way than by a pause, since its threads wait for each other.
        """
        if not self.count:  # later readings would count our own thread
            self._has_spare_core = _native.has_spare_core()
        self.count += 1
        return self._has_spare_core

    def watch(self, cut: Callable[[], None]) -> None:
        """Until it is cancelled, cut from a thread of our own. That is for a job with no steps to cut between.

        Such a job cannot be paused, so it is left whole while its threads fill its cores: their operators would stall.
        """
        began, used = time.monotonic(), time.process_time()

        def has_room() -> bool:
            is_parallel = time.process_time() - used > _PARALLEL_CORES * (time.monotonic() - began)
            return self.count > 0 or not is_parallel or _native.has_spare_core()

        def keep_watch() -> None:
            while not self._cancelled.wait(
                max(self._events_left() / _FASTEST_EVENTS_PER_SECOND, _SHORTEST_WAIT_SECONDS)
            ):
                if self.is_due and has_room():
                    cut()

        if self._are_wanted:
            hidden.start(keep_watch)

    def cancel(self) -> None:
        if not self._cancelled.is_set():
            self._cancelled.set()

    def _events_left(self) -> int:
        return (_LATER_EVENTS if self.count else _FIRST_EVENTS) - self._journal.count_events()
