"""Decides what each allocation is for, and sums each device's memory by that. This must come before any filter."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kprof_trace.model.columns import Amounts, groups, run_ends, run_starts
from kprof_trace.model.memory import NAMED_USES, Allocations, Use
from kprof_trace.model.part import Part
from kprof_trace.model.tables import Samples
from kprof_trace.model.tracks import Role, Track, TrackList, device_track
from kprof_trace.passes.enrich.memory import uses
from kprof_trace.passes.enrich.memory.phases import Phases


def assign(part: Part) -> Part:
    table = part.allocations
    if not len(table):
        return part
    table, phases = table.sorted_by(part.events.start[table.row]), Phases(part)
    decided = [uses.decide(own, phases) for _, own in table.by_device()]
    return replace(part, allocations=Allocations.concat(decided))


def ensure_assigned(part: Part) -> Part:
    """An earlier release did not say what memory is for."""
    return part if part.allocations.use.all() else assign(part)


def assign_and_draw(part: Part) -> Part:
    """Also add each device's counters, and move the instants off their threads, where they would cover the operators.

    A total that the profiler stated is drawn as it is.
    """
    if not len(part.allocations):
        return part
    is_stated = bool((part.allocations.total >= 0).all())
    part = assign(_with_counters(part, _totals) if is_stated else part)
    part = _with_counters(part if is_stated else _with_counters(part, _totals), _roles)
    tracks, track = TrackList(part.tracks), part.events.track.copy()
    for number, own in groups(track[part.allocations.row]):
        track[part.allocations.row[own]] = tracks.number(part.tracks[number]._replace(role=Role.ALLOCATIONS))
    return replace(part.with_events(track=track), tracks=tracks.freeze())


def _with_counters(part: Part, counters: Callable[[Allocations], dict[str, Amounts]]) -> Part:
    tracks, samples = TrackList(part.tracks), [part.samples]
    for device, table in part.allocations.by_device():
        time = part.events.start[table.row]
        last = np.flatnonzero(run_ends(time))  # of the changes at one time
        for title, values in counters(table).items():
            if device:
                counter = device_track(part.pool.text(device), title, Role.COUNTER, "bytes")
            else:
                counter = Track("", f"CPU {title}", Role.COUNTER, unit="bytes")
            changes = last[run_starts(values[last])]
            samples.append(Samples.of(time[changes], tracks.number(counter), values[changes]))
    return replace(part, tracks=tracks.freeze(), samples=Samples.concat(samples))


def _totals(table: Allocations) -> dict[str, Amounts]:
    found = {"memory allocated" + " since the start" * bool(table.is_partial[0]): table.total}
    return found | ({"memory reserved": table.reserved} if (table.reserved > 0).any() else {})


def _roles(table: Allocations) -> dict[str, Amounts]:
    named = {use: vars(table)[use.key] for use in NAMED_USES if vars(table)[use.key].any()}
    if named:
        named[Use.OTHER] = table.total - sum(named.values())
    suffix = "" if table.is_labelled[0] else " (inferred)"
    return {f"memory: {use.noun}{suffix}": values for use, values in named.items()}
