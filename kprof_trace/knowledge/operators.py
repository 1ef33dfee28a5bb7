"""What torch's operators do, by their names."""

from __future__ import annotations

import re
from enum import IntEnum


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


COMPILED_KERNEL = re.compile(r"cpp_|triton_|graph_\d+_")
# With Inductor's C++ wrapper, a compiled graph calls kernels through these shims, bypassing the dispatcher.
_SHIM = re.compile(r"aoti_torch_(?:cpu|cuda|xpu|mps)_(\w+?)(?:_out)?")
SAVES_FOR_BACKWARD = ("aten::detach", "detach")  # inside a product, only a checkpoint's hook calls these

# Names are without "aten::" and without the underscore of an in-place form.
VIEWS = _names("""
    alias as_strided broadcast_tensors broadcast_to chunk detach diagonal expand expand_as flatten lift_fresh movedim
    narrow numpy_T mT permute reshape reshape_as _reshape_alias select slice split split_with_sizes squeeze t transpose
    unbind unflatten unfold unsafe_split unsafe_chunk unsqueeze _unsafe_view view view_as view_as_real view_as_complex
""")
_NO_WORK = VIEWS | _names("""
    empty empty_like empty_strided new_empty new_empty_strided resize resize_as set resolve_conj resolve_neg item
    _local_scalar_dense is_nonzero result_type size stride is_same_size is_pinned record_stream _nnpack_available
    _has_compatible_shallow_copy_type _fused_sdp_choice cudnn_is_acceptable dropout _assert_tensor_metadata
    to _to_copy type_as contiguous clone
""")
# Other operators call these on the way to their own work.
_HELPERS = _names("copy fill zero zeros zeros_like new_zeros ones ones_like full scalar_tensor arange")
COPIES = _names("copy _to_copy clone contiguous to cat stack")
MATMULS = _names("mm bmm addmm baddbmm addbmm _addmm_activation mv addmv dot _int_mm _scaled_mm _scaled_mm_v2")
GROUPED_MATMULS = _names("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
PACKED_MATMULS = _names("""
    _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _weight_int4pack_mm_with_scales_and_zeros
""")
CONVOLUTIONS = _names("convolution _convolution convolution_backward")
PRODUCTS = MATMULS | GROUPED_MATMULS | PACKED_MATMULS | CONVOLUTIONS
ATTENTION = re.compile(
    r"_(scaled_dot_product_)?(flash|efficient|cudnn|fused)_attention|_triton_scaled_dot_attention|\w+_math_for_mps"
)
UNARY = _names("""
    abs acos asin atan ceil clamp clamp_max clamp_min cos cosh elu erf exp exp2 expm1 floor gelu hardsigmoid hardswish
    hardtanh leaky_relu log log10 log1p log2 mish neg reciprocal relu round rsqrt sigmoid sign silu sin sinh softplus
    sqrt tan tanh threshold tril triu bitwise_not _softmax _log_softmax
""")
COMPARISONS = _names("eq ne lt le gt ge logical_and logical_or")
BINARY = COMPARISONS | _names("""
    add sub mul div pow maximum minimum remainder fmod atan2 bitwise_and bitwise_or bitwise_xor lerp masked_fill
    threshold_backward gelu_backward silu_backward sigmoid_backward tanh_backward
    _softmax_backward_data _log_softmax_backward_data
""")
TERNARY = _names("addcmul addcdiv where")
REDUCTIONS = _names("sum mean amax amin max min argmax argmin prod any all var std var_mean linalg_vector_norm")
NORMS = _names("native_layer_norm native_batch_norm native_group_norm cudnn_batch_norm _fused_rms_norm")
# These call other operators, but do their main work themselves.
_WHOLE = (PRODUCTS | UNARY | BINARY | TERNARY | REDUCTIONS | NORMS) | _names("""
    cat sort topk index index_select index_put _index_put_impl index_add gather scatter scatter_add cumsum multinomial
    embedding_dense_backward _embedding_bag native_layer_norm_backward native_batch_norm_backward native_dropout
    bernoulli _unique2 nonzero max_pool2d_with_indices mkldnn_rnn_layer mkldnn_rnn_layer_backward
    _embedding_bag_forward_only _embedding_bag_dense_backward scatter_reduce index_copy
""")
_NEED_RESULTS = _names("item _local_scalar_dense is_nonzero equal nonzero masked_select _unique2 to _to_copy copy")
_FOR_GPU = re.compile(r"_mps|mps_|cudnn_(?!is_)|miopen_|_(flash|efficient)_attention(_forward|_backward)?$")
_FOR_CPU = re.compile(r"mkldnn_|_for_cpu|slow_conv|thnn_conv")
_BOOKKEEPING_NAMESPACES = ("autograd::", "torch::", "c10d::", "profiler::", "_c10d")
# What torch records inside an operator that it hands to a dispatch mode or a tensor subclass.
_PYTHON_DISPATCH = ("PythonDispatchMode", "PythonSubclass")
# For meta and fake tensors, these operators only make a result of the right shape, with a call that their real kernels
# never make.
_META_ALLOCATES = {
    "new_empty": MATMULS | CONVOLUTIONS | NORMS | _names("cat index index_select gather max_pool2d_with_indices"),
    "empty_like": _names("_softmax _log_softmax"),
    "empty_permuted": UNARY | BINARY | TERNARY,
}


class Computation(IntEnum):
    """How much of an operator's slice is computation. Any from MAYBE on turn an enclosing MAYBE into a wrapper."""

    NONE = 0  # a view, an allocation or bookkeeping
    PYTHON_DISPATCH = 1  # the operator around it is handed to Python, which may run it again, run others or run none
    SHAPED_ALLOCATION = 2  # an allocation that may show that its caller ran on meta tensors
    HELPER = 3  # it computes, but other operators call it on the way to their own work
    MAYBE = 4  # it computes if no operator inside it does
    DELEGATE = 5  # it leaves any computation to the operators inside it
    PRIMITIVE = 6  # a delegate that appears inside other operators only during shape inference
    WHOLE = 7  # it computes, whatever it calls


def is_aten(name: str) -> bool:
    return name.startswith("aten::")


def base_name(name: str) -> str:
    """Return an ATen operator's name in the form that the sets above use, or the empty text for any other name."""
    if shim := _SHIM.fullmatch(name):
        return shim[1]
    return name.removeprefix("aten::").removesuffix("_") if is_aten(name) else ""


def computation_of(name: str) -> Computation:
    base = base_name(name)
    if _SHIM.fullmatch(name):
        return Computation.MAYBE
    if COMPILED_KERNEL.match(name) or base in _WHOLE or ATTENTION.match(base):
        return Computation.WHOLE
    if name in _PYTHON_DISPATCH:
        return Computation.PYTHON_DISPATCH
    if base in _META_ALLOCATES:
        return Computation.SHAPED_ALLOCATION
    if name.startswith("prims::"):
        return Computation.PRIMITIVE
    if base in _NO_WORK or "::" not in name or name.startswith(_BOOKKEEPING_NAMESPACES):
        return Computation.NONE
    return Computation.HELPER if base in _HELPERS else Computation.MAYBE


def allocates_only_for_meta(operator: str, allocation: str) -> bool:
    """Return whether this allocation, directly inside this operator, shows that it ran on meta tensors."""
    return base_name(operator) in _META_ALLOCATES[base_name(allocation)]


def is_generated(name: str) -> bool:
    """Return whether a compiler generated this kernel or this library call."""
    return bool(COMPILED_KERNEL.match(name) or _SHIM.fullmatch(name))


def is_called(name: str) -> bool:
    """Return whether a program would call this operator, unlike the wrappers of autograd and the compiler."""
    return is_generated(name) or ("::" in name and not name.startswith(("autograd::", "torch::")))


def may_be_users_function(name: str) -> bool:
    """Return whether this is named like a custom autograd function, which has its class's name."""
    return name.isidentifier() and name[0].isupper() and name not in _PYTHON_DISPATCH


def is_fusible(name: str) -> bool:
    """Return whether a compiler could fuse this operator with similar ones."""
    base = base_name(name)
    return base in UNARY | BINARY | TERNARY | {"copy", "cat", "fill", "mean", "sum"} and "softmax" not in base


def is_product(name: str) -> bool:
    return base_name(name) in PRODUCTS


def is_copy(name: str) -> bool:
    return base_name(name) in COPIES


def only_frees(name: str) -> bool:
    """Whether this is one of torch's own scopes that, between its operators, does nothing but drop tensors."""
    return name.startswith("Optimizer.zero_grad#")


def is_math_attention(name: str) -> bool:
    """Return whether this is the back end of scaled_dot_product_attention that is made of ordinary operators."""
    return name == "aten::_scaled_dot_product_attention_math"


def draws_dropout(name: str) -> bool:
    return base_name(name) in ("bernoulli", "native_dropout")


def is_for_gpu(name: str) -> bool:
    """Return whether only a GPU's back end has this operator."""
    return name.startswith("triton_") or (is_aten(name) and _FOR_GPU.search(name) is not None)


def is_for_cpu(name: str) -> bool:
    return name.startswith(("cpp_", "mkldnn::")) or (is_aten(name) and _FOR_CPU.search(name) is not None)


def may_wait_for_gpu(name: str) -> bool:
    """Return whether an operator needs a result on the host, or copies between devices."""
    return base_name(name) in _NEED_RESULTS


def computes_nothing(name: str) -> bool:
    """Return whether an operator only allocates memory or reads metadata."""
    return base_name(name) in _NO_WORK - VIEWS - COPIES


def is_compiled_graph(name: str) -> bool:
    return name.startswith("## Call CompiledFxGraph")


def is_view(name: str) -> bool:
    return base_name(name) in VIEWS


def common_name(name: str) -> str:
    """Return the name under which an operator is compared, which is the same for every back end and compilation."""
    if COMPILED_KERNEL.match(name):
        return "compiled kernels"
    if ATTENTION.match(base_name(name)):
        suffix = "_backward" if name.endswith("backward") else ""
        return f"aten::scaled_dot_product_attention{suffix}"
    return name


def compiled_graph_title(name: str) -> str:
    return name.strip("# ").removeprefix("Call ")


def without_cache_key(name: str) -> str:
    """Return a compiled graph's name without the key that changes with any edit. Other names stay as they are."""
    return re.sub(r"(?<=^## Call CompiledFxGraph) \S+", "", name)


def family_of(name: str) -> str | None:
    """Return an operator's or a generated kernel's type of computation, if its name shows that."""
    base = base_name(name)
    if base in PRODUCTS or ATTENTION.match(base) or "gemm" in name.lower():
        return "matmul"
    if base in REDUCTIONS | NORMS or "softmax" in name or name.startswith(("r_", "triton_red", "triton_per")):
        return "reduce"
    if base in COPIES:
        return "copy"
    if base in UNARY | BINARY | TERNARY or name.startswith(("E_", "triton_poi")):
        return "elementwise"
    return None
