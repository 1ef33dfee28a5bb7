"""Adds to a freshly read part what follows from its events, and notes what its capture lacks.

This runs once, on live and imported events alike. Files that we wrote already hold the result.
"""

from __future__ import annotations

import numpy as np

from kprof_trace.derive import capture_faults, device_ranges
from kprof_trace.model.arrows import with_arrows
from kprof_trace.model.launches import find_launches
from kprof_trace.model.notes import Ledger
from kprof_trace.model.part import Arrows, Part, concat


def enrich(part: Part, ledger: Ledger, since: int | None = None) -> Part:
    """`since` is when the part's capture began, if ranges may have begun before it."""
    launches = find_launches(part)
    part = capture_faults.check(part, launches, ledger)
    drawn_from = np.full(len(part.events), -1, np.int32)
    drawn_from[part.arrows.target] = part.arrows.source
    start = part.events.start
    timely = launches.take(
        (start[launches.work] >= start[launches.call]) & (drawn_from[launches.work] != launches.call)
    )
    part = concat([part, device_ranges.build(part, launches, since)])
    return with_arrows(part, Arrows.of(timely.call, timely.work), ledger)
