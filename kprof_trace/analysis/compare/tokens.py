"""What one run spent on each token, by phase."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from kprof_trace.analysis import batches
from kprof_trace.analysis.batches import Phase
from kprof_trace.analysis.index import Index
from kprof_trace.model.columns import Amounts, Column, Ids, Table, Times, column, count_earlier_equals, groups
from kprof_trace.model.kinds import Trait
from kprof_trace.passes.enrich import inferred_steps


@dataclass(frozen=True, eq=False)
class _Timed(Table):
    phase: Ids = column(np.int64)
    rank: Ids = column(np.int64)
    tokens: Amounts = column(np.int64)
    decode_tokens: Amounts = column(np.int64)
    time: Times = column(np.int64)
    gap: Times = column(np.int64)


@dataclass(frozen=True, eq=False)
class PhaseSteps(Table):
    """A phase's batches in order. Ranks wait for each other, so each is the mean over the ranks."""

    tokens: Column
    decode_tokens: Column
    time: Column

    @property
    def ns_per_token(self) -> float:
        return float(self.time.sum() / self.tokens.sum())

    @property
    def series(self) -> Column:
        """A value for each batch, whose mean is `ns_per_token` and whose spread gives the noise of that ratio."""
        return np.asarray(self.ns_per_token + (self.time - self.ns_per_token * self.tokens) / self.tokens.mean())


@dataclass
class TokenTimes:
    are_steps: bool = True  # no step has several batches, as one that calls generate() has
    is_server: bool = False  # so that it may wait for requests
    _found: list[_Timed] = field(default_factory=lambda: [_Timed.of()])

    def add(self, index: Index) -> None:
        part, table = index.part, index.part.batches
        step = part.events.step[table.row]
        self.are_steps &= inferred_steps.are_inferred(part) or bool(
            np.bincount(step[step >= 0], minlength=1).max() <= 1
        )
        self.is_server |= bool(part.events.have(Trait.SERVES, table.row).any())
        if len(table):
            columns = index.rank.number or 0, table.tokens, table.decode_tokens, table.time, batches.gaps(part)
            own = _Timed.of(batches.phases(part), *columns).take(
                np.argsort(part.events.start[table.row], kind="stable")
            )
            self._found.append(own.take(own.time > 0))

    @property
    def count(self) -> int:
        return sum(map(len, self._found))

    @property
    def total(self) -> int:
        return sum(int(own.time.sum()) for own in self._found)

    @property
    def mean_time(self) -> float:
        return self.total / self.count

    @property
    def gap_share(self) -> float:
        """The time between batches, relative to that in them.

        A server may wait for requests before a prefill, but not before it decodes. So only there do long gaps count.
        """
        found = _Timed.concat(self._found)
        gaps = np.where(found.phase == Phase.DECODE, found.gap, np.minimum(found.gap, np.median(found.gap)))
        return float(gaps.sum() / found.time.sum())

    def share_outside(self, phases: Collection[Phase]) -> float:
        """Return the share of the batches' time that is in other phases, or whose tokens are unknown."""
        found = _Timed.concat(self._found)
        return float(found.time[~np.isin(found.phase, list(phases)) | (found.tokens <= 0)].sum() / found.time.sum())

    def of_slowest_rank(self, phase: Phase) -> float:
        """Return its time for each token."""
        found = self._in(phase)
        return max(float(found.time[own].sum() / found.tokens[own].sum()) for _, own in groups(found.rank))

    def _in(self, phase: Phase) -> _Timed:
        found = _Timed.concat(self._found)
        return found.take((found.phase == phase) & (found.tokens > 0))

    def of_phase(self, phase: Phase) -> PhaseSteps:
        found = self._in(phase)
        position = count_earlier_equals(found.rank)
        columns = found.tokens, found.decode_tokens, found.time
        return PhaseSteps(*(np.bincount(position, cells) / np.bincount(position) for cells in columns))
