"""Records torch through Kineto. Its export goes through the same reader as any imported profile."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kprof_trace.capture.process import handlers
from kprof_trace.capture.process.patches import Patches
from kprof_trace.capture.session.source import Context, Source, Stop
from kprof_trace.capture.torch import accelerators, open_scopes
from kprof_trace.capture.torch.kineto_session import KinetoSession
from kprof_trace.errors import RecordingError, TraceError
from kprof_trace.formats.chrome import reader, scan
from kprof_trace.formats.input_file import InputFile
from kprof_trace.formats.kineto.dialect import Kineto
from kprof_trace.model.columns import NO_ROWS, Rows
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part, concat
from kprof_trace.model.reasons import Reason

_MUCH_TO_CONVERT = 8 << 20  # bytes of JSON. Less is over in about 25 ms, and is better kept out of the next step
# Sessions that we could not stop: they belong to another thread, or were inherited through a fork.
_strays: list[KinetoSession] = []


class _Stopped(NamedTuple):
    time: int
    for_good: bool
    export: Path | None


def refuse_nesting() -> None:
    """torch lets a second profiler take over from the first, whose export then crashes the process."""
    while _strays and _strays[-1].can_stop_here() and not _strays[-1].device:
        _strays.pop().stop(synchronize=False)
    # The function alone misses a profiler of all threads, and the flag alone misses NVTX and ITT.
    if getattr(torch.autograd.profiler, "_is_profiler_enabled", False) or torch.autograd._profiler_enabled():
        raise RecordingError(
            "a torch profiler is already running, and torch cannot nest them. "
            "Stop it first, or give it on_trace_ready=kprof_trace.trace_handler(...)"
        )


def _mute_inherited_profiler(has_stacks: bool) -> None:
    """A forked child would go on buffering events that nobody reads. torch's own switch for that logs a warning."""
    patches = Patches()

    def unmute(original: Any, *args: Any, **keywords: Any) -> Any:
        patches.undo()
        torch.autograd._enable_record_function(True)
        return original(*args, **keywords)

    torch.autograd._enable_record_function(False)
    patches.wrap(torch.autograd.profiler.profile, "_prepare_trace", unmute)  # for a profiler of the child's own
    if has_stacks:
        sys.setprofile(None)


class KinetoSource(Source):
    def __init__(self, context: Context, devices_only: bool) -> None:
        """With `devices_only`, Kineto runs only while the job uses an accelerator, and leaves operators to others."""
        super().__init__(context)
        self._devices_only, self._is_collecting = devices_only, False
        self._session: KinetoSession | None = None
        self._stopped: _Stopped | None = None
        self._left_bytes = 0  # of an export that was taken, and is yet to be converted
        self._retired = False  # torch's profiler may not be started again
        self._patches = Patches()
        for method in ("_prepare_trace", "_start_trace"):
            self._patches.wrap(torch.autograd.profiler.profile, method, self._before_any_profiler)
        self._is_capturing_graph = accelerators.GraphCaptures(self._patches)
        self._before_device: list[Part] = []  # what was recorded before the job started its accelerator
        accelerators.listeners.append(self._on_device_start)

    def warm_up(self) -> None:
        if self._session is None and not self._retired:
            accelerators.watch_for_start()
            if (device := accelerators.in_use()) or not self._devices_only:
                self._open(device)

    def _open(self, device: str | None) -> None:
        if self._devices_only and torch.autograd._profiler_enabled():
            self._retired = True
            self.context.ledger.add(Reason.PROFILER_TAKEN_OVER, detail="device records alone")
            return
        if not self._devices_only:
            refuse_nesting()
        self._session = KinetoSession(self.context, device, self._devices_only)
        self._session.warm_up()

    def start(self) -> None:
        self._is_collecting = True
        if self._session is not None and not self._session.started:
            self._session.start()

    def can_stop(self) -> bool:
        return self._session is None or self._session.can_stop_here()

    def would_harm_by_stopping(self) -> bool:
        return bool(self._is_capturing_graph)

    def stop(self, why: Stop) -> None:
        session, self._is_collecting = self._session, False
        if session is None or not session.started:
            return
        if not session.can_stop_here(job_is_dying=why.is_fatal):
            if why.is_last or why.is_stuck:
                self.context.ledger.add(Reason.WRONG_THREAD)
            return  # a later flush on its own thread collects everything
        self._session = None
        session.stop(synchronize=why.may_wait and not self._is_capturing_graph)
        self._stopped = _Stopped(session.stopped_at, why.is_last, None)
        with self._surviving():
            path = self.context.raw_files.create()
            session.export(path)
            self._stopped = self._stopped._replace(export=path)

    def take(self) -> Callable[[], Part]:
        earlier, self._before_device, convert = self._before_device, [], self._take_stopped()
        return (lambda: concat([convert(), *earlier])) if earlier else convert

    def has_much_to_convert(self) -> bool:
        return self._left_bytes >= _MUCH_TO_CONVERT

    def _on_device_start(self, device: str) -> None:
        """torch cannot add a device to a running profiler, so it is started again. This runs inside the job's call."""
        with self.context.exclusive():
            session = self._session
            if self._retired or (session.device if session else not self._devices_only):
                return
            try:
                if not accelerators.can_profile(device):
                    self.context.ledger.add(Reason.TORCH_FEATURE_MISSING, detail=f"a profiler for {device}")
                elif session is None:
                    self._open(device)
                    if self._is_collecting:
                        self.start()
                elif session.can_stop_here():
                    self._restart(session, device)
                else:
                    detail = f"another thread started {device}; start it before the recording"
                    self.context.ledger.add(Reason.NO_DEVICE_RECORDS, detail=detail)
            except Exception as error:
                self.context.ledger.add(Reason.SOURCE_FAILED, detail=f"torch: {error}")

    def _restart(self, session: KinetoSession, device: str) -> None:
        was_started = session.started
        if was_started:
            self.stop(Stop())
            self._before_device.append(self._take_stopped()())
        else:
            session.stop(synchronize=False)
        self._session = None if self._retired else KinetoSession(self.context, device, devices_only=False)
        if self._session:
            self._session.warm_up()
        if was_started:
            self.start()

    def _take_stopped(self) -> Callable[[], Part]:
        """Before torch's profiler starts again, a scan of its export must show whether it left a scope open."""
        stopped, self._stopped, self._left_bytes, scanned = self._stopped, None, 0, None
        if stopped is None:
            return Part
        with self._surviving():
            scanned = _scan(stopped.export) if stopped.export and not stopped.for_good else None
            if stopped.export and (scanned is None or not open_scopes.may_have_any(scanned, stopped.time)):
                self._left_bytes = stopped.export.stat().st_size
                return lambda: self._convert(stopped, scanned)[0]
        part, still_open = self._convert(stopped, scanned) if scanned else (Part(), NO_ROWS)
        if not stopped.for_good and not open_scopes.end(part, still_open, known=len(part.tracks) > 0):
            self._retired = True
            self.context.ledger.add(Reason.CUT_INSIDE_OPERATOR)
        return lambda: part

    def _convert(self, stopped: _Stopped, scanned: scan.Scan | None) -> tuple[Part, Rows]:
        part = Part()
        with self._surviving():
            assert stopped.export
            part = self._translate(scanned or _scan(stopped.export))
        return open_scopes.mark(part, stopped.time, self.context.ledger)

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        """One export that fails, as on a full disk, need not cost the later ones."""
        try:
            yield
        except (OSError, RuntimeError, TraceError) as error:
            self.context.raw_files.note_unread()
            self.context.ledger.add(Reason.SOURCE_FAILED, detail=f"torch: {error}")

    def close(self) -> None:
        self._let_go()

    def _unpatch(self) -> None:
        self._patches.undo()
        with contextlib.suppress(ValueError):
            accelerators.listeners.remove(self._on_device_start)

    def _let_go(self) -> None:
        self._unpatch()
        session, self._session = self._session, None
        if session is not None and session.can_stop_here():
            session.stop(synchronize=False)
        elif session is not None:
            _strays.append(session)

    def abandon(self) -> None:
        self._unpatch()
        if self._session is not None and self._session.started:
            _mute_inherited_profiler(self.context.options.stacks)
            _strays.append(self._session)

    def _translate(self, scanned: scan.Scan) -> Part:
        rank, part = reader.translate(Kineto(scanned, dict(self.context.thread_names)))
        context = self.context
        # The user never supplied the events that the informative notes count.
        context.ledger.extend(note for note in scanned.ledger.freeze() if note.severity != "info")
        if context.options.memory and context.options.threads and not len(part.allocations):
            detail = "allocations, which it does not record with threads=True, --delay or --duration"
            context.ledger.add(Reason.TORCH_FEATURE_MISSING, detail=detail)
        for device in rank.devices:
            context.devices.setdefault(device.name, device)
        if torch.cuda.is_initialized() and len(part.events) and not len(part.rows(Kind.DEVICE_WORK | Kind.RUNTIME)):
            context.ledger.add(Reason.NO_DEVICE_RECORDS, detail=accelerators.why_no_records())
        return part

    def _before_any_profiler(self, original: Any, *args: Any, **keywords: Any) -> Any:
        """Give way to a profiler that the job starts itself, saving what we have first."""
        profile = original.__self__
        if self._session is None or profile is not self._session.profile:
            interrupted = self._session is not None
            if not self._retired and (interrupted or not self._devices_only):
                self._retired = True
                self.context.ledger.add(Reason.PROFILER_TAKEN_OVER)
                with handlers.deferred():
                    try:
                        self.stop(Stop(is_last=True))
                        self._let_go()
                    except Exception as error:
                        self.context.ledger.add(Reason.SOURCE_FAILED, detail=f"torch: {error}")
            if interrupted and original.__name__ == "_start_trace":
                profile._prepare_trace()  # our warm-up replaced its own
        return original(*args, **keywords)


def _scan(export: Path) -> scan.Scan:
    with InputFile(export) as file:
        scanned = scan.scan(file)
    if not scanned.threads:
        raise file.error("torch exported nothing; is the temporary folder full?")
    return scanned
