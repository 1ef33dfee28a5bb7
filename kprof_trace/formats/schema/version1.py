"""The migration from format version 1, which saved no derived columns.

That version kept Kineto's categories and arguments for every source, with marks of its own, so they are translated as
Kineto's are. The part is then enriched. A later file whose derived columns are lost is read the same way.
"""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from kprof_trace.formats.kineto import categories, memory, semantics
from kprof_trace.formats.kineto.tracks import DEVICE_LABEL, stream_number
from kprof_trace.model import intervals
from kprof_trace.model.columns import marked
from kprof_trace.model.fields import COUNTED_ELSEWHERE, Field, Mark
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.model.tables import CollectiveWaits, GraphEntries, Launches
from kprof_trace.model.timeline import Rank
from kprof_trace.model.tracks import Role, Track


def translate(part: Part, rank: Rank) -> Part:
    if rank.producer.name == "chrome":
        return part
    part = semantics.describe(categories.with_kinds(replace(part, tracks=tuple(map(_with_ids, part.tracks)))))
    has_gpu = rank.producer.name in ("kineto", "record") and any(DEVICE_LABEL.fullmatch(d.name) for d in rank.devices)
    return replace(
        memory.describe(_with_marks_as_traits(part), "GPU {}".format),
        launches=Launches.concat([part.launches, _launches_from_arrows(part)]),
        costs=semantics.stated_costs(part),
        graph_entries=_graph_entries(part),
        waits=_waits(part),
        uses_accelerator=part.uses_accelerator or has_gpu,
    )


def _with_ids(track: Track) -> Track:
    if track.role == Role.STREAM:
        return track._replace(stream=stream_number(track.name))
    found = re.match(r"thread (-?\d{1,18})\b", track.name) if track.role == Role.THREAD else None
    return track._replace(thread=int(found[1])) if found else track


def _with_marks_as_traits(part: Part) -> Part:
    rows = np.arange(len(part.events))
    estimated = part.arg(Mark.ESTIMATED, rows)
    part = part.with_traits(rows[estimated.present], Trait.ESTIMATED)
    part = part.with_traits(rows[estimated.text_ids() == part.pool.find(COUNTED_ELSEWHERE)], Trait.COST_ELSEWHERE)
    return part.with_traits(rows[part.arg(Mark.IMPLAUSIBLE, rows).present], Trait.IMPLAUSIBLE)


def _launches_from_arrows(part: Part) -> Launches:
    """Recover launches from arrows, for a file whose correlation ids were dropped with its arguments."""
    events, arrows = part.events, part.arrows
    is_launch = events.are(Kind.RUNTIME, arrows.source) & events.are(Kind.DEVICE_WORK | Kind.WAIT, arrows.target)
    is_known = marked(part.launches.row, len(events))[arrows.target]
    return Launches(arrows.target, arrows.source).take(is_launch & ~is_known)


def _graph_entries(part: Part) -> GraphEntries:
    graphs, work = part.rows(Kind.GRAPH), part.rows(Kind.DEVICE_WORK)
    replays = part.field(Field.REPLAY, work).integers()
    work, replays, start = work[replays >= 0], replays[replays >= 0], part.events.start
    if not len(graphs) or not len(work):
        return GraphEntries.of()
    found = intervals.nearest(part.field(Field.REPLAY, graphs).integers(), start[graphs], replays, start[work])
    graph = graphs[found[found >= 0]]
    return GraphEntries.of(work[found >= 0], graph, part.arg("entries", graph).integers(0))


def _waits(part: Part) -> CollectiveWaits:
    rows = part.rows(Kind.KERNEL | Kind.RANGE | Kind.OPERATOR)
    wait, last_rank, collective = (part.arg(key, rows).integers() for key in ("wait_ns", "last rank", "collective"))
    waits = CollectiveWaits.of(rows, wait, last_rank, collective=collective)
    return waits.take((waits.wait >= 0) & (waits.last_rank >= 0))
