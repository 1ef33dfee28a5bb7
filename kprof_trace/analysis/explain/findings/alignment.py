"""16-bit matrix products have a size that is no multiple of 8, and so get slower kernels."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain.candidates import Candidate, Evidence, short, with_faster_work
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text
from kprof_trace.knowledge import costs, tensors
from kprof_trace.knowledge.categories import Category
from kprof_trace.model.columns import groups
from kprof_trace.model.fields import Field

_MULTIPLE = 8  # of 16-bit numbers, which make the 16 bytes that the fast kernels load at once
_SHARE_OF_PEAK = 0.6
_MIN_KERNEL_NS = 20_000  # a shorter kernel would gain little


@dataclass
class Misaligned(Evidence):
    modelled_ns: int = 0  # for which FLOPs and the peak are known
    size: str = ""


class AlignmentRule(Rule[Misaligned]):
    id = "alignment"
    kind = "compute"
    supersedes = ("low-utilization",)

    def detect(self, graph: PartGraph) -> Iterator[Candidate[Misaligned]]:
        index, part, work = graph.host.index, graph.host.part, graph.work
        chosen = np.flatnonzero((work.category == Category.MATMUL) & (work.task >= 0) & (work.time >= _MIN_KERNEL_NS))
        precision = work.precision[chosen]
        unknown = precision == 0
        precision[unknown] = part.convert_texts(costs.precision_in_name, work.name[chosen[unknown]])
        chosen = chosen[np.isin(precision, [part.pool.intern("fp16"), part.pool.intern("bf16")])]
        work = work.take(chosen)
        shapes = work.field(part, Field.INPUT_SHAPES)
        odd = part.map_texts(shapes, _odd_size, np.int64)
        peak = np.zeros(len(work))
        for device, members in groups(work.device):
            peak[members] = index.hints.peak_flops(index.rank.device(index.device_names[device]), "fp16") or 0
        bandwidth = [index.hints.peak_bandwidth(index.rank.device(name)) or np.inf for name in index.device_names]
        is_modelled = (work.flops > 0) & (peak > 0)
        least = np.maximum(work.flops / np.maximum(peak, 1), work.bytes / np.array(bandwidth)[work.device]) * 1e9
        factor = np.where(is_modelled, np.minimum(least / _SHARE_OF_PEAK / work.time, 1), 0)
        # An odd size counts only if the kernel is slow too, since some libraries cope with one.
        is_slow = part.map_texts(work.name, costs.is_misaligned, bool) | ((odd > 0) & is_modelled & (factor < 0.5))
        if is_slow.any():
            worst = int(odd[is_slow][work.time[is_slow].argmax()])
            seen = Misaligned(modelled_ns=int(work.time[is_slow & is_modelled].sum()), size=str(worst or ""))
            known = is_slow & is_modelled if 2 * seen.modelled_ns > work.time[is_slow].sum() else is_slow
            yield from with_faster_work(graph, chosen[known], factor[known], seen)

    def knows_saving(self, candidate: Candidate[Misaligned]) -> bool:
        return candidate.evidence.modelled_ns == candidate.evidence.time_ns

    def describe(self, found: Finding[Misaligned], context: Context) -> Text:
        seen = found.evidence
        advice = "Pad that size, such as a vocabulary or a hidden width, to a multiple of 64."
        if not seen.size:
            advice = "Pad sizes such as a vocabulary to a multiple of 64. Record with shapes to see which one it is."
        return Text(
            "Matmuls with an odd size get slow kernels",
            f"{seen.took('kernel')}, chiefly in {short(seen.example)}."
            + (
                f" The longest has a size of {int(seen.size):,}, which is no multiple of {_MULTIPLE}."
                if seen.size
                else ""
            ),
            advice,
            assumes=f"they reach {_SHARE_OF_PEAK:.0%} of the peak",
            code=f"width = {-(-int(seen.size) // 64) * 64}  # in place of {seen.size}" if seen.size else None,
        )


def _odd_size(shapes: str) -> int:
    """Return a size of a product's second matrix that is no multiple of 8, or 0. The first's rows need not be."""
    matrices = [shape for shape in tensors.shapes_in(shapes) if len(shape) > 1]
    return max(
        (size for size in (matrices[-1][-2:] if matrices else ()) if size > _MULTIPLE and size % _MULTIPLE), default=0
    )
