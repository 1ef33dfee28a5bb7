"""A step that is far slower than the usual one, and how it differs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from kprof_trace.analysis import stalls
from kprof_trace.analysis.explain import step_ledger
from kprof_trace.analysis.explain.candidates import Candidate, Evidence, short
from kprof_trace.analysis.explain.graph import causes
from kprof_trace.analysis.explain.graph.outliers import Outliers
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.graph.survey import Survey
from kprof_trace.analysis.explain.locations import SourceLocation
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text, Topic
from kprof_trace.analysis.explain.step_ledger import Difference, Extra, Ledger
from kprof_trace.model.machine import Gauge
from kprof_trace.util.text import clipped, counted, duration, listing

_HEADLINE_SHARE = 0.1  # of the run
_NAMED_SHARE, _MOST_NAMED = 0.15, 3  # of the extra time
_MACHINE_SHARE = 0.4
_ADVICE = {
    Extra.RANGE: "If that is meant, nothing is wrong. Otherwise do it less often, or beside the job.",
    Extra.CALLS: "Look for a loop whose length depends on the data, or for work that is done once in many steps.",
    Extra.SHAPES: "Limit the largest inputs, or fill each batch to a number of tokens or pixels.",
    Extra.SLOWER: "Look for other programs on the machine, for throttling, and for denormal numbers.",
    Extra.LONGER: "Check the size of that batch. With shapes=True, the trace would show it.",
    Extra.COLLECTION: "Call gc.collect() and gc.freeze() once the job is set up.",
    Extra.COMPILATION: "Find what changed in that step, with TORCH_LOGS=recompiles.",
    Extra.START_UP: "That happens once. A warm-up step that does the same would move it to the start.",
    Extra.INPUT: "A loader starts again with each epoch. Otherwise look at that batch, and at the disk.",
    Extra.PYTHON: "Do that less often, or beside the job.",
    Extra.ALLOCATOR: "The allocator grew or emptied its cache. Keep the shapes steady, and do not call empty_cache().",
    Extra.COMMUNICATION: "Give every rank's trace to see whether one was late. Otherwise check the network.",
    Extra.UNKNOWN: "Look at that step on the timeline. If a GPU's kernels or a thread are missing, record them.",
}


@dataclass(frozen=True)
class SlowStep:
    step: int
    rank: int  # whose own work grew most
    time_ns: int
    usual_ns: int
    is_unfinished: bool
    differences: list[Difference]
    other_steps: list[int]  # that are slow too


@dataclass
class Outlier(Evidence):
    slow: SlowStep = field(kw_only=True)
    of_machine: str = ""
    is_headline: bool = False
    is_why_saved: bool = False


class SlowStepRule(Rule[Outlier]):
    id, kind = "slow-step", "step"
    topic = Topic.EVENT

    def observe(self, graph: PartGraph) -> dict[int, Ledger]:
        host, found = graph.host, graph.host.survey.outliers
        steps = [found.worst, *found.usual] if found else []
        here = (step for step in steps if host.begin < step.end and step.start < host.end)
        return {step.number: step_ledger.of_step(graph, step) for step in here}

    def detect_in_job(
        self, context: Context, observations: Sequence[dict[int, Ledger]]
    ) -> Iterator[Candidate[Outlier]]:
        """Every rank waits for the slowest, so the one to describe is that whose own work grew most."""
        job, found = context.job, []
        ledgers: dict[int, dict[int, Ledger]] = defaultdict(dict)
        for rank, observed in zip(job.rank_of_subgraph.tolist(), observations, strict=True):
            for number, ledger in observed.items():
                earlier = ledgers[rank].setdefault(number, Ledger([], {}))
                earlier.entries.extend(ledger.entries)
                earlier.sampled.update({path: own for path, own in ledger.sampled.items() if own})
        for rank, survey in context.surveys.items():
            if (outliers := survey.outliers) and (slow := ledgers[rank].pop(outliers.worst.number, None)):
                differences = step_ledger.differences(slow, list(ledgers[rank].values()))
                own_ns = sum(one.extra_ns for one in differences if one.kind != Extra.COMMUNICATION)
                found.append((own_ns, rank, differences))
        if found:
            _, rank, differences = max(found, key=lambda one: one[0])
            yield _candidate(context, job.ranks[rank].number or 0, context.surveys[rank], differences)

    def topic_of(self, found: Finding[Outlier]) -> Topic:
        return Topic.EVENT if found.evidence.is_headline else Topic.WARNING

    def listed_after(self, found: Finding[Outlier], other: Finding[Any]) -> bool:
        """A death, a hang or a leak matters more, and a rank that was late then says more. A mere note comes last."""
        is_graver = other.topic is Topic.EVENT and not found.evidence.is_why_saved
        is_late = other.rule.id == "straggler" and found.evidence.slow.step in other.evidence.by_step
        return other is not found and (is_graver or is_late or not found.evidence.is_headline)

    def describe(self, found: Finding[Outlier], context: Context) -> Text:
        seen, slow = found.evidence, found.evidence.slow
        times = f"{slow.time_ns / max(slow.usual_ns, 1):.{1 if slow.time_ns < 100 * slow.usual_ns else 0}f} times"
        title = f"Step {slow.step} {'has taken' if slow.is_unfinished else 'took'} {times} as long as the usual one"
        title += ", and is still at work" if slow.is_unfinished else ""
        where = f" on rank {slow.rank}" if context.rank_count > 1 else ""
        sentences = [
            f"It took {duration(slow.time_ns)} against {duration(slow.usual_ns)}{where}, "
            f"which is {duration(seen.time_ns)} more{'' if slow.other_steps else ', once'}."
        ]
        sentences += (_sentence(one, seen, context) for one in slow.differences)
        if 2 * sum(one.extra_ns for one in slow.differences) < seen.time_ns:
            sentences.append("For most of that it waited, or did something that is not in the trace.")
        sentences += [seen.of_machine] * bool(seen.of_machine)
        if slow.other_steps:
            sentences.append(f"Also slow: step {listing(sorted(slow.other_steps), 6)}.")
        kind = (
            Extra.SLOWER if seen.of_machine else Extra(slow.differences[0].kind) if slow.differences else Extra.UNKNOWN
        )
        return Text(title, " ".join(sentences), _ADVICE[kind])

    def details(self, evidence: Outlier) -> dict[str, Any]:
        return {"slow_step": evidence.slow}


def _candidate(context: Context, rank: int, survey: Survey, differences: list[Difference]) -> Candidate[Outlier]:
    outliers = survey.outliers
    assert outliers
    (step, time), *others = outliers.times.items()
    extra = time - outliers.usual_ns
    named = [one for one in differences if one.extra_ns >= _NAMED_SHARE * extra][:_MOST_NAMED]
    for one in named:  # some of it may have been hidden behind other work
        one.extra_ns = min(one.extra_ns, extra)
    slow = SlowStep(step, rank, time, outliers.usual_ns, outliers.is_unfinished, named, [other for other, _ in others])
    seen = Outlier(count=1, time_ns=extra, slow=slow, of_machine=_of_machine(survey, outliers, extra))
    # What is left out as warm-up is no event.
    on_baseline = context.job.baseline.steps[context.job.step_numbers == step]
    counted_ns = min([time, *on_baseline]) if context.time_named(*causes.WARM_UPS) else time
    is_stall = counted_ns > stalls.FACTOR * outliers.usual_ns and extra >= context.share_of_run(_HEADLINE_SHARE)
    seen.is_headline, seen.is_why_saved = is_stall or survey.was_saved_as_slow, survey.was_saved_as_slow
    if named and named[0].kind in (Extra.RANGE, Extra.PYTHON):
        seen.location = SourceLocation(named[0].name or None, named[0].line)
    return Candidate(seen, ranks=[rank])


def _of_machine(survey: Survey, outliers: Outliers, extra_ns: int) -> str:
    start, end = outliers.worst.start, outliers.worst.end
    waited = (survey.machine.cpu.mean(Gauge.MAIN_WAITING, start, end) or 0) / 100 * (end - start)
    usually = survey.machine.cpu.mean(Gauge.MAIN_WAITING, outliers.usual[0].start, outliers.usual[0].end) or 0
    if waited - usually / 100 * (end - start) >= _MACHINE_SHARE * extra_ns:
        return f"Its main thread waited for a core for about {duration(waited)} of the step."
    for name, gpu in survey.machine.gpus.items():
        reason, share = gpu.throttle(start, end)
        if share - (gpu.mean(reason, outliers.usual[0].start, outliers.usual[0].end) or 0) >= _MACHINE_SHARE:
            return f"{name} was {reason.title} meanwhile."
    return ""


def _sentence(one: Difference, seen: Outlier, context: Context) -> str:
    name, extra, work = short(one.name), duration(one.extra_ns), "kernels" if context.gpus else "operators"
    longer = f"{one.factor:.1f} times as long" if one.factor else "longer"
    match one.kind:
        case Extra.RANGE:
            asleep = ", and it is asleep or blocked there" if one.is_asleep else ""
            return f'{extra} is in the range "{name}", which the usual steps lack{asleep}.'
        case Extra.CALLS:
            return (
                f"{extra} is in more calls: {counted(one.calls or 0, 'call')} of {name}, against {one.usual_calls:g}."
            )
        case Extra.SHAPES:
            shapes, usual = one.shapes or "", one.usual_shapes or ""
            size = "larger" if step_ledger.elements(shapes) > step_ledger.elements(usual) else "other"
            example = f": {name} has {_brief(shapes)}, against {_brief(usual)}" if shapes else ""
            return f"{extra} is in the same {work} on {size} shapes, which take {longer}{example}."
        case Extra.SLOWER:
            return f"{extra} is in the same {work} on the same shapes, which take {longer}. Most is in {name}."
        case Extra.LONGER:
            guess = "" if seen.of_machine else " The trace has no shapes, but larger inputs are the likeliest cause."
            return f"{extra} is in the same {work}, which take {longer}. Most is in {name}.{guess}"
        case Extra.PYTHON:
            doing = (
                "a sleep or a wait"
                if one.is_asleep
                else "Python or a wait"
                if context.runs_python
                else "the program's code"
            )
            return f"{extra} is in {doing}" + (f' in the range "{name}".' if name else ".")
        case Extra.UNKNOWN if one.name == causes.UNSEEN_GPU:
            return f"{extra} is a wait for the GPU, whose kernels are not in the trace."
    what = {
        Extra.COLLECTION: "Python's garbage collection",
        Extra.COMPILATION: "a compilation",
        Extra.START_UP: name.removeprefix("warm-up: "),
        Extra.INPUT: "loading input",
        Extra.ALLOCATOR: f"the allocator's {name}",
        Extra.COMMUNICATION: f"communication, such as {name}",
    }
    return f"{extra} is in {what.get(Extra(one.kind), name or 'no recorded event')}."


def _brief(shapes: str) -> str:
    return clipped(shapes.replace(" ", "").replace(",[]", "").replace(",", ", "), 70)
