"""The transfers of collectives do not overlap with other work. The advice leaves out what the job does already."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain import traffic
from kprof_trace.analysis.explain.candidates import Candidate, Evidence, short, with_faster_tasks
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text
from kprof_trace.analysis.stragglers import UNEVEN_CORES_SHARE
from kprof_trace.model import intervals, training
from kprof_trace.model.columns import Mask
from kprof_trace.model.parallel import Library
from kprof_trace.util.text import percent

_OVERLAPS_SHARE = 0.15  # of the transfers' time. With more of it beside computing, the job overlaps them on purpose


@dataclass
class Transfers(Evidence):
    """Each time is a part of `time_ns`."""

    has_unmatched: bool = False  # some collectives were not matched with those of other ranks
    message_ns: int = 0  # in sends and receives
    unmatched_message_ns: int = 0
    gradient_ns: int = 0
    activation_ns: int = 0  # in large reductions that carry no gradients, as tensor parallelism's
    ddp_ns: int = 0
    fsdp_ns: int = 0
    small_ns: int = 0
    wide_ns: int = 0  # in large messages of 32 bits or more
    overlapped_ns: int = 0


class CommunicationRule(Rule[Transfers]):
    id = kind = "communication"
    comes_after = ("pipeline-bubble", "gradient-sync", "regather", "slow-link")

    def detect(self, graph: PartGraph) -> Iterator[Candidate[Transfers]]:
        tasks, part = graph.tasks, graph.host.part
        chosen = np.flatnonzero(tasks.cause == Cause.COMMUNICATION)
        if not len(chosen):
            return iter(())
        own, work = traffic.of(graph), training.computing(part).row
        own = own.take(~tasks.is_excluded[own.task])
        begun, end = (tasks.start + tasks.wait)[own.task], tasks.end[own.task]
        work = work[graph.host.is_followed(work)]
        is_small = (own.bytes >= 0) & (own.bytes < traffic.SMALL_BYTES)

        def time_of(among: Mask) -> int:
            return int((end - begun)[among].sum())

        seen = Transfers(
            has_unmatched=bool((tasks.collective[chosen] < 0).any()),
            message_ns=time_of(own.is_message),
            unmatched_message_ns=time_of(own.is_message & (tasks.collective[own.task] < 0)),
            gradient_ns=time_of(own.of_gradients),
            activation_ns=time_of(own.reduces & ~own.of_gradients & (own.backward.max(initial=0) > 0)),
            ddp_ns=time_of(own.library == Library.DDP),
            fsdp_ns=time_of((own.library > Library.DDP) | own.of_parameters),
            small_ns=time_of(is_small),
            wide_ns=time_of(~is_small & (own.item_size >= 4)),
            overlapped_ns=int(intervals.time_covered(part.events.start[work], part.events.end[work], begun, end).sum()),
        )
        return with_faster_tasks(graph, chosen, 0, seen)

    def threshold(self, candidate: Candidate[Transfers], context: Context) -> float:
        """A stage on a CPU sleeps until its message comes, and its wait for a free core then looks like transfer."""
        seen = candidate.evidence
        wakes_up = context.pipelines and not context.uses_accelerator and 2 * seen.message_ns > seen.time_ns
        return context.share_of_run(UNEVEN_CORES_SHARE if wakes_up else self.min_share)

    def describe(self, found: Finding[Transfers], context: Context) -> Text:
        return Text(
            "Communication is not hidden behind other work",
            f"{found.evidence.took('collective')} to transfer, chiefly in {short(found.evidence.example)}.",
            " ".join(_advice(found.evidence, context)),
            assumes="transfers take no time",
            caveat=traffic.UNMATCHED if found.evidence.has_unmatched else None,
        )


def _advice(seen: Transfers, context: Context) -> Iterator[str]:
    def is_most(time_ns: int) -> bool:
        return 2 * time_ns > seen.time_ns

    if is_most(seen.unmatched_message_ns):
        yield "If these sends and receives join the stages of a pipeline, this is its bubble: give every rank's trace."
        return
    if is_most(seen.small_ns):
        yield f"Most of the time goes to messages of under {traffic.SMALL_BYTES >> 10} kB: send fewer, and join them."
        return
    is_by_library = is_most(seen.ddp_ns + seen.fsdp_ns)
    if not is_by_library and seen.overlapped_ns < _OVERLAPS_SHARE * seen.time_ns:
        if is_most(seen.message_ns):
            yield "Post each receive before it is needed, and compute while a send is under way."
        elif is_most(seen.gradient_ns):
            yield "Reduce each layer's gradients while the backward pass goes on, as DistributedDataParallel does."
        else:
            yield f"Overlap it with compute{', with async_op=True' * context.is_torch}."
    if is_most(seen.fsdp_ns) and seen.overlapped_ns < _OVERLAPS_SHARE * seen.time_ns:
        yield "Next to none of it overlaps: shard each layer by itself, and prefetch the next layer's parameters."
    if 3 * seen.activation_ns > seen.time_ns:
        share = percent(seen.activation_ns / seen.time_ns)
        yield f"Reducing activations takes {share} of it: use less tensor parallelism, and only within a machine."
    if is_most(seen.wide_ns):
        how = ", with FSDP's mixed precision" if is_most(seen.fsdp_ns) else ""
        yield f"Send 16 bits in place of 32{', with the bf16_compress_hook of DDP' if is_most(seen.ddp_ns) else how}."
    if is_most(seen.gradient_ns) or is_by_library:
        yield "Give each rank a larger batch, which sends no more gradients."
    yield "Check its bandwidth in kprof summary, and keep the ranks that communicate most on the fastest links."
