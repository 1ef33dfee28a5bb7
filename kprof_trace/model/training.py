"""Tells which pass of training each piece of work belongs to, by when the host issued it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from kprof_trace.model import intervals
from kprof_trace.model.columns import FOREVER, Ids, Mask, Rows, Table, Times, column, marked
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.parallel import Purpose
from kprof_trace.model.part import Part


class Pass(IntEnum):
    BACKWARD = 0
    FORWARD = 1  # other work that a backward pass follows, before the optimizer's next update
    NEITHER = 2  # the update and what leads up to it, and all work of a job that does not train


@dataclass(frozen=True, eq=False)
class Computing(Table):
    """Work that neither copies nor communicates, in the order in which it was issued."""

    row: Rows = column(np.int64)
    issued: Times = column(np.int64)
    of_pass: Ids = column(np.int8)


def issue_times(part: Part, rows: Rows) -> Times:
    """Return when each event's launch began, or else the event itself."""
    call = part.launch_calls()[rows]
    return part.events.start[np.where(call >= 0, call, rows)]


def are_in_backward(part: Part, times: Times) -> Mask:
    nodes = part.having(Trait.BACKWARD, part.rows(Kind.OPERATOR))
    rows = np.append(nodes, part.parallel_ranges.rows_that(Purpose.BACKWARD))
    return intervals.covers(part.events.start[rows], part.events.end[rows], times)


def update_ends(part: Part) -> Times:
    """Return the sorted ends of the optimizer's steps. One may begin before the last backward pass, in a closure."""
    return np.sort(part.events.end[part.having(Trait.OPTIMIZER_STEP, part.rows(Kind.RANGE | Kind.OPERATOR))])


def computing(part: Part) -> Computing:
    events, rows = part.events, part.lacking(Trait.IMPLAUSIBLE, part.work.row)
    rows = rows[~events.are(Kind.COPY | Kind.MEMSET, rows) & ~marked(part.collectives.row, len(events))[rows]]
    issued = issue_times(part, rows)
    order = np.lexsort((events.start[rows], issued))
    rows, issued = rows[order], issued[order]
    # A filter may have removed autograd's nodes, after it saved which work was in them.
    is_saved = marked(part.call_sites.row[part.call_sites.backward], len(events))[rows]
    is_backward = are_in_backward(part, issued) | is_saved
    next_backward, next_update = (
        np.append(times, FOREVER)[np.searchsorted(times, issued)] for times in (issued[is_backward], update_ends(part))
    )
    of_pass = np.select([is_backward, next_backward < next_update], [Pass.BACKWARD, Pass.FORWARD], Pass.NEITHER)
    return Computing.of(rows, issued, of_pass)


def passes(part: Part) -> Computing:
    """Return only the work of forward and backward passes."""
    if not (part.events.have(Trait.BACKWARD).any() or len(part.parallel_ranges) or part.call_sites.backward.any()):
        return Computing.of()
    work = computing(part)
    return work.take(work.of_pass != Pass.NEITHER)
