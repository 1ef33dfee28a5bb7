"""Which operator or kernel fed which."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kprof_trace.analysis import operator_log
from kprof_trace.errors import TraceError
from kprof_trace.model import intervals, operators
from kprof_trace.model.columns import Column, distinct
from kprof_trace.model.kinds import OP_NUMBER, REPLAY, Kind
from kprof_trace.model.part import Part
from kprof_trace.model.timeline import Timeline
from kprof_trace.text import listing

_PYTHON_NUMBERS = ("float64", "int64", "bool", "complex128")  # torch wraps them in tensors of no dimension


@dataclass
class Node:
    name: str
    kind: str  # load, elementwise, reduce, matmul, view, copy or other
    label: str  # "#3" for an operator
    result: str = ""  # shapes and dtypes; for graph events, the device
    duration_ns: int | None = None
    inputs: list[int] = field(default_factory=list)


def build(timeline: Timeline, range_name: str | None = None) -> list[Node]:
    """Return nodes in an order in which inputs come first."""
    nodes: list[Node] = []
    ranges: set[str] = set()
    for _, part in timeline.load():
        spans = part.rows(Kind.RANGE | Kind.DEVICE_RANGE | Kind.GRAPH)
        ranges.update(map(part.pool.text, distinct(part.events.name[spans])))
        inside = np.ones(len(part.events), bool)
        if range_name is not None:
            inside = _inside(part, spans[part.events.name[spans] == part.pool.find(range_name)])
        if part.pool.find(OP_NUMBER) >= 0:
            _add_operators(nodes, [entry for row, entry in operator_log.of_part(part).items() if inside[row]])
        _add_graph_entries(nodes, part, inside)
    if range_name is not None and range_name not in ranges:
        raise TraceError(f"no range is named {range_name!r}; the ranges are: {listing(sorted(ranges), 20)}")
    if not nodes:
        raise TraceError(
            "has no dataflow. Record one with kprof_trace.record(ops=True) or kprof run --ops, "
            "or add GraphEvents with dependencies"
        )
    return nodes


def _inside(part: Part, spans: Column) -> Column:
    events = part.events
    return intervals.around(spans * 0, events.start[spans], events.end[spans], events.start * 0, events.start) >= 0


def _add_operators(nodes: list[Node], entries: list[dict[str, Any]]) -> None:
    """A tensor comes from the operator that returned it, and from any that has written to its storage since."""
    maker: dict[tuple[int, int], int] = {}
    writer: dict[int, int] = {}
    for entry in entries:
        if entry["outputs"] is None:
            continue
        inputs = []
        for tensor in entry["inputs"]:
            key, storage = (tensor["tensor"], tensor["storage"]), tensor["storage"]
            if storage not in writer:
                if not tensor["shape"] and tensor.get("dtype") in _PYTHON_NUMBERS:
                    continue
                writer[storage] = maker[key] = len(nodes)
                nodes.append(Node("input", "load", f"t{tensor['tensor']}", operator_log.spell_tensor(tensor)))
            inputs += [maker.get(key, writer[storage]), max(maker.get(key, -1), writer[storage])]
        read = {tensor["storage"] for tensor in entry["inputs"]}
        is_view = bool(entry["outputs"]) and all(
            t["storage"] in read and not t.get("written") for t in entry["outputs"]
        )
        for tensor in entry["outputs"]:
            maker[tensor["tensor"], tensor["storage"]] = len(nodes)
            if not is_view:
                writer[tensor["storage"]] = len(nodes)
        on_device = [kernel["duration_ns"] for kernel in entry["kernels"] if kernel["grid"] or "Mem" in kernel["name"]]
        result = listing(map(operator_log.spell_tensor, entry["outputs"]), 2) if entry["outputs"] else ""
        kind = "view" if is_view else _kind(entry["name"], bool(entry["inputs"]))
        duration = sum(on_device) or entry["duration_ns"]
        nodes.append(Node(entry["name"], kind, f"#{entry['op']}", result, duration, list(dict.fromkeys(inputs))))


def _kind(name: str, has_inputs: bool) -> str:
    base = operators.base_name(name)
    if base in operators.MATMULS | operators.CONVOLUTIONS or operators.ATTENTION.match(base) or "gemm" in name.lower():
        return "matmul"
    if (
        base in operators.REDUCTIONS | operators.NORMS
        or "softmax" in name
        or name.startswith(("r_", "triton_red", "triton_per"))
    ):
        return "reduce"
    if base in operators.COPIES:
        return "copy"
    if base in operators.UNARY | operators.BINARY | operators.TERNARY or name.startswith(("E_", "triton_poi")):
        return "elementwise"
    return "other" if has_inputs else "load"


def _add_graph_entries(nodes: list[Node], part: Part, inside: Column) -> None:
    events, rows = part.events, part.rows(Kind.WORK)
    rows = rows[part.arg(REPLAY, rows).present & inside[rows]]
    rows = rows[np.argsort(events.start[rows], kind="stable")]
    arrows = part.arrows.take(np.isin(part.arrows.source, rows) & np.isin(part.arrows.target, rows))
    if not len(arrows):
        return
    index = {row: len(nodes) + place for place, row in enumerate(rows.tolist())}
    for row, replay in zip(index, part.arg(REPLAY, rows).values.tolist(), strict=True):
        name, duration = part.name(row), int(events.end[row] - events.start[row])
        kind = _kind(name, True) if part.kind[row] == Kind.KERNEL else "copy"
        nodes.append(Node(name, kind, f"#{replay}.{index[row]}", part.tracks[events.track[row]].group, duration))
    for source, target in zip(arrows.source.tolist(), arrows.target.tolist(), strict=True):
        nodes[index[target]].inputs.append(index[source])
