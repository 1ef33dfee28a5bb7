"""Judges a language model's time for each token, phase by phase.

Two windows of a server seldom have the same mix of prefill and decoding, so their mean step says little.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from kprof_trace.analysis.batches import Phase
from kprof_trace.analysis.compare import gate, series
from kprof_trace.analysis.compare.gate import (
    CompareOptions,
    Difference,
    Gate,
    GateVerdict,
    HiddenSlowdown,
    Significance,
)
from kprof_trace.analysis.compare.noise import Measurements, between_runs
from kprof_trace.analysis.compare.runs import SIDES, Run
from kprof_trace.analysis.compare.tokens import PhaseSteps
from kprof_trace.errors import TraceError
from kprof_trace.util.choices import Metric

_ALIKE_MIX = 0.05  # mixed batches compare only if their shares of decoded tokens differ by no more
_MOST_UNJUDGED = 0.1  # of the time in batches
_LEAST_CHANGE = 0.02
_WORST_FIRST = (GateVerdict.FAILED, GateVerdict.INCONCLUSIVE, GateVerdict.PASSED)


@dataclass(frozen=True)
class PhaseChangeRow:
    phase: str
    before_ns_per_token: float | None
    after_ns_per_token: float | None
    change_percent: float | None
    noise_percent: float | None
    verdict: str
    before_tokens_per_step: float | None
    after_tokens_per_step: float | None
    warm_up_steps: int  # of this phase, that are set aside in each run


class _Compared(NamedTuple):
    phase: Phase
    sides: list[list[PhaseSteps]]  # of each run that has the phase
    warm_up: int
    difference: Difference | None  # None if the sides cannot be compared

    @property
    def times(self) -> list[float | None]:
        return [fmean(run.ns_per_token for run in side) if side else None for side in self.sides]

    @property
    def base(self) -> float:
        return self.times[0] or math.nan

    @property
    def fewest_steps(self) -> int:
        return min(len(run) for side in self.sides for run in side)


def are_judged(runs: Sequence[Run], options: CompareOptions) -> bool:
    """Whether the gate is on tokens. By default it is if the steps of every run are its batches."""
    if options.metric == Metric.TOKEN and not all(run.tokens.count for run in runs):
        raise TraceError("the metric 'token' needs a language model's batches in every trace, as a server marks them")
    is_default = options.metric is None and not options.filter.pattern
    return options.metric == Metric.TOKEN or (is_default and all(run.is_serving for run in runs))


class Phases:
    def __init__(self, before: Sequence[Run], after: Sequence[Run]) -> None:
        self._runs = before, after
        found = [own for phase in Phase if any((own := _compared(phase, self._runs)).sides)]
        self._found = [_with_borrowed_noise(own, found) for own in found]
        self._has_repeats = len(before) + len(after) > len(SIDES)

    def rows(self) -> list[PhaseChangeRow]:
        return list(map(self._row, self._found))

    def gate(self, options: CompareOptions) -> Gate:
        """The verdict is that of the worst phase."""
        threshold, judged = options.threshold / 100, []
        for own in self._found:
            if own.difference is not None:
                judged.append((own, _floored(own.difference, own, options.noise_floor_ns)))
        if options.fail_above is not None:
            gate.refuse_if_batches_lack_events(*self._runs)
        if not judged:
            verdict = None if options.fail_above is None else GateVerdict.INCONCLUSIVE
            unlike = {"change": Significance.NOT_COMPARABLE.value, "different_work": "no phase is alike on both sides"}
            return _gate(options, verdict, before_ns=0, after_ns=0, **unlike)

        def badness(pair: tuple[_Compared, Difference]) -> tuple[int, float]:
            own, found = pair
            is_gated = options.fail_above is not None
            return is_gated * _WORST_FIRST.index(found.verdict(own.base * threshold)), -abs(found.change) / own.base

        own, found = min(judged, key=badness)
        verdict = None if options.fail_above is None else found.verdict(own.base * threshold)
        hidden = self._hidden([one for one, _ in judged], threshold)
        if hidden and verdict == GateVerdict.PASSED:
            verdict = GateVerdict.INCONCLUSIVE
        is_noise_known = not math.isnan(found.noise)
        source = "floor" if found is not own.difference else "runs" if self._has_repeats else "steps"
        return _gate(
            options,
            verdict,
            phase=own.phase.name.lower(),
            before_ns=round(own.base),
            after_ns=round(own.base + found.change),
            change_percent=100 * found.change / own.base,
            noise_percent=100 * found.noise / own.base if is_noise_known else None,
            noise_from=source if is_noise_known else None,
            stalls=found.stalls,
            hidden_slowdown=hidden and hidden.value,
            change=gate.significance(found, sum(map(len, self._runs)), True).value,
        )

    def _hidden(self, judged: Sequence[_Compared], threshold: float) -> HiddenSlowdown | None:
        """Return what may be slower, although the judged tokens are not."""
        phases = [own.phase for own in judged]
        if fmean(run.tokens.share_outside(phases) for run in self._runs[1]) > _MOST_UNJUDGED:
            return HiddenSlowdown.UNJUDGED_PHASE
        for own in judged if len(self._runs[0][0].ranks) > 1 else ():
            sides = ([run for run in side if len(run.tokens.of_phase(own.phase))] for side in self._runs)
            old, new = (fmean(run.tokens.of_slowest_rank(own.phase) for run in side) for side in sides)
            mean = own.difference or Difference(0, 0)
            if (
                mean.change <= own.base * threshold
                and mean._replace(change=new - old).verdict(old * threshold) == GateVerdict.FAILED
            ):
                return HiddenSlowdown.SLOWEST_RANK
        return HiddenSlowdown.BETWEEN_BATCHES if self._gaps_grew(threshold) else None

    def _gaps_grew(self, threshold: float) -> bool:
        old, new = (fmean(run.tokens.gap_share for run in side) for side in self._runs)
        # Faster batches alone would raise that share, so the gaps must have grown for each batch too.
        faster = fmean(run.tokens.mean_time for run in self._runs[1]) / fmean(
            run.tokens.mean_time for run in self._runs[0]
        )
        if new * min(faster, 1) - old > threshold * (1 + old):
            return True
        if any(run.tokens.is_server for side in self._runs for run in side):
            return False
        # A script may do much else, before or between its calls of the model.
        old, new = (fmean(run.elapsed - run.tokens.total / run.working_ranks for run in side) for side in self._runs)
        return bool(new - old > threshold * fmean(run.elapsed for run in self._runs[0]))

    def _row(self, own: _Compared) -> PhaseChangeRow:
        (old, new), found = own.times, own.difference
        if found is None:
            verdict = "different mix" if old and new else "added" if new else "removed"
        elif abs(found.change) <= np.fmax(_LEAST_CHANGE * own.base, 0 if found.stalls else found.noise):
            verdict = "same"
        else:
            verdict = ("slower" if found.change > 0 else "faster") if self._has_repeats else "unconfirmed"
        change = None if found is None else 100 * found.change / own.base
        noise = None if found is None or math.isnan(found.noise) else 100 * found.noise / own.base
        sizes = [fmean(run.tokens.mean() for run in side) if side else None for side in own.sides]
        return PhaseChangeRow(own.phase.name.lower(), old, new, change, noise, verdict, sizes[0], sizes[1], own.warm_up)


def _compared(phase: Phase, runs: Sequence[Sequence[Run]]) -> _Compared:
    sides = [[own for run in side if len(own := run.tokens.of_phase(phase))] for side in runs]
    every = [own for side in sides for own in side]
    # A small batch takes longer for each token, and a large one in all. A warm-up is slow by both measures.
    lengths = (min(map(series.warm_up_length, (own.time, own.time / own.tokens))) for own in every)
    warm_up = min(max(lengths, default=0), min(map(len, every), default=1) - 1)
    old, new = sides = [[own.take(np.arange(warm_up, len(own))) for own in side] for side in sides]
    shares = [own.decode_tokens.sum() / own.tokens.sum() for own in (*old, *new)]
    if not old or not new or max(shares) - min(shares) > _ALIKE_MIX:
        return _Compared(phase, sides, warm_up, None)
    before, after = (Measurements.of_one([own.ns_per_token for own in side]) for side in sides)
    found = Difference(float(after.mean[0] - before.mean[0]), math.nan)
    if len(old) + len(new) > len(SIDES):
        found = found._replace(noise=float(between_runs(before, after)[0]))
    elif min(len(old[0]), len(new[0])) > 1:
        found = gate.between_steps(old[0].series, new[0].series)
    return _Compared(phase, sides, warm_up, found)


def _with_borrowed_noise(own: _Compared, others: Sequence[_Compared]) -> _Compared:
    """One prefill shows no noise of its own. It is taken to vary as much as a step of the noisiest other phase."""
    spreads = [
        other.difference.noise / other.base * math.sqrt(other.fewest_steps)
        for other in others
        if other.difference is not None and not math.isnan(other.difference.noise)
    ]
    if own.difference is None or not math.isnan(own.difference.noise) or not spreads:
        return own
    return own._replace(difference=own.difference._replace(noise=max(spreads) * own.base))


def _floored(found: Difference, own: _Compared, floor_ns: float | None) -> Difference:
    """The user's floor is for a step, and is shared among its tokens."""
    floor = None if floor_ns is None else floor_ns / float(own.sides[0][0].tokens.mean())
    return found if floor is None or found.noise >= floor else Difference(found.change, floor)


def _gate(options: CompareOptions, verdict: GateVerdict | None, **measured: Any) -> Gate:
    return Gate(
        metric=Metric.TOKEN.value,
        threshold_percent=options.fail_above,
        passed=gate.passes(verdict, options),
        verdict=verdict and verdict.value,
        **measured,
    )
