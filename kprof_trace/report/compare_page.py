"""What a comparison says, and in which order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from kprof_trace.report.page import Column, Page, Row, Table, digits, milliseconds, signed
from kprof_trace.report.summary_page import with_short_names
from kprof_trace.text import counted, duration


def page(data: dict[str, Any]) -> Page:
    kernels = with_short_names(data["kernels"])
    # On a CPU the operators are the kernels, and would only repeat them.
    repeats = {row["name"] for row in data["operators"]} == {row["name"] for row in kernels}
    tables = [
        _table("kernel", kernels, 12),
        _table("operator", [] if repeats else data["operators"], 12),
        _table("annotation", data["annotations"], 8),
    ]
    return Page("Comparison", list(_headlines(data)), tables, data["notes"])


def _table(noun: str, rows: list[Row], limit: int) -> Table:
    columns = [
        Column(noun, "short", text=True),
        Column("before ms", "before_ns", milliseconds),
        Column("after ms", "after_ns", milliseconds),
        Column("change", "change_ns", signed(milliseconds)),
        Column("%", "change_percent", lambda value: f"{value:+,.0f}%", brief=False),
        Column("± noise", "noise_ns", milliseconds, brief=False),
        Column("calls", "calls"),
        Column("per call", "per_call", lambda value: f"{value:+,.0f}%"),
        Column("verdict", "judged"),
    ]
    shown = [{"short": row["name"]} | row | _spelled(row) for row in rows]
    legend = "? includes an implausible duration" * any(row["implausible"] for row in rows)
    return Table(f"By {noun}", columns, shown, limit, legend, lambda row: row["verdict"] in ("slower", "added"))


def _spelled(row: Row) -> Row:
    old, new = row["before_ns_per_call"], row["after_ns_per_call"]
    return {
        "calls": "→".join(dict.fromkeys(digits(row[key]) for key in ("before_calls", "after_calls"))),
        "per_call": 100 * (new - old) / old if old and new is not None else None,
        "judged": row["verdict"] + "?" * row["implausible"],
    }


def _headlines(data: dict[str, Any]) -> Iterator[str]:
    gate = data["gate"]
    subject = "Step time" if gate["metric"] == "step" else "Kernel and copy time"
    change = "" if gate["change_percent"] is None else f": {gate['change_percent']:+.1f}%"
    noise = (
        "unknown"
        if gate["noise_percent"] is None
        else f"±{gate['noise_percent']:.1f}%, from the spread of {gate['noise_from']}"
    )
    times = f"from {duration(gate['before_ns'])} to {duration(gate['after_ns'])}"
    yield f"{subject} went {times}{change}. The noise is {noise}."
    if gate["threshold_percent"] is not None:
        yield f"The gate at {gate['threshold_percent']:g}% {'passed' if gate['passed'] else 'FAILED'}."
    runs = " against ".join(counted(count, "run") for count in data["runs"])
    yield f"Figures are {'per step' if data['per'] == 'step' else 'totals'}, for {runs}."
