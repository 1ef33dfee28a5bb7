"""Times steps on a GPU with one event each. It needs no CUPTI, and never waits while the job runs."""

from __future__ import annotations

import contextlib
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from kprof_trace._native import Tag, raw_clock_ns
from kprof_trace.capture.collectors.base import Collector, Data
from kprof_trace.capture.collectors.cuda import devices
from kprof_trace.capture.collectors.cuda.driver import Driver
from kprof_trace.capture.context import Context, Stop
from kprof_trace.capture.journal.base import Journal
from kprof_trace.capture.process import handlers
from kprof_trace.capture.process.uncompiled import nothing
from kprof_trace.model.reasons import Reason
from kprof_trace.model.tables import Step
from kprof_trace.model.timeline import Device
from kprof_trace.model.tracks import gpu_name

_LOOK_EVERY_NS = 10**9  # for a GPU, while the job has none
_TIMEOUT_SECONDS = 30  # at the end


class _Mark(NamedTuple):
    event: Any
    step: int | None  # that it ends
    time: int  # when it was recorded; for the first in the queue, about when it was done


class StepTimeCollector(Collector):
    """A step's time is that between two events on the job's current stream."""

    provides, writes_to_journal = (Data.STEP_TIMES,), True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.on_time: Callable[[Step], None] = nothing  # is told each step's time, on the GPU if one times the steps
        self._look_at = 0
        self._driver: Driver | None = None
        self._context: Any = None
        self._marks: deque[_Mark] = deque()
        self._spare: list[Any] = []

    def start(self, journal: Journal) -> None:
        self._journal = journal
        self._mark(None)

    def on_step(self, step: Step) -> None:
        if (self._driver or step.end >= self._look_at) and self._mark(step.number):
            self._write_finished(timeout=0)
        else:
            self.on_time(step)

    def on_pause(self) -> None:
        self._mark(None)

    def stop(self, why: Stop) -> None:
        self._write_finished(timeout=_TIMEOUT_SECONDS if why.is_last and why.may_wait else 0)

    def abandon(self) -> None:
        """The events belong to the parent's CUDA context."""

    def _mark(self, step: int | None) -> bool:
        """End a step, or with None only begin one. Returns whether a GPU times the steps."""
        if self._driver is None and raw_clock_ns() < self._look_at:
            return False
        with self._giving_up():
            if (found := self._stream()) and self._driver:
                with self._driver.inside(self._context):
                    if found[1] != int(self._context) or self._driver.is_capturing(found[0]):
                        return True  # the next mark ends no step, since it does not follow this one's number
                    event = self._spare.pop() if self._spare else self._driver.call("cuEventCreate", 0)
                    self._marks.append(_Mark(event, step, raw_clock_ns()))
                    self._driver.call("cuEventRecord", event, found[0])
        return self._driver is not None

    def _write_finished(self, timeout: float) -> None:
        done: list[Step] = []
        if self._driver and len(self._marks) > 1:
            with self._giving_up(), self._driver.inside(self._context):
                deadline = time.monotonic() + timeout
                while time.monotonic() < deadline and not self._driver.is_done(self._marks[-1].event):
                    time.sleep(0.001)
                done += self._finished(self._driver)
        for step in done:
            self._journal.write(Tag.DEVICE_STEP, step.start, step.end, number=step.number)
            self.on_time(step)

    def close(self) -> None:
        if self._driver:
            with self._giving_up(), self._driver.inside(self._context):
                for event in [*self._spare, *(mark.event for mark in self._marks)]:
                    self._driver.call("cuEventDestroy", event)
        self._driver, self._look_at = None, sys.maxsize

    def _finished(self, driver: Driver) -> Iterator[Step]:
        """An event is done no earlier than it was recorded, and no later than now. That places it well enough."""
        while len(self._marks) > 1 and driver.is_done(self._marks[0].event) and driver.is_done(self._marks[1].event):
            first, second = self._marks.popleft(), self._marks[0]
            length = max(round(float(driver.call("cuEventElapsedTime", first.event, second.event)) * 1e6), 0)
            end = min(max(first.time + length, second.time), raw_clock_ns())
            self._marks[0] = second._replace(time=end)
            self._spare.append(first.event)
            if second.step is not None and first.step in (None, second.step - 1):
                yield Step(second.step, end - length, end)

    def _stream(self) -> tuple[int, int] | None:
        """Return the job's stream and its context, without starting CUDA."""
        if TYPE_CHECKING:
            from torch import cuda as torch_cuda
        else:
            torch_cuda = sys.modules.get("torch.cuda")
        driver = self._driver or self._look()
        if driver is None:
            return None
        if hasattr(torch_cuda, "is_initialized") and torch_cuda.is_initialized():
            handle, context = driver.context_of(torch_cuda.current_stream())
        else:
            handle, context = 0, driver.primary_context(devices.in_use()[0])
        if self._driver is None:
            with driver.inside(context):
                device = gpu_name(int(driver.call("cuCtxGetDevice")))
            self.context.devices.setdefault(device, Device(device))
            self.context.publish(device=device)
            self._driver, self._context = driver, context
        return handle, int(context)

    def _look(self) -> Driver | None:
        self._look_at = raw_clock_ns() + _LOOK_EVERY_NS
        with contextlib.suppress(RuntimeError):  # there is no driver
            if devices.in_use():
                return Driver()
        return None

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            handlers.reraise_if_the_jobs(error)
            cause = "cuda-bindings is not installed" if isinstance(error, ImportError) else str(error)
            self.context.diagnostics.add(Reason.STREAM_RANGE_UNTIMED, detail=f"steps, since {cause}")
            self._driver, self._look_at = None, sys.maxsize
            self.context.publish(device="")
