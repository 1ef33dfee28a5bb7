"""How long each rank is busy with work of its own in each step, and the rare steps in which one of them is late."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kprof_trace.analysis import stalls
from kprof_trace.analysis.explain.graph.assembly import JobGraph
from kprof_trace.analysis.stragglers import RankId
from kprof_trace.model.columns import Ids, Rows, Times

_LEAST_STEPS = 3
_LEAST_SHARE = 0.15  # of a step, by which a rank must be late
_RARE_SHARE = 1 / 8  # of the steps, for one rank, and twice that for all. One step is always rare


class Busy(NamedTuple):
    """Some of `JobGraph.busy_time`."""

    subgraph: int
    rank: RankId
    edge: Rows
    label: Ids
    time: Times


def busy(job: JobGraph, steps: Sequence[int], inside: bool, rank: RankId | None = None) -> Iterator[Busy]:
    """Yield the busy time of each subgraph, or of one rank's, in the steps with these numbers or outside them."""
    for index, subgraph in enumerate(job.subgraphs):
        if rank in (None, job.rank_id(index)):
            edge, label, time = job.busy_time(index)
            chosen = np.isin(subgraph.step_of_edge[edge], steps) == inside
            yield Busy(index, job.rank_id(index), edge[chosen], label[chosen], time[chosen])


def delays(job: JobGraph) -> dict[RankId, list[int]]:
    """Return the ranks that are late in only a few steps, with those steps' numbers.

    A rank is late by how much busier it is than in its own usual step, beyond what the other ranks are. So stages with
    unequal work can be compared, and a step that is long on every rank blames none.
    """
    numbers, ranks = job.step_numbers, list(dict.fromkeys(map(job.rank_id, range(len(job.subgraphs)))))
    if len(numbers) < _LEAST_STEPS or len(ranks) < 2 or not any(len(own.arrivals) for own in job.subgraphs):
        return {}
    times, position = np.zeros((len(ranks), len(numbers))), {rank: at for at, rank in enumerate(ranks)}
    for index, rank, edge, _, time in busy(job, numbers.tolist(), inside=True):
        step = np.searchsorted(numbers, job.subgraphs[index].step_of_edge[edge])
        times[position[rank]] += np.bincount(step, time, len(numbers))
    on_all_ranks = (times > 0).all(0)
    times, numbers = times[:, on_all_ranks], numbers[on_all_ranks]
    if len(numbers) < _LEAST_STEPS:
        return {}
    longer = times - np.median(times, axis=1, keepdims=True)
    late = longer - np.maximum(np.sort(longer, axis=0)[(len(ranks) - 1) // 2], 0)
    worst = late.max(0)
    # The worst steps must stand well apart from the rest, unless the rest are within the usual scatter of steps.
    step_ns = float(np.median(job.baseline.steps))
    least = max(worst.max() / stalls.FACTOR, min((stalls.MILD_FACTOR - 1) * step_ns, worst.max() / 2))
    steps = np.flatnonzero(worst > max(least, _LEAST_SHARE * step_ns))
    found: dict[RankId, list[int]] = {}
    for step_index in steps.tolist() if len(steps) <= max(2 * _RARE_SHARE * len(numbers), 1) else ():
        found.setdefault(ranks[late[:, step_index].argmax()], []).append(int(numbers[step_index]))
    return found if max(map(len, found.values()), default=0) <= max(_RARE_SHARE * len(numbers), 1) else {}
