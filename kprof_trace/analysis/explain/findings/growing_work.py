"""Each step multiplies more rows than the last, as generation does when it has no key-value cache."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain.candidates import Candidate, Evidence, with_faster_work
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.rule import SPECULATIVE_MIN_SHARE, Context, Finding, Rule, Text
from kprof_trace.analysis.index import WorkKind
from kprof_trace.knowledge import operators, tensors
from kprof_trace.model.columns import Ids, distinct, marked, run_starts
from kprof_trace.model.fields import Field
from kprof_trace.model.part import Part
from kprof_trace.util.text import giga

_MIN_STEPS, _GROWING_SHARE = 4, 0.75
_MIN_RANGE, _MIN_CORRELATION = 1.5, 0.9  # for a straight line through the steps to be carried back to one step's growth


@dataclass
class Growth(Evidence):
    first_flops: int = 0
    last_flops: int = 0
    is_modelled: bool = False


class GrowingWorkRule(Rule[Growth]):
    id = "growing-work"
    kind = "compute"
    min_share = SPECULATIVE_MIN_SHARE
    supersedes = ("slowdown", "low-utilization", "attention", "elementwise", "alignment")

    def detect(self, graph: PartGraph) -> Iterator[Candidate[Growth]]:
        """With a cache only attention grows. Here the products with the weights do too, and steadily.

        `generate()` has no loop in which to mark steps, so an iteration begins wherever one weight's rows change.
        """
        part, work = graph.host.part, graph.work
        chosen = np.flatnonzero(work.kind == WorkKind.COMPUTE)
        chosen = chosen[np.argsort(work.start[chosen], kind="stable")]
        shapes = work.take(chosen).field(part, Field.INPUT_SHAPES)
        is_product = part.map_texts(
            work.operator[chosen], lambda name: operators.base_name(name) in ("mm", "addmm"), bool
        )
        products = np.flatnonzero(is_product & (shapes > 0))
        if graph.host.survey.trains or not len(products):
            return
        weight = part.map_texts(shapes[products], _hash_of_weight, np.int64)
        first = products[weight == weight[0]]
        step = np.cumsum(marked(first[run_starts(shapes[first])][1:], len(chosen)))
        work = work.take(chosen)
        flops, time = np.bincount(step, np.maximum(work.flops, 0) * is_product), np.bincount(step, work.time)
        if len(flops) < _MIN_STEPS or not _keeps_its_batch(part, shapes[step == 1], shapes[step == len(flops) - 2]):
            return
        added = float(np.median(np.diff(flops)))
        if added <= 0 or np.isclose(np.diff(flops), added, rtol=0.01).mean() < _GROWING_SHARE:
            return
        seen = Growth(first_flops=int(flops[0]), last_flops=int(flops[-1]))
        factor = np.minimum(added / np.maximum(flops, 1), 1)
        if flops[-1] >= _MIN_RANGE * flops[0] and time.std() and np.corrcoef(flops, time)[0, 1] >= _MIN_CORRELATION:
            least = np.polyval(np.polyfit(flops, time, 1), added)
            seen.is_modelled = bool(least > 0)
            factor = np.clip(least / time, factor, 1)
        yield from with_faster_work(graph, chosen, factor[step], seen)

    def knows_saving(self, candidate: Candidate[Growth]) -> bool:
        return candidate.evidence.is_modelled

    def describe(self, found: Finding[Growth], context: Context) -> Text:
        seen = found.evidence
        return Text(
            "Each step computes the earlier steps' work again",
            f"The products with the weights grow by the same amount in every step, from {giga(seen.first_flops)} to "
            f"{giga(seen.last_flops)} GFLOP.",
            "If this is generation, keep a key-value cache, and give the model only the new token.",
            assumes="a step does only what it adds, at the cost that the steps' trend gives for that",
            code="model.generate(..., use_cache=True)",
        )


def _hash_of_weight(listed: str) -> int:
    return hash(next(filter(None, reversed(tensors.shapes_in(listed))), ()))


def _keeps_its_batch(part: Part, *iterations: Ids) -> bool:
    """Whether activations have the same leading size in these iterations, so that it is the sequence that grows."""
    inputs = ((tensors.shapes_in(part.pool.text(text))[:1] for text in distinct(own)) for own in iterations)
    early, late = ({(one[0], one[1]) for first in own for one in first if len(one) == 3} for own in inputs)
    # A table of positions keeps its leading size whatever grows, so only the shapes that changed count.
    before, after = ({size for size, _ in changed} for changed in (early - late, late - early))
    return bool(before) and min(before) == min(after, default=0)
