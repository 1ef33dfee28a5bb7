"""The allocator keeps asking the GPU's driver or the system for memory, or giving it back."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain.candidates import Candidate, Evidence, without_intervals
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text
from kprof_trace.knowledge import blocking
from kprof_trace.model.kinds import Kind
from kprof_trace.util.text import duration


@dataclass
class Allocations(Evidence):
    frees: bool = False
    on_cpu: bool = False


class AllocatorRule(Rule[Allocations]):
    id = "allocator"
    kind = "memory"
    fix = "no-empty-cache"

    def detect(self, graph: PartGraph) -> Iterator[Candidate[Allocations]]:
        own, part = graph.intervals, graph.host.part
        chosen = (own.cause == Cause.ALLOCATOR) & ~part.map_names(own.row, blocking.pins_memory, bool)
        syncs = np.isin(graph.dependencies.call, own.row[chosen])  # freeing memory waits for the device
        frees = any("Free" in name or "Release" in name for name in part.names(own.row[chosen]))
        seen = Allocations(frees=frees, on_cpu=not part.uses_accelerator and not part.rows(Kind.RUNTIME).size)
        return without_intervals(graph, chosen, seen, removed=syncs)

    def fix_of(self, found: Finding[Allocations], context: Context) -> str | None:
        return "malloc" if found.evidence.on_cpu else self.fix if found.evidence.frees else None

    def describe(self, found: Finding[Allocations], context: Context) -> Text:
        seen = found.evidence
        if seen.on_cpu:
            return Text(
                "Freed memory goes back to the system in every step",
                f"It took {duration(seen.time_ns)} in zero_grad(), which only drops tensors.",
                "glibc unmaps large blocks, and the next step must fault their pages in again. Have it keep them.",
                assumes="freeing takes no time. The page faults are not counted, so the gain may be larger",
                code="export MALLOC_TRIM_THRESHOLD_=2000000000 MALLOC_MMAP_MAX_=0",
            )
        advice = "Its cache is still growing. Record after a warm-up, and if that goes on, keep shapes steady."
        if seen.frees:
            advice = (
                "It gives memory back and asks for it again. Remove any empty_cache(). If there is none, memory is "
            )
            advice += "short or fragmented: keep shapes steady, or let segments grow."
        return Text(
            "The allocator calls the driver for memory",
            f"{seen.took('call')}, the longest in {seen.example}.",
            advice if context.is_torch else "Allocate buffers once and reuse them, or use a memory pool.",
            assumes="its cache serves every request",
            code="export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True" if context.is_torch else None,
        )
