"""Converts what a session of torch's profiler exported. It goes through the same reader as any imported profile."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from kprof_trace.capture.collectors.torch import accelerators, kineto_session, open_scopes
from kprof_trace.capture.collectors.torch.kineto_session import KinetoSession
from kprof_trace.capture.context import Context, recorded_by
from kprof_trace.errors import TraceError
from kprof_trace.formats.chrome import reader, scan
from kprof_trace.formats.input_file import InputFile
from kprof_trace.formats.kineto.dialect import Kineto
from kprof_trace.model.columns import NO_ROWS, Rows, distinct, marked
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason


class KinetoExport:
    def __init__(self, context: Context, session: KinetoSession, *, synchronized: bool, ends_at: int | None) -> None:
        """Export a session that has stopped. `ends_at` is when the recording ended, if none follows this session."""
        self._context, self._stopped_at, self._with_operators = context, session.stopped_at, session.with_operators
        self._synchronized, self._ends_at = synchronized, ends_at
        self._path: Path | None = None
        self.unconverted_bytes = 0  # that `take` left to the function it returned
        self.left_operator_open = False  # if so, torch's profiler must not start again
        with self._surviving():
            path = context.raw_files.create()
            session.export(path)
            self._path = path

    def take(self) -> Callable[[], Part]:
        """Before torch's profiler starts again, a scan of its export must show whether it left a scope open."""
        needs_check, scanned = self._with_operators and self._ends_at is None, None
        with self._surviving():
            scanned = _scan(self._path) if self._path and needs_check else None
            if self._path and (scanned is None or not open_scopes.may_have_any(scanned, self._stopped_at)):
                self.unconverted_bytes = self._path.stat().st_size
                return lambda: self._convert(scanned)[0]
        part, still_open = self._convert(scanned) if scanned else (Part(), NO_ROWS)
        self.left_operator_open = needs_check and not open_scopes.end(part, still_open, known=len(part.tracks) > 0)
        return lambda: part

    def _convert(self, scanned: scan.Scan | None) -> tuple[Part, Rows]:
        part = Part()
        with self._surviving():
            assert self._path
            part = self._translate(scanned or _scan(self._path))
        return open_scopes.mark(part, self._stopped_at, self._context.diagnostics)

    def _translate(self, scanned: scan.Scan) -> Part:
        context = self._context
        rank, part = reader.translate(Kineto(scanned, dict(context.thread_names)))
        # The user never supplied the events that the informative notes count, and we have Kineto's warnings already.
        notes = (note for note in scanned.diagnostics.freeze() if note.severity != "info")
        context.diagnostics.extend(note for note in notes if note.reason != Reason.PROFILER_WARNING.name.lower())
        # Our own wait for the device is a call, so a profiler that works has recorded at least that.
        if self._synchronized and not len(part.rows(Kind.DEVICE_WORK | Kind.RUNTIME)):
            context.diagnostics.add(Reason.NO_DEVICE_RECORDS, detail=accelerators.why_no_records())
        part = part.without(np.concatenate([self._outside_recording(part), _own_event_queries(part)]))
        used = {part.tracks[track].group for track in (*distinct(part.events.track), *distinct(part.samples.track))}
        for device in (device for device in rank.devices if device.name in used):
            context.register(recorded_by(device, "Kineto"))
        return part

    def _outside_recording(self, part: Part) -> Rows:
        """Return the events of our own thread, and calls after the end.

        The job's other threads go on launching while we wait for the devices, and that work does not finish in time.
        """
        events = part.events
        is_unwanted = part.map_tracks(lambda track: track.thread == kineto_session.own_thread.tid, bool)[events.track]
        if self._ends_at is not None:
            launches = events.have(Trait.STARTS_WORK | Trait.STARTS_GRAPH)
            is_late = np.where(launches, events.end, events.start) > self._ends_at
            is_unwanted |= is_late & ~events.are(Kind.ON_DEVICE)
        return np.flatnonzero(is_unwanted)

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        """One export that fails, as on a full disk, need not cost the later ones."""
        try:
            yield
        except (OSError, RuntimeError, TraceError) as error:
            self._context.raw_files.note_unread()
            self._context.diagnostics.add(Reason.SOURCE_FAILED, detail=f"torch: {error}")


def _own_event_queries(part: Part) -> Rows:
    """We time ranges with events, through the driver. Kineto drops those calls, but keeps a wait for each query."""
    waits = part.named(np.flatnonzero(part.events.are(Kind.WAIT)), "Event Sync".__eq__)
    return waits[~marked(part.launches.row, len(part.events))[waits]]


def _scan(export: Path) -> scan.Scan:
    with InputFile(export) as file:
        scanned = scan.scan(file)
    if not scanned.threads:
        raise file.error("torch exported nothing; is the temporary folder full?")
    return scanned
