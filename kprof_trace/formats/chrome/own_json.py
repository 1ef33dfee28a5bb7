"""Restores a Chrome JSON file that we wrote, with its rows, ranks, steps and notes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from google.protobuf import json_format

from kprof_trace.formats.chrome.scan import Flag, Records, Scan
from kprof_trace.formats.input_file import Source
from kprof_trace.formats.schema import header
from kprof_trace.formats.schema import kprof_trace_pb2 as pb
from kprof_trace.model import args
from kprof_trace.model.columns import Column
from kprof_trace.model.part import LINK_ID_LIMIT, Arrows, Events, Links, Part, Samples
from kprof_trace.model.timeline import Timeline, held


def restore(scanned: Scan, source: Source) -> Timeline | None:
    """Return None if the file was edited or damaged since: it is then read like any other."""
    try:
        return _restore(scanned)
    except header.NewerFormatError as error:
        raise source.error(error) from None
    except (ValueError, LookupError, TypeError, json_format.Error):
        return None


def _restore(scanned: Scan) -> Timeline:
    ours = args.parse_json(scanned.members[header.JSON_KEY])
    timeline = header.decode(json_format.ParseDict(ours["header"], pb.Header(), ignore_unknown_fields=True))
    records, base = scanned.records, scanned.base_time()
    timed = ~records.in_phases("M")
    _require(not scanned.ledger.freeze() and base is not None and records.in_phases("XisfCM").all())
    _require(not (timed & records.has(Flag.NO_TIME)).any())
    _require(not (records.in_phases("X") & records.has(Flag.NO_DURATION)).any())

    events = _in_file_order(scanned.complete, records.take(records.in_phases("Xi")))
    arrows, links = _arrows(scanned, records.take(records.in_phases("sf")), events)
    counters = records.take(records.in_phases("C"))
    values = args.read(scanned.pool, counters.args, "value").numbers()
    whole = Part(scanned.pool, (), events, arrows, links, Samples.of(counters.time, counters.thread, values))
    whole = whole.retimed(lambda times: times + base)
    _require(np.isfinite(values).all() and (whole.span() or (0, 0))[0] >= 0)

    ranks, found = [], 0
    for rank, entry in zip(timeline.ranks, ours["ranks"], strict=True):
        tracks, lanes, steps = header.decode_part(json_format.ParseDict(entry, pb.PartHeader(), True))
        numbers = np.array([lanes.get(int(tid or 0), -1) for _, tid in scanned.threads])
        part = whole.take(np.flatnonzero(numbers[events.track] >= 0))
        samples = part.samples.take(numbers[part.samples.track] >= 0)
        part = replace(
            part,
            tracks=tracks,
            steps=steps,
            events=replace(part.events, track=numbers[part.events.track].astype(np.uint32)),
            samples=replace(samples, track=numbers[samples.track].astype(np.uint32)),
        )
        found += len(part.events) + len(samples)
        ranks.append(replace(rank, parts=(held(part),)))
    _require(found == len(events) + len(counters))
    return replace(timeline, ranks=tuple(ranks))


def _in_file_order(complete: Events, others: Records) -> Events:
    instant = others.in_phases("i")
    events = Events.concat([complete, others.as_events(others.time + others.value * ~instant, instant)])
    return events.take(
        np.insert(np.arange(len(complete)), others.preceding.astype(int), np.arange(len(complete), len(events)))
    )


def _arrows(scanned: Scan, flows: Records, events: Events) -> tuple[Arrows, Links]:
    """Each flow event names its slice by number, and an arrow's two events are neighbours."""
    rows = args.read(scanned.pool, flows.args, "slice").integers()
    _require(((rows >= 0) & (events.track[rows] == flows.thread) & (events.start[rows] == flows.time)).all())
    outgoing, local = flows.in_phases("s"), flows.value >= LINK_ID_LIMIT
    _require(np.array_equal(flows.value[local & outgoing], flows.value[local & ~outgoing]))
    links = Links.of(rows[~local], flows.value[~local], outgoing[~local])
    return Arrows.of(rows[local & outgoing], rows[local & ~outgoing]), links


def _require(condition: bool | np.bool_ | Column) -> None:
    if not condition:
        raise ValueError("not as we wrote it")
