"""Measures two commands against each other, in rounds of fresh processes.

Within a round the two take turns in short blocks of the same steps, so that the machine's changes of speed reach both.
Where both cannot be alive at once, each runs its blocks alone, and the order alternates.
"""

from __future__ import annotations

import contextlib
import math
import re
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kprof_trace.tuning.edits import Edit
from kprof_trace.tuning.protocol import Facts, Prefetch
from kprof_trace.tuning.trial import HangError, OutOfStepsError, SeveralProgramsError, Side, Trial, TrialError
from kprof_trace.tuning.workspace import Workspace

WARM_UP_STEPS = 3
_COMPILED_WARM_UP_STEPS = 5  # it compiles again for a second shape, and a CUDA graph is captured in a later call
_BLOCKS, _FEWEST_BLOCKS = 8, 3
_SHORTEST_BLOCK_NS, _LONGEST_BLOCK_NS, _BLOCKS_IN_START_UP = 0.2e9, 2e9, 20
_FEWEST_STEPS_ON_GPU = 4  # in a block, since the CPU can run ahead only within one
_MOST_SETTLING, _LONGEST_STARVED_BLOCK_NS = 8, 5e9
_WANTED_ERROR, _MOST_FOR_NOISE = 0.02, 2  # of a round, and the times its start-up that it may measure for that
_LEAST_PATIENCE_SECONDS, _TIMES_SLOWER = 20, 10
_COMPILING_SHARE = 0.6  # of the budget that is left, after which a compiler is taken to hang
_NEEDS_ROOM = re.compile(r"out of memory|ALLOC_FAILED|MemoryError|allocate|already in use|busy or unavailable", re.I)


@dataclass
class Limits:
    """What earlier rounds have shown about a job."""

    steps: float = math.inf  # that it has
    takes_turns: bool = True  # two copies can be alive at once
    is_sized: bool = False  # one copy has been seen to leave room for another


class Run(NamedTuple):
    blocks_ns: list[int]
    start_up_ns: int  # until the end of the warm-up
    values: list[list[float]]
    edits: dict[str, list[Edit]]
    peak_memory: int
    facts: Facts


class Round(NamedTuple):
    first: Run
    second: Run
    steps: int
    first_ns: float  # a mean step
    second_ns: float
    seconds: float  # all that it took


@dataclass
class _Schedule:
    begins: int  # the step at which the blocks do
    length: int
    blocks: int


class Duel:
    def __init__(self, workspace: Workspace, sides: tuple[Side, Side], limits: Limits, *, trusts: int, compiles: bool):
        """The first `trusts` sides are known to work, so they get all the time that they need."""
        self._workspace, self._sides, self._limits = workspace, sides, limits
        self._trusted, self._compiles = sides[:trusts], compiles
        self._schedule: _Schedule | None = None
        self._times: dict[int, int] = {}  # the first side's for each advance, by its last step
        self.rounds: list[Round] = []

    @property
    def ratios(self) -> list[float]:
        """How many times as long the second side took in each round."""
        return [one.second_ns / one.first_ns for one in self.rounds]

    def play(self) -> Round:
        """Play another round. Raises OutOfStepsError if a side has too few to measure."""
        is_crowded = False
        while True:
            began, limit = time.monotonic(), self._limits.steps
            try:
                runs = self._together() if self._limits.takes_turns and not is_crowded else self._apart()
            except OutOfStepsError as error:
                if error.steps < 2 or error.steps >= limit:
                    raise
                self._limits.steps, self._schedule = error.steps, None
                continue
            except TrialError as error:
                may_need_room = _is_among(error.side, self._trusted) or _NEEDS_ROOM.search(f"{error} {error.output}")
                if is_crowded or not (self._limits.takes_turns and self._limits.is_sized and may_need_room):
                    raise
                is_crowded = True
                continue
            self._limits.takes_turns &= not is_crowded  # since running apart has helped
            if runs and self._schedule:
                blocks = min(len(run.blocks_ns) for run in runs)
                steps = blocks * self._schedule.length
                first, second = (sum(run.blocks_ns[:blocks]) / steps for run in runs)
                self.rounds.append(Round(runs[0], runs[1], steps, first, second, time.monotonic() - began))
                return self.rounds[-1]

    def _together(self) -> list[Run]:
        """Return nothing if that turns out not to fit."""
        with contextlib.ExitStack() as stack:
            first = stack.enter_context(Trial(self._workspace, self._sides[0]))
            if not self._limits.is_sized:
                self._advance([first], 1), self._advance([first], 2)
                self._limits.is_sized, self._limits.takes_turns = True, first.leaves_room
                if not self._limits.takes_turns:
                    return []
            return self._measure([first, stack.enter_context(Trial(self._workspace, self._sides[1]))])

    def _apart(self) -> list[Run]:
        runs = {}
        for place in (1, 0) if len(self.rounds) % 2 else (0, 1):
            with Trial(self._workspace, self._sides[place]) as trial:
                (runs[place],) = self._measure([trial])
        return [runs[0], runs[1]]

    def _measure(self, trials: Sequence[Trial]) -> list[Run]:
        warm_up = int(min(_COMPILED_WARM_UP_STEPS if self._compiles else WARM_UP_STEPS, (self._limits.steps + 1) / 2))
        for until in range(1, warm_up + 1):
            self._advance(trials, until)
        start_ups = [trial.elapsed_ns for trial in trials]
        self._schedule = self._schedule or self._plan(trials)
        self._advance(trials, self._schedule.begins)
        blocks: list[list[int]] = []
        # What a trial has shown is kept after each block, since the job may end in the next.
        runs: list[Run] = []
        while len(blocks) < self._schedule.blocks or _needs_more(blocks, min(start_ups)):
            until = trials[0].steps + self._schedule.length
            if until > self._limits.steps:
                break
            try:
                blocks.append(self._advance(trials, until))
            except OutOfStepsError as error:
                if not blocks or isinstance(error, SeveralProgramsError):
                    raise
                self._limits.steps = min(error.steps, self._limits.steps)
                break
            runs = [
                Run(list(own), start_up, trial.values, trial.edits, trial.peak_memory, trial.facts)
                for trial, own, start_up in zip(trials, zip(*blocks, strict=True), start_ups, strict=True)
            ]
        if not runs:
            raise OutOfStepsError(trials[0].side, trials[0].steps)
        return runs

    def _plan(self, trials: Sequence[Trial]) -> _Schedule:
        """A job that is slow to start gets longer blocks, since its rounds will be few."""
        step_ns = max(trial.last_step_ns for trial in trials)
        start_up_ns = min(trial.elapsed_ns for trial in trials)
        block_ns = min(max(start_up_ns / _BLOCKS_IN_START_UP, _SHORTEST_BLOCK_NS), _LONGEST_BLOCK_NS)
        # One step is a poor guide to the next hundred, so short ones are timed again.
        if (more := int(min(block_ns / 4 / step_ns, (self._limits.steps - trials[0].steps) / 8))) > 1:
            step_ns = max(self._advance(trials, trials[0].steps + more)) / more
        starved = self._settle(trials)
        begins, is_queued = trials[0].steps, trials[0].facts.on_gpu and step_ns < _LONGEST_BLOCK_NS / 2
        length = max(round(block_ns / step_ns), _FEWEST_STEPS_ON_GPU if is_queued else 1)
        blocks = max(round(_BLOCKS * block_ns / (length * step_ns)), _FEWEST_BLOCKS)
        fewest = _FEWEST_BLOCKS
        # A worker's wait for storage goes on while it is paused. That matters if the job waits for the workers.
        if (longer := int(min(2 * starved, _LONGEST_STARVED_BLOCK_NS / step_ns))) > length:
            length, blocks, fewest = longer, max(length * blocks // longer, 2), 1
        if length * blocks > (left := self._limits.steps - begins):
            length = max(min(length, int(left // fewest)), 1)
        return _Schedule(begins, length, blocks)

    def _settle(self, trials: Sequence[Trial]) -> int:
        """Use up the batches that workers made during the warm-up, which would flatter a loader that cannot keep up.

        Return how many batches such a loader may make ahead, or 0 if there is none.
        """

        def queues() -> list[Prefetch]:
            return [one.prefetch for trial in trials for one in trial.progress]

        most = max(queue.most for queue in queues())
        for count in [2] + [most // 2 + 1] * _MOST_SETTLING if most else ():
            before = queues()
            self._advance(trials, int(min(trials[0].steps + count, self._limits.steps / 2)))
            is_steady = (
                now.ready + 1 >= (now.most if count == 2 else then.ready) or not now.ready
                for then, now in zip(before, queues(), strict=True)
            )
            if all(is_steady):
                break
        return max((queue.most for queue in queues() if 2 * queue.ready < queue.most), default=0)

    def _advance(self, trials: Sequence[Trial], until: int) -> list[int]:
        """Give each a turn, the first side first, and return their times."""
        times = []
        for trial in (trial for trial in trials if trial.steps < until):
            times.append(self._turn(trial, until))
            if trial.side is self._sides[0]:
                self._times[until] = times[-1]
        return times or [0]

    def _turn(self, trial: Trial, until: int) -> int:
        is_trusted, is_warming_up = _is_among(trial.side, self._trusted), until <= _COMPILED_WARM_UP_STEPS
        patience = max(_TIMES_SLOWER * self._times.get(until, math.inf) / 1e9, _LEAST_PATIENCE_SECONDS)
        # Its steps may be over, with a long evaluation after them. If the first side got further, it is only slow.
        may_be_over = trial.side is self._sides[0] or until not in self._times
        if is_trusted and may_be_over and not is_warming_up:
            patience = max(
                _TIMES_SLOWER * trial.last_step_ns * (until - trial.steps) / 1e9, 3 * _LEAST_PATIENCE_SECONDS
            )
        elif is_trusted:
            patience = math.inf
        elif self._compiles and is_warming_up:
            patience = max(patience, _COMPILING_SHARE * self._workspace.seconds_left)
        try:
            return trial.advance(until, patience)
        except HangError:
            if is_trusted:
                raise OutOfStepsError(trial.side, trial.steps) from None
            raise
        except OutOfStepsError as error:
            if is_trusted:
                raise
            raise TrialError(trial.side, f"it ended after {error.steps} steps, which the original did not") from None


def _needs_more(blocks: list[list[int]], start_up_ns: int) -> bool:
    """Where steps vary much, more blocks cut the noise more cheaply than more rounds, until they cost as much."""
    if len(blocks[0]) < 2 or sum(map(sum, blocks)) > _MOST_FOR_NOISE * start_up_ns:
        return False
    spread = statistics.stdev(math.log(second / first) for first, second in blocks)
    return spread / math.sqrt(len(blocks)) > _WANTED_ERROR


def _is_among(side: Side, sides: Sequence[Side]) -> bool:
    """Two sides may be equal, as when a command is measured against itself."""
    return any(side is one for one in sides)
