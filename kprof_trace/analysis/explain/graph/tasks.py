"""Tasks are the work that the host launches and does not run itself: a device's, and a host library's collectives."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from kprof_trace.analysis.explain.graph import causes
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.host import HostThreads
from kprof_trace.analysis.index import WorkKind
from kprof_trace.knowledge import runtimes
from kprof_trace.knowledge.collectives import issues_collective
from kprof_trace.model import activity, intervals
from kprof_trace.model.columns import (
    FOREVER,
    NO_ROWS,
    Amounts,
    Ids,
    Mask,
    Rows,
    Times,
    pick,
    reduce_by,
    run_starts,
    spread,
)
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.passes.enrich import lead_in

CLOCK_SLACK_NS = 20_000  # by which a device's clock and its host's may disagree


class Tasks:
    """Columns in which tasks are sorted by lane, and then by start. A lane is a stream, or a library's thread."""

    def __init__(self, host: HostThreads) -> None:
        self._host = host
        index, part, events = host.index, host.part, host.part.events
        on_host = part.collectives.row[events.are(Kind.RANGE | Kind.OPERATOR, part.collectives.row)]
        on_host = part.lacking(Trait.LEFT_OPEN, on_host)
        rows = part.lacking(Trait.IMPLAUSIBLE, np.concatenate([part.rows(Kind.DEVICE_WORK), on_host]))
        self.row: Rows = rows[np.lexsort((events.end[rows], events.start[rows], events.track[rows]))]
        self.lane: Ids = events.track[self.row].astype(np.int64)
        self.lanes: list[int] = self.lane[run_starts(self.lane)].tolist()
        self.start: Times = events.start[self.row]
        self.end: Times = events.end[self.row]
        self.device: Ids = part.device_numbers()[1][self.lane]  # -1 on the host
        self.call: Rows = np.where(self.device < 0, -1, index.launch[self.row])
        self.call[self.device < 0] = self._issuers(self.start[self.device < 0])
        self.call[~np.isin(self.call, host.rows)] = -1
        self.is_launched: Mask = (self.call >= 0) & (self.device >= 0)  # on a device, by a call that was recorded
        self.in_graph: Mask = (self.call >= 0) & events.have(Trait.STARTS_GRAPH, self.call)
        self.work_row: Rows = index.row_in_work[self.row]
        kind = pick(index.work.kind, self.work_row)
        is_compute, is_copy = kind == WorkKind.COMPUTE, kind == WorkKind.COPY
        self.cause: Ids = np.select([is_compute, is_copy], [Cause.COMPUTE, Cause.COPY], Cause.COMMUNICATION)
        self.label: Ids = causes.label(self.cause, events.name[self.row])
        waits = spread(part.waits.row, np.arange(len(part.waits)), len(events))[self.row]
        self.collective: Ids = pick(part.waits.collective, waits)
        self.wait: Times = np.clip(pick(part.waits.wait, waits), 0, self.duration)
        self.is_message: Mask = np.isin(self.row, part.parallel_ranges.messages.row)  # it sends or receives
        self._time_host_messages()
        self._start_after_predecessors()
        self.is_copy: Mask = is_copy & ~events.are(Kind.MEMSET, self.row)
        own_time = np.where(events.have(Trait.LAUNCHED_EARLIER, self.row), -FOREVER, self.start)
        self.issued: Times = np.where(self.call >= 0, events.start[self.call], own_time)
        self.lead_in = lead_in.find(part)
        self.lead_in_end = int(self.end[self.issued == -FOREVER].max(initial=self.lead_in.end))  # recorded or not
        # Lead-in and warm-up, which no fix is credited with.
        self.is_excluded: Mask = (self.issued == -FOREVER) | (self.issued < host.survey.warm_up_end)
        self.is_excluded |= self.issued >= host.survey.steady_end

    def __len__(self) -> int:
        return len(self.row)

    @property
    def duration(self) -> Times:
        return self.end - self.start

    @cached_property
    def bytes(self) -> Amounts:
        return pick(self._host.index.work.bytes, self.work_row)

    @cached_property
    def predecessor(self) -> Rows:
        """Of the earlier tasks in its lane, the one that ends last, or -1."""
        found = np.full(len(self), -1)
        for lane in self.lanes:
            own = slice(*np.searchsorted(self.lane, [lane, lane + 1]).tolist())
            end, positions = self.end[own], np.arange(own.start, own.stop)
            found[own][1:] = np.maximum.accumulate(np.where(end == np.maximum.accumulate(end), positions, 0))[:-1]
        found[self.is_message & (self.device < 0)] = -1  # these are on their caller's thread, and run side by side
        return found

    def last_issued(self, lane: Ids | int, time: Times) -> Rows:
        """Return the last task that a lane was given before each time, or -1."""
        return self._within(lane, np.searchsorted(self._issue_order, self._order_key(lane, time - 1), "right") - 1)

    def next_issued(self, lane: Ids, time: Times) -> Rows:
        return self._within(lane, np.searchsorted(self._issue_order, self._order_key(lane, time)))

    def last_ended(self, time: Times, among: Mask) -> Rows:
        """Of these tasks, return the one that ended last at or before each time, or -1."""
        order = self._by_end[among[self._by_end]]
        return pick(order, np.searchsorted(self.end[order], time, "right") - 1)

    def last_launched_by(self, thread: Ids, time: Times) -> Rows:
        launched = np.flatnonzero(self.is_launched)
        launcher = self._host.thread[self.call[launched]]
        return pick(launched, intervals.latest(launcher, self.issued[launched], thread, time - 1))

    def next_launched_by(self, thread: Ids, time: Times) -> Rows:
        launched = np.flatnonzero(self.is_launched)
        launcher = self._host.thread[self.call[launched]]
        return pick(launched, intervals.earliest(launcher, self.issued[launched], thread, time))

    def last_of_each_lane(self, time: Times, deadline: Times) -> tuple[Rows, Rows]:
        """For each time, find the last task launched on each lane before it, if that task ended by the deadline.

        Returns indices into `time`, and the tasks. A task is not repeated for a later time unless it is still running.
        """
        order, pairs = np.argsort(time, kind="stable"), [(NO_ROWS, NO_ROWS)]
        for lane in self.lanes:
            task = self.last_issued(lane, time[order])
            met = np.flatnonzero((task >= 0) & (self.end[task] <= deadline[order]))
            met = met[run_starts(task[met]) | (self.end[task[met]] > time[order[met]])]
            pairs.append((order[met], task[met]))
        return np.concatenate([query for query, _ in pairs]), np.concatenate([task for _, task in pairs])

    def _time_host_messages(self) -> None:
        """A host's message begins with its call, which may send it at once, and ends when it has been received."""
        own, part = np.flatnonzero(self.is_message & (self.device < 0)), self._host.part
        if len(own):
            messages = part.parallel_ranges.messages
            lead = reduce_by(np.maximum, messages.row, messages.lead, len(part.events))[self.row[own]]
            lead = np.minimum(lead, self.start[own] - self._host.begin)
            self.start[own] -= lead
            self.wait[own] += lead * (self.wait[own] > 0)
            self.end[own] = activity.communication(part, self.row[own]).end

    def _start_after_predecessors(self) -> None:
        """Move the start of a kernel that began early to the end of the one before it, for which it waited.

        CUDA runs a stream's kernels in order, but for programmatic dependent launch. Its programming guide has the
        second kernel block in `cudaGridDependencySynchronize()` until the first has completed. Other runtimes may
        report the parallel branches of a graph on one stream.
        """
        part, before = self._host.part, pick(self.end, self.predecessor)
        is_early = (self.device >= 0) & (self.start < before) & (before < self.end)
        if is_early.any() and len(part.named(self.call[self.is_launched][:1], runtimes.is_cuda_call)):
            self.wait = np.where(is_early, np.maximum(self.wait - (before - self.start), 0), self.wait)
            self.start = np.where(is_early, before, self.start)

    def _within(self, lane: Ids | int, found: Rows) -> Rows:
        found = np.where(found < len(self), found, -1)
        return np.where(self.lane[found] == lane, found, -1) if len(self) else found

    def _order_key(self, lane: Ids | int, time: Times) -> Times:
        """Return a key that sorts by lane and then by time. Tasks launched before the part began come first."""
        points = self._host.point(np.maximum(lane, 0), time)
        return np.where(time == -FOREVER, points - 1, points)

    @cached_property
    def _issue_order(self) -> Times:
        """The launch keys, made monotonic: a lane runs its tasks in the order of their launches."""
        return np.minimum.accumulate(self._order_key(self.lane, self.issued)[::-1])[::-1]

    @cached_property
    def _by_end(self) -> Rows:
        return np.argsort(self.end, kind="stable")

    def _issuers(self, start: Times) -> Rows:
        """Return the call that issued each host collective. A library's threads take them in that order."""
        part = self._host.part
        if not len(start):
            return start
        calls = part.in_time_order(part.named(self._host.of_kinds(Kind.OPERATOR), issues_collective))
        order, issued = np.argsort(start, kind="stable"), part.events.start[calls]
        if len(calls) == len(start) and (issued <= start[order]).all():
            return spread(order, calls, len(start))
        return pick(calls, np.searchsorted(issued, start, "right") - 1)
