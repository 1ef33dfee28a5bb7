"""All that a trace says about one kernel: its calls and rates, and any source and IR."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kprof_trace.analysis.index import Index, indexes
from kprof_trace.analysis.inspect.dataflow import Node
from kprof_trace.analysis.roofline import Sums, sums_by
from kprof_trace.analysis.summary.isolation import IsolatedRow, Isolation, kernel_records
from kprof_trace.analysis.summary.question import Query
from kprof_trace.errors import TraceError
from kprof_trace.knowledge.kernel_names import ShortNames, demangled, kernels_in
from kprof_trace.model.columns import group_ids, groups
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Trait
from kprof_trace.model.timeline import Timeline
from kprof_trace.util.text import name_listing


@dataclass(frozen=True)
class KernelView:
    """One compiled kernel. Kernels of different graphs may share a name, and each then has its own view."""

    name: str
    id: str | None
    calls: int
    total_ns: int | None
    typical_ns: int | None
    bytes_per_s: float | None
    flops_per_s: float | None
    percent_of_peak: float | None
    is_mirror: bool
    operators: list[str]  # that were fused into it, or else that launched it
    runtime: str | None
    file: str | None
    source: str | None
    ir_title: str | None
    ir: list[Node] | None


@dataclass(frozen=True)
class KernelViews:
    kernels: list[KernelView]
    isolated: list[IsolatedRow]


@dataclass
class _KernelCalls:
    durations: list[int] = field(default_factory=list)
    sums: Sums = field(default_factory=Sums)
    mirrored: Counter[str] = field(default_factory=Counter)  # its bytes and FLOPs in the mirror
    operators: Counter[str] = field(default_factory=Counter)
    code: dict[str, Any] = field(default_factory=dict)


def find(timeline: Timeline, wanted: str) -> KernelViews:
    found: dict[tuple[str, str], _KernelCalls] = defaultdict(_KernelCalls)
    isolation, kernels = Isolation(Query()), set[str]()
    for index in indexes(timeline):
        kernels |= kernels_in(index.part)
        _add_work(found, index)
        _add_mirrored(found, index)
        isolation.add(index)
        for name, values in kernel_records(index.part, Field.IR):
            found[name, str(values.get(Field.KERNEL_ID))].code = values
    keys = _chosen(list(found), wanted, ShortNames(kernels))
    coded = [key for key in keys if found[key].code]
    if len(coded) == 1 and (keys[0][0], "") in keys:  # a GPU's own records have no id
        found[coded[0]] = replace(found[keys[0][0], ""], code=found[coded[0]].code)
        keys.remove((keys[0][0], ""))
    views = sorted((_view(*key, found[key]) for key in keys), key=lambda view: -(view.total_ns or 0))
    return KernelViews(views, [row for row in isolation.rows() if row.name == views[0].name])


def _add_work(found: dict[tuple[str, str], _KernelCalls], index: Index) -> None:
    work, text = index.work.trusted, index.part.pool.text
    ids = index.part.field(Field.KERNEL_ID, work.row).text_ids()
    number, firsts = group_ids(work.name, ids)
    sums = sums_by(index, work, number, len(firsts))
    for place, members in groups(number):
        own = found[text(work.name[members[0]]), text(ids[members[0]])]
        own.durations += work.duration[members].tolist()
        own.sums = own.sums.plus(sums[place])
        owners, counts = np.unique(work.operator[members], return_counts=True)
        own.operators.update(dict(zip(map(text, owners.tolist()), counts.tolist(), strict=True)))


def _add_mirrored(found: dict[tuple[str, str], _KernelCalls], index: Index) -> None:
    part = index.part
    rows = np.flatnonzero(part.events.have(Trait.ASIDE) & ~part.events.instant)
    rows = rows[part.field(Field.MIRRORED_OPERATOR, rows).present]
    texts = (
        part.map_texts(part.field(key, rows).text_ids(), str) for key in (Field.KERNEL_ID, Field.MIRRORED_OPERATOR)
    )
    amounts = (part.field(key, rows).integers(0).tolist() for key in (Field.BYTES, Field.FLOPS))
    for row, kernel_id, operator, size, flops in zip(rows.tolist(), *texts, *amounts, strict=True):
        own = found[part.name(row), kernel_id]
        own.durations.append(int(part.events.end[row] - part.events.start[row]))
        own.mirrored.update(calls=1, bytes=size, flops=flops)
        own.operators[operator] += 1


def _chosen(keys: list[tuple[str, str]], wanted: str, short: ShortNames) -> list[tuple[str, str]]:
    """Match a whole name or an id, else a name as the summary shortens it, else a part of one name."""
    tests: tuple[Callable[[str, str], bool], ...] = (
        lambda name, kernel_id: wanted in (name, kernel_id or name),
        lambda name, _: short(name) == wanted,
        lambda name, _: wanted.lower() in f"{name} {demangled(name)} {short(name)}".lower(),
    )
    chosen = next(filter(None, ([key for key in keys if test(*key)] for test in tests)), [])
    names = sorted({short(name) for name, _ in chosen or keys})
    if not chosen:
        raise TraceError(f"no kernel is named {wanted!r}; the kernels are: {name_listing(names, 20)}")
    if len(names) > 1:
        raise TraceError(f"{wanted!r} is in the names of {len(names)} kernels; give one of: {name_listing(names, 20)}")
    return chosen


def _view(name: str, kernel_id: str, found: _KernelCalls) -> KernelView:
    ir, total = found.code.get(Field.IR, {}), sum(found.durations)
    rates = [1e9 * found.mirrored[key] / total or None if total else None for key in ("bytes", "flops")]
    fused = ir.get("operators") if isinstance(ir.get("operators"), list) and not found.mirrored else None
    launching = [operator for operator, _ in found.operators.most_common() if operator not in ("", name)]
    return KernelView(
        name=name,
        id=kernel_id or None,
        calls=len(found.durations),
        total_ns=total if found.durations else None,
        typical_ns=round(statistics.median(found.durations)) if found.durations else None,
        bytes_per_s=found.sums.bytes_per_s or rates[0],
        flops_per_s=found.sums.flops_per_s or rates[1],
        percent_of_peak=found.sums.percent_of_peak,
        is_mirror=bool(found.mirrored),
        operators=list(map(str, fused or launching)),
        runtime=str(ir.get("runtime") or "") or None,
        file=str(ir.get("file") or "") or None,
        source=str(found.code.get(Field.SOURCE) or "") or None,
        ir_title=str(ir["title"]) if "title" in ir else None,
        ir=_nodes(ir.get("nodes")),
    )


def _nodes(listed: Any) -> list[Node] | None:
    """Parse an IR. Only inputs that precede their node are kept, so that a damaged file cannot make a cycle."""
    if not isinstance(listed, list) or not all(
        isinstance(one, dict) and isinstance(one.get("inputs"), list) for one in listed
    ):
        return None
    return [
        Node(
            name=str(one.get("name", "")),
            kind=str(one.get("kind", "")),
            label=str(one.get("label", "")),
            result=str(one.get("result", "")),
            inputs=[source for source in one["inputs"] if isinstance(source, int) and 0 <= source < place],
        )
        for place, one in enumerate(listed)
    ] or None
