"""The finalizer of `all_ranks=True`: each rank saves its own file, and only then sends it to rank 0."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from kprof_trace.api import merging
from kprof_trace.capture.context import Stop
from kprof_trace.capture.output.all_ranks.rendezvous import Rendezvous
from kprof_trace.capture.output.sink import Finalizer, Sink
from kprof_trace.capture.process import identity
from kprof_trace.capture.process.announce import say
from kprof_trace.formats.pftrace import writer
from kprof_trace.formats.written import Written
from kprof_trace.model.number_sets import format_runs
from kprof_trace.model.reasons import Reason
from kprof_trace.util.text import listing

_SLOWEST_SAVE = 3  # we wait this many times as long as our own save took, since the others have about as much


class Gathering(Finalizer):
    merges_ranks = waits_for_others = True

    def open(self, sink: Sink) -> None:
        self._rendezvous = Rendezvous()
        self.on_step(sink)

    def on_step(self, sink: Sink) -> None:
        """The process group may have been made since the session began."""
        if not self._rendezvous.connected and self._rendezvous.connect():
            sink.rank = identity.this_rank()
            self._rendezvous.first(sink.rank)

    def complete(self, sink: Sink, why: Stop, seconds: float) -> str:
        if (sink.rank.world_size or 1) == 1 or not why.may_wait:
            return sink.describe()
        rendezvous = self._rendezvous
        rendezvous.connect()
        with contextlib.ExitStack() as stack:
            # Python would remove a TemporaryDirectory as soon as the job exits, though this may still be running.
            folder = Path(tempfile.mkdtemp(prefix="kprof-"))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            received: list[Path] = []

            def exchange(other: int) -> None:
                if sink.rank.number:
                    self._store_fit(sink)
                    rendezvous.send(sink.rank.number, b"".join(writer.encode(sink.timeline(), Written())))
                else:
                    path = folder / f"rank{other}.pftrace"
                    path.write_bytes(rendezvous.receive(other))
                    received.append(path)

            absent = rendezvous.last(
                sink.rank, exchange, extra_seconds=_SLOWEST_SAVE * seconds, hurry=why.after_exception
            )
            sink.diagnostics.add(Reason.RANK_MISSING, len(absent), detail=listing(format_runs(absent)))
            self._store_fit(sink)
            if absent:
                say(f"no answer from rank {listing(format_runs(absent))}; each rank that is left keeps its own file")
            if sink.rank.number:
                return sink.describe()
            path = sink.given_path and identity.merged_path(sink.given_path)
            return sink.replace_with(merging.merge([sink.timeline(), *received]), path)

    def _store_fit(self, sink: Sink) -> None:
        sink.rank = replace(sink.rank, measured=self._rendezvous.fit())
        sink.amend_header()
