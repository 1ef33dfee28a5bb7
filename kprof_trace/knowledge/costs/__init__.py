"""Bytes and FLOPs of one operator call, from its name and its inputs' shapes.

Bytes are the least that must move: each input read once and each output written once. FLOPs count
a multiply and an add as two, as `torch.utils.flop_counter` does, and only for matrix products.
"""

from __future__ import annotations

import functools
import math
import re

from kprof_trace.knowledge import operators
from kprof_trace.knowledge.costs import attention, products, traffic
from kprof_trace.knowledge.costs.call import UNKNOWN_PRECISION, Call, Cost, Formula, precision_of, read, tensors_among

__all__ = ["UNKNOWN_PRECISION", "Call", "Cost"]

# Far above any CPU, even in 8 bits and from its caches.
CPU_LIMIT_FLOPS, CPU_LIMIT_BYTES_PER_S = 2e15, 1e14
GPU_LIMIT_BYTES_PER_S = 30e12  # beyond the L2 cache of any GPU

_GEMM_NAME = re.compile(r"gemm_m(\d{1,12})n(\d{1,12})k(\d{1,12})")
_FUSED_LINEARS = ("mkldnn::_linear_pointwise", "mkl::_mkl_linear")
# NVIDIA's and AMD's libraries say so in the name when they multiply float32 on tensor cores.
_TF32_KERNEL = re.compile(r"tf32|xf32|s1688|tensorop_s|nvjet_sss|fmha_cutlass\w_f32|Cijk_\w+_S_MX_", re.IGNORECASE)

_IS_PRODUCT = re.compile("gemm|gemv|Cijk_|nvjet|cudnn|convolve|[dw]grad|fprop")
_PRECISIONS_IN_NAMES = {
    "bf16": r"bf16|bfloat16|nvjet_t|Cijk_\w{4}_\w{4}_B",
    "fp16": r"__half|f16|fp16|_h\d+(gemm|cudnn)|hgemm|nvjet_h|Cijk_\w{4}_\w{4}_H",
    "tf32": _TF32_KERNEL.pattern,
    "fp64": r"dgemm|_d\d+gemm|f64f64|Cijk_\w{4}_\w{4}_DB?_",
    "fp32": r"_sgemm|_scudnn|_engine<float|_f32f32_f32f32_.*ffma|Cijk_\w{4}_\w{4}_SB?_",
}


def formula_for(name: str) -> Formula | None:
    base = operators.base_name(name)
    if operators.COMPILED_KERNEL.match(name):
        return _compiled
    if name in _FUSED_LINEARS:
        return products.linear
    return traffic.foreach if base.startswith("_foreach_") else _FORMULAS.get(base)


def needs_values(name: str) -> bool:
    """Return whether the cost depends on input values. If not, calls that differ only in those share an estimate."""
    return formula_for(name) in _USE_VALUES or "_scaled_mm" in name


def takes_lists(name: str) -> bool:
    return formula_for(name) in (traffic.cat, traffic.foreach, traffic.fused_optimizer)


def takes_indices(name: str) -> bool:
    return formula_for(name) is traffic.index


def cost(call: Call) -> Cost:
    formula = formula_for(call.name)
    try:
        found = formula(call) if formula else Cost()
    except (LookupError, AttributeError, TypeError, ValueError, ArithmeticError):  # a signature that we do not know
        return Cost()
    return Cost(_as_int64(found.bytes), _as_int64(found.flops), found.precision, _as_int64(found.useful_flops))


@functools.lru_cache(maxsize=1 << 15)
def precision_on_device(kernel_name: str) -> str:
    """Return the precision that a float32 matmul ran in. A Triton kernel's name does not show it."""
    return UNKNOWN_PRECISION if "triton" in kernel_name else "tf32" if _TF32_KERNEL.search(kernel_name) else "fp32"


@functools.lru_cache(maxsize=1 << 15)
def precision_in_name(kernel_name: str) -> str:
    """Return the precision of a library's matmul or convolution as its name gives it, or the empty text.

    cuDNN has kernels with "sgemm" in their name that are templates over 16-bit types, so those are looked for first.
    """
    if not _IS_PRODUCT.search(kernel_name):
        return ""
    return next((name for name, pattern in _PRECISIONS_IN_NAMES.items() if re.search(pattern, kernel_name)), "")


def is_misaligned(kernel_name: str) -> bool:
    """Return whether CUTLASS's kernel is one for rows that are no multiple of 16 bytes, if it is of 16 bits."""
    return re.search(r"_align[124](?!\d)", kernel_name) is not None


def _as_int64(amount: int | None) -> int | None:
    return amount if isinstance(amount, int) and 0 <= amount < 2**63 else None


def _compiled(call: Call) -> Cost:
    """Estimate a generated kernel, whose arguments include its outputs. One that slices or gathers reads less."""
    sizes, tensors = _GEMM_NAME.search(call.name), tensors_among(call.inputs)
    is_template = sizes or call.name.startswith("triton_tem")
    precision = "" if not is_template else precision_of(max(tensors, key=lambda t: t.elements)) if tensors else ""
    moved = read(tensors) + read(map(call.tensor, call.updated))
    return Cost(moved or None, 2 * math.prod(map(int, sizes.groups())) if sizes else None, precision)


_FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(operators.MATMULS, products.matmul),
    **dict.fromkeys(operators.GROUPED_MATMULS, products.grouped_matmul),
    **dict.fromkeys(operators.PACKED_MATMULS, products.packed_matmul),
    **dict.fromkeys(operators.CONVOLUTIONS, products.convolution),
    "convolution_backward": products.convolution_backward,
    **dict.fromkeys(attention.SIGNATURES, attention.attention),
    **dict.fromkeys(operators.UNARY | operators.BINARY | operators.TERNARY, traffic.elementwise),
    **dict.fromkeys(("copy", "fill", "zero"), traffic.copy),
    **dict.fromkeys(operators.REDUCTIONS, traffic.reduction),
    **dict.fromkeys(operators.NORMS, traffic.norm),
    "cat": traffic.cat,
    **dict.fromkeys(traffic.FUSED_OPTIMIZERS, traffic.fused_optimizer),
    **dict.fromkeys(("embedding", "index_select", "gather"), traffic.lookup),
    **dict.fromkeys(("index", "index_put", "_index_put_impl"), traffic.index),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy"), traffic.scatter),
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), traffic.embedding_bag),
    **dict.fromkeys(("embedding_dense_backward", "_embedding_bag_dense_backward"), traffic.embedding_backward),
}
_USE_VALUES = {products.convolution, products.convolution_backward, products.grouped_matmul, attention.attention}
_USE_VALUES |= {traffic.lookup, traffic.index, traffic.embedding_backward}
