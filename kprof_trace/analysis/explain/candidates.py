"""Candidates for findings, and the usual ways to make one. Only simulating the whole job shows what one would save."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np

from kprof_trace.analysis.explain.graph import causes
from kprof_trace.analysis.explain.graph.part_graph import BEGIN, END, Change, PartGraph
from kprof_trace.analysis.explain.graph.samples import Sampled
from kprof_trace.analysis.explain.locations import NOWHERE, SourceLocation, location_at, location_of, shared_location
from kprof_trace.knowledge.kernel_names import ShortNames, short_name
from kprof_trace.model.columns import Column, Ids, Mask, Rows, Times, marked
from kprof_trace.passes.enrich.steps import step_at
from kprof_trace.util.text import abridged, counted, duration

_TOP_GROUPS, _LARGE_GROUP_SHARE = 4, 0.05


@dataclass
class Evidence:
    """What was measured. A finding that measures more subclasses this, and gives each new field a default."""

    count: int = 0
    time_ns: int = 0  # whether on the critical path or not
    around_ns: int = 0  # the CPU's time that the fix would change besides
    hidden_ns: int = 0  # the time that the fix would not remove, but run beside other work
    location: SourceLocation = NOWHERE
    by_step: Counter[int] = field(default_factory=Counter)  # the time, by step number
    example: str = ""  # the name of a typical event
    example_ns: int = 0  # the part of the time that is in events of that name, where it is known
    sampled: Sampled = field(default_factory=Sampled)  # the Python stacks that were sampled in that time

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        """Add up the numbers of several parts. A flag is set if it is in any, and the rest is the largest part's."""
        by_step, by_example, sampled = Counter[int](), Counter[str](), Sampled()
        for part in parts:
            by_step.update(part.by_step)
            sampled.update(part.sampled)
            by_example[part.example] += part.example_ns
        largest = max(parts, key=lambda part: (by_example[part.example], part.time_ns))
        totals: dict[str, Any] = {
            name: (any if isinstance(value, bool) else sum)(getattr(part, name) for part in parts)
            for name, value in vars(largest).items()
            if isinstance(value, int | float)
        }
        return replace(largest, by_step=by_step, sampled=sampled, **totals)

    @property
    def place(self) -> SourceLocation:
        """Its location, with the line that most samples were on if the trace has no exact one."""
        return self.location._replace(line=self.location.line or self.sampled.line)

    @property
    def covered_ns(self) -> int:
        """All the time that the fix would change, which no saving can exceed."""
        return self.time_ns + self.around_ns

    def took(self, noun: str) -> str:
        """Return a phrase such as "3 calls took 2 ms"."""
        return f"{counted(self.count, noun)} took {duration(self.time_ns)}"


E = TypeVar("E", bound=Evidence)


@dataclass(eq=False)
class Candidate(Generic[E]):
    evidence: E
    change: Change | None = None  # its fix, on the graph that it was detected in. None if that cannot be simulated
    subject: str = ""  # tells a rule's candidates apart. Those with one subject are merged over parts and ranks
    ranks: list[int] = field(default_factory=list)  # set by `Rule.detect_in_job`, or else by the engine
    saving_ns: int | None = None  # the simulation sets this. With no change, `Rule.detect_in_job` may
    saving_ns_per_step: int | None = None


def without_intervals(
    graph: PartGraph, chosen: Mask | Rows, evidence: E, subject: str = "", removed: Mask | None = None
) -> Iterator[Candidate[E]]:
    """Yield a candidate whose fix removes these host intervals, if there are any, and the `removed` dependencies.

    The caller sets only its own fields of `evidence`. This function and the next fill in those of `Evidence`.
    """
    chosen = np.flatnonzero((zero_factors(chosen, len(graph.intervals)) == 0) & graph.is_own)
    host, own, times = graph.host, graph.intervals.take(chosen), graph.own_ns[chosen]
    if len(own):
        longest = int(own.duration.argmax())
        start, end = host.time(own.start), host.time(own.end)
        is_of_line = ~np.isin(own.cause, (causes.Cause.GC, causes.Cause.COMPILE))
        seen = replace(
            evidence,
            count=1 + int((own.start[1:] != own.end[:-1]).sum()),  # adjacent intervals count as one
            time_ns=int(times.sum()),
            location=location_at(host, int(host.thread_at(own.start[longest])), start[longest], end[longest]),
            by_step=time_by_step(graph, start, times),
            example=host.part.pool.text(int(causes.text_of(own.label)[longest])),
            # A collection or a compilation is not the doing of the line that happened to set it off.
            sampled=host.samples.within((own.start[is_of_line], own.end[is_of_line])),
        )
        yield Candidate(seen, graph.change(zero_factors(chosen, len(graph.intervals)), removed=removed), subject)


def with_faster_tasks(
    graph: PartGraph, chosen: Rows, factor: Column | float, evidence: E, subject: str = ""
) -> Iterator[Candidate[E]]:
    """Yield a candidate whose fix multiplies the times of these tasks, if there are any."""
    host, tasks, factors = graph.host, graph.tasks, np.ones(len(graph.tasks))
    factors[chosen] = factor
    chosen = chosen[~tasks.is_excluded[chosen]]
    if len(chosen):
        times = (tasks.duration - tasks.wait)[chosen]
        _, heaviest = next(largest_groups(graph, tasks.label[chosen], times))
        task = chosen[heaviest[times[heaviest].argmax()]]
        row, call = int(tasks.row[task]), int(tasks.call[task])
        seen = replace(
            evidence,
            count=len(chosen),
            time_ns=int(times.sum()),
            location=location_of(host, row if call < 0 or tasks.work_row[task] >= 0 else call),
            by_step=time_by_step(graph, tasks.issued[chosen], times),
            example=host.part.name(row),
            example_ns=int(times[heaviest].sum()),
        )
        yield Candidate(seen, graph.change(of_tasks=factors), subject)


def with_faster_work(
    graph: PartGraph,
    chosen: Rows,
    factor: Column | float,
    evidence: E,
    subject: str = "",
    around: Column | None = None,
    removed: Mask | None = None,
) -> Iterator[Candidate[E]]:
    """Yield a candidate whose fix multiplies the times of these rows of `graph.work`, on a GPU or a CPU.

    `around` has a factor for each of the host's other intervals, such as those that dispatch the work.
    """
    if not len(chosen):
        return
    host, work, intervals = graph.host, graph.work.take(chosen), graph.intervals
    of_events, of_tasks = np.ones(len(host.part.events) + 1), np.ones(len(graph.tasks) + 1)
    of_events[work.row] = of_tasks[work.task] = factor
    is_work = marked(work.row, len(of_events))[intervals.row]
    others = np.where(is_work, 1, 1 if around is None else around)
    name, heaviest = next(largest_groups(graph, work.name, work.time))
    on_host = host.index.on_host(work.row)
    begun = np.where(on_host >= 0, host.part.events.start[on_host], work.start)
    by_step = time_by_step(graph, begun, work.time)
    by_step.update(time_by_step(graph, host.time(intervals.start[others != 1]), graph.own_ns[others != 1]))
    seen = replace(
        evidence,
        count=len(work),
        time_ns=int(work.time.sum()),
        around_ns=int(graph.own_ns[others != 1].sum()),
        location=shared_location(host, work.row, work.time),
        by_step=by_step,
        example=host.part.pool.text(name),
        example_ns=int(work.time[heaviest].sum()),
    )
    if removed is not None:
        waits = graph.dependencies.take(removed & graph.dependencies.blocks)
        seen.around_ns += int((waits.target - waits.blocked_since).sum())
    yield Candidate(seen, graph.change(of_events[intervals.row] * others, of_tasks[:-1], removed), subject)


def time_by_step(graph: PartGraph, issued: Times, times: Times) -> Counter[int]:
    steps = graph.host.part.steps
    if not steps:
        return Counter()
    sums = np.bincount(step_at(steps, issued) + 1, times, len(steps) + 1)[1:]
    return Counter({step.number: int(time) for step, time in zip(steps, sums.tolist(), strict=True) if time})


def largest_groups(graph: PartGraph, keys: Ids, times: Column) -> Iterator[tuple[int, Rows]]:
    """Yield the four keys with most time, and any other with 5% of the part's length, each with its rows."""
    values, group = np.unique(keys, return_inverse=True)
    sums = np.bincount(group, times, len(values))
    count = max(_TOP_GROUPS, int((sums > _LARGE_GROUP_SHARE * (graph.time[END] - graph.time[BEGIN])).sum()))
    for number in np.argsort(-sums, kind="stable")[:count].tolist():
        yield int(values[number]), np.flatnonzero(group == number)


def zero_factors(chosen: Mask | Rows, count: int) -> Column:
    """Return `count` factors, which are 0 for the chosen rows and 1 for the rest."""
    factors = np.ones(count)
    factors[chosen] = 0
    return factors


_SHORTEN: ContextVar[Callable[[str], str]] = ContextVar("shorten", default=short_name)


@contextmanager
def naming(names: ShortNames) -> Iterator[None]:
    """Have `short` name kernels as the tables of one trace do."""
    token = _SHORTEN.set(names)
    try:
        yield
    finally:
        _SHORTEN.reset(token)


def short(name: str) -> str:
    """Shorten an event's name for use in a sentence. Call it in `Rule.describe`, when all the kernels are known."""
    return abridged(_SHORTEN.get()(name), 80)
