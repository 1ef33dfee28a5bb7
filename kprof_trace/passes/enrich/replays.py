"""Groups the work of each CUDA or HIP graph launch into a numbered replay."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from kprof_trace.model import args
from kprof_trace.model.args import Arg
from kprof_trace.model.columns import FOREVER, group_ids, reduce_by
from kprof_trace.model.kinds import CATEGORY, DERIVED, REPLAY, Kind
from kprof_trace.model.launches import Launches
from kprof_trace.model.part import Events, Part
from kprof_trace.model.tracks import Role, TrackList, device_track


def build(part: Part, launches: Launches, numbers: Iterator[int]) -> tuple[Part, Part]:
    """Return the part with its graphs' work numbered, and a part of one slice for each replay."""
    events = part.events
    graph_launch = part.map_texts(events.name[launches.call], lambda name: "GraphLaunch" in name, bool)
    launches = launches.take(graph_launch & (part.kind[launches.work] & np.uint16(Kind.WORK) != 0))
    if not len(launches):
        return part, Part(part.pool)
    launches = launches.take(np.argsort(events.start[launches.work], kind="stable"))
    replay, firsts = group_ids(events.start[launches.call], launches.call)
    count, first = len(firsts), launches.take(firsts)
    number = np.fromiter(itertools.islice(numbers, count), np.int64, count)

    graph_ids = part.arg("graph id", first.work)
    graph_ids = Arg.of(graph_ids.values, graph_ids.integers(0) > 0)
    values = {
        REPLAY: Arg.of(number),
        "graph id": graph_ids,
        "entries": Arg.of(np.bincount(replay)),
        "correlation": part.arg("correlation", first.call),
        DERIVED: Arg.text(part.pool, "from the work of one graph launch", np.ones(count, bool)),
    }
    runtimes = part.map_texts(events.name[first.call], lambda name: "HIP" if name.startswith("hip") else "CUDA")
    titles = (
        f"{runtime} graph {id or ''}".strip() for runtime, id in zip(runtimes, graph_ids.integers(0), strict=True)
    )
    tracks = TrackList()
    rows = part.map_tracks(lambda track: tracks.number(device_track(track.group, "graphs", Role.RANGES)), np.uint32)
    slices = Events.of(
        reduce_by(np.minimum, replay, events.start[launches.work], count, FOREVER),
        reduce_by(np.maximum, replay, events.end[launches.work], count, -FOREVER),
        list(map(part.pool.intern, titles)),
        part.pool.intern(CATEGORY[Kind.GRAPH]),
        rows[events.track[first.work]],
        args.with_args(part.pool, np.zeros(count, np.uint32), values),
    )
    return part.with_args(launches.work, {REPLAY: Arg.of(number[replay])}), Part(part.pool, tracks.freeze(), slices)
