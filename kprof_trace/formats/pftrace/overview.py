"""The rows that Perfetto shows before anything is expanded: the steps, and what each rank or device is doing.

They are drawn anew for each file and never read back, so they are in no table and no figure.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from kprof_trace.formats.pftrace.track_tree import RankSlot
from kprof_trace.knowledge.blocking import Waits, what_it_waits_for
from kprof_trace.model import activity, training
from kprof_trace.model.activity import Activity, ActivityIntervals
from kprof_trace.model.args import Arg
from kprof_trace.model.columns import Amounts, Mask, Rows, Times, marked, run_starts
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part, concat
from kprof_trace.model.tables import Events, Step
from kprof_trace.model.tracks import Role, Track, device_track
from kprof_trace.model.training import Pass

_MAX_EXACT = 2000  # slices in a row. Drawing every gap between kernels would triple their number
_CELLS = 400
# In order of precedence. Perfetto takes a slice's colour from its name, and these differ.
_NAMES = (
    "loading input",
    "waiting for the GPU",
    "running operators",
    "backward",
    "forward",
    "compute",  # from here on, one for each `Activity` but the last
    "communication",
    "waiting for ranks",
    "copy",
    "Idle: loading input",
    "between steps",  # of runs that are lined up. It is left blank
    "Idle",
)
_LOADING, _BLOCKED, _OPERATORS, _BACKWARD, _FORWARD, _COMPUTE = range(6)
_STARVED, _BETWEEN_STEPS, _IDLE = range(_COMPUTE + Activity.IDLE, len(_NAMES))
_STEPS = "All steps"  # so that it sorts first
_OF_RANK = Track("", "", Role.OVERVIEW)


class Overview:
    """One rank's rows. Here an interval's activity is an index into the names."""

    def __init__(self, slot: RankSlot) -> None:
        self._slot = slot
        self._found: dict[Track, list[ActivityIntervals]] = defaultdict(list)
        self._steps: list[Step] = []
        self._outermost: list[tuple[int, int, str]] = []  # for the rank's own row, if it has no operators
        self._launches_only = False  # the rank's own row shows its CPU, since its devices have theirs
        self._drawn_until: dict[Track, int] = {}

    def add(self, part: Part) -> None:
        self._steps += part.steps if self._slot.index == 0 else ()
        work, (devices, device_of_track) = training.passes(part), part.device_numbers()
        if not self._slot.splits_devices:
            self._found[_OF_RANK] += self._of_work(part, work, None)
            return
        self._launches_only |= part.uses_accelerator
        self._found[_OF_RANK] += (
            _of_cpu(part) if part.uses_accelerator else self._of_work(part, work, device_of_track < 0)
        )
        if not self._found[_OF_RANK]:
            self._outermost += _of_busiest_thread(part)
        for number, device in enumerate(devices):
            found = self._of_work(part, work, device_of_track == number)
            self._found[device_track(device, device, Role.OVERVIEW)] += found

    def take(self) -> Part | None:
        """Draw what was added since the last call."""
        rows = [self._row(track, found) for track, found in self._found.items() if found]
        if self._outermost and not self._found[_OF_RANK]:
            starts, ends, names = map(list, zip(*sorted(self._outermost), strict=True))
            rows.append(self._slices(_OF_RANK, np.array(starts), np.array(ends), names))
        if steps := sorted(self._steps, key=lambda step: step.start):
            start, end, done_start, done_end = np.array([(step.start, step.end, *step.span) for step in steps]).T
            # Digits do not change a slice's colour, and a space does, so that neighbours can be told apart.
            names = [f"step {step.number}{' ' * (step.number % 2)}" for step in steps]
            rows.append(self._slices(Track(_STEPS, _STEPS, Role.OVERVIEW), done_start, done_end, names))
            rows.append(self._slices(Track(_STEPS, "on the CPU", Role.OVERVIEW), start, end, names))
        self._found, self._steps, self._outermost = defaultdict(list), [], []
        drawn = replace(concat(rows), is_enriched=True) if rows else None
        return drawn if drawn and len(drawn.events) else None

    def _of_work(self, part: Part, work: training.Computing, tracks: Mask | None) -> list[ActivityIntervals]:
        found = activity.of_part(part, tracks)
        if not len(found):
            return []
        work = work if tracks is None else work.take(tracks[part.events.track[work.row]])
        passes = _intervals(part, work.row, np.where(work.of_pass == Pass.BACKWARD, _BACKWARD, _FORWARD))
        loading = _intervals(part, _loading(part), _STARVED if part.uses_accelerator else _LOADING)
        if part.uses_accelerator:
            start, end = (np.clip(times, found.start[0], found.end[-1]) for times in (loading.start, loading.end))
            loading = replace(loading, start=start, end=end)
        named = np.where(found.activity == Activity.IDLE, _IDLE, found.activity + _COMPUTE)
        layers = [passes, loading, ActivityIntervals.of(found.start, found.end, named)]
        if self._slot.are_steps_lined_up:
            ends = [step.span[1] for step in part.steps[:-1]]
            starts = [step.span[0] for step in part.steps[1:]]
            layers.append(ActivityIntervals.of(ends, starts, _BETWEEN_STEPS))
        return [_flattened(layers)]

    def _row(self, track: Track, found: list[ActivityIntervals]) -> Part:
        exact = found[0] if len(found) == 1 else _flattened(found)
        shown, counts = _coarsened(exact) if len(exact) > _MAX_EXACT else (exact, np.zeros(len(exact), np.int64))
        names = [*_NAMES[:-1], "outside operators"] if self._launches_only and track == _OF_RANK else _NAMES
        is_shown = shown.activity != _BETWEEN_STEPS
        shown, counts = shown.take(is_shown), counts[is_shown]
        return self._slices(track, shown.start, shown.end, [names[doing] for doing in shown.activity], counts)

    def _slices(self, track: Track, start: Times, end: Times, names: list[str], counts: Amounts | None = None) -> Part:
        """Make a row in which no slice overlaps an earlier one, since only a root's own lane shows."""
        part = Part(tracks=(track,))
        reached = np.maximum.accumulate(np.append(self._drawn_until.get(track, 0), end).astype(np.int64))
        start, self._drawn_until[track] = np.maximum(start, reached[:-1]), int(reached[-1])
        ids = np.array(list(map(part.pool.intern, names)), np.uint32)
        part = replace(part, events=Events.of(start, end, ids, part.pool.intern("overview")))
        if counts is not None:
            part = part.with_args(np.arange(len(start)), {"gathered from": Arg.of(counts, counts > 0)})
        return part.take(np.flatnonzero(end > start))


def _of_cpu(part: Part) -> list[ActivityIntervals]:
    """Return what the threads that launch a device's work are doing."""
    events, calls = part.events, part.rows(Kind.RUNTIME)
    launching = marked(events.track[part.launches.call], len(part.tracks))
    running = part.rows(Kind.OPERATOR | Kind.RUNTIME)
    blocked = part.named(calls, lambda name: what_it_waits_for(name) not in (Waits.NOTHING, Waits.STREAM_ON_EVENT))
    # A copy to pageable memory returns only when it is done, whatever its call is named.
    copies = part.launches.take(events.are(Kind.COPY, part.launches.row))
    blocked = np.append(blocked, copies.call[events.end[copies.row] <= events.end[copies.call]])
    running, blocked = (rows[launching[events.track[rows]] | ~launching.any()] for rows in (running, blocked))
    layers = zip((_loading(part), blocked, running), (_LOADING, _BLOCKED, _OPERATORS), strict=True)
    found = _flattened([_intervals(part, rows, doing) for rows, doing in layers])
    return [found] if len(found) else []


def _of_busiest_thread(part: Part) -> list[tuple[int, int, str]]:
    """Return the longest outermost slices of the thread that has most. Their names differ, so no query counts both."""
    events, rows = part.events, part.lacking(Trait.STEP | Trait.ASIDE, part.rows(Kind.RANGE | Kind.OTHER))
    rows = rows[part.map_tracks(lambda track: track.role == Role.THREAD, bool)[events.track[rows]]]
    if not len(rows):
        return []
    rows = part.outermost(rows[events.track[rows] == np.bincount(events.track[rows]).argmax()])
    rows = rows[np.argsort(events.start[rows] - events.end[rows], kind="stable")[:_CELLS]]
    return [(int(events.start[row]), int(events.end[row]), f"in {part.name(row)}") for row in rows.tolist()]


def _loading(part: Part) -> Rows:
    """Return the ranges in which the job waits for a batch, and not those in which a worker prepares one."""
    events, ranges = part.events, part.rows(Kind.RANGE | Kind.OPERATOR)
    rows = part.having(Trait.LOADS_INPUT | Trait.DATALOADER, ranges)
    leading = np.append(part.having(Trait.STEP | Trait.OPTIMIZER_STEP, ranges), part.launches.call)
    is_own = marked(events.track[leading], len(part.tracks))[events.track[rows]]
    return rows[is_own | events.have(Trait.FROM_WORKERS, rows)]


def _intervals(part: Part, rows: Rows, doing: int | Amounts) -> ActivityIntervals:
    return ActivityIntervals.of(part.events.start[rows], part.events.end[rows], doing)


def _flattened(found: list[ActivityIntervals]) -> ActivityIntervals:
    return activity.flattened(ActivityIntervals.concat(found), _IDLE)


def _coarsened(exact: ActivityIntervals) -> tuple[ActivityIntervals, Amounts]:
    """Group the intervals by activity within each short cell of time. Totals stay exact, and long ones stay put.

    Returns the slices, and how many intervals each stands for, or 0 for one that is unchanged.
    """
    cell_ns = (exact.end[-1] - exact.start[0]) // _CELLS + 1
    length = exact.end - exact.start
    is_long = length >= cell_ns
    cell = np.cumsum(run_starts((exact.start - exact.start[0]) // cell_ns) | is_long | np.roll(is_long, 1))
    order = np.lexsort((exact.activity, cell))
    firsts = np.flatnonzero(run_starts(cell[order] * len(_NAMES) + exact.activity[order]))
    summed = np.add.reduceat(length[order], firsts)
    end = exact.start[0] + np.cumsum(summed)
    counts = np.diff(firsts, append=len(order)) * ~is_long[order[firsts]]
    return ActivityIntervals.of(end - summed, end, exact.activity[order[firsts]]), counts
