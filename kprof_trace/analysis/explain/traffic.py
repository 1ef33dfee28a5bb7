"""What each collective of a part carries, as far as its place in the step shows: gradients, parameters or neither.

The size of a message cannot show that. But tensor parallelism communicates in both passes, whereas gradients are
reduced only in the backward pass or right after it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np

from kprof_trace.analysis.explain.candidates import Candidate, Evidence, with_faster_tasks
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.part_graph import Change, PartGraph
from kprof_trace.analysis.summary.collectives import message_sizes
from kprof_trace.knowledge import tensors
from kprof_trace.knowledge.categories import Category
from kprof_trace.knowledge.collectives import POINT_TO_POINT
from kprof_trace.knowledge.costs.call import tensors_among
from kprof_trace.model import intervals, training
from kprof_trace.model.args import parse_json
from kprof_trace.model.columns import FOREVER, Amounts, Ids, Mask, Rows, Table, Times, group_ids, pick
from kprof_trace.model.fields import Field
from kprof_trace.model.parallel import Purpose
from kprof_trace.model.part import Part
from kprof_trace.model.training import Pass

SMALL_BYTES = 2**16  # a shorter message is mostly latency, and is a loss, a norm or a flag
_PRODUCTS = (Category.MATMUL, Category.CONVOLUTION, Category.ATTENTION)
UNMATCHED = "Some have no partners in the trace, so waiting for a late rank counts as transfer."


@dataclass
class Needless(Evidence):
    """Collectives that a job can do without. A subclass's own fields describe one usual step of one rank."""

    has_unmatched: bool = False

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        usual = max(parts, key=lambda part: part.count)
        return replace(super().total(parts), **{name: vars(usual)[name] for name in cls.__annotations__})


N = TypeVar("N", bound=Needless)


@dataclass(frozen=True, eq=False)
class Traffic(Table):
    """A part's collectives, in the order in which they were issued."""

    task: Rows
    issued: Times
    operation: Ids  # a text
    group: Ids
    ranks: Amounts  # 0 if unknown
    bytes: Amounts  # of the message, as in the summary
    item_size: Amounts  # 0 if unknown
    library: Ids  # whose range it was issued in
    is_message: Mask  # between two ranks
    reduces: Mask  # it is an all-reduce or a reduce-scatter that is not known to be small
    gathers: Mask  # likewise an all-gather
    update: Ids  # how many updates of an optimizer came before it
    backward: Ids  # how many backward passes had begun before it
    in_backward: Mask
    of_gradients: Mask
    of_parameters: Mask

    @property
    def signature(self) -> Ids:
        """A number that is equal for the repeats of one collective between two updates."""
        return group_ids(self.update, self.operation, self.group, self.bytes)[0]


def of(graph: PartGraph) -> Traffic:
    """Several findings ask for this, so the graph keeps it."""
    if Traffic not in graph.derived:
        graph.derived[Traffic] = _classified(graph)
    found: Traffic = graph.derived[Traffic]
    return found


def _classified(graph: PartGraph) -> Traffic:
    index, part, tasks = graph.host.index, graph.host.part, graph.tasks
    position = index.positions_in(part.collectives.row)[tasks.row]
    task = np.flatnonzero((position >= 0) & (tasks.cause == Cause.COMMUNICATION) & (tasks.issued > -FOREVER))
    task = task[np.lexsort((tasks.start[task], tasks.issued[task]))]
    if not len(task):
        return Traffic(*(np.zeros(0, bool if kind == "Mask" else int) for kind in Traffic.__annotations__.values()))
    found, issued = part.collectives.take(position[task]), tasks.issued[task]
    sizes, ranges = message_sizes(index, found), part.parallel_ranges
    is_large = (sizes.bytes < 0) | (sizes.bytes >= SMALL_BYTES)

    def are(*names: str) -> Mask:
        return part.map_texts(sizes.operation, names.__contains__, bool)

    def inside(purpose: Purpose) -> Rows:
        own = np.flatnonzero(ranges.purpose == purpose)
        start, end = graph.host.spans(ranges.row[own])
        called = graph.host.point(graph.host.thread[tasks.call[task]], issued)
        held = intervals.around(np.zeros_like(start), start, end, np.zeros_like(called), called)
        return np.where(tasks.call[task] >= 0, pick(own, held), -1)

    work = training.computing(part)
    is_backward = work.of_pass == Pass.BACKWARD
    # Only a product shows that the next forward pass has begun. Libraries copy and scale gradients outside autograd.
    is_product = np.isin(index.category[index.row_in_work[work.row]], _PRODUCTS)
    marks = work.take(is_backward | is_product)
    is_backward = marks.of_pass == Pass.BACKWARD
    last = np.searchsorted(marks.issued, issued, "right") - 1
    begun = np.cumsum(np.diff(is_backward.astype(int), prepend=0) > 0)
    update = np.searchsorted(training.update_ends(part), issued)
    in_backward = training.are_in_backward(part, issued)
    same_update = np.searchsorted(training.update_ends(part), pick(marks.issued, last)) == update
    in_forward = ~in_backward & ~((pick(marks.of_pass, last) == Pass.BACKWARD) & same_update)

    reduces, gathers = are("allreduce", "reducescatter") & is_large, are("allgather") & is_large
    reducer, gatherer = inside(Purpose.REDUCES), inside(Purpose.GATHERS)
    # A group that reduces in the forward pass carries activations.
    is_tensor_parallel = np.isin(found.group, found.group[reduces & in_forward])
    is_unlabelled = ~is_tensor_parallel & (inside(Purpose.CUSTOM_NODE) < 0) & (sizes.bytes >= 0)
    is_labelled = (reducer >= 0) | (inside(Purpose.ACCUMULATES) >= 0)
    of_gradients = reduces & (is_labelled | (is_unlabelled & ~in_forward))
    shards = np.isin(found.group, found.group[of_gradients]) & ~is_tensor_parallel
    library = np.maximum(pick(ranges.library.astype(np.int64), np.where(reducer >= 0, reducer, gatherer)), 0)
    return Traffic(
        task=task,
        issued=issued,
        operation=sizes.operation,
        group=found.group,
        ranks=sizes.ranks,
        bytes=sizes.bytes,
        item_size=_item_sizes(part, found.row, found.elements, sizes.sent),
        library=np.where(of_gradients & (library == 0), _library_that_reduces(part), library),
        is_message=tasks.is_message[task] | are(*POINT_TO_POINT),
        reduces=reduces,
        gathers=gathers,
        update=update,
        backward=np.maximum(pick(begun, last), 0),
        in_backward=in_backward,
        of_gradients=of_gradients,
        of_parameters=gathers & ((gatherer >= 0) | (shards & (inside(Purpose.CUSTOM_NODE) < 0))),
    )


def _library_that_reduces(part: Part) -> int:
    """DDP issues a bucket's all-reduce just after the range in which it fills it."""
    ranges = part.parallel_ranges
    return int(ranges.library[ranges.purpose == Purpose.REDUCES].max(initial=0))


def _item_sizes(part: Part, rows: Rows, elements: Amounts, sent: Amounts) -> Amounts:
    def of_first_input(dtypes: str) -> int:
        found = tensors_among(tensors.parse_inputs([[1]], parse_json(dtypes or "null"), None))
        return found[0].item_size if found else 0

    stated = np.where((elements > 0) & (sent > 0), sent // np.maximum(elements, 1), 0)
    dtypes = part.field(Field.INPUT_DTYPES, rows).text_ids()
    return np.where(stated > 0, stated, part.map_texts(dtypes, of_first_input, np.int64))


def without(graph: PartGraph, chosen: Traffic, evidence: N, ranges: Rows) -> Iterator[Candidate[N]]:
    """Yield a candidate whose fix removes these collectives, and what a library does for them in these ranges."""
    host, tasks = graph.host, graph.tasks
    on_host = graph.intervals.within(host.spans(ranges)) & graph.is_own
    called = host.point(host.thread[tasks.call], tasks.issued)
    launched = tasks.is_launched & (tasks.cause != Cause.COMMUNICATION) & intervals.covers(*host.spans(ranges), called)
    around = graph.change(np.where(on_host, 0, 1), np.where(launched, 0, 1))
    has_unmatched = bool((tasks.collective[chosen.task] < 0).any())
    evidence = replace(evidence, around_ns=-int(around.by.sum()), has_unmatched=has_unmatched)
    for found in with_faster_tasks(graph, chosen.task, 0, evidence):
        yield replace(found, change=Change.concat([Change.of() if found.change is None else found.change, around]))
