"""Reads Chrome's JSON trace format, of which Kineto's is a dialect."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from kprof_trace.formats.chrome import counters, flows, slices
from kprof_trace.formats.chrome.scan import Flag, Records, Scan, scan
from kprof_trace.formats.chrome.tracks import Placer
from kprof_trace.formats.input_file import Source
from kprof_trace.formats.kineto import dialect
from kprof_trace.formats.schema import header
from kprof_trace.model.arrows import with_arrows
from kprof_trace.model.columns import distinct
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Events, Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.timeline import Rank, Timeline, single_part
from kprof_trace.passes import enrich
from kprof_trace.text import listing

_KNOWN_PHASES = slices.PHASES + flows.PHASES + "CM"
_YEAR_2001, _TIME_LIMIT = 10**18, 2**62


def read(source: Source) -> Timeline:
    scanned = scan(source)
    if not len(scanned.complete) and not scanned.records.in_phases(_KNOWN_PHASES).any():
        causes = [note.message for note in scanned.ledger.freeze() if note.severity == "loss"]
        raise source.error("has no trace events" + "".join(f" ({cause})" for cause in causes[:1]))
    if header.JSON_KEY in scanned.members:
        from kprof_trace.formats.chrome import own_json

        if restored := own_json.restore(scanned, source):
            return restored
    ledger = scanned.ledger
    rank, part = interpret(scanned)
    if dialect.lists_gpus(scanned) and not len(part.rows(Kind.WORK | Kind.RUNTIME)):
        ledger.add(Reason.NO_DEVICE_RECORDS, detail="the machine has GPUs")
    del scanned  # its columns are as large as the part's
    if rank.producer == "kineto":
        part = enrich.enrich(part, ledger)
    clock = "unix" if (part.span() or (0, 0))[0] >= _YEAR_2001 else "local"
    return single_part(rank, part, clock, ledger)


def interpret(scanned: Scan, thread_names: Mapping[str, str] | None = None) -> tuple[Rank, Part]:
    """Turn scanned events into a part, using them up. `thread_names`, by tid, replace the file's."""
    pool = scanned.pool
    is_kineto = dialect.recognise(scanned)
    if is_kineto:
        dialect.normalise(scanned)
    records = _drawable(scanned)
    placer = Placer(scanned, records.take(records.in_phases("M")), is_kineto, thread_names or {})
    timed = ~records.in_phases("M")
    scanned.note(Reason.UNTIMED_EVENT, records.take(timed & records.has(Flag.NO_TIME)))
    timed &= ~records.has(Flag.NO_TIME)

    def in_phases(phases: str) -> Records:
        return records.take(timed & records.in_phases(phases))

    last = max(
        int(scanned.complete.end.max(initial=-_TIME_LIMIT)), int(records.time.max(where=timed, initial=-_TIME_LIMIT))
    )
    on_threads, on_processes = slices.build(scanned, in_phases(slices.PHASES), last)
    part = Part(pool, events=Events.concat([scanned.complete, on_threads, on_processes]))
    scanned.complete = Events.of()
    thread_rows = len(part.events) - len(on_processes)

    arrows = flows.build(scanned, in_phases(flows.PHASES), part, thread_rows)
    part = placer.place(part, thread_rows)
    part = counters.add(scanned, in_phases("C"), part, placer)
    if is_kineto:
        part = dialect.add_steps(dialect.add_memory_counters(part, placer))
    part = with_arrows(part, arrows, scanned.ledger)
    part = _with_base_time(part, scanned)
    return dialect.describe_rank(scanned, part, "kineto" if is_kineto else "chrome"), part


def _drawable(scanned: Scan) -> Records:
    """Count the records that are not events, or of phases that we do not draw, and return the rest."""
    records = scanned.records
    known = records.in_phases(_KNOWN_PHASES)
    if known.all():
        return records
    scanned.note(Reason.NOT_AN_EVENT, records.take(records.phase == 0), "")
    others = records.take(~known & (records.phase != 0))
    scanned.note(Reason.UNSUPPORTED_PHASE, others, "phases " + listing(map(chr, distinct(others.phase))))
    return records.take(known)


def _with_base_time(part: Part, scanned: Scan) -> Part:
    base = scanned.base_time()
    if base is None or (base and base + (part.span() or (0, 0))[1] >= _TIME_LIMIT):
        scanned.ledger.add(Reason.BAD_BASE_TIME)
        return part
    # In place: nothing else holds these columns yet.
    return part.retimed(lambda times: np.add(times, base, out=times if times.flags.writeable else None))
