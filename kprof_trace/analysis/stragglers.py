"""The one algorithm for stragglers, shared by `summary` and `explain`: which ranks the others wait for, worst first."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from kprof_trace.analysis.index import Index
from kprof_trace.model import intervals
from kprof_trace.model.columns import Times, groups
from kprof_trace.model.timeline import Rank

# With equal work, two cores of one machine can differ by up to this share of the time, for seconds on end.
UNEVEN_CORES_SHARE = 0.2

Spans = tuple[Times, Times]


class RankId(NamedTuple):
    replica: str
    number: int

    @classmethod
    def of(cls, rank: Rank) -> RankId:
        return cls(rank.replica, rank.number or 0)


class Straggler(NamedTuple):
    rank: RankId
    collectives: int  # in which it arrived last
    wait_ns: int  # the mean over the ranks that waited for it
    own_wait_ns: int  # for which it waited for others
    waits: Spans  # of the other ranks, for it


class PartWaits(NamedTuple):
    """The waits that a merge found in one part's collectives."""

    rank: RankId
    by_last_rank: dict[int, Spans]

    @classmethod
    def of(cls, index: Index) -> PartWaits:
        waits = index.part.waits
        start = index.part.events.start[waits.row]
        spans = {last: (start[own], start[own] + waits.wait[own]) for last, own in groups(waits.last_rank)}
        return cls(RankId.of(index.rank), spans)


def find(parts: Iterable[PartWaits], stages: Mapping[RankId, int]) -> list[Straggler]:
    """Return the ranks that were waited for, worst first. `stages` has the stage of each rank that is in a pipeline.

    A rank that waits itself may only be passing on another's delay. So they are ordered by how much longer they were
    waited for than they waited, and where that is nothing, by how long they were waited for.

    To wait for another stage is part of a pipeline, and blames nobody. It counts as a rank's own wait only as far as it
    is longer than in the other pipelines.
    """
    for_stages: dict[RankId, list[Spans]] = defaultdict(list)
    times_last = Counter[RankId]()
    waits_for: dict[RankId, dict[RankId, list[Spans]]] = defaultdict(lambda: defaultdict(list))
    waits_of: dict[RankId, list[Spans]] = defaultdict(list)
    for rank, by_last_rank in parts:
        for last, spans in by_last_rank.items():
            if stages.get(rank) != stages.get(rank._replace(number=last)):
                for_stages[rank].append(spans)
                continue
            waits_of[rank].append(spans)
            if last == rank.number:
                times_last[rank] += len(spans[0])
            else:
                waits_for[rank._replace(number=last)][rank].append(spans)
    in_bubble = Counter({rank: intervals.union_length(*joined(spans)) for rank, spans in for_stages.items()})
    least: dict[tuple[str, int], int] = {}
    for rank, stage in stages.items():
        least[rank.replica, stage] = min(least.get((rank.replica, stage), in_bubble[rank]), in_bubble[rank])
    found = []
    for late, by_waiter in waits_for.items():
        # A rank can wait in several collectives at once, which costs it the time only once.
        waits = [joined(spans) for spans in by_waiter.values()]
        wait = round(sum(intervals.union_length(*spans) for spans in waits) / len(waits))
        # If a filter removed the late rank's own collectives, we cannot see how long it waited for others.
        if times_last[late] and wait:
            own_wait = intervals.union_length(*joined(waits_of[late]))
            own_wait += in_bubble[late] - least[late.replica, stages[late]] if late in stages else 0
            found.append(Straggler(late, times_last[late], wait, own_wait, joined(waits)))
    return sorted(found, key=lambda one: (min(one.own_wait_ns - one.wait_ns, 0), -one.wait_ns, one.rank.number))


def peers_of(rank: RankId, among: Iterable[RankId], stages: Mapping[RankId, int]) -> list[RankId]:
    """Return the other ranks that are meant to do the same work."""
    return [one for one in among if one != rank and one.replica == rank.replica and stages.get(one) == stages.get(rank)]


def joined(spans: list[Spans]) -> Spans:
    return np.concatenate([start for start, _ in spans]), np.concatenate([end for _, end in spans])
