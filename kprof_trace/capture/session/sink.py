"""Where a session's parts go. A store keeps them, and a handover says what becomes of them at the end."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

from kprof_trace.capture.process import identity
from kprof_trace.capture.session.source import Context, Stop
from kprof_trace.capture.session.stores import RollingStore, Store, WholeStore
from kprof_trace.errors import TraceError
from kprof_trace.formats import registry
from kprof_trace.formats.output_file import check_writable
from kprof_trace.formats.written import Written
from kprof_trace.model.part import Part
from kprof_trace.model.timeline import Clock, Timeline


class Handover:
    """By itself, this leaves the trace in its file. Others merge it with those of other processes."""

    merges_ranks = False  # the path is then the merged file's, and every rank's own file needs another

    def open(self, sink: Sink) -> None:
        """Called when the session starts."""

    def on_step(self, sink: Sink) -> None:
        pass

    def is_wanted(self) -> bool:
        """Whether anyone will read the last part."""
        return True

    def complete(self, sink: Sink, why: Stop, seconds: float) -> str | None:
        """Called after the last part was saved, which took this long. Returns the line that tells the user."""
        return sink.describe()

    def close(self) -> None:
        """Called at the very end, whatever happened."""


class Sink:
    def __init__(
        self,
        context: Context,
        path: Path | None,
        *,
        rolling: bool,
        handover: Handover | None = None,
        is_for_one_rank: bool = False,
    ) -> None:
        """Raises TraceError if the path cannot be written."""
        if path is not None:
            if not registry.can_append(path) and rolling:
                raise TraceError(f"{path}: flush_every needs a .pftrace file, since JSON cannot be appended to")
            check_writable(path)
        self.ledger, self.given_path = context.ledger, path
        self.handover = handover or Handover()
        self.rank = identity.this_rank()
        self._context = context
        self._store: Store = RollingStore(context) if path and rolling else WholeStore(context)
        self._folder = Path.cwd() if path and not path.is_absolute() else Path()  # the job may change its own
        self._own_path = path if is_for_one_rank else None  # else fixed by the first save
        self._merged: tuple[Timeline, Path | None] | None = None

    @property
    def path(self) -> Path | None:
        """The file that holds the result, as the user would name it."""
        return self._merged[1] if self._merged else self.own_path

    @property
    def own_path(self) -> Path | None:
        if self._own_path or self.given_path is None:
            return self._own_path
        return identity.path_for(self.given_path, self.rank, always=self.handover.merges_ranks)

    def timeline(self) -> Timeline:
        return self._merged[0] if self._merged else self._store.timeline(self._header())

    def describe(self) -> str:
        return self._store.written.describe(self.path, self.ledger.freeze())

    def on_step(self) -> None:
        self._learn_rank()
        self.handover.on_step(self)

    def fix_path(self) -> None:
        """Call this on the job's thread before another one adds a part."""
        self._learn_rank()
        self._own_path = self.own_path

    def add(self, part: Part, why: Stop) -> None:
        self.fix_path()
        self._store.add(self._header(), part, self._resolved(self._own_path), why)

    def checkpoint(self, provisional: Part) -> None:
        self._store.checkpoint(self._header(), provisional, self._resolved(self._own_path))

    def rescue(self, part: Part, error: Exception, why: Stop) -> None:
        self._store.rescue(self._header(), part, error, why)

    def amend_header(self) -> None:
        """Add what was learnt after the last save to its file. The trace is whole without it."""
        with contextlib.suppress(TraceError):
            self._store.amend(self._header(), self._resolved(self._own_path))

    def replace_with(self, merged: Timeline, path: Path | None) -> str:
        """Make a merged timeline the result, save it if it has a path, and return the line that describes it."""
        self._merged, written = (merged, self.own_path), Written()
        if target := self._resolved(path):
            written = registry.save(merged, target)
        else:
            for _, part in merged.load():
                written.count(part)
        self._merged = merged, path
        return written.describe(path, merged.notes)

    def _learn_rank(self) -> None:
        """The process group may be made, and destroyed, inside the recording."""
        if self.rank.number is None and identity.in_process_group():
            self.rank = identity.this_rank()

    def _resolved(self, path: Path | None) -> Path | None:
        return path and self._folder / path

    def _header(self) -> Timeline:
        rank = replace(self.rank, devices=tuple(self._context.devices.values()))
        return Timeline((rank,), Clock.UNIX, notes=self.ledger.freeze())
