"""What must be known of a whole rank before the graph of any of its parts is built."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from kprof_trace.analysis import stalls
from kprof_trace.analysis.compare import series
from kprof_trace.analysis.explain.graph import outliers
from kprof_trace.analysis.explain.graph.last_moment import LastMoment
from kprof_trace.analysis.explain.graph.machine import Machine, readings_in
from kprof_trace.knowledge import blocking, operators, runtimes
from kprof_trace.model import intervals, recorder_spans
from kprof_trace.model.columns import FOREVER, Column, Mask, Rows, Times, distinct
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.tables import Step
from kprof_trace.model.timeline import Rank
from kprof_trace.passes.enrich import batches, inferred_steps
from kprof_trace.passes.enrich.steps import step_at

_LAST_EARLY_STEP = 3  # a trace that begins with a later step was cut from the middle of a job
_TRAINING = Trait.BACKWARD | Trait.OPTIMIZER_STEP
_NOT_THE_JOB = Trait.PROFILER_STALL | Trait.AWAITS_REQUESTS
_AT_WORK_NS = 250_000_000  # a job whose last operator began this shortly before its dump is not stuck
_SLOW_READ_NS, _READING_SHARE = 500_000, 0.2
_COMPUTES_NS = 1_000_000  # a matrix product that returns no sooner than this was not merely launched


class Recurrence(Enum):
    """How something that should happen once is spread over the steps."""

    EARLY = auto()  # it is over within the first quarter of them
    SPORADIC = auto()
    CONTINUAL = auto()


@dataclass(frozen=True)
class Survey:
    warm_up_end: int  # on the host, or -FOREVER
    steady_end: int  # the start of the step that it died in, which stops short or waits for a dead rank; or FOREVER
    start_up: Recurrence  # of imports and module loading
    compilation: Recurrence
    captures_settle: bool  # the steps show that its captures of CUDA graphs come to an end
    lacks_gpu: bool  # it uses a GPU whose work is not in the trace
    gpu_times_steps: bool  # its kernels are not in the trace, but a flight recorder has timed its steps there
    trains: bool
    serves: bool
    steps_are_batches: bool
    ends_suddenly: bool  # it was dumped, killed or interrupted
    last_moment: LastMoment | None
    last_step: Step | None
    usual_step_ns: int  # the median after any warm-up, or 0
    longest_step_ns: int
    outliers: outliers.Outliers | None
    was_saved_as_slow: bool
    machine: Machine

    @classmethod
    def of(cls, rank: Rank, parts: Iterable[Part], notes: Diagnostics, was_saved_as_slow: bool) -> Survey:
        tally, readings, moment = _Tally(), [], None
        for part in parts:
            tally.add(part)
            readings += readings_in(part)
            moment = LastMoment.of(part, rank.number or 0) or moment
        first = tally.steps[0].number if tally.steps else 0
        is_cut = first > _LAST_EARLY_STEP and (rank.producer.is_live or notes.count(Reason.CUT_BY_SELECTION) > 0)
        compilation = tally.recurrence(Trait.COMPILING)
        warm_up_end, last_step = -FOREVER if is_cut else tally.warm_up_end(), tally.last_step
        steps, times = tally.like_steps(warm_up_end)
        is_at_work = moment and moment.runs_on and moment.time - tally.last_call < _AT_WORK_NS
        unfinished = (
            Step(last_step.number + 1, last_step.end, moment.time) if moment and is_at_work and last_step else None
        )
        return cls(
            warm_up_end=warm_up_end,
            steady_end=last_step.end if last_step and moment and moment.death else FOREVER,
            start_up=tally.recurrence(Trait.START_UP),
            compilation=Recurrence.SPORADIC if is_cut and compilation is Recurrence.EARLY else compilation,
            captures_settle=tally.captures_settle(),
            lacks_gpu=not tally.has_device_work and tally.uses_gpu(rank, notes),
            gpu_times_steps=not tally.has_device_work and notes.count(Reason.DEVICE_WORK_NOT_KEPT) > 0,
            trains=bool(tally.traits & _TRAINING),
            serves=bool(tally.traits & Trait.SERVES),
            ends_suddenly=moment is not None or bool(tally.traits & Trait.LEFT_OPEN),
            steps_are_batches=tally.are_batches,
            last_moment=moment,
            last_step=last_step,
            usual_step_ns=round(np.median(times)) if steps else 0,
            longest_step_ns=round(times.max(initial=0)),
            outliers=outliers.find(steps, times, unfinished, was_saved_as_slow),
            was_saved_as_slow=was_saved_as_slow,
            machine=Machine.of(readings),
        )


class _Tally:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.traits, self.has_device_work = 0, False
        self._first, self._last, self._are_inferred = FOREVER, -FOREVER, False
        self._covered: dict[Trait, list[Times]] = {}  # the time in each step
        self._working: list[Times] = []  # likewise, with the time before the part's first step in front
        self.are_batches, self.last_call = False, 0
        self.last_step: Step | None = None
        self._prefills: set[int] = set()  # the numbers of the steps that are batches with a prompt in them
        self._slowed: set[int] = set()  # and of those beside which the recording converted a part
        self._capturing: set[int] = set()  # the numbers of the steps that build a CUDA graph
        self._before_ns = 0  # the job's time before its first step
        self._slow_reads_ns, self._names_gpu, self._names_cpu = 0, False, False

    def add(self, part: Part) -> None:
        events, steps = part.events, [step for step in part.steps if not step.cut_short]
        if not len(events):
            return
        self._first, self._last = min(self._first, int(events.start.min())), max(self._last, int(events.end.max()))
        self.traits |= int(np.bitwise_or.reduce(events.traits))
        self.has_device_work |= bool(events.are(Kind.DEVICE_WORK).any())
        self.last_step = part.steps[-1] if part.steps else self.last_step
        if part.pool.find(Field.RUNS_ON) >= 0:
            self.last_call = int(events.start[part.rows(Kind.OPERATOR)].max(initial=0))
        if not self.has_device_work:
            self._look_for_gpu(part)
        if steps:
            self._add_steps(part, steps)

    def _add_steps(self, part: Part, steps: list[Step]) -> None:
        def covered(chosen: Mask | Rows, start: Times, end: Times) -> Times:
            return intervals.time_covered(part.events.start[chosen], part.events.end[chosen], start, end)

        start, end = np.array([step.start for step in steps]), np.array([step.end for step in steps])
        for trait in (_NOT_THE_JOB, Trait.START_UP, Trait.COMPILING):
            self._covered.setdefault(trait, []).append(covered(part.events.have(trait), start, end))
        if not self.steps:
            start, end = np.append(self._first, start), np.append(start[0], end)
            self._before_ns = int(end[0] - start[0] - covered(part.events.have(_NOT_THE_JOB), start[:1], end[:1])[0])
        self._working.append(covered(part.work.row, start, end))
        builds = part.named(part.rows(Kind.RUNTIME), runtimes.BUILDS_GRAPH.match)
        self._capturing |= {steps[one].number for one in step_at(steps, part.events.start[builds]) if one >= 0}
        self._slowed.update(step.number for step in itertools.compress(part.steps, recorder_spans.slowed_steps(part)))
        self._are_inferred |= inferred_steps.are_inferred(part)
        if batches.are_steps(part):
            self.are_batches = True
            self._prefills.update(part.step_numbers(part.batches.row[part.batches.prefill_tokens != 0]).tolist())
        self.steps += steps

    def warm_up_end(self) -> int:
        """Find the slow steps at the start by the rule that `compare` uses, or else a long wait for the first step."""
        if len(self.steps) < 2:
            return -FOREVER
        times = self._own_times()
        is_prefill = np.array([step.number in self._prefills for step in self.steps])  # and so long by nature
        count = series.warm_up_length(np.where(is_prefill, np.minimum(times, np.median(times)), times))
        working = np.concatenate(self._working)
        # A later stall hides a warm-up from that rule, but not one that is known to hold imports or compilation.
        starting = self._time_in(Trait.START_UP) + self._time_in(Trait.COMPILING)
        is_starting = (times > stalls.threshold(times.tolist())) & (4 * starting > times)
        if Recurrence.CONTINUAL not in map(self.recurrence, (Trait.START_UP, Trait.COMPILING)):
            count = max(count, int(is_starting.argmin()))
        elif starting[:count].any() and not starting[0] > stalls.threshold(starting[1:].tolist()):
            count = 0
        usual, before = times[count:].max(), self._before_ns
        if not count and before < stalls.MILD_FACTOR * usual:
            return -FOREVER
        # In inference the start may be other real work, as a prefill comes before decoding.
        may_differ = self._are_inferred or (self.has_device_work and not self.traits & _TRAINING)
        is_work = 2 * (working[: count + 1].sum() - count * usual) > before + (times[:count] - usual).sum()
        return -FOREVER if may_differ and is_work else self.steps[count].start

    def like_steps(self, warm_up_end: int) -> tuple[list[Step], Column]:
        """Return the steady steps that should take as long as each other, and the job's own time in each."""
        unlike = self._prefills | self._slowed
        is_like = [step.start >= warm_up_end and step.number not in unlike for step in self.steps]
        return list(itertools.compress(self.steps, is_like)), self._own_times()[np.array(is_like, bool)]

    def recurrence(self, trait: Trait) -> Recurrence:
        found, count = np.flatnonzero(self._time_in(trait)), len(self.steps)
        if len(found) >= 3 and 2 * found[-1] >= count:
            return Recurrence.CONTINUAL
        return Recurrence.EARLY if count and 4 * (found.max(initial=-1) + 1) <= count else Recurrence.SPORADIC

    def captures_settle(self) -> bool:
        """torch.compile runs a graph eagerly at first, and captures it in one of the next steps."""
        numbers, found = [step.number for step in self.steps], sorted(self._capturing)
        goes_on = len(found) > 1 and found[-1] >= np.median(numbers)
        return len(numbers) > 1 and not (goes_on and (len(found) >= 3 or found[0] > _LAST_EARLY_STEP))

    def uses_gpu(self, rank: Rank, notes: Diagnostics) -> bool:
        """A job on a machine with a GPU is taken to use it, unless its operators are seen to compute on the CPU."""
        if self._names_gpu or self._slow_reads_ns > _READING_SHARE * (self._last - self._first):
            return True
        is_noted = notes.count(Reason.NO_DEVICE_RECORDS) or notes.count(Reason.DEVICE_WORK_NOT_KEPT)
        return bool(is_noted) and (not self._names_cpu or self.traits & Trait.STARTS_WORK != 0 or rank.producer.is_live)

    def _own_times(self) -> Column:
        times = np.array([step.time for step in self.steps], float)
        return np.asarray(np.maximum(times - self._time_in(_NOT_THE_JOB), 0))

    def _time_in(self, trait: Trait) -> Column:
        return np.concatenate(self._covered.get(trait, [np.zeros(0)]))

    def _look_for_gpu(self, part: Part) -> None:
        rows = part.lacking(Trait.IMPLAUSIBLE, part.rows(Kind.OPERATOR))
        names, duration = list(map(part.pool.text, distinct(part.events.name[rows]))), part.events.duration
        self._names_gpu |= any(map(operators.is_for_gpu, names))
        long = part.named(rows[duration[rows] > _COMPUTES_NS], operators.is_product)
        self._names_cpu |= any(map(operators.is_for_cpu, names)) or len(long) > 1
        reads = part.outermost(part.named(rows[duration[rows] > _SLOW_READ_NS], blocking.reads_a_value))
        self._slow_reads_ns += int(duration[reads].sum())
