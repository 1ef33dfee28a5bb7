"""The first lines of an explanation: the bottleneck, the step time, how busy the GPUs are, and what is left out."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from kprof_trace.analysis.explain.explanation import (
    Answers,
    CategoryRow,
    ExplainedStep,
    GpuRow,
    PathRow,
    communication_share,
)
from kprof_trace.analysis.explain.findings.pipeline_bubble import Bubble
from kprof_trace.analysis.explain.findings.slow_step import SlowStep
from kprof_trace.analysis.explain.graph import causes
from kprof_trace.analysis.explain.rule import MIN_SHARE, Context, Topic
from kprof_trace.analysis.explain.verdict import ON_CPU
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.number_sets import format_runs
from kprof_trace.model.reasons import Reason
from kprof_trace.util.text import duration, listing, percent

_MAX_UNKNOWN = 0.25  # with more of the critical path unexplained, the lack of findings means little
_LEAST_NS = 50_000  # that must remain when time is left out
_NOTHING_WAITS = 0.9
_GPUS_LISTED, _CATEGORIES_LISTED = 4, 5
CHECKED = (
    "Checked: input, syncs, copies, launches, CPU work, allocation, compilation, attention, the optimizer, precision, "
    "layout, slowdowns and communication. kprof cannot tell whether the model needs the work that it does."
)
_NOTICEABLE = 0.02
# Each kind's name as a bottleneck, and what takes the time.
_WORDS = {
    "compute": ("GPU-bound", "kernels take"),
    "communication": ("communication-bound", "collectives take"),
    "copy": ("copy-bound", "copies take"),
    "input": ("input-bound", "loading data takes"),
    "compile": ("compile-bound", "compiling takes"),
    "unknown": ("limited by something that is not in the trace", ""),
}


def sentence(answers: Answers, steps: Sequence[ExplainedStep]) -> str:
    context, verdict = answers.context, answers.verdict
    if context.recorded_ns <= (_LEAST_NS if context.path.is_excluded.any() else 0):
        return "No verdict: nearly all of the trace is left out." if len(context.path) else "The trace has no length."
    if context.lacks_gpu:
        if verdict.bound == "unknown":
            return "No verdict: the job uses a GPU whose kernels are not in the trace."
        return f"GPU-bound: the CPU waits for the GPU, or runs ahead of it, for {percent(verdict.share)} of the run."
    has_advice = any(found.topic in (Topic.EVENT, Topic.MACHINE, Topic.SPEED) for found in answers.findings)
    if verdict.bound == "unknown":
        text = f"No verdict: no recorded event explains {percent(verdict.share)} of the run."
        if context.is_torch and not has_advice and not Diagnostics(context.notes).count(Reason.CUT_BY_SELECTION):
            text += " If other threads do its work, record with threads=True."
        return text
    name, subject = _words(verdict.bound, context)
    where = "" if verdict.rank is None else f" on rank {verdict.rank}"
    text = f"{name[0].upper()}{name[1:]}{where}: {subject} {percent(verdict.share)} of the run."
    asleep = context.time_named(*(label for _, label in context.job.labels if label.startswith(causes.ASLEEP)))
    if verdict.bound in ON_CPU and 2 * (share := min(asleep / max(context.length_ns, 1), 1)) > verdict.share:
        text = f"Waiting{where}: the job is asleep or blocked, off the CPU, for {percent(share)} of the run."
    if verdict.alternative:
        other = _words(verdict.alternative, context)[0]
        text += f" That depends on the profiler's cost: within the error of its estimate, the job may be {other}."
    elif verdict.as_recorded:
        text += f" Only the profiler's own cost makes it look {_words(verdict.as_recorded, context)[0]}."
    else:
        text += _usual_step(steps, name, context)
    if context.is_guarded and all(len(gpu.ranks) == 1 for gpu in context.gpus):
        return f"{text} But the CPU launches work only just in time, so it may be near its own limit too."
    if bubbles := [found.evidence for found in answers.findings if isinstance(found.evidence, Bubble)]:
        return f"{text} But the stages of its pipeline take turns, and wait {percent(bubbles[0].share)} of the time."
    if has_advice:
        return text
    if context.losses or verdict.unknown_share > _MAX_UNKNOWN:
        return f"{text} Too much is missing from the trace to rule out a fix."
    if verdict.bound == "compute" and verdict.share >= _NOTHING_WAITS and not _ranks_wait(context):
        text += " Nothing waits."
    return f"{text} None of kprof's checks found a single fix worth {MIN_SHARE:.0%} or more."


def _ranks_wait(context: Context) -> bool:
    found = communication_share(context.job)
    return found is not None and found.waiting > MIN_SHARE


def work(categories: Sequence[CategoryRow], roofline_step_ns: int | None, context: Context) -> Iterator[str]:
    """Say where the time of the kernels, or of a CPU's operators, goes."""
    shares = [
        f"{row.category} {row.share:.0%}"
        + (f" (at {row.percent_of_peak:.0f}% of its peak)" if row.percent_of_peak else "")
        for row in categories[:_CATEGORIES_LISTED]
        if row.share >= _NOTICEABLE
    ]
    if shares and not context.lacks_gpu:
        whose = "GPU's" if context.gpus else "operators'"
        text = f"Of the {whose} time: {', '.join(shares)}."
        if roofline_step_ns and roofline_step_ns > _NOTICEABLE * (context.job.baseline.step_ns or 0):
            least = duration(roofline_step_ns)
            text += f" As it is written, even at the GPU's peak rates, this work would need {least} a step."
        yield text


def _usual_step(steps: Sequence[ExplainedStep], name: str, context: Context) -> str:
    """Say so if a few slow steps decide the verdict, and most steps have another limit."""
    times: dict[str, list[int]] = defaultdict(list)
    for step in steps:
        if step.bound not in ("excluded", "unknown"):
            times[_words(step.bound, context)[0]].append(step.time_ns)
    other, usual = max(times.items(), key=lambda item: len(item[1]), default=(name, []))
    if other == name or len(usual) < 3 * len(steps) / 4:
        return ""
    return (
        f" That comes from a few slow steps: the usual one takes {duration(statistics.median(usual))}, and is {other}."
    )


def _words(kind: str, context: Context) -> tuple[str, str]:
    if kind in ON_CPU:
        code = "Python and operator dispatch" if context.runs_python else "the program's own code"
        if context.gpus:
            return "CPU-bound", f"{code.replace(' and', ',')} and kernel launches take"
        return "CPU-bound", f"{code} {'take' if context.runs_python else 'takes'}"
    if kind == "compute" and not context.gpus:
        return "compute-bound", "operators take"
    return _WORDS[kind]


def figures(
    context: Context, step_noun: str, gpus: Sequence[GpuRow], path: Sequence[PathRow], slow_step: SlowStep | None
) -> Iterator[str]:
    job, sentences = context.job, []
    if job.measured.step_ns is not None and job.baseline.step_ns is not None:
        recorded, own = job.quoted(job.measured.step_ns), job.quoted(job.baseline.step_ns)
        has_gaps = len(job.step_numbers) > 1 and any(own.survey.steps_are_batches for own in job.subgraphs)
        text = f"A mean {step_noun}{', with the gap until the next,' * has_gaps} takes {duration(recorded)}"
        if context.lacks_gpu and any(own.survey.gpu_times_steps for own in job.subgraphs):
            text += ", as timed on the GPU"
        elif own < (1 - _NOTICEABLE) * recorded:
            text += f" in the trace, and about {duration(own)} without {_what_is_taken_out(context)}"
        sentences.append(f"{text}.")
        if slow_step and not slow_step.is_unfinished and slow_step.usual_ns < (1 - MIN_SHARE) * recorded:
            sentences.append(f"The usual one takes {duration(slow_step.usual_ns)}.")
    elif context.length_ns < (1 - _NOTICEABLE) * context.recorded_ns:
        own_length = duration(context.length_ns)
        sentences.append(
            f"The run takes {duration(context.recorded_ns)}, and about {own_length} without {_cost(context)}."
        )
    if gpus:
        sentences.append(_busy(gpus, context.rank_count > 1))
    if (found := communication_share(job)) and found.share > MIN_SHARE:
        text = f"Communication that is not overlapped with compute takes {percent(found.share)} of the devices' time"
        if found.waiting > _NOTICEABLE / 2:
            text += f": {percent(found.share - found.waiting)} in transfers, and {percent(found.waiting)} in waiting"
        sentences.append(f"{text}.")
    if sentences:
        yield " ".join(sentences)
    excluded = Counter[str]()
    for row in path:
        excluded[row.name] += row.total_ns if row.kind == "excluded" else 0
    shown = [(name, time) for name, time in excluded.most_common() if time > _NOTICEABLE * context.recorded_ns]
    if shown:
        yield "Left out: " + "; ".join(f"{duration(time)} of {_noun(name)}" for name, time in shown) + "."


def step_that_savings_are_of(context: Context) -> float | None:
    """Return the step without the profiler's cost if `figures` gives it, and otherwise the step as recorded."""
    job = context.job
    if job.measured.step_ns is None or job.baseline.step_ns is None:
        return None
    differs = job.baseline.step_ns < (1 - _NOTICEABLE) * job.measured.step_ns
    return job.quoted(job.baseline.step_ns if differs else job.measured.step_ns)


def _noun(name: str) -> str:
    topic, _, detail = name.partition(": ")
    return f"{topic} ({detail})" if detail else topic


def _cost(context: Context) -> str:
    return f"the profiler's {'measured' if context.job.is_cost_measured else 'estimated'} cost"


def _what_is_taken_out(context: Context) -> str:
    job = context.job
    steady = job.simulate_as_recorded(job.without_overhead(0)).step_ns or 0
    nouns = ["the time that is left out"] if steady < (1 - _NOTICEABLE / 2) * (job.measured.step_ns or 0) else []
    return " and ".join(
        [*nouns, _cost(context)] if (job.baseline.step_ns or 0) < (1 - _NOTICEABLE / 2) * steady else nouns
    )


def _busy(gpus: Sequence[GpuRow], has_ranks: bool) -> str:
    def title(gpu: GpuRow) -> str:
        ranks = f"{'ranks' if len(gpu.ranks) > 1 else 'rank'} {listing(format_runs(gpu.ranks))}"
        return f"{gpu.device} of {ranks}" if has_ranks else gpu.device

    if len(gpus) == 1:
        return f"{title(gpus[0])} is busy {percent(gpus[0].busy_share)} of the time."
    if len(gpus) <= _GPUS_LISTED:
        return "Busy: " + "; ".join(f"{title(gpu)}, {percent(gpu.busy_share)}" for gpu in gpus) + "."
    least, most = (choose(gpus, key=lambda gpu: gpu.busy_share) for choose in (min, max))
    return (
        f"The {len(gpus)} GPUs are busy from {percent(least.busy_share)} ({title(least)}) "
        f"to {percent(most.busy_share)} ({title(most)}) of the time."
    )
