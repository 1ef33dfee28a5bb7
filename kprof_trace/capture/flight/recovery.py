"""Makes the trace of a killed job from its buffer, and from whatever the job had saved or exported by then."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kprof_trace._native import Phase
from kprof_trace.capture.buffer import layout, peers
from kprof_trace.capture.buffer.peers import PeerBuffer
from kprof_trace.capture.collectors.torch.native import alignment
from kprof_trace.capture.collectors.torch.native.threads import for_the_recorder
from kprof_trace.capture.collectors.workers import take_annotations
from kprof_trace.capture.host_clock import shifted
from kprof_trace.capture.journal import excerpts
from kprof_trace.capture.journal.snapshot import Snapshot
from kprof_trace.capture.process import identity, worker_log
from kprof_trace.capture.raw_files import RAW_PREFIX
from kprof_trace.errors import TraceError
from kprof_trace.formats import registry
from kprof_trace.formats.chrome import reader as chrome
from kprof_trace.formats.chrome import scan
from kprof_trace.formats.input_file import InputFile
from kprof_trace.formats.kineto.dialect import Kineto
from kprof_trace.formats.output_file import unfinished_files
from kprof_trace.formats.pftrace import reader as pftrace
from kprof_trace.model import machine
from kprof_trace.model.columns import Times, distinct
from kprof_trace.model.fields import Mark
from kprof_trace.model.kinds import Kind
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.part import Part, concat
from kprof_trace.model.reasons import Reason
from kprof_trace.model.timeline import Device, Origin, Timeline
from kprof_trace.model.tracks import thread_track
from kprof_trace.passes import enrich

_CLOCK_SLACK_NS = 50_000  # between the clock of a saved file and that of the buffer
_DRIFT_NS = 10_000_000  # that they may have gained since an earlier save
_FILE_TIME_SLACK_SECONDS = 1
_SAMPLERS_STOP_NS = 200_000_000  # after the last event of a recording that ended well


def left_for(path: Path) -> list[PeerBuffer]:
    """Return the buffers of the recordings that were given this path, the latest first. It may also be a buffer's."""
    if path.suffix == layout.SUFFIX:
        return [PeerBuffer(path)]
    found, errors = [], []
    for candidate in sorted(path.parent.glob(f"*{layout.SUFFIX}")):
        try:
            one = PeerBuffer(candidate)
            if path.name in (one.metadata.output, one.output.name):
                found.append(one)
        except TraceError as error:
            if candidate.name.startswith(f"{path.name}."):
                errors.append(error)
    if not found:
        cause = "a recording makes one when its window opens, and removes it once its trace is saved"
        raise errors[0] if errors else TraceError(f"{path}: there is no flight recorder's buffer beside it: {cause}")
    return sorted(found, key=lambda one: -one.last_alive)


def is_outdated(job: PeerBuffer) -> bool:
    """Whether its output file was written by a later run, or by one that ran beside it."""
    found = registry.provenance_of(job.output) if job.output.is_file() else None
    if found is None or job.metadata.recording in found.recordings:
        return False
    written_at = job.output.stat().st_mtime
    if not job.metadata.recording:  # the file may be its own, from a save at a signal
        return written_at > job.last_alive + _FILE_TIME_SLACK_SECONDS
    others = peers.beside(job.given, job.metadata.rank)
    is_anothers = any(other.metadata.recording in found.recordings and other.is_in_use() for other in others)
    return is_anothers or (found.origin != Origin.COPY and written_at > job.began)


def last_run(jobs: Sequence[PeerBuffer], *, even_if_outdated: bool = False) -> list[PeerBuffer]:
    """Pick one run's buffers, in order of rank. They are given the latest first."""
    latest = {job.output.name: job for job in reversed(jobs)}
    size = next((job.metadata.world_size for job in jobs if job.metadata.world_size), None)
    earlier = [
        job
        for job in jobs
        if job is not latest[job.output.name]
        or job.metadata.world_size not in (None, size)
        or (not even_if_outdated and is_outdated(job))
    ]
    # A rank that ran beside one of an earlier run is of that run, though it has no successor.
    chosen = [job for job in jobs if job not in earlier and not any(_overlap(job, other) for other in earlier)]
    return sorted(chosen or [job for job in jobs if job not in earlier], key=lambda job: job.metadata.rank or 0)


def _overlap(job: PeerBuffer, other: PeerBuffer) -> bool:
    return (
        not job.metadata.starts_ranks
        and job.output != other.output
        and job.began < other.last_alive
        and other.began < job.last_alive
    )


def timeline_of(job: PeerBuffer, taken: Snapshot) -> Timeline:
    if not taken.metadata.is_backup:
        return replace(excerpts.timeline_of(taken, ending=excerpts.DEATH), origin=Origin.RECORDING)
    saved, was_completed = _saved_so_far(job), False
    if saved:
        # The very last may be no more than the ranges that were open at a signal.
        last_parts = [load() for load in saved.ranks[0].parts[-2:]]
        until = _saved_until(taken, last_parts)
        # The file has more than the buffer knows of, so the last save did end.
        was_completed, taken = until > taken.header.needed_since + _DRIFT_NS, _after(taken, last_parts, until)
        went_on = (~taken.calls.is_sampled | (taken.calls.end > until + _SAMPLERS_STOP_NS)).any()
        if len(saved.ranks) > 1 or not went_on:  # a merge comes last of all
            return replace(saved, origin=Origin.RECORDING)
    diagnostics = excerpts.diagnostics_of(taken)
    known = {note.reason for note in diagnostics.freeze()}
    diagnostics.extend(note for note in (saved.notes if saved else ()) if note.reason not in known)
    diagnostics.add(Reason.JOB_DIED)
    exported, devices = _exported(job, taken, diagnostics, was_completed)
    part = excerpts.part_of(taken, diagnostics, ending=excerpts.DEATH, exported=exported)
    if workers := _workers_folder(job):
        annotations = take_annotations(workers, taken.header.began_at, diagnostics, leaves_files=True)
        part = concat([part, annotations.retimed(lambda times: times + taken.header.unix_offset)])
    if taken.metadata.lacks_operators and exported is None:
        diagnostics.add(Reason.SOURCE_FAILED, detail="torch: Kineto had not handed over its operators")
    timeline = excerpts.with_header(taken, part, diagnostics)
    (rank,), before = timeline.ranks, saved.ranks[0] if saved else None
    devices = tuple(
        {
            device.name: device
            for device in (
                *(rank.devices if taken.metadata.gpus else ()),
                *devices,
                *(before.devices if before else ()),
            )
        }.values()
    )
    rank = replace(rank, devices=devices, parts=(before.parts if before else ()) + rank.parts)
    return replace(timeline, ranks=(rank,), origin=Origin.RECORDING)


def remove(job: PeerBuffer) -> None:
    """Delete all that a dead job of this host left behind, once its trace is in place."""
    unfinished = [path for path in unfinished_files(job.output) if _was_written_by(path, job)]
    for path in (job.path, layout.answer_path(job.path), layout.saved_path(job.path), *_exports(job), *unfinished):
        with contextlib.suppress(OSError):
            path.unlink()
    if workers := _workers_folder(job):
        shutil.rmtree(workers, ignore_errors=True)


def _workers_folder(job: PeerBuffer) -> Path | None:
    """Find the folder of the job's DataLoader workers. It is named after a pid, which may have been used again."""
    folder = Path(worker_log.folder_of(job.metadata.pid))
    with contextlib.suppress(OSError):
        is_dead = identity.has_ended(job.metadata.pid)
        if job.is_local and is_dead and job.began - 1 < folder.stat().st_mtime < job.last_alive + 60:
            return folder
    return None


def _was_written_by(path: Path, job: PeerBuffer) -> bool:
    found = registry.provenance_of(path)
    return job.metadata.recording in found.recordings if found else path.is_file() and not path.stat().st_size


def _saved_so_far(job: PeerBuffer) -> Timeline | None:
    """Return what its flushes, or its last save, put in its file."""
    path = next(filter(job.has_saved_to, (job.output, layout.saved_path(job.path))), None)
    if path is None:
        return None
    with InputFile(path) as file:
        can_append = registry.can_append(job.output)
        saved = pftrace.read(file, only_whole_parts=True) if can_append else registry.read(file)
    assert isinstance(saved, Timeline)
    return replace(saved, ranks=tuple(rank.mapped(enrich.ensure_enriched) for rank in saved.ranks))


def _saved_until(taken: Snapshot, last_parts: Sequence[Part]) -> int:
    """Return the time up to which the file has the events. A save is noted in the buffer only after it has ended."""
    latest = 0
    for part in last_parts:
        on_host = ~part.events.are(Kind.ON_DEVICE | Kind.RUNTIME)
        counted = part.samples.time.max(where=~machine.are_readings(part), initial=0)
        latest = max(latest, part.events.end.max(where=on_host, initial=0), counted)
    return max(int(taken.header.needed_since), int(latest - taken.header.unix_offset) + _CLOCK_SLACK_NS)


def _after(taken: Snapshot, last_parts: Sequence[Part], until: int) -> Snapshot:
    """Keep the calls that the file lacks."""
    header, calls = taken.header, taken.calls
    is_new = calls.end > until
    left_open = {name for part in last_parts for name in _left_open(part)}
    for row in np.flatnonzero(is_new & (calls.start < until) & (calls.phase == Phase.BEGIN)).tolist():
        is_new[row] = taken.pool.text(calls.name[row]) not in left_open
    if header.forgotten_until <= until:  # the file has all that the buffer has forgotten
        header.forgotten_until = 0
    return replace(taken, calls=calls.take(is_new))


def _left_open(part: Part) -> list[str]:
    """Name the ranges that were saved while they were open, as at a signal."""
    rows = np.arange(len(part.events))
    return [part.name(row) for row in rows[part.arg(Mark.REPAIRED, rows).present].tolist()]


def _exports(job: PeerBuffer) -> list[Path]:
    paths = map(Path, job.metadata.exports if job.is_local else ())
    return [path for path in paths if path.name.startswith(RAW_PREFIX) and path.is_file() and path.stat().st_size]


def _exported(
    job: PeerBuffer, taken: Snapshot, diagnostics: Diagnostics, was_completed: bool
) -> tuple[excerpts.Exported | None, tuple[Device, ...]]:
    """Read what Kineto had exported for the save that the kill cut short."""
    metadata = job.metadata
    names = dict.fromkeys(distinct(taken.calls.thread), "") | dict(
        metadata.thread_names
    )  # or Kineto would give its own
    parts, devices = [], list[Device]()
    for path in _exports(job) if metadata.clock and not was_completed else ():
        try:
            with InputFile(path) as file:
                scanned = scan.scan(file)
            rank, part = chrome.translate(Kineto(scanned, dict(names)))
        except TraceError as error:
            diagnostics.add(Reason.SOURCE_FAILED, detail=f"torch: {error}")
            continue
        diagnostics.extend(note for note in scanned.diagnostics.freeze() if note.severity == "loss")
        parts.append(part)
        devices += [device for device in rank.devices if any(track.group == device.name for track in part.tracks)]
    if not parts:
        return None, ()
    corners, offsets = np.array(metadata.clock, np.int64).T

    def to_unix(times: Times) -> Times:
        return shifted(times, corners, offsets)

    def join(own: Part) -> Part:
        theirs = concat(parts)
        if metadata.lacks_operators:
            return concat([own, theirs])
        theirs = for_the_recorder(
            theirs, metadata.cupti_threads, to_unix, lambda tid: thread_track(tid, names.get(tid, ""))
        )
        return alignment.joined(own, theirs)

    return excerpts.Exported(to_unix, join), tuple(devices)
