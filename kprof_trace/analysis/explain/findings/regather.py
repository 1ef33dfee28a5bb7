"""Sharded parameters are freed after the forward pass, and gathered a second time for the backward pass."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from kprof_trace.analysis.explain import traffic
from kprof_trace.analysis.explain.candidates import Candidate
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text
from kprof_trace.analysis.explain.traffic import Traffic
from kprof_trace.model import training
from kprof_trace.model.columns import group_ids, groups
from kprof_trace.model.parallel import Library, Purpose
from kprof_trace.util.text import counted, duration, size

_CODE = {
    Library.FSDP1: "FullyShardedDataParallel(model, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)",
    Library.FSDP2: "fully_shard(layer, reshard_after_forward=False)",
}


@dataclass
class Gathers(traffic.Needless):
    gathers: int = 0
    gathered_bytes: int = 0  # or 0 if unknown
    library: int = Library.NONE


class RegatherRule(Rule[Gathers]):
    id = "regather"
    kind = "communication"
    supersedes = ("communication",)

    def detect(self, graph: PartGraph) -> Iterator[Candidate[Gathers]]:
        part, every = graph.host.part, traffic.of(graph)
        if not every.gathers.any():
            return
        if not every.backward.any():
            every = _by_order(graph, every)
        own = every.take(every.of_parameters)
        again = own.take(own.in_backward & np.isin(own.signature, own.signature[~own.in_backward]))
        if not len(again):
            return
        # The gathers of one backward pass have the same forward gathers before them.
        forward = np.cumsum(~own.in_backward)[np.searchsorted(own.issued, again.issued)]
        usual = again.take(forward == np.bincount(forward).argmax())
        seen = Gathers(
            gathers=len(usual),
            gathered_bytes=int(usual.bytes.sum()) if (usual.bytes >= 0).all() else 0,
            library=int(again.library.max()),
        )
        ranges = part.parallel_ranges.rows_that(Purpose.GATHERS)
        yield from traffic.without(
            graph, again, seen, ranges[training.are_in_backward(part, part.events.start[ranges])]
        )

    def describe(self, found: Finding[Gathers], context: Context) -> Text:
        seen = found.evidence
        amount = f"about {size(seen.gathered_bytes)} more memory" if seen.gathered_bytes else "memory for all of them"
        return Text(
            "Parameters are gathered twice",
            f"Each backward pass repeats {counted(seen.gathers, 'all-gather')} of its forward pass. "
            f"{seen.count:,} of those took {duration(seen.time_ns)} to transfer.",
            f"Keep the gathered parameters until the backward pass, as ZeRO stage 2 does. That takes {amount} on each "
            "rank. If it does not fit, keep only the last layers'.",
            assumes="the backward pass gathers nothing",
            caveat=traffic.UNMATCHED if seen.has_unmatched else None,
            code=_CODE.get(Library(seen.library)),
        )


def _by_order(graph: PartGraph, every: Traffic) -> Traffic:
    """For a trace without passes, mark the gathers of parameters, and which of them the backward pass issues.

    A step must gather every layer before it scatters any gradients, and then gather all layers, or all but the root,
    again. Sequence parallelism gathers and scatters by turns from the start.
    """
    part = graph.host.part
    scatters = every.reduces & part.map_texts(every.operation, "reducescatter".__eq__, bool)
    of_parameters, in_backward = np.zeros(len(every), bool), np.zeros(len(every), bool)
    for _, own in groups(group_ids(part.events.step[graph.tasks.row[every.task]], every.group)[0]):
        gathers, layers = own[every.gathers[own]], own[scatters[own]]
        if len(layers) > 1 and 0 <= 2 * len(layers) - len(gathers) <= 1 and gathers[len(layers)] < layers[0]:
            of_parameters[gathers], in_backward[gathers[len(layers) :]] = True, True
    return replace(every, of_parameters=of_parameters, in_backward=in_backward)
