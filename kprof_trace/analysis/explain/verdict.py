"""Decides what limits a job."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain.gpus import BUSY_SHARE
from kprof_trace.analysis.explain.graph import causes, critical_path
from kprof_trace.analysis.explain.graph.critical_path import CriticalPath
from kprof_trace.analysis.explain.rule import Context

ON_CPU = ("host", "launch")  # these count together, against each other kind
ON_GPU = ("compute", "communication", "copy")
_NAMED_RANK_SHARE = 0.1
_NEGLIGIBLE_COST = 0.01


@dataclass(frozen=True)
class Verdict:
    bound: str
    share: float  # of the run, with no profiler and without excluded time
    rank: int | None  # if that time is nearly all on one of several
    unknown_share: float
    as_recorded: str | None  # the bound with the profiler's cost left in, if that is another
    alternative: str | None  # the bound at one end of that cost's error, if that is another


def decide(context: Context) -> Verdict:
    if context.has_only_memory:
        return Verdict("unknown", 1, None, 1, None, None)
    job, path = context.job, context.path if context.is_guarded else context.baseline_path
    bound, share = _limit(context, path)
    others: list[str] = []
    if (
        job.cost_error is not None
        and not context.is_guarded
        and context.length_ns < (1 - _NEGLIGIBLE_COST) * context.recorded_ns
    ):
        factors = 0, max(1 - job.cost_error, 0), 1 + job.cost_error
        others = [_limit(context, critical_path.find(job, factor))[0] for factor in factors]
    as_recorded, *within_error = [None if _family(other) == _family(bound) else other for other in others] or [None]

    is_limit = np.array([cause.kind in _family(bound) for cause, _ in job.labels])[path.label] & ~path.is_excluded
    by_rank = Counter[int]()
    for rank, time in zip(job.ranks, np.bincount(path.rank, path.duration * is_limit, len(job.ranks)), strict=True):
        by_rank[rank.number or 0] += int(time)
    ranks = [rank for rank, time in by_rank.items() if time > _NAMED_RANK_SHARE * by_rank.total()]
    is_shared = bound in ON_GPU and any(len(gpu.ranks) > 1 for gpu in context.gpus)
    named = ranks[0] if len(ranks) == 1 < context.rank_count and bound != "unknown" and not is_shared else None
    unknown = path.by_kind(job)["unknown"] / max(path.own_ns, 1)
    return Verdict(bound, share, named, unknown, as_recorded, next(filter(None, within_error), None))


def largest(times: Counter[str]) -> str:
    """Return the kind that limits these times. The CPU's two kinds count together."""
    return max(times, key=lambda kind: (sum(times[own] for own in _family(kind)), times[kind]), default="unknown")


def _family(kind: str) -> tuple[str, ...]:
    return ON_CPU if kind in ON_CPU else (kind,)


def _limit(context: Context, path: CriticalPath) -> tuple[str, float]:
    job, length = context.job, max(path.own_ns, 1)
    times = path.by_kind(job)
    bound = largest(times)
    if context.lacks_gpu:
        waiting = context.time_named(causes.UNSEEN_GPU) / length
        return ("compute", waiting) if bound == "compute" and waiting > 1 / 2 else ("unknown", 1.0)
    # With less of the host's time, a GPU is busier than the trace shows.
    users = np.flatnonzero(2 * np.bincount(path.rank, path.duration * ~path.is_excluded) > length).tolist()
    for gpu in context.gpus:
        if bound not in ON_GPU and gpu.busy_ns > BUSY_SHARE * length and set(users) & set(gpu.users):
            of_gpu = gpu.by_kind(job)
            return largest(of_gpu), min(gpu.busy_ns / length, 1) * max(of_gpu.values()) / of_gpu.total()
    return bound, sum(times[kind] for kind in _family(bound)) / length
