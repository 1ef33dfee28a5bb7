"""One part's dependency graph, and how a fix changes its edges."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kprof_trace.analysis.explain.graph import (
    causes,
    exclusions,
    hidden_waits,
    host_intervals,
    profiler_cost,
    thread_waits,
)
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.dependencies import Dependencies, end_of, start_of
from kprof_trace.analysis.explain.graph.host import HostThreads, Points, joined
from kprof_trace.analysis.explain.graph.streams import Streams
from kprof_trace.analysis.explain.graph.syncs import Syncs
from kprof_trace.analysis.explain.graph.tasks import Tasks
from kprof_trace.analysis.explain.graph.work import SteadyWork
from kprof_trace.model import intervals
from kprof_trace.model.columns import (
    FOREVER,
    Column,
    Ids,
    Mask,
    Rows,
    Table,
    Times,
    column,
    group_ids,
    pick,
    reduce_by,
    run_ends,
    run_starts,
    spread,
    unique,
)
from kprof_trace.model.kinds import Kind
from kprof_trace.passes.enrich.steps import step_at

BEGIN, END = 0, 1  # every graph's first two nodes
ON_THREAD = -1  # the label of an edge along a thread, whose host intervals have the real labels
REMOVED = -(2**61)  # an edge that is shortened by this much no longer delays anything


@dataclass(frozen=True, eq=False)
class Edges(Table):
    source: Rows = column(np.int32)
    target: Rows = column(np.int32)
    label: Ids = column(np.int64)
    min_ns: Times = column(np.int64)
    inferred: Mask = column(np.bool_)


@dataclass(frozen=True, eq=False)
class Change(Table):
    """Edges, each with the nanoseconds to add to it. A fix adds negative amounts."""

    edge: Rows = column(np.int32)
    by: Times = column(np.int64)
    interval: Rows = column(np.int32, -1)  # which of a thread's intervals on that edge it is for, if that is known

    @classmethod
    def rounded(cls, edges: Rows, by: Column, interval: Rows | int = -1) -> Change:
        return cls.of(edges, np.rint(np.clip(by, REMOVED, -REMOVED)), interval)

    @classmethod
    def together(cls, fixes: list[Change], lengths: Times | None = None) -> Change:
        """Join several fixes. Where two shorten the same task or interval, the one that takes more from it counts.

        With the edges' `lengths`, fixes of one task are taken to be independent, and their factors are multiplied.
        """
        joined = cls.concat(fixes)
        fix = np.repeat(np.arange(len(fixes)), list(map(len, fixes)))
        group, firsts = group_ids(joined.edge, joined.interval, fix)
        summed = cls.rounded(joined.edge[firsts], np.bincount(group, joined.by, len(firsts)), joined.interval[firsts])
        group, firsts = group_ids(summed.edge, summed.interval)
        by = reduce_by(np.minimum, group, summed.by, len(firsts), FOREVER)
        if lengths is not None:
            length = np.maximum(lengths[summed.edge], 1)
            factor = reduce_by(np.multiply, group, np.clip(1 + summed.by / length, 0, 1), len(firsts), 1)
            multiplied = np.rint((factor - 1) * length[firsts]).astype(np.int64)
            by = np.where(summed.interval[firsts] < 0, np.minimum(by, multiplied), by)
        return replace(summed.take(firsts), by=by)


@dataclass(frozen=True, eq=False)
class Arrivals(Table):
    """One rank's side of the collectives that a merge matched."""

    collective: Ids = column(np.int64)
    arrival: Rows = column(np.int32)  # the node at which the rank enters it
    transfer: Rows = column(np.int32)  # the node at which its transfer begins, or -1 if it left before the last arrival


class PartGraph:
    """Only the points on a thread that something depends on are nodes, so the graph grows with launches, not events.

    The nodes are BEGIN, END, each task's start and end, those points, the starts of transfers, and the steps' bounds.
    The edges are those along threads, then one for each task, then one for each dependency, and then the rest.
    """

    def __init__(self, host: HostThreads) -> None:
        self.host, self.tasks = host, Tasks(host)
        tasks, self._times = self.tasks, [np.array([host.begin, host.end], np.int64)]
        # These come first, since they correct tasks' ends.
        collectives = [thread_waits.for_collectives(host, tasks), thread_waits.for_messages(host, tasks)]
        self.syncs = Syncs(host, tasks)
        of_threads = [*collectives, thread_waits.between_threads(host), thread_waits.for_devices(host, tasks)]
        streams = Streams(host, tasks, self.syncs)
        hidden = [find(host, tasks, self.syncs) for find in (hidden_waits.for_queue, hidden_waits.for_polls)]
        found = Dependencies.concat([streams.dependencies(), self.syncs.dependencies(), *hidden, *of_threads])
        excluded = exclusions.find(host, tasks, found.blocked)
        self.start_up = excluded[causes.START_UP]
        found = Dependencies.concat(
            [found, hidden_waits.for_spins(host, tasks, joined(found.blocked, *excluded.values()))]
        )
        self.dependencies, self._blocked = found, found.blocked

        bounds = np.array([time for step in host.part.steps for time in (step.start, step.end)], np.int64)
        sources, targets = self._outside_waits(found.source), found.target
        self._step_points = self._outside_waits(host.point(host.main, bounds))
        points = np.concatenate([sources, targets, self._step_points, *host.extents])
        self._points = unique(points[points >= 0])
        self._has_next = ~run_ends(host.thread_at(self._points))
        self._add_nodes(np.column_stack([tasks.start, tasks.end]).ravel())
        self._add_nodes(host.time(self._points))
        self.intervals = host_intervals.split(host, tasks, self.syncs, self._blocked, excluded, self._points)
        spans = self.intervals.start, self.intervals.end
        cost = None if host.survey.lacks_gpu else profiler_cost.of_intervals(host, spans)
        self.cost = cost and profiler_cost.with_converting(cost, host, spans, self.intervals.label)
        self.is_own: Mask = ~np.isin(self.intervals.cause, (Cause.WAITING, Cause.EXCLUDED))  # what a fix can change
        self.edge_of_interval = np.searchsorted(self._points[self._has_next], self.intervals.start, "right") - 1

        of_dependencies = Edges.of(self._node(sources), self._node(targets), found.label, found.min_ns, found.inferred)
        along_threads, (of_tasks, until_transfer) = self._along_threads(), self._of_tasks()
        self._first_task_edge, self._first_dependency = len(along_threads), len(along_threads) + len(tasks)
        rest = [until_transfer, self._ends(), self._step_bounds(bounds)]
        self.edges = Edges.concat([along_threads, of_tasks, of_dependencies, *rest, self._lead_in()])
        self.time: Times = np.concatenate(self._times)
        self.derived: dict[type, Any] = {}  # tables that several findings share, by their class

    @cached_property
    def work(self) -> SteadyWork:
        return SteadyWork.of_part(self.host, self.tasks, self.intervals, self.own_ns)

    @cached_property
    def overhead_ns(self) -> Times:
        """The profiler's cost in each host interval."""
        return np.zeros(len(self.intervals), np.int64) if self.cost is None else self.cost.ns * self.is_own

    @cached_property
    def own_ns(self) -> Times:
        """The time that each host interval would take with no profiler, if it is the job's steady work."""
        return np.asarray((self.intervals.duration - self.overhead_ns) * self.is_own)

    @cached_property
    def is_asleep(self) -> Mask:
        """Marks the long intervals outside operators in which samples found the thread asleep or blocked."""
        own, found = self.intervals, np.zeros(len(self.intervals), bool)
        long = np.flatnonzero(
            np.isin(own.cause, (Cause.PYTHON, Cause.INPUT)) & (own.duration >= host_intervals.LONG_NS)
        )
        # Those between the same two calls are taken to be one place in the program.
        place = group_ids(*(own.label[np.clip(long + side, 0, len(own) - 1)] for side in (-1, 0, 1)))[0]
        found[long] = self.host.samples.are_asleep((own.start[long], own.end[long]), place)
        return found

    def change(
        self,
        of_intervals: Column | None = None,
        of_tasks: Column | None = None,
        removed: Mask | None = None,
        as_recorded: bool = False,
    ) -> Change:
        """Scale each host interval and each task by its factor, and remove some dependencies. Waits are not scaled.

        The change is to the job without its excluded time and the profiler's cost, unless it is `as_recorded`.
        """
        found = [Change.of()]
        if of_intervals is not None:
            times = self.intervals.duration * (self.intervals.cause != Cause.WAITING) if as_recorded else self.own_ns
            own = np.flatnonzero((of_intervals != 1) & (times > 0))
            found.append(Change.rounded(self.edge_of_interval[own], times[own] * (of_intervals[own] - 1), own))
        if of_tasks is not None:
            own = np.flatnonzero((of_tasks != 1) & (as_recorded | ~self.tasks.is_excluded))
            edges = self._first_task_edge + own
            found.append(Change.rounded(edges, self.edges.min_ns[edges] * (of_tasks[own] - 1)))
        if removed is not None:
            resumed = self.time[self.edges.target[self._first_dependency :][: len(removed)]]
            is_steady = resumed > max(self.warm_up_end, self.tasks.lead_in_end)
            found.append(Change.of(self._first_dependency + np.flatnonzero(removed & is_steady), REMOVED))
        return Change.concat(found)

    @cached_property
    def warm_up_end(self) -> int:
        """When the warm-up steps' work is done, or -FOREVER."""
        steps, end = self.host.part.steps, self.host.survey.warm_up_end
        done = [self.time[node] for step, node in zip(steps, self.step_bounds[::2], strict=True) if step.start == end]
        return int(max([end, *done]))

    def backlog(self) -> Change:
        """Return the change that removes all work that was queued when the first steady step began."""
        host, tasks = self.host, self.tasks
        begins = next(
            (step.start for step in host.part.steps if not step.cut_short and step.start >= host.survey.warm_up_end),
            None,
        )
        if begins is None:
            return Change.of()
        queued = self._first_task_edge + np.flatnonzero((tasks.issued < begins) & (tasks.end > begins))
        lead_in = host.label(Cause.EXCLUDED, causes.LEAD_IN)
        waits = np.flatnonzero(self.intervals.label == lead_in)
        edges = np.union1d(queued, np.flatnonzero(self.edges.label == lead_in))
        return Change.concat(
            [Change.of(edges, REMOVED), Change.of(self.edge_of_interval[waits], -self.intervals.duration[waits])]
        )

    def start_node(self, tasks: Rows) -> Rows:
        return self._node(start_of(tasks))

    def edge_of(self, tasks: Rows) -> Rows:
        """Return the edge in which each task runs. That of a collective is only its transfer."""
        return self._first_task_edge + tasks

    def step_of_edge(self) -> Ids:
        part, step = self.host.part, np.full(len(self.edges), -1, np.int32)
        if part.steps:
            on_threads = step_at(part.steps, self.time[self.edges.source[: self._first_task_edge]])
            step[: self._first_dependency] = np.append(on_threads, part.events.step[self.tasks.row])
        return pick(np.array([step.number for step in part.steps], np.int64), step)

    def _add_nodes(self, times: Times) -> Rows:
        first = sum(map(len, self._times))
        self._times.append(times)
        return first + np.arange(len(times))

    def _node(self, ends: Ids) -> Rows:
        return np.where(ends < 0, 1 - ends, 2 + 2 * len(self.tasks) + np.searchsorted(self._points, ends))

    def _outside_waits(self, points: Points) -> Points:
        """Move each point inside a wait back to the start of that wait, since a blocked thread does nothing."""
        start, end = intervals.joined(*self._blocked)
        happened = unique(np.concatenate([start, self._blocked[1]]))
        earlier = pick(happened, np.searchsorted(happened, points, "right") - 1)
        return np.where(host_intervals.inside((start, end), points), earlier, points)

    def _along_threads(self) -> Edges:
        source = self._node(self._points[self._has_next])
        own_time = self.intervals.duration * (self.intervals.cause != Cause.WAITING)
        return Edges.of(source, source + 1, ON_THREAD, reduce_by(np.add, self.edge_of_interval, own_time, len(source)))

    def _of_tasks(self) -> tuple[Edges, Edges]:
        """Return each task's edge, which for a collective is only its transfer, and the edges before transfers."""
        tasks, every = self.tasks, np.arange(len(self.tasks))
        start, shared = self._node(start_of(every)), np.flatnonzero(tasks.collective >= 0)
        stays = shared[tasks.start[shared] + tasks.wait[shared] < tasks.end[shared]]
        source, begins = start.copy(), tasks.start.copy()
        begins[stays] += tasks.wait[stays]
        source[stays] = self._add_nodes(begins[stays])
        transfer = np.where(source != start, source, -1)
        # A kernel of several messages meets each of their peers.
        messages = self.host.part.parallel_ranges.messages
        carrier = spread(tasks.row, every, len(self.host.part.events))[messages.row]
        more = (carrier >= 0) & (messages.link >= 0) & (messages.link != pick(tasks.collective, carrier))
        met, collective = np.append(shared, carrier[more]), np.append(tasks.collective[shared], messages.link[more])
        self.arrivals = Arrivals.of(collective, start[met], transfer[met])
        waiting = self.host.label(Cause.COMMUNICATION, causes.OTHER_RANKS)
        label = np.where(tasks.issued == -FOREVER, self.host.label(Cause.EXCLUDED, causes.LEAD_IN), tasks.label)
        running = Edges.of(source, start + 1, label, tasks.end - begins)
        return running, Edges.of(start[stays], source[stays], waiting)

    def _ends(self) -> Edges:
        """Return the edges from BEGIN and to END. A thread delays the end only if it outlasts the main thread."""
        host, tasks, thread = self.host, self.tasks, self.host.thread_at(self._points)
        firsts, lasts = self._points[run_starts(thread)], self._points[~self._has_next]
        lasts = lasts[host.time(lasts) >= host.time(lasts[host.thread_at(lasts) == host.main]).max(initial=0)]
        is_last = np.ones(len(tasks), bool)
        is_last[tasks.predecessor[tasks.predecessor >= 0]] = False
        is_last[tasks.predecessor[(tasks.predecessor >= 0) & (tasks.end < tasks.end[tasks.predecessor])]] = True
        label = causes.label(Cause.UNKNOWN, 0)
        begun = self._node(np.append(firsts, start_of(np.flatnonzero(tasks.predecessor < 0))))
        # Of those that end together, as all do at a window's edge, the first is on the critical path.
        is_kernel = host.part.events.are(Kind.KERNEL, tasks.row)
        kernels, others = (end_of(np.flatnonzero(is_last & chosen)) for chosen in (is_kernel, ~is_kernel))
        ended = self._node(np.concatenate([kernels, lasts, others]))
        from_begin = Edges.of(np.full(len(begun), BEGIN), begun, label)
        if host.survey.gpu_times_steps and any(step.end + step.queued_at_end >= host.end for step in host.part.steps):
            label = host.label(Cause.COMPUTE, causes.UNSEEN_GPU)
        return Edges.concat([from_begin, Edges.of(np.append(ended, BEGIN), END, label)])

    def _lead_in(self) -> Edges:
        """Work that was queued before the trace began ends when it does, whatever the host has done meanwhile."""
        tasks = self.tasks
        held = self._node(start_of(np.flatnonzero(np.isin(tasks.row, tasks.lead_in.work))))
        time = np.concatenate(self._times)
        nodes = np.append(held, self.step_bounds[time[self.step_bounds] == tasks.lead_in.end])
        label = self.host.label(Cause.EXCLUDED, causes.LEAD_IN)
        return Edges.of(np.full(len(nodes), BEGIN), nodes, label, time[nodes] - self.host.begin)

    def _step_bounds(self, bounds: Times) -> Edges:
        """A step starts or ends once the host has reached that point, and the work that it launched before is done."""
        steps = self.host.part.steps
        queued = [time for step in steps for time in (step.queued_at_start, step.queued_at_end)]
        done = bounds + np.array(queued, np.int64)
        done = np.maximum(done, self.tasks.lead_in.end)
        if steps and len(
            self.tasks
        ):  # a summary leaves out the first step's wait for its first kernel, but a simulation may change it
            earlier = self.tasks.end[self.tasks.issued < bounds[0]]
            done[0] = min(done[0], earlier.max(initial=max(bounds[0], self.tasks.lead_in.end)))
        self.step_bounds, self.host_step_bounds = self._add_nodes(done), self._node(self._step_points)
        found = [Edges.of(self.host_step_bounds, self.step_bounds)]
        for side in (0, 1):
            bound, task = self.tasks.last_of_each_lane(bounds[side::2], done[side::2])
            found.append(Edges.of(self._node(end_of(task)), self.step_bounds[side::2][bound]))
        return Edges.concat(found)
