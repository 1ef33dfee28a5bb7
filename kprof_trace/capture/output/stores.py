"""Two ways to keep a session's parts: for one file at the end, or on a file that grows.

A `header` is the timeline so far, with no parts. A write that fails raises TraceError.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from kprof_trace.api import loading
from kprof_trace.capture.context import Context, Stop
from kprof_trace.capture.output.destination import Destination
from kprof_trace.capture.process.announce import say
from kprof_trace.errors import TraceError
from kprof_trace.formats import registry
from kprof_trace.formats.output_file import append_whole, is_special
from kprof_trace.formats.pftrace import writer
from kprof_trace.formats.pftrace.track_tree import slots
from kprof_trace.formats.written import Written
from kprof_trace.model.number_sets import format_runs
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.spool import Blob, SpillStore, Spool
from kprof_trace.model.timeline import PartLoader, Rank, Timeline, held
from kprof_trace.util.text import counted, listing


class Store(Protocol):
    written: Written

    def has_lost_its_file(self) -> bool:
        """Whether the file was moved or changed, so that the next `add` begins another."""

    def add(self, header: Timeline, part: Part, path: Path | None, why: Stop) -> None: ...

    def checkpoint(self, header: Timeline, provisional: Part, path: Path | None) -> None:
        """Make the file complete for now, with a part that the next `add` takes back."""

    def amend(self, header: Timeline, path: Path | None) -> None:
        """Bring a saved file's header up to date."""

    def rescue(self, header: Timeline, part: Part, error: Exception, why: Stop) -> bool:
        """Keep what can be kept of a part that could not be saved, and tell the user. Returns whether that is all."""

    def shrink(self, file: Path) -> None:
        """Once the last part is in this file, keep as little in memory as `timeline` needs."""

    def timeline(self, header: Timeline) -> Timeline: ...


class _EncodedAhead:
    """Encodes the parts of a long recording as they come, so that at its end their bytes need only be copied."""

    def __init__(self) -> None:
        self.written = Written()
        self._spool, self._encoded = Spool(), list[Blob]()
        self._encoder: writer.RankEncoder | None = None
        self._title: str | None = None  # of the rank, unless encoding has failed

    def catch_up(self, timeline: Timeline, newest: Part) -> None:
        slot, (rank,) = slots(timeline)[0], timeline.ranks
        if self._encoder is None:
            self._encoder, self._title = writer.RankEncoder(slot), slot.title
        title, self._title = self._title, None
        for load in [*rank.parts[len(self._encoded) : -1], held(newest)] if title == slot.title else ():
            self._encoded.append(self._spool.put(b"".join(self._encode(rank, load()))))
        self._title = title if title == slot.title else None

    def fits(self, timeline: Timeline) -> bool:
        """A process may learn its rank late, and its rows then have another name."""
        return self._title == slots(timeline)[0].title

    def whole(self, timeline: Timeline) -> Iterator[bytes]:
        (rank,) = timeline.ranks
        yield writer.encode_opening(timeline)
        yield from (blob() for blob in self._encoded)
        for load in rank.parts[len(self._encoded) :]:
            yield from self._encode(rank, load())

    def _encode(self, rank: Rank, part: Part) -> Iterator[bytes]:
        assert self._encoder
        self.written.count(part)
        return self._encoder.encode(rank, [part])


class WholeStore:
    def __init__(self, context: Context, destination: Destination, *, is_pftrace: bool) -> None:
        self.written = Written()
        self._context, self._destination = context, destination
        self._spilled, self._from_file = SpillStore(), list[PartLoader]()
        self._ahead = _EncodedAhead() if is_pftrace else None
        self._header_on_disk: Timeline | None = None

    def has_lost_its_file(self) -> bool:
        return False

    def add(self, header: Timeline, part: Part, path: Path | None, why: Stop) -> None:
        self._spilled.add(part)
        self.written.count(part)
        if not why.is_last:
            self._spilled.put_away()
            if why.is_cut and self._ahead:
                self._ahead.catch_up(self.timeline(header), part)
        elif path is not None:
            self.written, self._header_on_disk = self._write(self.timeline(header), path), header

    def _write(self, timeline: Timeline, path: Path) -> Written:
        ahead, self._ahead = self._ahead, None
        if ahead is None or not ahead.fits(timeline):
            return write_whole(self._destination, timeline, path)
        size = self._destination.write(path, ahead.whole(timeline))
        return replace(ahead.written, size=size)

    def checkpoint(self, header: Timeline, provisional: Part, path: Path | None) -> None:
        if path is not None:
            for_now = _with_parts(header, [*self._spilled.loaders(), held(provisional)])
            self.written = write_whole(self._destination, for_now, path)

    def amend(self, header: Timeline, path: Path | None) -> None:
        if path is None or header == self._header_on_disk:
            return
        if registry.can_append(path):
            self.written.size = append_whole(self._destination.actual(path), [writer.encode_header(header)])
        else:
            self.written = write_whole(self._destination, self.timeline(header), path)
        self._header_on_disk = header

    def rescue(self, header: Timeline, part: Part, error: Exception, why: Stop) -> bool:
        kept, is_safe = [f"the raw capture is kept at {path}" for path in self._context.raw_files.keep()], False
        with contextlib.suppress(Exception):
            if self.written.slices:
                spare = Path(tempfile.mkdtemp(prefix="kprof-")) / "recording.pftrace"
                registry.save(self.timeline(header), spare)
                kept.append(f"the trace is at {spare}")
                is_safe = _size(part) > 0  # else it was the conversion that failed
        say("; ".join([f"could not save the trace: {error}", *kept]))
        return is_safe

    def shrink(self, file: Path) -> None:
        """Reading a .pftrace only copies its compressed bytes, which is much quicker than compressing the part anew."""
        with contextlib.suppress(TraceError):
            ranks = loading.read(file).ranks if file.is_file() and registry.can_append(file) else ()
            if [rank.recording for rank in ranks] == [self._context.recording]:
                self._spilled, self._from_file = SpillStore(), list(ranks[0].parts)
        self._spilled.put_away()

    def timeline(self, header: Timeline) -> Timeline:
        return _with_parts(header, self._from_file or self._spilled.loaders())


class RollingStore:
    """Appends each part and forgets it. A failed write leaves the file as it was, and a later one may succeed."""

    def __init__(self, context: Context, destination: Destination) -> None:
        self.written = Written()
        self._context, self._destination = context, destination
        self._file_size = 0
        self._unwritten: list[PartLoader] = []
        self._encoder: writer.RankEncoder  # once the file exists
        self._path: Path | None = None
        self._committed_size: int | None = None  # of the file without its provisional part
        self._header_on_disk: Timeline | None = None

    def has_lost_its_file(self) -> bool:
        if self._path is None or is_special(self._path):
            return False
        with contextlib.suppress(OSError):
            if self._path.stat().st_size == self._file_size:
                return False
        say(f"{self._path} was moved or changed, so a new file has the steps from here on")
        self._path, self.written = None, Written()
        return True

    def add(self, header: Timeline, part: Part, path: Path | None, why: Stop) -> None:
        if path is None:  # there is no work yet to replace an older recording with
            self._unwritten = [held(part)]
            return
        if self._path is None:  # a first write that failed has left nothing
            self._encoder = writer.RankEncoder(slots(header)[0])
        chunks = self._encoder.encode(header.ranks[0], [part])
        if self._path is None:
            self.written.size = self._destination.write(path, itertools.chain([writer.encode_opening(header)], chunks))
        else:
            changed = [writer.encode_header(header)] if header != self._header_on_disk else []
            self.written.size = append_whole(self._path, itertools.chain(changed, chunks), self._committed_size)
        self._path, self._file_size = self._destination.actual(path), self.written.size
        self._header_on_disk, self._committed_size = header, None
        self.written.count(part)

    def checkpoint(self, header: Timeline, provisional: Part, path: Path | None) -> None:
        if self._path is None and path is not None:
            self.add(header, Part(), path, Stop())
        if self._path is None:
            return
        self._committed_size = self.written.size
        self._file_size = append_whole(self._path, copy.deepcopy(self._encoder).encode(header.ranks[0], [provisional]))

    def amend(self, header: Timeline, path: Path | None) -> None:
        if self._path is not None and header != self._header_on_disk:
            self.written.size = append_whole(self._path, [writer.encode_header(header)], self._committed_size)
            self._header_on_disk, self._committed_size, self._file_size = header, None, self.written.size

    def rescue(self, header: Timeline, part: Part, error: Exception, why: Stop) -> bool:
        if self._committed_size is not None:  # the failed write took the provisional part with it
            self._file_size = self._committed_size
        diagnostics = self._context.diagnostics
        self._context.raw_files.discard()  # keeping that of every flush would fill the disk further
        lost_before = diagnostics.count(Reason.WRITE_FAILED)
        if why.is_last or not lost_before:
            say(f"{error}; {counted(lost_before + _size(part), 'event')} lost so far. Earlier flushes are intact")
        steps = f"step {listing(format_runs(step.number for step in part.steps))}" if part.steps else ""
        diagnostics.add(Reason.WRITE_FAILED, _size(part), detail=steps)
        with contextlib.suppress(TraceError):  # a header is small, and may still fit
            self.amend(replace(header, notes=diagnostics.freeze()), self._path)
        return False

    def shrink(self, file: Path) -> None:
        pass

    def timeline(self, header: Timeline) -> Timeline:
        try:
            return (
                replace(loading.read(self._path), notes=header.notes)
                if self._path
                else _with_parts(header, self._unwritten)
            )
        except TraceError as error:
            raise TraceError(f"the recording is only in its file, and {error}") from None


def write_whole(destination: Destination, timeline: Timeline, path: Path) -> Written:
    written = Written()
    written.size = destination.write(path, registry.encoder_for(path)(timeline, written, None))
    return written


def _with_parts(header: Timeline, parts: list[PartLoader]) -> Timeline:
    return replace(header, ranks=(replace(header.ranks[0], parts=tuple(parts)),))


def _size(part: Part) -> int:
    return len(part.events) + len(part.samples)
