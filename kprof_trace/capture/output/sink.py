"""Where a session's parts go. A store keeps them, and a finalizer says what becomes of them at the end."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

from kprof_trace.api import loading
from kprof_trace.capture.buffer import own, peers
from kprof_trace.capture.context import Context, Stop
from kprof_trace.capture.journal import excerpts
from kprof_trace.capture.output import leftovers
from kprof_trace.capture.output.destination import Destination
from kprof_trace.capture.output.stores import RollingStore, Store, WholeStore, write_whole
from kprof_trace.capture.process import identity
from kprof_trace.capture.workload import Workload, any_steps, any_work
from kprof_trace.errors import TraceError
from kprof_trace.formats import overwriting, registry
from kprof_trace.formats.output_file import check_writable, is_special
from kprof_trace.formats.provenance import Provenance
from kprof_trace.formats.written import Written
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.timeline import Clock, Origin, Rank, Timeline, new_recording_id

_MOST_EMPTY_BYTES = 1 << 16


class Finalizer:
    """By itself, this leaves the trace in its file. Others merge it with those of other processes."""

    merges_ranks = False  # it talks to the other ranks, and every rank's own file needs a name of its own
    waits_for_others = False  # so `complete` may take long
    may_be_recalled = False  # `is_recalled` must be asked from time to time

    def open(self, sink: Sink) -> None:
        """Called when the session starts."""

    def rank(self) -> Rank:
        return identity.this_rank()

    def own_path(self, given: Path, rank: Rank) -> Path:
        return identity.path_for(given, rank, always=self.merges_ranks)

    def has_taken(self, path: Path) -> bool:
        """Whether another process of this job has saved there."""
        return False

    def on_step(self, sink: Sink) -> None:
        pass

    def is_recalled(self) -> bool:
        """Whether another process wants this recording to end."""
        return False

    def is_wanted(self) -> bool:
        """Whether anyone will read the last part."""
        return True

    def complete(self, sink: Sink, why: Stop, seconds: float) -> str | None:
        """Called after the last part was saved, which took this long. Returns the line that tells the user."""
        return sink.describe()

    def close(self) -> None:
        """Called at the very end, whatever happened."""

    def abandon(self) -> None:
        """Called instead in a forked child."""


class Sink:
    def __init__(
        self,
        context: Context,
        path: Path | None,
        *,
        rolling: bool,
        finalizer: Finalizer | None = None,
        is_for_one_rank: bool = False,
    ) -> None:
        """Raises TraceError if the path cannot be written, or holds what a recording may not replace."""
        self.diagnostics, self.given_path = context.diagnostics, path
        self.finalizer = finalizer or Finalizer()
        self.rank = self.finalizer.rank()
        self._context, self._has_met_group = context, identity.in_process_group()
        self._destination = Destination(self._is_anothers)
        self._store: Store = (
            RollingStore(context, self._destination)
            if path and rolling
            else WholeStore(context, self._destination, is_pftrace=bool(path and registry.can_append(path)))
        )
        self._folder = Path.cwd() if path and not path.is_absolute() else Path()  # the job may change its own
        self._own_path = path if is_for_one_rank else None  # else fixed by the first save
        self._merged: tuple[Timeline, Path | None] | None = None
        self._workload = Workload(counts_python=context.options.stacks)
        self._is_false_start = self._wants_no_file = self._has_spared_file = False
        if path is not None and self.own_path is not None:
            if not registry.can_append(path) and rolling:
                raise TraceError(f"{path}: flush_every needs a .pftrace file, since JSON cannot be appended to")
            check_writable(path)
            overwriting.check_trace(self.own_path, Origin.RECORDING)

    @property
    def path(self) -> Path | None:
        """The file that holds the result, as the user would name it."""
        return self._as_written(self._merged[1] if self._merged else self.own_path)

    @property
    def own_path(self) -> Path | None:
        if self._own_path or self.given_path is None:
            return self._own_path
        return self.finalizer.own_path(self.given_path, self.rank)

    @property
    def own_file(self) -> Path | None:
        """The absolute path of the file that this process has written, if it has."""
        path = self._resolved(self._own_path)
        return path and self._destination.actual(path) if self._store.written.size else None

    @property
    def has_work(self) -> bool:
        return not self._workload.is_empty

    def open(self) -> None:
        self.finalizer.open(self)
        self._look_at_paths()
        if path := self._resolved(self.given_path):
            leftovers.look_after(path, self.rank.number)

    def open_backup(self) -> None:
        path = self._resolved(self.given_path)
        if path and self._context.buffer is None and not is_special(path):
            self._context.buffer = own.open_backup(path, recording=self._context.recording)
            self._look_at_paths()

    def note_false_start(self, *, is_harmless: bool) -> None:
        """The job ended before its first step. If it only printed its help, nothing of it is worth a file."""
        self._is_false_start, self._wants_no_file = True, is_harmless

    def timeline(self) -> Timeline:
        return self._merged[0] if self._merged else self._store.timeline(self._header())

    def describe(self) -> str:
        if not self._has_spared_file:
            return self._store.written.describe(self.path, self.diagnostics.freeze())
        return f"nothing of the job's work was recorded, so {self.path} is left as it was"

    def note_ranks(self) -> None:
        self._context.publish(starts_ranks=True)

    def learn_rank(self) -> None:
        """The process group may be made, and destroyed, inside the recording."""
        if not self._has_met_group and identity.in_process_group():
            self._has_met_group, self.rank = True, identity.this_rank()
            self._look_at_paths()

    def on_step(self) -> None:
        self.learn_rank()
        self.finalizer.on_step(self)

    def fix_path(self) -> None:
        """Call this on the job's thread before another one adds a part."""
        self.learn_rank()
        if self._own_path is None and (path := self.own_path):
            self._own_path = path
            self._look_at_paths()

    def add(self, part: Part, why: Stop) -> None:
        self._workload.add(part)
        for gpu in excerpts.with_work_in(part, self._context.gpus):
            self._context.register(gpu)
        if why.is_cut:
            self._store.add(self._header(), part, None, why)
            return
        self.fix_path()
        is_explained = self._is_false_start or self.diagnostics.count(Reason.WINDOW_NOT_REACHED) > 0
        if (
            why.is_last
            and not is_explained
            and (missed := self._workload.what_was_missed(self._context.children_cpu_ns()))
        ):
            self.diagnostics.add(Reason.WORK_NOT_RECORDED, detail=missed)
        if self._store.has_lost_its_file():  # what was moved away keeps the id
            self._context.recording = new_recording_id()
        self._store.add(self._header(), part, self._path_to_write(), why)
        self._publish_paths()

    def checkpoint(self, provisional: Part) -> None:
        self._workload.add(provisional)
        self._store.checkpoint(self._header(), provisional, self._path_to_write())
        self._publish_paths()

    def rescue(self, part: Part, error: Exception, why: Stop) -> bool:
        """Returns whether the trace is safe after all."""
        return self._store.rescue(self._header(), part, error, why)

    def shrink(self) -> None:
        """Once the trace is saved, keep only what `timeline` needs, compressed."""
        if file := self.own_file:  # with none, the trace is about to be used
            self._store.shrink(file)

    def amend_header(self) -> None:
        """Add what was learnt after the last save to its file. The trace is whole without it."""
        with contextlib.suppress(TraceError):
            self._store.amend(self._header(), self._path_to_write())

    def replace_with(self, merged: Timeline, path: Path | None) -> str:
        """Make a merged timeline the result, save it if it has a path, and return the line that describes it."""
        merged = replace(merged, origin=Origin.RECORDING)
        self._merged, written = (merged, self.own_path), Written()
        if path and (self._wants_no_file or not any_work(merged)) and not self.own_file and self._has_work_in(path):
            self._has_spared_file, self._merged = True, (merged, path)
            return self.describe()
        is_own_file = self.own_file is not None and path == self._own_path
        if path and self._is_false_start and not is_own_file and not any_steps(merged):
            path = self._aside_if_failed(path)
        if target := self._resolved(path):
            written = write_whole(self._destination, merged, target)
        else:
            for _, part in merged.load():
                written.count(part)
        self._merged = merged, path
        return written.describe(self.path, merged.notes)

    def _path_to_write(self) -> Path | None:
        """A recording of nothing does not replace one of something."""
        is_idle = self._wants_no_file or self._workload.is_empty or self.diagnostics.count(Reason.WORK_NOT_RECORDED) > 0
        is_first = not self._store.written.size
        self._has_spared_file = (
            is_idle and is_first and self._own_path is not None and self._has_work_in(self._own_path)
        )
        if self._has_spared_file or self._own_path is None:
            return None
        if is_first:
            self._own_path = self._aside_if_failed(self._own_path)
            self._destination.expect(self._folder / self._own_path)
        return self._resolved(self._own_path)

    def _aside_if_failed(self, path: Path) -> Path:
        is_aside = ".failed." in f"{path.name}."
        return (
            identity.tagged(path, "failed")
            if self._is_false_start and not is_aside and self._has_work_in(path)
            else path
        )

    def _has_work_in(self, path: Path) -> bool:
        target = self._folder / path
        found = registry.provenance_of(target) if target.is_file() else None
        if found is None or found.is_idle:
            return False
        try:
            return target.stat().st_size > _MOST_EMPTY_BYTES or any_work(loading.read(target))
        except (OSError, TraceError):
            return True

    def _is_anothers(self, path: Path, found: Provenance) -> bool:
        assert self.given_path is not None
        others = peers.beside(self._folder / self.given_path, self.rank.number)
        recordings = found.recordings - {self._context.recording}
        return (bool(recordings) and self.finalizer.has_taken(path)) or any(
            other.metadata.recording in recordings and other.is_in_use(may_wait=False) for other in others
        )

    def _look_at_paths(self) -> None:
        for path in filter(None, (self.given_path, self.own_path)):
            self._destination.expect(self._folder / path)
        self._publish_paths()

    def _publish_paths(self) -> None:
        path = self._as_written(self.own_path)
        ranks = {"rank": self.rank.number, "world_size": self.rank.world_size}
        self._context.publish(file=path.name if path else "", recording=self._context.recording, **ranks)

    def _as_written(self, path: Path | None) -> Path | None:
        if path is None or (actual := self._destination.actual(self._folder / path)) == self._folder / path:
            return path
        return path.with_name(actual.name) if actual.parent == (self._folder / path).parent else actual

    def _resolved(self, path: Path | None) -> Path | None:
        return path and self._folder / path

    def _header(self) -> Timeline:
        context, devices = self._context, tuple(self._context.devices.values())
        rank = replace(self.rank, devices=devices, recording=context.recording, event_costs=context.event_costs)
        return Timeline((rank,), Clock.UNIX, notes=self.diagnostics.freeze(), origin=Origin.RECORDING)
