"""One device's memory over a whole rank: its peak, and its growth from step to step."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kprof_trace.analysis.summary.memory.rows import MemoryRow, Roles
from kprof_trace.model.columns import Amounts, Column, Ids, Mask, Times, column, run_starts
from kprof_trace.model.memory import NAMED_USES, USES, Allocations, Use, lifetimes
from kprof_trace.model.tables import Step

_MOST_STEPS = 48  # the growth is fitted to at most this many steps
_CURVE_CELLS = 300
_STEADY_SHARE = 0.75  # growth is steady if memory rises between this share of all pairs of steps


@dataclass(frozen=True, eq=False)
class Changes(Allocations):
    """One device's allocations and frees. Each owner is the number of a name."""

    time: Times = column(np.int64)
    part: Ids = column(np.int32)
    line: Ids = column(np.int32)
    module: Ids = column(np.int32)
    operator: Ids = column(np.int32)
    shape: Ids = column(np.int32)
    range: Ids = column(np.int32)


class Curve(NamedTuple):
    """The bytes in use on one device, with few enough points to draw. Every peak and trough is kept."""

    time: Times
    levels: dict[Use, Amounts]
    reserved: Amounts
    steps: list[Step]


def known(amount: Column | int) -> int | None:
    return int(amount) if amount >= 0 else None


class History:
    def __init__(self, changes: Changes, steps: list[Step]) -> None:
        self.changes, self.steps = changes, sorted(steps, key=lambda step: step.end)
        self.has_addresses = bool((changes.address >= 0).all())
        self.freed_at = lifetimes(changes.address, changes.bytes)
        self.size = np.maximum(changes.bytes, 0) * ~changes.is_earlier
        self.peak = self.last_by(int(changes.time[changes.total.argmax()]), with_total=int(changes.total.max()))
        chosen = np.unique(np.linspace(0, len(steps) - 1, _MOST_STEPS).astype(int)) if steps else np.zeros(0, int)
        ends = np.array([step.end for step in self.steps], np.int64)
        numbers = np.array([step.number for step in self.steps], np.int64)
        self.last_in_step = np.searchsorted(changes.time, ends[chosen], "right") - 1
        self._step_numbers = numbers[chosen] if (np.diff(numbers) > 0).all() else chosen

    def last_by(self, time: int, with_total: int | None = None) -> int:
        """Return the last change that is no later than this time, or else the first."""
        stop = int(np.searchsorted(self.changes.time, time, "right"))
        return (
            max(stop - 1, 0) if with_total is None else int(np.flatnonzero(self.changes.total[:stop] == with_total)[-1])
        )

    def alive_at(self, change: int) -> Mask:
        return (np.arange(len(self.size)) <= change) & (self.freed_at > change)

    def roles_at(self, change: int) -> Roles:
        named = {use.key: int(vars(self.changes)[use.key][change]) for use in NAMED_USES}
        return named | {Use.OTHER.key: max(int(self.changes.total[change]), 0) - sum(named.values())}

    def step_at(self, time: int) -> int | None:
        return next((step.number for step in self.steps if step.start <= time < step.end), None)

    def row(self, rank: int, device: str, start: int, stated_capacity: int | None) -> MemoryRow:
        changes, (growth, is_steady) = self.changes, self._growth()
        time, roles = int(changes.time[self.peak]), self.roles_at(self.peak)
        capacity = known(changes.capacity.max()) or stated_capacity
        usable = known(changes.usable[-1]) or capacity
        is_partial = bool(changes.is_partial[self.peak])
        return MemoryRow(
            rank=rank,
            device=device,
            peak_bytes=sum(roles.values()),
            roles=roles,
            roles_inferred=not changes.is_labelled[self.peak],
            reserved_bytes=known(changes.reserved.max()) or None,
            fragmented_bytes=known(changes.fragmented[self.peak]),
            capacity_bytes=capacity,
            usable_bytes=usable,
            growth_bytes_per_step=growth,
            grows_steadily=is_steady,
            steps_until_full=self._steps_until(usable, growth)
            if usable and growth and is_steady and not is_partial
            else None,
            peak_time_ns=time,
            peak_after_ns=time - start,
            peak_step=self.step_at(time),
            counts_from_start=is_partial,
            by=None,
        )

    def curve(self) -> Curve:
        """Keep the lowest, the highest and the last level in each of a few hundred time buckets."""
        time, level = self.changes.time, self.changes.total
        cell = (time - time[0]) // ((time[-1] - time[0]) // _CURVE_CELLS + 1)
        bounds = [*np.flatnonzero(run_starts(cell)).tolist(), len(time)]
        kept = {
            int(place)
            for first, stop in pairwise(bounds)
            for place in (first + level[first:stop].argmin(), first + level[first:stop].argmax(), stop - 1)
        }
        chosen = sorted({*kept, self.peak})
        roles = list(map(self.roles_at, chosen))
        levels = {use: np.array([one[use.key] for one in roles]) for use in USES}
        return Curve(time[chosen], levels, self.changes.reserved[chosen], self.steps)

    def slopes(self, level: Column) -> Column:
        """Return the slope between every two step ends. Their median ignores a single jump or one large batch."""
        earlier, later = np.triu_indices(len(level), 1)
        return np.asarray((level[later] - level[earlier]) / (self._step_numbers[later] - self._step_numbers[earlier]))

    def _growth(self) -> tuple[int | None, bool]:
        if len(self.steps) < 2:
            return None, False
        changes = self.changes
        at_start = max(changes.total[0] - changes.bytes[0] * ~changes.is_earlier[0], 0)
        slopes = self.slopes(np.where(self.last_in_step < 0, at_start, changes.total[self.last_in_step]))
        return round(float(np.median(slopes))), len(slopes) > 1 and bool((slopes > 0).mean() >= _STEADY_SHARE)

    def _steps_until(self, usable: int, growth: int) -> int:
        """Count from the peak of the last whole step."""
        first, last = self.last_by(self.steps[-1].start), self.last_by(self.steps[-1].end)
        return max(usable - int(self.changes.total[first : last + 1].max()), 0) // growth
