"""Runs a job once, alone: to record and explain it, or to see what it computes with another seed."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path
from typing import NamedTuple

from kprof_trace.analysis.explain.engine import FindingRow
from kprof_trace.api.trace import Trace, explain, merge
from kprof_trace.api.trace import load as load_trace
from kprof_trace.errors import TraceError
from kprof_trace.report.base import result_of
from kprof_trace.tuning.duel import WARM_UP_STEPS, Limits
from kprof_trace.tuning.protocol import Facts
from kprof_trace.tuning.trial import OutOfStepsError, SeveralProgramsError, Side, Trial
from kprof_trace.tuning.workspace import Workspace

_RECORDED_NS, _FEWEST_RECORDED, _MOST_RECORDED = 2e9, 3, 12
_FURTHER_NS, _FURTHER_STEPS = 2e9, 64


class Probe(NamedTuple):
    facts: Facts
    values: list[list[float]]
    step_ns: int  # with no profiler
    trace: Trace | None
    findings: list[FindingRow]
    explained_step_ns: int | None  # that the findings' savings are a part of


def explained(workspace: Workspace, side: Side, limits: Limits, folder: Path) -> Probe:
    """Raises OutOfStepsError if the job has under two steps."""
    folder.mkdir()
    with Trial(workspace, side) as trial:
        step_ns = [trial.advance(until) for until in (1, 2)][-1]
        facts, values = trial.facts, trial.values
        limits.is_sized, limits.takes_turns = True, limits.takes_turns and trial.leaves_room
        try:
            step_ns = trial.advance(WARM_UP_STEPS) if limits.steps > 2 * WARM_UP_STEPS else step_ns
            count = min(max(round(_RECORDED_NS / step_ns), _FEWEST_RECORDED), _MOST_RECORDED)
            facts, values = trial.facts, trial.values
            trial.advance(int(min(trial.steps + 1 + count, limits.steps)), trace=folder / "run.pftrace")
            values = trial.values
            if math.isinf(limits.steps) and not side.fixes:  # a short job's length decides how it can be measured
                trial.advance(trial.steps + min(max(round(_FURTHER_NS / step_ns), 1), _FURTHER_STEPS))
                values = trial.values
        except SeveralProgramsError:
            raise
        except OutOfStepsError as error:
            limits.steps = min(error.steps, limits.steps)
    if paths := sorted(folder.glob("*.pftrace")):
        with contextlib.suppress(TraceError):  # the general fixes need no trace
            trace = merge(paths) if len(paths) > 1 else load_trace(paths[0])
            report = result_of(explain(trace))
            return Probe(facts, values, step_ns, trace, report.findings, report.unprofiled_step_ns or report.step_ns)
    return Probe(facts, values, step_ns, None, [], None)


def values_of(workspace: Workspace, side: Side, steps: int) -> list[list[float]]:
    with Trial(workspace, side) as trial:
        trial.advance(1)
        if steps > 1:
            trial.advance(steps)
        return trial.values
