"""Where a recording's parts go: into one file at the end, or onto a file that grows."""

from __future__ import annotations

import contextlib
import copy
import itertools
from dataclasses import replace
from pathlib import Path

from kprof_trace import readers, writers
from kprof_trace.errors import TraceError
from kprof_trace.formats.output_file import append_whole, write_atomically
from kprof_trace.formats.pftrace import writer
from kprof_trace.formats.pftrace.track_tree import Seat
from kprof_trace.formats.written import Written
from kprof_trace.model.part import Part
from kprof_trace.model.spool import Spool, freeze
from kprof_trace.model.timeline import PartSource, Timeline, held


class Output:
    """Keeps parts until the end. `header` is the timeline so far, with no parts."""

    def __init__(self) -> None:
        self.written = Written()
        self._sources: list[PartSource] = []
        self._spool: Spool | None = None
        self._header = Timeline(())

    def add(self, header: Timeline, part: Part, path: Path | None, last: bool) -> None:
        """Raises TraceError when a write fails."""
        self._header = header
        if not last:
            self._spool = self._spool or Spool()
        self._sources.append(held(part) if last or not self._spool else self._spool.keep(freeze(part)))
        self.written.count(part)
        if last and path is not None:
            self.written = writers.save(self.timeline(), path)

    def checkpoint(self, provisional: Part, path: Path | None) -> None:
        """Make the file complete for now, with a part that the next `add` takes back."""
        if path is not None:
            self.written = writers.save(self._timeline_of([*self._sources, held(provisional)]), path)

    def timeline(self) -> Timeline:
        return self._timeline_of(self._sources)

    def _timeline_of(self, sources: list[PartSource]) -> Timeline:
        return replace(self._header, ranks=(replace(self._header.ranks[0], parts=tuple(sources)),))

    def note(self, header: Timeline) -> None:
        """Take the header that tells of a failure."""
        self._header = header

    def amend(self, header: Timeline, path: Path | None) -> None:
        """Bring a saved file's header up to date."""
        unchanged, self._header = header == self._header, header
        if path is None or unchanged:
            return
        if writers.format_of(path) == "pftrace":
            self.written.size = append_whole(path, [writer.encode_header(header)])
        else:
            self.written = writers.save(self.timeline(), path)


class RollingOutput(Output):
    """Appends each part and forgets it. A failed write leaves the file as it was, and a later one may succeed."""

    def __init__(self) -> None:
        super().__init__()
        self._encoder = writer.RankEncoder(Seat(0, 1, "ranks"))
        self._path: Path | None = None
        self._settled_size: int | None = None  # of the file without its provisional part
        self._header_on_disk = Timeline(())

    def add(self, header: Timeline, part: Part, path: Path | None, last: bool) -> None:
        assert path is not None
        self._header = header
        encoder = copy.deepcopy(self._encoder)  # rows that a failed write described must be described again
        chunks = encoder.encode(header.ranks[0], part)
        if self._path is None:
            self.written.size = write_atomically(path, itertools.chain([writer.encode_opening(header)], chunks))
        else:
            changed = [writer.encode_header(header)] if header != self._header_on_disk else []
            self.written.size = append_whole(self._path, itertools.chain(changed, chunks), self._settled_size)
        self._encoder, self._path, self._header_on_disk = encoder, self._path or path, header
        self.written.count(part)
        self._settled_size = None

    def checkpoint(self, provisional: Part, path: Path | None) -> None:
        assert self._path is not None
        self._settled_size = self.written.size
        append_whole(self._path, copy.deepcopy(self._encoder).encode(self._header.ranks[0], provisional))

    def note(self, header: Timeline) -> None:
        self._header = header
        if self._path is not None:
            with contextlib.suppress(TraceError):  # a header is small, and may still fit
                append_whole(self._path, [writer.encode_header(header)], self._settled_size)
                self._settled_size = None
                self._header_on_disk = header

    def timeline(self) -> Timeline:
        try:
            return replace(readers.read(self._path), notes=self._header.notes) if self._path else super().timeline()
        except TraceError as error:
            raise TraceError(f"the recording is only in its file, and {error}") from None
