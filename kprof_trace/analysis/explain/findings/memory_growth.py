"""A device's memory grows with every step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kprof_trace.analysis.explain.candidates import Candidate, Evidence
from kprof_trace.analysis.explain.locations import SourceLocation
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text, Topic
from kprof_trace.analysis.summary.memory import DeviceMemory
from kprof_trace.util.text import counted, size

_FEWEST_STEPS = 4  # in fewer, a warm-up looks like growth
_SHARE_OF_PEAK = 0.001  # in each step
_FULL_SOON, _FULL_SOME_DAY = 10_000, 1_000_000  # in steps
_NAMED_SHARE = 0.15  # of the growth


@dataclass
class Growth(Evidence):
    device: DeviceMemory = field(kw_only=True)
    trains: bool = False


class MemoryGrowthRule(Rule[Growth]):
    id, kind = "memory-growth", "memory"
    topic = Topic.EVENT
    comes_after = ("died", "out-of-memory")

    def detect_in_job(self, context: Context, observations: Sequence[None]) -> Iterator[Candidate[Growth]]:
        """A language model's cache of keys and values grows with each token, and is meant to."""
        surveys = context.surveys.values()
        growing = [device for device in context.memory if _matters(device)]
        if not growing or any(survey.steps_are_batches for survey in surveys):
            return
        device = min(growing, key=lambda one: (_steps_left(one), -(one.row.growth_bytes_per_step or 0)))
        seen = Growth(len(device.curve.steps), device=device, trains=any(survey.trains for survey in surveys))
        if owner := max(device.owners, key=lambda row: row.growth_bytes_per_step or 0, default=None):
            seen.location = SourceLocation(line=owner.line, module=owner.module)
        yield Candidate(seen, ranks=sorted({one.row.rank for one in growing}))

    def topic_of(self, found: Finding[Growth]) -> Topic:
        device = found.evidence.device
        is_fast = 10 * _SHARE_OF_PEAK * device.row.peak_bytes <= (device.row.growth_bytes_per_step or 0)
        return Topic.EVENT if is_fast or _steps_left(device) <= _FULL_SOON else Topic.WARNING

    def describe(self, found: Finding[Growth], context: Context) -> Text:
        device, row = found.evidence.device, found.evidence.device.row
        growth, where = row.growth_bytes_per_step or 0, row.device + f" of rank {row.rank}" * (context.rank_count > 1)
        title = f"Memory on {where} grows by {size(growth)} a step"
        evidence = (
            f"It rose steadily over {counted(found.evidence.count, 'step')}, to a peak of {size(row.peak_bytes)}."
        )
        if row.steps_until_full:
            title += f", and is full in about {counted(_rounded(row.steps_until_full), 'more step')}"
            evidence += f" There is room for {size(row.usable_bytes or 0)}."
        kept = sorted(device.owners, key=lambda owner: -(owner.growth_bytes_per_step or 0))
        named = [
            f"{owner.name} ({size(owner.growth_bytes_per_step or 0)} a step"
            + (f", by {owner.operator})" if owner.operator and owner.operator != owner.name else ")")
            for owner in kept
            if (owner.growth_bytes_per_step or 0) >= _NAMED_SHARE * growth
        ]
        evidence += f" What is kept was allocated by {'; '.join(named)}." * bool(named)
        advice = (
            "Find the list, sum or cache that keeps those tensors. Keep loss.item(), or tensor.detach().cpu(): "
            "a tensor that has a gradient keeps its whole graph."
        )
        caveat = None if found.evidence.trains else "If this is a cache that is meant to grow, nothing leaks."
        return Text(title, evidence, advice, caveat=caveat)


def _matters(device: DeviceMemory) -> bool:
    row = device.row
    is_large = (row.growth_bytes_per_step or 0) >= _SHARE_OF_PEAK * row.peak_bytes and row.steps_until_full is None
    is_steady = row.grows_steadily and len(device.curve.steps) >= _FEWEST_STEPS
    return is_steady and (is_large or _steps_left(device) <= _FULL_SOME_DAY)


def _steps_left(device: DeviceMemory) -> float:
    return float("inf") if device.row.steps_until_full is None else device.row.steps_until_full


def _rounded(steps: int) -> int:
    return round(steps, min(2 - len(str(steps)), 0))
