"""Chooses the next fix to try: those that the findings ask for, the largest saving first, and then general ones."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from kprof_trace.tuning.fixes import FIXES
from kprof_trace.tuning.fixes.fix import Fix
from kprof_trace.tuning.probe import Probe
from kprof_trace.tuning.protocol import Settings

_GROWN = 2  # times the share that it had when it was tried, for a fix to get another trial


class Candidate(NamedTuple):
    fix: type[Fix]
    number: int | None
    predicted_ns: int | None = None
    share: float | None = None  # of the step


class Candidates:
    def __init__(self, wanted: Settings | None) -> None:
        """With `wanted`, those fixes are tried and no others."""
        self._wanted = wanted
        self._tried: dict[str, Candidate] = {}

    def take(self, probe: Probe, kept: Settings) -> Candidate | None:
        found = next((one for one in self._all(probe) if self._is_new(one, kept)), None)
        if found:
            self._tried[found.fix.id] = found
        return found

    def is_named(self, fix: type[Fix]) -> bool:
        return fix.id in (self._wanted or ())

    def _all(self, probe: Probe) -> Iterator[Candidate]:
        savings: dict[str, int | None] = {}
        for finding in (finding for finding in probe.findings if finding.fix in FIXES):
            earlier, saving = savings.get(str(finding.fix)), finding.saving_ns_per_step
            savings[str(finding.fix)] = saving if earlier is None else earlier + (saving or 0)
        for name in [*sorted(savings, key=lambda name: -(savings[name] or 0)), *FIXES]:
            fix, saving = FIXES[name], savings.get(name)
            share = saving / probe.explained_step_ns if saving and probe.explained_step_ns else None
            if self._wanted is not None:
                is_wanted = name in self._wanted
            else:
                is_wanted = name in savings or fix.is_promising(probe.facts)
                is_wanted &= probe.facts.on_gpu or not fix.needs_gpu
            if is_wanted:
                number = (self._wanted or {}).get(name) or fix.choose_number(probe.facts, share)
                if saving and share:
                    saving = round(saving * fix.reachable_share(probe.facts, share, number) / share)
                yield Candidate(fix, number, saving, share)

    def _is_new(self, candidate: Candidate, kept: Settings) -> bool:
        """As the bottleneck moves, a fix that gained nothing may come to matter, and a kept one may need more."""
        earlier = self._tried.get(candidate.fix.id)
        if earlier is None or candidate.share is None:
            return earlier is None
        if candidate.fix.id in kept:
            return (candidate.number or 0) > (earlier.number or 0)
        return candidate.share > _GROWN * (earlier.share or 0)
