"""Decides when our client of CUPTI records: from the job's start of CUDA, and not while it runs a profiler itself."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kprof_trace import _native
from kprof_trace.capture.collectors.base import Collector, Data
from kprof_trace.capture.collectors.cuda import devices
from kprof_trace.capture.collectors.cupti import library, trust
from kprof_trace.capture.collectors.cupti.library import Cupti, CuptiError, CuptiTakenError
from kprof_trace.capture.context import Context, Stop, recorded_by
from kprof_trace.capture.journal.base import Journal
from kprof_trace.capture.options import RecordOptions
from kprof_trace.capture.process import handlers, hidden
from kprof_trace.capture.process.announce import say
from kprof_trace.capture.process.imports import ImportWatcher
from kprof_trace.model.reasons import Reason
from kprof_trace.util.choices import Engine

if TYPE_CHECKING:
    from kprof_trace.capture.collectors.torch.gpu_watch import GpuWatch

# None of these says when it starts CUDA, so recording begins at their import. CUPTI does not start the driver.
_CUDA_PACKAGES = ("cuda.bindings.driver", "cuda.bindings.runtime", "cupy", "numba.cuda", "pycuda.driver", "warp")
_POLL_SECONDS = 0.05  # for any other use of CUDA. On a real GPU, making a context takes longer
_WAIT_SECONDS = 30  # for the GPUs to finish


class CuptiCollector(Collector):
    provides, writes_to_journal = (Data.CUPTI_RECORDS,), True

    @classmethod
    def is_wanted(cls, options: RecordOptions) -> bool:
        if options.asks_for_kineto or {"torch", "cuda"}.isdisjoint(options.runtimes) or not devices.may_be_present():
            return False
        return options.engine == Engine.NATIVE or trust.is_granted()

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._torch: GpuWatch | None = None
        self._cupti: Cupti | None = None  # while it records for us
        self._slot: _native.Slot | None = None
        self._has_begun = self._is_over = self._job_is_profiling = self._is_taken = False
        self._waiting: threading.Event | None = None  # for the GPUs
        self._lock, self._imports = threading.RLock(), ImportWatcher()
        self._imports.when_imported("torch", self._watch_torch)

    def takes_over(self) -> bool:
        """Return whether Kineto may leave CUDA to this collector."""
        with self._lock:
            return self._is_taken or (not self._is_over and self._load() is not None)

    def retire(self) -> None:
        """Kineto must run for other reasons, and CUPTI serves only one of us."""
        with self._lock:
            self._is_over = True
            self._detach()

    def warm_up(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            for name in _CUDA_PACKAGES:
                self._imports.when_imported(name, lambda: self._attach(if_started=library.has_cuda_torch()))
            self._attach(if_started=True)
            hidden.start(self._poll)

    def start(self, journal: Journal) -> None:
        with self._lock:
            self._slot = journal.slot
            if self._cupti:
                _native.open_cupti_output(journal.slot)

    def would_harm_by_stopping(self) -> bool:
        return bool(self._torch and self._torch.is_capturing)

    def can_be_cut(self, *, between_steps: bool) -> bool:
        return between_steps or self._cupti is None

    def stop(self, why: Stop) -> None:
        with self._guarded():
            self.deliver(may_wait=why.may_wait)
        super().stop(why)

    def deliver(self, *, may_wait: bool) -> None:
        """Bring the journal up to date. Work that has not finished by then gets no times."""
        with self._lock:
            if (cupti := self._cupti) is None:
                return
            if may_wait:
                cupti.flush(is_forced=False)
                if not _native.is_capture_open() and not self.would_harm_by_stopping():
                    self._wait_for_gpus()
            cupti.flush(is_forced=True)
            self._publish_devices()

    def close(self) -> None:
        self._unhook()
        self.retire()

    def abandon(self) -> None:
        self._is_over, self._cupti, self._lock = True, None, threading.RLock()
        self._unhook()

    def _unhook(self) -> None:
        self._imports.close()
        if self._torch:
            self._torch.close()

    def _load(self) -> Cupti | None:
        try:
            return library.load()
        except CuptiError as error:
            self._give_up(error)
            return None

    def _give_up(self, error: CuptiError) -> None:
        self._is_over, self._is_taken = True, isinstance(error, CuptiTakenError)
        self.context.diagnostics.add(
            Reason.NO_DEVICE_RECORDS if self._is_taken else Reason.CUPTI_UNUSABLE, detail=str(error)
        )
        if self._is_taken:
            say(f"the GPU's work is not recorded, because {error}")

    def _attach(self, *, if_started: bool = False) -> None:
        with self._guarded():
            if self._cupti or not self._has_begun or self._is_over or self._job_is_profiling:
                return
            if (if_started and not devices.count()) or (cupti := self._load()) is None:
                return
            try:
                cupti.acquire(self)
            except CuptiError as error:
                self._give_up(error)
                return
            self._cupti = cupti
            self.context.gpu_gaps.end()
            if self._slot is not None:
                _native.open_cupti_output(self._slot)
            self._publish_devices()

    def _detach(self) -> None:
        if cupti := self._cupti:
            self._cupti = None
            if self._slot is not None:
                _native.close_cupti_output(self._slot)
            if cupti.release(self):
                self.context.diagnostics.add(Reason.PROFILER_TAKEN_OVER, detail="another tool took CUPTI")

    def _poll(self) -> None:
        """This ends once the driver has started. torch tells us when it does that, so beside it we ask rarely."""
        while not self._is_over and not self.context.gpus:
            time.sleep(_POLL_SECONDS * (10 if self._torch else 1))
            if not self._is_over and devices.count():
                self._attach()
                with self._guarded():
                    self._publish_devices()

    def _publish_devices(self) -> None:
        if self._cupti and not self.context.gpus:
            found = (recorded_by(devices.describe(ordinal), "kprof_trace") for ordinal in range(devices.count()))
            self.context.gpus = gpus = tuple(found)
            self.context.publish(gpus=tuple((one.name, one.model, one.properties) for one in gpus))

    def _wait_for_gpus(self) -> None:
        """Another thread waits, so that we can give up on a kernel that never ends."""
        if self._waiting and not self._waiting.is_set():
            return
        contexts = set[int]()
        with contextlib.suppress(devices.CudaError):  # the device has failed, so there is nothing to wait for
            contexts = devices.contexts()

        def wait() -> None:
            try:
                for context in contexts:
                    devices.synchronize(context)
            except devices.CudaError as error:  # after a device fault, the events before it matter most
                self.context.diagnostics.add(Reason.DEVICE_FAILED, detail=str(error))

        self._waiting = hidden.start(wait)
        self._waiting.wait(_WAIT_SECONDS)

    # These run inside the job's own calls, on any of its threads.

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except Exception as error:
                handlers.reraise_if_the_jobs(error)
                self._is_over = True
                self.context.diagnostics.add(Reason.SOURCE_FAILED, detail=f"CUPTI: {error}")

    def _watch_torch(self) -> None:
        from kprof_trace.capture.collectors.torch.gpu_watch import GpuWatch

        self._torch = GpuWatch(self.context, self._attach, self._before_jobs_profiler, self._after_jobs_profiler)
        self._job_is_profiling = self._torch.was_profiling

    def _before_jobs_profiler(self) -> bool:
        with self._guarded():
            if was_recording := self._cupti is not None:
                self.context.diagnostics.add(Reason.PROFILER_TAKEN_OVER, detail="device work is missing while it ran")
                self.context.gpu_gaps.begin()
                self.deliver(may_wait=True)
            self._job_is_profiling = True
            self._detach()
        return was_recording

    def _after_jobs_profiler(self) -> None:
        self._job_is_profiling = False
        # With this set, Kineto shuts CUPTI down at some later call of the job's.
        self._is_over = self._is_over or os.environ.get("TEARDOWN_CUPTI") == "1"
        self._attach(if_started=True)
