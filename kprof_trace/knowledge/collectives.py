"""Which kernels communicate, and what is known of each collective operation."""

from __future__ import annotations

import functools
import re

_LIBRARY = re.compile(r"nccl|rccl|msccl|nvshmem|deep_ep|oneccl", re.IGNORECASE)
# The collective kernels of symmetric memory, vLLM and TensorRT-LLM have no library name in theirs.
_COLLECTIVE = re.compile(
    r"(?<!sm)all_?(reduce|gather|to_?all)|reduce_?scatter|cross_device_reduce",  # but not "small_reduce"
    re.IGNORECASE,
)
# Reductions among the threads of one kernel have similar names, but are not communication.
_WITHIN_DEVICE = re.compile(r"(warp|block|wave|wavefront)_?all_?reduce", re.IGNORECASE)
# Expert parallelism sends tokens out ("dispatch") and back ("combine"). DeepEP's kernels are copied into many
# namespaces. Attention and cub use those two words too, so neither counts without a second sign.
_EXPERT_EXCHANGE = re.compile(
    r"(inter|intra)_?node|\b(notify_(dispatch|combine)|cached_notify)"
    r"|(\b|_)(ep|a2a)(::|_)?(\w+::)*(dispatch|combine)|moe_?a2a",
    re.IGNORECASE,
)
# Every match of those patterns has one of these. Names can be very long, and the patterns are slow on them.
_WORDS = ("ccl", "nvshmem", "deep_ep", "reduce", "gather", "all", "node", "notify", "dispatch", "combine", "a2a")
# A compiler names a fused kernel after the operators around it, so it may mention a collective that it does not run.
_GENERATED = re.compile(r"(triton|cpp)_(\w+_)?fused")

# XLA names an instruction after its opcode, or after the JAX primitive that it came from.
_XLA_OPERATIONS = {
    "allreduce": "all_reduce|(unreduced_)?psum(_invariant|2)?|pmax|pmin",
    "allgather": "all_gather(_invariant|_reduced)?",
    "reducescatter": "(unreduced_)?reduce_scatter",
    "alltoall": "(ragged_)?all_to_all",
    "sendrecv": "collective_permute|ppermute",
    "broadcast": "collective_broadcast|pbroadcast",
    "send": "p?send",
    "recv": "p?recv",
}

_OPERATION = re.compile(
    "allreduce|allgather|reducescatter|alltoall|sendrecv|barrier|broadcast|reduce|gather|scatter|send|recv"
)
# In these, every rank has a message of the same size.
SAME_SIZE = frozenset({"allreduce", "allgather", "reducescatter"})
# These end at the same time on every rank. In the others one rank can finish before the rest: a small send ends before
# its receive begins.
END_TOGETHER = SAME_SIZE | {"alltoall", "barrier"}
POINT_TO_POINT = frozenset({"send", "recv", "sendrecv"})
# A message's size is that of its result for these, and otherwise that of its input.
GATHERS = frozenset({"allgather", "gather"})


def bus_factor(operation: str, ranks: int | None) -> float | None:
    """Return the factor from algorithm bandwidth to bus bandwidth, as nccl-tests defines them."""
    if operation in ("broadcast", "reduce", "send", "recv", "sendrecv"):
        return 1.0
    if ranks and operation in ("allreduce", "allgather", "reducescatter", "alltoall", "gather", "scatter"):
        return (2 if operation == "allreduce" else 1) * (ranks - 1) / ranks
    return None


def before_templates(kernel_name: str) -> str:
    """Return a kernel's name without its template arguments, among which cub has an "AllReduce"."""
    return kernel_name.partition("<")[0]


@functools.lru_cache(1 << 15)
def is_communication(kernel_name: str) -> bool:
    name = before_templates(kernel_name)
    if not any(map(name.lower().__contains__, _WORDS)) or _GENERATED.match(name) or _WITHIN_DEVICE.search(name):
        return False
    return any(pattern.search(name) for pattern in (_LIBRARY, _COLLECTIVE, _EXPERT_EXCHANGE))


def operation_in_xla(instruction: str) -> str:
    """Return the collective operation of an instruction such as "psum.7" or "%all-reduce-start.1 = ...", or ""."""
    stem = re.split(r"[. ]", instruction.removeprefix("%"), maxsplit=1)[0].replace("-", "_")
    stem = stem.removesuffix("_start").removesuffix("_done")
    return next((operation for operation, names in _XLA_OPERATIONS.items() if re.fullmatch(names, stem)), "")


def is_collective_operator(name: str) -> bool:
    return name.startswith(("c10d::", "_c10d"))


def issues_collective(name: str) -> bool:
    """Return whether an operator hands one collective to its library. The functional forms call one of these."""
    return name.startswith("c10d::")


def is_collective_record(name: str) -> bool:
    """Return whether this is the operator that torch nests in a collective to carry its arguments."""
    return name == "record_param_comms"


def operation_of(name: str) -> str:
    """Return the operation in a kernel's or a collective's name, such as "allreduce", or else its function."""
    from kprof_trace.knowledge.kernel_names import function_name  # most conversions are spared this import

    short = function_name(name)
    found = _OPERATION.search(short.lower().replace("_", ""))
    return found[0] if found else short
