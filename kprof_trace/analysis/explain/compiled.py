"""What the findings about compilation share: how they name a function, and the advice for a guard that fails."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kprof_trace.analysis.explain.candidates import Candidate, E, without_intervals, zero_factors
from kprof_trace.analysis.explain.graph.host_intervals import LONG_NS
from kprof_trace.analysis.explain.graph.part_graph import Change, PartGraph
from kprof_trace.analysis.explain.locations import SourceLocation
from kprof_trace.knowledge import compiler
from kprof_trace.knowledge.compiler import Guarded
from kprof_trace.model.columns import Mask, groups
from kprof_trace.model.fields import Field
from kprof_trace.model.part import Part

FIND_BREAKS = "torch.compile(model, fullgraph=True)"


class Advice(NamedTuple):
    words: str
    code: str | None = None


_FOR_GUARD = {
    Guarded.SIZE: Advice(
        "The shape of {value} changes. Mark that dimension as dynamic before the call, or pad it to a few sizes.",
        "torch._dynamo.mark_dynamic({value}, {dimension})",
    ),
    Guarded.SHAPE: Advice(
        "The code is specialized on a tensor's shape or strides in a way that dynamic sizes do not cover. Pad the "
        "inputs to a few sizes, and make them contiguous."
    ),
    Guarded.TENSOR_TYPE: Advice(
        "Give {value} the same dtype, device and requires_grad in every call, by converting it before the call.",
        "{value} = {value}.to(device, dtype)",
    ),
    Guarded.LENGTH: Advice(
        "The length of {value} changes. Change it outside the compiled function, or use it only in a helper that is "
        "not compiled.",
        "@torch.compiler.disable  # on a helper that uses {value}",
    ),
    Guarded.STRING: Advice(
        "{value} is a string, and each new one is compiled as a constant. Test it outside the compiled function, and "
        "pass in the result.",
        'compiled(..., matches={value} == "the text that it tests for")',
    ),
    Guarded.NUMBER: Advice(
        "{value} is a Python number, and each new one is compiled as a constant. Keep it in a tensor, and do not "
        "branch on it.",
        "{value} = torch.tensor({value})",
    ),
    Guarded.IDENTITY: Advice(
        "{value} is checked by its id, and is a new object each time. Create it once, outside the loop, and reuse it."
    ),
    Guarded.TEMPORARY: Advice(
        "A temporary object, such as a bound method, is in use across a graph break, and is checked by its id. Remove "
        "that break, or give the call that causes it a statement of its own.",
        FIND_BREAKS,
    ),
    Guarded.MODE: Advice("Call it under the same grad mode, autocast and number of threads each time."),
    Guarded.OTHER: Advice(
        "Keep what the guard checks the same in every call, or use it only in a helper that is not compiled.",
        "@torch.compiler.disable  # on the helper",
    ),
}
_FOR_UNKNOWN_GUARD = Advice(
    "Keep what the guards check the same: pad or mark_dynamic shapes, and pass changing numbers as tensors. "
    "TORCH_LOGS=recompiles, or kprof_trace.record(), gives the guard.",
    "torch._logging.set_logs(recompiles=True)",
)


def advice_for_guard(reason: str) -> Advice:
    if not reason:
        return _FOR_UNKNOWN_GUARD
    guard = compiler.guard_of(reason)
    words, code = _FOR_GUARD[guard.checks]
    return Advice(words.format(**guard._asdict()), code and code.format(**guard._asdict()))


def text_of(part: Part, field: Field, row: int) -> str:
    return part.pool.text(int(part.field(field, np.array([row])).text_ids()[0]))


def function_name(function: str, compile_id: str) -> str:
    """An imported trace has only Dynamo's number for a function, or not even that."""
    number = compiler.function_number(compile_id)
    return compiler.function_title(function) or (number and f"compiled function {number}")


def at_line(location: SourceLocation, line: str) -> SourceLocation:
    """Prefer the line that Dynamo gave to that of the call."""
    return location._replace(line=line or location.line)


def without_overhead(graph: PartGraph, chosen: Mask, evidence: E) -> Iterator[Candidate[E]]:
    """Like `without_intervals`, for a finding that supersedes `host-work`.

    `Change.together` sees that two fixes remove the same time only if their amounts are equal. So the long intervals
    of each name, which are what that finding removes, are kept as amounts of their own.
    """
    for candidate in without_intervals(graph, chosen, evidence):
        rows = np.flatnonzero(chosen)
        names = np.where(graph.intervals.duration[rows] >= LONG_NS, graph.intervals.label[rows], -1)
        changes = [graph.change(zero_factors(rows[members], len(chosen))) for _, members in groups(names)]
        candidate.change = Change.concat(changes)
        yield candidate
