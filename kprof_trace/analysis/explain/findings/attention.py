"""Attention runs as separate products and a softmax, which write the whole score matrix to memory and read it back."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from kprof_trace.analysis.explain.candidates import Candidate, Evidence, with_faster_work, zero_factors
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text
from kprof_trace.knowledge import categories, operators, tensors
from kprof_trace.knowledge.categories import Category
from kprof_trace.model.columns import FOREVER, Column, Mask, Rows, groups, pick, reduce_by
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.util.text import counted, duration

_MOST_BETWEEN = 10  # scaling, masking, casts, dropout and copies, between a product and the softmax
_UNTIL_MEAN = 4  # from the last product: a copy, the output projection, and the mean
_MIN_SOFTMAX_SHARE = 0.15  # of the two products' time. A router's or a classifier's softmax is far smaller
_BETWEEN = (Category.ELEMENTWISE, Category.COPY, Category.REDUCTION, Category.OTHER)
_BATCHED = ("bmm", "baddbmm")
_SHARE_OF_PEAK = 0.5  # FlashAttention's papers report from half to three quarters
_SHARE_OF_BANDWIDTH = 0.85
_RECOMPUTING = 1.25  # a fused backward pass computes the scores again: five products for four
_CPU_SOFTMAX = 1.25  # a CPU's fused kernel, over its products alone
_MIN_KERNEL_NS = 5_000
_LARGEST_SHARE = 0.25  # a product moves the scores once, and the softmax's backward pass three times
_WORTH_NAMING = 0.03


@dataclass
class Attention(Evidence):
    forward: int = 0
    backward: int = 0
    by_math_ns: int = 0  # in the math back end of scaled_dot_product_attention
    modelled_ns: int = 0  # for which FLOPs and a rate are known
    is_by_names: bool = False  # of kernels, with no operators
    drops_on_cpu: bool = False
    returns_weights: bool = False  # as nn.MultiheadAttention does by default, with a mean over the heads


class AttentionRule(Rule[Attention]):
    id = "attention"
    kind = "compute"
    fix = "sdpa"
    supersedes = (
        "elementwise",
        "low-utilization",
        "alignment",
        "precision",
        "host-work",
        "launch-bound",
        "small-operators",
        "allocator",
    )

    def detect(self, graph: PartGraph) -> Iterator[Candidate[Attention]]:
        host, part, work = graph.host, graph.host.part, graph.work
        softmax, first, last = _find(graph)
        if not len(softmax):
            return
        drops = np.cumsum(part.map_texts(work.operator, operators.draws_dropout, bool))
        count = last - first + 1
        block = np.repeat(np.arange(len(first)), count)
        chosen = np.arange(len(block)) + (first - (np.cumsum(count) - count))[block]
        is_backward = part.map_texts(work.name[softmax], lambda name: "backward" in name.lower(), bool)
        time = np.bincount(block, work.time[chosen])
        called = host.index.on_host(work.row[first]), host.index.on_host(work.row[last])
        back_end = part.named(part.rows(Kind.OPERATOR), operators.is_math_attention)
        by_math = host.index.finder.callers.around(back_end, called[1]) >= 0
        # That back end computes in float32, whatever it is given.
        dtypes = part.field(Field.INPUT_DTYPES, back_end).text_ids()
        is_half = (
            len(back_end) > 0
            and part.map_texts(dtypes, lambda listed: "Half" in listed or "BFloat16" in listed, bool).all()
        )
        fused_ns, is_modelled = _fused_ns(
            graph, chosen, block, is_backward, bool(is_half and by_math[~is_backward].all())
        )
        if part.uses_accelerator:
            fused_ns = np.maximum(fused_ns, _reading_ns(graph, chosen, block, softmax))
        is_averaged = _are_averaged(graph, softmax, last)
        seen = Attention(
            forward=int((~is_backward).sum()),
            backward=int(is_backward.sum()),
            by_math_ns=int(time[by_math].sum() * time.sum() / max(time[~is_backward].sum(), 1)),
            modelled_ns=int(time[is_modelled].sum()),
            is_by_names=not work.operator[softmax].any(),
            drops_on_cpu=not part.uses_accelerator and bool((drops[last] > drops[first]).any()),
            returns_weights=bool(is_averaged[~is_backward].all() and not is_backward.all()),
        )
        factor = np.minimum(fused_ns / time, 1)[block]
        yield from with_faster_work(graph, chosen, factor, seen, around=_dispatch_factors(graph, first, *called))

    def fix_of(self, found: Finding[Attention], context: Context) -> str | None:
        seen = found.evidence
        return None if 2 * seen.by_math_ns > seen.time_ns or seen.drops_on_cpu or seen.returns_weights else self.fix

    def describe(self, found: Finding[Attention], context: Context) -> Text:
        seen = found.evidence
        calls = counted(seen.forward, "call") + (f", and {seen.backward:,} backward," if seen.backward else "")
        evidence = f"{calls} took {duration(seen.time_ns)} in products, softmax and the steps between them."
        if not context.gpus and seen.around_ns > _WORTH_NAMING * seen.time_ns:
            evidence += f" A further {duration(seen.around_ns)} went into freeing the scores."
        if 2 * seen.modelled_ns < seen.time_ns:
            assumes = "the fused kernel takes as long as the products alone do now"
        elif context.gpus:
            assumes = f"the fused kernel reaches {_SHARE_OF_PEAK:.0%} of the peak FLOP/s, unless memory limits it"
        else:
            assumes = "the fused kernel runs nearly at the rate of the faster product"
        if seen.drops_on_cpu:
            advice = "A CPU's fused attention has no dropout. If the model can do without it there, set it to 0"
            advice += "." if seen.by_math_ns else ", and call scaled_dot_product_attention."
            return Text("Dropout keeps attention from being fused", evidence, advice, assumes)
        if seen.returns_weights:
            advice = "nn.MultiheadAttention fuses only if it need not return the weights."
            return Text(
                "Attention is not fused",
                evidence,
                advice,
                assumes,
                code="out, _ = attention(q, k, v, need_weights=False)",
            )
        if self.fix_of(found, context) is None:
            return Text(
                "scaled_dot_product_attention falls back to its math back end",
                evidence,
                "Allow only the fused back ends, and torch says what stands in their way: often the dtype, a mask that "
                "needs a gradient, the head size, or inputs without four dimensions.",
                assumes,
                code="with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]): ...",
            )
        advice = "Use fused attention, which never stores the score matrix."
        code = "out = torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)"
        if "modeling_" in (seen.location.line or ""):
            advice += ' In Transformers, load the model with attn_implementation="sdpa" if it has that.'
        caveat = "The trace has no operators there, so this rests on kernels' names." if seen.is_by_names else None
        return Text("Attention is not fused", evidence, advice, assumes, caveat, code if context.is_torch else None)


def _find(graph: PartGraph) -> tuple[Rows, Rows, Rows]:
    """Return each softmax that has a batched product on either side, and the first and last of its products."""
    work, part = graph.work, graph.host.part
    named = np.where(work.operator > 0, work.operator, work.name)
    is_softmax = part.map_texts(work.name, categories.is_softmax, bool) & (work.category == Category.REDUCTION)
    softmax = np.flatnonzero(is_softmax & ~part.map_texts(named, lambda name: "log_softmax" in name, bool))
    main = np.flatnonzero(~np.isin(work.category, _BETWEEN) & ~part.map_texts(work.operator, operators.is_copy, bool))
    # With no operator, a kernel's name seldom says whether its product is batched.
    is_product = part.map_texts(work.operator, lambda name: operators.base_name(name) in (*_BATCHED, ""), bool)
    is_product = np.append(is_product & (work.category == Category.MATMUL), False)
    after = np.searchsorted(main, softmax)

    def product(offset: int) -> Rows:
        row = pick(main, np.where((after + offset >= 0) & (after + offset < len(main)), after + offset, -1))
        is_near = np.abs(row - softmax) <= _MOST_BETWEEN + 2 * abs(offset)
        return np.where(is_product[row] & is_near & (work.lane[row] == work.lane[softmax]), row, -1)

    first, last = product(-1), product(0)
    fits = (first >= 0) & (last >= 0) & (work.step[first] == work.step[last])
    fits &= work.precision[first] != part.pool.intern("fp64")
    is_backward = part.map_texts(work.name[softmax], lambda name: "backward" in name.lower(), bool)
    first, last = (
        np.where(is_backward & (wider >= 0), wider, own) for own, wider in ((first, product(-2)), (last, product(1)))
    )
    selects = np.cumsum(part.map_texts(work.name, categories.selects, bool))
    is_plausible = work.time[softmax] > _MIN_SOFTMAX_SHARE * (work.time[first] + work.time[last])
    is_plausible &= (selects[last] == selects[first]) & ~(work.category == Category.ATTENTION).any()
    fits &= (work.operator[softmax] > 0) | is_plausible
    softmax, first, last = softmax[fits], first[fits], last[fits]
    is_apart = first > np.append(-1, np.maximum.accumulate(last)[:-1])
    return softmax[is_apart], first[is_apart], last[is_apart]


def _elements(graph: PartGraph, rows: Rows) -> Column:
    """Return the size of each row's first input, or 0 if that is unknown."""
    shapes = graph.work.take(rows).field(graph.host.part, Field.INPUT_SHAPES)
    return graph.host.part.map_texts(shapes, lambda listed: sum(map(math.prod, tensors.shapes_in(listed)[:1])), float)


def _are_averaged(graph: PartGraph, softmax: Rows, last: Rows) -> Mask:
    """Mark the blocks after whose output projection a mean is taken of the softmax's result, and not of some other."""
    work, part = graph.work, graph.host.part
    means = np.flatnonzero(part.map_texts(work.operator, "aten::mean".__eq__, bool))
    mean = np.append(means, -1)[np.searchsorted(means, last)]
    products = np.cumsum(work.category == Category.MATMUL)
    is_near = (mean >= 0) & (mean - last <= _UNTIL_MEAN) & (products[mean] == products[last] + 1)
    return np.asarray(is_near & (_elements(graph, mean) == _elements(graph, softmax)))


def _reading_ns(graph: PartGraph, chosen: Rows, block: Rows, softmax: Rows) -> Column:
    """Return each block's time to move its queries, keys and values, which is the limit in decoding."""
    index, part = graph.host.index, graph.host.part
    is_product = graph.work.category[chosen] == Category.MATMUL
    work, block = graph.work.take(chosen[is_product]), block[is_product]
    elements = part.map_texts(work.field(part, Field.INPUT_SHAPES), _elements_of_product, float)
    scores = _elements(graph, softmax)[block]
    share = np.clip(1 - scores / np.maximum(elements, 1), 0, 1) * (scores > 0)
    bandwidth = np.array([index.hints.peak_bandwidth(index.rank.device(name)) or np.inf for name in index.device_names])
    least = np.maximum(work.bytes, 0) * share / (bandwidth[work.device] * _SHARE_OF_BANDWIDTH) * 1e9
    return np.bincount(block, np.minimum(least, work.time), len(softmax))


def _elements_of_product(listed: str) -> float:
    """Count the elements of a batched product's two factors and its result."""
    factors = [shape for shape in tensors.shapes_in(listed) if len(shape) == 3][-2:]
    if len(factors) < 2:
        return 0
    (batch, rows, inner), (_, _, columns) = factors
    return batch * (rows * inner + inner * columns + rows * columns)


def _fused_ns(graph: PartGraph, chosen: Rows, block: Rows, is_backward: Mask, is_half: bool) -> tuple[Column, Mask]:
    """Return each block's time once fused, and whether that follows from its FLOPs."""
    index, work, count = graph.host.index, graph.work.take(chosen), len(is_backward)
    products = work.category == Category.MATMUL
    work, block = work.take(products), block[products]
    rate = np.full(len(work), np.nan)  # in FLOPs per nanosecond
    for device, members in groups(work.device):
        if work.task[members[0]] < 0:
            own = work.flops[members] / work.time[members]
            rate[members] = reduce_by(np.maximum, block[members], own, count)[block[members]] / _CPU_SOFTMAX
        else:
            peak = partial(index.hints.peak_flops, index.rank.device(index.device_names[device]))
            precision = np.where(is_half, index.part.pool.intern("fp16"), work.precision[members])
            rate[members] = index.part.map_texts(precision, peak, float) * _SHARE_OF_PEAK / 1e9
    is_known = (work.flops > 0) & (rate > 0)
    least = np.divide(work.flops, rate, out=work.time.astype(float), where=is_known)
    if work.task[0] >= 0:
        is_known &= least < work.time
        least = np.minimum(least, work.time)
    fused = np.bincount(block, least, count) * np.where(is_backward, _RECOMPUTING, 1)
    return np.maximum(fused, _MIN_KERNEL_NS), np.bincount(block, ~is_known, count) == 0


def _dispatch_factors(graph: PartGraph, products: Rows, first: Rows, last: Rows) -> Column:
    """One call replaces all between the first product and the last. A CPU is also spared freeing the scores."""
    host, own = graph.host, graph.intervals
    is_known = (first >= 0) & (last >= 0)
    start, end = host.spans(first[is_known])[1], host.spans(last[is_known])[1]
    if not host.part.uses_accelerator:
        following = np.sort(host.spans(host.part.work.row)[0])
        end = np.minimum(np.append(following, FOREVER)[np.searchsorted(following, end)], end + (end - start) // 4)
    chosen = own.within((start, end)) & np.isin(own.cause, (Cause.PYTHON, Cause.DISPATCH, Cause.LAUNCH))
    if host.part.uses_accelerator:
        return zero_factors(chosen & own.is_overhead, len(own))
    # Between its operators, a node of the backward pass drops the tensors that it had saved.
    in_node = (own.row >= 0) & host.part.events.have(Trait.BACKWARD, own.row) & (own.cause == Cause.DISPATCH)
    frees = (own.cause == Cause.ALLOCATOR) | (in_node & ~own.is_overhead)
    return zero_factors(chosen | (frees & _has_largest_tensors(graph, products)), len(own))


def _has_largest_tensors(graph: PartGraph, products: Rows) -> bool:
    """If so, it is the scores' memory that the C library gives back to the system, whenever that happens."""
    return bool(graph.work.bytes[products].max() > _LARGEST_SHARE * graph.work.bytes.max() > 0)
