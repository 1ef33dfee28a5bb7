"""`kprof run --children`: each Python process below this one records itself, and the first merges them all.

A forked child starts from an at-fork hook. Any other finds `bootstrap/sitecustomize.py` on its path.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kprof_trace import merging, readers, writers
from kprof_trace.capture.launch.recording import LaunchedRecording, Plan
from kprof_trace.capture.process.patches import Patches
from kprof_trace.capture.session.collector import Collector
from kprof_trace.capture.session.options import Options
from kprof_trace.errors import TraceError
from kprof_trace.model.kinds import Kind
from kprof_trace.model.notes import Ledger
from kprof_trace.model.reasons import Reason
from kprof_trace.model.timeline import Timeline
from kprof_trace.text import listing

PLAN_VARIABLE = "KPROF_PLAN"
_PATIENCE_SECONDS = 3  # for children that may never end; ten times this when their window is over too
_patches = Patches()


class ParentRecording(LaunchedRecording):
    def launch(self) -> None:
        bootstrap = str(Path(__file__).with_name("bootstrap"))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [bootstrap, os.environ.get("PYTHONPATH")]))
        os.environ[PLAN_VARIABLE] = self._plan.encode()
        os.register_at_fork(after_in_child=_start_in_fork)
        super().launch()

    def _new_collector(self, options: Options) -> Collector:
        return _MergingCollector(self._path, self._plan)


class _ChildRecording(LaunchedRecording):
    def _new_collector(self, options: Options) -> Collector:
        return _ChildCollector(self._path, options)


class _ChildCollector(Collector):
    """While a marker beside its file exists, the parent waits for it."""

    def __init__(self, path: Path | None, options: Options) -> None:
        super().__init__(path, options)
        self._marker = Path(f"{path}.running")
        self._marker.touch()

    def finish(self) -> None:
        try:
            if self._marker.exists():  # else the parent has merged, and left
                super().finish()
        finally:
            self.finished = True
            self.sources.close()
            self._marker.unlink(missing_ok=True)

    def _after_last_save(self, seconds: float) -> str:
        return ""


def start_in_new_interpreter() -> None:
    os.register_at_fork(after_in_child=_start_in_fork)
    # These helpers of multiprocessing run no code of the job's, and outlive it. A fork server's children do record.
    if not any(helper in " ".join(sys.orig_argv) for helper in ("resource_tracker import", "forkserver import")):
        _start_in_fork()


def _start_in_fork() -> None:
    _patches.undo()
    with contextlib.suppress(KeyError, OSError, TraceError):  # the parent may be gone, with its folder
        plan = Plan.decode(os.environ[PLAN_VARIABLE])
        if plan.end is None or time.monotonic() < plan.end:
            recording = _ChildRecording(Path(plan.children or "") / f"pid{os.getpid()}.pftrace", plan)
            recording.launch()

            def save_first(leave: Callable[[int], Any], status: int) -> None:
                try:
                    recording.stop()
                finally:
                    leave(status)

            _patches.wrap(os, "_exit", save_first)  # multiprocessing leaves this way, past atexit


class _MergingCollector(Collector):
    def __init__(self, path: Path | None, plan: Plan) -> None:
        super().__init__(path, plan.options)
        self._plan, self._children = plan, Path(plan.children or "")
        self._merged: Timeline | None = None

    def timeline(self) -> Timeline:
        return self._merged or super().timeline()

    def _after_last_save(self, seconds: float) -> str:
        ledger, found = Ledger(), []
        unfinished = self._await_children()
        ledger.add(Reason.CHILD_UNFINISHED, len(unfinished), detail=listing(unfinished))
        for path in sorted(self._children.glob("pid*.pftrace"), key=lambda path: (len(path.name), path.name)):
            try:
                found.append(_labelled(readers.read(path), f"child {path.name.partition('.')[0][3:]}"))
            except TraceError as error:
                ledger.add(Reason.CHILD_UNFINISHED, detail=str(error))
        found = [child for child in found if _did_something(child)]
        own = _labelled(self.output.timeline(), "parent")
        # A launcher that only waits for its ranks takes no rank's place.
        inputs = [own, *found] if _did_something(own) or not found else found
        merged = merging.merge(inputs, "none")
        ledger.extend(note for note in merged.notes if note.reason != Reason.RANK_MISSING.name.lower())
        self._merged, target = replace(merged, notes=ledger.freeze()), self.target()
        assert target is not None
        written = writers.save(self._merged, target)
        shutil.rmtree(self._children, ignore_errors=True)
        return written.describe(self.path, self._merged.notes)

    def _await_children(self) -> list[int]:
        """Return the pids of children that did not save."""
        window_over = self._plan.end is not None and time.monotonic() >= self._plan.end
        deadline = time.monotonic() + _PATIENCE_SECONDS * (10 if window_over else 1)
        while True:
            pids = sorted(int(path.name.partition(".")[0][3:]) for path in self._children.glob("pid*.running"))
            if time.monotonic() > deadline or not any(map(_is_alive, pids)):
                return pids
            time.sleep(0.02)


def _labelled(timeline: Timeline, label: str) -> Timeline:
    return replace(timeline, ranks=tuple(replace(rank, label=label) for rank in timeline.ranks))


def _did_something(timeline: Timeline) -> bool:
    incidental = [Kind.GC, Kind.PYTHON]
    return any(len(part.samples) or not np.isin(part.kind, incidental).all() for _, part in timeline.load())


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
