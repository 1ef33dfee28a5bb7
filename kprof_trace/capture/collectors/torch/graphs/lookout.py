"""Watches torch's captures and replays of CUDA graphs, from the start of a recording, whenever its window opens."""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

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


@dataclass(eq=False)
class Graph:
    """What one of torch's graph objects holds, from one capture to the next."""

    recorded: Recorded | None = None
    number: int = field(default_factory=itertools.count().__next__)


class GraphCall(NamedTuple):
    replays: bool  # or else it begins a capture
    tid: int
    ident: int
    time: int
    graph: Graph


# A graph may be captured in one recording, and replayed in a later one.
_graphs: weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, Graph] = weakref.WeakKeyDictionary()


class GraphLookout:
    _only_capture: ClassVar = threading.Lock()

    def __init__(self, context: Context) -> None:
        self.calls: list[GraphCall] | None = None  # while a collector wants them
        self._context, self._patches = context, Patches()
        self._graph: Graph | None = None
        self._capturing: Capturing | None = None
        self._stand_ins: StandIns | None = None
        if torch.version.cuda or torch.version.hip:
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
        graph, start = Graph(), None
        with self._inside_the_job():
            start = self._prepare()
        self._note(graph, replays=False)
        result = original(*arguments, **keywords)
        _graphs[original.__self__] = graph
        with self._inside_the_job():
            if start and self._only_capture.acquire(blocking=False):
                with contextlib.ExitStack() as undo:
                    undo.callback(self._release)
                    self._graph, self._capturing = graph, start()
                    undo.pop_all()
        return result

    def _prepare(self) -> Callable[[], Capturing] | None:
        """Do what is slow before the capture begins. Return the function that records it, if it can be recorded."""
        from kprof_trace.capture.collectors.cuda.driver import Driver
        from kprof_trace.capture.collectors.torch.graphs.capturing import Capturing
        from kprof_trace.capture.collectors.torch.graphs.stand_ins import StandIns
        from kprof_trace.capture.collectors.torch.native import build

        context = self._context
        if not torch.version.cuda or context.options.engine == Engine.KINETO or build.obstacle():
            return None
        try:
            driver = Driver()
        except ImportError:  # the replays' note says that their capture was not recorded
            return None
        stand_ins = self._stand_ins = self._stand_ins or StandIns(context)

        def start() -> Capturing:
            stand_ins.start()
            return Capturing(context, driver)

        return start

    def _end(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        with self._inside_the_job():
            if self._capturing and self._graph and self._graph is _graphs.get(original.__self__):
                try:
                    self._graph.recorded = self._capturing.finish()
                finally:
                    self._release()
        return original(*arguments, **keywords)

    def _replay(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        if self.calls is not None:
            self._note(_graphs.get(original.__self__) or _graphs.setdefault(original.__self__, Graph()), replays=True)
        return original(*arguments, **keywords)

    def _note(self, graph: Graph, *, replays: bool) -> None:
        if (calls := self.calls) is not None:
            calls.append(GraphCall(replays, threading.get_native_id(), threading.get_ident(), raw_clock_ns(), graph))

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
