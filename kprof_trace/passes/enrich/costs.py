"""Gives kernels their bytes and FLOPs: the source's where it has them, else an estimate."""

from __future__ import annotations

import numpy as np

from kprof_trace.knowledge import costs, tensors
from kprof_trace.model import operators
from kprof_trace.model.args import TEXT, Arg, parse_json
from kprof_trace.model.columns import Column, combine, run_starts
from kprof_trace.model.kinds import COUNTED_ELSEWHERE, ESTIMATED, MTIA_CATEGORY, Kind
from kprof_trace.model.launches import Launches
from kprof_trace.model.part import Part

_FROM_SHAPES = "from tensor shapes"


def attach(part: Part, launches: Launches) -> Part:
    part = _with_mtia_sizes(part)
    rows = part.rows(Kind.OPERATOR)
    if not len(rows):
        return part
    if not operators.runs_on_gpu(part):
        kernels = part.named(operators.working_operators(part), costs.formula_for)
        return _with_costs(part, kernels, *_costs(part, kernels), np.ones(len(kernels), bool))

    launches = launches.take(part.kind[launches.work] == Kind.KERNEL)
    owner = operators.holding(part, operators.outermost(part, part.named(rows, costs.formula_for)), launches.call)
    work, owner = launches.work[owner >= 0], owner[owner >= 0]
    # An operator's work is counted once, on the longest of its kernels.
    order = np.lexsort((part.events.start[work] - part.events.end[work], owner))
    work, owner = work[order], owner[order]
    longest = run_starts(owner)
    size, flops = (amounts[np.cumsum(longest) - 1] for amounts in _costs(part, owner[longest]))
    return _with_costs(part, work, size, flops, longest)


def _costs(part: Part, rows: Column) -> tuple[Column, Column]:
    """Return each operator's bytes and FLOPs, or -1. A formula runs once for each distinct call."""
    names = part.events.name[rows].astype(np.int64)
    dims, types, strides, values = (part.arg(key, rows).text_ids() for key in tensors.INPUT_KEYS)
    values *= part.map_texts(names, costs.needs_values, bool)
    _, firsts, call = np.unique(combine(names, dims, types, strides, values), return_index=True, return_inverse=True)
    parsed: dict[int, object] = {}
    table = np.full((len(firsts), 2), -1, np.int64)
    for index, (name, *texts) in enumerate(
        zip(*(column[firsts].tolist() for column in (names, dims, types, strides, values)), strict=True)
    ):
        parsed |= {text: parse_json(part.pool.text(text) or "null") for text in texts if text not in parsed}
        inputs = tensors.parse_inputs(*(parsed[text] for text in texts[:3]))
        table[index] = [
            -1 if amount is None else amount for amount in costs.cost(part.pool.text(name), inputs, parsed[texts[3]])
        ]
    # Inductor states these for its templates, and for every kernel when it is asked to benchmark them.
    stated = part.arg("kernel_num_gb", rows).numbers() * 1e9, part.arg("kernel_flop", rows).numbers()
    size, flops = (
        np.where(known, np.rint(np.where(known, theirs, 0)).astype(np.int64), ours)
        for theirs, ours in zip(stated, table[call].T, strict=True)
        for known in [(theirs > 0) & (theirs < 2**62)]
    )
    return size, flops


def _with_costs(part: Part, rows: Column, size: Column, flops: Column, counts: Column) -> Part:
    """`counts` marks the rows that carry their operator's cost."""
    size = np.where(part.arg("bytes", rows).present, -1, size)
    flops = np.where(part.arg("flops", rows).present, -1, flops)
    known = (size >= 0) | (flops >= 0)
    if not known.any():
        return part
    rows, size, flops, counts = rows[known], size[known], flops[known], counts[known]
    mark = np.where(counts, part.pool.intern(_FROM_SHAPES), part.pool.intern(COUNTED_ELSEWHERE))
    added = {"bytes": Arg.of(size, counts & (size >= 0)), "flops": Arg.of(flops, counts & (flops >= 0))}
    return part.with_args(rows, added | {ESTIMATED: Arg.of(mark, True, TEXT)})


def _with_mtia_sizes(part: Part) -> Part:
    if part.pool.find(MTIA_CATEGORY) < 0:
        return part
    copies = part.rows(Kind.COPY)
    size = part.arg("size", copies).integers()
    return part.with_args(copies, {"bytes": Arg.of(size, size >= 0)})
