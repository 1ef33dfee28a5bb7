"""Samples every thread's Python stack and the machine's state, from native threads that never take the GIL."""

from __future__ import annotations

import faulthandler
import sys
import threading

from kprof_trace import _native
from kprof_trace.capture import active
from kprof_trace.capture.collectors.base import Collector, Data
from kprof_trace.capture.collectors.cuda import devices
from kprof_trace.capture.context import Context, Stop
from kprof_trace.capture.journal.base import Journal
from kprof_trace.capture.options import RecordOptions
from kprof_trace.capture.process import cgroups, hidden
from kprof_trace.model.reasons import Reason


class SamplingCollector(Collector):
    provides, writes_to_journal, if_unavailable = (Data.SAMPLES,), True, Reason.NOT_SAMPLED
    _samplers: _native.Samplers | None = None

    @classmethod
    def unavailable(cls, options: RecordOptions) -> str | None:
        if sys.platform != "linux":
            return "it needs Linux"
        return None if _native.read_own_stack() else "this interpreter's frames cannot be read through /proc/self/mem"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._main_thread = context.name_thread(threading.current_thread())
        self._is_alone = active.session is None  # or else a flight recorder is making a recording on request

    def start(self, journal: Journal) -> None:
        self._samplers = samplers = _native.Samplers(journal.slot, self._main_thread)
        quota, statistics = cgroups.cpu_quota() or (0, "")
        with hidden.signals_blocked():
            samplers.start_stacks(self._is_alone, faulthandler.is_enabled())
            samplers.start_cpu(quota, str(statistics), cgroups.memory_limit() or 0)
            if devices.may_be_present():
                samplers.start_gpus()

    def stop(self, why: Stop) -> None:
        if self._samplers and why.signal and not why.is_last:
            self._samplers.sample_stacks()
        super().stop(why)

    def close(self) -> None:
        if samplers := self._samplers:
            self._samplers = None
            samplers.stop()
