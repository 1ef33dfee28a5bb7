"""Turns each part of a rank into a `Subgraph`. This runs on any worker."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kprof_trace.analysis.explain import idle, what_if
from kprof_trace.analysis.explain.candidates import Candidate
from kprof_trace.analysis.explain.graph import causes
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.host import HostThreads
from kprof_trace.analysis.explain.graph.part_graph import END, ON_THREAD, Arrivals, Change, Edges, PartGraph
from kprof_trace.analysis.explain.graph.survey import Survey
from kprof_trace.analysis.explain.what_if import Scaling
from kprof_trace.analysis.hints import Hints
from kprof_trace.analysis.index import Index
from kprof_trace.analysis.roofline import Sums, sums_by
from kprof_trace.analysis.sharing import GpuWork
from kprof_trace.analysis.summary.memory import DeviceMemory, Memory
from kprof_trace.analysis.summary.pipelines import PartMessages
from kprof_trace.analysis.summary.question import Query
from kprof_trace.knowledge.categories import Category
from kprof_trace.knowledge.kernel_names import kernels_in
from kprof_trace.model import activity
from kprof_trace.model.activity import Activity
from kprof_trace.model.columns import FOREVER, Ids, Rows, Times, column, groups, reduce_by
from kprof_trace.model.intervals import Intervals
from kprof_trace.model.kinds import Trait
from kprof_trace.model.notes import Diagnostics, Note
from kprof_trace.model.tables import Step
from kprof_trace.model.timeline import DeviceKind, Origin, Producer, Rank, held
from kprof_trace.model.tracks import Role
from kprof_trace.passes.enrich import batches, inferred_steps

if TYPE_CHECKING:
    from kprof_trace.analysis.explain.rule import Rule


@dataclass(frozen=True, eq=False)
class EdgeIntervals(Intervals):
    """Intervals of time, each of which is part of an edge."""

    edge: Rows = column(np.int32)
    label: Ids = column(np.int32)
    overhead: Times = column(np.int64)  # the profiler's cost in it


class GpuTasks(NamedTuple):
    work: GpuWork
    label: Ids
    node: Rows  # of each one's start. That of its end is the next


@dataclass
class Subgraph:
    """What the analysis of the whole job needs from one part. It is much smaller than the part."""

    rank: int
    process: tuple[str, str, int | None]  # its rank's replica, label and number, which several files may share
    first_time: int  # the start of the first event. A range may have started in an earlier part
    time: Times  # of each node
    edges: Edges
    on_threads: EdgeIntervals  # the host's intervals, except waits
    labels: list[tuple[Cause, str]]  # what the labels of edges and intervals stand for
    step_of_edge: Ids  # the number of the step that each edge's work belongs to, or -1
    arrivals: Arrivals
    messages: PartMessages
    activities: Times  # its devices' time in each `Activity`, after lead-in and warm-up, if it communicates
    steps: list[tuple[Step, int, int]]  # each with the nodes of its start and its end
    host_steps: Rows  # for each step, the nodes at which the host begins and ends it
    are_steps_inferred: bool
    survey: Survey
    warm_up_end: int  # on the devices too
    backlog: Change  # see `PartGraph.backlog`
    cost: tuple[float, bool] | None  # the error of the profiler's cost, and whether it was measured
    gpus: dict[str, GpuTasks]
    categories: list[Sums]  # of the steady work, for each `Category`
    in_steps: Sums  # of the work in its steady steps
    idle: dict[str, idle.DeviceIdle]
    candidates: dict[str, list[Candidate[Any]]]  # by the rule's id
    observations: dict[str, object]  # likewise
    what_if: tuple[Change, Change]  # as recorded, and with no profiler
    matches: list[Counter[str]]  # for each what-if pattern, how often it matched each name
    kernels: set[str]  # their names
    has_frames: bool
    runs_python: bool
    producer: Producer
    uses_accelerator: bool
    memory: Sequence[DeviceMemory] = ()  # of the whole rank, in its last subgraph


def of_rank(
    rank: Rank,
    hints: Hints,
    scalings: Sequence[Scaling],
    rules: Sequence[Rule[Any]],
    notes: Sequence[Note],
    origin: Origin,
    keeps_index: bool,
) -> tuple[list[Subgraph], Index | None]:
    """If the rank is one part, its index can be returned too, so that a summary need not load and derive it again."""
    if len(rank.parts) == 1:  # so that it is loaded only once
        rank = replace(rank, parts=tuple(map(held, rank.load())))
    survey = Survey.of(rank, rank.load(), Diagnostics(notes), origin is Origin.SLOW_STEP)
    subgraphs, previous_end, last_ends = list[Subgraph](), -FOREVER, dict[str, int]()
    memory = Memory(Query(), with_what_if=True)
    kept = None
    for index in (Index(rank, part, hints) for part in rank.load()):
        kept = index.with_call_sites() if keeps_index and len(rank.parts) == 1 else None
        if (part := batches.with_gaps_in_steps(index.part)) is not index.part:
            index = Index(rank, part, hints)
        memory.add(index)
        # The tracks that an earlier explanation drew are not part of the job.
        drawn = part.map_tracks(lambda track: track.role == Role.EXPLANATION, bool)[part.events.track]
        rows = np.flatnonzero(~part.events.instant & ~part.events.have(Trait.IMPLAUSIBLE | Trait.ASIDE) & ~drawn)
        if len(rows):
            subgraphs.append(_of_part(HostThreads(index, rows, previous_end, survey), last_ends, scalings, rules))
            previous_end = int(subgraphs[-1].time[END])
            last_ends |= {name: device.last_end for name, device in subgraphs[-1].idle.items()}
    memory.finish_rank(rank)
    return [*subgraphs[:-1], *(replace(last, memory=memory.devices) for last in subgraphs[-1:])], kept


def _of_part(
    host: HostThreads, last_ends: dict[str, int], scalings: Sequence[Scaling], rules: Sequence[Rule[Any]]
) -> Subgraph:
    graph, rank, part = PartGraph(host), host.index.rank, host.part
    as_recorded, unprofiled, matches = what_if.change(graph, scalings)

    own = np.flatnonzero(graph.intervals.cause != Cause.WAITING)
    intervals, labelled = graph.intervals.take(own), graph.edges.label != ON_THREAD
    every_label = np.concatenate([_labels_with_sleep(graph)[own], graph.edges.label[labelled], graph.tasks.label])
    labels, numbers = np.unique(every_label, return_inverse=True)
    of_intervals, of_edges, of_tasks = np.split(numbers.astype(np.int32), np.cumsum([len(own), labelled.sum()]))
    edge_labels = graph.edges.label.astype(np.int32)
    edge_labels[labelled] = of_edges
    bounds = graph.step_bounds.reshape(-1, 2).tolist()
    is_whole = np.array([*(not step.cut_short for step in part.steps), False])
    return Subgraph(
        rank=rank.number or 0,
        process=(rank.replica, rank.label, rank.number),
        first_time=host.first_time,
        time=graph.time,
        edges=replace(graph.edges, label=edge_labels),
        on_threads=EdgeIntervals.of(
            host.time(intervals.start),
            host.time(intervals.end),
            graph.edge_of_interval[own],
            of_intervals,
            graph.overhead_ns[own],
        ),
        labels=[_label_text(host, label) for label in labels.tolist()],
        step_of_edge=graph.step_of_edge(),
        arrivals=graph.arrivals,
        messages=PartMessages.of(host.index),
        activities=_activities(graph),
        steps=[(step, start, stop) for step, (start, stop) in zip(part.steps, bounds, strict=True)],
        host_steps=graph.host_step_bounds.reshape(-1, 2),
        are_steps_inferred=inferred_steps.are_inferred(part),
        survey=host.survey,
        warm_up_end=graph.warm_up_end,
        backlog=graph.backlog(),
        cost=graph.cost and (graph.cost.error, graph.cost.is_measured),
        gpus={
            host.index.device_names[device]: GpuTasks(
                GpuWork.at(host.index, graph.tasks.row[tasks]), of_tasks[tasks], graph.start_node(tasks)
            )
            for device, tasks in groups(graph.tasks.device)
            if device >= 0 and rank.device(host.index.device_names[device]).kind is not DeviceKind.CPU
        },
        categories=sums_by(host.index, graph.work, graph.work.category, len(Category), whole_calls=True),
        in_steps=sums_by(host.index, graph.work, is_whole[graph.work.step].astype(int), 2, whole_calls=True)[1],
        idle=idle.of_devices(graph, last_ends),
        candidates={rule.id: list(rule.detect(graph)) for rule in rules},
        observations={rule.id: rule.observe(graph) for rule in rules},
        what_if=(as_recorded, unprofiled),
        matches=matches,
        kernels=kernels_in(part),
        uses_accelerator=part.uses_accelerator or host.survey.lacks_gpu,
        runs_python=host.runs_python,
        producer=rank.producer,
        has_frames=host.has_frames,
    )


def _labels_with_sleep(graph: PartGraph) -> Ids:
    """Time off the CPU is not called Python."""
    labels, asleep = graph.intervals.label.copy(), graph.is_asleep & (graph.intervals.cause == Cause.PYTHON)
    names = graph.host.part.convert_texts(
        lambda name: f"{causes.ASLEEP} in {name}" if name else causes.ASLEEP, causes.text_of(labels[asleep])
    )
    labels[asleep] = causes.label(Cause.DISPATCH, names)
    return labels


def _activities(graph: PartGraph) -> Times:
    host, times = graph.host, np.zeros(len(Activity), np.int64)
    since = max(graph.warm_up_end, graph.tasks.lead_in.end)
    device = host.part.device_numbers()[1]
    for number in np.unique(device) if len(host.part.collectives) else ():
        found = activity.of_part(host.part, device == number)
        steady = np.diff(np.clip([[since], [max(since, host.survey.steady_end)]], found.start, found.end), axis=0)[0]
        times += reduce_by(np.add, found.activity, steady, len(Activity))
    return times


def _label_text(host: HostThreads, label: int) -> tuple[Cause, str]:
    text, number = divmod(label, len(Cause))
    cause, name = Cause(number), host.part.pool.text(text)
    if cause is Cause.PYTHON:
        code = "Python" if host.runs_python else "CPU code"
        return cause, f"{code} in {name}" if name else code
    return cause, "torch.compile" if cause is Cause.COMPILE and not host.hides_waits else name or causes.NO_EVENT
