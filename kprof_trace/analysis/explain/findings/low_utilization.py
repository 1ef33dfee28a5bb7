"""An operator's kernels run far below the device's roofline."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain.candidates import Candidate, Evidence, largest_groups, short, with_faster_tasks
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text
from kprof_trace.analysis.index import WorkKind
from kprof_trace.analysis.roofline import sums_by
from kprof_trace.knowledge.categories import Category
from kprof_trace.model.columns import group_ids, number_by_first_use
from kprof_trace.model.fields import Field

_LOW_PERCENT, _GOOD_PERCENT = 30, 60  # of the peak
_MIN_KERNEL_NS = 20_000  # a shorter kernel cannot get near the peak


@dataclass
class Utilization(Evidence):
    at_peak_ns: int = 0  # the time that the kernels would take at the peak


class LowUtilizationRule(Rule[Utilization]):
    id = "low-utilization"
    kind = "compute"

    def detect(self, graph: PartGraph) -> Iterator[Candidate[Utilization]]:
        """Each operator, or kernel without one, is a subject."""
        index, work = graph.host.index, graph.work
        computes = (work.task >= 0) & (work.kind == WorkKind.COMPUTE) & (work.time >= _MIN_KERNEL_NS)
        # Fused attention is already the best that there is, and its FLOPs are far from all of its work.
        work = work.take(computes & (work.category != Category.ATTENTION))
        owner = np.where(work.operator > 0, work.operator, work.name)
        # Each shape is judged alone, or an operator's healthy calls would hide its slow ones.
        shape, firsts = group_ids(owner, work.field(index.part, Field.INPUT_SHAPES))
        sums = sums_by(index, work, shape, len(firsts))
        is_low = np.array([(own.percent_of_peak or 100) < _LOW_PERCENT for own in sums], bool)
        is_low &= np.array([own.fully_judged_ns == own.total_ns for own in sums], bool)
        work = work.take(is_low[shape])
        number, names = number_by_first_use(owner[is_low[shape]])
        sums = sums_by(index, work, number, len(names))
        for group, members in largest_groups(graph, number, work.time):
            factor, subject = (sums[group].percent_of_peak or 0) / _GOOD_PERCENT, index.part.pool.text(names[group])
            seen = Utilization(at_peak_ns=round(sums[group].least_ns))
            yield from with_faster_tasks(graph, work.task[members], factor, seen, subject)

    def describe(self, found: Finding[Utilization], context: Context) -> Text:
        seen = found.evidence
        return Text(
            f"{short(found.subject)} runs far below the peak",
            f"{seen.took('kernel')}, at {100 * seen.at_peak_ns / seen.time_ns:.3g}% of the peak.",
            "Find its shapes with kprof summary --by shape. Sizes that are multiples of 64, larger batches, "
            "contiguous inputs or another back end may help.",
            assumes=f"it reaches {_GOOD_PERCENT}% of the peak",
        )
