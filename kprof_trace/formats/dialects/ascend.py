"""The trace of Huawei's Ascend NPUs, from torch_npu or msprof. Its host events are torch's, as Kineto has them."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from kprof_trace.formats.chrome.rows import RowDialect
from kprof_trace.formats.chrome.tracks import whole_number
from kprof_trace.formats.kineto import meaning, steps
from kprof_trace.formats.named_ranges import is_operator
from kprof_trace.model import intervals
from kprof_trace.model.columns import pick
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part
from kprof_trace.model.tables import Launches
from kprof_trace.model.tracks import Role, Track, device_track

_HARDWARE = "Ascend Hardware"
_REPEATING = ("Overlap Analysis", "HCCL", "Communication")  # these show the hardware's time again
_NO_WORK = re.compile("(EVENT|NOTIFY)_|PROFILING_|STREAM_(ACTIVE|SWITCH)")  # any other task is a kernel, even a copy


class Ascend(RowDialect):
    producer = "ascend"

    def recognise(self) -> bool:
        return any(_HARDWARE in name for name in self.process_names)

    def host_process(self, process: str, title: str) -> str:
        return "" if process == "Python" else title

    def device_row(self, process: str, thread: str, tid: str) -> Track | None:
        device = label[0] if (label := re.search(r"NPU \d+$", process)) else "NPU"
        if _HARDWARE in process:
            return device_track(device, f"stream {tid}", Role.STREAM, stream=whole_number(tid))
        repeating = next((name for name in _REPEATING if process.startswith(name)), None)
        return device_track(device, f"{repeating} · {thread or tid}", Role.RANGES) if repeating else None

    def describe(self, part: Part) -> Part:
        part = super().describe(part)
        kind, tasks, category = part.events.kind, part.rows(Kind.KERNEL), part.events.category
        kind[part.named(tasks, _NO_WORK.match)] = Kind.WAIT
        # It has no category of its own for ranges.
        torchs = np.flatnonzero((category == part.pool.find("cpu_op")) & (kind == Kind.OTHER))
        kind[torchs] = np.where(part.map_names(torchs, is_operator, bool), Kind.OPERATOR, Kind.RANGE)
        kind[(category == part.pool.find("enqueue")) & (kind == Kind.OTHER)] = Kind.RUNTIME
        kind[(category == part.pool.find("python_function")) & (kind == Kind.OTHER)] = Kind.PYTHON
        part = steps.with_steps(meaning.describe(part), self.scanned.ledger)
        return self.finished(replace(part, offloads=True))

    def link(self, part: Part) -> Part:
        """An arrow leads from an operator to its task. The operator's first entry in the task queue is the launch."""
        events, arrows = part.events, part.arrows
        arrows = arrows.take(events.are(Kind.OPERATOR | Kind.RANGE | Kind.RUNTIME, arrows.source))
        arrows = arrows.take(events.are(Kind.DEVICE_WORK, arrows.target))
        arrows = arrows.take(np.unique(arrows.target, return_index=True)[1])
        entries, source = part.rows(Kind.RUNTIME), arrows.source
        entry = pick(
            entries,
            intervals.earliest(
                events.track[entries], events.start[entries], events.track[source], events.start[source]
            ),
        )
        is_inside = (entry >= 0) & (events.start[entry] <= events.end[source])
        return replace(part, launches=Launches.of(arrows.target, np.where(is_inside, entry, source)))


DIALECT = Ascend
