"""The stages of a pipeline wait for each other: while it fills and drains, and for its slowest stage.

Neither shows on the critical path, which follows the work from stage to stage. So this measures each stage's waiting.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from kprof_trace.analysis.explain import savings
from kprof_trace.analysis.explain.candidates import Candidate, Evidence
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.part_graph import Change
from kprof_trace.analysis.explain.rule import SPECULATIVE_MIN_SHARE, Context, Finding, Rule, Text
from kprof_trace.analysis.stragglers import RankId
from kprof_trace.analysis.summary.pipelines import Pipeline
from kprof_trace.model.columns import Column
from kprof_trace.model.number_sets import format_runs
from kprof_trace.model.reasons import Reason
from kprof_trace.util.text import counted, duration, listing, percent

_MORE = 4  # times as many microbatches
_NOTICEABLE = 0.02  # of a step


@dataclass
class Bubble(Evidence):
    """`time_ns` is the waiting of all stages. The other times are those of one step."""

    share: float = 0  # of a stage's time
    microbatches: int = 0
    chunks: int = 1
    is_counted: bool = True
    pipelines: int = 1
    compute_ns: list[float] = field(default_factory=list)  # of each stage
    slowest_ranks: list[int] = field(default_factory=list)
    more_saves_ns: float = 0
    balance_saves_ns: float = 0
    has_steps: bool = True


class PipelineBubbleRule(Rule[Bubble]):
    id = "pipeline-bubble"
    kind = "pipeline"
    supersedes = ("communication",)

    def detect_in_job(self, context: Context, observations: Sequence[None]) -> Iterator[Candidate[Bubble]]:
        """Pipelines of one shape are taken to be data-parallel or tensor-parallel copies, which get the same fix."""
        alike: dict[tuple[str, int, int], list[Pipeline]] = defaultdict(list)
        for pipeline in context.pipelines:
            if pipeline.is_whole:
                alike[pipeline.ranks[0].replica, len(pipeline.ranks), pipeline.microbatches].append(pipeline)
        for copies in alike.values():
            yield _candidate(context, copies)

    def threshold(self, candidate: Candidate[Bubble], context: Context) -> float:
        """Smaller microbatches may compute more slowly, and a CPU's cores differ with equal work."""
        is_sure = candidate.subject == "balance" and context.uses_accelerator
        return context.share_of_run(self.min_share if is_sure else SPECULATIVE_MIN_SHARE)

    def describe(self, found: Finding[Bubble], context: Context) -> Text:
        seen, more = found.evidence, _MORE * found.evidence.microbatches
        loads, step = seen.compute_ns, " a step" if seen.has_steps else ""
        microbatches = ("" if seen.is_counted else "about ") + counted(seen.microbatches, "microbatch")
        evidence = f"It has {len(loads)} stages"
        evidence += f", each with {seen.chunks} chunks of the model," if seen.chunks > 1 else ""
        evidence += f" and runs {microbatches}{step or ' in the trace'}"
        evidence += f", on each of {seen.pipelines} sets of ranks. " if seen.pipelines > 1 else ". "
        if max(loads) - min(loads) <= _NOTICEABLE * max(loads):
            evidence += f"Each stage computes for {duration(sum(loads) / len(loads))}{step}."
        else:
            ranks = f"rank{'s' * (seen.pipelines > 1)} {listing(format_runs(seen.slowest_ranks), 4)}"
            evidence += (
                f"Stage {np.argmax(loads)} ({ranks}) computes for {duration(max(loads))}{step}, "
                f"and stage {np.argmin(loads)} for {duration(min(loads))}."
            )

        def would_save(fix: str, time_ns: float) -> str:
            least = _NOTICEABLE * (context.job.baseline.step_ns or context.length_ns)
            return f"{fix} would save {duration(time_ns) + step if time_ns >= least else 'next to nothing'}."

        title = f"The pipeline's stages wait for each other for {percent(seen.share)} of the time"
        if found.subject == "balance":
            advice = (
                f"Move layers from stage {np.argmax(loads)} to the others. The embedding and the loss count too. "
                "If its share is fair already, check its device. "
                + would_save(f"With the stages as they are, {more} microbatches", seen.more_saves_ns)
            )
            return Text(title, evidence, advice, assumes="every stage computes for as long")
        advice = f"Split each batch into more microbatches, such as {more}, or put more of them in a batch."
        advice += " An interleaved schedule shrinks the bubble too." if seen.chunks == 1 else ""
        advice += f" {would_save('Balancing the stages', seen.balance_saves_ns)}"
        assumes = f"{more} smaller microbatches compute as fast for each sample"
        return Text(title, evidence, advice, assumes, "Each microbatch has a fixed cost too, so expect less.")


def _candidate(context: Context, copies: list[Pipeline]) -> Candidate[Bubble]:
    job, first = context.job, copies[0]
    step, compute, bubble = np.array([_usual_step(context, pipeline) for pipeline in copies]).transpose(1, 0, 2)
    # A stage that is slow in only some copies is a straggler, and not unbalanced.
    loads, busy = np.sort(compute, axis=0)[(len(copies) - 1) // 2], step - bubble

    # The busiest stage waits only while the others run the first microbatch forward and the last one backward.
    in_theory = (busy.sum(1) - busy.max(1)) / (first.microbatches * first.chunks)
    filling = float((np.minimum(bubble.min(1), in_theory) / np.maximum(step.mean(1), 1)).min())
    stages = {rank: stage for pipeline in copies for stage, rank in enumerate(pipeline.ranks)}
    # The graph cannot be split into more microbatches. So all work shrinks evenly, to take that share off the path.
    on_path = job.max_saving(_scaled(context, stages, np.zeros(len(loads)), tuple(Cause)))
    factor = max(1 - filling * (1 - 1 / _MORE) * context.length_ns / max(on_path, 1), 0)
    changes = {
        "microbatches": _scaled(context, stages, np.full(len(loads), factor), tuple(Cause)),
        "balance": _scaled(context, stages, loads.mean() / np.maximum(loads, 1), (Cause.COMPUTE,)),
    }
    in_every_step = Counter(dict.fromkeys(job.step_numbers.tolist(), 1))  # so a step that stalls gains no more
    saved = {subject: savings.of_change(context, change, in_every_step) for subject, change in changes.items()}
    has_steps = job.baseline.step_ns is not None
    more, balance = ((own.per_step_ns or 0) if has_steps else own.total_ns for own in saved.values())
    seen = Bubble(
        count=len(stages),
        time_ns=round(float((bubble / np.maximum(step, 1)).sum()) * context.length_ns),
        share=float(bubble.sum() / max(step.sum(), 1)),
        microbatches=first.microbatches,
        chunks=first.chunks,
        is_counted=first.is_counted,
        pipelines=len(copies),
        compute_ns=loads.tolist(),
        slowest_ranks=sorted(pipeline.ranks[int(loads.argmax())].number for pipeline in copies),
        more_saves_ns=more,
        balance_saves_ns=balance,
        has_steps=has_steps,
        by_step=in_every_step,
    )
    subject = "balance" if balance > more else "microbatches"
    ranks, saved_share = sorted(rank.number for rank in stages), filling * (1 - 1 / _MORE)
    # A copy that lacks a stage's trace cannot be changed in the graph, and would hold the others back.
    is_partial = Reason.RANK_MISSING.code in context.losses and len(stages) < context.rank_count
    if is_partial and subject == "microbatches" and saved_share >= SPECULATIVE_MIN_SHARE:
        per_step = round(saved_share * job.baseline.step_ns) if job.baseline.step_ns else None
        return Candidate(seen, None, subject, ranks, round(saved_share * context.length_ns), per_step)
    return Candidate(seen, changes[subject], subject, ranks)


def _usual_step(context: Context, pipeline: Pipeline) -> Column:
    """Return the median step's length, its computing and its bubble, for each stage.

    A stage that is done early waits in the collective that ends the step. What even the last stage to finish waits
    there is for another pipeline.
    """
    found = []
    for steps in pipeline.steps:
        is_steady = np.isin(steps.number, context.job.step_numbers)
        steps = steps.take(is_steady) if is_steady.any() else steps
        found.append(np.median([steps.time, steps.compute, steps.for_messages, steps.around], axis=1))
    time, compute, for_messages, around = np.array(found).T
    return np.array([time, compute, np.minimum(for_messages + around - around.min(), time)])


def _scaled(context: Context, stages: dict[RankId, int], factors: Column, causes: tuple[Cause, ...]) -> Change:
    """Return the change that multiplies each stage's time in these causes by its factor."""
    job, changes = context.job, []
    is_chosen = np.array([cause in causes for cause, _ in job.labels])
    for index in range(len(job.subgraphs)):
        if (stage := stages.get(job.rank_id(index))) is not None:
            edge, label, time = job.busy_time(index)
            chosen = is_chosen[label]
            changes.append((index, Change.rounded(edge[chosen], time[chosen] * (factors[stage] - 1))))
    return job.change(changes)
