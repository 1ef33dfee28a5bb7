"""Whether a test got slower. It is the gate of `compare`, with more doubt where a test was timed only once."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import kprof_trace as kp

PASSED, SLOWER, INCONCLUSIVE, NEW = "no slower", "slower", "inconclusive", "with no baseline"
IMPORTS = "modules imported"  # the name of a counter
_MANY_IMPORTS = 20
_ONE_STALL_NS = 20_000_000  # a busy machine adds this much to a test at any time


class Judgement(NamedTuple):
    verdict: str
    words: str
    details: str = ""


def judge(earlier: Sequence[Path], path: Path, percent: float) -> Judgement:
    if not earlier:
        return Judgement(NEW, "it is new, or did not pass there")
    try:
        before, after = [kp.load(one) for one in earlier], kp.load(path)
        if any(note.reason == "profiler_taken_over" for note in after.notes):
            return Judgement(INCONCLUSIVE, "it starts a profiler of its own")
        report = kp.compare(before, after, metric="step", fail_above=percent, top=8)
    except kp.TraceError as error:
        return Judgement(INCONCLUSIVE, str(error))
    gate = report.to_dict()["gate"]
    words = f"{gate['before_ns'] / 1e6:,.1f} ms became {gate['after_ns'] / 1e6:,.1f} ms"
    words += " a step" * (len(after.table("steps")["step"]) > 1) + f", and the limit is +{percent:g}%"
    is_past_limit = gate["after_ns"] > gate["before_ns"] * (1 + percent / 100)
    if gate["verdict"] == "passed" or (gate["noise_percent"] is None and not is_past_limit):
        return Judgement(PASSED, words)
    if doubt := _doubt(gate, before, after):
        return Judgement(INCONCLUSIVE, f"{words}, but {doubt}")
    unknown = " Each side was timed once, so the noise is unknown." * (gate["noise_percent"] is None)
    return Judgement(SLOWER, f"{words}.{unknown}", f"{report}\n\nBaseline: {earlier[0]}\nThis run: {path}")


def _doubt(gate: dict[str, Any], before: Sequence[kp.Trace], after: kp.Trace) -> str | None:
    if gate["verdict"] != "failed":
        return f"the noise is ±{gate['noise_percent'] or 0:.0f}%"
    if (more := _imports(after) - max(map(_imports, before))) >= _MANY_IMPORTS:
        return f"it imported {more:,} more modules, as the first test to use a library does"
    if (gate["after_ns"] - gate["before_ns"]) * len(after.table("steps")["step"]) < _ONE_STALL_NS:
        return "one stall of the machine could add as much"
    return None


def _imports(trace: kp.Trace) -> int:
    counters = trace.table("counters")
    return int(counters["value"][counters["name"] == IMPORTS].sum())
