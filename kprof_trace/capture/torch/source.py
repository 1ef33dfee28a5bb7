"""Records torch through Kineto. Its export goes through the same reader as any imported profile."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kprof_trace.capture.process import handlers
from kprof_trace.capture.process.patches import Patches
from kprof_trace.capture.session.source import Context, Source, Stop
from kprof_trace.capture.torch import accelerators, open_scopes
from kprof_trace.capture.torch.compilations import CompilerWatch
from kprof_trace.capture.torch.inductor_kernels import InductorKernels
from kprof_trace.capture.torch.kineto_session import KinetoSession
from kprof_trace.capture.torch.modules import ModuleCalls
from kprof_trace.capture.torch.operator_observer import OperatorObserver
from kprof_trace.errors import RecordingError, TraceError
from kprof_trace.formats.chrome import reader, scan
from kprof_trace.formats.input_file import InputFile
from kprof_trace.formats.kineto.dialect import Kineto
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part, concat
from kprof_trace.model.reasons import Reason

# Sessions that we could not stop: they belong to another thread, or were inherited through a fork.
_strays: list[KinetoSession] = []


class _Stopped(NamedTuple):
    time: int
    for_good: bool
    export: Path | None


def create(context: Context) -> Source:
    return TorchSource(context)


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


class TorchSource(Source):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._session: KinetoSession | None = None
        self._stopped: _Stopped | None = None
        self._retired = False  # torch's profiler may not be started again
        self._patches = Patches()
        self._kernels: InductorKernels | None = None
        self._compiler: CompilerWatch | None = None
        self._modules: ModuleCalls | None = None
        self._observer = OperatorObserver(context) if context.options.ops else None
        for method in ("_prepare_trace", "_start_trace"):
            self._patches.wrap(torch.autograd.profiler.profile, method, self._before_any_profiler)
        self._is_capturing_graph = accelerators.GraphCaptures(self._patches)
        self._before_device: list[Part] = []  # what was recorded before the job started its accelerator
        accelerators.listeners.append(self._on_device_start)

    def warm_up(self) -> None:
        if self._session is None and not self._retired:
            refuse_nesting()
            accelerators.watch_for_start()
            self._session = KinetoSession(self.context, accelerators.in_use())
            self._session.warm_up()

    def start(self) -> None:
        if self._session is not None and not self._session.started:
            self._kernels = self._kernels or InductorKernels(self.context)
            self._watch_modules_and_compiler()
            self._session.start()
            self._start_observer()

    def _watch_modules_and_compiler(self) -> None:
        if self._compiler is not None:
            return
        try:
            self._modules = ModuleCalls() if self.context.options.modules else None
        except (AttributeError, KeyError) as error:
            self.context.ledger.add(Reason.TORCH_FEATURE_MISSING, detail=f"naming modules ({error})")
        self._compiler = CompilerWatch(self.context, self._modules.absent if self._modules else contextlib.nullcontext)

    def can_stop(self) -> bool:
        return self._session is None or self._session.can_stop_here()

    def would_harm_by_stopping(self) -> bool:
        return bool(self._is_capturing_graph)

    def stop(self, why: Stop) -> None:
        session = self._session
        if session is None or not session.started:
            return
        if not session.can_stop_here(job_is_dying=why.is_fatal):
            if why.is_last or why.is_stuck:
                self.context.ledger.add(Reason.WRONG_THREAD)
            return  # a later flush on its own thread collects everything
        self._session = None
        for thread in threading.enumerate():
            self.context.name_thread(thread)
        session.stop(synchronize=why.may_wait and not self._is_capturing_graph)
        if self._observer:
            self._observer.stop()
        self._stopped = _Stopped(session.stopped_at, why.is_last, None)
        with self._surviving():
            path = self.context.raw_files.create()
            session.export(path)
            self._stopped = self._stopped._replace(export=path)

    def read(self) -> Part:
        earlier, self._before_device = self._before_device, []
        return concat([self._read_stopped(), *earlier]) if earlier else self._read_stopped()

    def _on_device_start(self, device: str) -> None:
        """torch cannot add a device to a running profiler, so it is started again. This runs inside the job's call."""
        with self.context.exclusive():
            session = self._session
            if session is None or session.device:
                return
            try:
                if not accelerators.can_profile(device):
                    self.context.ledger.add(Reason.TORCH_FEATURE_MISSING, detail=f"a profiler for {device}")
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
            self._before_device.append(self._read_stopped())
        else:
            session.stop(synchronize=False)
        self._session = None if self._retired else KinetoSession(self.context, device)
        if self._session:
            self._session.warm_up()
        if was_started:
            self.start()

    def _read_stopped(self) -> Part:
        stopped, self._stopped, part = self._stopped, None, Part()
        if stopped is None:
            return part
        with self._surviving():
            part = self._read_export(stopped.export) if stopped.export else part
        part, still_open = open_scopes.mark(part, stopped.time, self.context.ledger)
        if not stopped.for_good and not open_scopes.end(part, still_open, known=len(part.tracks) > 0):
            self._retired = True
            self.context.ledger.add(Reason.CUT_INSIDE_OPERATOR)
        part = self._compiler.describe(part) if self._compiler else part
        return self._observer.describe(part) if self._observer else part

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
        if self._observer:
            self._observer.close()

    def _start_observer(self) -> None:
        try:
            if self._observer:
                self._observer.start()
        except AttributeError as error:
            self._observer = None
            self.context.ledger.add(Reason.TORCH_FEATURE_MISSING, detail=f"the operator log ({error})")

    def _unpatch(self) -> None:
        self._patches.undo()
        with contextlib.suppress(ValueError):
            accelerators.listeners.remove(self._on_device_start)
        for watcher in (self._kernels, self._compiler, self._modules):
            if watcher:
                watcher.close()

    def _let_go(self) -> None:
        self._unpatch()
        session, self._session = self._session, None
        if session is not None and session.can_stop_here():
            session.stop(synchronize=False)
        elif session is not None:
            _strays.append(session)

    def abandon(self) -> None:
        self._unpatch()
        if self._observer:
            self._observer.abandon()
        if self._session is not None and self._session.started:
            _mute_inherited_profiler(self.context.options.stacks)
            _strays.append(self._session)

    def _read_export(self, path: Path) -> Part:
        with InputFile(path) as file:
            scanned = scan.scan(file)
        if not scanned.threads:
            raise file.error("torch exported nothing; is the temporary folder full?")
        rank, part = reader.translate(Kineto(scanned, self.context.thread_names))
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
            if not self._retired:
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
