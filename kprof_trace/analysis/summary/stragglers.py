"""The summary's table of stragglers: what waiting for each one cost, and what it was doing instead."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np

from kprof_trace.analysis import stragglers
from kprof_trace.analysis.index import Index
from kprof_trace.analysis.stragglers import PartWaits, RankId, Spans, Straggler, joined
from kprof_trace.analysis.summary import pipelines
from kprof_trace.analysis.summary.question import Query, Question
from kprof_trace.model import intervals
from kprof_trace.model.columns import Times, groups, reduce_by, spread
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.model.timeline import Rank

OUTSIDE = "outside any range or operator"  # such as a sleep, or plain Python
_MOSTLY_WAITS = 4  # a rank that waits this many times longer than it is waited for is given no cause
_MIN_SHARE = 0.1  # of the wait, for an activity to be named
_EXPLAINED = 4  # stragglers whose parts are read again, to see what they were doing


@dataclass(frozen=True)
class StragglerRow:
    rank: int
    collectives: int  # in which it arrived last
    wait_ns: int  # the mean over the ranks that waited
    wait_ns_per_step: int | None
    doing: str | None = None  # what filled most of the time that they waited
    doing_ns: int | None = None
    cause: str | None = None  # where it spent most time beyond the others, which may be earlier in the step
    cause_ns: int | None = None
    replica: str | None = None


class Stragglers(Question):
    def __init__(self, query: Query) -> None:
        self._ranks: list[Rank] = []
        self._waits: list[PartWaits] = []
        self._messages: list[pipelines.PartMessages] = []
        self._steps: Counter[RankId] = Counter()
        self._activities: dict[RankId, Counter[str]] = defaultdict(Counter)

    def add(self, index: Index) -> None:
        part, rank = index.part, RankId.of(index.rank)
        self._steps[rank] += sum(not step.cut_short for step in part.steps)
        if len(part.waits):
            self._waits.append(PartWaits.of(index))
            self._messages.append(pipelines.PartMessages.of(index))
            self._activities[rank] += _self_times(part)

    def finish_rank(self, rank: Rank) -> None:
        self._ranks.append(rank)

    def rows(self) -> list[StragglerRow]:
        rows: list[StragglerRow] = []
        stages = pipelines.stages(pipelines.find(self._messages))
        for late in stragglers.find(self._waits, stages):
            replica, number = late.rank
            per_step = round(late.wait_ns / self._steps[late.rank]) if self._steps[late.rank] else None
            row = StragglerRow(number, late.collectives, late.wait_ns, per_step, replica=replica or None)
            is_explained = len(rows) < _EXPLAINED and late.own_wait_ns <= _MOSTLY_WAITS * late.wait_ns
            rows.append(self._with_cause(row, late, stages) if is_explained else row)
        return rows

    def _with_cause(self, row: StragglerRow, late: Straggler, stages: dict[RankId, int]) -> StragglerRow:
        meanwhile: Counter[str] = Counter()
        for rank in self._ranks:
            for part in rank.load() if RankId.of(rank) == late.rank else ():
                meanwhile += _self_times(part, late.waits)
        peers = stragglers.peers_of(late.rank, self._activities, stages)
        own, others = self._activities[late.rank], [self._activities[rank] for rank in peers]
        excess = Counter({name: own[name] - int(np.median([other[name] for other in others])) for name in own})
        (doing, doing_ns), (cause, cause_ns) = (_largest(times, row.wait_ns) for times in (meanwhile, excess))
        return replace(row, doing=doing, doing_ns=doing_ns, cause=cause, cause_ns=cause_ns)


def _largest(times: Counter[str], wait: int) -> tuple[str | None, int | None]:
    return next((found for found in times.most_common(1) if found[1] >= _MIN_SHARE * wait), (None, None))


def _waiting(part: Part, kinds: Kind = Kind.KERNEL | Kind.RANGE | Kind.OPERATOR) -> Spans:
    waits = part.waits.take(part.events.are(kinds, part.waits.row))
    return part.events.start[waits.row], part.events.start[waits.row] + waits.wait


def _self_times(part: Part, within: Spans | None = None) -> Counter[str]:
    """Return the self time, by name, of ranges, garbage collections and operators outside any range.

    Time that the rank spent waiting for other ranks is left out, since that is never why it is late.
    """
    events = part.events
    ranges = part.lacking(Trait.STEP | Trait.COLLECTIVE_CALL, part.rows(Kind.RANGE | Kind.GC))
    top_operators = part.outermost(part.lacking(Trait.STEP, part.rows(Kind.OPERATOR)))
    rows = np.concatenate([ranges, top_operators[part.holding(ranges, top_operators) < 0]])
    first, last = part.span() or (0, 0)
    everywhere = np.array([first]), np.array([last])
    counted, on_host = within or everywhere, _waiting(part, Kind.RANGE | Kind.OPERATOR)
    start, end = events.start[rows], events.end[rows]
    length, parent = _time_in(counted, on_host, start, end), part.enclosing(rows)
    # While its device waits for other ranks, the host runs ahead. It is blocked only inside runtime calls.
    syncs = part.outermost(part.rows(Kind.RUNTIME))
    enclosing = part.holding(rows, syncs)
    syncs, enclosing = syncs[enclosing >= 0], spread(rows, np.arange(len(rows)), len(events))[enclosing[enclosing >= 0]]
    sync_spans = events.start[syncs], events.end[syncs]
    blocked = _time_in(counted, on_host, *sync_spans) - _time_in(counted, _waiting(part), *sync_spans)
    own = length - reduce_by(np.add, parent[parent >= 0], length[parent >= 0], len(rows))
    own -= reduce_by(np.add, enclosing, blocked, len(rows))
    times = Counter({part.pool.text(name): int(own[members].sum()) for name, members in groups(events.name[rows])})

    busy = part.lacking(Trait.STEP, part.rows(Kind.RANGE | Kind.GC | Kind.OPERATOR | Kind.RUNTIME))
    if len(busy):
        bounds = [(step.start, step.end) for step in part.steps]
        steps = np.array(bounds or [(events.start[busy].min(), events.end[busy].max())])
        busy = np.concatenate([busy, part.rows(Kind.DEVICE_WORK)])  # an idle host costs nothing while its device works
        accounted = joined([(events.start[busy], events.end[busy]), _waiting(part)])
        in_steps = intervals.joined(steps[:, 0].copy(), steps[:, 1].copy())
        times[OUTSIDE] += int(_time_in(counted, accounted, *in_steps).sum())
    return times


def _time_in(counted: Spans, left_out: Spans, start: Times, end: Times) -> Times:
    """Return how much of each interval lies in the counted spans, and in none of the others."""
    in_either = intervals.time_covered(*joined([counted, left_out]), start, end)
    return in_either - intervals.time_covered(*left_out, start, end)
