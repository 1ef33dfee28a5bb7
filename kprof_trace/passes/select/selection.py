"""Cuts a timeline down to a selection, and counts what it leaves out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from kprof_trace.errors import TraceError
from kprof_trace.model import intervals
from kprof_trace.model.columns import FOREVER, Column, distinct
from kprof_trace.model.kinds import RENAMED_CATEGORIES, Kind
from kprof_trace.model.launches import find_launches, issue_times, step_indices
from kprof_trace.model.notes import Ledger
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.spans import Numbers, NumberSet, spell_runs
from kprof_trace.model.spool import Spool, freeze
from kprof_trace.model.timeline import Device, Rank, Timeline, held
from kprof_trace.passes.select import slimming
from kprof_trace.text import duration, listing, natural_order


@dataclass(frozen=True)
class Selection:
    steps: NumberSet | None = None
    window: tuple[int, int] | None = None
    ranks: NumberSet | None = None
    devices: frozenset[str] | None = None
    categories: frozenset[str] | None = None
    min_duration: int | None = None
    drop_args: bool = False
    short_names: bool = False
    pack_streams: bool = False

    @classmethod
    def of(
        cls,
        steps: Numbers | None = None,
        window: tuple[int | None, int | None] | None = None,
        ranks: Numbers | None = None,
        devices: Iterable[str | int] | str | int | None = None,
        categories: Iterable[str] | str | None = None,
        min_duration: int | None = None,
        *slim: bool,
    ) -> Selection:
        names = _texts(categories)
        return cls(
            None if steps is None else NumberSet.of(steps, "steps"),
            None if window is None else _bounds(*window),
            None if ranks is None else NumberSet.of(ranks, "ranks"),
            _texts(devices),
            names and names | {RENAMED_CATEGORIES.get(name, name) for name in names},
            None if min_duration is None else min(int(min_duration), FOREVER),
            *slim,
        )

    def has_device(self, device: Device) -> bool:
        """A device goes by its name, its title or its number."""
        number = device.name.replace(":", " ").rpartition(" ")[2]
        spellings = {text.casefold() for text in (device.name, device.title, device.name.replace(" ", ""), number)}
        return self.devices is None or any(wanted.casefold() in spellings for wanted in self.devices)

    def has_category(self, category: str) -> bool:
        return self.categories is None or not self.categories.isdisjoint([category, *category.split(",")])


def _texts(given: Iterable[str | int] | str | int | None) -> frozenset[str] | None:
    return None if given is None else frozenset(map(str, [given] if isinstance(given, str | int) else given))


def _bounds(start: int | None, end: int | None) -> tuple[int, int]:
    return min(max(int(start or 0), 0), FOREVER), FOREVER if end is None else min(max(int(end), 0), FOREVER)


@dataclass
class _Contents:
    """What a timeline holds, to tell a user whose selection matches nothing."""

    steps: set[int] = field(default_factory=set)
    devices: set[Device] = field(default_factory=set)
    categories: set[str] = field(default_factory=set)
    times: list[int] = field(default_factory=list)
    longest: int = 0

    def add(self, rank: Rank, part: Part) -> None:
        self.steps.update(step.number for step in part.steps)
        self.devices.update(rank.devices)
        self.categories.update(map(part.pool.text, distinct(part.events.category)))
        self.times += part.span() or ()
        self.longest = max(self.longest, int((part.events.end - part.events.start).max(initial=0)))


def select(timeline: Timeline, selection: Selection) -> Timeline:
    if selection == Selection():
        return timeline
    ledger, contents = Ledger(timeline.notes), _Contents()
    spool = Spool() if sum(len(rank.parts) for rank in timeline.ranks) > 1 else None
    ranks, kept = [], 0
    for rank in timeline.ranks:
        wanted = selection.ranks is None or (rank.number or 0) in selection.ranks
        sources = []
        for part in rank.load():
            cut = _cut(rank, part, selection) if wanted else Part()
            ledger.add(Reason.CUT_BY_SELECTION, _size(part) - _size(cut))
            kept += _size(cut)
            if wanted:
                contents.add(rank, part)
                cut = slimming.slim(cut, selection.drop_args, selection.short_names, selection.pack_streams, ledger)
                sources.append(spool.keep(freeze(cut)) if spool else held(cut))
        if wanted:
            ranks.append(replace(rank, parts=tuple(sources), devices=tuple(filter(selection.has_device, rank.devices))))
    if problem := _mismatch(timeline, selection, contents, bool(ranks), kept):
        raise TraceError(problem)
    return replace(timeline, ranks=tuple(ranks), notes=ledger.freeze())


def _size(part: Part) -> int:
    return len(part.events) + len(part.samples)


def _cut(rank: Rank, part: Part, selection: Selection) -> Part:
    events, samples = part.events, part.samples
    shown = part.map_tracks(lambda t: not t.on_device or selection.has_device(rank.device(t.group)), bool)
    keep, keep_samples, steps = shown[events.track], shown[samples.track], part.steps
    if selection.steps is not None:
        steps = tuple(step for step in steps if step.number in selection.steps)
        in_steps, samples_in_steps = _in_steps(replace(part, steps=steps))
        keep, keep_samples = keep & in_steps, keep_samples & samples_in_steps
    if selection.window is not None:
        first, last = selection.window
        keep &= (events.start < last) & ((events.end > first) | (events.start >= first))
        keep_samples &= (first <= samples.time) & (samples.time < last)
        steps = tuple(step for step in steps if step.start < last and step.end > first)
    if selection.categories is not None:
        keep &= part.map_texts(events.category, selection.has_category, bool)
        keep_samples &= selection.has_category("counter")
    if selection.min_duration is not None:
        keep &= events.end - events.start >= selection.min_duration
    return replace(part.take(np.flatnonzero(keep)), samples=samples.take(keep_samples), steps=steps)


def _in_steps(part: Part) -> tuple[Column, Column]:
    """Mark the events and samples that the part's steps own."""
    events, samples = part.events, part.samples
    keep = step_indices(part.steps, issue_times(part, find_launches(part))) >= 0
    keep_samples = step_indices(part.steps, samples.time) >= 0
    # A range, graph or counter on a device follows the work under it, which may run after its step is over.
    _, device = part.device_numbers()
    work, covers = part.rows(Kind.WORK), part.rows(Kind.DEVICE_RANGE | Kind.GRAPH)
    work_device, work_start = device[events.track[work]], events.start[work]
    first = intervals.pick(
        work, intervals.earliest(work_device, work_start, device[events.track[covers]], events.start[covers])
    )
    covering = (first >= 0) & (events.start[first] <= events.end[covers])
    keep[covers[covering]] = keep[first[covering]]
    if len(work):
        under = intervals.pick(work, intervals.latest(work_device, work_start, device[samples.track], samples.time))
        rates = part.map_tracks(lambda track: track.on_device and track.unit == "GB/s", bool)[samples.track]
        keep_samples = np.where(rates & (under >= 0), keep[under], keep_samples)
    return keep, keep_samples


def _mismatch(timeline: Timeline, selection: Selection, contents: _Contents, any_rank: bool, kept: int) -> str | None:
    if not any_rank:
        ranks = spell_runs(rank.number or 0 for rank in timeline.ranks)
        return f"no rank matches {selection.ranks}; the ranks are: {listing(ranks)}"
    if selection.steps is not None and not any(number in selection.steps for number in contents.steps):
        return f"no step matches {selection.steps}; the steps are: {listing(spell_runs(contents.steps))}"
    if selection.devices is not None and not any(map(selection.has_device, contents.devices)):
        names = sorted({device.name for device in contents.devices}, key=natural_order)
        return f"no device matches {listing(sorted(selection.devices))}; the devices are: {listing(names, 32)}"
    if kept or not contents.times:
        return None
    if selection.categories is not None and not any(map(selection.has_category, contents.categories)):
        names = sorted(filter(None, contents.categories))
        return f"no category matches {listing(sorted(selection.categories))}; the categories are: {listing(names, 32)}"
    first, last = min(contents.times), max(contents.times)
    return (
        f"no event matches the selection; the trace runs for {duration(last - first)}, from {first} to {last} ns, "
        f"and its longest slice lasts {duration(contents.longest)}"
    )
