"""Finds signs that the profiler itself lost or mistimed events."""

from __future__ import annotations

import re

import numpy as np

from kprof_trace.model.args import Arg
from kprof_trace.model.columns import Column
from kprof_trace.model.kinds import IMPLAUSIBLE, Kind
from kprof_trace.model.launches import Launches, host_calls, launched_earlier
from kprof_trace.model.notes import Ledger
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.text import duration, listing

# Copies and memsets are left out: one of zero bytes rightly has no record, and its call does not give its size.
_STARTS_WORK = re.compile(r"(cu|hip)\w*Launch(?!HostFunc)")
_MIN_TRAILING_LAUNCHES = 10
_SECOND, _MONTH = 10**9, 30 * 86400 * 10**9


def check(part: Part, launches: Launches, ledger: Ledger) -> Part:
    """Note each fault, and return the part with implausible slices marked."""
    work = part.rows(Kind.WORK)
    _note_missing_records(part, launches, work, ledger)
    ledger.add(Reason.LAUNCHED_EARLIER, len(launched_earlier(part, launches)))
    lead = part.events.start[launches.call] - part.events.start[launches.work]
    if early := int((lead > 0).sum()):
        detail = f"{'up to ' * (early > 1)}{duration(lead.max())} early"
        ledger.add(Reason.KERNEL_BEFORE_LAUNCH, early, detail=detail)
    rows = _implausible(part, work)
    ledger.add(Reason.IMPLAUSIBLE_DURATION, len(rows), detail=_names(part, rows))
    return part.with_args(rows, {IMPLAUSIBLE: Arg.of(np.ones(len(rows), bool))})


def _note_missing_records(part: Part, launches: Launches, work: Column, ledger: Ledger) -> None:
    events = part.events
    answered = np.zeros(len(events), bool)
    answered[launches.call] = True
    calls = host_calls(part)
    missing = part.named(calls[~answered[calls]], _STARTS_WORK.match)
    # A runtime call and the driver call inside it can share one id, and one record.
    if len(missing):
        ids = part.arg("correlation", missing)
        missing = missing[~(ids.present & np.isin(ids.values, part.arg("correlation", launches.call).values))]
    ledger.add(Reason.LAUNCH_WITHOUT_RECORD, len(missing), detail=_names(part, missing))
    if not len(missing):
        return
    if not len(work):
        ledger.add(Reason.NO_DEVICE_RECORDS, detail="kernels were launched")
        return
    stop = int(events.end[work].max())
    after = events.start[missing][events.start[missing] > stop]
    silence = int(after.max(initial=stop)) - stop
    if len(after) >= _MIN_TRAILING_LAUNCHES or (len(after) > 1 and silence > stop - int(events.start[work].min())):
        ledger.add(Reason.DEVICE_RECORDS_STOP, len(after), detail=f"the host went on launching for {duration(silence)}")


def _implausible(part: Part, work: Column) -> Column:
    """Return slices that last a month, and device work that runs on far past all else in the trace."""
    start, end = part.events.start, part.events.end
    if not len(start) or int(end.max()) - int(start.max()) < _SECOND:
        return np.zeros(0, int)
    absurd = end - start > _MONTH
    on_host = ~absurd & (part.kind & np.uint16(Kind.ON_DEVICE) == 0)
    horizon = int(end.max(where=on_host, initial=start.max()))
    absurd[work] |= end[work] - horizon > min(max(_SECOND, 10 * (horizon - int(start.min()))), _MONTH)
    return np.flatnonzero(absurd)


def _names(part: Part, rows: Column) -> str:
    return listing(map(part.pool.text, dict.fromkeys(part.events.name[rows[:1000]].tolist())), 3)
