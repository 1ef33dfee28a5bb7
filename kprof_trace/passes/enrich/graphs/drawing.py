"""Draws the modules, ranges and operators of a replay under its slice, each over the work that it launched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kprof_trace.model import args, paths
from kprof_trace.model.columns import FOREVER, Ids, Rows, Times, group_ids, reduce_by, run_starts, spread
from kprof_trace.model.fields import Mark
from kprof_trace.model.kinds import Trait
from kprof_trace.model.part import Part
from kprof_trace.model.tables import Events, Replayed
from kprof_trace.passes.enrich.graphs.captures import Scope


def with_slices(part: Part, rows: Rows, graph: Rows, scopes: Sequence[Sequence[Scope]]) -> Part:
    """`rows` is the work of some replays, each in the order of its nodes. `scopes` has an item for each replay."""
    events, pool, launch = part.events, part.pool, part.launch_calls()[rows]
    start, end = (
        events.start[rows],
        np.where(events.have(Trait.IMPLAUSIBLE, rows), events.start[rows], events.end[rows]),
    )

    def slices(first: Rows, spans: tuple[Times, Times], name: Ids, category: Ids | int) -> Events:
        marks = args.with_text(pool, np.zeros(len(first), np.uint32), Mark.DERIVED, "from the graph's capture")
        return Events.of(*spans, name, category, events.track[graph[first]], marks, step=events.step[rows[first]])

    as_columns = {id(own): _columns(part, own) for own in {id(own): own for own in scopes}.values()}
    is_module, path, first, stop = np.concatenate([as_columns[id(own)] for own in scopes], axis=1)
    offset = np.repeat(np.flatnonzero(run_starts(graph)), list(map(len, scopes)))
    # reduceat reduces from each index to the next, so every second result is for the gap between two scopes.
    bounds = np.column_stack([first + offset, stop + offset]).ravel()
    spans = np.minimum.reduceat(np.append(start, 0), bounds)[::2], np.maximum.reduceat(np.append(end, 0), bounds)[::2]
    category = np.where(is_module, pool.intern("graph_module"), pool.intern("graph_range"))
    of_scopes = slices(first + offset, spans, part.convert_texts(paths.last, path), category)
    sites = {"module": path * is_module, "range": path * (1 - is_module)}
    drawn = Replayed.of(len(events) + np.arange(len(path)), launch[first + offset], **sites)

    work = part.work.take(spread(part.work.row, np.arange(len(part.work)), len(events))[rows])
    call, first = group_ids(work.operator_call)
    spans = (
        reduce_by(np.minimum, call, start, len(first), FOREVER),
        reduce_by(np.maximum, call, end, len(first), -FOREVER),
    )
    is_owned = work.operator[first] > 0
    of_operators = slices(first, spans, work.operator[first], pool.intern("graph_operator")).take(is_owned)
    listed = Replayed.of(len(events) + len(drawn) + np.arange(len(of_operators)), launch[first[is_owned]])
    events = Events.concat([events, of_scopes, of_operators])
    return replace(part, events=events, replayed=Replayed.concat([part.replayed, drawn, listed]))


def _columns(part: Part, scopes: Sequence[Scope]) -> Ids:
    cells = [(scope.column == "module", part.pool.intern(scope.path), scope.first, scope.stop) for scope in scopes]
    return np.array(cells, np.int64).reshape(-1, 4).T
