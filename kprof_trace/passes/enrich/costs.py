"""Gives kernels their bytes and FLOPs: the source's where it has them, else an estimate from their operator."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from kprof_trace.knowledge import costs as formulas
from kprof_trace.knowledge import tensors
from kprof_trace.knowledge.operators import COMPILED_KERNEL, Activity
from kprof_trace.model.args import TEXT, Arg, parse_json
from kprof_trace.model.columns import (
    Amounts,
    Mask,
    Rows,
    Table,
    column,
    hash_together,
    marked,
    pick,
    run_starts,
    spread,
)
from kprof_trace.model.fields import COUNTED_ELSEWHERE, INPUT_FIELDS, Mark
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.notes import Ledger
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.tables import Costs
from kprof_trace.passes.enrich import operators
from kprof_trace.passes.enrich.capture_faults import some_names

_FROM_SHAPES = "from tensor shapes"
_CLOCK_RESOLUTION_NS = 1000  # of the coarsest profilers


@dataclass(frozen=True, eq=False)
class _Estimates(Table):
    bytes: Amounts = column(np.int64)
    flops: Amounts = column(np.int64)
    dense: Mask = column(np.bool_)  # whether its tensors hold as much as their shapes say


def estimate(part: Part, ledger: Ledger) -> Part:
    part = _for_device_kernels(part) if part.offloads else _for_cpu_kernels(part, ledger)
    costs, is_work = part.costs, marked(part.work.row, len(part.events))
    return replace(part, costs=costs.take(is_work[costs.row] & ((costs.bytes >= 0) | (costs.flops >= 0))))


def _for_cpu_kernels(part: Part, ledger: Ledger) -> Part:
    rows = part.named(part.work.row[part.events.are(Kind.OPERATOR, part.work.row)], formulas.formula_for)
    estimates = _of_operators(part, rows)
    seconds = (part.events.end[rows] - part.events.start[rows] + _CLOCK_RESOLUTION_NS) / 1e9
    reads_all = ~part.map_names(rows, lambda name: bool(COMPILED_KERNEL.match(name)), bool)  # one may only gather
    too_fast = estimates.flops > formulas.CPU_LIMIT_FLOPS * seconds
    too_fast |= reads_all & (estimates.bytes > formulas.CPU_LIMIT_BYTES_PER_S * seconds)
    # With dense tensors the computation cannot have happened here. With sparse ones the estimate is at fault.
    unreal = rows[too_fast & estimates.dense]
    ledger.add(Reason.IMPOSSIBLE_RATE, len(unreal), detail=some_names(part, unreal))
    if len(unreal):
        entries = part.graph_entries.take(~np.isin(part.graph_entries.row, unreal))
        part = replace(part, work=part.work.take(~np.isin(part.work.row, unreal)), graph_entries=entries)
    rows = rows[~too_fast]
    return _with_estimates(part, rows, estimates.take(~too_fast), np.ones(len(rows), bool))


def _for_device_kernels(part: Part) -> Part:
    """An operator's cost is counted once, on the longest of its kernels."""
    events, rows = part.events, part.rows(Kind.OPERATOR)
    runs_itself = operators.activities(part, rows) != Activity.DELEGATE
    costed = part.outermost(part.named(rows[runs_itself], formulas.formula_for))
    launches = part.launches.take(events.are(Kind.KERNEL, part.launches.row))
    owner = part.holding(costed, launches.call)
    kernels, owner = launches.row[owner >= 0], owner[owner >= 0]

    trusted_duration = np.where(events.have(Trait.IMPLAUSIBLE, kernels), 0, events.end[kernels] - events.start[kernels])
    longest_first = np.lexsort((-trusted_duration, owner))
    kernels, owner = kernels[longest_first], owner[longest_first]
    is_longest = run_starts(owner)
    operator_index = np.cumsum(is_longest) - 1
    return _with_estimates(part, kernels, _of_operators(part, owner[is_longest]).take(operator_index), is_longest)


def _of_operators(part: Part, rows: Rows) -> _Estimates:
    """Return each operator's cost as its source states it, or else by formula.

    That runs once for each distinct call.
    """
    names = part.events.name[rows]
    shapes, dtypes, strides, values = (part.field(field, rows).text_ids() for field in INPUT_FIELDS)
    values = np.where(part.map_texts(names, formulas.needs_values, bool), values, 0)
    call_columns = (names, shapes, dtypes, strides, values)
    _, firsts, call = np.unique(hash_together(*call_columns), return_index=True, return_inverse=True)
    parsed: dict[int, object] = {}
    found = []
    for name, *texts in zip(*(cells[firsts].tolist() for cells in call_columns), strict=True):
        parsed |= {text: parse_json(part.pool.text(text) or "null") for text in texts if text not in parsed}
        *described, concrete = (parsed[text] for text in texts)
        inputs = tensors.parse_inputs(*described)
        amounts = [-1 if amount is None else amount for amount in formulas.cost(part.pool.text(name), inputs, concrete)]
        found.append((*amounts, all(tensor.strided for tensor in inputs if tensor)))
    estimates = _Estimates.of(*zip(*found, strict=True)).take(call)
    stated = _stated(part, rows)
    return _Estimates(
        _either(stated["bytes"], estimates.bytes), _either(stated["flops"], estimates.flops), estimates.dense
    )


def _stated(part: Part, rows: Rows) -> dict[str, Amounts]:
    index = spread(part.costs.row, np.arange(len(part.costs), dtype=np.int32), len(part.events))[rows]
    return {"bytes": pick(part.costs.bytes, index), "flops": pick(part.costs.flops, index)}


def _either(preferred: Amounts, otherwise: Amounts) -> Amounts:
    return np.where(preferred >= 0, preferred, otherwise)


def _with_estimates(part: Part, rows: Rows, estimates: _Estimates, carries: Mask) -> Part:
    """Fill in what was not measured. `carries` marks the rows on which their operator's cost is counted."""
    is_estimate = part.events.have(Trait.ESTIMATED, rows)
    measured = {key: np.where(is_estimate, -1, amounts) for key, amounts in _stated(part, rows).items()}
    wanted = {key: np.where(amounts >= 0, -1, vars(estimates)[key]) for key, amounts in measured.items()}
    gains = (wanted["bytes"] >= 0) | (wanted["flops"] >= 0)
    if not gains.any():
        return part
    rows, carries = rows[gains], carries[gains]
    added = {key: np.where(carries, amounts[gains], -1) for key, amounts in wanted.items()}

    costs = Costs.of(rows, **{key: _either(measured[key][gains], added[key]) for key in added})
    untouched = part.costs.take(~marked(rows, len(part.events))[part.costs.row])
    part = replace(part, costs=Costs.concat([untouched, costs]))
    part = part.with_traits(rows, np.where(carries, Trait.ESTIMATED, Trait.ESTIMATED | Trait.COST_ELSEWHERE))
    mark = np.where(carries, part.pool.intern(_FROM_SHAPES), part.pool.intern(COUNTED_ELSEWHERE))
    shown = {key: Arg.of(amounts, amounts >= 0) for key, amounts in added.items()}
    return part.with_args(rows, shown | {Mark.ESTIMATED: Arg.of(mark, True, TEXT)})
