"""Decides whether a job's results hold under a set of fixes."""

from __future__ import annotations

import functools
from typing import NamedTuple

from kprof_trace.analysis.trials.rows import JudgedBy
from kprof_trace.analysis.trials.values import Values, error
from kprof_trace.tuning import probe
from kprof_trace.tuning.fixes import FIXES
from kprof_trace.tuning.protocol import Facts, Settings
from kprof_trace.tuning.trial import Side
from kprof_trace.tuning.workspace import Workspace

# cuDNN convolves in TF32 unless it is told not to, so a job on a GPU is never in plain float32.
_ROUNDING_OF_FLOAT32, _ROUNDING_OF_16_BITS, _ROUNDING_IF_LOWERED = 1e-3, 2e-2, 5e-2
_OTHER_SEEDS, _TIMES_THE_SPREAD = (1, 2), 3


class Check(NamedTuple):
    error: float | None
    allowed: float | None
    judged_by: JudgedBy

    @property
    def holds(self) -> bool:
        return self.error is None or self.error <= (self.allowed or 0)


class Checker:
    def __init__(self, workspace: Workspace, original: Side, facts: Facts) -> None:
        self._workspace, self._original, self._facts = workspace, original, facts
        self._originals: list[Values] = []

    def add_original(self, values: Values) -> None:
        self._originals.append(values)
        self._originals.sort(key=len, reverse=True)

    def check(self, values: Values, fixes: Settings) -> Check:
        """This may run the original with other seeds."""
        found = error(self._originals[0], values)
        if found is None:
            return Check(None, None, JudgedBy.NOTHING)
        rounding = _ROUNDING_OF_16_BITS if self._facts.on_gpu or self._facts.has_16_bits else _ROUNDING_OF_FLOAT32
        if any(FIXES[name].lowers_precision for name in fixes):
            rounding = _ROUNDING_IF_LOWERED
        checks = [Check(found, rounding, JudgedBy.ROUNDING)]
        if not checks[-1].holds:
            checks.append(Check(found, self._allowed_by(self._originals[1:]), JudgedBy.REPEATS))
        if not checks[-1].holds and any(FIXES[name].changes_random_stream for name in fixes):
            checks.append(Check(found, self._allowed_by(self._with_other_seeds), JudgedBy.SEEDS))
        return max(checks, key=lambda check: check.allowed or 0)

    def _allowed_by(self, runs: list[Values]) -> float:
        return _TIMES_THE_SPREAD * max((error(self._originals[0], one) or 0 for one in runs), default=0)

    @functools.cached_property
    def _with_other_seeds(self) -> list[Values]:
        sides = (self._original._replace(other_seed=seed) for seed in _OTHER_SEEDS)
        return [probe.values_of(self._workspace, side, len(self._originals[0])) for side in sides]
