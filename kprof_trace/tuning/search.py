"""`kprof tune`: tries each fix against the best so far, and then measures those that it kept against the original."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable

from kprof_trace.analysis.trials import intervals
from kprof_trace.analysis.trials.rows import CodeRow, FixRow, Status, Tuning
from kprof_trace.api.trace import Trace
from kprof_trace.tuning import edits, probe
from kprof_trace.tuning.candidates import Candidate, Candidates
from kprof_trace.tuning.checking import Checker
from kprof_trace.tuning.duel import Duel, Limits, Round
from kprof_trace.tuning.edits import Edit
from kprof_trace.tuning.fixes import FIXES
from kprof_trace.tuning.protocol import Settings
from kprof_trace.tuning.trial import OutOfStepsError, OutOfTimeError, Side, TrialError
from kprof_trace.tuning.workspace import Workspace
from kprof_trace.util.text import duration

_LEAST_GAIN = 0.02  # that is worth an edit
_SLOWER, _FAR_SLOWER = 1.03, 1.25
_FOR_REPEATED_LOOKS = 1.25  # times the margin of one look
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 8
_FINAL_ROUNDS, _FINAL_ROUNDS_IF_CLOSE, _CLOSE = 5, 8, 0.8
_NO_TIME = "the budget ran out"


class Search:
    def __init__(
        self,
        workspace: Workspace,
        original: Side,
        wanted: Settings | None,
        lower_precision: bool,
        tell: Callable[[str], None],
    ) -> None:
        self._workspace, self._original, self._lower_precision, self._tell = workspace, original, lower_precision, tell
        self._candidates, self._limits = Candidates(wanted), Limits()
        self._rows: dict[str, FixRow] = {}
        self._kept: Settings = {}
        self._edits: dict[str, list[Edit]] = {}
        self._probes: list[probe.Probe] = []
        self._baseline_ns: list[float] = []
        self._ratio = 1.0  # of the best step so far to the original's, as the trials had it
        self._round_seconds = 0.0
        self._final: Duel | None = None
        self._cut_short: str | None = None

    @property
    def edits(self) -> list[Edit]:
        return [edit for name in FIXES if name in self._kept for edit in self._edits.get(name, ())]

    @property
    def traces(self) -> dict[str, Trace]:
        found = {"before": self._probes[0].trace, "after": self._probes[-1].trace if self._is_explained else None}
        return {name: trace for name, trace in found.items() if trace and (name == "before" or self._kept)}

    def begin(self) -> None:
        """Record the original. What goes wrong here is the job's own doing, and is raised."""
        self._tell("Recording the job")
        self._explain()
        self._checker = Checker(self._workspace, self._original, self._probes[0].facts)
        self._checker.add_original(self._probes[0].values)

    def run(self) -> None:
        try:
            while candidate := self._candidates.take(self._probes[-1], self._kept):
                self._consider(candidate)
            self._workspace.reserved_seconds = 0
            if self._kept:
                self._confirm()
        except KeyboardInterrupt:
            self._cut_short = "interrupted"

    def _explain(self) -> None:
        folder = self._workspace.scratch / f"trace{len(self._probes)}-{len(self._rows)}"
        self._probes.append(probe.explained(self._workspace, self._side(self._kept), self._limits, folder))
        self._is_explained = True

    def _side(self, fixes: Settings) -> Side:
        return self._original._replace(fixes=dict(fixes))

    def _duel(self, first: Settings, second: Settings, trusts: int) -> Duel:
        compiles = any(FIXES[name].compiles for name in (*first, *second))
        return Duel(
            self._workspace, (self._side(first), self._side(second)), self._limits, trusts=trusts, compiles=compiles
        )

    def _consider(self, candidate: Candidate) -> None:
        fix, earlier = candidate.fix, self._rows.get(candidate.fix.id)
        if earlier and earlier.status not in (Status.KEPT, Status.NO_GAIN):
            return
        row = FixRow(
            fix.id, fix.title, Status.NOT_TRIED, candidate.number, "it was interrupted", candidate.predicted_ns
        )
        self._rows.setdefault(fix.id, row)
        if fix.lowers_precision and not self._lower_precision:
            row.reason = "it lowers the precision, so it needs --lower-precision"
            if candidate.share is None and not self._candidates.is_named(fix):
                del self._rows[fix.id]
            return
        if fix.needs_gpu and not self._probes[0].facts.on_gpu:
            row.reason = "the job uses no GPU"
            return
        fixes = {name: number for name, number in self._kept.items() if name not in fix.replaces}
        fixes[fix.id] = candidate.number
        # The final rounds must still fit afterwards.
        self._workspace.reserved_seconds = (_FEWEST_ROUNDS + 1) * self._round_seconds
        duel = self._duel(self._kept, fixes, trusts=1)
        try:
            if self._workspace.seconds_left < _FEWEST_ROUNDS * self._round_seconds:
                raise OutOfTimeError
            self._tell(f"Trying {fix.id}" + (f"={candidate.number}" if candidate.number else ""))
            self._try(duel, row, fixes)
        except OutOfTimeError:
            row.status, self._cut_short = Status.NOT_TRIED, "budget"
            row.reason = "the budget ran out before its trial was complete" if duel.rounds else _NO_TIME
        except TrialError as error:
            row.status, row.reason = Status.FAILED, str(error)
        except OutOfStepsError:
            row.status, row.reason = Status.FAILED, "the job ran out of steps sooner than before"
        if row.reason != _NO_TIME:
            self._tell(f"  {row.status}: {row.reason or _change(duel.rounds)}")
        if row.status == Status.KEPT:
            self._keep(duel, row, earlier, fixes)
        elif earlier and earlier.status != Status.KEPT and row.status != Status.NOT_TRIED:
            self._rows[fix.id] = row

    def _try(self, duel: Duel, row: FixRow, fixes: Settings) -> None:
        status = None
        while status is None:
            played = duel.play()
            if not self._kept:
                self._checker.add_original(played.first.values)
                self._baseline_ns.append(played.first_ns)
            if row.id not in played.second.edits:
                row.reason = FIXES[row.id].does_nothing
                return
            if not FIXES[row.id].compiles:
                self._round_seconds = played.seconds
            _fill_in(row, duel.rounds)
            status = _verdict(duel.ratios)
        if status == Status.KEPT:
            check = self._checker.check(played.second.values, fixes)
            row.loss_error = check.error if check.error is None or math.isfinite(check.error) else None
            row.allowed_error, row.judged_by = check.allowed, check.judged_by
            status = status if check.holds else Status.CHANGES_RESULTS
        row.status, row.reason = status, None

    def _keep(self, duel: Duel, row: FixRow, earlier: FixRow | None, fixes: Settings) -> None:
        for name in self._kept.keys() - fixes.keys():
            self._rows[name].status, self._rows[name].reason = Status.NO_GAIN, f"{row.id} is faster"
        if earlier and row.id in self._kept:  # with a larger number
            row.saving_ns = (earlier.saving_ns or 0) + (row.saving_ns or 0)
            row.peak_memory_change_bytes = (earlier.peak_memory_change_bytes or 0) + (row.peak_memory_change_bytes or 0)
            row.before_ns, row.predicted_ns = earlier.before_ns, earlier.predicted_ns
        self._rows[row.id], self._kept, self._edits = row, fixes, duel.rounds[-1].second.edits
        self._ratio *= statistics.geometric_mean(duel.ratios)
        self._round_seconds, self._is_explained = duel.rounds[-1].seconds, False
        self._workspace.reserved_seconds = (_FEWEST_ROUNDS + 1) * self._round_seconds
        try:
            self._tell("Recording the job again")
            self._explain()
        except (OutOfTimeError, OutOfStepsError, TrialError) as error:
            self._tell(f"  {error if isinstance(error, TrialError) else _NO_TIME}, so the earlier findings stand")

    def _confirm(self) -> None:
        """The best of noisy trials is flattered, so the figure comes from rounds that had no part in the choice."""
        wanted = _FINAL_ROUNDS_IF_CLOSE if self._ratio > _CLOSE else _FINAL_ROUNDS
        self._tell("Measuring the kept fixes against the original")
        self._final = self._duel({}, self._kept, trusts=2)
        try:
            for _ in range(wanted):
                self._final.play()
                self._tell(f"  {_change(self._final.rounds[-1:])}")
        except (OutOfTimeError, OutOfStepsError):
            if len(self._final.rounds) < _FEWEST_ROUNDS:
                self._cut_short = "budget"
        except TrialError as error:
            self._drop_all(Status.FAILED, f"in the final measurement, {error}")
            return
        if len(self._final.rounds) < _FEWEST_ROUNDS:
            return
        interval = intervals.at_one_look(self._final.ratios)
        if interval.high >= 1 or interval.estimate > 1 - _LEAST_GAIN:
            self._drop_all(Status.NO_GAIN, f"the final measurement did not confirm it: {_change(self._final.rounds)}")

    def _drop_all(self, status: Status, reason: str) -> None:
        for name in self._kept:
            self._rows[name].status, self._rows[name].reason = status, reason
        self._kept, self._ratio, self._final = {}, 1.0, None
        self._probes, self._is_explained = self._probes[:1], True

    def result(self, command: str) -> Tuning:
        facts, rounds = self._probes[0].facts, self._final.rounds if self._final else []
        speedup = intervals.Interval(0, 1 / self._ratio, math.inf) if self._kept else intervals.Interval(1, 1, 1)
        if self._final and rounds:
            speedup = intervals.at_one_look(self._final.ratios).inverted()
        baseline = statistics.geometric_mean(
            [one.first_ns for one in rounds] or self._baseline_ns or [self._probes[0].step_ns]
        )
        order = list(Status)
        has_values = any(map(len, self._probes[0].values))
        return Tuning(
            command=command,
            step=facts.step_end,
            baseline_step_ns=round(baseline),
            tuned_step_ns=round(baseline / speedup.estimate),
            speedup=speedup.estimate,
            speedup_low=speedup.low if speedup.is_known else None,
            speedup_high=speedup.high if speedup.is_known else None,
            rounds=len(rounds),
            compared=("losses" if facts.trains else "outputs") if has_values else None,
            memory="GPU" if facts.on_gpu else "CPU",
            cut_short=self._cut_short,
            fixes=sorted(self._rows.values(), key=lambda row: order.index(Status(row.status))),
            edits=_code_rows(self.edits),
            findings=[
                one
                for one in (self._probes[-1].findings if self._is_explained else [])
                if one.kind != "trace" and not (one.fix in self._rows and self._rows[one.fix].rounds)
            ],
        )


def _verdict(ratios: list[float]) -> Status | None:
    """Giving up on a fix may be quick, since that claims nothing.

    These few looks keep a useless fix in under one trial of twenty, and the final measurement then checks again.
    """
    interval, count = intervals.at_one_look(ratios), len(ratios)
    is_clear = interval.estimate * (interval.high / interval.estimate) ** _FOR_REPEATED_LOOKS < 1
    if count >= _FEWEST_ROUNDS and is_clear and interval.estimate <= 1 - _LEAST_GAIN:
        return Status.KEPT
    if min(ratios) > (_SLOWER if count > 1 else _FAR_SLOWER):
        return Status.SLOWER
    return Status.NO_GAIN if count >= _MOST_ROUNDS or (count > 1 and interval.estimate > 1 - _LEAST_GAIN) else None


def _fill_in(row: FixRow, rounds: list[Round]) -> None:
    before, after = _steps_ns(rounds)
    row.before_ns, row.saving_ns, row.rounds = round(before), round(before - after), len(rounds)
    row.peak_memory_change_bytes = round(
        statistics.median(one.second.peak_memory - one.first.peak_memory for one in rounds)
    )
    row.edits = _code_rows(rounds[-1].second.edits[row.id])
    row.code = "\n".join(one.code for one in row.edits)
    if FIXES[row.id].compiles:  # later rounds find the compiled code in a cache
        row.start_up_ns = max(rounds[0].second.start_up_ns - rounds[0].first.start_up_ns, 0)
        row.pays_after_steps = math.ceil(row.start_up_ns / row.saving_ns) if row.saving_ns > 0 else None


def _code_rows(own: Iterable[Edit]) -> list[CodeRow]:
    return [CodeRow(one.place or None, one.code, one.is_new) for one in edits.snippets(own)]


def _steps_ns(rounds: list[Round]) -> tuple[float, float]:
    first, second = zip(*((one.first_ns, one.second_ns) for one in rounds), strict=True)
    return statistics.geometric_mean(first), statistics.geometric_mean(second)


def _change(rounds: list[Round]) -> str:
    before, after = _steps_ns(rounds)
    return f"{duration(before)} to {duration(after)} a step ({after / before - 1:+.1%})"
