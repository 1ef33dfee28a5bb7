"""Turns a journal's records of a GPU into the part that Kineto's export would give."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kprof_trace._native import Phase, Tag
from kprof_trace.capture.journal.calls import Calls
from kprof_trace.formats.kineto import semantics
from kprof_trace.knowledge import cupti
from kprof_trace.model import args, intervals
from kprof_trace.model.args import Arg
from kprof_trace.model.columns import Amounts, Ids, Mask, Rows, Times, pick
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.tracks import Role, Track, device_track, gpu_name, stream_track

WORK = (Tag.KERNEL, Tag.COPY, Tag.MEMSET)
LAUNCHED = (*WORK, Tag.WAIT, Tag.UNFINISHED)  # each has the correlation id of a call
TAGS = (*LAUNCHED, Tag.RUNTIME_CALL, Tag.CUDA_EVENT, Tag.CUPTI_OVERHEAD, Tag.DELIVERY)
_NAMES: dict[Tag, Callable[..., str]] = {
    Tag.COPY: cupti.copy_name,
    Tag.MEMSET: cupti.memset_name,
    Tag.WAIT: cupti.sync_name,
    Tag.CUPTI_OVERHEAD: cupti.overhead_name,
}
_OVERHEAD = Track("", "profiler overhead", Role.THREAD)
_NO_EVENT = 2**32 - 1


def correlations(calls: Calls) -> Amounts:
    return np.asarray(calls.number & 0xFFFFFFFF, np.int64)


def _details(calls: Calls) -> Ids:
    return (calls.number >> 32) & 0xFFFFFFFF


def launched_by(calls: Calls, launches: Mask) -> Mask:
    """Mark the device's records that these calls led to."""
    found = calls.are(*LAUNCHED)
    if found.any():
        ids = correlations(calls)
        found[found] = np.isin(ids[found], ids[launches & calls.are(Tag.RUNTIME_CALL)])
    return found


def with_unseen_spans(calls: Calls) -> Calls:
    """Add a span from the first launch that a forced flush found unfinished, until that flush."""
    marks = np.flatnonzero(calls.are(Tag.UNFINISHED))
    if not len(marks):
        return calls
    call = _launches_of(calls, marks)
    return Calls.concat([calls, unseen(*intervals.joined(calls.start[call[call >= 0]], calls.start[marks[call >= 0]]))])


def unseen(start: Times, end: Times) -> Calls:
    return Calls.of(start, end, tag=Tag.GPU_UNSEEN, phase=Phase.COMPLETE)


def _launches_of(calls: Calls, work: Rows) -> Rows:
    made, ids = np.flatnonzero(calls.are(Tag.RUNTIME_CALL)), correlations(calls)
    return pick(made, intervals.latest(ids[made], calls.start[made], ids[work], calls.start[work]))


def without_calls_after(calls: Calls, time: int) -> Calls:
    """The job's other threads go on launching while we wait for the GPU, and that work does not finish in time."""
    is_late = calls.are(Tag.RUNTIME_CALL) & (calls.end > time)
    return calls.where(~(is_late | launched_by(calls, is_late))) if is_late.any() else calls


def decode(calls: Calls, make_slices: Callable[[Calls], Part], diagnostics: Diagnostics) -> Part:
    diagnostics.add(Reason.CUPTI_DROPPED, int(calls.id[calls.are(Tag.DELIVERY)].sum()))
    events, calls = calls.take(calls.are(Tag.CUDA_EVENT)), calls.where(~calls.are(Tag.CUDA_EVENT, Tag.DELIVERY))
    is_call = calls.are(Tag.RUNTIME_CALL)
    calls = calls.where(~calls.are(Tag.WAIT) | launched_by(calls, is_call))  # the others are of our own calls
    if not calls.are(Tag.RUNTIME_CALL, *LAUNCHED).any():
        return Part()
    part = _with_names(make_slices(calls), calls)
    ids = Arg.of(correlations(calls), ~calls.are(Tag.CUPTI_OVERHEAD))
    nodes = part.field(Field.GRAPH_NODE, np.arange(len(calls)))
    nodes = Arg.of(nodes.values + _details(calls), nodes.present)
    part = part.with_args(np.arange(len(calls)), {Field.LAUNCH_ID: ids, Field.GRAPH_NODE: nodes})
    placed = np.flatnonzero(calls.are(*WORK, Tag.UNFINISHED))
    device, stream = part.arg("device", placed).integers(0), part.field(Field.STREAM, placed).integers()
    part = part.moved_to(placed, lambda gpu, number: stream_track(gpu_name(gpu), number), device, stream)
    part = part.moved_to(
        np.flatnonzero(calls.are(Tag.CUPTI_OVERHEAD)), lambda _: _OVERHEAD, calls.tag[calls.are(Tag.CUPTI_OVERHEAD)]
    )
    part = _with_waits(
        _with_unfinished(part, calls), calls, events, dict(zip(*_contexts(part, placed, device), strict=True))
    )
    part = semantics.with_costs(semantics.describe(part))
    return replace(part, uses_accelerator=part.uses_accelerator or len(placed) > 0)


def _contexts(part: Part, work: Ids, device: Ids) -> tuple[list[int], list[int]]:
    """Return the contexts that ran this work, and the GPU of each."""
    contexts, firsts = np.unique(part.arg("context", work).integers(), return_index=True)
    return contexts.tolist(), device[firsts].tolist()


def _with_names(part: Part, calls: Calls) -> Part:
    name, category, pool = part.events.name.copy(), part.events.category, part.pool
    tag = np.where(calls.tag == Tag.UNFINISHED, calls.stream, calls.tag)
    for own, name_of in _NAMES.items():
        name[tag == own] = part.convert_texts(
            lambda codes, name_of=name_of: name_of(*json.loads(codes)), name[tag == own]
        )
    made = np.flatnonzero(calls.are(Tag.RUNTIME_CALL))
    category[made[part.map_texts(name[made], cupti.is_driver_call, bool)]] = pool.intern("cuda_driver")
    category[calls.are(Tag.CUPTI_OVERHEAD, Tag.UNFINISHED)] = pool.intern("overhead")
    part.events.kind[calls.are(Tag.CUPTI_OVERHEAD, Tag.UNFINISHED)] = Kind.OTHER
    return part.with_events(name=name)


def _with_unfinished(part: Part, calls: Calls) -> Part:
    """Name the work that had not finished on its launch, and mark it on its stream at the time of that launch."""
    marks = np.flatnonzero(calls.are(Tag.UNFINISHED))
    if not len(marks):
        return part
    call = _launches_of(calls, marks)
    launches, firsts = np.unique(call[call >= 0], return_index=True)
    part = part.with_args(launches, {Field.UNFINISHED: Arg.of_text(part.events.name[marks[call >= 0][firsts]])})
    name, start, end = part.events.name, calls.start.copy(), calls.end.copy()
    name[marks] = part.convert_texts("not finished: ".__add__, name[marks])
    start[marks] = end[marks] = np.where(call >= 0, calls.end[call], calls.start[marks])
    return part.with_events(start=start, end=end).with_traits(marks, Trait.ASIDE)


def _with_waits(part: Part, calls: Calls, events: Calls, gpus: dict[int, int]) -> Part:
    """Say which record of an event each wait is for, and put it on its GPU. One for an idle GPU is dropped."""
    waits = np.flatnonzero(calls.are(Tag.WAIT))
    event = _details(calls)[waits]
    found = intervals.latest(_details(events), correlations(events), event, correlations(calls)[waits])
    is_known = (found >= 0) & (event != _NO_EVENT)
    streams = args.read(part.pool, events.args, Field.STREAM).integers()
    awaited = {Field.AWAITED_STREAM: pick(streams, found), Field.AWAITED_CALL: pick(correlations(events), found)}
    part = part.with_args(waits, {key: Arg.of(values, is_known) for key, values in awaited.items()})

    def track_of(context: int, stream: int) -> Track:
        return device_track(gpu_name(gpus[context]), "waits" if stream < 0 else f"stream {stream} · waits", Role.RANGES)

    context, stream = part.arg("context", waits).integers(), part.field(Field.STREAM, waits).integers()
    has_gpu = np.isin(context, list(gpus))
    return part.moved_to(waits[has_gpu], track_of, context[has_gpu], stream[has_gpu]).without(waits[~has_gpu])
