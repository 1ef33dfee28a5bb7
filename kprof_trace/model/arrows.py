"""Adds arrows to a part, in a form that Perfetto can draw.

Perfetto reads a flow in file order, so an arrow's target must not begin before its source.
Slices of no length at one instant are written in row order, which must then follow their arrows.
"""

from __future__ import annotations

import graphlib

import numpy as np

from kprof_trace.model.columns import Column
from kprof_trace.model.notes import Ledger
from kprof_trace.model.part import Arrows, Part
from kprof_trace.model.reasons import Reason


def with_arrows(part: Part, added: Arrows, ledger: Ledger) -> Part:
    """Return the part with the arrows that can be drawn, and count the rest. Rows may move."""
    start, end = part.events.start, part.events.end
    possible = (added.source != added.target) & (start[added.target] >= start[added.source])
    arrows = Arrows.concat([part.arrows, added.take(possible)])
    lost = len(part.arrows) + len(added)
    tied = np.flatnonzero(end[arrows.source] == end[arrows.target])
    tied = tied[(start[arrows.source[tied]] == end[arrows.target[tied]])]
    tied = tied[(start[arrows.target[tied]] == end[arrows.target[tied]])]
    part = part.with_same_kinds(arrows=arrows)
    if (arrows.source[tied] > arrows.target[tied]).any():
        part = part.take(_rows_following(arrows.take(tied), len(start)))
        circular = tied[part.arrows.source[tied] > part.arrows.target[tied]]
        part = part.with_same_kinds(arrows=part.arrows.without(circular))
    ledger.add(Reason.ARROW_BACKWARDS, lost - len(part.arrows))
    return part


def _rows_following(arrows: Arrows, count: int) -> Column:
    """Return an order of all rows in which sources come before targets, as far as cycles allow."""
    sources: dict[int, set[int]] = {}
    for source, target in zip(arrows.source.tolist(), arrows.target.tolist(), strict=True):
        sources.setdefault(target, set()).add(source)
    order = np.arange(count)
    try:
        involved = list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError:
        return order
    order[sorted(involved)] = involved
    return order
