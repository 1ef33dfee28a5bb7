"""Joins Kineto's launches to our recorder's operators. Recovery uses this too, so it must not import torch.

A kernel belongs to the operator that its launch lies in, with a microsecond or two to spare. Each side converts its own
clock to Unix time, and the two differ by more than that if the system's clock is adjusted meanwhile. But no call can
cross the start or the end of an operator on its own thread, so calls that seem to do so reveal the error.
"""

from __future__ import annotations

import numpy as np

from kprof_trace.capture.host_clock import shifted
from kprof_trace.formats.kineto import collectives
from kprof_trace.model.columns import Rows, Times, distinct
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part, concat

_SHIFTS_NS = np.arange(-100_000, 100_001, 200)
_MOST_STRETCHES, _SAMPLED_LAUNCHES = 16, 100  # the error may drift, so each stretch of time has its own shift


def joined(own: Part, kinetos: Part) -> Part:
    """Kineto's calls must be on their threads already."""
    launches = kinetos.having(Trait.STARTS_WORK, kinetos.rows(Kind.RUNTIME))
    if len(launches):
        launches = launches[np.argsort(kinetos.events.start[launches])]
        count = int(np.clip(len(launches) // _SAMPLED_LAUNCHES, 1, _MOST_STRETCHES))
        stretches = [rows[:: max(len(rows) // _SAMPLED_LAUNCHES, 1)] for rows in np.array_split(launches, count)]
        fit = _Fit(own, kinetos)
        shifts = np.array([fit.shift_ns(rows) for rows in stretches])
        if shifts.any():
            middles = kinetos.events.start[[rows[len(rows) // 2] for rows in stretches]]
            kinetos = kinetos.retimed(lambda times: shifted(times, middles, shifts))
    return collectives.from_host(concat([own, kinetos]))


class _Fit:
    def __init__(self, own: Part, kinetos: Part) -> None:
        self._calls, self._bounds = kinetos.events, dict[int, tuple[Times, Times]]()  # by Kineto's track
        operators = own.rows(Kind.OPERATOR)
        for number, track in enumerate(kinetos.tracks):
            if track in own.tracks:
                rows = operators[own.events.track[operators] == own.tracks.index(track)]
                self._bounds[number] = np.sort(own.events.start[rows]), np.sort(own.events.end[rows])

    def shift_ns(self, launches: Rows) -> int:
        """Return the least shift that leaves the fewest launches across a bound, and the most inside an operator."""
        (crossing_now,), _ = self._count(launches, np.zeros(1, np.int64))
        if not crossing_now:
            return 0
        crossing, inside = self._count(launches, _SHIFTS_NS)
        best = np.lexsort((abs(_SHIFTS_NS), -inside, crossing))[0]
        return int(_SHIFTS_NS[best]) if 2 * crossing[best] < crossing_now else 0

    def _count(self, launches: Rows, shifts: Times) -> tuple[Times, Times]:
        crossing, inside = np.zeros_like(shifts), np.zeros_like(shifts)
        for track in self._bounds.keys() & set(distinct(self._calls.track[launches])):
            (starts, ends), rows = self._bounds[track], launches[self._calls.track[launches] == track]
            first, last = self._calls.start[rows, None] + shifts, self._calls.end[rows, None] + shifts
            begun, ended = np.searchsorted(starts, first, "right"), np.searchsorted(ends, first, "right")
            crossing += ((np.searchsorted(starts, last) > begun) | (np.searchsorted(ends, last) > ended)).sum(axis=0)
            inside += (begun > ended).sum(axis=0)
        return crossing, inside
