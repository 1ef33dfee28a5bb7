"""Adds to a freshly read part what follows from its events, and notes what its capture lacks.

This runs once, on live and imported events alike. Files that we wrote already hold the result.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from kprof_trace.model.arrows import with_arrows
from kprof_trace.model.launches import find_launches
from kprof_trace.model.notes import Ledger
from kprof_trace.model.part import Arrows, Part, concat
from kprof_trace.passes.enrich import bandwidth, capture_faults, costs, device_ranges, replays


def enrich(part: Part, ledger: Ledger, since: int | None = None, numbers: Iterator[int] | None = None) -> Part:
    """`since` is when the part's capture began, if ranges may have begun before it. `numbers` are for replays."""
    launches = find_launches(part)
    part = capture_faults.check(part, launches, ledger)
    drawn_from = np.full(len(part.events), -1, np.int32)
    drawn_from[part.arrows.target] = part.arrows.source
    start = part.events.start
    timely = launches.take(
        (start[launches.work] >= start[launches.call]) & (drawn_from[launches.work] != launches.call)
    )
    part, graphs = replays.build(part, launches, numbers or itertools.count())
    part = costs.attach(part, launches)
    part = concat([part, graphs, device_ranges.build(part, launches, since), bandwidth.build(part)])
    return with_arrows(part, Arrows.of(timely.call, timely.work), ledger)


def add_rates(part: Part) -> Part:
    """All that is needed by a part whose kernels came with their bytes."""
    return concat([part, bandwidth.build(part)])
