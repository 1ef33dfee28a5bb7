"""A collector that also takes part in `all_ranks=True`."""

from __future__ import annotations

import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path

from kprof_trace import merging, writers
from kprof_trace.capture.distributed.rendezvous import Meetings
from kprof_trace.capture.process import identity
from kprof_trace.capture.process.announce import say
from kprof_trace.capture.session.collector import Collector
from kprof_trace.capture.session.options import Options
from kprof_trace.errors import TraceError
from kprof_trace.formats.pftrace import writer
from kprof_trace.formats.written import Written
from kprof_trace.model.reasons import Reason
from kprof_trace.model.spans import spell_runs
from kprof_trace.model.timeline import Timeline
from kprof_trace.text import listing


class GatheringCollector(Collector):
    """Each rank saves its own file before it waits for anyone."""

    def __init__(self, path: Path | None, options: Options) -> None:
        super().__init__(path, options)
        self._meetings = Meetings()
        self._merged: Timeline | None = None
        self._merged_path: Path | None = None
        self._meet_if_possible()

    @property
    def path(self) -> Path | None:
        return self._merged_path or super().path

    def timeline(self) -> Timeline:
        return self._merged or super().timeline()

    def on_step(self) -> None:
        super().on_step()
        self._meet_if_possible()  # the process group may have been made since the recording began

    def _meet_if_possible(self) -> None:
        if not self._meetings.connected and self._meetings.connect():
            self.rank = identity.this_rank()
            self._meetings.first(self.rank)

    def _after_last_save(self, seconds: float) -> str:
        if (self.rank.world_size or 1) == 1 or self.context.dying:
            return super()._after_last_save(seconds)
        self._meetings.connect()
        with tempfile.TemporaryDirectory(prefix="kprof-") as folder:
            received: list[Path] = []

            def exchange(other: int) -> None:
                if self.rank.number:
                    self._store_fit()
                    encoded = b"".join(writer.encode(self.output.timeline(), Written()))
                    self._meetings.send(self.rank.number, encoded)
                    return
                path = Path(folder) / f"rank{other}.pftrace"
                path.write_bytes(self._meetings.receive(other))
                received.append(path)

            # The others have about as much to save as this rank had.
            absent = self._meetings.last(self.rank, 3 * seconds, self.failing, exchange)
            self.context.ledger.add(Reason.RANK_MISSING, len(absent), detail=listing(spell_runs(absent)))
            self._store_fit()
            if absent:
                say(f"no answer from rank {listing(spell_runs(absent))}; each rank that is left keeps its own file")
            return super()._after_last_save(seconds) if self.rank.number else self._merge(received)

    def _store_fit(self) -> None:
        self.rank = replace(self.rank, measured=self._meetings.fit())
        with contextlib.suppress(TraceError):  # the trace itself is saved, and merges without the fit
            self.output.amend(self.header(), self.target())

    def _merge(self, received: list[Path]) -> str:
        merged = merging.merge([self.output.timeline(), *received])
        self._merged = merged
        written, path = Written(), self.given_path
        if path is None:
            for _, part in merged.load():
                written.count(part)
        else:
            path = path.with_name(path.name.replace("{rank}", "all"))
            written = writers.save(merged, self.folder / path)
            self._merged_path = path
        return written.describe(path, merged.notes)
