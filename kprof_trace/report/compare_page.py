"""What a comparison says, and in which order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from kprof_trace.analysis.comparison import ChangeRow, ComparedStep, Comparison
from kprof_trace.analysis.gate import Gate, Hidden, Verdict
from kprof_trace.analysis.runs import SIDES, SetAside
from kprof_trace.choices import Metric
from kprof_trace.model.number_sets import spell_runs
from kprof_trace.report.page import Heading, Page, Section, digits, milliseconds, short_names
from kprof_trace.text import counted, duration, listing


def page(comparison: Comparison) -> Page:
    kernel_names = [row.name for row in comparison.kernels]
    # On a CPU the operators are the kernels, and would only repeat them.
    operators_repeat = {row.name for row in comparison.operators} == set(kernel_names)
    sections = [
        _section("kernel", comparison.kernels, 12, short_names(kernel_names)),
        _section("operator", [] if operators_repeat else comparison.operators, 12, {}),
        _section("annotation", comparison.annotations, 8, {}),
    ]
    return Page("Comparison", list(_headlines(comparison)), sections, comparison.notes)


def _section(noun: str, rows: list[ChangeRow], terminal_rows: int, names: Mapping[str, str]) -> Section[ChangeRow]:
    headings: list[Heading[ChangeRow]] = [
        Heading(noun, lambda row: names.get(row.name, row.name), is_text=True),
        Heading("before ms", lambda row: row.before_ns, milliseconds),
        Heading("after ms", lambda row: row.after_ns, milliseconds),
        Heading("change", lambda row: row.change_ns, _signed_milliseconds),
        Heading("%", lambda row: row.change_percent, _signed_percent, on_terminal=False),
        Heading("± noise", lambda row: row.noise_ns, milliseconds, on_terminal=False),
        Heading("calls", lambda row: "→".join(dict.fromkeys([digits(row.before_calls), digits(row.after_calls)]))),
        Heading("per call", _change_per_call, _signed_percent),
        Heading("verdict", lambda row: f"{row.verdict}?" if row.implausible else row.verdict),
    ]
    legend = "? an implausible duration is left out" if any(row.implausible for row in rows) else ""
    return Section(f"By {noun}", headings, rows, terminal_rows, legend, lambda row: row.verdict in ("slower", "added"))


def _signed_milliseconds(nanoseconds: int) -> str:
    return f"+{milliseconds(nanoseconds)}" if nanoseconds > 0 else milliseconds(nanoseconds)


def _signed_percent(value: float) -> str:
    return f"{value:+,.0f}%"


def _change_per_call(row: ChangeRow) -> float | None:
    old, new = row.before_ns_per_call, row.after_ns_per_call
    return 100 * (new - old) / old if old and new is not None else None


def _headlines(comparison: Comparison) -> Iterator[str]:
    gate = comparison.gate
    subject = "Step time" if gate.metric == Metric.STEP else "Kernel and copy time"
    times = f"from {duration(gate.before_ns)} to {duration(gate.after_ns)}"
    change = "" if gate.change_percent is None else f": {gate.change_percent:+.1f}%"
    noise = (
        "unknown" if gate.noise_percent is None else f"±{gate.noise_percent:.1f}%, from the spread of {gate.noise_from}"
    )
    yield f"{subject} went {times}{change}. The noise is {noise}."
    if gate.stall_period:
        yield f"A stall now recurs every {gate.stall_period} steps. That is a slowdown, not noise."
    elif gate.stalls:
        yield f"In {gate.stalls} steps it is now far above any step before."
    if gate.threshold_percent is not None:
        yield f"The gate at {gate.threshold_percent:g}% {_verdict(gate)}"
    runs = " against ".join(counted(count, "run") for count in comparison.runs)
    yield f"Figures are {'per step' if comparison.per == 'step' else 'totals'}, for {runs}."
    yield from _set_aside(comparison.steps)


def _verdict(gate: Gate) -> str:
    if gate.verdict != Verdict.INCONCLUSIVE:
        return "passed." if gate.verdict == Verdict.PASSED else "FAILED."
    if gate.noise_from is None or gate.noise_from == "calls":
        return "is inconclusive. Record ten steps or more, or give a folder of four or more runs on each side."
    if gate.hidden_slowdown == Hidden.ORDINARY_STEPS:
        return "is inconclusive: a few huge steps hide that the others are slower. Leave them out with --steps."
    if gate.hidden_slowdown == Hidden.SLOWEST_RANK:
        return "is inconclusive: the mean over ranks hides that the slowest is slower. Compare it with --ranks."
    return (
        "is inconclusive: the noise allows a slowdown past it. "
        f"Record about {gate.repeats_needed:,} {gate.noise_from} on each side, or use a quieter machine."
    )


def _set_aside(steps: list[ComparedStep]) -> Iterator[str]:
    explanations = {
        SetAside.WARM_UP: "as warm-up, which in some run ends with a step far longer than any later",
        SetAside.CUT_SHORT: "because the profiler stopped there",
    }
    for why, explanation in explanations.items():
        numbers = {side: {step.step for step in steps if (step.side, step.set_aside) == (side, why)} for side in SIDES}
        if places := [f"step {listing(spell_runs(found))} {side}" for side, found in numbers.items() if found]:
            yield f"Set aside {explanation}: {'; '.join(places)}."
