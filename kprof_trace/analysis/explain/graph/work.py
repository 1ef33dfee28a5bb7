"""The job's steady work in one table, whether a GPU's kernels or a CPU's operators, for the findings about kernels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain.graph.host import HostThreads
from kprof_trace.analysis.explain.graph.host_intervals import HostIntervals
from kprof_trace.analysis.explain.graph.tasks import Tasks
from kprof_trace.analysis.index import WorkRuns
from kprof_trace.model.columns import Ids, Rows, Times, reduce_by, spread
from kprof_trace.model.fields import Field
from kprof_trace.model.part import Part


@dataclass(frozen=True, eq=False)
class SteadyWork(WorkRuns):
    """It is sorted by lane and then by time. A lane is a stream, or on a CPU a thread."""

    lane: Ids
    task: Rows  # or -1 on a CPU
    time: Times  # without the profiler's cost, or any wait
    category: Ids
    operator_row: Rows  # or -1 if the operator's slice is not in the part

    @classmethod
    def of_part(cls, host: HostThreads, tasks: Tasks, intervals: HostIntervals, own_ns: Times) -> SteadyWork:
        index, events = host.index, host.part.events
        work = index.work
        task = spread(tasks.row, np.arange(len(tasks)), len(events))[work.row]
        time = reduce_by(np.add, intervals.row, own_ns, len(events) + 1)[work.row]
        time[task >= 0] = ((tasks.duration - tasks.wait) * ~tasks.is_excluded)[task[task >= 0]]
        lane = events.track[work.row].astype(np.int64)
        whole = cls(
            **vars(work), lane=lane, task=task, time=time, category=index.category, operator_row=index.operator_rows
        )
        order = np.argsort(lane, kind="stable")
        return whole.take(order[time[order] > 0])

    def field(self, part: Part, wanted: Field) -> Ids:
        """Return the text ids of an argument of each row's operator, such as its shapes, with 0 for none."""
        return np.where(self.operator_row >= 0, part.field(wanted, self.operator_row).text_ids(), 0)
