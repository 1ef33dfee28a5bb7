"""Builds slices and instants from the records of a Chrome trace."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from kprof_trace.formats.chrome.scan import Flag, Records, Scan
from kprof_trace.model import args
from kprof_trace.model.columns import NO_ROWS, Ids, Mask, Rows, Times, group_ids, marked, run_starts
from kprof_trace.model.reasons import Reason
from kprof_trace.model.tables import Events

_ASYNC_BEGINS, _ASYNC_ENDS, _ASYNC_INSTANTS = "bS", "eF", "nTp"
PHASES = "XBEiIR" + _ASYNC_BEGINS + _ASYNC_ENDS + _ASYNC_INSTANTS


def build(scanned: Scan, records: Records, last_time: int) -> tuple[Events, Events]:
    """Return the events that belong to a thread, and those that belong to a whole process."""
    complete = records.take(records.in_phases("X"))
    timed = complete.take(~complete.has(Flag.NO_DURATION))
    endless = scanned.marked(complete.take(complete.has(Flag.NO_DURATION)), Reason.UNKNOWN_DURATION)
    instant = records.in_phases("iIR")
    wide = records.in_phases(_ASYNC_INSTANTS) | (instant & records.has(Flag.PROCESS_SCOPE | Flag.GLOBAL_SCOPE))
    edges = records.take(records.in_phases("BE"))
    on_threads = [
        timed.as_events(timed.time + timed.value),
        _instants(Records.concat([endless, records.take(instant & ~wide)])),
        _join(scanned, edges, *pair(edges.thread, edges.time, edges.in_phases("B")), last_time),
    ]
    asynchronous = _async_slices(scanned, records.take(records.in_phases(_ASYNC_BEGINS + _ASYNC_ENDS)), last_time)
    return Events.concat(on_threads), Events.concat([asynchronous, _instants(records.take(wide))])


def _instants(records: Records) -> Events:
    return records.as_events(records.time, instant=True)


def pair(group: Ids, time: Times, is_begin: Mask) -> tuple[Rows, Rows]:
    """Match each end with the latest open begin of its group. Returns the rows of both.

    A begin and its end are at the same depth, and nothing else at that depth comes between them. So once rows are
    sorted by depth, and otherwise left in time order, each pair is a begin directly followed by an end.
    """
    order = np.lexsort((time, group))
    begins = is_begin[order]
    change_in_depth = np.where(begins, 1, -1)
    # Each group starts further down than any depth can reach, so that no two groups share a depth.
    change_in_depth[run_starts(group[order])] -= 2 * (len(order) + 1)
    depth_after = np.cumsum(change_in_depth)
    depth = np.where(begins, depth_after, depth_after + 1)  # an end has the depth of the slice that it closes

    by_depth = np.argsort(depth, kind="stable")
    depth, begins, order = depth[by_depth], begins[by_depth], order[by_depth]
    opening = np.flatnonzero(begins[:-1] & ~begins[1:] & (depth[:-1] == depth[1:]))
    return order[opening], order[opening + 1]


def _join(scanned: Scan, edges: Records, begins: Rows, ends: Rows, last_time: int) -> Events:
    """Make slices of paired rows and of begins that never end, in the order of the file."""
    alone = ~marked(np.concatenate([begins, ends]), len(edges))
    is_begin = edges.in_phases("B" + _ASYNC_BEGINS)
    scanned.note(Reason.END_WITHOUT_BEGIN, edges.take(alone & ~is_begin))
    end, handles = np.full(len(edges), last_time), edges.args.copy()
    end[begins] = edges.time[ends]
    handles[begins] = scanned.pool.join(edges.args[begins], edges.args[ends])
    handles[alone & is_begin] = scanned.marked(edges.take(alone & is_begin), Reason.UNCLOSED_SLICE).args
    return replace(edges, args=handles).as_events(end).take(is_begin)


def _async_slices(scanned: Scan, edges: Records, last_time: int) -> Events:
    if not len(edges):
        return Events.of()
    process = np.unique([pid for pid, _ in scanned.threads], return_inverse=True)[1][edges.thread]
    scope = args.read(scanned.pool, edges.args, "scope").values
    tree = (edges.category, edges.value, edges.has(Flag.TEXT_ID), scope)
    is_begin = edges.in_phases(_ASYNC_BEGINS)
    begins, ends = NO_ROWS, NO_ROWS
    rest = np.arange(len(edges))
    # Pair within a process first, since another may use the same id. Then across processes, and then whatever the name.
    process_if_local = np.where(edges.has(Flag.LOCAL_ID), process, 0)
    for keys in ((*tree, process, edges.name), (*tree, process_if_local, edges.name), (*tree, process)):
        opened, closed = pair(group_ids(*(key[rest] for key in keys))[0], edges.time[rest], is_begin[rest])
        begins, ends = np.append(begins, rest[opened]), np.append(ends, rest[closed])
        rest = np.delete(rest, np.append(opened, closed))
    shows_id = is_begin & edges.has(Flag.HAS_ID) & ~args.read(scanned.pool, edges.args, "id").present
    types = np.where(shows_id, np.where(edges.has(Flag.TEXT_ID), args.TEXT, args.INT), args.ABSENT)
    handles = args.with_args(scanned.pool, edges.args, {"id": args.Arg(types.astype(np.uint8), edges.value)})
    return _join(scanned, replace(edges, args=handles), begins, ends, last_time)
