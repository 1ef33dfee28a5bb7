"""Copies that the CPU does not wait for still run on the stream of the kernels, which wait for them."""

from collections.abc import Iterator

import numpy as np

from kprof_trace.analysis.explain import transfers
from kprof_trace.analysis.explain.candidates import Candidate, with_faster_work
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text
from kprof_trace.analysis.explain.transfers import Transfers
from kprof_trace.analysis.index import WorkKind


class SerialCopyRule(Rule[Transfers]):
    id = "serial-copy"
    kind = "copy"

    def detect(self, graph: PartGraph) -> Iterator[Candidate[Transfers]]:
        """Copies can hide behind as much time as the kernels take."""
        work, copies = graph.work, transfers.large_copies(graph)
        copies = copies[~graph.syncs.is_pageable[work.task[copies]]]
        copies = copies[np.isin(work.lane[copies], work.lane[work.kind == WorkKind.COMPUTE])]
        if len(copies) > 1:
            seen = transfers.measure(graph, copies)
            seen.hidden_ns = int(work.time[copies].sum())
            factor = max(1 - seen.compute_ns / seen.hidden_ns, 0)
            yield from with_faster_work(graph, copies, factor, seen)

    def describe(self, found: Finding[Transfers], context: Context) -> Text:
        code = "with torch.cuda.stream(side): ahead = batch.cuda(non_blocking=True)"
        advice = "Copy on a second stream, one step ahead, and wait for it only where the data is needed."
        if 2 * found.evidence.to_host_ns > found.evidence.time_ns:
            advice = "Copy on a second stream, which first waits for the main one, and read the result a step later."
            code = "with torch.cuda.stream(side): pinned.copy_(result, non_blocking=True)"
        return Text(
            "Copies run in line with the kernels",
            found.evidence.sentence,
            advice,
            assumes="the copies run while the kernels do",
            code=code if context.is_torch else None,
        )
