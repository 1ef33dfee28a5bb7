"""Records one capture of a CUDA graph, into a journal of its own, whether or not the recording's window is open."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from kprof_trace import _native
from kprof_trace._native import Pool, Slot
from kprof_trace.capture.collectors.cuda import graph_nodes
from kprof_trace.capture.collectors.cuda.driver import Driver
from kprof_trace.capture.collectors.cuda.graph_nodes import GraphNode
from kprof_trace.capture.collectors.torch import inductor_code
from kprof_trace.capture.collectors.torch.native import build
from kprof_trace.capture.context import Context
from kprof_trace.capture.journal import decoders
from kprof_trace.capture.journal.calls import Calls, read_calls
from kprof_trace.knowledge import labels
from kprof_trace.model import args
from kprof_trace.model.columns import Times
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.part import Part, concat
from kprof_trace.model.tables import Events
from kprof_trace.model.tracks import TrackList, thread_track
from kprof_trace.passes.enrich.graphs import captures
from kprof_trace.passes.enrich.graphs.captures import Capture

_ReadCount = ctypes.PYFUNCTYPE(None, ctypes.c_int64, ctypes.c_uint32, ctypes.c_size_t)


@dataclass(eq=False)
class Recorded:
    """A server captures thousands of graphs and replays few of them in a window, so each is worked out on demand."""

    pool: Pool
    calls: Calls
    nodes: Sequence[GraphNode]
    times: Times  # when each node was first counted
    threads: Sequence[int]

    @cached_property
    def capture(self) -> Capture:
        setting = decoders.Setting(self.pool, lambda tid, suffix: thread_track(tid, "", suffix), Diagnostics())
        part = decoders.join(list(decoders.decode(self.calls, setting).values()))
        part = labels.translate(inductor_code.with_updated_inputs(part))
        whole = concat([part, self._launches()])
        return captures.of_launches(whole, np.arange(len(part.events), len(whole.events)))

    def _launches(self) -> Part:
        """Return a launch for each node, as ROCm's profiler would have recorded it."""
        pool, tracks = Pool(), TrackList()
        events = Events.of(
            start=self.times,
            end=self.times,
            name=[pool.intern("cuLaunchKernel" if node.is_kernel else "cuMemcpyAsync") for node in self.nodes],
            track=[tracks.number(thread_track(tid)) for tid in self.threads],
            args=[args.pack(pool, {Field.KERNEL: node.kernel, Field.GRID: node.grid or ""}) for node in self.nodes],
            kind=Kind.RUNTIME,
        )
        return Part(pool, tracks.freeze(), events.take(np.array([node.does_work for node in self.nodes], bool)))


class Capturing:
    """Make it on the capturing thread, once the capture has begun. A process has at most one at a time."""

    def __init__(self, context: Context, driver: Driver) -> None:
        self._driver, self._library, self._stream = driver, build.library(), torch.cuda.current_stream().cuda_stream
        functions, options = graph_nodes.functions(), context.options
        _native.open_heap(Slot.CAPTURE)
        _native.start_annotations(Slot.CAPTURE, args.simplify, lambda: context.name_thread(threading.current_thread()))
        store, shapes = ctypes.c_void_p(_native.store_address(Slot.CAPTURE)), bool(options.shapes or options.ops)
        self._library.kprof_begin_capture(store, shapes, ctypes.c_void_p(self._stream), *functions)
        _native.follow_capture(ctypes.cast(self._library.kprof_count_nodes, ctypes.c_void_p).value or 0)

    def finish(self) -> Recorded | None:
        """Call this just before the capture ends. It returns None if anything of it is missing."""
        counts = self._stop()
        try:
            chunks, lost = _native.drain_heap(Slot.CAPTURE)
            calls, torn = read_calls(pool := Pool(), chunks)
        finally:
            _native.close_heap(Slot.CAPTURE)
        nodes = graph_nodes.of_capture(self._driver, self._stream, torch._C._demangle)
        if lost or torn or not counts or counts[-1][2] != len(nodes):
            return None
        times, threads, totals = np.array(counts, np.int64).T
        added = np.diff(totals, prepend=0)
        calls = calls.ending_at(_native.raw_clock_ns())
        return Recorded(pool, calls, nodes, np.repeat(times, added), np.repeat(threads, added).tolist())

    def abandon(self) -> None:
        self._stop()
        _native.close_heap(Slot.CAPTURE)

    def _stop(self) -> list[tuple[int, int, int]]:
        counts: list[tuple[int, int, int]] = []
        _native.follow_capture(0)
        _native.stop_annotations(Slot.CAPTURE)
        self._library.kprof_end_capture(_ReadCount(lambda *count: counts.append(count)))
        return counts
