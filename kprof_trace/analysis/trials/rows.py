"""The results of `kprof tune` and `kprof bench`."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from typing import ClassVar

from kprof_trace.analysis.compare.gate import Gate
from kprof_trace.analysis.explain.engine import FindingRow


class Status(StrEnum):
    KEPT = "kept"
    NO_GAIN = "no gain"
    SLOWER = "slower"
    CHANGES_RESULTS = "changes results"
    FAILED = "failed"
    NOT_TRIED = "not tried"


class JudgedBy(StrEnum):
    """What a fix's difference from the original's results was measured against."""

    ROUNDING = "rounding"
    REPEATS = "repeats"  # of the original, which is not deterministic
    SEEDS = "seeds"
    NOTHING = "nothing"


@dataclass(frozen=True)
class CodeRow:
    line: str | None  # such as "train.py:12"
    code: str
    is_new: bool  # it goes before that line, and does not replace it


@dataclass
class FixRow:
    id: str
    title: str
    status: str
    number: int | None = None  # of workers or threads
    reason: str | None = None  # why it failed or was not tried
    predicted_ns: int | None = None  # the saving in each step
    before_ns: int | None = None  # the best step until then
    saving_ns: int | None = None
    rounds: int = 0
    loss_error: float | None = None
    allowed_error: float | None = None
    judged_by: str | None = None
    peak_memory_change_bytes: int | None = None
    start_up_ns: int | None = None  # that compiling adds
    pays_after_steps: int | None = None
    code: str | None = None
    edits: list[CodeRow] = field(default_factory=list)


@dataclass(frozen=True)
class Tuning:
    KEPT_IF_NONE: ClassVar = (
        "baseline_step_ns",
        "tuned_step_ns",
        "speedup_low",
        "speedup_high",
        "compared",
        "cut_short",
    )

    command: str
    step: str  # what ends one
    baseline_step_ns: int | None
    tuned_step_ns: int | None
    speedup: float
    speedup_low: float | None
    speedup_high: float | None
    rounds: int  # of the final measurement
    compared: str | None  # "losses" or "outputs"
    memory: str  # whose peak is given: "GPU" or "CPU"
    cut_short: str | None  # "interrupted" or "budget"
    fixes: list[FixRow]
    edits: list[CodeRow]  # of all the kept fixes together
    findings: list[FindingRow]  # that are left


@dataclass(frozen=True)
class RoundRow:
    round: int
    steps: int
    before_ns: int
    after_ns: int


@dataclass(frozen=True)
class Benchmark:
    KEPT_IF_NONE: ClassVar = ("step", "low_percent", "high_percent", "cut_short")

    before: str
    after: str
    step: str | None  # what ends one, or None if whole commands were timed
    takes_turns: bool  # in blocks of steps, and not in whole runs
    low_percent: float | None
    high_percent: float | None
    cut_short: str | None
    gate: Gate
    rounds: list[RoundRow]
