"""What a comparison says, and in which order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from kprof_trace.analysis.compare.comparison import ChangeRow, ComparedStep, Comparison, GroupChangeRow
from kprof_trace.analysis.compare.gate import (
    DEFAULT_THRESHOLD,
    Gate,
    GateVerdict,
    HiddenSlowdown,
    Significance,
    WhyTotals,
)
from kprof_trace.analysis.compare.runs import SIDES, SetAside
from kprof_trace.knowledge.kernel_names import ShortNames
from kprof_trace.model.number_sets import format_runs
from kprof_trace.model.reasons import Reason
from kprof_trace.report import memory_page, phases_page
from kprof_trace.report.base import Report
from kprof_trace.report.folding import Folding
from kprof_trace.report.groups_page import HOW_TO_RECORD
from kprof_trace.report.ordering import Order
from kprof_trace.report.page import UNKNOWN, Heading, Page, Section, group_titles
from kprof_trace.util.choices import By, Metric
from kprof_trace.util.text import counted, digits, duration, giga, listing, milliseconds

_FEW_SHARED = 0.5  # below this share of kernel time in common, operators are listed before kernels
_BEYOND_PROCESSES = 2  # a ratio of times that two processes of the same code hardly ever reach
_SUBJECTS = {Metric.STEP: "Step time", Metric.DEVICE: "Kernel and copy time", Metric.ELAPSED: "Elapsed time"}


def report(
    comparison: Comparison, short: ShortNames, titles: Sequence[str], order: Order, *, is_one_run: bool
) -> Report:
    """With `is_one_run`, the sides are one step of a run and its other steps."""
    tables = ("kernels", "operators", "annotations", *(["groups"] if comparison.by else []))
    rows: dict[str, Any] = {name: order.sorted(getattr(comparison, name)) for name in tables}
    kept: dict[str, Any] = {name: order.kept(rows[name], lambda row: abs(row.change_ns)) for name in tables}
    return Report(replace(comparison, **kept), _page(replace(comparison, **rows), short, titles, order, is_one_run))


def _page(comparison: Comparison, short: ShortNames, titles: Sequence[str], order: Order, is_one_run: bool) -> Page:
    kernel_names = [row.name for row in comparison.kernels]
    # On a CPU the operators are the kernels, and would only repeat them.
    operators_repeat = {row.name for row in comparison.operators} == set(kernel_names)
    sections: list[Section[Any]] = [
        _section("kernel", comparison.kernels, order.top or 12, short),
        _section("operator", [] if operators_repeat else comparison.operators, order.top or 12),
        _section("annotation", comparison.annotations, order.top or 8),
    ]
    headlines = [f"{titles[0]} → {titles[1]}", *(_of_one_run if is_one_run else _headlines)(comparison)]
    if comparison.by is not None:
        sections = [_groups(comparison.groups or [], By(comparison.by), order, short)]
        headlines += (f"The {side} side: {HOW_TO_RECORD[By(comparison.by)]}" for side in comparison.not_recorded or ())
    elif sections[1].rows and _share_few_kernels(comparison.kernels):
        sections.insert(0, sections.pop(1))
        headlines.append("The two sides share few kernel names, so operators come first.")
    headlines += memory_page.change_headlines(comparison.memory)
    verdict = _gate_sentence(comparison.gate) or headlines[1]
    sections.append(memory_page.changes(comparison.memory))
    sections.insert(0, phases_page.changes(comparison.phases))
    notes = [note for note in comparison.notes if not (is_one_run and note.reason == Reason.NOISE_UNKNOWN.code)]
    return Page(headlines, sections, notes, verdict=verdict, short=short)


def _share_few_kernels(rows: list[ChangeRow]) -> bool:
    shared = [row for row in rows if row.before_calls and row.after_calls]
    sides = attrgetter("before_ns"), attrgetter("after_ns")
    return any(sum(map(time, shared)) < _FEW_SHARED * sum(map(time, rows)) for time in sides)


def _groups(rows: list[GroupChangeRow], by: By, order: Order, short: ShortNames) -> Section[Any]:
    if by.is_tree:
        folding = Folding[GroupChangeRow](
            lambda row: max(row.before_ns, row.after_ns), lambda row: (row.verdict, row.after_flops), _merged
        )
        rows = order.sorted(folding.fold(rows))
    shown = order.first(rows, order.top or 30, lambda row: abs(row.change_ns))
    section = _section(by.value, rows, shown)
    name = Heading[Any](by.value, group_titles(by, short), is_text=True)
    own = Heading[Any]("its own", lambda row: row.self_change_ns if by.is_tree else None, _signed_milliseconds)
    costs = [
        Heading("GB", _both("bytes", giga), dispensable=3),
        Heading("GFLOP", _both("flops", giga), dispensable=2),
        Heading("% of peak", _both("percent_of_peak", digits), dispensable=1),
    ]
    return replace(section, headings=[name, *section.headings[1:4], own, *section.headings[4:], *costs])


def _both(metric: str, format: Callable[[float], str]) -> Callable[[Any], str | None]:
    def cell(row: GroupChangeRow) -> str | None:
        values = [getattr(row, f"{side}_{metric}") for side in SIDES]
        texts = dict.fromkeys(UNKNOWN if value is None else format(value) for value in values)
        return None if values == [None, None] else "→".join(texts)

    return cell


def _merged(rows: Sequence[GroupChangeRow]) -> GroupChangeRow:
    """Sum rows that share a verdict. Their noise is not independent, so that of the sum is unknown."""
    cells: dict[str, Any] = {"noise_ns": None, "implausible": any(row.implausible for row in rows)}
    summed = [f"{side}_{metric}" for side in SIDES for metric in ("ns", "calls", "bytes", "flops")]
    for name in (*summed, "change_ns", "self_change_ns"):
        values = [getattr(row, name) for row in rows]
        cells[name] = None if None in values else sum(values)
    for side in SIDES:
        time, calls = cells[f"{side}_ns"], cells[f"{side}_calls"]
        cells[f"{side}_ns_per_call"] = round(time / calls) if calls else None
        percents = [(getattr(row, f"{side}_percent_of_peak"), getattr(row, f"{side}_ns")) for row in rows]
        is_known = time and all(percent is not None for percent, _ in percents)
        cells[f"{side}_percent_of_peak"] = sum(percent * own for percent, own in percents) / time if is_known else None
    cells["change_percent"] = 100 * cells["change_ns"] / cells["before_ns"] if cells["before_ns"] else None
    return replace(rows[0], **cells)


def _section(
    noun: str, rows: Sequence[ChangeRow], terminal_rows: int | Sequence[ChangeRow], title: Callable[[str], str] = str
) -> Section[ChangeRow]:
    has_long_names = noun in ("module", "range", "line", "shape")
    headings: list[Heading[ChangeRow]] = [
        Heading(noun, lambda row: title(row.name), is_text=True),
        Heading("before ms", lambda row: row.before_ns, milliseconds),
        Heading("after ms", lambda row: row.after_ns, milliseconds),
        Heading("change", lambda row: row.change_ns, _signed_milliseconds),
        Heading("%", lambda row: row.change_percent, _signed_percent, on_terminal=False),
        Heading("± noise ms", lambda row: row.noise_ns, milliseconds, on_terminal=False),
        Heading("calls", lambda row: "→".join(dict.fromkeys([digits(row.before_calls), digits(row.after_calls)]))),
        Heading("per call", _change_per_call, _signed_percent, dispensable=4 if has_long_names else 0),
        Heading("verdict", _verdict_of_row),
    ]
    legends = ["? an implausible duration is left out."] if any(row.implausible for row in rows) else []
    if any(row.verdict == "unconfirmed" for row in rows):
        legends.append("unconfirmed: it changed, but that may come from how processes vary, or from different work.")
    return Section(f"By {noun}", headings, rows, terminal_rows, " ".join(legends), _has_grown)


def _verdict_of_row(row: ChangeRow) -> str:
    is_noisy = row.verdict == "same" and abs(row.change_percent or 0) > DEFAULT_THRESHOLD
    return ("within noise" if is_noisy else row.verdict) + "?" * row.implausible


def _has_grown(row: ChangeRow) -> bool:
    return row.verdict != "same" and row.change_ns > 0


def _signed_milliseconds(nanoseconds: int) -> str:
    return f"+{milliseconds(nanoseconds)}" if nanoseconds > 0 else milliseconds(nanoseconds)


def _signed_percent(value: float) -> str:
    return f"{value:+,.0f}%"


def _change_per_call(row: ChangeRow) -> float | None:
    old, new = row.before_ns_per_call, row.after_ns_per_call
    return 100 * (new - old) / old if old and new is not None else None


def _of_one_run(comparison: Comparison) -> Iterator[str]:
    gate = comparison.gate
    subject = _SUBJECTS.get(Metric(gate.metric), "The time for each token")
    yield f"{subject} is {duration(gate.after_ns)} in that step, against a mean of {duration(gate.before_ns)}."
    if sentence := _gate_sentence(gate):
        yield sentence


def _headlines(comparison: Comparison) -> Iterator[str]:
    gate = comparison.gate
    subject = _SUBJECTS.get(Metric(gate.metric), f"The time for each {gate.phase} token")
    times = f"from {duration(gate.before_ns)} to {duration(gate.after_ns)}"
    change = "" if gate.change_percent is None else f": {gate.change_percent:+.1f}%"
    source = "which is its floor" if gate.noise_from == "floor" else f"from the spread of {gate.noise_from}"
    noise = "unknown" if gate.noise_percent is None else f"±{gate.noise_percent:.1f}%, {source}"
    if gate.metric == Metric.TOKEN and gate.phase is None:
        yield _is_it_real(gate)
    else:
        yield f"{_is_it_real(gate)} {subject} went {times}{change}. The noise is {noise}."
    yield from phases_page.batch_sizes(comparison.phases, gate.phase)
    if gate.hidden_slowdown == HiddenSlowdown.UNJUDGED_PHASE:
        yield "Much of the time after is in a phase that cannot be compared with any before, and is not judged."
    if gate.hidden_slowdown == HiddenSlowdown.BETWEEN_BATCHES:
        yield "The time outside the steps grew, which the time for each token leaves out."
    yield from _whole_job(gate)
    if comparison.runs == [1, 1]:
        yield "One run on each side cannot show how processes vary. For that, give six or more runs of each."
    if gate.steps_inferred:
        yield "The steps are inferred from the repeating sequence of kernels."
    elif gate.why_totals == WhyTotals.UNLIKE_STEPS:
        yield "The steps inferred on the two sides contain different work, so whole traces are compared."
    elif gate.why_totals == WhyTotals.FILTER_OUTSIDE_STEPS:
        yield "What the filter matches runs only outside the counted steps, so whole traces are compared."
    elif gate.lacks_iterations:
        yield "Not every trace has marked steps or a repeating iteration, so whole traces are compared."
    if gate.different_work:
        yield f"The two sides did different work: {gate.different_work}."
    if gate.stall_period:
        yield f"A stall now recurs every {gate.stall_period} steps. That is a slowdown, not noise."
    elif gate.stalls:
        yield f"In {gate.stalls} steps it is now far above any step before."
    if sentence := _gate_sentence(gate):
        yield sentence
    runs = " against ".join(counted(count, "run") for count in comparison.runs)
    yield f"Figures are {'per step' if comparison.per == 'step' else 'totals'}, for {runs}."
    yield from _set_aside(comparison.steps)


def _whole_job(gate: Gate) -> Iterator[str]:
    old, new = gate.before_total_ns or 0, gate.after_total_ns or 0
    whole = "the job" if gate.metric == Metric.STEP else "the kernel and copy time"
    total = f"In all, {whole} went from {duration(old)} to {duration(new)}: {100 * (new - old) / (old or 1):+.1f}%."
    if _counts_differ(gate):
        counts = f"The number of steps went from {gate.before_steps:,g} to {gate.after_steps:,g}."
        yield f"{counts} {total}" if old else counts
    was, now = gate.before_unjudged_ns or 0, gate.after_unjudged_ns or 0
    if old and (was or now):
        where = "outside the counted steps" if gate.steps_inferred else "in warm-up"
        change = f"{100 * (now - was) / old:+.1f}% of {whole}"
        said = f"Unjudged time, {where}, went from {duration(was)} to {duration(now)}: {change}."
        needs_total = gate.hidden_slowdown == HiddenSlowdown.UNJUDGED_TIME and not _counts_differ(gate)
        yield f"{said} {total}" if needs_total else said


def _counts_differ(gate: Gate) -> bool:
    is_inferred = gate.steps_inferred or gate.why_totals == WhyTotals.UNLIKE_STEPS
    return is_inferred and gate.before_steps != gate.after_steps


def _is_it_real(gate: Gate) -> str:
    """Return the first sentence. It must not read as an all-clear when the gate gives none."""
    is_slower = gate.after_ns > gate.before_ns
    if gate.change == Significance.NOT_COMPARABLE:
        if gate.verdict == GateVerdict.FAILED:
            return "It takes longer, but the two sides may not do the same work."
        return "These times cannot show whether there is a real change."
    if gate.hidden_slowdown == HiddenSlowdown.UNJUDGED_TIME:
        return f"The {'time outside the counted steps' if gate.steps_inferred else 'warm-up'} grew."
    if gate.metric == Metric.TOKEN and gate.hidden_slowdown and gate.verdict != GateVerdict.FAILED:
        return "These times cannot rule out a slowdown."
    shows = gate.change != Significance.WITHIN_NOISE and gate.before_ns != gate.after_ns
    limit = DEFAULT_THRESHOLD if gate.threshold_percent is None else gate.threshold_percent
    if not shows and abs(gate.change_percent or 0) > limit:
        return "The noise is too large to tell whether this change is real."
    if gate.verdict == GateVerdict.INCONCLUSIVE and not (shows and is_slower):
        return "These times cannot rule out a slowdown."
    is_longer = (gate.after_total_ns or 0) > (1 + limit / 100) * (gate.before_total_ns or 0)
    if _counts_differ(gate) and is_longer and not (shows and is_slower):
        return "The job is longer because it runs more steps."
    if not shows:
        return "No real change shows."
    if gate.change == Significance.REAL:
        each = " of each step" if gate.steps_inferred and _counts_differ(gate) else ""
        return f"The {'slowdown' if is_slower else 'speed-up'}{each} is real."
    shorter, longer = sorted((gate.before_ns, gate.after_ns))
    return "The change is very likely real." if longer > _BEYOND_PROCESSES * shorter else "The change may not be real."


def _gate_sentence(gate: Gate) -> str | None:
    return None if gate.threshold_percent is None else f"The gate at {gate.threshold_percent:g}% {_verdict(gate)}"


def _verdict(gate: Gate) -> str:
    if gate.verdict == GateVerdict.FAILED and gate.hidden_slowdown == HiddenSlowdown.UNJUDGED_TIME:
        return "FAILED, on the time outside the counted steps."
    if gate.verdict != GateVerdict.INCONCLUSIVE:
        return "passed." if gate.verdict == GateVerdict.PASSED else "FAILED."
    if (gate.different_work and gate.metric == Metric.TOKEN) or gate.hidden_slowdown == HiddenSlowdown.UNJUDGED_PHASE:
        return "is inconclusive: it cannot pass on different work. Record the same phase on both sides."
    if gate.hidden_slowdown == HiddenSlowdown.BETWEEN_BATCHES:
        return "is inconclusive: the time outside the steps takes the job past it. Judge that with --metric elapsed."
    if gate.different_work:
        return "is inconclusive: it cannot pass on different work. Mark steps with step(), or record the same job."
    if gate.hidden_slowdown == HiddenSlowdown.MORE_STEPS:
        return "is inconclusive: the job is longer, and its steps may be a model's layers. Mark real ones with step()."
    if gate.hidden_slowdown == HiddenSlowdown.UNJUDGED_TIME:
        advice = "Judge the whole job with --metric elapsed, or only some steps with --steps."
        return f"is inconclusive: the time that the steps leave out takes the job past it. {advice}"
    if gate.lacks_iterations:
        return "is inconclusive: it has no steps to judge. Mark them with step(), or ask for --metric elapsed."
    if gate.noise_from is None or gate.noise_from == "calls":
        return "is inconclusive. Record ten steps or more, or give a folder of six or more runs on each side."
    if gate.hidden_slowdown == HiddenSlowdown.ORDINARY_STEPS:
        return "is inconclusive: a few huge steps hide that the others are slower. Leave them out with --steps."
    if gate.hidden_slowdown == HiddenSlowdown.SLOWEST_RANK:
        return "is inconclusive: the mean over ranks hides that the slowest is slower. Compare it with --ranks."
    too_noisy = "is inconclusive: the noise allows a slowdown past it."
    if gate.repeats_needed is None:
        return too_noisy
    return f"{too_noisy} Record about {gate.repeats_needed:,} {gate.noise_from} on each side, or use a quieter machine."


def _set_aside(steps: list[ComparedStep]) -> Iterator[str]:
    are_inferred = any(step.inferred for step in steps)
    explanations = {
        SetAside.WARM_UP: "as warm-up, which in some run ends with a step far longer than any later",
        SetAside.CUT_SHORT: "because nothing marks its end" if are_inferred else "because the profiler stopped there",
        SetAside.CONVERTING: "because the recording was converting earlier steps beside them",
    }
    for why, explanation in explanations.items():
        numbers = {side: {step.step for step in steps if (step.side, step.set_aside) == (side, why)} for side in SIDES}
        if places := [f"step {listing(format_runs(found))} {side}" for side, found in numbers.items() if found]:
            yield f"Set aside {explanation}: {'; '.join(places)}."
