"""One save: it stops the collectors at once, and converts and writes their part when it is run, on any thread."""

from __future__ import annotations

import shlex
import threading
import time
from collections.abc import Callable

from kprof_trace import _native
from kprof_trace.capture.collectors.group import Collectors
from kprof_trace.capture.context import Stop
from kprof_trace.capture.output.sink import Sink
from kprof_trace.capture.process.announce import reporting_failure, say
from kprof_trace.model.part import Part
from kprof_trace.passes import enrich
from kprof_trace.util import parallel

_BACKUP_SECONDS = 0.5  # it is rarely more than a few milliseconds behind


class Save:
    def __init__(self, collectors: Collectors, sink: Sink, why: Stop, *, is_beside_job: bool = False) -> None:
        self._journal, self._sink, self._why = collectors.journal, sink, why
        self._context, self._began = collectors.context, time.monotonic()
        has_many_events = collectors.has_many_events()
        if not why.is_cut:
            sink.fix_path()
        if (has_many_events and not why.is_cut) or why.is_last:  # stopping Kineto may take long itself
            self._context.catch_up(_BACKUP_SECONDS)
        self._stopped_at = _native.raw_clock_ns()
        self._convert: Callable[[], tuple[Part, Part]] | None = collectors.drain(why)
        if exports := self._context.raw_files.paths:
            self._context.publish(exports=tuple(map(str, exports)), clock=self._context.clock.from_raw.last_corners())
        self.runs_beside_job = is_beside_job or collectors.has_much_to_convert()
        self.is_long = has_many_events or self.runs_beside_job or why.is_cut
        if (exports or self._context.gpus) and not why.is_cut and (self.is_long or why.is_last):
            self._context.catch_up(_BACKUP_SECONDS)

    def announce(self, *, is_hurried: bool) -> None:
        if is_hurried and self.is_long and self._context.buffer and self._sink.given_path:
            say(f"saving; if the job is killed first, run kprof recover {shlex.quote(str(self._sink.given_path))}")

    def run(self) -> bool:
        """Returns whether the part is where it was meant to go. The buffer goes only once the trace is safe."""
        why, buffer = self._why, self._context.buffer
        if why.is_cut:  # its part is in no file yet, so the buffer still needs it
            with parallel.alone():
                return self._write()[0]
        is_saved, is_safe = self._write()
        if is_saved:
            self._context.raw_files.after_save()
            if why.is_stuck and not why.is_last:
                say(self._sink.describe())
        if buffer and why.is_last and is_safe:
            buffer.remove()
        elif buffer and why.is_last and self._sink.given_path:
            say(f"the buffer stays; after the job, run kprof recover {shlex.quote(str(buffer.path))} -o OUT")
        elif buffer and is_saved and not why.is_last:
            self._journal.note_saved(self._stopped_at)
        if self.is_long and not why.is_last:
            _native.return_freed_memory()
        return is_saved

    def complete(self) -> None:
        """Run the last save, hand the trace over, and give the job its memory back."""
        sink = self._sink
        with reporting_failure():
            if self.run() and (line := sink.finalizer.complete(sink, self._why, time.monotonic() - self._began)):
                say(line)
            if self.is_long and not self._why.is_fatal and threading.main_thread().is_alive():
                sink.shrink()
                _native.return_freed_memory()

    def _write(self) -> tuple[bool, bool]:
        """Returns whether the part was saved as asked, and whether it was saved at all."""
        part, convert, self._convert = Part(), self._convert, None
        assert convert
        try:
            part, provisional = convert()
            del convert  # with all that the collectors collected
            self._sink.add(part, self._why)
            if self._why.may_be_last and not self._why.is_last:
                self._sink.checkpoint(enrich.ensure_enriched(provisional))
        except Exception as error:
            return False, self._sink.rescue(part, error, self._why)
        return True, True
