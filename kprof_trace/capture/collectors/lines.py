"""With `stacks=True`, records which line of the user's code the recording's thread is on."""

from __future__ import annotations

import threading

from kprof_trace import _native
from kprof_trace.capture.collectors.base import Collector, Data
from kprof_trace.capture.context import Stop
from kprof_trace.capture.journal.base import Journal
from kprof_trace.knowledge import frames


class LineCollector(Collector):
    provides, writes_to_journal = (Data.LINES,), True
    _is_following = False

    def warm_up(self) -> None:
        if not self._is_following:
            self._libraries = frames.libraries_here()

    def start(self, journal: Journal) -> None:
        self.follow(journal.slot)

    def follow(self, slot: _native.Slot) -> None:
        self.context.name_thread(threading.current_thread())
        self._is_following = _native.start_lines(slot, self._libraries.match)

    def can_be_cut(self, *, between_steps: bool) -> bool:
        return between_steps

    def stop(self, why: Stop) -> None:
        if self._is_following:
            _native.flush_line()
        super().stop(why)

    def close(self) -> None:
        if self._is_following:
            self._is_following = False
            _native.stop_lines()
