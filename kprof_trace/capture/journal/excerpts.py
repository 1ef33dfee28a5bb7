"""Turns an interval of a snapshot into a part."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kprof_trace._native import Tag
from kprof_trace.capture.journal import decoders, gpu
from kprof_trace.capture.journal.calls import Calls
from kprof_trace.capture.journal.ending import Ending
from kprof_trace.capture.journal.snapshot import Snapshot
from kprof_trace.model.args import Arg
from kprof_trace.model.builder import PartBuilder
from kprof_trace.model.columns import Times
from kprof_trace.model.event_costs import EventCosts
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind
from kprof_trace.model.notes import Diagnostics, Note
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.timeline import RECORDER, Clock, Device, Rank, Timeline, held, new_recording_id
from kprof_trace.model.tracks import Role, Track, thread_track
from kprof_trace.passes.enrich import Enricher
from kprof_trace.util.text import duration

DUMP, DEATH = "kprof dump", "last sign of life"


class Exported(NamedTuple):
    """What Kineto recorded beside the journal."""

    to_unix: Callable[[Times], Times]  # the raw clock, as Kineto saw it
    join: Callable[[Part], Part]  # adds its events to the journal's


def timeline_of(snapshot: Snapshot, *, bounds: tuple[int, int] | None = None, ending: str = "") -> Timeline:
    diagnostics = diagnostics_of(snapshot)
    diagnostics.add(Reason.JOB_DIED, ending == DEATH)
    return with_header(snapshot, part_of(snapshot, diagnostics, bounds=bounds, ending=ending), diagnostics)


def diagnostics_of(snapshot: Snapshot) -> Diagnostics:
    return Diagnostics(Note(reason, count, detail=detail) for reason, count, detail in snapshot.metadata.notes)


def with_header(snapshot: Snapshot, part: Part, diagnostics: Diagnostics) -> Timeline:
    """Enrich the part, and make it the timeline of the snapshot's process."""
    job, parts = snapshot.metadata, (held(Enricher(diagnostics).enrich(part)),)
    gpus = with_work_in(part, [Device(name, model, properties) for name, model, properties in job.gpus])
    devices = gpus or ((Device(job.device),) if job.device else ())
    rank = Rank(job.rank, job.world_size, job.host, producer=RECORDER, devices=devices, parts=parts)
    rank = replace(rank, event_costs=EventCosts(**dict(job.event_costs)))
    return Timeline((rank,), Clock.UNIX, notes=diagnostics.freeze()).identified(job.recording or new_recording_id())


def with_work_in(part: Part, devices: Sequence[Device]) -> tuple[Device, ...]:
    used = {track.group for track in part.tracks if track.on_device}
    return tuple(device for device in devices if device.name in used)


def part_of(
    snapshot: Snapshot,
    diagnostics: Diagnostics,
    *,
    bounds: tuple[int, int] | None = None,
    ending: str = "",
    exported: Exported | None = None,
) -> Part:
    """Take what `keep_last` asked for, unless there are `bounds`. `ending` names an end that the job did not choose."""
    header, job, names = snapshot.header, snapshot.metadata, dict(snapshot.metadata.thread_names)
    wanted, until = bounds or (_with_stuck_launch(snapshot, _start_of_kept(snapshot)), snapshot.now)
    since = min(max(wanted, header.forgotten_until), until)
    if since > wanted:
        diagnostics.add(Reason.BUFFER_TOO_SMALL, detail=f"it held {duration(max(until - since, 0))}")
        starts = snapshot.steps.start
        since = since if bounds else int(min(starts[starts >= since], default=since))
    diagnostics.add(Reason.TORN_RECORD, snapshot.torn)
    diagnostics.add(Reason.OPERATORS_LOST, max(header.lost, 0))

    def track_of(tid: int, suffix: str) -> Track:
        return thread_track(tid, names.get(tid, ""), suffix)

    calls, builder = _between(snapshot, since, until, diagnostics), PartBuilder()
    if ending == DEATH:
        calls = _with_lag_noted(calls, snapshot.calls, (since, until), diagnostics)
    parts = decoders.decode(calls, decoders.Setting(snapshot.pool, track_of, diagnostics, job.device))
    to_unix = exported.to_unix if exported else lambda times: times + header.unix_offset
    sampled = Ending.of(calls, snapshot.pool, track_of, to_unix)
    if ending:
        sampled = sampled.until(int(to_unix(np.array([until]))[0]), was_killed=ending == DEATH)
    if ending and not sampled.death:
        track = Track("", "flight recorder", Role.ASYNC)
        builder.add(track, Kind.OTHER, ending, until, None, {Field.RUNS_ON.value: ending == DUMP}, category="overhead")
    part = decoders.join([*parts.values(), builder.build(diagnostics)])
    if exported:
        return sampled.added_to(exported.join(part.retimed(to_unix)))
    if (
        (part.uses_accelerator or job.device or job.offloads)
        and not calls.are(Tag.KERNEL, Tag.DELIVERY).any()
        and not job.gpus
    ):
        diagnostics.add(Reason.DEVICE_WORK_NOT_KEPT)
        part = replace(part, uses_accelerator=True)
    return sampled.added_to(part.retimed(to_unix))


def _between(snapshot: Snapshot, since: int, until: int, diagnostics: Diagnostics) -> Calls:
    """Keep the calls that begin in the interval or last all through it, clipped to it. Steps must lie within it."""
    calls, pool = snapshot.calls, snapshot.pool
    is_within = (calls.start >= since) & (calls.end <= until)
    overlaps = (calls.start <= until) & ((calls.start >= since) | (calls.end >= until))
    is_kept = np.where(calls.are(Tag.STEP, Tag.PAUSE), is_within, overlaps) | calls.are(Tag.DEVICE_STEP)
    # Work goes with its launch. What was launched earlier and has yet to run keeps the GPU busy meanwhile.
    is_earlier = gpu.launched_by(calls, calls.start < since) & (calls.end >= since)
    calls = calls.where(is_kept | is_earlier | gpu.launched_by(calls, is_kept))
    is_clipped = ~calls.are(Tag.DEVICE_STEP, *gpu.LAUNCHED)  # a GPU may finish a step long after the host
    began_earlier = np.maximum(since - calls.start, 0) * is_clipped
    end = np.where(is_clipped, np.minimum(calls.end, until), calls.end)
    early, left_open = np.flatnonzero(began_earlier), np.flatnonzero(calls.is_open)
    calls.note_left_open(pool, left_open, diagnostics)
    calls = replace(calls, start=calls.start + began_earlier, end=end).with_left_open_mark(pool, left_open)
    return calls.with_args(pool, early, {Field.BEGAN_EARLIER: Arg.of(began_earlier[early])})


def _with_lag_noted(kept: Calls, calls: Calls, bounds: tuple[int, int], diagnostics: Diagnostics) -> Calls:
    """A job that is killed loses the GPU's records that CUPTI still holds."""
    delivered = calls.number[calls.are(Tag.DELIVERY)]
    last_call = int(calls.start[calls.are(Tag.OPERATOR, Tag.STEP)].max(initial=0))
    if not len(delivered) or last_call <= (until := int(delivered.max())):
        return kept
    diagnostics.add(Reason.GPU_RECORDS_LAG, detail=f"those of the job's last {duration(last_call - until)} of work")
    return Calls.concat([kept, gpu.unseen(np.clip([until], *bounds), np.array(bounds[1:]))])


def _with_stuck_launch(snapshot: Snapshot, since: int) -> int:
    """The host may run many steps ahead of a kernel that never ends. Go back to the step that launched it."""
    calls, steps = snapshot.calls, snapshot.steps
    last_call = calls.start[calls.are(Tag.OPERATOR, Tag.STEP, Tag.ANNOTATION)].max(initial=0)
    stuck = gpu.correlations(calls)[calls.are(Tag.UNFINISHED) & (calls.start > last_call)]
    if not len(stuck):
        return since
    launched = calls.start[calls.are(Tag.RUNTIME_CALL) & np.isin(gpu.correlations(calls), stuck)].min(initial=since)
    before = steps.start[steps.start <= launched][-2:]  # the step before it shows the last kernels that ran
    return since if launched >= since else max(int(before.min(initial=launched)), snapshot.header.forgotten_until)


def _start_of_kept(snapshot: Snapshot) -> int:
    header, calls, count = snapshot.header, snapshot.calls, snapshot.metadata.keep_steps
    if snapshot.metadata.is_backup:
        return int(header.began_at)
    if count:
        return int(steps.start[-count]) if len(steps := snapshot.steps) >= count else header.began_at
    # The time is counted back from the job's last event, since it may have hung for longer.
    last = np.where(calls.is_open, calls.start, calls.end).max(where=~calls.is_sampled, initial=header.began_at)
    return max(int(min(last - header.keep_ns, snapshot.now)), int(header.began_at))
