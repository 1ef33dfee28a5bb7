"""Clips a part to a window, so that no figure has time outside it.

A device's queue crosses both edges. Without what shows that, a busy GPU would seem to have nothing to do, and the
thread that waits for it would get the blame. So two sorts of event from outside stay, at the edge and with no length:
the launches of the work inside, and the next work in the queue if none is running when the window ends.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from kprof_trace.model.columns import Amounts, Column, Mask, Rows, marked
from kprof_trace.model.fields import Mark
from kprof_trace.model.kinds import FLAGS, Kind, Trait
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.tables import CollectiveWaits, Costs, Messages, Step

Window = tuple[int, int]
_COUNTED = ("work", "costs", "graph_entries", "collectives", "messages", "waits", "call_sites")  # what reports add up
_SATURATED = 2**62  # an amount that was too large to hold


def clip(part: Part, keep: Mask, allowed: Mask, window: Window, diagnostics: Diagnostics) -> tuple[Part, Rows]:
    """Return the part with all its times inside the window, and the events to keep of it.

    `keep` marks the selected events that overlap the window, and `allowed` those that the other filters select.
    """
    events, launches = part.events, part.launches
    clipped = part.with_events(start=np.clip(events.start, *window), end=np.clip(events.end, *window))
    is_cut = keep & (clipped.events.duration < events.duration)
    diagnostics.add(Reason.CLIPPED_TO_WINDOW, int(is_cut.sum()))

    queued = np.union1d(*(_next_in_queue(part, kinds, allowed, window[1]) for kinds in (Kind.KERNEL, Kind.DEVICE_WORK)))
    needed = keep | marked(queued, len(events))
    needed[launches.call[needed[launches.row]]] = True
    needed[part.graph_entries.graph[keep[part.graph_entries.row]]] = True
    # A launch whose work comes after the window has not lost its record.
    traits = events.traits.copy()
    traits[np.setdiff1d(launches.call, launches.call[needed[launches.row]])] &= ~FLAGS(Trait.STARTS_WORK)
    clipped = replace(
        clipped.with_events(traits=traits),
        steps=tuple(_step(step, window) for step in part.steps),
        costs=_costs(part, clipped),
        messages=_messages(part.messages, is_cut),
        waits=_waits(part, clipped),
    )
    changed = np.flatnonzero(is_cut | (needed & ~keep))
    # Slices that span the whole window become equal. Of equals, the earlier row is the outer one.
    rows = np.flatnonzero(needed)
    rows = rows[np.lexsort((-events.end[rows], events.start[rows]))]
    return _uncounted(clipped, queued).with_mark(changed, Mark.REPAIRED, Reason.CLIPPED_TO_WINDOW.code), rows


def _next_in_queue(part: Part, kinds: Kind, allowed: Mask, last: int) -> Rows:
    """Return the first work of these kinds that is launched and yet to run at the window's end, if none is running."""
    events, work = part.events, part.lacking(Trait.IMPLAUSIBLE, part.rows(kinds))
    work = work[allowed[work] & (events.end[work] >= last)]
    if (events.start[work] < last).any():
        return work[:0]
    call = part.launch_calls()[work]
    return part.in_time_order(work[(call >= 0) & (events.start[call] < last)])[:1]


def _uncounted(part: Part, rows: Rows) -> Part:
    tables: dict[str, Any] = {name: getattr(part, name) for name in _COUNTED}
    return replace(part, **{name: table.take(~np.isin(table.row, rows)) for name, table in tables.items()})


def _step(step: Step, window: Window) -> Step:
    """A step is whole only if the window has its time on the host, and the end of the work that it launched."""
    times = [step.start, step.end, *step.span]
    start, end, began, done = inside = [min(max(time, window[0]), window[1]) for time in times]
    return step if inside == times else Step(step.number, start, end, began - start, done - end, cut_short=True)


def _costs(whole: Part, clipped: Part) -> Costs:
    """Give clipped work the same share of its bytes and FLOPs as of its time, so that its rates stay true."""
    costs = whole.costs
    before, after = (part.events.duration[costs.row] for part in (whole, clipped))
    cut = np.flatnonzero(after < before)

    def share_of(amounts: Amounts) -> Column:
        known = cut[(amounts[cut] > 0) & (amounts[cut] < _SATURATED)]
        shares = amounts.copy()
        shares[known] = np.rint(amounts[known] * (after[known] / before[known]))
        return shares

    return replace(
        costs, bytes=share_of(costs.bytes), flops=share_of(costs.flops), masked_flops=share_of(costs.masked_flops)
    )


def _messages(messages: Messages, is_cut: Mask) -> Messages:
    """Forget a clipped collective's size. It may have spent any of its time waiting, so its share is unknown."""
    sent, received = (np.where(is_cut[messages.row], -1, size) for size in (messages.sent, messages.received))
    return replace(messages, sent=sent, received=received)


def _waits(whole: Part, clipped: Part) -> CollectiveWaits:
    waits = whole.waits
    start, end = clipped.events.start[waits.row], clipped.events.end[waits.row]
    return replace(waits, wait=np.clip(whole.events.start[waits.row] + waits.wait, start, end) - start)
