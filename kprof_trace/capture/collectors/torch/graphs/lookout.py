"""Watches torch's captures and replays of CUDA graphs, from the start of a recording, whenever its window opens."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from kprof_trace._native import raw_clock_ns
from kprof_trace.capture.context import Context
from kprof_trace.capture.process import handlers
from kprof_trace.capture.process.patches import Patches
from kprof_trace.capture.process.uncompiled import uncompiled
from kprof_trace.model.reasons import Reason
from kprof_trace.util.choices import Engine

if TYPE_CHECKING:
    from kprof_trace.capture.collectors.torch.graphs.capturing import Capturing, Recorded
    from kprof_trace.capture.collectors.torch.graphs.stand_ins import StandIns

# A graph may be captured in one recording, and replayed in a later one.
_recorded: weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, Recorded] = weakref.WeakKeyDictionary()


class GraphLookout:
    _only_capture: ClassVar = threading.Lock()

    def __init__(self, context: Context) -> None:
        self.replays: list[tuple[int, int, Recorded | None]] | None = None  # threads and times, while a collector asks
        self._context, self._patches = context, Patches()
        self._graph: weakref.ref[torch.cuda.CUDAGraph] | None = None
        self._capturing: Capturing | None = None
        self._stand_ins: StandIns | None = None
        if torch.version.cuda and context.options.engine != Engine.KINETO:
            self._patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._begin)
            self._patches.wrap(torch.cuda.CUDAGraph, "capture_end", self._end)
            self._patches.wrap(torch.cuda.CUDAGraph, "replay", self._replay)

    def step_aside(self) -> None:
        """The recording's own collectors are about to start, and must find torch as it is without us."""
        if self._stand_ins:
            self._stand_ins.stop()

    def close(self) -> None:
        self._patches.undo()
        if self._capturing:
            self._capturing.abandon()
            self._release()

    def _begin(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        from kprof_trace.capture.collectors.torch.native import build

        _recorded.pop(original.__self__, None)
        can_record = False
        with self._inside_the_job():  # what is slow comes before the capture
            from kprof_trace.capture.collectors.cuda.driver import Driver
            from kprof_trace.capture.collectors.torch.graphs.capturing import Capturing
            from kprof_trace.capture.collectors.torch.graphs.stand_ins import StandIns

            driver, can_record = Driver(), not build.obstacle()
            self._stand_ins = self._stand_ins or StandIns(self._context)
        result = original(*arguments, **keywords)
        with self._inside_the_job():
            if can_record and self._stand_ins and self._only_capture.acquire(blocking=False):
                with contextlib.ExitStack() as undo:
                    undo.callback(self._release)
                    self._stand_ins.start()
                    self._graph, self._capturing = weakref.ref(original.__self__), Capturing(self._context, driver)
                    undo.pop_all()
        return result

    def _end(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        with self._inside_the_job():
            if self._capturing and self._graph == weakref.ref(original.__self__):
                try:
                    if recorded := self._capturing.finish():
                        _recorded[original.__self__] = recorded
                finally:
                    self._release()
        return original(*arguments, **keywords)

    def _replay(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        if (replays := self.replays) is not None:
            replays.append((threading.get_native_id(), raw_clock_ns(), _recorded.get(original.__self__)))
        return original(*arguments, **keywords)

    def _release(self) -> None:
        self._graph = self._capturing = None
        self._only_capture.release()
        self.step_aside()

    @contextlib.contextmanager
    def _inside_the_job(self) -> Iterator[None]:
        with self._context.exclusive(), uncompiled():
            try:
                yield
            except Exception as error:
                handlers.reraise_if_the_jobs(error)
                self._context.diagnostics.add(Reason.SOURCE_FAILED, detail=f"a CUDA graph's capture: {error}")
