"""Finds the collective that a job hangs in, and the ranks that never came to it.

A library that communicates on the host, such as gloo, is seen inside the collective. One that hands it to a device,
such as NCCL, returns at once, so there the ranks' counts of each group's collectives are compared.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kprof_trace.knowledge import collectives
from kprof_trace.model.columns import Rows, groups
from kprof_trace.model.fields import LEFT_OPEN, Field, Mark
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part
from kprof_trace.model.timeline import Rank

# A wait is a hang if it is at least this long, and this many times a usual step or collective.
_LEAST_NS, _LEAST_TIMES = 500_000_000, 5
_OF_ALL_RANKS = collectives.END_TOGETHER | {"broadcast", "reduce", "gather", "scatter"}


class _Waiting(NamedTuple):
    operation: str
    since_ns: int  # before the end


@dataclass
class Ending:
    """How one part ends."""

    is_snapshot: bool = False
    inside: list[_Waiting] = field(default_factory=list)
    issued: dict[str, dict[int, _Waiting]] = field(default_factory=dict)  # by group and number
    doing: str = ""
    usual_ns: int = 0


@dataclass(frozen=True)
class RankInHang:
    rank: int
    collective: str | None  # that it waits in
    doing: str | None  # else, the innermost thing that it is inside


@dataclass(frozen=True)
class Hang:
    collective: str
    group: str | None
    number: int | None
    waited_ns: int  # by the rank that came first
    waiting: list[int]
    absent: list[RankInHang]
    unseen: list[int]  # ranks of the job that have no trace here


def ending_of(part: Part) -> Ending | None:
    events, on_host = part.events, part.rows(Kind.OPERATOR | Kind.RANGE)
    is_snapshot = bool(part.field(Field.SNAPSHOT, np.flatnonzero(events.instant)).present.any())
    if not is_snapshot and part.pool.find(LEFT_OPEN) < 0:
        return None
    end = int(events.end.max())
    still_open = on_host[part.arg(Mark.REPAIRED, on_host).text_ids() == part.pool.find(LEFT_OPEN)]
    is_open = np.isin(part.collectives.row, still_open)
    inside = [
        _Waiting(part.pool.text(operation), end - int(events.start[row]))
        for row, operation in zip(part.collectives.row[is_open], part.collectives.operation[is_open], strict=True)
    ]
    usual = [step.time for step in part.steps] or events.duration[part.collectives.row[~is_open]].tolist() or [0]
    doing = " > ".join(map(part.name, _busiest_stack(part, still_open)[-3:].tolist()))
    return Ending(is_snapshot, inside, _issued(part, on_host, end) if is_snapshot else {}, doing, int(np.median(usual)))


def _busiest_stack(part: Part, still_open: Rows) -> Rows:
    """Of the threads that are inside something, take the one with most events."""
    counts = np.bincount(part.events.track)
    tracks = part.events.track[still_open]
    return part.in_time_order(still_open[tracks == tracks[np.argmax(counts[tracks])]]) if len(tracks) else still_open


def _issued(part: Part, on_host: Rows, end: int) -> dict[str, dict[int, _Waiting]]:
    rows = part.in_time_order(on_host[part.field(Field.COLLECTIVE_NUMBER, on_host).present])
    operations = part.map_texts(part.field(Field.COLLECTIVE_NAME, rows).text_ids(), collectives.operation_of)
    numbers, since = part.field(Field.COLLECTIVE_NUMBER, rows).integers(), end - part.events.start[rows]
    found: dict[str, dict[int, _Waiting]] = defaultdict(dict)
    for group, own in groups(part.field(Field.COLLECTIVE_GROUP, rows).text_ids()):
        for at in own.tolist():
            if operations[at] in _OF_ALL_RANKS:
                found[part.pool.text(group)].setdefault(int(numbers[at]), _Waiting(operations[at], int(since[at])))
    return dict(found)


def find(ranks: Sequence[Rank], endings: Sequence[Ending | None]) -> Hang | None:
    seen = {rank.number or 0: ending for rank, ending in zip(ranks, endings, strict=True) if ending}
    if not seen or len({rank.replica for rank in ranks}) > 1:
        return None
    least = max(_LEAST_NS, _LEAST_TIMES * int(np.median([ending.usual_ns for ending in seen.values()])))
    unseen = sorted(set(range(min(max(rank.world_size or 0 for rank in ranks), 1 << 20))) - seen.keys())
    found = [*_on_hosts(seen, unseen), *_on_devices(seen, unseen)]
    return max((hang for hang in found if hang.waited_ns >= least), key=lambda hang: hang.waited_ns, default=None)


def _on_hosts(seen: dict[int, Ending], unseen: list[int]) -> list[Hang]:
    oldest = {rank: max(own.inside, key=lambda one: one.since_ns) for rank, own in seen.items() if own.inside}
    if not oldest:
        return []
    first = max(oldest.values(), key=lambda one: one.since_ns)
    waiting = sorted(rank for rank, own in oldest.items() if own.operation == first.operation)
    absent = [
        RankInHang(rank, oldest[rank].operation if rank in oldest else None, seen[rank].doing or None)
        for rank in sorted(seen.keys() - waiting)
    ]
    return [Hang(first.operation, None, None, first.since_ns, waiting, absent, unseen)]


def _on_devices(seen: dict[int, Ending], unseen: list[int]) -> list[Hang]:
    found = []
    for group in sorted({group for own in seen.values() for group in own.issued}):
        issued = {rank: own.issued[group] for rank, own in seen.items() if group in own.issued}
        number = min(map(max, issued.values())) + 1
        if arrived := {rank: own[number] for rank, own in issued.items() if number in own}:
            first = max(arrived.values(), key=lambda one: one.since_ns)
            late = sorted(rank for rank, own in issued.items() if max(own) < number)
            absent = [RankInHang(rank, None, seen[rank].doing or None) for rank in late]
            found.append(Hang(first.operation, group, number, first.since_ns, sorted(arrived), absent, unseen))
    return found
