"""Names for CUPTI's enumerations, which match Kineto's, and the calls that are worth recording."""

import re

_DIRECTIONS = dict(enumerate(["HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"], 1))
_DIRECTIONS |= {11: "HtoD", 12: "DtoH", 13: "PtoP"}  # of unified memory
_MEMORIES = dict(enumerate(["Pageable", "Pinned", "Device", "Array", "Managed", "Device Static", "Managed Static"], 1))
_SYNCS = {1: "Event Sync", 2: "Stream Wait Event", 3: "Stream Sync", 4: "Context Sync"}
_OVERHEADS = {
    1: "Driver Compiler",
    1 << 16: "Buffer Flush",
    2 << 16: "Instrumentation",
    3 << 16: "Resource",
    4 << 16: "Runtime Triggered Module Loading",
    5 << 16: "Lazy Function Loading",
    6 << 16: "Command Buffer Full",
    7 << 16: "Activity Buffer Request",
    8 << 16: "UVM Activity Init",
}
_WAITS = re.compile(r"Synchronize|StreamWaitEvent|Event(Record|Query|ElapsedTime)|StreamQuery")
_OTHER_USED_CALLS = re.compile(
    r"Launch|Mem(cpy|set)|Malloc|Free|HostAlloc|HostRegister|^cuMem(Alloc|Create$|Map$|Unmap$|Release$|SetAccess)"
    r"|Stream(Begin|End)Capture|Graph(Instantiate|Create|Add|Upload|Destroy|ExecDestroy|ExecUpdate)"
)


def copy_name(direction: int, source: int, target: int) -> str:
    """Name a copy from its CUpti_ActivityMemcpyKind and the CUpti_ActivityMemoryKind of each end."""
    name = f"Memcpy {_DIRECTIONS.get(direction, 'Unknown')}"
    return f"{name} ({_MEMORIES[source]} -> {_MEMORIES[target]})" if {source, target} <= _MEMORIES.keys() else name


def memset_name(memory: int) -> str:
    return f"Memset ({_MEMORIES.get(memory, 'Unknown')})"


def sync_name(sync_type: int) -> str:
    return _SYNCS.get(sync_type, "Unknown Sync")


def overhead_name(kind: int) -> str:
    return _OVERHEADS.get(kind, "CUPTI overhead")


def is_driver_call(call: str) -> bool:
    return re.match("cu[A-Z]", call) is not None


def is_about_waits(call: str) -> bool:
    return _WAITS.search(call) is not None


def is_used(call: str) -> bool:
    """Return whether any analysis reads this call. Most of a job's calls only ask for its device or its last error."""
    return is_about_waits(call) or _OTHER_USED_CALLS.search(call) is not None
