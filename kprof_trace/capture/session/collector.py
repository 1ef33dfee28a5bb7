"""Gathers what a recording's sources hold into parts, and saves them. Nothing here raises into the job."""

from __future__ import annotations

import contextlib
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from kprof_trace import writers
from kprof_trace._native import raw_clock_ns
from kprof_trace.capture.process import identity
from kprof_trace.capture.process.announce import say
from kprof_trace.capture.session import stacks
from kprof_trace.capture.session.event_source import EventSource
from kprof_trace.capture.session.host_source import HostSource
from kprof_trace.capture.session.options import Options
from kprof_trace.capture.session.outputs import Output, RollingOutput
from kprof_trace.capture.session.source import Context
from kprof_trace.capture.session.sources import Sources
from kprof_trace.model.part import Part, concat
from kprof_trace.model.reasons import Reason
from kprof_trace.model.spans import spell_runs
from kprof_trace.model.timeline import Timeline
from kprof_trace.passes import enrich
from kprof_trace.text import counted, duration, listing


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
        self._kept_raw = False
        self._stacks = Part()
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
                if line := self._after_last_save(time.monotonic() - started):
                    say(line)
        except Exception as error:
            say(f"could not finish: {error}")
        finally:
            self.finished = True
            self.sources.close()

    def interrupt(self, cause: str, fatal: bool, stuck: bool) -> None:
        """Save at a signal. Unless that is fatal, recording goes on, and a later save replaces the open ranges."""
        context = self.context
        context.ledger.add(Reason.INTERRUPTED, detail=cause)
        context.ledger.add(Reason.MAIN_THREAD_STUCK, stuck)
        context.dying, context.closing, context.fatal = True, True, fatal
        try:
            self._stacks = stacks.snapshot(context, cause, self._part_start or raw_clock_ns())
            if fatal:
                self.finish()
            elif self._save(last=False) and stuck:
                say(self.output.written.describe(self.path, context.ledger.freeze()))
        except Exception as error:
            say(f"could not save at {cause}: {error}")
        finally:
            context.dying = context.closing = False
        if not fatal and not stuck:  # a stuck thread is inside an operator, and its own handler starts again later
            self.start()

    def abandon(self) -> None:
        self.sources.close(forked=True)

    def on_step(self) -> None:
        self._learn_rank()

    def _learn_rank(self) -> None:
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
        self._learn_rank()
        self._fixed_path = self.path
        try:
            drawn, self._stacks = self._stacks.retimed(context.clock.from_raw), Part()
            parts = sorted([*self.sources.read(), drawn], key=lambda part: -len(part.events))
            since = int(context.clock.from_raw(np.array([self._part_start]))[0])
            part = enrich.enrich(concat(parts), context.ledger, since, context.replays)
            self.output.add(self.header(), part, self.target(), last)
            if context.closing and not last:
                self.output.checkpoint(self.host.provisional, self.target())
        except Exception as error:
            self._report_failure(error, part, last)
            return False
        raw_files, context.raw_files = context.raw_files, []
        # Only the first failure keeps its raw capture: a rolling recording could fill the disk with them.
        if raw_files and context.unconverted and not self._kept_raw:
            self._kept_raw = True
            say(f"could not convert everything; the raw capture is kept at {', '.join(map(str, raw_files))}")
        else:
            _remove(raw_files)
        return True

    def _report_failure(self, error: Exception, part: Part, last: bool) -> None:
        context = self.context
        raw_files, context.raw_files = context.raw_files, []
        lost = len(part.events) + len(part.samples)
        steps = f"step {listing(spell_runs(step.number for step in part.steps))}" if part.steps else ""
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
