"""One rank does what the others do but takes longer, always or in a rare step, so they wait for it."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kprof_trace.analysis import stragglers
from kprof_trace.analysis.explain import step_times
from kprof_trace.analysis.explain.candidates import Candidate, Evidence, short
from kprof_trace.analysis.explain.graph.assembly import JobGraph
from kprof_trace.analysis.explain.graph.part_graph import Change, PartGraph
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text
from kprof_trace.analysis.stragglers import UNEVEN_CORES_SHARE, PartWaits, RankId
from kprof_trace.model.columns import Column
from kprof_trace.util.text import duration, listing

_MAX_STRAGGLERS = 3  # in each replica
_ALIKE_SHARE = 0.7  # of the other ranks' time, that must be in things that the straggler does too
_SAME_SAVING = 0.8  # two savings within about this ratio are taken to have one cause
_LATE_SHARE = 0.5  # of a step
_ONCE = "once"  # the subject of a rare delay. That of a steady one is its kind
_ADVICE = {
    "input": "Balance the ranks' data, and look at this one's disk and workers.",
    "compute": "Give every rank as much work, such as sequences of like length. If they have, check this one's device "
    "and cores.",
}


@dataclass
class Excess(Evidence):
    """`time_ns` is how much longer the rank is busy than the others, and `example_ns` how much longer in `example`."""

    usual_ns: int = 0  # for which the others are busy
    kind: str = ""  # of the time in `example`


class StragglerRule(Rule[Excess]):
    id = kind = "straggler"
    supersedes = ("imbalance", "sync")

    def observe(self, graph: PartGraph) -> PartWaits:
        return PartWaits.of(graph.host.index)

    def detect_in_job(self, context: Context, observations: Sequence[PartWaits]) -> Iterator[Candidate[Excess]]:
        """Take the ranks in the summary's order, and stop at the first not worth reporting, so that the two agree."""
        job, delays = context.job, step_times.delays(context.job)
        for rank, steps in delays.items():
            if candidate := _as_in_other_steps(job, rank, steps):
                yield candidate
        late = [straggler.rank for straggler in stragglers.find(observations, context.stages)]
        if not late:
            return
        # The steps in which a rank was late once are left out, for all ranks, so that the others stay comparable.
        rare = [step for steps in delays.values() for step in steps]
        times: dict[RankId, Column] = defaultdict(lambda: np.zeros(len(job.labels)))
        for _, rank, _, label, time in step_times.busy(job, rare, inside=False):
            times[rank] += np.bincount(label, time, len(job.labels))
        for replica in dict.fromkeys(rank.replica for rank in late):
            for rank in [rank for rank in late if rank.replica == replica][:_MAX_STRAGGLERS]:
                peers = [times[peer] for peer in stragglers.peers_of(rank, times, context.stages) if times[peer].any()]
                usual = np.median(peers, axis=0) if peers else None
                candidate = None if usual is None else _as_fast_as(job, rank, times[rank], usual, rare, inside=False)
                if candidate and job.saves(candidate.change, self.threshold(candidate, context)):
                    yield candidate
                elif rank not in delays:  # which may be all that put it first
                    break

    def threshold(self, candidate: Candidate[Excess], context: Context) -> float:
        """A rare delay is a small share of a long run. It counts if it is a large share of a step."""
        computes_on_cpu = candidate.evidence.kind == "compute" and not context.uses_accelerator
        least = context.share_of_run(UNEVEN_CORES_SHARE if computes_on_cpu else self.min_share)
        if candidate.subject != _ONCE:
            return least
        return min(least, float(np.median(context.job.baseline.steps)) * (1 if computes_on_cpu else _LATE_SHARE))

    def find_cause(self, found: Finding[Excess], others: Sequence[Finding[Any]]) -> Finding[Any] | None:
        """The largest finding on this rank alone is why the rank is late, if fixing either saves about the same.

        For a rare delay it may be on other ranks too, if it is about the same events and its worst step is the delay's.
        """
        for other in others:
            if other.rule is self or not other.saving_ns or not found.saving_ns:
                continue
            ratio, worst = found.saving_ns / other.saving_ns, other.evidence.by_step.most_common(1)
            if found.subject == _ONCE:
                is_there = found.ranks[0] in other.ranks and worst and worst[0][0] in found.evidence.by_step
                is_same = other.ranks == found.ranks or found.evidence.example.endswith(other.evidence.example or "\0")
                if is_there and is_same and _SAME_SAVING**2 <= ratio <= 1 / _SAME_SAVING**2:
                    return other
            elif other.ranks == found.ranks:
                return other if _SAME_SAVING <= ratio <= 1 / _SAME_SAVING**2 else None
        return None

    def describe(self, found: Finding[Excess], context: Context) -> Text:
        seen, title = found.evidence, f"The other ranks wait for rank {found.ranks[0]}"
        advice = _ADVICE.get(seen.kind, "Share out what this rank alone does, or move it to a thread of its own.")
        than, assumes = f"the median rank ({duration(seen.usual_ns)})", "it is as fast as the other ranks"
        when = "In all"
        if found.subject == _ONCE:
            steps = f"step{'s' * (len(seen.by_step) > 1)} {listing(sorted(seen.by_step), 4)}"
            title += "" if found.period else f"{' once,' if len(seen.by_step) == 1 else ''} in {steps}"
            when, than = f"In {steps}", f"usual ({duration(seen.usual_ns)})"
            advice = f"Look at what rank {found.ranks[0]} does in {steps}: the other ranks have no such delay then."
            assumes = "it is as fast as in its other steps"
        if found.cause:
            cause = found.cause.rule.describe(found.cause, context)
            title, advice = f"{title}: {cause.title}", cause.advice
        evidence = (
            f"{when}, it is busy for {duration(seen.time_ns)} longer than {than}. "
            f'It spends {duration(seen.example_ns)} more in "{short(seen.example)}".'
        )
        return Text(title, evidence, advice, assumes=assumes)


def _as_in_other_steps(job: JobGraph, rank: RankId, steps: list[int]) -> Candidate[Excess] | None:
    """Return a candidate whose fix cuts a rank's time in these steps to its mean in the others."""
    others = np.setdiff1d(job.step_numbers, steps).tolist()
    own, usual = (
        sum(
            (np.bincount(one.label, one.time, len(job.labels)) for one in step_times.busy(job, chosen, True, rank)),
            np.zeros(len(job.labels)),
        )
        for chosen in (steps, others)
    )
    found = _as_fast_as(job, rank, own, usual * len(steps) / len(others), steps, inside=True)
    if found:
        found.subject = _ONCE
        found.evidence.by_step = Counter(dict.fromkeys(steps, found.evidence.time_ns // len(steps)))
    return found


def _as_fast_as(
    job: JobGraph, rank: RankId, own: Column, usual: Column, steps: list[int], inside: bool
) -> Candidate[Excess] | None:
    """Return a candidate whose fix cuts a rank's time under each label to the usual time, in or outside some steps.

    There is none if the rank is no busier than usual, or does different work.
    """
    if own.sum() <= usual.sum() or usual[own > 0].sum() < _ALIKE_SHARE * usual.sum():
        return None
    factor, worst = np.minimum(usual / np.maximum(own, 1), 1), int((own - usual).argmax())
    cause, name = job.labels[worst]
    seen = Excess(1, round(own.sum() - usual.sum()), example=name, usual_ns=round(usual.sum()), kind=cause.kind)
    seen.example_ns = round(own[worst] - usual[worst])
    changes, alike = [], []
    for index, _, edge, label, time in step_times.busy(job, steps, inside, rank):
        changes.append((index, Change.rounded(edge, time * (factor[label] - 1))))
        others = (candidate.evidence for candidate in itertools.chain(*job.subgraphs[index].candidates.values()))
        alike += [other for other in others if other.example and name.endswith(other.example)]
    if alike:  # the job's graph has no source locations, but a candidate about the same events has one
        seen.location = max(alike, key=lambda other: other.time_ns).place
    return Candidate(seen, job.change(changes), cause.kind, [rank.number])
