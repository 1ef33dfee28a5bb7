"""What an explanation says, and in which order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, ClassVar

from kprof_trace.analysis import stalls
from kprof_trace.analysis.explain import engine, explanation, idle
from kprof_trace.analysis.explain.engine import FindingRow
from kprof_trace.analysis.explain.explanation import (
    Answers,
    CategoryRow,
    CommunicationShare,
    ExplainedStep,
    GapRow,
    GpuRow,
    IdleRow,
    KindRow,
    PathRow,
    StepPathRow,
    WhatIf,
)
from kprof_trace.analysis.explain.findings.cpu_contention import CpuContentionRule
from kprof_trace.analysis.explain.findings.hang import Hang
from kprof_trace.analysis.explain.findings.slow_step import SlowStep
from kprof_trace.analysis.explain.graph.causes import KINDS, name_of_kind
from kprof_trace.analysis.explain.graph.last_moment import Ending, ThreadStack
from kprof_trace.analysis.explain.rule import Context, Topic
from kprof_trace.analysis.rows import NoteRow, note_rows
from kprof_trace.analysis.summary import memory
from kprof_trace.analysis.summary.memory.rows import MemoryRow, MemoryWhatIf, OutOfMemoryRow
from kprof_trace.knowledge.kernel_names import ShortNames
from kprof_trace.report import memory_page, verdict
from kprof_trace.report.base import Report
from kprof_trace.report.page import DEVICE, RANK, Heading, Item, Page, Section, brief_line
from kprof_trace.util.text import (
    counted,
    duration,
    milliseconds,
    name_listing,
    percent,
)

_HEADLINES = (Topic.EVENT, Topic.MACHINE)
_NOTICEABLE, _WORTH_NAMING = 0.98, 0.1
_IDLE_LEGENDS = {
    "queued": "queued: the next kernel was launched, but had not started.",
    "unknown": "unknown: the next kernel's launch is not in the trace.",
    "host": "CPU: the CPU had not launched more work yet. The columns after it say what the CPU was doing.",
}
ASSUMPTIONS = (
    "This is a simulation in which only the matched events change. Every thread and stream keeps its order, and "
    "kernels that come to overlap are assumed not to slow each other."
)
_CROWDED = "That time includes waiting for a core, so on a quiet machine the fix saves less."
_GUARDED = "The CPU may wait for the GPU in a way that the trace does not show. A faster GPU would then gain more."


@dataclass(frozen=True, kw_only=True)
class Explanation:
    KEPT_IF_NONE: ClassVar = (
        "ending",
        "what_if",
        "step_ns",
        "unprofiled_step_ns",
        "profiler_cost",
        "alternative_bound",
        "combined_saving_ns",
        "combined_saving_ns_per_step",
        "roofline_step_ns",
    )

    verdict: str
    bound: str
    span_ns: int
    step_ns: int | None  # the mean, after any warm-up
    unprofiled_step_ns: int | None  # the same without the profiler's cost and excluded time
    profiler_cost: str | None  # "measured" or "estimated"
    alternative_bound: str | None  # what the bound may be instead, within the error of that cost
    gpus: list[GpuRow]
    communication: CommunicationShare | None
    inferred_ns: int  # the time on the critical path that relies on inferred dependencies
    findings: list[FindingRow]
    combined_saving_ns: int | None  # of all their fixes together
    combined_saving_ns_per_step: int | None
    categories: list[CategoryRow]
    roofline_step_ns: int | None
    kinds: list[KindRow]
    path: list[PathRow]
    steps: list[ExplainedStep]
    step_paths: list[StepPathRow]  # the longest rows of each step's path
    idle: list[IdleRow]
    gaps: list[GapRow]
    what_if: WhatIf | None
    memory: list[MemoryRow]
    memory_what_if: list[MemoryWhatIf]  # for the fullest device
    out_of_memory: list[OutOfMemoryRow]
    # From `Rule.details`.
    ending: Ending | None = None
    hang: Hang | None = None
    slow_step: SlowStep | None = None
    assumptions: str
    notes: list[NoteRow]


def report(answers: Answers, title: str, details: bool) -> Report:
    context, job = answers.context, answers.context.job
    found = [engine.row_of(finding, context) for finding in answers.findings]
    topics = [finding.topic for finding in answers.findings]
    of_rules = {key: value for one in answers.findings for key, value in one.rule.details(one.evidence).items()}
    rows = explanation.path_rows(job, context.path)
    kinds, (steps, step_paths) = explanation.kind_rows(rows), explanation.step_rows(job, context.path)
    unprofiled, combined = job.baseline.step_ns, engine.combined_saving(answers.findings, context)
    fullest = memory.fullest(context.memory)
    of_memory = list(memory_page.peak_headlines([device.row for device in context.memory]))
    limit = of_memory[0] if context.has_only_memory and of_memory else verdict.sentence(answers, steps)
    headline = next((row.title for row, topic in zip(found, topics, strict=True) if topic in _HEADLINES), None)
    result = Explanation(
        verdict=f"{headline}." if headline else limit,
        bound=answers.verdict.bound,
        span_ns=job.measured.span_ns,
        step_ns=None if job.measured.step_ns is None else round(job.quoted(job.measured.step_ns)),
        unprofiled_step_ns=round(job.quoted(unprofiled))
        if unprofiled is not None and job.cost_error is not None
        else None,
        profiler_cost=None if job.cost_error is None else "measured" if job.is_cost_measured else "estimated",
        alternative_bound=answers.verdict.alternative,
        gpus=explanation.gpu_rows(context),
        communication=explanation.communication_share(job),
        inferred_ns=job.inferred_ns,
        findings=found,
        combined_saving_ns=combined and combined.total_ns,
        combined_saving_ns_per_step=combined and combined.per_step_ns,
        categories=explanation.category_rows(job),
        roofline_step_ns=explanation.roofline_step_ns(context),
        kinds=kinds,
        path=rows,
        steps=steps,
        step_paths=step_paths,
        idle=list(explanation.idle_rows(job)),
        gaps=explanation.gap_rows(job),
        what_if=answers.what_if,
        memory=[device.row for device in context.memory],
        memory_what_if=fullest.what_if if fullest else [],
        out_of_memory=[row for device in context.memory for row in device.failures],
        assumptions=ASSUMPTIONS,
        notes=note_rows(context.notes),
        **of_rules,
    )
    short = context.short_names
    sections: list[Section[Any]] = [
        replace(_threads(result.hang.threads if result.hang else []), is_essential=True),
        replace(
            memory_page.what_if(result.memory_what_if, fullest.row if fullest else None),
            is_essential=context.has_only_memory or any(row.kind == "memory" for row in found),
        ),
        _path(result, short),
        _steps(steps),
        _idle(result.idle, bool(result.gpus)),
        _gaps(result.gaps, job.start, short),
    ]
    items = [*_what_if(result, context), *_findings(result, topics, context)]
    headlines = [f"{title}: {result.verdict}", *[limit] * (headline is not None and result.hang is None)]
    if context.has_only_memory:
        return Report(result, Page(headlines, sections[:2], result.notes, items=items))
    headlines += verdict.figures(context, _step_noun(steps), result.gpus, rows, result.slow_step)
    headlines += verdict.work(result.categories, result.roofline_step_ns, context)
    headlines += of_memory
    if not {*topics} - {Topic.WARNING} and result.bound != "unknown":
        items.insert(len(items) - len(topics), Item(verdict.CHECKED, []))
    return Report(result, Page(headlines, sections, result.notes, items=items, short=short, is_brief=not details))


def _findings(result: Explanation, topics: list[Topic], context: Context) -> Iterator[Item]:
    is_crowded = any(found.id == CpuContentionRule.id for found in result.findings)
    for number, (found, topic) in enumerate(zip(result.findings, topics, strict=True), 1):
        if topic is Topic.WARNING:
            text = " ".join(filter(None, [found.evidence, found.advice, found.caveat]))
            yield Item(f"Note: {found.title}", [text], gist=".", manual=found.manual)
        else:
            saving = _saving(found, result, context) if topic in (Topic.SPEED, Topic.MACHINE) else None
            lines = [
                found.evidence,
                _where(found),
                f"Fix: {found.advice}",
                found.code and f"Write: {found.code}",
                saving,
                found.caveat,
                _CROWDED if is_crowded and topic is Topic.SPEED and found.saving_ns else None,
            ]
            gist = f". {saving.partition(', if ')[0].removesuffix('.')}." if saving and found.saving_ns else "."
            yield Item(f"{number}. {found.title}", list(filter(None, lines)), gist=gist, manual=found.manual)
    if sum(found.saving_ns is not None for found in result.findings) > 1 and result.combined_saving_ns:
        if (per_step := result.combined_saving_ns_per_step) and (step := verdict.step_that_savings_are_of(context)):
            saving = f"{duration(per_step)} of each {_step_noun(result.steps)} ({percent(min(per_step / step, 1))})"
        else:
            share = percent(result.combined_saving_ns / max(context.length_ns, 1))
            saving = f"{duration(result.combined_saving_ns)} ({share} of the run)"
        yield Item(f"Each saving is of that fix alone. Simulated together, the fixes save {saving}.", [])


def _where(found: FindingRow) -> str | None:
    names = [found.line and brief_line(found.line), found.module and f"module {found.module}"]
    if found.range and f'"{found.range}"' not in found.evidence:
        names.append(f'range "{found.range}"')
    return f"Where: {'; '.join(filter(None, names))}" if any(names) else None


def _saving(found: FindingRow, result: Explanation, context: Context) -> str:
    """Give one figure: that of a step if the saving recurs, and otherwise that of the run."""
    if found.saving_ns is None:
        return "Saves: an amount that this trace cannot show."
    if found.saving_ns_per_step and (step := verdict.step_that_savings_are_of(context)):
        steps = context.job.baseline.steps
        usual = stalls.without_rare(steps)
        once = min(found.saving_ns - found.saving_ns_per_step * len(steps), (steps.mean() - usual.mean()) * len(steps))
        noun = _step_noun(result.steps)
        if once / len(steps) > (1 - _NOTICEABLE) * step:
            step, noun = step - once / len(steps), f"{noun} without a stall"
        saving = f"Saves: {duration(found.saving_ns_per_step)} of each {duration(step)} {noun}"
        saving += f" ({percent(min(found.saving_ns_per_step / step, 1))})"
        if once > _WORTH_NAMING * found.saving_ns:
            saving += f", and {duration(once)} once"
    else:
        when, share = ", once" if result.step_ns else "", percent(found.saving_ns / max(context.length_ns, 1))
        saving = f"Saves: {duration(found.saving_ns)}{when} ({share} of the run)"
    return f"{saving}, if {found.assumes}." if found.assumes else f"{saving}."


def _step_noun(rows: list[ExplainedStep]) -> str:
    return "inferred step" if any(row.inferred for row in rows) else "step"


def _what_if(result: Explanation, context: Context) -> Iterator[Item]:
    if (found := result.what_if) is None:
        return

    def moves(before: int, after: int) -> str:
        change = f" ({100 * (after - before) / before:+.1f}%)" if before else ""
        return f"from {duration(before)} to {duration(after)}{change}"

    title = f"What if: the span goes {moves(found.before_ns, found.after_ns)}"
    if found.step_before_ns is not None and found.step_after_ns is not None:
        title += f", and a step {moves(found.step_before_ns, found.step_after_ns)}"
        if duration(found.step_before_ns) != duration(result.step_ns or 0):
            title += ", counting what the first step loses to the profiler's start"
    lines = [
        f"{match.pattern!r} × {match.factor:g} matches {counted(match.events, 'event')}: "
        + name_listing(list(map(context.short_names, match.names)), 3)
        for match in found.matches
    ]
    before, after = result.unprofiled_step_ns, found.unprofiled_step_after_ns
    if before and after is not None and before < _NOTICEABLE * (result.step_ns or 0):
        lines.append(
            f"Without the profiler's cost and any time that is left out, a step would go {moves(before, after)}."
        )
    if context.is_guarded:
        lines.append(_GUARDED)
    if context.lacks_gpu:
        lines.append("The GPU's work is not in the trace, so this may be far off.")
    if found.inferred_waits:
        waits = counted(found.inferred_waits, "wait")
        lines.append(f"The estimate relies on {waits} that kprof inferred from timing, since the trace has no record.")
    if found.after_ns == found.before_ns and any(match.factor < 1 for match in found.matches):
        lines.append("Nothing is gained, because none of that is on the critical path.")
    yield Item(f"{title}.", [*lines, ASSUMPTIONS])


def _threads(rows: list[ThreadStack]) -> Section[ThreadStack]:
    has_ranks = len({row.rank for row in rows}) > 1
    headings: list[Heading[ThreadStack]] = [
        Heading("rank", lambda row: row.rank if has_ranks else None),
        Heading("thread", lambda row: row.thread.removeprefix("thread "), is_text=True),
        Heading("state", lambda row: "blocked" if row.is_asleep else "running"),
        Heading("for", attrgetter("unchanged_ns"), duration),
        Heading("stack", lambda row: " < ".join(map(brief_line, row.stack)), is_text=True),
    ]
    return Section(
        "Python threads", headings, rows, 8, "Each stack begins with its innermost frame. --json has them whole."
    )


def _path(result: Explanation, short: ShortNames) -> Section[PathRow]:
    own = max(sum(row.total_ns for row in result.path if row.kind != "excluded"), 1)
    has_ranks = len({row.rank for row in result.path}) > 1
    headings: list[Heading[PathRow]] = [
        Heading("name", lambda row: short(row.name), is_text=True),
        Heading("kind", lambda row: name_of_kind(row.kind)),
        Heading("rank", lambda row: row.rank if has_ranks or row.rank else None),
        Heading("ms", lambda row: row.total_ns, milliseconds),
        Heading("share", lambda row: None if row.kind == "excluded" else row.total_ns / own, percent),
    ]
    kinds = ", ".join(f"{name_of_kind(row.kind)} {percent(row.share)}" for row in result.kinds if row.share >= 0.001)
    legend = f"The chain of work that set the run's length. By kind: {kinds}."
    if result.profiler_cost:
        legend += " These shares include the profiler's cost, which the verdict leaves out."
    if result.inferred_ns:
        legend += f" {percent(result.inferred_ns / result.span_ns)} of it relies on waits inferred from timing."
    return Section(f"Critical path, {duration(result.span_ns)}", headings, result.path, 10, legend)


def _time_columns(names: Sequence[str], rows: Sequence[Any]) -> Iterator[Heading[Any]]:
    for name in names:
        if any(getattr(row, f"{name}_ns") for row in rows):
            yield Heading(name_of_kind(name).replace("communication", "comm"), attrgetter(f"{name}_ns"), milliseconds)


def _steps(rows: list[ExplainedStep]) -> Section[ExplainedStep]:
    headings: list[Heading[ExplainedStep]] = [
        Heading("step", attrgetter("step")),
        Heading("ms", attrgetter("time_ns"), milliseconds),
    ]
    return Section(f"Each {_step_noun(rows)}'s path", [*headings, *_time_columns(KINDS, rows)], rows, 8)


def _idle(rows: list[IdleRow], has_gpus: bool) -> Section[IdleRow]:
    headings = [RANK, DEVICE, *_time_columns(("idle", "queued", "unknown", "host", *idle.HOST_CAUSES.values()), rows)]
    legends = [legend for name, legend in _IDLE_LEGENDS.items() if any(getattr(row, f"{name}_ns") for row in rows)]
    legend = " ".join(legends) if has_gpus else "Time in which no operator computed, by what the job was doing."
    return Section("Idle ms", headings, [row for row in rows if row.idle_ns], 8, legend)


def _gaps(rows: list[GapRow], start: int, short: ShortNames) -> Section[GapRow]:
    headings: list[Heading[GapRow]] = [
        RANK,
        Heading("device", attrgetter("device")),
        Heading("at ms", lambda row: row.start_ns - start, milliseconds),
        Heading("ms", attrgetter("duration_ns"), milliseconds),
        Heading("cause", attrgetter("cause")),
        Heading("range", attrgetter("range"), is_text=True),
        Heading("line", lambda row: row.line and brief_line(row.line), is_text=True),
        Heading("ended by", lambda row: short(row.ended_by), is_text=True, dispensable=1),
    ]
    return Section("Longest gaps", headings, rows, 5)
