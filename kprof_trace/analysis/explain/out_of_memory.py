"""Words a failed allocation: what was asked for, what held the rest, and whether a free block was only too small."""

from __future__ import annotations

from collections.abc import Iterator

from kprof_trace.analysis.explain.rule import Context
from kprof_trace.analysis.index import CPU
from kprof_trace.analysis.summary.memory import DeviceMemory
from kprof_trace.analysis.summary.memory.rows import OutOfMemoryRow, roles_in_words
from kprof_trace.knowledge import allocators
from kprof_trace.knowledge.allocators import Stated
from kprof_trace.util.text import size

_EXPANDABLE = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, which lets torch use the free pieces together."
_SMALLER = "Use a smaller batch with gradient accumulation, or checkpointing."
_FRAGMENTED_SHARE = 0.2  # of what is reserved
_OTHERS_SHARE = 0.2  # of a device. A context and the libraries take less


def words(context: Context, rank: int, error: str) -> tuple[list[str], str]:
    """Return the sentences and the advice for a rank that died of this error."""
    stated = allocators.figures_in(error)
    for device in (device for device in context.memory if device.row.rank == rank):
        if device.failures and device.failures[-1].is_last:
            return of_failure(device, device.failures[-1])
    advice = _advice(stated, None) or _SMALLER
    held = [] if stated.allocated is None else [f"Its tensors held {size(stated.allocated)}."]
    return [*held, *_of_allocator(stated, None)], advice + " With memory=True, kprof shows what held it." * (
        not context.memory
    )


def of_failure(device: DeviceMemory, failed: OutOfMemoryRow) -> tuple[list[str], str]:
    memory, reserved = device.row, failed.reserved_bytes
    cached = None if reserved is None else max(reserved - failed.allocated_bytes, 0)
    stated = Stated(
        failed.asked_bytes,
        failed.allocated_bytes,
        cached,
        failed.device_free_bytes,
        memory.capacity_bytes,
        memory.usable_bytes,
    )
    asked = "more" if failed.asked_bytes is None else size(failed.asked_bytes)
    inferred = ", as inferred" * memory.roles_inferred
    sentences = [f"It asked {failed.device} for {asked}, while tensors held {size(failed.allocated_bytes)}"]
    sentences[0] += f"{inferred}: {roles}." if (roles := roles_in_words(failed.roles)) else "."
    if failed.largest_lines:
        lines = "; ".join(f"{line}, {size(amount)}" for line, amount in failed.largest_lines.items())
        sentences.append(f"The lines that had allocated most: {lines}.")
    if memory.device != CPU:
        sentences += _of_allocator(stated, failed.largest_free_bytes)
    return sentences, _advice(stated, device) or _by_role(failed)


def _of_allocator(stated: Stated, largest_free: int | None) -> Iterator[str]:
    asked, _, cached, device_free, capacity, usable = stated
    if asked is None or cached is None:
        return
    piece = "" if largest_free is None or not cached else f", of which the largest is {size(largest_free)}"
    if _is_fragmentation(stated):
        yield f"This is fragmentation: torch had {size(cached)} free, but in pieces that are too small{piece}."
    elif cached >= asked:
        yield f"Torch had {size(cached)} free, in pieces that are too small{piece}. But tensors held nearly all."
    else:
        yield f"Fragmentation is not the cause: all of torch's free pieces come to only {size(cached)}."
    if capacity and usable and device_free is not None and device_free >= 2 * asked:
        yield f"The device has {size(capacity)}, but the job has limited itself to {size(usable)}."
    elif capacity and device_free is not None:
        others = size(_others(stated))
        yield f"Of the device's {size(capacity)}, {size(device_free)} was free, and {others} was not torch's."


def _is_fragmentation(stated: Stated) -> bool:
    """A job that needs far more than there is also fails with a few free pieces left, so they must be many."""
    cached = stated.cached or 0
    return bool(
        stated.asked and cached >= stated.asked and cached >= _FRAGMENTED_SHARE * (cached + (stated.allocated or 0))
    )


def _others(stated: Stated) -> int:
    _, allocated, cached, device_free, capacity, _ = stated
    if capacity is None or allocated is None or cached is None or device_free is None:
        return 0
    return max(capacity - allocated - cached - device_free, 0)


def _advice(stated: Stated, device: DeviceMemory | None) -> str | None:
    """Return advice if the cause is not the job's steady need."""
    if stated.asked and stated.capacity and stated.asked > stated.capacity:
        return "That one tensor is larger than the device. Check its shape, or compute it in pieces."
    if device and device.row.grows_steadily and _has_leaked(device, stated.asked or 0):
        return "Its memory grew with every step. Mend that leak first."
    if _is_fragmentation(stated):
        return f"{_EXPANDABLE} If the step then needs more still, use a smaller batch."
    if _others(stated) > max(_OTHERS_SHARE * (stated.capacity or 0), stated.asked or 0):
        return "Much of the device is not torch's. Look for other processes with nvidia-smi."
    return None


def _has_leaked(device: DeviceMemory, asked: int) -> bool:
    steps = device.curve.steps
    return (device.row.growth_bytes_per_step or 0) * (steps[-1].number + 1) >= min(asked, device.row.peak_bytes / 10)


def _by_role(failed: OutOfMemoryRow) -> str:
    roles = failed.roles | {"activations": failed.roles["activations"] + (failed.asked_bytes or 0)}
    if 2 * (roles["parameters"] + roles["gradients"] + roles["optimizer"]) <= sum(roles.values()):
        return _SMALLER
    if roles["optimizer"]:
        return "The model's own state takes most, so a smaller batch gains little. Shard it, or keep it in fewer bits."
    return "The parameters take most, so a smaller batch gains little. Use fewer bits, or shard them over more devices."
