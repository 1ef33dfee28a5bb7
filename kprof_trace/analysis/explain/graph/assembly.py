"""Joins the subgraphs of all ranks into one graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kprof_trace import _native
from kprof_trace.analysis import sharing
from kprof_trace.analysis.explain.graph import causes
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.part_graph import BEGIN, END, ON_THREAD, Arrivals, Change, Edges
from kprof_trace.analysis.explain.subgraph import GpuTasks, Subgraph
from kprof_trace.analysis.sharing import GpuWork
from kprof_trace.analysis.stragglers import RankId
from kprof_trace.model import intervals
from kprof_trace.model.columns import FOREVER, Column, Ids, Rows, Times, marked, reduce_by, spread
from kprof_trace.model.timeline import Rank

# A transfer that began this long before the last arrival did not wait for it. It is probably from another run on the
# same timeline, whose collectives have the same numbers.
_CLOCK_SKEW_NS = 1_000_000
# Taking this excluded time out would let the host run ahead of a GPU that still has that time's work to do.
_KEPT = (causes.LEAD_IN, causes.FIRST_STEPS)


@dataclass(frozen=True, eq=False)
class Prediction:
    span_ns: int
    steps: Column  # the time of each steady step, as a mean over the ranks
    step_ns: float | None  # the mean over those steps and ranks
    # The same in the long run, when a backlog has drained. The host then cannot be slower than the steps.
    steady_step_ns: float | None


class GpuUse(NamedTuple):
    name: str
    ranks: list[int]  # indices into the job's ranks
    tasks: GpuTasks  # in time order
    user: Ids  # a number for each task's process


class JobGraph:
    """Nodes BEGIN and END are the times of the job's first and last event. Then come each subgraph's own.

    Fixes are simulated on the *baseline*: the job without the profiler's cost and the host's excluded time.
    """

    def __init__(self, ranks: Sequence[Rank], subgraphs_of_ranks: Sequence[Sequence[Subgraph]]) -> None:
        self.ranks = ranks
        self.subgraphs = [subgraph for own in subgraphs_of_ranks for subgraph in own]
        self.rank_of_subgraph = np.repeat(np.arange(len(ranks)), list(map(len, subgraphs_of_ranks)))
        self.start = min(subgraph.first_time for subgraph in self.subgraphs)
        self.end = max(int(subgraph.time[END]) for subgraph in self.subgraphs)
        self._numbers: dict[tuple[Cause, str], int] = {}
        # These map each subgraph's labels, nodes and edges to the job's. A label of ON_THREAD, -1, maps to itself.
        self.labels_of = [
            np.array([*map(self.label_number, own.labels), ON_THREAD], np.int32) for own in self.subgraphs
        ]
        self._is_removed = [  # for each subgraph's labels: whether the baseline lacks that time
            np.array([cause is Cause.EXCLUDED and name not in _KEPT for cause, name in own.labels], bool)
            for own in self.subgraphs
        ]
        self.first_node = list(accumulate((len(own.time) for own in self.subgraphs), initial=2))
        self.first_edge = list(accumulate((len(own.edges) for own in self.subgraphs), initial=0))

        edges, steps = [], []
        for subgraph, first, labels in zip(self.subgraphs, self.first_node, self.labels_of, strict=False):
            own = subgraph.edges
            edges.append(replace(own, source=own.source + first, target=own.target + first, label=labels[own.label]))
            for (step, *done), on_host in zip(subgraph.steps, subgraph.host_steps.tolist(), strict=True):
                if not step.cut_short and step.start >= subgraph.survey.warm_up_end:
                    steps.append([step.number, *(node + first for node in (*done, *on_host)), step.time])
        numbers, *self._step_nodes, self._step_times = np.array(steps, np.int64).reshape(-1, 6).T
        self.step_numbers, self._step = np.unique(numbers, return_inverse=True)  # of the steady steps
        time = np.concatenate([[self.start, self.end], *(subgraph.time for subgraph in self.subgraphs)])
        self.time, across_ranks = self._across_ranks(time)
        self.gpus = self._gpus()
        self.edges = Edges.concat([*edges, self._between_subgraphs(), across_ranks, *map(self._turns, self.gpus)])
        self._simulator = _native.Simulator(self.time, self.edges.source, self.edges.target, self.edges.min_ns)
        self._backlog = self.change(enumerate(own.backlog for own in self.subgraphs))
        self._to_baseline = self.without_overhead(1)
        self._is_on_path = marked(self.path_edges(self._to_baseline), len(self.edges))
        costs = [own.cost for own in self.subgraphs if own.cost]
        self.cost_error = max((error for error, _ in costs), default=None)  # None if the profiler's cost is unknown
        self.is_cost_measured = all(is_measured for _, is_measured in costs)

    @property
    def labels(self) -> list[tuple[Cause, str]]:
        return list(self._numbers)

    def label_number(self, label: tuple[Cause, str]) -> int:
        return self._numbers.setdefault(label, len(self._numbers))

    def rank_id(self, index: int) -> RankId:
        """Return the rank of a subgraph."""
        return RankId.of(self.ranks[self.rank_of_subgraph[index]])

    def busy_time(self, index: int) -> tuple[Rows, Ids, Times]:
        """Return a subgraph's edges with their labels and times, if it is busy in them with work of its own.

        An edge comes once for each of its labels. Edges are numbered as in the subgraph, and labels as in the job.
        """
        subgraph = self.subgraphs[index]
        cause = np.array([*(cause for cause, _ in subgraph.labels), Cause.UNKNOWN])
        tasks = np.flatnonzero(np.isin(cause, (Cause.COMPUTE, Cause.COPY))[subgraph.edges.label])
        tasks = tasks[subgraph.time[subgraph.edges.target[tasks]] > subgraph.warm_up_end]
        is_busy = ~np.isin(cause, (Cause.COMMUNICATION, Cause.UNKNOWN, Cause.EXCLUDED))
        host = subgraph.on_threads.take(is_busy[subgraph.on_threads.label])
        label = self.labels_of[index][np.append(subgraph.edges.label[tasks], host.label)]
        return (
            np.append(tasks, host.edge),
            label,
            np.append(subgraph.edges.min_ns[tasks], host.duration - host.overhead),
        )

    def baseline_times(self, index: int, cost_factor: float) -> Times:
        """Return the time of each of a subgraph's host intervals, if the profiler's cost is this multiple of ours."""
        subgraph = self.subgraphs[index]
        host = subgraph.on_threads
        own = np.maximum(host.duration - (cost_factor * host.overhead).astype(np.int64), 0)
        return np.where(self._is_removed[index][host.label], 0, own)

    def without_overhead(self, cost_factor: float) -> Change:
        """Return the change from the job as recorded to the baseline."""
        changes = []
        for index, own in enumerate(self.subgraphs):
            by = self.baseline_times(index, cost_factor) - own.on_threads.duration
            by = reduce_by(np.add, own.on_threads.edge, by, int(own.on_threads.edge.max(initial=-1)) + 1)
            changes.append((index, Change.of(np.flatnonzero(by), by[by != 0])))
        return self.change(changes)

    def change(self, changes: Iterable[tuple[int, Change]]) -> Change:
        """Turn changes to some subgraphs, each with that subgraph's index, into one change to this graph."""
        return Change.concat([replace(own, edge=own.edge + self.first_edge[index]) for index, own in changes])

    @cached_property
    def measured(self) -> Prediction:
        return self.simulate_as_recorded(Change.of())

    @cached_property
    def baseline(self) -> Prediction:
        return self.simulate(Change.of())

    def quoted(self, step_ns: float) -> float:
        """Turn a simulated mean step into the figure to give, so that the recorded job's is the mean of its steps.

        In the graph, the first step also waits for work that was queued before the trace began.
        """
        start, end = self.time[self._step_nodes[0]], self.time[self._step_nodes[1]]
        return step_ns * float(np.minimum(end - start, self._step_times).sum() / max((end - start).sum(), 1))

    def simulate(self, change: Change) -> Prediction:
        return self.simulate_as_recorded(Change.concat([self._to_baseline, change]))

    def simulate_as_recorded(self, change: Change) -> Prediction:
        time, (start, end, host_start, host_end) = self.times(change), self._step_nodes
        if not len(start):
            return Prediction(int(time[END]), np.zeros(0), None, None)
        steps = time[end] - time[start]
        steady = mean = float(steps.mean())
        if len(self._backlog):
            drained = self.times(Change.concat([change, self._backlog]))
            steady = max(mean, float((drained[host_end] - drained[host_start]).mean()))
        return Prediction(int(time[END]), np.bincount(self._step, steps) / np.bincount(self._step), mean, steady)

    def times(self, change: Change) -> Times:
        """Return each node's time from the job's start, after a change to the job as recorded."""
        return self._simulator.run(change.edge, change.by) if len(change) else self.time - self.start

    def path_edges(self, change: Change) -> Rows:
        return self._simulator.path_to(END, change.edge, change.by)

    def max_saving(self, change: Change) -> float:
        """Return an upper bound on a change's saving, without simulating it.

        The critical path is still a path afterwards, so the run cannot get shorter by more than that path does.
        """
        return -float(change.by[self._is_on_path[change.edge]].sum(dtype=float))

    def saves(self, change: Change | None, time_ns: float) -> bool:
        """Whether a change shortens the run by at least this much."""
        if change is None or self.max_saving(change) < time_ns:
            return False
        return self.baseline.span_ns - self.simulate(change).span_ns >= time_ns

    @cached_property
    def inferred_ns(self) -> int:
        """The time on the critical path that is there only because of inferred dependencies."""
        edges, path = self.edges, self.path_edges(Change.of())
        guesses = path[edges.inferred[path]]
        node = spread(edges.target[guesses], np.arange(len(guesses)), len(self.time))[edges.target]
        others = np.flatnonzero((node >= 0) & ~edges.inferred)
        allowed = self.time[edges.source[others]] + edges.min_ns[others]
        until = self.time[edges.target[guesses]]
        since = reduce_by(np.maximum, node[others], allowed, len(guesses), self.start)
        return intervals.union_length(np.minimum(since, until), until)

    def _between_subgraphs(self) -> Edges:
        """Link each subgraph to the one before it in its process: before a flush, or in an earlier file."""
        source, last_of = np.full(len(self.subgraphs), BEGIN), dict[object, int]()
        for index in sorted(range(len(self.subgraphs)), key=lambda index: int(self.subgraphs[index].time[BEGIN])):
            last = last_of.get(key := self.subgraphs[index].process)
            is_later = last is not None and self.subgraphs[last].time[END] <= self.subgraphs[index].time[BEGIN]
            if last is not None and (is_later or self.rank_of_subgraph[last] == self.rank_of_subgraph[index]):
                source[index] = self.first_node[last] + END
            last_of[key] = index
        firsts, label = np.array(self.first_node[:-1]), self.label_number((Cause.UNKNOWN, causes.NO_EVENT))
        late = np.where(source == BEGIN, self.label_number((Cause.EXCLUDED, causes.NOT_RECORDING)), label)
        return Edges.concat([Edges.of(source, firsts + BEGIN, late), Edges.of(firsts + END, END, label)])

    def _gpus(self) -> list[GpuUse]:
        """Return each GPU once, even if several processes share it or one has several files."""
        of_users: dict[tuple[object, str], list[tuple[int, GpuTasks]]] = defaultdict(list)
        for index, own in enumerate(self.subgraphs):
            for name, tasks in own.gpus.items():
                tasks = GpuTasks(tasks.work, self.labels_of[index][tasks.label], tasks.node + self.first_node[index])
                of_users[own.process, name].append((int(self.rank_of_subgraph[index]), tasks))
        users = [
            sharing.User(self.ranks[parts[0][0]], name, GpuWork.concat([tasks.work for _, tasks in parts]))
            for (_, name), parts in of_users.items()
        ]
        found, parts_of = [], list(of_users.values())
        for members in sharing.by_gpu(users):
            parts = [(member, *part) for member in members for part in parts_of[member]]
            work = GpuWork.concat([tasks.work for _, _, tasks in parts])
            order = np.argsort(work.start, kind="stable")
            label, node = np.concatenate([np.stack([tasks.label, tasks.node]) for _, _, tasks in parts], axis=1)[
                :, order
            ]
            user = np.concatenate([np.full(len(tasks.work), member) for member, _, tasks in parts])[order]
            ranks = sorted({rank for _, rank, _ in parts})
            found.append(GpuUse(users[members[0]].device, ranks, GpuTasks(work.take(order), label, node), user))
        return found

    def _turns(self, gpu: GpuUse) -> Edges:
        """Processes that share a GPU take turns, so a task waits for another process's task before it."""
        work, _, node = gpu.tasks
        turn = np.flatnonzero((gpu.user[:-1] != gpu.user[1:]) & (work.end[:-1] <= work.start[1:]))
        return Edges.of(node[turn] + 1, node[turn + 1], self.label_number((Cause.LAUNCH, causes.BETWEEN_KERNELS)))

    def _across_ranks(self, time: Times) -> tuple[Times, Edges]:
        """Add a node for each collective: the arrival of its last rank, which every rank's transfer waits for."""
        renumbered = []
        for subgraph, first in zip(self.subgraphs, self.first_node, strict=False):
            own = subgraph.arrivals
            transfer = np.where(own.transfer >= 0, own.transfer + first, -1)
            renumbered.append(Arrivals.of(own.collective, own.arrival + first, transfer))
        arrivals = Arrivals.concat(renumbered)
        ids, number = np.unique(arrivals.collective, return_inverse=True)
        last_arrival = reduce_by(np.maximum, number, time[arrivals.arrival], len(ids), -FOREVER)
        waited = (arrivals.transfer >= 0) & (last_arrival[number] <= time[arrivals.transfer] + _CLOCK_SKEW_NS)
        label, node = self.label_number((Cause.COMMUNICATION, causes.OTHER_RANKS)), len(time) + number
        to_transfers = Edges.of(node[waited], arrivals.transfer[waited], label)
        return np.append(time, last_arrival), Edges.concat([Edges.of(arrivals.arrival, node, label), to_transfers])
