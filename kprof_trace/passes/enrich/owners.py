"""Lists a part's work, with the operator and the compiled graph that each event of it belongs to."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from kprof_trace.knowledge.collectives import is_collective_operator, is_collective_record
from kprof_trace.knowledge.costs import formula_for
from kprof_trace.knowledge.operators import is_aten, is_generated, may_be_users_function
from kprof_trace.model.columns import Ids, Rows, marked, spread
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.model.tables import GraphEntries, Work
from kprof_trace.passes.enrich import operators


def assign(part: Part) -> Part:
    computing = operators.computing(part)
    cpu_kernels = computing[:0] if part.uses_accelerator else operators.on_real_tensors(part, computing)
    device_work = part.rows(Kind.DEVICE_WORK)
    calls = part.launch_calls()[device_work]
    launched = calls >= 0

    rows = np.concatenate([device_work, cpu_kernels])
    device_owners = spread(np.flatnonzero(launched), launching_operators(part, computing, calls[launched]), len(calls))
    owners = np.concatenate([device_owners, cpu_kernels])
    name = names(part, rows, owners)
    work = Work.of(rows, name, np.where((owners < 0) & (name > 0), rows, owners))

    graphs = part.having(Trait.COMPILED_GRAPH, part.rows(Kind.RANGE | Kind.OPERATOR))
    graph = part.holding(graphs, np.concatenate([calls[launched], cpu_kernels]))
    entries = GraphEntries.of(np.concatenate([device_work[launched], cpu_kernels]), graph).take(graph >= 0)
    return replace(part, work=work, graph_entries=GraphEntries.concat([part.graph_entries, entries]))


def names(part: Part, rows: Rows, owners: Rows) -> Ids:
    """Return the name of each row's operator: as its runtime states it, or else that of its owner's slice."""
    stated = part.field(Field.OWNER, rows).text_ids()
    return np.where(stated > 0, stated, np.where(owners >= 0, part.events.name[owners], 0))


def launching_operators(part: Part, computing: Rows, calls: Rows) -> Rows:
    """Return the computing operator around each call, or else the innermost operator of any type, or -1.

    A library's operator may wrap a whole layer, and a custom autograd function inside it then says more.
    """
    owners = part.holding(computing, calls)
    elsewhere = owners < 0
    is_opaque = marked(part.named(computing, _is_opaque), len(part.events) + 1)[owners]
    if is_opaque.any():
        inner = part.holding(part.named(part.rows(Kind.OPERATOR), may_be_users_function), calls[is_opaque])
        is_inside = (inner >= 0) & (part.events.start[inner] > part.events.start[owners[is_opaque]])
        owners[np.flatnonzero(is_opaque)[is_inside]] = inner[is_inside]
    if elsewhere.any():
        rows = part.rows(Kind.OPERATOR)
        records = part.named(rows, is_collective_record)
        described = records[part.holding(part.named(rows, is_collective_operator), records) >= 0]
        owners[elsewhere] = part.holding(rows[~marked(described, len(part.events))[rows]], calls[elsewhere])
    return owners


def _is_opaque(operator: str) -> bool:
    return not (is_aten(operator) or is_generated(operator) or formula_for(operator))
