"""Notes signs that the profiler itself lost or mistimed events."""

from __future__ import annotations

import numpy as np

from kprof_trace.model.columns import Rows, marked
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.util.text import duration, listing

_MIN_TRAILING_LAUNCHES = 10


def note(part: Part, diagnostics: Diagnostics) -> None:
    events, launches = part.events, part.launches
    _note_missing_records(part, diagnostics)
    diagnostics.add(Reason.LAUNCHED_EARLIER, int(events.have(Trait.LAUNCHED_EARLIER).sum()))
    lead = events.start[launches.call] - events.start[launches.row]
    if early := int((lead > 0).sum()):
        detail = f"up to {duration(lead.max())} early" if early > 1 else f"{duration(lead.max())} early"
        diagnostics.add(Reason.KERNEL_BEFORE_LAUNCH, early, detail=detail)


def unanswered_launches(part: Part) -> Rows:
    """Return the launches that have no device record."""
    return np.flatnonzero(part.events.have(Trait.STARTS_WORK) & ~marked(part.launches.call, len(part.events)))


def some_names(part: Part, rows: Rows) -> str:
    """List a few names, as a note's detail."""
    return listing(map(part.pool.text, dict.fromkeys(part.events.name[rows[:1000]].tolist())), 3)


def _note_missing_records(part: Part, diagnostics: Diagnostics) -> None:
    events = part.events
    missing = unanswered_launches(part)
    is_unfinished = part.field(Field.UNFINISHED, missing).present
    diagnostics.add(Reason.WORK_UNFINISHED, int(is_unfinished.sum()))
    missing = missing[~is_unfinished]
    if not len(missing):
        return
    diagnostics.add(Reason.LAUNCH_WITHOUT_RECORD, len(missing), detail=some_names(part, missing))
    work = part.rows(Kind.DEVICE_WORK)
    if not len(work):
        diagnostics.add(Reason.NO_DEVICE_RECORDS, detail="kernels were launched")
        return
    first_record, last_record = int(events.start[work].min()), int(events.end[work].max())
    trailing = events.start[missing][events.start[missing] > last_record]
    silence = int(trailing.max(initial=last_record)) - last_record
    if len(trailing) >= _MIN_TRAILING_LAUNCHES or (len(trailing) > 1 and silence > last_record - first_record):
        detail = f"the CPU went on launching for {duration(silence)}"
        diagnostics.add(Reason.DEVICE_RECORDS_STOP, len(trailing), detail=detail)
