"""Gives kernels their bytes and FLOPs: the source's where it has them, else an estimate from their operator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kprof_trace.knowledge import costs as formulas
from kprof_trace.knowledge.operators import COMPILED_KERNEL, SAVES_FOR_BACKWARD, Computation
from kprof_trace.model.args import TEXT, Arg
from kprof_trace.model.columns import Amounts, Ids, Mask, Rows, marked, pick, reduce_by, run_starts, spread
from kprof_trace.model.fields import Mark
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.tables import Costs
from kprof_trace.passes.enrich import operators
from kprof_trace.passes.enrich.capture_faults import some_names
from kprof_trace.passes.enrich.estimates import Estimates, of_operators

_FROM_SHAPES, _SHARED = "from tensor shapes", "its share, by time, of its operator's"
_CLOCK_RESOLUTION_NS = 1000  # of the coarsest profilers


def estimate(part: Part, diagnostics: Diagnostics) -> Part:
    """Fill in the costs of a part whose work already has its operators."""
    part = _for_device_kernels(part) if part.uses_accelerator else _for_cpu_kernels(part, diagnostics)
    costs, is_work = part.costs, marked(part.work.row, len(part.events))
    return replace(part, costs=costs.where(is_work[costs.row] & ((costs.bytes >= 0) | (costs.flops >= 0))))


def estimate_again(part: Part) -> Part:
    """Fill in the costs of a saved part that lacks derived columns. Its arguments are left unchanged."""
    return estimate(part, Diagnostics()).with_events(args=part.events.args)


def _for_cpu_kernels(part: Part, diagnostics: Diagnostics) -> Part:
    rows = part.named(part.work.row[part.events.are(Kind.OPERATOR, part.work.row)], formulas.formula_for)
    estimates = stated_or_estimated(part, rows)
    seconds = (part.events.end[rows] - part.events.start[rows] + _CLOCK_RESOLUTION_NS) / 1e9
    reads_all = ~part.map_names(rows, COMPILED_KERNEL.match, bool)  # a generated kernel may read part of an input
    too_fast = estimates.flops > formulas.CPU_LIMIT_FLOPS * seconds
    too_fast |= reads_all & (estimates.bytes > formulas.CPU_LIMIT_BYTES_PER_S * seconds)
    # With dense tensors, the computation cannot have run on this CPU. With sparse ones, the estimate is wrong.
    unreal = rows[too_fast & estimates.dense]
    diagnostics.add(Reason.IMPOSSIBLE_RATE, len(unreal), detail=some_names(part, unreal))
    if len(unreal):
        entries = part.graph_entries.take(~np.isin(part.graph_entries.row, unreal))
        part = replace(part, work=part.work.take(~np.isin(part.work.row, unreal)), graph_entries=entries)
    usable = ~too_fast & ~_aborted_by_checkpointing(part, rows, estimates.flops)
    return _with_estimates(part, rows[usable], estimates.where(usable), np.zeros(int(usable.sum()), bool))


def _aborted_by_checkpointing(part: Part, rows: Rows, flops: Amounts) -> Mask:
    """Mark the matmuls that activation checkpointing aborted before they computed anything.

    It stops recomputing a layer once it has the last matmul's inputs, from inside that matmul. Such a call contains
    only the saving of its inputs, whereas one that goes on to compute calls other operators too.
    """
    if part.pool.find(SAVES_FOR_BACKWARD[0]) < 0:
        return np.zeros(len(rows), bool)
    every, products = part.rows(Kind.OPERATOR), rows[flops > 0]
    again = products[part.holding(part.having(Trait.BACKWARD, every), products) >= 0]
    parent = part.holding(again, every)
    is_inside = (parent >= 0) & (part.events.start[every] > part.events.start[parent])
    saves = np.isin(part.events.name[every], [part.pool.find(name) for name in SAVES_FOR_BACKWARD])
    return np.isin(rows, parent[is_inside & saves]) & ~np.isin(rows, parent[is_inside & ~saves])


def _for_device_kernels(part: Part) -> Part:
    launches = part.launches.take(part.events.are(Kind.KERNEL, part.launches.row))
    owner = part.holding(costed_operators(part, part.work.operator_call), launches.call)
    return share_out(part, launches.row[owner >= 0], owner[owner >= 0], partial(stated_or_estimated, part))


def costed_operators(part: Part, owners: Rows) -> Rows:
    """Return the operators whose cost their kernels share. `owners` are those that own some work."""
    rows = part.rows(Kind.OPERATOR)
    computation = operators.computations(part, rows)
    is_wrapper = (computation == Computation.MAYBE) & ~marked(owners[owners >= 0], len(part.events))[rows]
    return part.outermost(part.named(rows[(computation != Computation.DELEGATE) & ~is_wrapper], formulas.formula_for))


def share_out(part: Part, kernels: Rows, owner: Ids, costs_of: Callable[[Ids, Ids], Estimates]) -> Part:
    """Split each call's cost among its kernels, in proportion to their durations.

    `owner` has each kernel's call, and `costs_of` takes distinct calls with the name of each one's longest kernel.
    """
    events = part.events
    duration = np.where(events.have(Trait.IMPLAUSIBLE, kernels), 0, events.end[kernels] - events.start[kernels])
    longest_first = np.lexsort((-duration, owner))
    kernels, owner, duration = kernels[longest_first], owner[longest_first], duration[longest_first]
    is_longest = run_starts(owner)
    call, main_kernels = np.cumsum(is_longest) - 1, events.name[kernels[is_longest]]
    totals = costs_of(owner[is_longest], main_kernels)
    totals = replace(totals, precision=_as_computed(part, totals.precision, main_kernels))
    # If one duration is implausible, the split among the others would be wrong too.
    is_doubtful = marked(call[events.have(Trait.IMPLAUSIBLE, kernels)], len(totals))[call]
    fraction = duration / np.maximum(np.bincount(call, duration), 1)[call]

    def split(amounts: Amounts) -> Amounts:
        """Split the amounts. The longest kernel gets the rounding remainder, so that the sum is exact."""
        parts = np.where(is_longest, 0, amounts[call] * fraction).astype(np.int64)
        parts[is_longest] = amounts - reduce_by(np.add, call, parts, len(amounts))
        return np.where(amounts[call] < 0, -1, parts)

    amounts: dict[str, Any] = {name: split(vars(totals)[name]) for name in ("bytes", "flops", "masked_flops")}
    # A generated kernel may read a small part of an input, as of an embedding's table, and then beats any cache.
    too_fast = amounts["bytes"] > formulas.GPU_LIMIT_BYTES_PER_S * (duration + _CLOCK_RESOLUTION_NS) / 1e9
    is_generated = part.map_names(kernels, COMPILED_KERNEL.match, bool)
    amounts["bytes"][too_fast & ~totals.are_bytes_stated[call] & is_generated] = -1
    is_shared = np.bincount(call)[call] > 1
    usable = ~(is_doubtful & is_shared)
    return _with_estimates(
        part, kernels[usable], replace(totals.take(call), **amounts).where(usable), is_shared[usable]
    )


def _as_computed(part: Part, precision: Ids, kernel_names: Ids) -> Ids:
    is_float32 = precision == part.pool.intern("fp32")
    names = np.where(is_float32, kernel_names, 0)
    found = part.convert_texts(formulas.precision_on_device, names)
    return np.where(is_float32, found, precision)


def stated_or_estimated(part: Part, rows: Rows, kernel_names: Ids | None = None) -> Estimates:
    found, stated = of_operators(part, rows, kernel_names), _stated(part, rows)
    is_other_count = (stated["flops"] >= 0) & (stated["flops"] != found.flops)
    size, flops = _either(stated["bytes"], found.bytes), _either(stated["flops"], found.flops)
    masked = np.where(is_other_count, 0, found.masked_flops)
    return replace(found, bytes=size, flops=flops, masked_flops=masked, are_bytes_stated=stated["bytes"] >= 0)


def _stated(part: Part, rows: Rows) -> dict[str, Amounts]:
    if not len(part.costs):
        return {"bytes": np.full(len(rows), -1), "flops": np.full(len(rows), -1)}
    index = spread(part.costs.row, np.arange(len(part.costs), dtype=np.int32), len(part.events))[rows]
    return {"bytes": pick(part.costs.bytes, index), "flops": pick(part.costs.flops, index)}


def _either(preferred: Amounts, otherwise: Amounts) -> Amounts:
    return np.where(preferred >= 0, preferred, otherwise)


def _with_estimates(part: Part, rows: Rows, estimates: Estimates, is_shared: Mask) -> Part:
    """Fill in what was not measured."""
    is_estimate = part.events.have(Trait.ESTIMATED, rows)
    measured = {key: np.where(is_estimate, -1, amounts) for key, amounts in _stated(part, rows).items()}
    added = {key: np.where(amounts >= 0, -1, vars(estimates)[key]) for key, amounts in measured.items()}
    amounts = {key: _either(measured[key], added[key]) for key in added}
    masked = np.where(added["flops"] >= 0, estimates.masked_flops, 0)
    costs = Costs.of(rows, **amounts, masked_flops=masked, precision=estimates.precision)
    gains = (added["bytes"] >= 0) | (added["flops"] >= 0)
    costs = costs.where(gains | (estimates.precision > 0))
    untouched = part.costs.take(~marked(costs.row, len(part.events))[part.costs.row])
    part = replace(part, costs=Costs.concat([untouched, costs])).with_traits(rows[gains], Trait.ESTIMATED)
    mark = np.where(is_shared[gains], part.pool.intern(_SHARED), part.pool.intern(_FROM_SHAPES))
    shown = {key: Arg.of(cells[gains], cells[gains] >= 0) for key, cells in added.items()}
    return part.with_args(rows[gains], shown | {Mark.ESTIMATED: Arg.of(mark, True, TEXT)})
