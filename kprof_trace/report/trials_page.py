"""What `kprof tune` and `kprof bench` say."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kprof_trace.analysis.compare.gate import GateVerdict, Significance
from kprof_trace.analysis.explain.engine import FindingRow
from kprof_trace.analysis.trials.rows import Benchmark, CodeRow, FixRow, JudgedBy, RoundRow, Status, Tuning
from kprof_trace.report.base import Report
from kprof_trace.report.page import Heading, Item, Page, Section
from kprof_trace.util.text import counted, digits, duration, milliseconds, percent, size

_NOTICEABLE = 0.02
_STEP_ENDS = {
    "optimizer": "each step of the optimizer",
    "marker": "each call of kprof_trace.step()",
    "name": "what --step-on names",
    "model": "each call of the model",
}


def of_tuning(result: Tuning) -> Report:
    kept = [row for row in result.fixes if row.status == Status.KEPT]
    items = [
        Item(f"{place}. {row.title} ({_named(row)})", list(_about_kept(row, result)))
        for place, row in enumerate(kept, 1)
    ]
    if kept:
        items.append(Item("What to write", ["Everything above comes from these lines:"], _code(result.edits)))
    if others := [row for row in result.fixes if row.status != Status.KEPT]:
        items.append(Item("Not kept", [_about_other(row) for row in others]))
    if result.findings:
        items.append(Item("Left to do by hand", list(map(_about_finding, result.findings))))
    verdict = _verdict(result, len(kept))
    return Report(
        result, Page([verdict, *_how_measured(result, kept)], [], [], items=items, verdict=verdict, is_of_trace=False)
    )


def _verdict(result: Tuning, kept: int) -> str:
    before, after = duration(result.baseline_step_ns or 0), duration(result.tuned_step_ns or 0)
    if not kept:
        return f"{result.command}: no fix was kept. A step takes {before}."
    if result.speedup_low is None or result.speedup_high is None:
        change = f"from {before} to {after} a step"
        return f"{result.command}: about {result.speedup:.2f} times as fast, {change}. That is not confirmed."
    interval = f"{result.speedup_low:.2f} to {result.speedup_high:.2f}"
    return f"{result.command}: {result.speedup:.2f} times as fast ({interval}), from {before} to {after} a step."


def _how_measured(result: Tuning, kept: Sequence[FixRow]) -> Iterator[str]:
    if result.cut_short:
        yield (
            "It was interrupted."
            if result.cut_short == "interrupted"
            else "The budget ran out, so try a larger --budget."
        )
    ends = f"A step ends with {_STEP_ENDS[result.step]}."
    yield (
        f"{ends} The range is a 95% interval, from {result.rounds} fresh pairs of runs." if result.rounds > 1 else ends
    )
    if kept and result.compared is None:
        yield "No loss or output could be compared, so check the results yourself."


def _named(row: FixRow) -> str:
    return f"{row.id}={row.number}" if row.number else row.id


def _about_kept(row: FixRow, result: Tuning) -> Iterator[str]:
    saving, before, memory = row.saving_ns or 0, row.before_ns or 1, row.peak_memory_change_bytes or 0
    yield f"Saves: {duration(saving)} of each {duration(before)} step ({percent(saving / before)}).{_predicted(row)}"
    if row.start_up_ns is not None and row.pays_after_steps:
        running = duration(row.pays_after_steps * (before - saving) + row.start_up_ns)
        steps = counted(row.pays_after_steps, "step")
        yield f"Compiling takes {duration(row.start_up_ns)}, and pays for itself after {steps}, or {running}."
    yield f"{_results(row, result.compared)} Peak {result.memory} memory: {'+' * (memory >= 0)}{size(memory)}."


def _predicted(row: FixRow) -> str:
    return "" if row.predicted_ns is None else f" The prediction was {duration(row.predicted_ns)}."


def _results(row: FixRow, compared: str | None) -> str:
    if row.loss_error is None:
        return "Its results could not be compared."
    if not row.loss_error:
        return f"The {compared} are the same."
    differ = f"The {compared} differ by up to {_relative(row.loss_error)}"
    spread = "" if row.allowed_error is None else _relative(row.allowed_error)
    if row.judged_by == JudgedBy.SEEDS:
        return f"It changes the random stream. {differ}; the spread between seeds allows {spread}."
    if row.judged_by == JudgedBy.REPEATS:
        return f"{differ}; the original differs from run to run too, which allows {spread}."
    return f"{differ}, as rounding would."


def _relative(error: float) -> str:
    return f"{100 * error:.2g}%" if 1e-4 <= error < 1 else f"{error:.0e} of their size"


def _about_other(row: FixRow) -> str:
    text = f"{_named(row)}: {row.status}"
    if row.status == Status.CHANGES_RESULTS:
        how = (
            "some are missing or not finite"
            if row.loss_error is None
            else f"they differ by {_relative(row.loss_error)}"
        )
        text += f": {how}, where {_relative(row.allowed_error or 0)} is allowed"
    elif row.status == Status.NO_GAIN and not row.reason and (row.saving_ns or 0) > _NOTICEABLE * (row.before_ns or 0):
        text += " that is clear of the noise"
    elif row.reason:
        text += f": {row.reason.rstrip('.')}"
    if row.saving_ns is not None and row.before_ns and (not row.reason or row.status == Status.NOT_TRIED):
        text += f" (step {-row.saving_ns / row.before_ns:+.1%} in {counted(row.rounds, 'round')})"
    return f"{text}." + (
        "" if row.predicted_ns is None else f" It was predicted to save {duration(row.predicted_ns)} a step."
    )


def _about_finding(finding: FindingRow) -> str:
    place = f", at {finding.line}" if finding.line else ""
    saving = (
        f" It is predicted to save {duration(finding.saving_ns_per_step)} a step." if finding.saving_ns_per_step else ""
    )
    evidence = "" if saving else f"{finding.evidence} "
    return f"{finding.title}{place}. {evidence}{finding.advice}{saving}"


def _code(edits: Sequence[CodeRow]) -> list[str]:
    lines = []
    for edit in sorted(edits, key=lambda edit: edit.line is None):
        if edit.line:
            lines.append(f"# {'before' if edit.is_new else 'in place of'} {edit.line}")
        else:
            is_shell = edit.code.startswith(("export ", "unset "))
            lines.append("# in the shell that starts it" if is_shell else "# at a place that could not be found")
        lines += edit.code.splitlines()
    return lines


def of_benchmark(result: Benchmark) -> Report:
    gate, what = result.gate, "Step time" if result.step else "The whole command's time"
    change = f"{what} went from {duration(gate.before_ns)} to {duration(gate.after_ns)}: {gate.change_percent:+.1f}%"
    if result.low_percent is None or result.high_percent is None:
        change += f". {counted(len(result.rounds), 'round')} cannot show the noise."
    else:
        change += f" ({result.low_percent:+.1f}% to {result.high_percent:+.1f}%)."
        change += " The change is real." if gate.change == Significance.REAL else " That is within the noise."
    lines = [f"{result.before} → {result.after}", change]
    if gate.verdict:
        word = {GateVerdict.PASSED: "passed", GateVerdict.FAILED: "FAILED"}.get(
            GateVerdict(gate.verdict), "is inconclusive"
        )
        lines.insert(1, f"The gate at {digits(gate.threshold_percent or 0)}% {word}.")
    if result.cut_short:
        lines.append(
            "It was interrupted."
            if result.cut_short == "interrupted"
            else "The budget ran out before the verdict was clear."
        )
    turns = "blocks of steps" if result.takes_turns else "whole runs"
    ends = f" A step ends with {_STEP_ENDS[result.step]}." if result.step else ""
    lines.append(
        f"The commands took turns in {turns}, for {counted(len(result.rounds), 'round')} of fresh processes.{ends}"
    )
    headings: list[Heading[RoundRow]] = [
        Heading("round", lambda row: row.round),
        Heading("steps", lambda row: row.steps or None),
        Heading("A ms", lambda row: row.before_ns, milliseconds),
        Heading("B ms", lambda row: row.after_ns, milliseconds),
        Heading("change", lambda row: row.after_ns / row.before_ns - 1, "{:+.1%}".format),
    ]
    return Report(
        result, Page(lines, [Section("Rounds", headings, result.rounds, 10)], [], verdict=lines[1], is_of_trace=False)
    )
