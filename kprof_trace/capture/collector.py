"""Gathers what a recording's sources hold into parts, and saves them. Nothing here raises into the job."""

from __future__ import annotations

import contextlib
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from kprof_trace import derive, writers
from kprof_trace._native import raw_clock_ns
from kprof_trace.capture import identity
from kprof_trace.capture.announce import say
from kprof_trace.capture.event_source import EventSource
from kprof_trace.capture.host_source import HostSource
from kprof_trace.capture.options import Options
from kprof_trace.capture.outputs import Output, RollingOutput
from kprof_trace.capture.source import Context
from kprof_trace.capture.sources import Sources
from kprof_trace.model.part import Part, concat
from kprof_trace.model.reasons import Reason
from kprof_trace.model.timeline import Timeline
from kprof_trace.text import counted, duration


class Collector:
    def __init__(self, path: Path | None, options: Options) -> None:
        self.context = Context(options)
        self.host = HostSource(self.context)
        self.events = EventSource(self.context)
        self.finished = False
        self.failing = False  # the job is ending with an exception
        self.sources = Sources(self.context, {"host": self.host, "events": self.events})
        self.output = RollingOutput() if path and options.flush_every else Output()
        self.given_path, self.folder = path, Path.cwd() if path and not path.is_absolute() else Path()
        self.rank = identity.this_rank()
        self._part_start = 0
        self._fixed_path: Path | None = None

    @property
    def path(self) -> Path | None:
        return self._fixed_path or (
            self.given_path and identity.path_for(self.given_path, self.rank, self.context.options.all_ranks)
        )

    def timeline(self) -> Timeline:
        return self.output.timeline()

    def warm_up(self) -> None:
        self.sources.warm_up()

    def start(self) -> None:
        self.sources.warm_up()
        self._sample_clock()
        self._part_start = raw_clock_ns()
        self.sources.start()

    def flush(self) -> None:
        self._save(last=False)
        self.start()

    def finish(self) -> None:
        try:
            started = time.monotonic()
            if self._save(last=True):
                self.sources.close()
                say(self._after_last_save(time.monotonic() - started))
        except Exception as error:
            say(f"could not finish: {error}")
        finally:
            self.finished = True
            self.sources.close()

    def abandon(self) -> None:
        self.sources.close(forked=True)

    def on_step(self) -> None:
        """The process group may be made, and destroyed, inside the recording."""
        if self.rank.number is None and identity.in_process_group():
            self.rank = identity.this_rank()

    def _after_last_save(self, seconds: float) -> str:
        """Return the line that tells the user of the result."""
        return self.output.written.describe(self.path, self.context.ledger.freeze())

    def target(self) -> Path | None:
        return self.path and self.folder / self.path  # the job may have changed its folder

    def _sample_clock(self) -> None:
        if jump := self.context.clock.sample():
            self.context.ledger.add(Reason.CLOCK_STEPPED, detail=f"by {duration(jump)}")

    def header(self) -> Timeline:
        rank = replace(self.rank, devices=tuple(self.context.devices.values()))
        return Timeline((rank,), "unix", notes=self.context.ledger.freeze())

    def _save(self, last: bool) -> bool:
        """Collect a part and write it. Returns whether that worked."""
        context, part = self.context, Part()
        self._sample_clock()
        self.sources.stop(last)
        Collector.on_step(self)
        self._fixed_path = self.path
        failures = context.ledger.count(Reason.SOURCE_FAILED)
        try:
            parts = sorted(self.sources.read(), key=lambda part: -len(part.events))
            since = int(context.clock.from_raw(np.array([self._part_start]))[0])
            part = derive.enrich(concat(parts or [part]), context.ledger, since, context.replays)
            self.output.add(self.header(), part, self.target(), last)
        except Exception as error:
            self._report_failure(error, part, last)
            return False
        raw_files, context.raw_files = context.raw_files, []
        if raw_files and context.ledger.count(Reason.SOURCE_FAILED) > failures:
            say(f"could not convert everything; the raw capture is kept at {', '.join(map(str, raw_files))}")
        else:
            _remove(raw_files)
        return True

    def _report_failure(self, error: Exception, part: Part, last: bool) -> None:
        context = self.context
        raw_files, context.raw_files = context.raw_files, []
        lost = len(part.events) + len(part.samples)
        steps = f"steps {part.steps[0].number} to {part.steps[-1].number}" if part.steps else ""
        if isinstance(self.output, RollingOutput):
            # Keeping the raw capture of every flush would fill the disk further.
            _remove(raw_files)
            if last or not context.ledger.count(Reason.WRITE_FAILED):
                earlier = context.ledger.count(Reason.WRITE_FAILED)
                say(f"{error}; {counted(earlier + lost, 'event')} lost so far. Earlier flushes are intact")
            context.ledger.add(Reason.WRITE_FAILED, lost, detail=steps)
            self.output.note(self.header())
            return
        kept = [f"the raw capture is kept at {path}" for path in raw_files]
        with contextlib.suppress(Exception):
            self.output.note(self.header())
            if self.output.written.slices:
                spare = Path(tempfile.mkdtemp(prefix="kprof-")) / "recording.pftrace"
                writers.save(self.output.timeline(), spare)
                kept.append(f"the trace is at {spare}")
        say(f"could not save the trace: {error}; {'; '.join(kept) or counted(lost, 'event') + ' lost'}")


def _remove(paths: list[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()
