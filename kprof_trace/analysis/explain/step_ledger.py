"""Says how a slow step differs from the usual ones, by setting out where each spent its time."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from kprof_trace.analysis.explain.graph import causes
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.graph.samples import Sampled
from kprof_trace.model import paths
from kprof_trace.model.args import parse_json
from kprof_trace.model.columns import Ids, Rows, Times, group_ids, pick
from kprof_trace.model.fields import Field
from kprof_trace.model.tables import Step


class Extra(StrEnum):
    RANGE = "range"  # that only the slow step has
    CALLS = "calls"
    SHAPES = "shapes"
    SLOWER = "slower"  # the same work, on the same shapes
    LONGER = "longer"  # the same calls, whose shapes were not recorded
    COLLECTION = "collection"
    COMPILATION = "compilation"
    START_UP = "start-up"  # imports, loading kernels, or capturing a graph
    INPUT = "input"
    PYTHON = "python"
    ALLOCATOR = "allocator"
    COMMUNICATION = "communication"
    UNKNOWN = "unknown"


_BY_CAUSE = {
    Cause.GC: Extra.COLLECTION,
    Cause.COMPILE: Extra.COMPILATION,
    Cause.EXCLUDED: Extra.START_UP,
    Cause.INPUT: Extra.INPUT,
    Cause.PYTHON: Extra.PYTHON,
    Cause.ALLOCATOR: Extra.ALLOCATOR,
    Cause.COMMUNICATION: Extra.COMMUNICATION,
    Cause.UNKNOWN: Extra.UNKNOWN,
}


class Entry(NamedTuple):
    on_device: bool
    cause: Cause
    range: str  # a path
    name: str
    shapes: str
    calls: int
    time: float


class Ledger(NamedTuple):
    entries: list[Entry]
    sampled: dict[str, Sampled]  # in the Python of each range


@dataclass
class Difference:
    kind: str  # a value of `Extra`
    name: str = ""  # of the range, or of the operator or kernel that has most of it
    extra_ns: int = 0
    factor: float | None = None  # how many times as long the work takes
    calls: int | None = None  # of `name`
    usual_calls: float | None = None
    shapes: str | None = None
    usual_shapes: str | None = None
    line: str | None = None
    is_asleep: bool = False


def of_step(graph: PartGraph, step: Step) -> Ledger:
    host, part, finder, tasks = graph.host, graph.host.part, graph.host.index.finder, graph.tasks
    middle = host.time((graph.intervals.start + graph.intervals.end) // 2)
    is_left_out = np.isin(graph.intervals.label, [host.label(Cause.EXCLUDED, name) for name in causes.WARM_UPS])
    chosen = np.flatnonzero((graph.is_own | is_left_out) & (step.start <= middle) & (middle < step.end))
    own = graph.intervals.take(chosen)
    own = replace(own, label=np.where(own.own_cause == Cause.COMPILE, causes.label(Cause.COMPILE, 0), own.label))
    ranges = finder.at(host.thread_at(own.start), middle[chosen])["range"]
    shapes = np.where(own.row >= 0, part.field(Field.INPUT_SHAPES, own.row).text_ids(), 0)
    entries = [*_entries(graph, False, own.row, own.label, ranges, shapes, own.duration)]

    launched = np.flatnonzero((step.start <= tasks.issued) & (tasks.issued < step.end))
    rows, operators = tasks.row[launched], pick(host.index.operator_rows, tasks.work_row[launched])
    shapes = np.where(operators >= 0, part.field(Field.INPUT_SHAPES, operators).text_ids(), 0)
    shapes = np.where(shapes > 0, shapes, part.field(Field.GRID, rows).text_ids())
    times = (tasks.duration - tasks.wait)[launched]
    entries += _entries(graph, True, rows, tasks.label[launched], finder.range(rows), shapes, times)

    sampled = {}
    for path in np.unique(ranges[own.cause == Cause.PYTHON]).tolist():
        inside = own.take((ranges == path) & (own.cause == Cause.PYTHON))
        sampled[part.pool.text(path)] = host.samples.within((inside.start, inside.end))
    return Ledger(entries, sampled)


def _entries(
    graph: PartGraph, on_device: bool, rows: Rows, label: Ids, ranges: Ids, shapes: Ids, times: Times
) -> Iterator[Entry]:
    group, firsts = group_ids(label, ranges, shapes)
    calls = np.bincount(group[group_ids(group, rows)[1]], minlength=len(firsts)).tolist()
    cause, text = causes.cause_of(label[firsts]).tolist(), graph.host.part.pool.text
    texts = (map(text, ids[firsts].tolist()) for ids in (ranges, causes.text_of(label), shapes))
    for number, path, name, shape, count, time in zip(cause, *texts, calls, np.bincount(group, times), strict=True):
        yield Entry(on_device, Cause(number), path, name, shape, count, float(time))


def differences(slow: Ledger, usual: Sequence[Ledger]) -> list[Difference]:
    """Return what the slow step has beyond the mean of the usual ones, with the largest first.

    The host and its devices work side by side, so each difference counts on the side where it is larger.
    """
    known = {_numberless(path) for own in usual for entry in own.entries for path in paths.with_ancestors(entry.range)}
    found: dict[tuple[str, str], Difference] = {}
    for on_device in (False, True):
        sums: dict[tuple[Extra | None, str], _Sums] = defaultdict(_Sums)
        for ledger in (slow, *usual):
            for entry in ledger.entries:
                if entry.on_device == on_device:
                    sums[_key(entry, known)].add(entry, ledger is slow, len(usual))
        for one in _of_side(sums, slow):
            key = one.kind, one.name * (one.kind in (Extra.RANGE, Extra.PYTHON))
            found[key] = max(found.get(key, one), one, key=lambda other: other.extra_ns)
    return sorted((one for one in found.values() if one.extra_ns > 0), key=lambda one: -one.extra_ns)


@dataclass
class _Sums:
    calls: int = 0
    usual_calls: float = 0
    by_shapes: Counter[str] = field(default_factory=Counter)  # the time
    usual_by_shapes: Counter[str] = field(default_factory=Counter)
    name: str = ""  # as the slow step spells it

    def add(self, entry: Entry, is_slow: bool, usual_steps: int) -> None:
        if is_slow:
            self.calls += entry.calls
            self.by_shapes[entry.shapes] += round(entry.time)
            self.name = entry.range if entry.cause is Cause.PYTHON else entry.name
        else:
            self.usual_calls += entry.calls / usual_steps
            self.usual_by_shapes[entry.shapes] += round(entry.time / usual_steps)

    @property
    def extra(self) -> int:
        return self.by_shapes.total() - self.usual_by_shapes.total()


def _numberless(path: str) -> str:
    """A range such as "batch 7" is in every step, under another number."""
    return re.sub(r"\d+", "#", path)


def _key(entry: Entry, known: set[str]) -> tuple[Extra | None, str]:
    """Work has no kind yet, and is known by its name."""
    new = [path for path in paths.with_ancestors(entry.range) if path and _numberless(path) not in known]
    if new and entry.cause not in (Cause.GC, Cause.COMPILE, Cause.EXCLUDED):
        return Extra.RANGE, paths.last(new[-1])
    kind = _BY_CAUSE.get(entry.cause)
    return kind, _numberless(entry.range) if kind is Extra.PYTHON else "" if kind else entry.name


def _of_side(sums: dict[tuple[Extra | None, str], _Sums], slow: Ledger) -> Iterator[Difference]:
    work: dict[Extra, list[tuple[float, _Sums]]] = defaultdict(list)
    for (kind, name), own in sums.items():
        if kind is Extra.RANGE:
            inside = (found for path, found in slow.sampled.items() if name in paths.split(path))
            sampled = Sampled(sum(inside, Counter()))
            is_python = 2 * sum(one.time for one in slow.entries if _is_python_in(one, name)) > own.extra
            line, is_asleep = (sampled.line, sampled.is_asleep) if is_python else (None, False)
            yield Difference(kind, name, own.extra, line=line, is_asleep=is_asleep)
        elif kind is Extra.PYTHON:
            sampled = slow.sampled.get(own.name, Sampled())
            yield Difference(kind, paths.last(own.name), own.extra, line=sampled.line, is_asleep=sampled.is_asleep)
        elif kind:
            yield Difference(kind, own.name, own.extra)
        else:
            usual = own.usual_by_shapes.total()
            of_calls = (own.calls / own.usual_calls - 1) * usual if own.usual_calls else own.extra
            work[Extra.CALLS].append((of_calls, own))
            work[_why_each_call_is_longer(own)].append((own.extra - of_calls, own))
    yield from (_of_work(kind, own) for kind, own in work.items())


def _is_python_in(entry: Entry, name: str) -> bool:
    return entry.cause is Cause.PYTHON and name in paths.split(entry.range)


def _why_each_call_is_longer(own: _Sums) -> Extra:
    if 2 * own.by_shapes[""] >= own.by_shapes.total():
        return Extra.LONGER
    in_new_shapes = sum(time for shapes, time in own.by_shapes.items() if shapes not in own.usual_by_shapes)
    return Extra.SHAPES if 2 * in_new_shapes > own.extra else Extra.SLOWER


def _of_work(kind: Extra, parts: list[tuple[float, _Sums]]) -> Difference:
    extra, top = sum(time for time, _ in parts), max(parts, key=lambda part: part[0])[1]
    found = Difference(kind, top.name, round(extra))
    if kind is Extra.CALLS:
        found.calls, found.usual_calls = top.calls, round(top.usual_calls, 1)
    elif usual := sum(own.by_shapes.total() - time for time, own in parts):
        found.factor = round(1 + extra / usual, 2)
    new = [shapes for shapes, _ in top.by_shapes.most_common() if shapes not in top.usual_by_shapes]
    if kind is Extra.SHAPES and new and top.usual_by_shapes:
        gone = [shapes for shapes, _ in top.usual_by_shapes.most_common() if shapes not in top.by_shapes]
        found.shapes, found.usual_shapes = (
            new[0],
            min(gone or top.usual_by_shapes, key=lambda old: _unlike(old, new[0])),
        )
    return found


def _unlike(first: str, second: str) -> int:
    """Count the sizes in which two calls' shapes differ."""
    sizes = [re.findall(r"\d+", text) for text in (first, second)]
    return sum(one != other for one, other in zip(*sizes, strict=False)) + 100 * abs(len(sizes[0]) - len(sizes[1]))


def elements(shapes: str) -> int:
    """Return the number of elements in a call's inputs, or of blocks in a kernel's grid."""

    def count(value: object) -> int:
        if not isinstance(value, list) or not value:
            return 0
        return math.prod(value) if all(type(size) is int for size in value) else sum(map(count, value))

    return count(parse_json(shapes))
