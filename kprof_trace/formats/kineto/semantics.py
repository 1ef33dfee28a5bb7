"""Translates the names and arguments of Kineto's events into the model's traits and tables."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from kprof_trace.formats import launches
from kprof_trace.formats.kineto import collectives
from kprof_trace.model.columns import Amounts, Rows, in_blocks, marked
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import FLAGS, Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.model.tables import Costs

STEP_NAME = re.compile(r"ProfilerStep#([0-9]{1,18})$")
_HOST_COLLECTIVE = re.compile(r"(gloo|mpi|ucc):\w")
_TRAITS_BY_NAME = {
    STEP_NAME: Trait.STEP,
    re.compile("autograd::engine::evaluate_function"): Trait.BACKWARD,
    re.compile("## Call CompiledFxGraph"): Trait.COMPILED_GRAPH,
    re.compile(r"(gloo|mpi|ucc|nccl):\w"): Trait.COLLECTIVE_CALL,
    # Dynamo times other things too, such as the recording of a CUDA graph, in which operators really run.
    re.compile(
        r"(dynamo|entire_frame_compile|entire_backward_compile|compile_fx_aot)$"
        r"|(_compile\b|compile_fx|create_aot_dispatcher_function|backward\._backward_impl).* \(dynamo_timed\)$"
    ): Trait.COMPILING,
}
_ALIASES = {
    Field.INPUT_SHAPES: "Input Dims",
    Field.INPUT_DTYPES: "Input type",
    Field.INPUT_STRIDES: "Input Strides",
    Field.INPUT_VALUES: "Concrete Inputs",
    Field.SEQUENCE: "Sequence number",
    Field.FORWARD_THREAD: "Fwd thread id",
    Field.STACK: "Call stack",
    Field.COLLECTIVE_NAME: "Collective name",
    Field.COLLECTIVE_GROUP: "Process Group Name",
    Field.COLLECTIVE_NUMBER: "Seq",
    Field.COLLECTIVE_MEMBERS: "Process Group Ranks",
    Field.SOURCE_RANK: "Src Rank",
    Field.DESTINATION_RANK: "Dst Rank",
}


def describe(part: Part) -> Part:
    """Fill in the traits, launches and collectives of a part whose events have their kinds and tracks."""
    named = part.rows(Kind.OPERATOR | Kind.RANGE | Kind.DEVICE_RANGE)
    part = launches.describe(part.with_traits(named, part.map_names(named, traits_of, FLAGS)))
    calls = part.having(Trait.COLLECTIVE_CALL, part.rows(Kind.OPERATOR | Kind.RANGE))
    on_host = collectives.of_rows(part, part.named(calls, _HOST_COLLECTIVE.match))
    aliases = {field: key for field, key in _ALIASES.items() if part.pool.find(key) >= 0}
    return collectives.describe(replace(part, aliases=aliases), on_host)


def stated_costs(part: Part) -> Costs:
    if max(part.pool.find("bytes"), part.pool.find("flops")) < 0:
        return Costs.of()
    rows = part.rows(Kind.DEVICE_WORK | Kind.OPERATOR)
    rows = rows[in_blocks(lambda some: part.arg("bytes", some).present | part.arg("flops", some).present, rows)]
    size, flops = (np.maximum(part.arg(key, rows).integers(), -1) for key in ("bytes", "flops"))
    return Costs.of(rows, size, flops).take((size >= 0) | (flops >= 0))


def with_costs(part: Part) -> Part:
    """Add the stated costs, and the estimates that Inductor gives for templates and for kernels that it benchmarks."""
    stated = stated_costs(part)
    if max(part.pool.find("kernel_num_gb"), part.pool.find("kernel_flop")) < 0:
        return replace(part, costs=stated)
    rows = part.rows(Kind.OPERATOR)
    rows = rows[~marked(stated.row, len(part.events))[rows]]
    size, flops = _positive(part, "kernel_num_gb", rows, 1e9), _positive(part, "kernel_flop", rows, 1)
    estimates = Costs.of(rows, size, flops).take((size >= 0) | (flops >= 0))
    return replace(part.with_traits(estimates.row, Trait.ESTIMATED), costs=Costs.concat([stated, estimates]))


def traits_of(name: str) -> Trait:
    return next((trait for pattern, trait in _TRAITS_BY_NAME.items() if pattern.match(name)), Trait.NONE)


def _positive(part: Part, key: str, rows: Rows, scale: float) -> Amounts:
    values = part.arg(key, rows).numbers()
    usable = (values > 0) & (values < 2**62 / scale)
    return np.where(usable, np.rint(np.where(usable, values, 0) * scale), -1).astype(np.int64)
