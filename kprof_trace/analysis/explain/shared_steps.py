"""Narrows a job whose ranks recorded different steps to those that all of them have.

In any other step a rank's partners are unseen, so its waits would count as transfers, and no fix could shorten them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from kprof_trace.analysis.explain.subgraph import Subgraph
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.number_sets import NumberSet, format_runs
from kprof_trace.model.reasons import Reason
from kprof_trace.model.timeline import Timeline
from kprof_trace.passes.select.filtering import select
from kprof_trace.passes.select.selection import Selection
from kprof_trace.util.text import listing


def narrowed(timeline: Timeline, subgraphs: Sequence[Subgraph]) -> Timeline | None:
    """Return None if there is nothing to narrow. The last moments of a job that hangs or died are never cut off."""
    if any(own.survey.ends_suddenly or own.are_steps_inferred for own in subgraphs):
        return None
    spans: dict[object, dict[int, tuple[int, int]]] = defaultdict(dict)
    for own in subgraphs:
        spans[own.process] |= {step.number: (step.start, step.end + step.queued_at_end) for step, _, _ in own.steps}
    if len(spans) < 2 or not any(len(own.arrivals) for own in subgraphs):
        return None
    numbers = [set(own) for own in spans.values()]
    shared, others = set.intersection(*numbers), set.union(*numbers) - set.intersection(*numbers)
    if not shared or not others:
        return None
    # Ranks that count their steps differently run a step of one number at different times.
    starts, ends = zip(*(own[min(shared)] for own in spans.values()), strict=True)
    if 2 * (min(ends) - max(starts)) < min(end - start for start, end in zip(starts, ends, strict=True)):
        return None
    kept = select(timeline, Selection(steps=NumberSet.of(sorted(shared), "steps")))
    diagnostics = Diagnostics(kept.notes)
    diagnostics.add(Reason.STEPS_NOT_SHARED, len(others), detail=listing(format_runs(others)))
    return replace(kept, notes=diagnostics.freeze())
