"""Sorts work into a few categories: by its operator where that says enough, and otherwise by its kernel's name."""

from __future__ import annotations

import functools
import re
from enum import IntEnum

from kprof_trace.knowledge import operators


class Category(IntEnum):
    OTHER = 0
    MATMUL = 1
    CONVOLUTION = 2
    ATTENTION = 3
    NORM = 4
    ELEMENTWISE = 5
    REDUCTION = 6
    EMBEDDING = 7
    ROUTING = 8
    OPTIMIZER = 9
    COMMUNICATION = 10
    COPY = 11

    @property
    def title(self) -> str:
        return self.name.lower()


# The first match holds. The patterns are for names in lower case.
_KERNELS = {
    Category.OPTIMIZER: r"adam|fused_?sgd|sgdmath|lamb(stage|_)|adagrad|multi_tensor_apply",
    Category.ATTENTION: r"flash(?!infer)|fmha|attention|attn|sdpa|(?<![a-z])m[lhq]a(?![a-z])|_fwd_grouped_kernel"
    r"|batch(prefill|decode)|kv_?cache|and_cache",
    Category.CONVOLUTION: r"conv(?!ert)|fprop|dgrad|wgrad|scudnn|winograd"
    r"|im\dd?2?col|col2im|igemm|nchwtonhwc|nhwctonchw",
    Category.MATMUL: r"(?<!fb)gemm|gemv|cijk_|nvjet|matmul|mul_mat|xmma|splitkreduce"
    r"|wvsplitk|marlin|(?<![a-z])(add|b)?mm(?![a-z])",
    Category.ROUTING: r"rout(e|ing)|moe|gating|expert|topk_?softmax",
    Category.NORM: r"(layer|rms|batch|group|instance|l2)_?norm|(?<![a-z])(bn_|ln_|norm_)|gammabeta|rowwisemoments",
    Category.EMBEDDING: r"(?<!rotary_)embedding|index_?select",
    Category.COPY: r"catarray|concat|transpose|memcpy",
    Category.REDUCTION: r"softmax|reduce|triton_(red|per)|argmax|topk|sort|scan|pool|nll_loss|cross_?entropy|^r_",
    Category.ELEMENTWISE: r"elementwise|triton_poi|gelu|silu|relu|act_and_mul|rotary|rope|dropout"
    r"|quant|unary|bcast|^e_",
}
_OPERATORS = {
    Category.OPTIMIZER: r"^_fused_(adam|sgd|adagrad)",
    Category.CONVOLUTION: r"conv(?!ert)",
    Category.NORM: r"(layer|rms|batch|group|instance)_norm",
    Category.EMBEDDING: r"embedding|^index_select",
    Category.REDUCTION: r"softmax|pool|loss|^(sort|topk|cumsum|norm|_is_a\w+_true|_foreach_norm)$",
    Category.ELEMENTWISE: r"^_foreach_|dropout"
    r"|^(bernoulli|fill|zero|isnan|isinf|isneginf|logical_not|rsub|uniform|normal)$",
}
_SOFTMAX = re.compile(r"(?<!log)(?<!log_)(?<!topk)(?<!gating)(?<!topk_)soft_?max")
_CHANGES_LAYOUT = re.compile("nchwtonhwc|nhwctonchw|batched_transpose|nchw2cnhw|cnhw2nchw|converttensor")


@functools.lru_cache(maxsize=1 << 15)
def category_of(operator: str, kernel: str) -> Category:
    """On a CPU, the operator is its own kernel. Communication and copies between devices are known by other means."""
    if (base := operators.base_name(operator)) and (found := _of_aten(base)):
        return found
    name = kernel.lower()
    if operators.COMPILED_KERNEL.match(kernel) and "_tem_" not in name and "gemm" not in name:
        # A generated kernel is named after its neighbours too, such as a product that it does not compute.
        is_norm = re.search(_KERNELS[Category.NORM], name)
        return Category.NORM if is_norm else _first(_KERNELS, name[:10]) or Category.ELEMENTWISE
    if "direct_copy" in name or "_copy_kernel" in name:  # torch's copies and casts are elementwise kernels
        return Category.COPY
    # A kernel's parameters name all sorts of things, so its own name goes first.
    return (
        _first(_KERNELS, re.split("[<(]", name.replace("(anonymous namespace)", ""))[0])
        or _first(_KERNELS, name)
        or _first(_KERNELS, operator.lower())
    )


def _of_aten(base: str) -> Category:
    if operators.ATTENTION.match(base):
        return Category.ATTENTION
    if found := _first(_OPERATORS, base):
        return found
    for names, category in (
        (operators.PRODUCTS | {"linear", "matmul"}, Category.MATMUL),
        (operators.REDUCTIONS, Category.REDUCTION),
        (operators.UNARY | operators.BINARY | operators.TERNARY, Category.ELEMENTWISE),
        (operators.COPIES, Category.COPY),
    ):
        if base in names:
            return category
    return Category.OTHER


def _first(patterns: dict[Category, str], name: str) -> Category:
    return next((category for category, pattern in patterns.items() if re.search(pattern, name)), Category.OTHER)


def is_softmax(name: str) -> bool:
    """Return whether an operator or a kernel is a softmax, forward or backward. A loss's log-softmax is not."""
    name = name.lower()
    return _SOFTMAX.search(name) is not None and "logsoftmax" not in name


@functools.lru_cache(maxsize=1 << 15)
def selects(kernel: str) -> bool:
    """Return whether a kernel picks the largest values, as follows the softmax of a router or a classifier."""
    return re.search("topk|sort|argmax|multinomial", kernel.lower()) is not None


def changes_layout(kernel: str) -> bool:
    """Return whether a kernel of cuDNN's or MIOpen's only converts between channels first and last."""
    return _CHANGES_LAYOUT.search(kernel.lower()) is not None
