"""What makes a host wait, judged by name."""

from __future__ import annotations

import re
from enum import IntEnum


class Waits(IntEnum):
    """What a call into a runtime waits for, or has a stream wait for."""

    NOTHING = 0
    STREAM = 1
    EVENT = 2
    DEVICE = 3
    OWN_COPY = 4
    STREAM_ON_EVENT = 5  # the host goes on


_CALLS = {
    re.compile(
        r"Stream_?Synchronize|SynchronizeStream|zeCommand(Queue|ListHost)Synchronize|urQueueFinish"
    ): Waits.STREAM,
    re.compile(r"Event(Host)?Synchronize|SynchronizeEvent|urEventWait"): Waits.EVENT,
    re.compile(
        r"(Device|Ctx|Thread)Synchronize|SynchronizeDevice|^(cuda|hip|cuMem)(Host)?Free(Host)?(_v2)?$"
    ): Waits.DEVICE,
    re.compile(r"StreamWaitEvent"): Waits.STREAM_ON_EVENT,
    re.compile(r"^(?!.*Async)\w+Memcpy"): Waits.OWN_COPY,
}
_ALLOCATOR = re.compile(
    r"^(cuda|hip|cu)(Mem)?(Host)?(Malloc|Alloc|Free|Register|Create$|Map$|Unmap$|Release$|SetAccess)"
)
_INPUT = re.compile(
    r"enumerate\((Data|\w*Pipe)|data.?load|(load|get|next|fetch|read|wait).?(for.?)?(the.?)?(batch|data|input|sample)"
    r"|^\W*(data|input|loading|load)\W*$|train_dataloader_next|input.?pipeline",
    re.IGNORECASE,
)


def what_it_waits_for(call: str) -> Waits:
    return next((waits for pattern, waits in _CALLS.items() if pattern.search(call)), Waits.NOTHING)


def records_event(call: str) -> bool:
    return "EventRecord" in call


def allocates(call: str) -> bool:
    """Whether this asks the driver for memory, or gives some back. A caching allocator seldom does either."""
    return _ALLOCATOR.match(call) is not None and "Async" not in call


def loads_input(range_name: str) -> bool:
    """torch names a DataLoader's ranges. Users' own names are a guess."""
    return _INPUT.search(range_name) is not None and "::" not in range_name


def has_workers(range_name: str) -> bool:
    return "_MultiProcessingDataLoaderIter" in range_name


def is_pageable(copy: str) -> bool:
    return "Pageable" in copy


def is_pinned(copy: str) -> bool:
    return "Pinned" in copy


def goes_to_device(copy: str) -> bool:
    return "HtoD" in copy or "H2D" in copy


def may_wait_for_collective(operator: str) -> bool:
    return operator.startswith(("c10d::", "_c10d")) or operator == "record_param_comms"


def awaits_result(frame: str) -> bool:
    """Whether JAX may wait for an array in this Python frame."""
    return frame.endswith((" block_until_ready", " device_get", " _value", " effects_barrier"))
