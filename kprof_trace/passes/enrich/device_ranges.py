"""Draws each host range on the devices too, over the work that it launched."""

from __future__ import annotations

import numpy as np

from kprof_trace.model import args, intervals
from kprof_trace.model.columns import Column, distinct, groups
from kprof_trace.model.kinds import CATEGORY, DERIVED, Kind
from kprof_trace.model.launches import Launches
from kprof_trace.model.part import Events, Part
from kprof_trace.model.tracks import Role, TrackList, device_track

_KINETO_PADDING_NS = 1000  # it widens its own device ranges by up to this


def build(part: Part, launches: Launches, since: int | None) -> Part:
    """Return a part of the new slices."""
    events = part.events
    launches = launches.take((part.kind[launches.work] & np.uint16(Kind.WORK)) != 0)
    ranges = part.rows(Kind.RANGE)
    if since is not None:
        ranges = ranges[events.start[ranges] >= since]  # the rest launched work that is in earlier parts
    if not len(launches) or not len(ranges):
        return Part(part.pool)
    devices, device_of_track = part.device_numbers()
    helpers = _autograd_threads(part)
    tracks, built = TrackList(), [Events.of()]
    category = part.pool.intern(CATEGORY[Kind.DEVICE_RANGE])
    for device, members in groups(device_of_track[events.track[launches.work]]):
        rows, start, end = _extents(part, ranges, launches.take(members), helpers)
        new = ~_drawn_by_source(part, device_of_track == device, events.name[rows], start, end)
        rows = rows[new]
        mark = args.Arg.text(part.pool, "from the launches inside the host range", np.ones(len(rows), bool))
        handles = args.with_args(part.pool, events.args[rows], {DERIVED: mark})
        track = tracks.number(device_track(devices[device], "ranges", Role.RANGES))
        built.append(Events.of(start[new], end[new], events.name[rows], category, track, handles))
    return Part(part.pool, tracks.freeze(), Events.concat(built))


def _autograd_threads(part: Part) -> dict[int, set[int] | None]:
    """Map each thread that runs backward passes to the threads that it works for, or None for any."""
    events = part.events
    backward = part.named(part.rows(Kind.OPERATOR), lambda name: name.startswith("autograd::engine::evaluate_function"))
    sources, targets = events.track[part.arrows.source], events.track[part.arrows.target]
    clients = {thread: set(distinct(sources[targets == thread])) for thread in distinct(events.track[backward])}
    # A thread that only runs its own backward pass is a user's thread.
    return {thread: served or None for thread, served in clients.items() if served != {thread}}


def _extents(
    part: Part, ranges: Column, launches: Launches, helpers: dict[int, set[int] | None]
) -> tuple[Column, Column, Column]:
    """Return the ranges that launched some of this work, and when their work starts and ends."""
    events = part.events
    launches = launches.take(np.argsort(events.start[launches.call], kind="stable"))
    launcher = events.track[launches.call]
    found: list[tuple[Column, Column, Column]] = []
    for thread, members in groups(events.track[ranges]):
        working_for_it = [helper for helper, served in helpers.items() if served is None or thread in served]
        whole_step = part.tracks[thread].role == Role.STEPS
        own = launches if whole_step else launches.take(np.isin(launcher, [thread, *working_for_it]))
        rows = ranges[members]
        rows = rows[np.argsort(events.start[rows], kind="stable")]
        times = events.start[own.call]
        first, last = np.searchsorted(times, events.start[rows]), np.searchsorted(times, events.end[rows])
        bounds = np.column_stack([first, last])[last > first].ravel()
        start = np.minimum.reduceat(np.append(events.start[own.work], 0), bounds)[::2]
        end = np.maximum.reduceat(np.append(events.end[own.work], 0), bounds)[::2]
        found.append((rows[last > first], start, end))
    rows, start, end = (np.concatenate(column) for column in zip(*found, strict=True))
    return rows, start, end


def _drawn_by_source(part: Part, on_device: Column, name: Column, start: Column, end: Column) -> Column:
    """Mark the ranges that Kineto has drawn already, over the same work."""
    events = part.events
    theirs = part.rows(Kind.DEVICE_RANGE)
    theirs = theirs[on_device[events.track[theirs]]]
    found = intervals.latest(events.name[theirs], events.start[theirs], name, start)
    gaps = (
        np.abs(intervals.pick(column[theirs], found) - ours)
        for column, ours in ((events.start, start), (events.end, end))
    )
    return np.where(found >= 0, np.maximum(*gaps) <= _KINETO_PADDING_NS, False)
