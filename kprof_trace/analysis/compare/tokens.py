"""What one run spent on each token, by phase."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from kprof_trace.analysis import batches
from kprof_trace.analysis.batches import Phase
from kprof_trace.analysis.index import Index
from kprof_trace.model.columns import Amounts, Column, Ids, Table, Times, column, count_earlier_equals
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
            self._found.append(own.take((own.tokens > 0) & (own.time > 0)))

    @property
    def count(self) -> int:
        return sum(map(len, self._found))

    @property
    def total(self) -> int:
        return sum(int(own.time.sum()) for own in self._found)

    @property
    def typical(self) -> tuple[float, float]:
        """The median time of a batch, and of the gap before one. A wait for requests is rare, and so left out."""
        found = _Timed.concat(self._found)
        return float(np.median(found.time)), float(np.median(found.gap))

    def of_phase(self, phase: Phase) -> PhaseSteps:
        found = _Timed.concat(self._found)
        found = found.take(found.phase == phase)
        position = count_earlier_equals(found.rank)
        columns = found.tokens, found.decode_tokens, found.time
        return PhaseSteps(*(np.bincount(position, cells) / np.bincount(position) for cells in columns))
