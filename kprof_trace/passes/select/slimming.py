"""Makes a part lighter to load and to look at, keeping all its events."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from kprof_trace.model import args
from kprof_trace.model.columns import distinct
from kprof_trace.model.kinds import FULL_NAME, MARKS, Kind
from kprof_trace.model.notes import Ledger
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.tracks import Role
from kprof_trace.text import short_kernel_name

_SPARSE_SHARE = 0.05  # a stream with less of its device's events than this is packed


def slim(part: Part, drop_args: bool, short_names: bool, pack_streams: bool, ledger: Ledger) -> Part:
    for wanted, change in ((drop_args, _drop_args), (short_names, _shorten_names), (pack_streams, _pack_streams)):
        if wanted:
            part = change(part, ledger)
    return part


def _drop_args(part: Part, ledger: Ledger) -> Part:
    """Our marks stay: without them a repair would pass for a measurement."""
    handles = part.events.args
    ledger.add(Reason.ARGUMENTS_DROPPED, int(np.count_nonzero(handles)))
    marks = {key: args.read(part.pool, handles, key) for key in MARKS}
    kept = args.with_args(part.pool, np.zeros_like(handles), marks)
    return part.with_same_kinds(events=replace(part.events, args=kept))


def _shorten_names(part: Part, ledger: Ledger) -> Part:
    rows = part.rows(Kind.KERNEL)
    full = part.events.name[rows]
    short = part.map_texts(full, lambda name: part.pool.intern(short_kernel_name(name)), np.uint32)
    names = part.events.name.copy()
    names[rows] = short
    ledger.add(Reason.NAMES_SHORTENED, int((short != full).sum()))
    part = part.with_args(rows, {FULL_NAME: args.Arg.of(full, short != full, args.TEXT)})
    return part.with_same_kinds(events=replace(part.events, name=names))


def _pack_streams(part: Part, ledger: Ledger) -> Part:
    """Join each device's sparse streams into one row. The writer spreads it over as few lanes as it needs."""
    sizes = np.bincount(part.events.track, minlength=len(part.tracks))
    rows = [index for index in distinct(part.events.track) if part.tracks[index].on_device]
    totals: Counter[str] = Counter()
    for index in rows:
        totals[part.tracks[index].group] += sizes[index]
    sparse: dict[tuple[str, Role], list[int]] = {}
    for index in rows:
        track = part.tracks[index]
        if sizes[index] < _SPARSE_SHARE * totals[track.group]:
            sparse.setdefault((track.group, track.role), []).append(index)
    packed = [index for indices in sparse.values() if len(indices) > 1 for index in indices]
    ledger.add(Reason.STREAMS_PACKED, sum(part.tracks[index].role == Role.STREAM for index in packed))

    moved = np.flatnonzero(np.isin(part.events.track, packed))
    origin = part.map_tracks(lambda track: part.pool.intern(track.name), np.int64)[part.events.track[moved]]
    part = part.with_args(moved, {"stream": args.Arg.of(origin, ~part.arg("stream", moved).present, args.TEXT)})
    tracks = list(part.tracks)
    for index in packed:
        role = tracks[index].role
        tracks[index] = tracks[index]._replace(name="other streams" + (role != Role.STREAM) * f" · {role}")
    return part.retracked(tracks)
