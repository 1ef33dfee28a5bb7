"""Gives the work of replays its operators, call sites and costs, and draws those operators under each replay."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType

import numpy as np

from kprof_trace.knowledge import runtimes
from kprof_trace.model.args import Arg
from kprof_trace.model.columns import (
    Ids,
    Rows,
    Table,
    column,
    group_ids,
    marked,
    pick,
    run_starts,
)
from kprof_trace.model.fields import INPUT_FIELDS, Field
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.tables import Replayed, Work
from kprof_trace.passes.enrich import batches, costs
from kprof_trace.passes.enrich.estimates import Estimates
from kprof_trace.passes.enrich.graphs import drawing, matching
from kprof_trace.passes.enrich.graphs.captures import Capture, Cost, Node, Owner
from kprof_trace.passes.enrich.graphs.fitting import Entry
from kprof_trace.passes.enrich.graphs.matching import Replay


@dataclass(frozen=True, eq=False)
class _Entries(Table):
    """The work of replays, replay by replay in time order."""

    row: Rows = column(np.int64)
    graph: Rows = column(np.int64)  # the replay's slice
    call: Rows = column(np.int64)
    stream: Ids = column(np.int64)


def lacks_owners(part: Part) -> bool:
    """Return whether the part has replays that a capture could give owners to."""
    return bool(len(_unowned(part)))


def assign(
    part: Part,
    captures: Sequence[Capture],
    diagnostics: Diagnostics,
    seen: Mapping[int, Capture] = MappingProxyType({}),
) -> Part:
    """`seen` has the captures that our recorder saw, by the number that it gives to their replays' launches."""
    is_live = part.pool.find(Field.CAPTURE) >= 0
    if not (captures or is_live) or not len(entries := _unowned(part)):
        return part
    firsts = np.flatnonzero(run_starts(entries.graph))
    outcomes = matching.match(*_described(part, entries, firsts), captures, seen)
    for doubt, count in Counter(outcome.doubt for outcome in outcomes if outcome.doubt).items():
        diagnostics.add(Reason.GRAPH_IN_DOUBT, count, detail=doubt)

    # Most replays repeat, so each distinct match is listed once, and `node` has each entry's place in that list.
    offsets: dict[int, int] = {}
    nodes: list[Node] = []
    for match, _ in outcomes:
        if match and offsets.setdefault(id(match), len(nodes)) == len(nodes):
            nodes += match.nodes
    if not nodes:
        return part
    replay = np.cumsum(run_starts(entries.graph)) - 1
    offset = np.array([offsets[id(match)] if match else -1 for match, _ in outcomes])[replay]
    node = (offset + np.arange(len(entries)) - firsts[replay])[offset >= 0]
    owned = entries.take(offset >= 0)

    part = _with_costs(_with_owners(part, owned, nodes, node), owned, nodes, node)
    scopes = [match.scopes for match, _ in outcomes if match]
    return drawing.with_slices(part, owned.row, owned.graph, scopes)


def _unowned(part: Part) -> _Entries:
    """A replay that has lost any of its work, as to a filter, is left out."""
    events, found = part.events, part.graph_entries
    found = found.take(events.are(Kind.GRAPH, found.graph) & ~events.have(Trait.WHOLE_GRAPH, found.row))
    if not len(found):
        return _Entries.of()
    call = part.launch_calls()[found.row]
    is_open = (call >= 0) & ~marked(part.replayed.row, len(events))[found.row]
    is_whole = np.bincount(found.graph, is_open)[found.graph] == found.graph_size
    row, graph, call = found.row[is_whole], found.graph[is_whole], call[is_whole]
    # CUPTI numbers a graph's nodes in the order in which they were made.
    node = part.field(Field.GRAPH_NODE, row).integers()
    by_node = np.lexsort((node, graph))
    is_unnumbered = (node[by_node] < 0) | ~run_starts(graph[by_node], node[by_node])
    has_ids = ~marked(graph[by_node][is_unnumbered], len(events))[graph]
    order = np.lexsort((row, events.end[row], np.where(has_ids, node, events.start[row]), graph, events.start[call]))
    return _Entries.of(row, graph, call, np.where(has_ids, -1, events.track[row].astype(np.int64))).take(order)


def _described(part: Part, entries: _Entries, firsts: Rows) -> tuple[list[Replay], list[list[Entry]]]:
    """Return the replays, and the distinct lists of entries that they have."""
    text, rows, first = part.pool.text, entries.row, entries.take(firsts)
    is_kernel = part.events.are(Kind.KERNEL, rows) & ~part.map_names(rows, runtimes.runs_copy_node, bool)
    cells = np.column_stack([part.full_names(rows), part.field(Field.GRID, rows).text_ids(), is_kernel, entries.stream])
    numbers: dict[bytes, int] = {}
    forms, form = list[list[Entry]](), []
    for own in np.split(cells, firsts[1:]):
        form.append(numbers.setdefault(own.tobytes(), len(numbers)))
        if len(forms) < len(numbers):
            forms.append(
                [Entry(text(name), text(grid), bool(runs), stream) for name, grid, runs, stream in own.tolist()]
            )
    batch = batches.of_calls(part, first.call)
    columns = (
        part.events.start[first.call],
        part.field(Field.CAPTURE, first.call).integers(),
        part.field(Field.GRAPH_ID, first.row).integers(0),
        batch,
        pick(part.batches.tokens, batch),
        pick(part.batches.requests, batch),
    )
    return list(map(Replay, form, *(cells.tolist() for cells in columns))), forms


def _with_owners(part: Part, entries: _Entries, nodes: Sequence[Node], node: Rows) -> Part:
    def ids(texts: Iterable[str]) -> Ids:
        return np.fromiter(map(part.pool.intern, texts), np.int64, len(nodes))[node]

    owners = Owner._make(zip(*(one.owner for one in nodes), strict=True))._asdict()  # each field is now a column
    rows, operator = entries.row, ids(owners["operator"])
    sites = {name: ids(owners[name]) for name in ("shape", "module", "line", "range")}
    flags = {name: np.array(owners[name], bool)[node] for name in ("backward", "updates")}
    replayed = Replayed.of(rows, entries.call, **sites, **flags)

    captured_call = np.array([one.operator_call for one in nodes])[node]
    call = group_ids(entries.graph, captured_call)[0] + part.work.operator_call.max(initial=-1) + 1
    own = Work.of(rows, operator, call).take(operator > 0)
    work = Work.concat([part.work.take(~marked(own.row, len(part.events))[part.work.row]), own])

    inputs = zip(INPUT_FIELDS, zip(*owners["inputs"], strict=True), strict=True)
    shown = {Field.OWNER.value: Arg.of_text(operator)}
    shown |= {part.key_of(field): Arg.of_json(ids(texts)) for field, texts in inputs}
    return replace(part.with_args(rows, shown), work=work, replayed=Replayed.concat([part.replayed, replayed]))


def _with_costs(part: Part, entries: _Entries, nodes: Sequence[Node], node: Rows) -> Part:
    known = [one.owner.cost or Cost(-1, -1, 0, "") for one in nodes]
    *amounts, precision = zip(*known, strict=True)
    totals = Estimates.of(*amounts, list(map(part.pool.intern, precision)), True)
    captured_call = np.array([one.costed_call for one in nodes])[node]
    call, firsts = group_ids(entries.graph, captured_call)
    # A call's kernels share its cost, so if one of them is in doubt, they all are.
    is_known = ~marked(call[np.array([one.owner.cost is None for one in nodes])[node]], len(firsts))[call]
    return costs.share_out(
        part, entries.row[is_known], call[is_known], lambda calls, _kernels: totals.take(node[firsts[calls]])
    )
