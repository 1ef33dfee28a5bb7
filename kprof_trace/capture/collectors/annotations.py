"""Collects what the job's own Python tells us: ranges, marks, counters and garbage collections."""

from __future__ import annotations

import gc
import math
import threading
from collections.abc import Callable
from typing import Any

from kprof_trace import _native
from kprof_trace.capture import active
from kprof_trace.capture.collectors import calibration
from kprof_trace.capture.collectors.base import Collector
from kprof_trace.capture.context import Context
from kprof_trace.capture.journal.base import Journal
from kprof_trace.capture.process import handlers, hidden
from kprof_trace.model import args
from kprof_trace.model.reasons import Reason


class AnnotationCollector(Collector):
    provides, writes_to_journal = ("annotations",), True
    _slot: _native.Slot | None = None

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # A recording that a flight recorder makes on request finds that one listening, and must not measure.
        is_alone = active.session is None
        context.add_costs(calibration.remembered("ranges", calibration.of_ranges if is_alone else None))

    def start(self, journal: Journal) -> None:
        self._slot, name_thread = journal.slot, self.context.name_thread
        _native.start_annotations(journal.slot, args.simplify, lambda: name_thread(threading.current_thread()))

    def add_sample(self, name: object, value: Any) -> None:
        if self._slot is None:
            return
        try:
            number = float(value.detach() if hasattr(value, "detach") else value)
        except Exception as error:
            handlers.reraise_if_the_jobs(error)
            number = math.nan
        if math.isfinite(number):
            _native.add_sample(str(name), number)
        else:
            self.context.diagnostics.add(Reason.COUNTER_NOT_NUMERIC, detail=str(name))

    def close(self) -> None:
        if self._slot is not None:
            _native.stop_annotations(self._slot)
            self._slot = None


class GcCollector(Collector):
    provides, writes_to_journal = ("garbage collections",), True
    _callback: Callable[[str, dict[str, int]], None] | None = None

    def start(self, journal: Journal) -> None:
        self._callback = _native.make_gc_callback(journal.slot, hidden.idents)
        gc.callbacks.append(self._callback)

    def close(self) -> None:
        gc.callbacks[:] = [callback for callback in gc.callbacks if callback is not self._callback]
