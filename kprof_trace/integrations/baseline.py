"""Whether a test got slower. It is the gate of `compare`, with more doubt where a test was timed only once."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import kprof_trace as kp

PASSED, SLOWER, INCONCLUSIVE, NEW = "no slower", "slower", "inconclusive", "with no baseline"
IMPORTS, WHOLE = "modules imported", "ns of the whole test"  # the names of counters
DEFAULT_PERCENT = 50.0  # a shared machine's speed wanders by a good part of this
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
    words += " a step" * _has_steps(after) + f", and the limit is +{percent:g}%"
    is_past_limit = gate["after_ns"] > gate["before_ns"] * (1 + percent / 100)
    if gate["verdict"] == "passed" or (gate["noise_percent"] is None and not is_past_limit):
        return _as_a_whole(before, after, max(percent, DEFAULT_PERCENT)) or Judgement(PASSED, words)
    if doubt := _doubt(gate, before, after):
        whole = _as_a_whole(before, after, max(percent, DEFAULT_PERCENT)) if _has_steps(after) else None
        return whole or Judgement(INCONCLUSIVE, f"{words}, but {doubt}")
    unknown = " Each side was timed once, so the noise is unknown." * (gate["noise_percent"] is None)
    return Judgement(SLOWER, f"{words}.{unknown}", f"{report}\n\nBaseline: {earlier[0]}\nThis run: {path}")


def _as_a_whole(before: Sequence[kp.Trace], after: kp.Trace, percent: float) -> Judgement | None:
    """A test's steps leave out its warm-up and all that follows its loop. Returns None if the whole is no slower."""
    old, new = max(_counter(one, WHOLE) for one in before), _counter(after, WHOLE)
    if not old or new <= old * (1 + percent / 100) or new - old < _ONE_STALL_NS:
        return None
    words = f"as a whole, {old / 1e6:,.1f} ms became {new / 1e6:,.1f} ms, and the limit is +{percent:g}%"
    if doubt := _new_imports(before, after):
        return Judgement(INCONCLUSIVE, f"{words}, but {doubt}")
    return Judgement(SLOWER, f"{words}. Its steps do not show that, so look before and after its loop.")


def _doubt(gate: dict[str, Any], before: Sequence[kp.Trace], after: kp.Trace) -> str | None:
    if gate["verdict"] != "failed":
        return f"the noise is ±{gate['noise_percent'] or 0:.0f}%"
    if doubt := _new_imports(before, after):
        return doubt
    if (gate["after_ns"] - gate["before_ns"]) * len(after.table("steps")["step"]) < _ONE_STALL_NS:
        return "one stall of the machine could add as much"
    return None


def _new_imports(before: Sequence[kp.Trace], after: kp.Trace) -> str | None:
    more = _counter(after, IMPORTS) - max(_counter(one, IMPORTS) for one in before)
    return (
        f"it imported {more:,} more modules, as the first test to use a library does" if more >= _MANY_IMPORTS else None
    )


def _has_steps(trace: kp.Trace) -> bool:
    return len(trace.table("steps")["step"]) > 1


def _counter(trace: kp.Trace, name: str) -> int:
    counters = trace.table("counters")
    return int(counters["value"][counters["name"] == name].sum())
