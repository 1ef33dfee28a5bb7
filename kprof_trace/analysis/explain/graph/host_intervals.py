"""Splits the host threads into intervals, each of which has one cause."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain.graph import causes
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.host import HostThreads, Points, Spans
from kprof_trace.analysis.explain.graph.syncs import Syncs
from kprof_trace.analysis.explain.graph.tasks import Tasks
from kprof_trace.knowledge import blocking, operators
from kprof_trace.knowledge.blocking import Waits
from kprof_trace.model import intervals
from kprof_trace.model.columns import NO_ROWS, Ids, Mask, Rows, column, marked, pick, reduce_by, spread, unique
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.tables import Step
from kprof_trace.passes.enrich.steps import step_at

_WAKE_UP_SHARE = 0.2  # of a wait, that may pass between the end of what it waited for and its own end
_BEHIND_SHARE = 0.2
_TRIMS_NS = 2_000_000  # Python alone drops the gradients of a few thousand parameters in less
LONG_NS = 500_000  # no operator takes this long to dispatch, and no call to return from a sync


@dataclass(frozen=True, eq=False)
class HostIntervals(intervals.Intervals):
    """Sorted intervals that cover each thread from its first event to its last. Their bounds are points."""

    label: Ids = column(np.int64)
    row: Rows = column(np.int64)  # the innermost slice, not counting the operators inside a called operator, or -1
    own_cause: Ids = column(np.int8)  # what it would be if nothing were excluded

    @property
    def cause(self) -> Ids:
        return causes.cause_of(self.label)

    @property
    def is_overhead(self) -> Mask:
        """Marks the short intervals of launching, dispatch and Python."""
        return np.isin(self.cause, (Cause.LAUNCH, Cause.DISPATCH, Cause.PYTHON)) & (self.duration < LONG_NS)

    def within(self, spans: Spans) -> Mask:
        """Mark the intervals that begin inside any of the spans."""
        return inside(spans, self.start)


def inside(spans: Spans, points: Points) -> Mask:
    start, end = spans
    return intervals.covers(start[end > start], end[end > start] - 1, points)


def _waits_for_prefetch(host: HostThreads, start: Points, end: Points, is_python: Mask) -> tuple[Rows, Rows]:
    """Return the long intervals of Python that end just as another thread finishes loading data, and its ranges."""
    long, events = np.flatnonzero(is_python & (end - start >= LONG_NS)), host.part.events
    by_end = host.prefetching[np.argsort(events.end[host.prefetching])]
    since, until = host.time(start[long]), host.time(end[long])
    loader = pick(by_end, np.searchsorted(events.end[by_end], until, "right") - 1)
    is_wait = (loader >= 0) & (until - events.end[loader] <= (until - since) * _WAKE_UP_SHARE)
    return long[is_wait], loader[is_wait]


def _work_or_wait(host: HostThreads) -> Rows:
    """For a runtime that records no waits, return the main thread's slices that may be either work or waiting."""
    if not host.hides_waits:
        return NO_ROWS
    part = host.part
    rows = np.concatenate([part.rows(Kind.OTHER), part.having(Trait.AWAITS_RESULT, part.rows(Kind.PYTHON))])
    return rows.compress(host.thread[rows] == host.main)


def _without_gpu(host: HostThreads, spans: Spans, cause: Ids, name: Ids) -> None:
    """Change causes and names for a job whose GPU is not in the trace, where any long interval may be a wait for it."""
    part, (start, end) = host.part, spans
    cause[cause == Cause.COMPUTE] = Cause.DISPATCH
    is_long = np.isin(cause, (Cause.DISPATCH, Cause.LAUNCH, Cause.PYTHON)) & (end - start >= LONG_NS)
    is_wait = is_long & part.map_texts(name, operators.may_wait_for_gpu, bool)
    if host.survey.gpu_times_steps:
        pauses = np.flatnonzero((is_long & (cause == Cause.PYTHON)) | (cause == Cause.INPUT))
        step = step_at(part.steps, host.time(start)) if part.steps else np.full(len(start), -1)
        paused = reduce_by(np.add, step[pauses], (end - start)[pauses], len(part.steps) + 1).tolist()
        is_wait |= np.array([*map(_gpu_is_behind, part.steps, paused), False])[step]
    cause[is_long] = Cause.UNKNOWN
    cause[is_wait] = Cause.COMPUTE if host.survey.gpu_times_steps else Cause.UNKNOWN
    name[is_wait] = part.pool.intern(causes.UNSEEN_GPU)


def _gpu_is_behind(step: Step, paused_ns: int) -> bool:
    """Whether the GPU had work all through a step: it fell further behind, or its backlog outlasted the pauses."""
    on_host, least = step.end - step.start, min(step.queued_at_start, step.queued_at_end)
    return step.time > 2 * on_host + LONG_NS or least > max(_BEHIND_SHARE * step.time, paused_ns, LONG_NS)


def split(
    host: HostThreads, tasks: Tasks, syncs: Syncs, blocked: Spans, excluded: Mapping[str, Spans], nodes: Points
) -> HostIntervals:
    part, events = host.part, host.part.events
    is_work = marked(part.work.row, len(events))
    top_operators = part.outermost(host.of_kinds(Kind.OPERATOR))
    compiling = part.outermost(part.having(Trait.COMPILING, host.rows))
    is_kept = is_work | marked(np.concatenate([host.called, top_operators, compiling, host.loading]), len(events))
    rows = host.rows[is_kept[host.rows] | ~events.are(Kind.OPERATOR, host.rows)]
    start, end = host.spans(rows)
    ambiguous = _work_or_wait(host)
    others = [*host.extents, *blocked, *host.spans(ambiguous), *(side for own in excluded.values() for side in own)]
    boundaries = unique(np.concatenate([start, end, nodes, *others]))
    first, last = boundaries[:-1], boundaries[1:]
    on_thread = inside(host.extents, first)
    first, last = first[on_thread], last[on_thread]

    def innermost(among: Rows) -> Rows:
        start, end = host.spans(among)
        return pick(among, intervals.around(np.zeros_like(start), start, end - 1, np.zeros_like(first), first))

    row = innermost(rows)
    kind, name = pick(events.kind.astype(np.int32), row), np.where(row >= 0, events.name[row], 0)
    graphs, titles = host.index.scopes("operator")
    if len(graphs):
        title = pick(spread(graphs, titles.astype(np.int64), len(events)), row)
        name = np.where(title >= 0, title, name)
    cause = np.select(
        [(row >= 0) & is_work[row], np.isin(kind, (Kind.OPERATOR, Kind.OTHER)), kind == Kind.RUNTIME, kind == Kind.GC],
        [Cause.COMPUTE, Cause.DISPATCH, Cause.LAUNCH, Cause.GC],
        Cause.UNKNOWN if host.is_unrecorded or host.is_generic else Cause.PYTHON,
    )
    if host.hides_waits:
        within = innermost(ambiguous)
        may_wait = (host.thread_at(first) != host.main) | (not host.runs_python) | (within >= 0)
        may_wait &= (row < 0) | ~events.have(Trait.CALLBACK, row)
        name = np.where(may_wait & (cause == Cause.PYTHON) & (within >= 0), events.name[within], name)
        cause[may_wait & (cause == Cause.PYTHON)] = Cause.UNKNOWN
    calls = np.flatnonzero(kind == Kind.RUNTIME)
    waits_for = part.map_texts(name[calls], blocking.what_it_waits_for, np.uint8)
    launches = marked(tasks.call[tasks.call >= 0], len(events))[row[calls]] | events.have(Trait.STARTS_WORK, row[calls])
    cause[calls[~launches]] = Cause.DISPATCH
    cause[calls[(waits_for != Waits.NOTHING) & (last[calls] - first[calls] > LONG_NS)]] = Cause.UNKNOWN
    cause[calls[part.map_texts(name[calls], blocking.allocates, bool)]] = Cause.ALLOCATOR
    if not part.uses_accelerator:  # dropping a tensor is slow only if the C library gives its pages back to the system
        freeing = inside(host.spans(part.named(rows, operators.only_frees)), first)
        cause[freeing & (cause == Cause.PYTHON) & (last - first >= _TRIMS_NS)] = Cause.ALLOCATOR
    copy = np.flatnonzero(syncs.is_pageable | syncs.blocks_host)
    if len(copy):  # the call's own time goes to copying through the driver's buffer
        label_of_call = np.full(len(events), -1)
        label_of_call[tasks.call[copy]] = tasks.label[copy]
        copied = pick(label_of_call, row)
        cause[copied >= 0], name[copied >= 0] = Cause.COPY, causes.text_of(copied[copied >= 0])
    for context, around in ((Cause.INPUT, host.loading), (Cause.COMPILE, compiling)):
        if len(around):
            found = innermost(part.outermost(around))
            own = (found >= 0) & ((cause != Cause.GC) | (context is Cause.COMPILE))
            cause[own], name[own] = context, events.name[found[own]]
    waited, loader = _waits_for_prefetch(host, first, last, cause == Cause.PYTHON)
    cause[waited], name[waited] = Cause.INPUT, events.name[loader]
    if host.survey.lacks_gpu:
        _without_gpu(host, (first, last), cause, name)
    own_cause = cause.copy()
    for reason, spans in excluded.items():
        own = inside(spans, first)
        cause[own], name[own] = Cause.EXCLUDED, part.pool.intern(reason)
    cause[inside(blocked, first)] = Cause.WAITING
    return HostIntervals.of(first, last, causes.label(cause, name), row, own_cause)
