"""A job on a CPU runs long chains of operators that are so short that they are nearly all overhead."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain.candidates import Candidate, Evidence, short, without_intervals
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.locations import busiest_location
from kprof_trace.analysis.explain.rule import SPECULATIVE_MIN_SHARE, Context, Finding, Rule, Text
from kprof_trace.knowledge.categories import Category
from kprof_trace.model.columns import marked, run_starts

_SMALL_NS, _MIN_CHAIN, _MAX_GAP_NS = 50_000, 16, 200_000
_NOT_FUSED = (Category.MATMUL, Category.CONVOLUTION, Category.ATTENTION)  # a compiler calls the same library for these


@dataclass
class Chains(Evidence):
    compiles: bool = False  # the job calls torch.compile


class SmallOperatorsRule(Rule[Chains]):
    id = "small-operators"
    kind = "launch"
    fix = "compile"
    min_share = SPECULATIVE_MIN_SHARE

    def detect(self, graph: PartGraph) -> Iterator[Candidate[Chains]]:
        host, part, intervals = graph.host, graph.host.part, graph.intervals
        if part.uses_accelerator:
            return
        rows = host.called[np.argsort(host.spans(host.called)[0], kind="stable")]
        start, end = host.spans(rows)
        products = graph.work.row[np.isin(graph.work.category, _NOT_FUSED)]
        callers = np.append(products, host.index.finder.callers.around(host.called, products))
        is_product = np.isin(rows, callers)
        small = np.flatnonzero((end - start < _SMALL_NS) & ~is_product)
        # A product ends a chain. Another slow call, such as one that the machine interrupted, does not.
        is_apart = (start[small][1:] - end[small][:-1] > _MAX_GAP_NS) | (np.diff(np.cumsum(is_product)[small]) > 0)
        chain = np.cumsum(np.append(True, is_apart))[: len(small)]
        is_long = np.bincount(chain)[chain] >= _MIN_CHAIN
        small, firsts = small[is_long], run_starts(chain[is_long])
        large = ~marked(small, len(rows))
        chosen = intervals.within((end[small[firsts]], end[small[np.roll(firsts, -1)]]))
        chosen &= intervals.is_overhead | (intervals.cause == Cause.COMPUTE)
        for candidate in without_intervals(
            graph,
            chosen & ~intervals.within((start[large], end[large])),
            Chains(compiles=bool(part.compiler_events.is_region.any())),
        ):
            seen = candidate.evidence
            seen.count, seen.location = len(small), busiest_location(host, rows[small])
            seen.example = part.pool.text(int(np.bincount(part.events.name[rows[small]]).argmax()))
            yield candidate

    def describe(self, found: Finding[Chains], context: Context) -> Text:
        seen = found.evidence
        fusing = (
            "compile them with a back end that fuses, as Inductor does"
            if seen.compiles
            else "fuse them with torch.compile"
        )
        return Text(
            "Chains of small operators are nearly all overhead",
            f"{seen.took('small operator')} with the Python between them. Most are {short(seen.example)}.",
            f"Work on whole tensors in place of a loop, or {fusing}.",
            assumes="the chains take no time",
            caveat=context.frames_caveat,
        )
