"""Builds the job's graph, and turns its critical path, idle time and what-if into typed rows."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from kprof_trace.analysis.explain import engine, findings, idle, shared_steps, verdict
from kprof_trace.analysis.explain.graph.assembly import JobGraph, Prediction
from kprof_trace.analysis.explain.graph.causes import KINDS
from kprof_trace.analysis.explain.graph.critical_path import CriticalPath
from kprof_trace.analysis.explain.graph.last_moment import LastMoment
from kprof_trace.analysis.explain.rule import Context, Finding
from kprof_trace.analysis.explain.subgraph import Subgraph, of_rank
from kprof_trace.analysis.explain.verdict import Verdict
from kprof_trace.analysis.explain.what_if import Scaling
from kprof_trace.analysis.hints import Hints
from kprof_trace.analysis.index import Index
from kprof_trace.analysis.roofline import Sums
from kprof_trace.analysis.summary.question import Question, ask_rank
from kprof_trace.errors import TraceError
from kprof_trace.knowledge.categories import Category
from kprof_trace.model.activity import Activity
from kprof_trace.model.columns import Times, exact_sum, group_ids, groups, reduce_by
from kprof_trace.model.timeline import Timeline
from kprof_trace.util import progress
from kprof_trace.util.parallel import Executor, map_ranks
from kprof_trace.util.text import natural_order

_NAMES_OF_A_STEP = 10
_MOSTLY = 0.75  # of some work's time, that must have a known peak


@dataclass(frozen=True)
class PathRow:
    rank: int
    kind: str
    name: str
    total_ns: int


@dataclass(frozen=True)
class StepPathRow(PathRow):
    step: int


@dataclass(frozen=True)
class KindRow:
    kind: str
    total_ns: int
    share: float  # of the time that is not excluded


@dataclass(frozen=True)
class CategoryRow:
    category: str
    total_ns: int
    share: float  # of all the steady work, on all ranks
    percent_of_peak: float | None


@dataclass(frozen=True)
class GpuRow:
    device: str
    ranks: list[int]  # several, if they share it
    busy_ns: int  # outside excluded time
    busy_share: float


@dataclass(frozen=True)
class CommunicationShare:
    """Shares of the devices' time, after lead-in and warm-up."""

    share: float  # in communication that no computing hides, as in the summary
    waiting: float  # the part of that in which a rank waits for another


@dataclass(frozen=True)
class ExplainedStep:
    """The critical path during one step of the lowest rank, by kind."""

    step: int
    time_ns: int
    bound: str
    compute_ns: int
    communication_ns: int
    copy_ns: int
    launch_ns: int
    host_ns: int
    input_ns: int
    compile_ns: int
    unknown_ns: int
    excluded_ns: int
    inferred: bool


@dataclass(frozen=True)
class IdleRow:
    rank: int
    device: str
    idle_ns: int
    host_ns: int  # the part of the gaps before the launch of the next kernel had returned
    queued_ns: int  # the part after that
    unknown_ns: int  # gaps whose next kernel has no launch in the trace
    # `host_ns`, by what the host was doing.
    input_ns: int
    sync_ns: int
    compile_ns: int
    gc_ns: int
    allocator_ns: int
    dispatch_ns: int
    python_ns: int
    excluded_ns: int
    unrecorded_ns: int


@dataclass(frozen=True)
class GapRow:
    rank: int
    device: str
    start_ns: int
    duration_ns: int
    cause: str
    ended_by: str
    range: str | None
    line: str | None


@dataclass(frozen=True)
class Match:
    pattern: str
    factor: float
    events: int
    names: list[str]  # the most frequent


@dataclass(frozen=True)
class WhatIf:
    before_ns: int
    after_ns: int
    step_before_ns: int | None  # the mean, with any wait of the first step for the GPU's queue to fill or drain
    step_after_ns: int | None  # in the long run
    unprofiled_step_after_ns: int | None
    matches: list[Match]
    inferred_waits: int  # in the whole graph, since the change may put any of them on the critical path


@dataclass(frozen=True)
class Answers:
    context: Context
    verdict: Verdict
    findings: list[Finding[Any]]
    what_if: WhatIf | None


def answer(
    timeline: Timeline,
    hints: Hints,
    scalings: Sequence[Scaling],
    executor: Executor | None,
    questions: Sequence[Question] = (),
) -> Answers:
    """`questions` are asked as well, of each rank as its subgraphs arrive."""
    subgraphs = _subgraphs(timeline, hints, scalings, executor, questions)
    if narrowed := shared_steps.narrowed(timeline, [own for parts in subgraphs for own in parts]):
        timeline, subgraphs = narrowed, _subgraphs(narrowed, hints, scalings, executor)
    context = Context(JobGraph(timeline.ranks, subgraphs), timeline.notes)
    what_if = _what_if(context.job, scalings) if scalings else None
    return Answers(context, verdict.decide(context), engine.run(findings.RULES, context), what_if)


def _subgraphs(
    timeline: Timeline,
    hints: Hints,
    scalings: Sequence[Scaling],
    executor: Executor | None,
    questions: Sequence[Question] = (),
) -> list[list[Subgraph]]:
    subgraphs: list[list[Subgraph]] = []
    shared = hints, scalings, findings.RULES, timeline.notes, timeline.origin, bool(questions) and not executor
    results = map_ranks(of_rank, [(rank, *shared) for rank in timeline.ranks], executor)
    for rank, (found, index) in zip(timeline.ranks, results, strict=True):
        if questions:
            ask_rank(questions, rank, [index] if index else (Index(rank, part, hints) for part in rank.load()))
        subgraphs.append(found)
        progress.report("Explaining", len(subgraphs), len(timeline.ranks))
    if not any(subgraphs):
        moments = (LastMoment.of(part, 0) for _, part in timeline.load())
        deaths = (f". The job ended with {moment.death.message}" for moment in moments if moment and moment.death)
        raise TraceError(f"the trace has no slices, so there is nothing to explain{next(deaths, '')}")
    return subgraphs


def _what_if(job: JobGraph, scalings: Sequence[Scaling]) -> WhatIf:
    matches = []
    for position, (pattern, factor) in enumerate(scalings):
        names = Counter[str]()
        for own in job.subgraphs:
            names.update(own.matches[position])
        if not names:
            raise TraceError(f"what-if: {pattern.pattern!r} matches no kernel, copy, operator or range")
        matches.append(Match(pattern.pattern, factor, names.total(), [name for name, _ in names.most_common(5)]))
    as_recorded, unprofiled = (job.change(enumerate(own.what_if[side] for own in job.subgraphs)) for side in (0, 1))
    before, after = job.measured, job.simulate_as_recorded(as_recorded)
    unprofiled_after = None if job.cost_error is None else _step_after(job.baseline, job.simulate(unprofiled))
    return WhatIf(
        before_ns=before.span_ns,
        after_ns=after.span_ns,
        step_before_ns=_step_after(before, before),
        step_after_ns=_step_after(before, after),
        unprofiled_step_after_ns=unprofiled_after and round(job.quoted(unprofiled_after)),
        matches=matches,
        inferred_waits=int(job.edges.inferred.sum()),
    )


def _step_after(before: Prediction, after: Prediction) -> int | None:
    """Return the mean step after a change, without any gain that comes only from draining a backlog."""
    if before.step_ns is None or before.steady_step_ns is None or after.step_ns is None or after.steady_step_ns is None:
        return None
    return round(max(after.step_ns, after.steady_step_ns - (before.steady_step_ns - before.step_ns)))


def path_rows(job: JobGraph, path: CriticalPath) -> list[PathRow]:
    return [PathRow(*row) for row in _rows_between(job, path, np.array([job.start]), np.array([job.end]))[0]]


def _rows_between(job: JobGraph, path: CriticalPath, start: Times, end: Times) -> list[list[tuple[int, str, str, int]]]:
    """For each span, return the fields of its `PathRow`s, with the longest first."""
    first = np.searchsorted(path.end, start, "right")
    count = np.maximum(np.searchsorted(path.start, end) - first, 0) * (end > start)
    span = np.repeat(np.arange(len(start)), count)
    within = path.take(np.arange(len(span)) + (first - (np.cumsum(count) - count))[span])
    group, firsts = group_ids(span, within.rank, within.label)
    length = np.minimum(within.end, end[span]) - np.maximum(within.start, start[span])
    columns = span[firsts], within.rank[firsts], within.label[firsts], reduce_by(np.add, group, length, len(firsts))
    labels, times = [(cause.kind, name) for cause, name in job.labels], [Counter[tuple[int, str, str]]() for _ in start]
    for index, rank, label, time in zip(*(cells.tolist() for cells in columns), strict=True):
        times[index][job.ranks[rank].number or 0, *labels[label]] += time
    return [
        sorted(((*key, time) for key, time in own.items()), key=lambda row: (-row[3], row[0], row[2])) for own in times
    ]


def kind_rows(rows: list[PathRow]) -> list[KindRow]:
    times = Counter[str]()
    for row in rows:
        times[row.kind] += row.total_ns
    excluded = times.pop("excluded", 0)
    kinds = [KindRow(kind, time, time / max(times.total(), 1)) for kind, time in times.most_common()]
    return [*kinds, KindRow("excluded", excluded, 0.0)] if excluded else kinds


def category_rows(job: JobGraph) -> list[CategoryRow]:
    sums = [reduce(Sums.plus, (own.categories[category] for own in job.subgraphs)) for category in Category]
    whole = sum(own.total_ns for own in sums)
    rows = [
        CategoryRow(
            category.title,
            own.total_ns,
            own.total_ns / whole,
            own.percent_of_peak if own.judged_ns >= _MOSTLY * own.total_ns else None,
        )
        for category, own in zip(Category, sums, strict=True)
        if own.total_ns
    ]
    return sorted(rows, key=lambda row: -row.total_ns)


def roofline_step_ns(context: Context) -> int | None:
    """Return the least time for a step's work on the busiest rank's GPUs, if most of it has a known peak."""
    job, least = context.job, list[float]()
    for rank, members in groups(job.rank_of_subgraph):
        subgraphs = [job.subgraphs[member] for member in members]
        sums = reduce(Sums.plus, (own.in_steps for own in subgraphs))
        steps = sum(
            not step.cut_short and step.start >= own.survey.warm_up_end for own in subgraphs for step, _, _ in own.steps
        )
        if not steps or sums.percent_of_peak is None or sums.judged_ns < _MOSTLY * sums.total_ns:
            return None
        least.append(sums.least_ns / steps / max(sum(rank in gpu.users for gpu in context.gpus), 1))
    return round(max(least))


def communication_share(job: JobGraph) -> CommunicationShare | None:
    times = np.sum([own.activities for own in job.subgraphs], axis=0)
    transfer, waiting, whole = int(times[Activity.COMMUNICATION]), int(times[Activity.WAITING]), int(times.sum())
    return CommunicationShare((transfer + waiting) / whole, waiting / whole) if transfer + waiting else None


def gpu_rows(context: Context) -> list[GpuRow]:
    return [GpuRow(gpu.name, gpu.ranks, gpu.busy_ns, gpu.busy_share) for gpu in context.gpus]


def step_rows(job: JobGraph, path: CriticalPath) -> tuple[list[ExplainedStep], list[StepPathRow]]:
    """Split the critical path, on whichever rank it runs, at the steps of the first process that has any."""
    first = next((own.process for own in job.subgraphs if own.steps), None)
    chosen = [
        # The first step does not own the work that was queued before the trace began.
        (own, step.number, max(int(own.time[start]), int(own.time[end]) - step.time), int(own.time[end]))
        for own in job.subgraphs
        if own.process == first
        for step, start, end in own.steps
        if not step.cut_short
    ]
    steps, names = [], []
    bounds = np.array([(start, end) for _, _, start, end in chosen], np.int64).reshape(-1, 2)
    for (own, number, start, end), rows in zip(chosen, _rows_between(job, path, *bounds.T), strict=True):
        times = Counter[str]()
        for _, kind, _, time in rows:
            times[kind] += time
        by_kind = {f"{kind}_ns": times[kind] for kind in KINDS}
        bound = "excluded" if times.pop("excluded", 0) and not times else verdict.largest(times)
        if own.survey.lacks_gpu and bound in verdict.ON_CPU:
            bound = "unknown"
        steps.append(ExplainedStep(number, end - start, bound, inferred=own.are_steps_inferred, **by_kind))
        names += [StepPathRow(*row, step=number) for row in rows[:_NAMES_OF_A_STEP]]
    return steps, names


def idle_rows(job: JobGraph) -> Iterator[IdleRow]:
    for rank, members in groups(job.rank_of_subgraph):
        devices: dict[str, list[idle.DeviceIdle]] = defaultdict(list)
        for index in members.tolist():
            for name, own in job.subgraphs[index].idle.items():
                devices[name].append(own)
        for name in sorted(devices, key=natural_order):
            gaps = idle.Gaps.concat([own.gaps for own in devices[name]])
            length = gaps.duration
            whole, host, unknown = map(exact_sum, (length, np.maximum(gaps.host, 0), length[gaps.host < 0]))
            causes = np.sum([own.by_cause for own in devices[name]], axis=0).tolist()
            yield IdleRow(job.ranks[rank].number or 0, name, whole, host, whole - host - unknown, unknown, *causes)


def gap_rows(job: JobGraph) -> list[GapRow]:
    rows = []
    for subgraph in job.subgraphs:
        for device, own in subgraph.idle.items():
            titles = idle.titles(own.gaps)
            for gap, work, location in own.longest:
                start, end, cause = int(own.gaps.start[gap]), int(own.gaps.end[gap]), idle.TITLES[titles[gap]]
                rows.append(
                    GapRow(subgraph.rank, device, start, end - start, cause, work, location.range, location.line)
                )
    return sorted(rows, key=lambda row: (-row.duration_ns, row.start_ns))[: idle.LONGEST]
