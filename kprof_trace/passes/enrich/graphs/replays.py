"""Groups the work of each CUDA or HIP graph launch into a numbered replay."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kprof_trace.knowledge.runtimes import graph_title
from kprof_trace.model import args
from kprof_trace.model.args import Arg
from kprof_trace.model.columns import FOREVER, group_ids, reduce_by
from kprof_trace.model.fields import Field, Mark
from kprof_trace.model.kinds import CATEGORY, Kind, Trait
from kprof_trace.model.part import Part, concat
from kprof_trace.model.tables import Events, GraphEntries
from kprof_trace.model.tracks import Role, TrackList, device_track


def draw(part: Part, numbers: Iterator[int]) -> Part:
    """Return the part with a slice for each replay, and with that replay's number on its work."""
    events, launches = part.events, part.launches
    is_replayed = events.have(Trait.STARTS_GRAPH, launches.call) & events.are(Kind.DEVICE_WORK, launches.row)
    launches = launches.take(is_replayed)
    if not len(launches):
        return part
    launches = launches.take(np.argsort(events.start[launches.row], kind="stable"))
    replay, firsts = group_ids(events.start[launches.call], launches.call)
    count, first, size = len(firsts), launches.take(firsts), np.bincount(replay)
    number = np.fromiter(itertools.islice(numbers, count), np.int64, count)

    graph_ids = part.field(Field.GRAPH_ID, first.row).integers(0)
    values = {
        Field.REPLAY: Arg.of(number),
        Field.GRAPH_ID: Arg.of(graph_ids, graph_ids > 0),
        "entries": Arg.of(size),
        Field.LAUNCH_ID: part.field(Field.LAUNCH_ID, first.call),
        Mark.DERIVED: Arg.repeated_text(part.pool, "from the work of one graph launch", count),
    }
    titles = zip(part.map_names(first.call, graph_title), graph_ids.tolist(), strict=True)
    tracks = TrackList()
    graph_track = np.array([tracks.number(device_track(track.group, "graphs", Role.RANGES)) for track in part.tracks])
    is_implausible = events.have(Trait.IMPLAUSIBLE, launches.row)
    trusted_end = np.where(is_implausible, events.start[launches.row], events.end[launches.row])
    slices = Events.of(
        start=events.start[first.row],
        end=reduce_by(np.maximum, replay, trusted_end, count, -FOREVER),
        name=[part.pool.intern(f"{title} {graph_id}" if graph_id else title) for title, graph_id in titles],
        category=part.pool.intern(CATEGORY[Kind.GRAPH]),
        track=graph_track[events.track[first.row]],
        args=args.with_args(part.pool, np.zeros(count, np.uint32), values),
        kind=Kind.GRAPH,
    )
    entries = GraphEntries.of(launches.row, len(events) + replay, size[replay])  # the new slices go after the others
    part = concat([part, Part(part.pool, tracks.freeze(), slices)])
    part = part.with_args(launches.row, {Field.REPLAY: Arg.of(number[replay])})
    return replace(part, graph_entries=GraphEntries.concat([part.graph_entries, entries]))
