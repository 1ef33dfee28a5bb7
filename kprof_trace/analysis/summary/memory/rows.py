"""The rows of the tables about memory."""

from __future__ import annotations

from dataclasses import dataclass

from kprof_trace.model.memory import NAMED_USES, USES
from kprof_trace.util.text import size

Roles = dict[str, int]  # the bytes of each `Use`, by its key


def roles_in_words(roles: Roles) -> str:
    """Return the empty text if nothing has a role."""
    if not any(roles[use.key] for use in NAMED_USES):
        return ""
    return ", ".join(f"{use.noun} {size(roles[use.key])}" for use in USES if roles[use.key])


@dataclass(frozen=True)
class MemoryRow:
    rank: int
    device: str
    peak_bytes: int
    roles: Roles  # they sum to the peak
    roles_inferred: bool  # from lifetimes alone
    reserved_bytes: int | None  # the most that a caching allocator held
    fragmented_bytes: int | None  # at the peak, free in segments that it could not give back
    capacity_bytes: int | None
    usable_bytes: int | None  # the capacity, without what others hold and within the job's own limit
    growth_bytes_per_step: int | None  # it takes the ends of two steps to tell
    grows_steadily: bool
    steps_until_full: int | None
    peak_time_ns: int
    peak_after_ns: int  # since its rank's first event
    peak_step: int | None
    counts_from_start: bool  # what was allocated before the trace is unknown, and not counted
    by: str | None  # the type of its owners, which are unknown without addresses


@dataclass(frozen=True)
class MemoryOwnerRow:
    rank: int
    device: str
    name: str
    bytes_at_peak: int
    growth_bytes_per_step: int | None  # in what it allocated and has not freed
    # The operator, module and line that allocated most of its growth, or else most of its bytes at the peak.
    operator: str | None
    module: str | None
    line: str | None


@dataclass(frozen=True)
class ActivationRow:
    """The activations at a device's peak that one line made, or one module with those inside it."""

    rank: int
    device: str
    by: str
    name: str
    path: list[str]
    bytes: int


@dataclass(frozen=True)
class OutOfMemoryRow:
    rank: int
    device: str
    time_ns: int
    step: int | None
    line: str | None
    asked_bytes: int | None
    allocated_bytes: int
    roles: Roles  # of what was allocated
    largest_lines: dict[str, int]  # that had allocated it
    reserved_bytes: int | None
    largest_free_bytes: int | None  # of the blocks that were reserved
    device_free_bytes: int | None
    is_last: bool  # the job allocated next to nothing after it


@dataclass(frozen=True)
class MemoryWhatIf:
    change: str
    rank: int
    device: str
    peak_bytes: int
    is_lower_bound: bool  # the job ran out of memory, so the trace lacks the rest of that step
    assumes: str
    added_ns_per_step: int | None = None
    batch_factor: float | None = None  # the batch, as a multiple of the recorded one
    batch_size: int | None = None
