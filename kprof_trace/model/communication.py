"""Recognises communication, and lists a part's collectives."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kprof_trace.errors import TraceError
from kprof_trace.model import intervals
from kprof_trace.model.columns import Column, Table, combine, group_ids, run_starts
from kprof_trace.model.kinds import Kind
from kprof_trace.model.launches import find_launches, issue_times, step_indices
from kprof_trace.model.part import Part
from kprof_trace.text import short_kernel_name

# Kernels of NCCL and RCCL, MSCCL, NVSHMEM, DeepEP and oneCCL; and the all-reduces of symmetric
# memory, vLLM and TensorRT-LLM, which do not say whose they are.
DEFAULT_NAMES = (
    r"nccl|rccl|msccl|nvshmem|deep_ep|oneccl",
    r"all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|cross_device_reduce",
)
NAMES_VARIABLE = "KPROF_COMM"
HOST_COLLECTIVE = re.compile(r"(gloo|mpi|ucc):(\w+)")

# What a merge adds to each matched collective.
COLLECTIVE, WAITING, TRANSFER, LAST_RANK = "collective", "wait_ns", "transfer_ns", "last rank"

_OPERATIONS = re.compile(
    "allreduce|allgather|reducescatter|alltoall|sendrecv|barrier|broadcast|reduce|gather|scatter|send|recv"
)
_SAME_SIZE = ("allreduce", "allgather", "reducescatter")
# In the others a rank can be done, and leave, while the rest go on.
_END_TOGETHER = (*_SAME_SIZE, "alltoall", "sendrecv", "barrier")


def name_pattern(more: Iterable[str] | str = ()) -> re.Pattern[str]:
    patterns = [*DEFAULT_NAMES, os.environ.get(NAMES_VARIABLE, ""), *([more] if isinstance(more, str) else more)]
    try:
        return re.compile("|".join(f"(?:{pattern})" for pattern in patterns if pattern), re.IGNORECASE)
    except re.error as error:
        raise TraceError(f"the names of communication kernels are no regular expression: {error}") from None


def is_communication(part: Part, kernels: Column, pattern: re.Pattern[str]) -> Column:
    """Arguments decide first. A name counts only up to its template arguments: cub has an "AllReduce" too."""
    named = part.map_texts(part.events.name[kernels], lambda name: bool(pattern.search(name.partition("<")[0])), bool)
    return np.logical_or(part.arg("Collective name", kernels).text_ids() > 0, named)


@dataclass(frozen=True, eq=False)
class Collectives(Table):
    """Keys are hashes, which compare equal across files."""

    row: Column
    start: Column
    end: Column
    key: Column  # the operation, its group and, where all ranks agree on it, its size
    group: Column  # 0 where the source names none
    sequence: Column  # -1 where the source has none
    step: Column
    evidence: Column  # whether it ends at the same moment on every rank


def find_collectives(part: Part) -> Collectives:
    kernels = part.rows(Kind.KERNEL)
    kernels = kernels[is_communication(part, kernels, name_pattern())]
    rows = np.concatenate([kernels, part.named(part.rows(Kind.RANGE | Kind.OPERATOR), HOST_COLLECTIVE.match)])
    rows = rows[np.argsort(part.events.start[rows], kind="stable")]
    on_device = part.kind[rows] == Kind.KERNEL

    stated = part.arg("Collective name", rows).text_ids()
    operation = part.map_texts(np.where(stated > 0, stated, part.events.name[rows]), _operation)
    group = sum(
        part.map_texts(part.arg(key, rows).text_ids(), _hash, np.int64)
        for key in ("Process Group Name", "Process Group Ranks")
    )
    size = part.arg("In msg nelems", rows).integers(0) * np.isin(operation, _SAME_SIZE)
    key = combine(np.fromiter(map(_hash, operation), np.int64, len(rows)), group, size)
    issued = issue_times(part, find_launches(part))[rows] if len(rows) else rows
    step = intervals.pick(np.array([step.number for step in part.steps], np.int64), step_indices(part.steps, issued))
    # Host collectives overlap each other and end far apart, but every rank issues them in one order.
    sequence = np.where(on_device, part.arg("Seq", rows).integers(), combine(step, _ordinals(key, step)) & (2**62 - 1))
    evidence = on_device & np.isin(operation, _END_TOGETHER)
    return Collectives(
        rows, part.events.start[rows], part.events.end[rows], key, np.asarray(group), sequence, step, evidence
    )


def _ordinals(*columns: Column) -> Column:
    """Count each row's earlier equals."""
    ids = group_ids(*columns)[0]
    order = np.argsort(ids, kind="stable")
    places = np.arange(len(ids))
    ordinals = np.empty(len(ids), np.int64)
    ordinals[order] = places - np.maximum.accumulate(places * run_starts(ids[order]))
    return ordinals


def _operation(name: str) -> str:
    # One generic NCCL kernel runs any operation, so its name is no evidence of which.
    found = _OPERATIONS.search(short_kernel_name(name).lower().replace("_", ""))
    return found[0] if found else short_kernel_name(name)


def _hash(text: str) -> int:
    return zlib.crc32(text.encode())
