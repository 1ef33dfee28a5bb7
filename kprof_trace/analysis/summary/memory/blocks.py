"""What predicting a peak must know of a model: its repeated blocks, its batch, and the width of its gradients."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kprof_trace.analysis.index import Index
from kprof_trace.knowledge import frames, tensors
from kprof_trace.model import paths
from kprof_trace.model.args import parse_json
from kprof_trace.model.columns import FOREVER, Ids, Rows, Table, Times, column, distinct, reduce_by
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.parallel import Library
from kprof_trace.model.part import Part

# Operators whose first input usually begins with the batch. Attention moves it before its linear layers.
_BATCH_FIRST = tuple(map(re.compile, (r"aten::conv\dd$", r"aten::(layer|rms)_norm$", r"aten::linear$")))
_RECENT_INPUTS = 5


@dataclass(frozen=True, eq=False)
class BlockCalls(Table):
    """The forward calls of one class of module at one depth, in order, each with its share of a backward pass."""

    start: Times = column(np.int64)
    end: Times = column(np.int64)
    backward_start: Times = column(np.int64)
    backward_end: Times = column(np.int64)
    work_ns: Times = column(np.int64)
    module: Ids = column(np.int64)  # a hash of its path


class Input(NamedTuple):
    """The first input of an operator that shows the batch."""

    time: int
    operator: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Model:
    blocks: dict[tuple[str, int], BlockCalls]  # by class and depth
    recomputes: bool  # it has checkpoints already
    inputs: list[Input]  # in order
    gradient_bytes: int | None  # of one element
    is_sharded: bool

    @classmethod
    def of(cls, index: Index) -> Model:
        part, (rows, path) = index.part, index.scopes("module")
        is_again = index.finder.callers.backward_node(rows) >= 0
        is_sharded = np.isin(part.parallel_ranges.library, (Library.FSDP1, Library.FSDP2)).any()
        is_sharded |= any("ZeroRedundancy" in name for name in part.names(_having(part, Trait.OPTIMIZER_STEP)))
        found = _blocks(index, rows[~is_again], path[~is_again])
        return cls(found, bool(is_again.any()), _inputs(part), _gradient_bytes(part), bool(is_sharded))

    def batch_between(self, start: int, end: int) -> Input | None:
        """Return the first input that has the commonest first size among the last few in that time."""
        own = [one for one in self.inputs if start <= one.time <= end]
        usual = Counter(one.shape[0] for one in own[-_RECENT_INPUTS:]).most_common(1)
        return next((one for one in own if one.shape[0] == usual[0][0]), None)

    @classmethod
    def joined(cls, parts: Sequence[Model]) -> Model:
        blocks = defaultdict(list)
        for one in parts:
            for kind, calls in one.blocks.items():
                blocks[kind].append(calls)
        return cls(
            {kind: BlockCalls.concat(calls) for kind, calls in blocks.items()},
            any(one.recomputes for one in parts),
            [found for one in parts for found in one.inputs],
            next((one.gradient_bytes for one in parts if one.gradient_bytes), None),
            any(one.is_sharded for one in parts),
        )


def _having(part: Part, trait: Trait) -> Rows:
    return part.having(trait, part.rows(Kind.OPERATOR | Kind.RANGE))


def _blocks(index: Index, rows: Rows, path: Ids) -> dict[tuple[str, int], BlockCalls]:
    """A block has modules inside it, and at least one sibling or cousin of its class."""
    part, callers, events = index.part, index.finder.callers, index.part.events
    parents = {paths.parent(part.pool.text(text)) for text in distinct(path)}
    parents |= {above for text in parents for above in paths.with_ancestors(text)}
    has_children = part.map_texts(path, parents.__contains__, bool)
    rows, path = rows[has_children], path[has_children]
    stated, kinds = part.field(Field.MODULE_CLASS, rows).text_ids(), defaultdict(list)
    for at, (row, text, of_class) in enumerate(zip(rows.tolist(), path.tolist(), stated.tolist(), strict=True)):
        name = part.pool.text(of_class) or frames.module_of(part.name(row)).rpartition("_")[0]
        kinds[name, len(paths.split(part.pool.text(text)))].append(at)

    nodes, work, found = _having(part, Trait.BACKWARD), index.work, {}
    forward, issuers = callers.forward_operator(nodes), index.on_host(work.row)
    for kind, members in kinds.items():
        if not kind[0] or len(set(path[members].tolist())) < 2:
            continue
        calls, place = rows[members], np.append(index.positions_in(rows[members]), -1)
        of_node, of_work = (place[callers.around(calls, inner)] for inner in (forward, issuers))
        own, ran = of_node >= 0, of_work >= 0
        table = BlockCalls.of(
            events.start[calls],
            events.end[calls],
            reduce_by(np.minimum, of_node[own], events.start[nodes[own]], len(calls), FOREVER),
            reduce_by(np.maximum, of_node[own], events.end[nodes[own]], len(calls), -FOREVER),
            reduce_by(np.add, of_work[ran], work.duration[ran], len(calls)),
            part.hash_texts(path[members]),
        )
        found[kind] = table.take(np.argsort(table.start, kind="stable"))
    return found


def _inputs(part: Part) -> list[Input]:
    """Take the calls in training, or all of them if the job does not train."""
    operators = part.rows(Kind.OPERATOR)
    trained = operators[part.field(Field.SEQUENCE, operators).integers() >= 0]
    for pattern in _BATCH_FIRST:
        rows = part.in_time_order(part.named(trained if len(trained) else operators, pattern.match))
        listed = part.map_texts(part.field(Field.INPUT_SHAPES, rows).text_ids(), tensors.shapes_in)
        calls = zip(part.events.start[rows].tolist(), part.map_names(rows, str), listed, strict=True)
        if found := [Input(time, name, shapes[0]) for time, name, shapes in calls if shapes and len(shapes[0]) > 1]:
            return found
    return []


def _gradient_bytes(part: Part) -> int | None:
    rows = part.named(part.rows(Kind.OPERATOR), lambda name: name.endswith("AccumulateGrad"))
    listed = (
        parse_json(part.pool.text(text) or "null") for text in distinct(part.field(Field.INPUT_DTYPES, rows).text_ids())
    )
    inputs = (one for types in listed for one in tensors.parse_inputs([[]], types, None))
    return max((one.item_size for one in inputs if isinstance(one, tensors.Tensor)), default=None)
