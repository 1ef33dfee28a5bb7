"""Reads the labels of libraries for parallel training."""

from __future__ import annotations

import re

import numpy as np

from kprof_trace.knowledge import messages
from kprof_trace.knowledge.collectives import issues_collective
from kprof_trace.model.columns import Rows
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.parallel import Library, ParallelRanges, Purpose
from kprof_trace.model.part import Part

# Such as "backward", "Backward 3", "backward_step" or "model.bwd", but not "forward_backward".
_BACKWARD = re.compile(r"^(?!.*(forward|fwd|::))(.*[\W_])?(backward|bwd)([\W_]*(pass|step|compute|\d+))*\W*$", re.I)
_OF_LIBRARIES = (
    (re.compile(r"torch(::|\.)distributed(::|\.ddp\.)reducer::"), Purpose.REDUCES, Library.DDP),
    (re.compile(r"FullyShardedDataParallel\._post_backward_hook$"), Purpose.REDUCES, Library.FSDP1),
    (re.compile(r"FullyShardedDataParallel\._pre_(forward|backward)"), Purpose.GATHERS, Library.FSDP1),
    (re.compile(r"FSDP::post_backward_reduce"), Purpose.REDUCES, Library.FSDP2),
    (re.compile(r"FSDP::all_gather"), Purpose.GATHERS, Library.FSDP2),
)


def ranges_among(part: Part, on_host: Rows) -> ParallelRanges:
    """`on_host` has the part's operators and ranges. The messages that a merge has matched are kept as they are."""
    known = part.parallel_ranges.messages
    found = [known if (known.link >= 0).any() else messages.read(part, on_host)]
    nodes = part.having(Trait.BACKWARD, on_host)
    if not len(nodes):
        found.append(ParallelRanges.of(part.named(part.rows(Kind.RANGE), _BACKWARD.search), Purpose.BACKWARD))
    calls = part.named(on_host, issues_collective)
    if len(calls):
        # There is a node for each parameter and each operator, so only those that communicate are listed.
        nodes = np.unique(part.holding(nodes, calls))
        nodes = nodes[nodes >= 0]
        purpose = part.map_names(nodes, _purpose_of_node, np.uint8)
        found.append(ParallelRanges.of(nodes, purpose).take(purpose > 0))
    if len(calls) or len(part.collectives):
        which = part.map_names(on_host, _first_library_pattern, np.int8)
        for number, (_, purpose_of_range, library) in enumerate(_OF_LIBRARIES):
            found.append(ParallelRanges.of(on_host[which == number], purpose_of_range, library))
    return ParallelRanges.concat(found)


def _purpose_of_node(name: str) -> int:
    """The names of autograd's built-in nodes end in a digit, as "MmBackward0" does."""
    return Purpose.ACCUMULATES if name.endswith("AccumulateGrad") else 0 if name[-1:].isdigit() else Purpose.CUSTOM_NODE


def _first_library_pattern(name: str) -> int:
    return next((number for number, (pattern, _, _) in enumerate(_OF_LIBRARIES) if pattern.match(name)), -1)
