"""How much of each host interval is the profiler's cost for recording events.

Each sort of event has a price, which a live recording measured or which is estimated. `model/event_costs.py` says how
the trace's own times scale it. The constants come from the benchmark `unprofiled`, and docs/performance.md has how
well they do.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kprof_trace.analysis.explain.graph.host import HostThreads, Points, Spans
from kprof_trace.knowledge import frames
from kprof_trace.model import intervals, recorder_spans
from kprof_trace.model.columns import Column, Ids, Rows, Times, marked, pick, run_starts
from kprof_trace.model.event_costs import EventCosts, nesting_gap, shortest_frame
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind, Trait

# A job pays more for an event than a short loop does, even at the same yardstick: recording it also pushes the job's
# own code and data out of the caches. The loop pays about one nesting gap for an operator.
_COLD_FACTOR = 1.2
_SCALES = 0.25, 4  # a yardstick outside these multiples of the measured one shows the job's work, and not ours

# For a trace with no measurement. An operator's price is by whether it has shapes.
_USUAL_OPERATOR_NS, _MOST_OPERATOR_NS = (500, 1000), (1000, 2500)
_USUAL = EventCosts(allocation_ns=100, range_ns=400, module_ns=1700, frame_ns=120, shortest_frame_ns=50)
_USUAL_SHARE, _USUAL_SHARE_WITH_LINES = 0.45, 0.75
_FRAME_SCALES = 0.5, 2
_RUNTIME_CALL_NS = 500  # an assumption: measuring it would take launches on the job's GPU

_LONGEST_BYTECODE_NS = 1000  # between two calls. More may be a wait, or C code that an operator such as @ ran
_BEFORE_START = 0.75  # of an operator's cost, since a profiler describes a call before it takes its start time
_FULLEST, _REACH = 0.9, 4  # how much of an interval may be cost, and how many intervals away the rest may go
_SAMPLED_OPERATORS = 1000

# Relative errors: of a measured price with and without its yardstick, of an estimate likewise, and of a guess.
_SCALED, _UNSCALED, _ESTIMATED, _USUAL_ERROR, _GUESSED = 0.2, 0.35, 0.3, 0.6, 1.0


class ProfilerCost(NamedTuple):
    ns: Times  # for each interval. It is at most the interval's length
    error: float  # the true cost is likely to be within this share of it
    is_measured: bool  # by the recording itself. Otherwise it is an estimate from the trace


class _Price(NamedTuple):
    ns: float
    error: float
    is_measured: bool = False

    def times(self, factor: float) -> _Price:
        return self._replace(ns=self.ns * factor)


class _Charge(NamedTuple):
    points: Points
    price: _Price
    amounts: Column | None = None  # how many times the price is due at each point, if not once


def of_intervals(host: HostThreads, spans: Spans) -> ProfilerCost | None:
    """Return the cost in each of these sorted intervals, or None if nothing is known of this profiler's cost."""
    producer, (start, end) = host.index.rank.producer, spans
    if not (producer.is_live or producer.is_torch_profiler):
        return None
    cost, error, measured = np.zeros(len(start)), 0.0, 0.0
    for points, price, amounts in (*_for_calls(host), *_for_python(host)) if len(start) else ():
        found = np.searchsorted(start, points, "right") - 1
        is_inside = (found >= 0) & (points < end[found])
        due = price.ns * np.bincount(found[is_inside], None if amounts is None else amounts[is_inside], len(start))
        cost += due
        error, measured = error + due.sum() * price.error, measured + due.sum() * price.is_measured
    if not (total := cost.sum()):
        return ProfilerCost(np.zeros(len(start), np.int64), 0.0, bool(host.index.rank.event_costs.known()))
    return ProfilerCost(_fitted(host, spans, cost), float(error / total), bool(measured > total / 2))


def with_converting(cost: ProfilerCost, host: HostThreads, spans: Spans, labels: Ids) -> ProfilerCost:
    """Add what the intervals beside a conversion take beyond those with the same label at other times.

    The job loses the GIL or its core now and then, so that is charged to the intervals that are longer than usual.
    """
    start, end = spans
    beside = recorder_spans.time_converting(host.part, host.time(start), host.time(end))
    if not beside.any():
        return cost
    group = np.unique(labels, return_inverse=True)[1]
    others = np.bincount(group, beside == 0)
    usual = (np.bincount(group, (end - start) * (beside == 0)) / np.maximum(others, 1))[group]
    beyond = np.minimum(end - start - usual, beside) * ((beside > 0) & (others[group] > 0))
    longer = np.maximum(beyond, 0)
    share = np.maximum(np.bincount(group, beyond), 0) / np.maximum(np.bincount(group, longer), 1)
    return cost._replace(ns=np.minimum(cost.ns + (longer * share[group]).astype(np.int64), end - start))


def _for_calls(host: HostThreads) -> Iterator[_Charge]:
    part, rank, measured = host.part, host.index.rank, host.index.rank.event_costs
    operators = part.rows(Kind.OPERATOR)
    start, end = host.spans(operators)
    operator, scale = _operator_price(host, operators, nesting_gap(start, end))
    yield _Charge(start - 1, operator.times(_BEFORE_START))
    yield _Charge(end, operator.times(1 - _BEFORE_START))

    allocations = part.allocations.row
    allocation = _price(measured.allocation_ns, _USUAL.allocation_ns).times(scale)
    yield _Charge(host.point(host.thread[allocations], part.events.start[allocations]), allocation)
    for kind, price in (
        (Kind.RANGE, _price(measured.range_ns, _USUAL.range_ns) if rank.producer.is_live else operator),
        (Kind.MODULE, _price(measured.module_ns, _USUAL.module_ns) if rank.producer.is_live else operator.times(0)),
    ):
        start, end = host.spans(part.lacking(Trait.STEP, part.rows(kind)))
        yield _Charge(np.concatenate([start - 1, end]), price.times(1 / 2))
    yield _Charge(host.spans(part.rows(Kind.RUNTIME))[0], _Price(_RUNTIME_CALL_NS, _GUESSED))


def _price(measured: float | None, usual: float | None) -> _Price:
    if measured is None:
        return _Price(usual or 0, _USUAL_ERROR)
    return _Price(measured * _COLD_FACTOR, _UNSCALED, is_measured=True)


def _operator_price(host: HostThreads, operators: Rows, gap: float | None) -> tuple[_Price, float]:
    """Also return the ratio of the yardstick's two readings, or 1."""
    measured = host.index.rank.event_costs
    if measured.operator_ns is not None:
        scale, error = _scale(gap, measured.nesting_gap_ns, _SCALES)
        return _Price(measured.operator_ns * scale * _COLD_FACTOR, error, is_measured=True), scale
    sample = operators[:: len(operators) // _SAMPLED_OPERATORS + 1]
    has_shapes = bool(host.part.field(Field.INPUT_SHAPES, sample).present.any())
    if gap is None:
        return _Price(_USUAL_OPERATOR_NS[has_shapes], _USUAL_ERROR), 1
    # A long gap may be an older profiler's, a second observer's or the job's own work, and the trace cannot say which.
    ns, most = gap * _COLD_FACTOR, _MOST_OPERATOR_NS[has_shapes]
    return _Price(min(ns, most), min(max(_ESTIMATED, ns / most - 1), _GUESSED)), 1


def _scale(in_trace: float | None, in_trial: float | None, limits: tuple[float, float]) -> tuple[float, float]:
    """Return the ratio of a yardstick's two readings, and the error of a measured price that it scales."""
    if not in_trace or not in_trial:
        return 1, _UNSCALED
    scale = min(max(in_trace / in_trial, limits[0]), limits[1])
    return scale, _SCALED if scale not in limits else _USUAL_ERROR


def _for_python(host: HostThreads) -> Iterator[_Charge]:
    """Tracing costs something for each frame, and it also slows the interpreter between the calls."""
    part, measured = host.part, host.index.rank.event_costs
    rows, lines = part.rows(Kind.PYTHON), part.rows(Kind.LINE)
    if not len(rows):
        return
    shortest = shortest_frame(part.events.duration[rows])
    speed, _ = _scale(shortest, _USUAL.shortest_frame_ns, _FRAME_SCALES)
    if measured.frame_ns is None or measured.interpreter_share is None:
        frame = _Price((_USUAL.frame_ns or 0) * speed, _USUAL_ERROR)
        share = _Price(_USUAL_SHARE_WITH_LINES if len(lines) else _USUAL_SHARE, _USUAL_ERROR)
    else:
        scale, error = _scale(shortest, measured.shortest_frame_ns, _SCALES)
        frame = _Price(measured.frame_ns * scale * _COLD_FACTOR, error, is_measured=True)
        share = _Price(measured.interpreter_share, _SCALED, is_measured=True)
    start, end = host.spans(rows)
    yield _Charge(np.concatenate([start, end]), frame.times(1 / 2))

    start, end, row = _in_interpreter(host, rows)
    interpreted = np.minimum(end - start, _LONGEST_BYTECODE_NS * speed)
    # A line of the user's that takes long is recorded. So on a thread with lines, the rest is certain to be bytecode.
    has_lines = marked(host.thread[lines], len(part.tracks))[host.thread[row]]
    own = np.flatnonzero(has_lines & (end - start > interpreted))
    own = own[part.map_names(row[own], frames.is_user_code, bool)]
    in_short_lines = (end - start)[own] - intervals.time_covered(*host.spans(lines), start[own], end[own])
    interpreted[own] = np.maximum(interpreted[own], in_short_lines)
    yield _Charge((start + end) // 2, share, interpreted)


def _in_interpreter(host: HostThreads, frame_rows: Rows) -> tuple[Points, Points, Rows]:
    """Return the intervals in which a Python function has no call open, and its frame."""
    rows = np.concatenate([frame_rows, host.part.rows(Kind.OPERATOR | Kind.RUNTIME | Kind.GC)])
    start, end = host.spans(rows)
    bounds = np.sort(np.concatenate([start, end]))
    bounds = bounds[run_starts(bounds)]
    first, last = bounds[:-1], bounds[1:]
    innermost = intervals.around(np.zeros_like(start), start, end - 1, np.zeros_like(first), first)
    runs_bytecode = np.zeros(len(rows) + 1, bool)  # the last stands for no row
    runs_bytecode[: len(frame_rows)] = ~host.part.map_names(frame_rows, frames.is_built_in, bool)
    kept = runs_bytecode[innermost]
    return first[kept], last[kept], pick(rows, innermost[kept])


def _fitted(host: HostThreads, spans: Spans, cost: Column) -> Times:
    """Move what does not fit its interval to the nearest ones on its thread that have room."""
    start, end = spans
    most, thread = (end - start) * _FULLEST, host.thread_at(start)
    room, over = np.maximum(most - cost, 0), np.flatnonzero(cost > most)
    excess = (cost - most)[over]
    for offset in (side * distance for distance in range(1, _REACH + 1) for side in (-1, 1)):
        takes = (over + offset >= 0) & (over + offset < len(start))
        takes[takes] = thread[over[takes] + offset] == thread[over[takes]]
        target = over[takes] + offset
        moved = np.minimum(excess[takes], room[target])
        excess[takes] -= moved
        room[target] -= moved
    return np.asarray(np.rint(most - room), np.int64)
