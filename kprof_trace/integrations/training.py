"""What the callbacks of all trainers share: one recording for each run of training, and ranges for its phases."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, ClassVar

import kprof_trace as kp

DEFAULT_STEPS = 50  # a whole training run would not fit in memory
_BOUNDS = ("steps", "flush_every", "keep_last", "save_slow")


class TrainingRecorder:
    """A callback's base. It stores only its options until training begins, so that a trainer can pickle it."""

    _running: ClassVar[TrainingRecorder | None] = None

    def __init__(self, path: str | Path = "kprof.pftrace", **options: Any) -> None:
        """Take the arguments of `kprof_trace.record`."""
        kp.record(path, **options)  # a wrong option fails here, before the model is loaded
        self._path, self._options = Path(path), {"give_way": True, **options}
        self._has_bound = any(options.get(name) is not None for name in _BOUNDS)
        self._recording: Any = None
        self._ranges: dict[str, Any] = {}
        self._undo = contextlib.ExitStack()

    @property
    def path(self) -> Path:
        """The file of this process. In a distributed job it has the rank in its name."""
        return Path(self._recording.path) if self._recording else self._path

    def stop(self) -> None:
        """Save the trace now, and leave the rest of the run alone."""
        self._stop(None)

    def _stop(self, error: BaseException | None) -> None:
        if self._is_recording:
            TrainingRecorder._running = None
            self._undo.close()
            kind = None if error is None else type(error)
            while self._ranges:
                self._ranges.popitem()[1].__exit__(kind, error, None)
            self._recording.__exit__(kind, error, None)
            self._path, self._recording = self.path, None

    @property
    def _is_recording(self) -> bool:
        return TrainingRecorder._running is self

    def _start(self) -> None:
        if TrainingRecorder._running:  # an earlier run raised an error, and its trainer did not tell its callback
            TrainingRecorder._running.stop()
        if self._options.get("enabled", True):
            with contextlib.suppress(OSError):  # record() names the cause
                self._path.parent.mkdir(parents=True, exist_ok=True)
            self._recording = kp.record(self._path, **self._options).start()
            TrainingRecorder._running = self

    def _step(self) -> None:
        if self._is_recording:
            self._recording.step()
            if not self._has_bound and self._recording.steps >= DEFAULT_STEPS:
                self.stop()

    def _begin(self, phase: str, **args: Any) -> None:
        if self._is_recording and phase not in self._ranges:
            self._ranges[phase] = kp.annotate(phase, **args)
            self._ranges[phase].__enter__()

    def _end(self, *phases: str) -> None:
        for phase in phases:
            if phase in self._ranges:
                self._ranges.pop(phase).__exit__(None, None, None)

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute until the recording stops."""
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, value)
