"""Every batch has one length and an attention mask, so some of its positions may be padding."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain.candidates import Candidate, Evidence
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text, Topic
from kprof_trace.knowledge import tensors
from kprof_trace.model.columns import Rows, distinct
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part

_MIN_STEPS, _MIN_LENGTH = 3, 64


@dataclass
class Batches(Evidence):
    shape: str = ""


class PaddingRule(Rule[Batches]):
    id = "padding"
    kind = "compute"
    topic = Topic.WARNING

    def detect(self, graph: PartGraph) -> Iterator[Candidate[Batches]]:
        """A causal mask is the same for a whole batch. One for padding has the shape [batch, 1, any, length]."""
        part, rows = graph.host.part, graph.host.of_kinds(Kind.OPERATOR)
        lookups = part.named(rows, "aten::embedding".__eq__)
        tokens = {shapes[1] for shapes in _shapes(part, lookups) if len(shapes) > 1 and len(shapes[1]) == 2}
        batches = [(count, length) for count, length in tokens if count > 1]
        if len(batches) != 1 or batches[0][1] < _MIN_LENGTH or len(np.unique(part.events.step[lookups])) < _MIN_STEPS:
            return
        (count, length), inputs = batches[0], (shape for shapes in _shapes(part, rows) for shape in shapes)
        if any(len(shape) == 4 and (shape[0], shape[1], shape[3]) == (count, 1, length) for shape in inputs):
            yield Candidate(Batches(shape=f"{count:,} sequences of {length:,} positions"))

    def describe(self, found: Finding[Batches], context: Context) -> Text:
        return Text(
            "Every batch has one length",
            f"Each has {found.evidence.shape}, and a mask. A trace cannot show how many of those are padding, but the "
            "job computes them all.",
            'If many are, pad only to the longest in each batch (padding="longest"), and put like lengths together.',
        )


def _shapes(part: Part, rows: Rows) -> Iterator[tuple[tuple[int, ...], ...]]:
    """Yield each distinct list of input shapes of these operators."""
    return map(tensors.shapes_in, map(part.pool.text, distinct(part.field(Field.INPUT_SHAPES, rows).text_ids())))
