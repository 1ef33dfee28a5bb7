"""Times each batch of a language model by its work, and makes it a step if nothing else marks steps."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import numpy as np

from kprof_trace.knowledge import runtimes
from kprof_trace.model import intervals
from kprof_trace.model.columns import FOREVER, Rows, Times, groups, marked, pick, reduce_by, spread
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.model.tables import Batches, Launches, Step
from kprof_trace.passes.enrich import lead_in, steps
from kprof_trace.passes.enrich.callers import Callers
from kprof_trace.passes.enrich.capture_faults import unanswered_launches


def timed(part: Part) -> Part:
    """Leave one row for each batch, with its time. SGLang's range may lie inside another of the same batch."""
    if not len(part.batches):
        return part
    events, callers = part.events, Callers(part)
    found = part.batches.take(np.argsort(events.start[part.batches.row], kind="stable"))
    parents = callers.parents(found.row)
    found = found.take(np.bincount(parents + 1, minlength=len(found) + 1)[1:] < 2)  # one around several is a request
    is_inner = callers.parents(found.row) >= 0
    outer, inner = found.take(~is_inner & ~events.have(Trait.LEFT_OPEN, found.row)), found.row[is_inner]
    part = replace(part, batches=outer)
    # Before the inner range begins, the outer one waits for the batch before.
    begun = reduce_by(np.minimum, of_calls(part, inner), events.start[inner], len(outer) + 1, FOREVER)[:-1]
    begun = np.where(begun < FOREVER, begun, events.start[outer.row])
    if part.uses_accelerator:
        outer = _timed_on_device(part, begun, callers.thread[outer.row])
    else:
        outer = replace(outer, delay=begun - events.start[outer.row], time=events.end[outer.row] - begun)
    runs = np.bincount(work_of(replace(part, batches=outer))[1], minlength=len(outer))
    compiling = part.having(Trait.COMPILING, part.rows(Kind.OPERATOR | Kind.RANGE))
    building = np.append(compiling, part.named(part.rows(Kind.RUNTIME), runtimes.BUILDS_GRAPH.match))
    compiles = marked(of_calls(replace(part, batches=outer), building), len(outer) + 1)[:-1]
    return replace(part, batches=replace(outer, runs=runs, compiles=compiles))


def work_of(part: Part) -> tuple[Rows, Rows]:
    """Return the work of the timed batches, and the row of `part.batches` for each."""
    events, work = part.events, part.lacking(Trait.IMPLAUSIBLE, part.work.row)
    batch = of_calls(part, np.where(events.are(Kind.DEVICE_WORK, work), part.launch_calls()[work], work))
    is_own = (batch >= 0) & (events.end[work] > pick(events.start[part.batches.row] + part.batches.delay, batch))
    return work[is_own], batch[is_own]


def _timed_on_device(part: Part, begun: Times, thread: Rows) -> Batches:
    events, outer = part.events, part.batches
    launches = part.launches.take(events.are(Kind.DEVICE_WORK, part.launches.row))
    launches = launches.take(~events.have(Trait.IMPLAUSIBLE, launches.row))
    batch = of_calls(part, launches.call)
    is_own = (batch >= 0) & (events.start[launches.call] >= begun[batch])
    work, batch = launches.row[is_own], batch[is_own]
    start = reduce_by(np.minimum, batch, events.start[work], len(outer), FOREVER)
    end = reduce_by(np.maximum, batch, events.end[work], len(outer), -FOREVER)
    # A batch whose last kernels the profiler did not wait for would seem faster than it was.
    lost = unanswered_launches(part)
    last_answered = reduce_by(np.maximum, batch, events.start[launches.call[is_own]], len(outer) + 1, -FOREVER)
    cut = of_calls(part, lost)
    is_whole = (start <= end) & ~marked(cut[(cut >= 0) & (events.start[lost] > last_answered[cut])], len(outer))
    is_whole[-1:] &= not _ends_inside_replay(part, launches.take(is_own), batch, len(outer) - 1)
    outer, start, end = outer.take(is_whole), start[is_whole], end[is_whole]
    # A copy may run on a stream of its own while the batch before still computes.
    busy_until = np.maximum(_end_of_previous(thread[is_whole], end), lead_in.find(part).end)
    start = np.where(busy_until < end, np.maximum(start, busy_until), start)
    return replace(outer, delay=start - events.start[outer.row], time=end - start)


def _ends_inside_replay(part: Part, launches: Launches, batch: Rows, last: int) -> bool:
    """Whether the last batch stops in a graph, having run only the first kernels of an earlier batch."""
    order = np.argsort(part.events.start[launches.row], kind="stable")
    launches, batch = launches.take(order), batch[order]
    names, own = part.events.name[launches.row], np.flatnonzero(batch == last)
    if not part.events.have(Trait.STARTS_GRAPH, launches.call[own[-1:]]).any():
        return False
    longer = (rows for _, rows in groups(batch) if len(rows) > len(own))
    # The other batch must go on in the same replay, and not merely have more after it.
    return any(
        np.array_equal(names[rows[: len(own)]], names[own])
        and launches.call[rows[len(own) - 1]] == launches.call[rows[len(own)]]
        for rows in longer
    )


def of_calls(part: Part, calls: Rows) -> Rows:
    """Return the row of `part.batches` in which each of these events of the host begins, or -1."""
    events, rows = part.events, part.batches.row
    if not len(rows):
        return np.full(len(calls), -1)
    thread = Callers(part).thread
    found = intervals.around(thread[rows], events.start[rows], events.end[rows], thread[calls], events.start[calls])
    return np.where(calls >= 0, found, -1)


def as_steps(part: Part, first_number: int) -> tuple[Step, ...]:
    """Return a step for each batch. Its queued times make it as long as its work, however long its range is."""
    found = part.batches.take(np.argsort(part.events.start[part.batches.row], kind="stable"))
    start, end = part.events.start[found.row], part.events.end[found.row]
    columns = start, end, found.delay, start + found.delay + found.time - end
    return tuple(map(Step, range(first_number, first_number + len(found)), *(cells.tolist() for cells in columns)))


def are_steps(part: Part) -> bool:
    """Return whether the part's steps were made from its batches."""
    starts = np.sort(part.events.start[part.batches.row]).tolist()
    return bool(starts) and starts == [step.start for step in part.steps]


def with_gaps_in_steps(part: Part) -> Part:
    """Let each batch's step last until the next begins, as any other step does. A fix may shorten what lies between."""
    if not are_steps(part):
        return part
    ends = [after.start if after.number == step.number + 1 else step.end for step, after in pairwise(part.steps)]
    longer = (step._replace(end=end) for step, end in zip(part.steps, [*ends, part.steps[-1].end], strict=True))
    return steps.assign(replace(part, steps=tuple(longer)))


def _end_of_previous(thread: Rows, end: Times) -> Times:
    order = np.argsort(thread, kind="stable")
    previous = np.where(np.diff(thread[order], prepend=-1) == 0, np.roll(end[order], 1), -FOREVER)
    return spread(order, previous, len(end))
