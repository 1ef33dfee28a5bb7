"""The intervals of training that tell what an allocation is for: backward passes, updates and steps."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from kprof_trace.knowledge import operators, optimizers, tensors
from kprof_trace.model import intervals
from kprof_trace.model.columns import FOREVER, Ids, Mask, Rows, Times, pick, run_ends, run_starts
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.parallel import Purpose
from kprof_trace.model.part import Part

Spans = tuple[Times, Times]  # sorted, and apart from each other


def span_at(spans: Spans, times: Times) -> Ids:
    """Return the index of the span that holds each time, or -1."""
    found = np.searchsorted(spans[0], times, "right").astype(np.int32) - 1
    return np.where(times <= pick(spans[1], found), found, -1)


class Phases:
    """Autograd's threads work while their caller waits, so the threads are not told apart."""

    def __init__(self, part: Part) -> None:
        self.part, self._operators = part, part.rows(Kind.OPERATOR)
        on_host = part.rows(Kind.OPERATOR | Kind.RANGE)
        self._nodes, self._steps = (part.having(trait, on_host) for trait in (Trait.BACKWARD, Trait.OPTIMIZER_STEP))
        self.accumulating = self._spans(part.named(self._nodes, lambda name: name.endswith("AccumulateGrad")))
        self.zeroing = self._spans(part.named(on_host, operators.only_frees))
        self.gathering, self.reducing = (
            self._spans(part.parallel_ranges.rows_that(purpose)) for purpose in (Purpose.GATHERS, Purpose.REDUCES)
        )

    @cached_property
    def backward(self) -> Spans:
        """A pass is a run of nodes with no forward operator, update or end of a step between them."""
        part, (start, end) = self.part, self._spans(self._nodes)
        rows = self._operators[span_at((start, end), part.events.start[self._operators]) < 0]
        is_forward = part.field(Field.SEQUENCE, rows).integers() >= 0
        rows = np.append(rows[is_forward] if is_forward.any() else rows, self._steps)
        number = np.searchsorted(np.sort(np.append(part.events.start[rows], self.step_ends)), start, "right")
        return start[run_starts(number)], end[run_ends(number)]

    @cached_property
    def updates(self) -> Spans:
        """An optimizer's step may run a whole forward and backward pass first, in a closure."""
        (start, end), ends = self._spans(self._steps), np.append(-FOREVER, self.backward[1])
        return np.maximum(start, ends[np.searchsorted(ends, end, "right") - 1] + 1), end

    @cached_property
    def step_ends(self) -> Times:
        marked = np.array([step.end for step in self.part.steps], np.int64)
        return np.sort(marked if len(marked) else self._spans(self._steps)[1])

    @cached_property
    def optimizer_copies(self) -> int:
        """How many tensors the optimizer keeps for each parameter, as far as its name says."""
        part = self.part
        scaling = part.named(self._operators, optimizers.scales_momentum)
        has_momentum = bool((span_at(self.updates, part.events.start[scaling]) >= 0).any())
        return max((optimizers.copies_of_parameters(name, has_momentum) for name in part.names(self._steps)), default=0)

    def may_copy_weight(self, times: Times) -> Mask:
        """Mark the times in a copy of a matrix, or in a cast of anything but what looks like a batch of sequences."""
        part = self.part
        casts, copies = (part.named(self._operators, name.__eq__) for name in ("aten::_to_copy", "aten::clone"))

        def dimensions(rows: Rows) -> Ids:
            shapes = part.field(Field.INPUT_SHAPES, rows).text_ids()
            return part.map_texts(shapes, lambda text: len([*tensors.shapes_in(text), ()][0]), np.int64)

        return (
            span_at(self._spans(np.append(casts[dimensions(casts) != 3], copies[dimensions(copies) == 2])), times) >= 0
        )

    def _spans(self, rows: Rows) -> Spans:
        return intervals.joined(self.part.events.start[rows], self.part.events.end[rows])
