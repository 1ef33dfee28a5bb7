"""Turns the counter events of a Chrome trace into samples. Each argument is a series."""

from __future__ import annotations

import numpy as np

from kprof_trace.formats.chrome.scan import Flag, Records, Scan
from kprof_trace.formats.chrome.tracks import Placer
from kprof_trace.model import args
from kprof_trace.model.columns import group_ids
from kprof_trace.model.part import Part, Samples
from kprof_trace.model.reasons import Reason


def add(scanned: Scan, counters: Records, part: Part, placer: Placer) -> Part:
    if not len(counters):
        return part
    pool = scanned.pool
    rows, keys, types, raw = pool.entries(counters.args)
    values = args.Arg(types, raw).numbers()
    quoted = types == args.TEXT
    values[quoted] = part.map_texts(raw[quoted], _number, float)
    usable = np.isfinite(values)
    complete = np.bincount(rows, minlength=len(counters)) > 0
    complete[rows[~usable]] = False
    scanned.note(Reason.COUNTER_NOT_NUMERIC, counters.take(~complete))

    samples, keys = counters.take(rows[usable]), keys[usable]
    series, firsts = group_ids(samples.thread, samples.name, samples.value, keys)
    tracks = []
    for row in firsts.tolist():
        words = [pool.text(samples.name[row])]
        if samples.flags[row] & Flag.HAS_ID:
            words.append(
                pool.text(samples.value[row]) if samples.flags[row] & Flag.TEXT_ID else str(samples.value[row])
            )
        if (key := pool.text(keys[row])) not in ("value", words[0]):
            words.append(key)
        tracks.append(placer.counter(samples.thread[row], " ".join(filter(None, words)) or "counter"))
    added = Samples.of(samples.time, np.array(tracks, np.uint32)[series], values[usable])
    return part.with_same_kinds(tracks=placer.tracks.freeze(), samples=Samples.concat([part.samples, added]))


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return np.nan
