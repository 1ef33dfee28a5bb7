"""What torch's operators do, judged by name, and which of them are the CPU's kernels."""

from __future__ import annotations

import re
from enum import IntEnum

import numpy as np

from kprof_trace.model import intervals
from kprof_trace.model.columns import Column, distinct
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


COMPILED_KERNEL = re.compile(r"cpp_|triton_|graph_\d+_")
COMPILED_GRAPH = re.compile(r"## Call CompiledFxGraph")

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
MATMULS = _names("mm bmm addmm baddbmm addbmm _addmm_activation mv addmv dot _int_mm _scaled_mm")
CONVOLUTIONS = _names("convolution _convolution convolution_backward")
ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?(_backward)?$")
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
_WHOLE = (MATMULS | CONVOLUTIONS | UNARY | BINARY | TERNARY | REDUCTIONS | NORMS) | _names("""
    cat sort topk index index_select index_put _index_put_impl index_add gather scatter scatter_add cumsum multinomial
    embedding_dense_backward _embedding_bag native_layer_norm_backward native_batch_norm_backward native_dropout
    bernoulli _unique2 nonzero max_pool2d_with_indices mkldnn_rnn_layer mkldnn_rnn_layer_backward
""")
_KINETO_DEVICE = re.compile(r"(GPU|XPU|MTIA) \d+$")


class _Part(IntEnum):
    NONE = 0
    HELPER = 1
    MAYBE = 2  # does the work if nothing inside it does
    WHOLE = 3


def base_name(name: str) -> str:
    return name.removeprefix("aten::").removesuffix("_") if name.startswith("aten::") else ""


def _part_played(name: str) -> _Part:
    base = base_name(name)
    if COMPILED_KERNEL.match(name) or base in _WHOLE or ATTENTION.match(base):
        return _Part.WHOLE
    if (
        base in _NO_WORK
        or "::" not in name
        or name.startswith(("autograd::", "torch::", "c10d::", "profiler::", "_c10d"))
    ):
        return _Part.NONE
    return _Part.HELPER if base in _HELPERS else _Part.MAYBE


def enclosing(part: Part, rows: Column) -> Column:
    """For each of these rows, return the index of the innermost other one around it on its track, or -1."""
    return intervals.parents(part.events.track[rows], part.events.start[rows], part.events.end[rows])


def outermost(part: Part, rows: Column) -> Column:
    return rows.compress(enclosing(part, rows) < 0)


def holding(part: Part, rows: Column, inner: Column) -> Column:
    """For each inner row, return the innermost of `rows` on its track in which it starts, or -1."""
    events = part.events
    found = intervals.around(
        events.track[rows], events.start[rows], events.end[rows], events.track[inner], events.start[inner]
    )
    return intervals.pick(rows, found)


def working_operators(part: Part) -> Column:
    """Return the operators that do the work: `aten::mm`, and neither the `aten::matmul` around it nor the
    `aten::copy_` inside it. None of them overlaps another on its thread."""
    rows = part.rows(Kind.OPERATOR)
    played = part.map_texts(part.events.name[rows], _part_played, np.uint8)
    main = rows.compress(played >= _Part.MAYBE)
    leaf = np.ones(len(main) + 1, bool)
    leaf[enclosing(part, main)] = False
    works = played == _Part.HELPER
    works[played >= _Part.MAYBE] = leaf[:-1]
    return outermost(part, rows.compress(works | (played == _Part.WHOLE)))


def runs_on_gpu(part: Part) -> bool:
    """If so, its operators only launch kernels, and are none themselves. Even a kernel with no duration says so."""
    tracks = distinct(part.events.track[(part.kind & np.uint16(Kind.WORK)).astype(bool)])
    return any(_KINETO_DEVICE.match(part.tracks[track].group) for track in tracks)


def cpu_kernels(part: Part) -> Column:
    return np.zeros(0, int) if runs_on_gpu(part) else working_operators(part)
