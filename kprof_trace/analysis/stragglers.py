"""Which rank the others waited for, what that cost, and what it was doing instead."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np

from kprof_trace.analysis.index import Index
from kprof_trace.model import intervals
from kprof_trace.model.columns import Times, groups, reduce_by
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.model.timeline import Timeline

_LEAST_SHARE = 0.1  # of the wait, for an activity to be named
_EXPLAINED = 4  # stragglers whose parts are read again, to see what they were doing

_Spans = tuple[Times, Times]


@dataclass(frozen=True)
class StragglerRow:
    rank: int
    collectives: int  # in which it came last
    wait_ns: int  # the mean over the ranks that waited
    wait_ns_per_step: int | None
    doing: str | None = None  # what filled most of the time that they waited
    doing_ns: int | None = None
    cause: str | None = None  # what took it longest beyond the others, which may have been earlier in the step
    cause_ns: int | None = None


class Stragglers:
    """Collects the waiting times that a merge put on collectives."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        # By the rank that was late, and then by the one that waited.
        self._waits: dict[int, dict[int, list[_Spans]]] = defaultdict(lambda: defaultdict(list))
        self._times_last: Counter[int] = Counter()
        self._steps: Counter[int] = Counter()
        self._activities: dict[int, Counter[str]] = defaultdict(Counter)

    def add(self, index: Index) -> None:
        part, number, waits = index.part, index.rank.number or 0, index.part.waits
        self._steps[number] += len(part.steps)
        if not len(waits):
            return
        for late, members in groups(waits.last_rank):
            start = part.events.start[waits.row[members]]
            if late == number:
                self._times_last[late] += len(members)
            else:
                self._waits[late][number].append((start, start + waits.wait[members]))
        self._activities[number] += _own_times(part)

    def rows(self) -> list[StragglerRow]:
        rows = []
        for late, by_waiter in self._waits.items():
            # One rank can wait in several collectives at once, and that costs it only once.
            waits = [intervals.union_length(*_joined(spans)) for spans in by_waiter.values()]
            # If a cut took the late rank's own collectives, it also took all the times that it waited for others.
            if self._times_last[late] and (wait := round(sum(waits) / len(waits))):
                per_step = round(wait / self._steps[late]) if self._steps[late] else None
                rows.append(StragglerRow(late, self._times_last[late], wait, per_step))
        rows.sort(key=lambda row: (-row.wait_ns, row.rank))
        return [*map(self._explained, rows[:_EXPLAINED]), *rows[_EXPLAINED:]]

    def _explained(self, row: StragglerRow) -> StragglerRow:
        waited = _joined([span for spans in self._waits[row.rank].values() for span in spans])
        meanwhile: Counter[str] = Counter()
        for rank in self._timeline.ranks:
            for part in rank.load() if (rank.number or 0) == row.rank else ():
                meanwhile += _own_times(part, waited)
        others = [times for number, times in self._activities.items() if number != row.rank]
        own = self._activities[row.rank]
        excess = Counter({name: own[name] - int(np.median([other[name] for other in others])) for name in own})
        (doing, doing_ns), (cause, cause_ns) = (_largest(times, row.wait_ns) for times in (meanwhile, excess))
        return replace(row, doing=doing, doing_ns=doing_ns, cause=cause, cause_ns=cause_ns)


def _largest(times: Counter[str], wait: int) -> tuple[str | None, int | None]:
    return next((found for found in times.most_common(1) if found[1] >= _LEAST_SHARE * wait), (None, None))


def _joined(spans: list[_Spans]) -> _Spans:
    return np.concatenate([start for start, _ in spans]), np.concatenate([end for _, end in spans])


def _own_times(part: Part, within: _Spans | None = None) -> Counter[str]:
    """Time by name in ranges, garbage collections and operators outside any range, less that in their children."""
    ranges = part.lacking(Trait.STEP | Trait.COLLECTIVE_CALL, part.rows(Kind.RANGE | Kind.GC))
    top_operators = part.outermost(part.lacking(Trait.STEP, part.rows(Kind.OPERATOR)))
    rows = np.concatenate([ranges, top_operators[part.holding(ranges, top_operators) < 0]])
    start, end = part.events.start[rows], part.events.end[rows]
    if within is not None:
        start, end = intervals.covered_until(*within, start), intervals.covered_until(*within, end)
    length, parent = end - start, part.enclosing(rows)
    own = length - reduce_by(np.add, parent[parent >= 0], length[parent >= 0], len(rows))
    return Counter({part.pool.text(name): int(own[members].sum()) for name, members in groups(part.events.name[rows])})
