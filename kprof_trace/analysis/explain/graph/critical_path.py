"""The chain of work that sets a run's length, as recorded or with no profiler."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from kprof_trace.analysis.explain.graph import causes
from kprof_trace.analysis.explain.graph.assembly import JobGraph
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.part_graph import END, ON_THREAD, Change
from kprof_trace.analysis.explain.subgraph import EdgeIntervals
from kprof_trace.model import intervals
from kprof_trace.model.columns import (
    FOREVER,
    Ids,
    Mask,
    Rows,
    Times,
    column,
    marked,
    pick,
    reduce_by,
    run_starts,
    spread,
    unique,
)

_UNEXPLAINED_NS = 500_000  # no launch or handoff takes this long, so a longer one is a wait for something else
_STOPPING_SHARE = 0.05
_DELAYS = (causes.LAUNCH_DELAY, causes.BETWEEN_KERNELS, causes.SYNC_DELAY, causes.HANDOFF)


@dataclass(frozen=True, eq=False)
class CriticalPath(intervals.Intervals):
    """Intervals that follow each other without a gap."""

    rank: Rows = column(np.int64)  # an index into the job's ranks
    label: Ids = column(np.int64)
    is_excluded: Mask = column(np.bool_)

    @property
    def own_ns(self) -> int:
        """The length without the excluded time."""
        return int(self.duration[~self.is_excluded].sum())

    def split_at(self, times: Times) -> CriticalPath:
        row = np.searchsorted(self.start, times) - 1
        times = unique(times[(row >= 0) & (times < pick(self.end, row))])
        if not len(times):
            return self
        start = np.insert(self.start, np.searchsorted(self.start, times), times)
        split = self.take(np.searchsorted(self.start, start, "right") - 1)
        return replace(split, start=start, end=np.append(start[1:], self.end[-1]))

    def relabelled(self, chosen: Mask, label: Ids | int, is_excluded: bool) -> CriticalPath:
        return replace(
            self, label=np.where(chosen, label, self.label), is_excluded=np.where(chosen, is_excluded, self.is_excluded)
        )

    def by_kind(self, job: JobGraph) -> Counter[str]:
        """Return the time of each kind but the excluded one."""
        times, labels = Counter[str](), job.labels
        sums = reduce_by(np.add, self.label, self.duration * ~self.is_excluded, len(labels))
        for label in np.flatnonzero(sums).tolist():
            times[labels[label][0].kind] += int(sums[label])
        return times


def find(job: JobGraph, cost_factor: float | None = None) -> CriticalPath:
    """Return the path as recorded, or else that of the baseline with this multiple of the profiler's cost taken out."""
    change = Change.of() if cost_factor is None else job.without_overhead(cost_factor)
    time, edges = job.times(change) + job.start, job.path_edges(change)
    on_path, is_on_path = job.edges.take(edges), marked(edges, len(job.edges))
    position = spread(edges, np.arange(len(edges), dtype=np.int32), len(job.edges))
    # Each interval's `edge` becomes its position on the path. An edge along a thread has many intervals.
    own = np.flatnonzero(on_path.label != ON_THREAD)
    found = [EdgeIntervals.of(time[on_path.source[own]], time[on_path.target[own]], own, on_path.label[own])]
    for index, (subgraph, first, labels) in enumerate(zip(job.subgraphs, job.first_edge, job.labels_of, strict=False)):
        chosen = is_on_path[subgraph.on_threads.edge + first]
        host = subgraph.on_threads.take(chosen)
        if cost_factor is not None:
            length = job.baseline_times(index, cost_factor)[chosen]
            before = np.cumsum(length) - length
            start = (
                time[job.edges.source[host.edge + first]]
                + before
                - np.maximum.accumulate(before * run_starts(host.edge))
            )
            host = replace(host, start=start, end=start + length)
        found.append(replace(host, edge=position[host.edge + first], label=labels[host.label]))
    whole = EdgeIntervals.concat(found)
    whole = whole.take(np.lexsort((whole.start, whole.edge)))
    is_delay = np.array([name in _DELAYS for _, name in job.labels])[whole.label]
    unseen = job.label_number((Cause.UNKNOWN, causes.UNSEEN_WAIT))
    label = np.where(is_delay & (whole.duration > _UNEXPLAINED_NS), unseen, whole.label)
    in_subgraph = (on_path.target >= job.first_node[0]) & (on_path.target < job.first_node[-1])
    node = np.where(in_subgraph, on_path.target, on_path.source)
    subgraph_of = np.clip(np.searchsorted(job.first_node, node, "right") - 1, 0, len(job.subgraphs) - 1)
    path = CriticalPath.of(whole.start, whole.end, job.rank_of_subgraph[subgraph_of[whole.edge]], label)
    return _with_exclusions(job, _without_gaps(job, path, int(time[END])))


def _without_gaps(job: JobGraph, path: CriticalPath, last: int) -> CriticalPath:
    """Trim intervals that overlap because clocks disagree, and fill the gaps left where a cycle was broken."""
    end = np.clip(np.maximum.accumulate(path.end), job.start, last)
    reached = np.append(job.start, end[:-1])
    start = np.clip(path.start, reached, end)
    gaps = np.flatnonzero(start > reached)
    fillers = CriticalPath.of(
        reached[gaps], start[gaps], path.rank[gaps], job.label_number((Cause.UNKNOWN, causes.NO_EVENT))
    )
    filled = CriticalPath.concat([replace(path, start=start, end=end), fillers])
    filled = filled.take(filled.duration > 0)
    return filled.take(np.argsort(filled.start, kind="stable")) if len(gaps) else filled


def _with_exclusions(job: JobGraph, path: CriticalPath) -> CriticalPath:
    """Exclude all of a rank's path until its lead-in and its warm-up steps are over, whatever it runs through."""
    lead_in, first_steps = (job.label_number((Cause.EXCLUDED, name)) for name in (causes.LEAD_IN, causes.FIRST_STEPS))
    path = replace(path, is_excluded=np.array([cause is Cause.EXCLUDED for cause, _ in job.labels])[path.label])
    ends = np.array([own.warm_up_end for own in job.subgraphs])
    warm_up_end = reduce_by(np.maximum, job.rank_of_subgraph, ends, len(job.ranks), -FOREVER)
    ends = np.array([own.survey.steady_end for own in job.subgraphs])
    steady_end = reduce_by(np.minimum, job.rank_of_subgraph, ends, len(job.ranks), FOREVER)
    path = path.split_at(np.append(warm_up_end, steady_end))
    # A GPU may still be at work on the steps before.
    is_communication = np.array([cause is Cause.COMMUNICATION for cause, _ in job.labels])[path.label]
    is_fatal = is_communication & (path.start >= steady_end[path.rank])
    path = path.relabelled(is_fatal, job.label_number((Cause.EXCLUDED, causes.FATAL_STEP)), True)

    is_lead_in = path.label == lead_in
    lead_in_end = reduce_by(np.maximum, path.rank[is_lead_in], path.end[is_lead_in], len(job.ranks), -FOREVER)
    first_part_end = reduce_by(
        np.minimum, job.rank_of_subgraph, np.array([own.time[END] for own in job.subgraphs]), len(job.ranks), FOREVER
    )
    lead_in_end = np.where(lead_in_end <= first_part_end, lead_in_end, -FOREVER)
    path = path.relabelled(~path.is_excluded & (path.end <= lead_in_end[path.rank]), lead_in, True)
    # Threads that only poll go on while the profiler stops.
    is_last = (path.end == path.end.max(initial=0)) & (path.duration < _STOPPING_SHARE * path.own_ns)
    is_last &= path.duration > _UNEXPLAINED_NS
    is_last &= path.label == job.label_number((Cause.UNKNOWN, causes.NO_EVENT))
    path = path.relabelled(is_last, job.label_number((Cause.EXCLUDED, causes.STOPPING)), True)
    return path.relabelled(~path.is_excluded & (path.end <= warm_up_end[path.rank]), first_steps, True)
