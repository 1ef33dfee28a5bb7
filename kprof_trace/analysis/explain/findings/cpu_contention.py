"""The job's threads wait for a core: because of other processes, a quota, or their own number."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kprof_trace.analysis.explain.candidates import Candidate, Evidence, time_by_step
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.machine import THROTTLED_PERCENT
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text, Topic
from kprof_trace.model.columns import Column
from kprof_trace.model.machine import Gauge
from kprof_trace.util.text import percent

_QUOTA, _THREADS, _CHILDREN, _RIVALS = "quota", "threads", "children", "rivals"
_TOO_MANY = 1.25  # busy threads for each core
_FEW_RIVALS = 0.25  # of the cores


@dataclass
class Contention(Evidence):
    means: dict[Gauge, float] = field(default_factory=dict)  # over the rank's steady time


class CpuContentionRule(Rule[Contention]):
    id, kind = "cpu-contention", "machine"
    topic = Topic.MACHINE
    min_share = 0.2
    needs_gpu_records = False
    supersedes = ("slowdown",)

    def can_cause(self, other: Finding[Any]) -> bool:
        """Busy cores do not slow a GPU's kernels."""
        return not other.evidence.on_gpu

    def detect(self, graph: PartGraph) -> Iterator[Candidate[Contention]]:
        """An interval loses the share of its time that runnable threads then spent waiting."""
        host, cpu = graph.host, graph.host.survey.machine.cpu
        if Gauge.MAIN_WAITING not in cpu.values:
            return
        start, end = host.time(graph.intervals.start), host.time(graph.intervals.end)

        def share(waiting: Gauge, running: Gauge) -> Column:
            waited, ran = (cpu.integral(gauge, start, end) for gauge in (waiting, running))
            return np.asarray(waited / np.maximum(waited + ran, 1e-9))

        # An operator that computes on several threads is as slow as the one that waits longest.
        of_main, of_all = share(Gauge.MAIN_WAITING, Gauge.MAIN_RUNNING), share(Gauge.WAITING, Gauge.USED)
        # A sleep that no sample saw looks like work, so the main thread loses no more than it waited in all.
        waited_ns = cpu.integral(Gauge.MAIN_WAITING, start, end).sum() / 100
        of_main *= min(waited_ns / max((graph.own_ns * of_main)[~graph.is_asleep].sum(), 1), 1)
        computes = (graph.intervals.cause == Cause.COMPUTE) & (not host.survey.lacks_gpu)  # or it may wait for that GPU
        lost = np.where(computes, np.maximum(of_main, of_all), of_main) * ~graph.is_asleep
        times = (graph.own_ns * lost).astype(np.int64)
        if times.any():
            span = max(host.survey.warm_up_end, int(cpu.time[0])), int(cpu.time[-1])
            means = {gauge: cpu.mean(gauge, *span) or 0 for gauge in cpu.values}
            seen = Contention(1, int(times.sum()), by_step=time_by_step(graph, start, times), means=means)
            yield Candidate(seen, graph.change(1 - lost))

    def knows_saving(self, candidate: Candidate[Contention]) -> bool:
        """Threads that lose their cores also spin while they wait for each other, and no counter shows that."""
        means = candidate.evidence.means
        return _cause(means) == _QUOTA or means.get(Gauge.BUSY_THREADS, 0) <= _TOO_MANY

    def fix_of(self, found: Finding[Contention], context: Context) -> str | None:
        return "threads" if _has_too_many_threads(found.evidence.means) else None

    def describe(self, found: Finding[Contention], context: Context) -> Text:
        means = {gauge: found.evidence.means.get(gauge, 0) for gauge in Gauge}
        cause, cores, usable = _cause(means), _cores(means[Gauge.CORES]), max(int(_usable(means)), 1)
        uses = [
            f"{words} {means[gauge]:.2g}"
            for gauge, words in (
                (Gauge.USED, "the job used"),
                (Gauge.CHILDREN, "its child processes"),
                (Gauge.OTHERS, "other processes"),
                (Gauge.STOLEN, "the hypervisor"),
            )
            if means[gauge] >= 0.05
        ]
        evidence = f"Its main thread waited for a core for {percent(means[Gauge.MAIN_WAITING] / 100)} of the time. "
        evidence += f"It had {means[Gauge.BUSY_THREADS]:.0f} busy threads. " if _has_too_many_threads(means) else ""
        evidence += f"Of the {cores} that it may use, {', '.join(uses)}."
        code = f"torch.set_num_threads({usable})" if _has_too_many_threads(means) and context.is_torch else None
        if cause == _QUOTA:
            evidence += f" It used up its quota in {means[Gauge.THROTTLED]:.0f}% of the periods, and then had to wait."
            title = f"The job is throttled by a CPU quota of {_cores(means[Gauge.QUOTA])}"
            advice = "Raise the container's CPU limit" + (", or use no more threads than that." if code else ".")
            return Text(title, evidence, advice, "it has no quota", code=code)
        if cause == _THREADS:
            advice = "Use no more threads than cores. OMP_NUM_THREADS sets that for every library."
            return Text(f"The job runs too many threads for its {cores}", evidence, advice, code=code)
        assumes = "it never waits for a core"
        if cause == _CHILDREN:
            advice = "Use fewer worker processes, or give the job more cores."
            return Text(
                "The job's own child processes take its cores",
                evidence,
                advice,
                "they have cores of their own",
                code=code,
            )
        has_peers = any((rank.world_size or 1) > 1 for rank in context.job.ranks)
        caveat = "The others may be this job's own ranks. Give each its own cores." if has_peers else None
        advice = "Find them with top. Stop them, or give the job cores of its own, as with taskset."
        return Text("The job shares its cores with other busy processes", evidence, advice, assumes, caveat, code)


def _cores(count: float) -> str:
    return f"{count:.3g} core{'s' * (round(count, 2) != 1)}"


def _usable(means: dict[Gauge, float]) -> float:
    return min(means.get(Gauge.CORES) or np.inf, means.get(Gauge.QUOTA) or np.inf, 4096)


def _has_too_many_threads(means: dict[Gauge, float]) -> bool:
    return means.get(Gauge.BUSY_THREADS, 0) > _TOO_MANY * max(_usable(means), 1)


def _cause(means: dict[Gauge, float]) -> str:
    others, children = means.get(Gauge.OTHERS, 0), means.get(Gauge.CHILDREN, 0)
    if means.get(Gauge.THROTTLED, 0) > THROTTLED_PERCENT:
        return _QUOTA
    if _has_too_many_threads(means) and others + children < _FEW_RIVALS * _usable(means):
        return _THREADS
    return _CHILDREN if children > others else _RIVALS
