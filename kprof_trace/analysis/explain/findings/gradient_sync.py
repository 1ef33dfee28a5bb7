"""Gradients accumulate over several microbatches, and are reduced across ranks after each, where once would do."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain import traffic
from kprof_trace.analysis.explain.candidates import Candidate
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text
from kprof_trace.analysis.explain.traffic import Traffic
from kprof_trace.model import training
from kprof_trace.model.columns import Ids, Mask, groups, reduce_by
from kprof_trace.model.parallel import Library, Purpose
from kprof_trace.util.text import counted, duration, size

_NO_SYNC = "with contextlib.nullcontext() if is_last_microbatch else model.no_sync():"
_CODE = {
    Library.DDP: _NO_SYNC,
    Library.FSDP1: _NO_SYNC,
    Library.FSDP2: "model.set_requires_gradient_sync(is_last_microbatch)",
}
_FLOAT32 = 4  # bytes


@dataclass
class Reductions(traffic.Needless):
    microbatches: int = 0
    reductions: int = 0
    needed: int = 0
    gradient_bytes: int = 0  # or 0 if unknown
    library: int = Library.NONE
    is_sharded: bool = False
    is_guess: bool = False  # the trace does not show the passes


class GradientSyncRule(Rule[Reductions]):
    id = "gradient-sync"
    kind = "communication"
    supersedes = ("communication",)

    def detect(self, graph: PartGraph) -> Iterator[Candidate[Reductions]]:
        """Without an optimizer in the trace, each backward pass may have an update of its own."""
        part, every = graph.host.part, traffic.of(graph)
        if not every.reduces.any() or not len(training.update_ends(part)):
            return
        is_guess = not every.backward.any()
        chosen, microbatch = _by_repeats(graph, every) if is_guess else (every.of_gradients, every.backward)
        own, microbatch = every.take(chosen), microbatch[chosen]
        is_redundant = microbatch < reduce_by(np.maximum, own.signature, microbatch, len(own))[own.signature]
        if not is_redundant.any():
            return
        usual = own.update == np.bincount(own.update[is_redundant]).argmax()
        needed = own.take(usual & ~is_redundant)
        library = int(own.library.max())
        scatters = part.map_texts(needed.operation, "reducescatter".__eq__, bool).any()
        seen = Reductions(
            microbatches=len(np.unique(microbatch[usual])),
            reductions=int(usual.sum()),
            needed=len(needed),
            gradient_bytes=int(needed.bytes.sum()) if (needed.bytes >= 0).all() else 0,
            library=library,
            is_sharded=bool(scatters) or library in (Library.FSDP1, Library.FSDP2),
            is_guess=is_guess,
        )
        # A library's ranges belong to the microbatch of the reduction nearest to them.
        ranges = part.parallel_ranges.rows_that(Purpose.REDUCES)
        middles = own.issued[:-1] + np.diff(own.issued) // 2
        ranges = ranges[is_redundant[np.searchsorted(middles, part.events.start[ranges])]]
        yield from traffic.without(graph, own.take(is_redundant), seen, ranges)

    def describe(self, found: Finding[Reductions], context: Context) -> Text:
        seen = found.evidence
        evidence = (
            f"Each update has {counted(seen.microbatches, 'microbatch')} and {counted(seen.reductions, 'reduction')}, "
            f"where {seen.needed:,} would do. The {seen.count:,} others took {duration(seen.time_ns)} to transfer."
        )
        how = "set_requires_gradient_sync(False)" if seen.library == Library.FSDP2 else "no_sync()"
        how = f" {'Put' if seen.library else 'With DDP, put'} {how} around the others' forward and backward passes."
        if not context.is_torch or (seen.is_sharded and not seen.library):
            how = " ZeRO stage 1 does that." * seen.is_sharded
        caveats = [traffic.UNMATCHED] * seen.has_unmatched
        if seen.is_sharded:
            amount = f", about {size(seen.gradient_bytes)}," if seen.gradient_bytes else ""
            caveats.append(f"Each rank then keeps the whole gradients{amount} in place of its shard.")
        if seen.is_guess:
            caveats.append("The trace shows no backward passes. These are taken for gradients since the work repeats.")
        return Text(
            "Gradients are reduced for every microbatch",
            evidence,
            f"Reduce them only in the last microbatch of each update.{how}",
            assumes="only the last microbatch reduces",
            caveat=" ".join(caveats) or None,
            code=_CODE.get(Library(seen.library)),
        )


def _by_repeats(graph: PartGraph, every: Traffic) -> tuple[Mask, Ids]:
    """For a trace without passes, mark the reductions of gradients, and number their microbatches.

    All that leads up to an update must be one sequence of kernels and reductions, several times over, and each
    must wait for the reductions before it. The buckets of one backward pass run beside it. Tensor parallelism has a
    forward half and a backward half, and usually sends 16 bits.
    """
    part, events = graph.host.part, graph.host.part.events
    work, ends = training.computing(part), training.update_ends(part)
    chosen, microbatch = np.zeros(len(every), bool), np.zeros(len(every), np.int64)
    candidates = np.flatnonzero(every.reduces & (every.item_size >= _FLOAT32))
    for update, members in groups(every.update[candidates]):
        own = candidates[members]
        since = np.searchsorted(work.issued, ends[update - 1]) if update else 0
        before = np.searchsorted(work.issued, every.issued[own])  # how much work came before each
        for count in np.flatnonzero(len(own) % np.arange(1, len(own) // 2 + 1) == 0) + 1:  # in each microbatch
            bounds = np.append(since, before[count - 1 :: count])
            lengths, sizes = np.diff(bounds), every.bytes[own].reshape(-1, count)
            if not lengths[0] or (lengths != lengths[0]).any() or (sizes != sizes[0]).any():
                continue
            rows = work.row[since : bounds[-1]].reshape(-1, lengths[0])
            reduced = graph.tasks.end[every.task[own[count - 1 :: count]]]
            if (events.name[rows] == events.name[rows[0]]).all() and (reduced[:-1] <= events.start[rows[1:, 0]]).all():
                chosen[own], microbatch[own] = True, np.arange(len(own)) // count
                break
    return chosen, microbatch
