"""The ranks compute for different times in each step, and a different one is slowest from step to step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain import step_times
from kprof_trace.analysis.explain.candidates import Candidate, Evidence
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.part_graph import Change
from kprof_trace.analysis.explain.rule import SPECULATIVE_MIN_SHARE, Context, Finding, Rule, Text
from kprof_trace.analysis.stragglers import UNEVEN_CORES_SHARE
from kprof_trace.model.columns import groups
from kprof_trace.util.text import counted, duration

_ONE_RANK_SHARE = 0.85


@dataclass
class Imbalance(Evidence):
    slowest_ns: int = 0  # the compute time of each step's slowest rank, summed over the steps
    mean_ns: int = 0


class ImbalanceRule(Rule[Imbalance]):
    id = "imbalance"
    kind = "straggler"
    supersedes = ("straggler",)

    def detect_in_job(self, context: Context, observations: Sequence[None]) -> Iterator[Candidate[Imbalance]]:
        """The fix gives every rank each step's mean compute time, among the ranks of its pipeline stage if it has one.

        The steps in which one rank has a rare delay are left out.
        """
        job = context.job
        if context.rank_count < 2 or not any(len(subgraph.arrivals) for subgraph in job.subgraphs):
            return
        rare = [step for steps in step_times.delays(job).values() for step in steps]
        steps = np.unique([step.number for subgraph in job.subgraphs for step, _, _ in subgraph.steps])
        computes = np.array([cause is Cause.COMPUTE for cause, _ in job.labels])
        ranks, rank_of_subgraph = np.unique([subgraph.rank for subgraph in job.subgraphs], return_inverse=True)
        times, stage, computing = np.zeros((len(ranks), len(steps))), np.zeros(len(ranks), int), []
        for index, rank_id, edge, label, time in step_times.busy(job, rare, inside=False):
            rank, number = rank_of_subgraph[index], job.subgraphs[index].step_of_edge[edge]
            chosen = computes[label] & (number >= 0)
            step = np.searchsorted(steps, number[chosen])
            times[rank] += np.bincount(step, time[chosen], len(steps))
            stage[rank] = context.stages.get(rank_id, -1)
            computing.append((rank, step, edge[chosen], time[chosen]))
        on_all_ranks, means = (times > 0).all(0), np.zeros_like(times)
        for _, members in groups(stage):
            means[members] = times[members].mean(0)
        excess, shared = (times - means)[:, on_all_ranks], np.arange(on_all_ranks.sum())
        late = excess.argmax(0)
        # If one rank has nearly all of the lateness, the others' turns are only noise.
        if np.bincount(late, excess[late, shared]).max(initial=0) < _ONE_RANK_SHARE * excess[late, shared].sum():
            factor = np.where(on_all_ranks, means / np.maximum(times, 1), 1)
            changes = [Change.rounded(edge, time * (factor[rank, step] - 1)) for rank, step, edge, time in computing]
            slowest, mean = (round(own[:, on_all_ranks][late, shared].sum()) for own in (times, means))
            seen = Imbalance(count=len(shared), time_ns=slowest, slowest_ns=slowest, mean_ns=mean)
            yield Candidate(seen, job.change(enumerate(changes)), "compute", ranks.tolist())

    def threshold(self, candidate: Candidate[Imbalance], context: Context) -> float:
        return context.share_of_run(SPECULATIVE_MIN_SHARE if context.uses_accelerator else UNEVEN_CORES_SHARE)

    def describe(self, found: Finding[Imbalance], context: Context) -> Text:
        seen = found.evidence
        return Text(
            "The ranks take turns to hold up the others",
            f"Over {counted(seen.count, 'step')}, each step's slowest rank computes for {duration(seen.slowest_ns)}, "
            f"and the mean rank for {duration(seen.mean_ns)}.",
            "Give every rank as much work in each step: pack sequences, or put those of like length in one batch.",
            assumes="each step's work is shared evenly",
        )
