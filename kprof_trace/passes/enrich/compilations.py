"""Tells which function each compilation is of."""

from __future__ import annotations

import numpy as np

from kprof_trace.knowledge import compiler
from kprof_trace.model import intervals
from kprof_trace.model.columns import Rows, pick, spread
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part


def compile_ids(part: Part, rows: Rows) -> list[str]:
    """Return each compilation's id: from a marker inside it, or else from the compiled function that runs next."""
    events = part.events
    named = part.in_time_order(part.named(part.rows(Kind.OPERATOR | Kind.RANGE), compiler.compile_id_of))
    holder = part.holding(rows, named)
    inside = spread(holder[holder >= 0][::-1], named[holder >= 0][::-1], len(events))[rows]
    following = np.concatenate([rows, part.named(named[holder < 0], compiler.is_region)])
    after = pick(
        following,
        intervals.earliest(events.track[following], events.start[following], events.track[rows], events.end[rows]),
    )
    after = np.where(part.map_names(rows, compiler.compiles_backward, bool), -1, after)
    return [
        compiler.compile_id_of(part.name(row)) if row >= 0 else ""
        for row in np.where(inside >= 0, inside, after).tolist()
    ]
