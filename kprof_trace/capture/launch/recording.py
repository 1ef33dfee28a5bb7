"""The recording that `kprof run` wraps around a program."""

from __future__ import annotations

import dataclasses
import json
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from kprof_trace._native import raw_clock_ns
from kprof_trace.capture import markers
from kprof_trace.capture.launch.stepping import Stepper
from kprof_trace.capture.session.collector import Collector
from kprof_trace.capture.session.options import Options
from kprof_trace.capture.session.recording import Recording
from kprof_trace.model.reasons import Reason


@dataclass(frozen=True)
class Plan:
    """Everything that a child process needs to record itself in the same way."""

    options: Options
    step_on: str | None = None
    begin: float | None = None  # on the monotonic clock, which the processes of a host share
    end: float | None = None
    children: str | None = None  # the folder for their traces

    def encode(self) -> str:
        fields = dataclasses.asdict(self)
        fields["options"]["steps"] = self.options.steps and [self.options.steps.start, self.options.steps.stop]
        return json.dumps(fields)

    @classmethod
    def decode(cls, text: str) -> Plan:
        fields = json.loads(text)
        options = fields.pop("options")
        options |= {"steps": options["steps"] and range(*options["steps"]), "sources": tuple(options["sources"])}
        return cls(Options(**options), **fields)


class LaunchedRecording(Recording):
    def __init__(self, path: Path, plan: Plan) -> None:
        super().__init__(path, plan.options)
        self._plan = plan
        self._stepper: Stepper | None = None
        self._found_steps = 0
        self._began = 0
        self._over = threading.Event()

    def launch(self) -> None:
        self.start()
        self._began = raw_clock_ns()
        self._stepper = Stepper(self._found_step, self._plan.step_on)
        if self._plan.begin is not None:
            threading.Thread(target=self._keep_time, name="kprof_trace timer", daemon=True).start()

    @markers.when_compiled(markers.nothing)
    def step(self) -> None:
        """The program marks its own steps after all, so stop finding them, and take back the ones found."""
        if self._plan.step_on is not None:
            return
        with self._lock:
            found, self._found_steps = self._found_steps, 0
            self._close_stepper()
            if found and self._collector:
                options = self._plan.options
                if options.steps or self._plan.begin is not None or found >= (options.flush_every or found + 1):
                    return  # too late for that, and the last one stands for this
                self._collector.host.forget_steps()
                self._step, self._step_start = 0, self._began
            super().step()

    def _found_step(self) -> None:
        self._found_steps += 1
        super().step()

    def _close_stepper(self) -> None:
        if self._stepper:
            self._stepper.close()
        self._stepper = None

    def _begin_step(self, collector: Collector, options: Options) -> None:
        if self._plan.begin is None or (not self._step and time.monotonic() >= self._plan.begin):
            super()._begin_step(collector, options)

    def _keep_time(self) -> None:
        plan = self._plan
        if self._over.wait((plan.begin or 0) - time.monotonic()) or not self._collector:
            return
        if not self._collecting:
            self._collect(self._collector, None)
        if plan.end is not None and not self._over.wait(plan.end - time.monotonic()):
            self._finish()

    def _finish(self) -> None:
        if self._collector and self._plan.step_on and not self._found_steps and not self._collector.finished:
            self._collector.context.ledger.add(Reason.STEP_NAME_UNSEEN, detail=self._plan.step_on)
        self._close_stepper()
        super()._finish()

    def _make_way(self) -> None:
        """The program records itself, and refusing would break it."""
        if self._collector and not self._collector.finished:
            self._collector.context.ledger.add(Reason.PROFILER_TAKEN_OVER, detail="kprof_trace.record()")
        self.stop()

    def _release(self, forked: bool = False) -> None:
        if not forked:  # a lock inside the event may have been held at the fork
            self._over.set()
        self._close_stepper()
        super()._release(forked)
