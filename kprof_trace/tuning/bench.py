"""`kprof bench`: measures two commands until the verdict is clear, or the budget ends."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from kprof_trace.analysis.trials import gate
from kprof_trace.analysis.trials.rows import Benchmark, RoundRow
from kprof_trace.errors import TraceError
from kprof_trace.tuning import commands
from kprof_trace.tuning.duel import Duel, Limits
from kprof_trace.tuning.trial import OutOfStepsError, OutOfTimeError, SeveralProgramsError, Side, Trial, TrialError
from kprof_trace.tuning.workspace import Workspace
from kprof_trace.util.text import duration


class Bench:
    def __init__(self, workspace: Workspace, sides: tuple[Side, Side], tell: Callable[[str], None]) -> None:
        self._workspace, self._sides, self._tell = workspace, sides, tell
        self._limits, self._rounds = Limits(), list[RoundRow]()
        self._step: str | None = None

    def run(self, titles: tuple[str, str], threshold: float | None, strict: bool) -> Benchmark:
        cut_short = None
        try:
            for row in self._play():
                self._rounds.append(row)
                change = f"{row.after_ns / row.before_ns - 1:+.1%}"
                self._tell(f"Round {row.round}: {duration(row.before_ns)} against {duration(row.after_ns)} ({change})")
                if gate.is_clear(gate.interval_of(self._rounds), threshold):
                    break
        except OutOfTimeError:
            cut_short = "budget"
        except KeyboardInterrupt:
            if not self._rounds:
                raise
            cut_short = "interrupted"
        if not self._rounds:
            raise TraceError("the budget ended before the first round did; give a larger --budget")
        interval = gate.interval_of(self._rounds)
        low, high = (100 * (end - 1) if interval.is_known else None for end in (interval.low, interval.high))
        judged = gate.judge(self._rounds, "step" if self._step else "wall", threshold, strict)
        takes_turns = bool(self._step) and self._limits.takes_turns
        return Benchmark(*titles, self._step, takes_turns, low, high, cut_short, judged, self._rounds)

    def _name_of(self, side: Side) -> str:
        return "B" if side is self._sides[1] else "A"

    def _play(self) -> Iterator[RoundRow]:
        try:
            if not any(commands.has_later_script(side.command[-1]) for side in self._sides):
                yield from self._by_steps()
            else:
                self._tell("A command runs several scripts, so each is timed whole")
            self._rounds, self._step = [], None
            yield from self._whole()
        except TrialError as error:
            raise TrialError(error.side, f"command {self._name_of(error.side)} failed: {error}", error.output) from None

    def _by_steps(self) -> Iterator[RoundRow]:
        """This ends only if the commands turn out to have no steps that can be compared."""
        duel = Duel(self._workspace, self._sides, self._limits, trusts=2, compiles=False)
        try:
            while True:
                played = duel.play()
                ends = [run.facts.step_end for run in (played.first, played.second)]
                if ends[0] != ends[1]:
                    self._tell(f"The commands' steps are not alike ({ends[0]} and {ends[1]}), so each is timed whole")
                    break
                self._step = ends[0]
                yield RoundRow(len(duel.rounds), played.steps, round(played.first_ns), round(played.second_ns))
        except OutOfStepsError as error:
            if self._sides[0].step_on:
                raise TraceError(
                    f"--step-on: {self._sides[0].step_on!r} ended under two steps in one command"
                ) from None
            why = "runs several programs with steps" if isinstance(error, SeveralProgramsError) else "has no steps"
            self._tell(f"Command {self._name_of(error.side)} {why}, so each is timed whole")

    def _whole(self) -> Iterator[RoundRow]:
        while True:
            times = {}
            for place in (1, 0) if len(self._rounds) % 2 else (0, 1):
                with Trial(self._workspace, self._sides[place], runs_whole=True) as trial:
                    times[place] = trial.finish()
            yield RoundRow(len(self._rounds) + 1, 0, times[0], times[1])
