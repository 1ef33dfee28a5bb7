"""`kprof convert`: time, memory and file size."""

from __future__ import annotations

import gzip
import importlib.util
import json
import sys
from pathlib import Path

import numpy as np

from benchmarks import inputs
from benchmarks.measure import KPROF, Run, Setup, medians, python, ratios, report, require, run
from kprof_trace.api import loading
from kprof_trace.model.fields import Mark

_JSON_LOAD = "import json, os, sys; document = json.load(open(sys.argv[1], 'rb')); os._exit(0)"
_SIMDJSON = "import os, simdjson, sys; document = simdjson.Parser().load(sys.argv[1]); os._exit(0)"


def _convert(source: inputs.Input) -> Run:
    return run(KPROF, "convert", source.path, "-o", source.path.with_suffix(".pftrace"))


def _check(source: inputs.Input) -> None:
    """Check that the file has every slice of its source, with as many arguments."""
    counts = []
    for path in (source.path, source.path.with_suffix(".pftrace")):
        ((_, part),) = loading.read(path).load()
        rows = np.flatnonzero(~part.events.instant)
        rows = rows[~part.arg(Mark.DERIVED, rows).present]
        require(len(rows) == source.slices, f"{path} has {len(rows)} slices of {source.slices}")
        pieces = np.array_split(part.events.args[rows], 16)
        counts.append((sum(len(part.pool.entries(handles)[0]) for handles in pieces), len(part.arrows)))
    require(counts[0] == counts[1], f"arguments and arrows: {counts}")


def _report_memory(work: str, source: inputs.Input, runs: list[Run]) -> None:
    size = source.path.stat().st_size
    report(
        f"{work}: peak MB",
        [r.peak_bytes / 1e6 for r in runs],
        150 + 0.6 * size / 1e6,
        detail=f"{size / 1e6:.0f} MB of JSON",
    )


def million(setup: Setup) -> None:
    """A million events against json.load and pysimdjson, which are not charged for freeing their objects."""
    for trace in setup.traces:
        source = inputs.repeat(trace, setup.folder / "million.json", events=10**6)
        peers = [_JSON_LOAD, *([_SIMDJSON] if importlib.util.find_spec("simdjson") else ())]
        turns = [[_convert(source), *(python(peer, source.path) for peer in peers)] for _ in range(setup.repeats)]
        _check(source)
        ours, theirs = ([turn[side].cpu for turn in turns] for side in (0, 1))
        work = f"convert 1M of {trace.name.partition('.')[0]}"
        report(f"{work}: CPU / json.load", ratios(ours, theirs), detail=medians(ours, theirs))
        if _SIMDJSON in peers:
            ours, theirs = ([turn[side].wall for turn in turns] for side in (0, 2))
            report(f"{work}: wall / pysimdjson", ratios(ours, theirs), 1, detail=medians(ours, theirs))
        _report_memory(work, source, [turn[0] for turn in turns])


def scale(setup: Setup) -> None:
    """Ten million events, at least 2 GB, against one million."""
    small = inputs.repeat(setup.traces[0], setup.folder / "million.json", events=10**6)
    large = inputs.repeat(setup.traces[0], setup.folder / "large.json", events=10 * small.events, size=2 * 10**9)
    pairs = [(_convert(large), _convert(small)) for _ in range(min(setup.repeats, 3))]
    _check(large)
    ours, base = ([pair[side].cpu for pair in pairs] for side in (0, 1))
    growth = [ratio * 10 * small.events / large.events for ratio in ratios(ours, base)]
    report("convert 10M: CPU / that of 1M", growth, 11, detail=medians(ours, base))
    _report_memory("convert 10M", large, [pair[0] for pair in pairs])
    large.path.unlink()


def memory(setup: Setup) -> None:
    """Peak memory against the size of the JSON, at 2 GB."""
    for trace in setup.traces:
        source = inputs.repeat(trace, setup.folder / "large.json", size=2 * 10**9)
        peak, size = _convert(source).peak_bytes / 1e6, source.path.stat().st_size / 1e6
        _check(source)
        work = f"convert 2 GB of {trace.name.partition('.')[0]}: peak / JSON"
        report(work, [peak / size], 0.25, detail=medians([peak], [size], "MB"))
        source.path.unlink()


def size(setup: Setup) -> None:
    """File size against gzip at level 6, on each real trace of 20,000 events or more."""
    for trace in setup.traces:
        text = inputs.read_text(trace)
        if len(json.loads(text)["traceEvents"]) >= 20_000:
            run(KPROF, "convert", trace, "-o", setup.folder / "size.pftrace")
            ours, theirs = (setup.folder / "size.pftrace").stat().st_size, len(gzip.compress(text.encode(), 6))
            detail = medians([ours / 1e6], [theirs / 1e6], "MB")
            report(
                f"size of {trace.name.partition('.')[0]}: gzip -6 / ours", [theirs / ours], at_least=1.3, detail=detail
            )


def builder(setup: Setup) -> None:
    """A converter written with the perfetto package's builder."""
    source = inputs.repeat(setup.traces[0], setup.folder / "builder.json", events=200_000)
    peer = sys.executable, Path(__file__).with_name("builder_peer.py"), source.path, setup.folder / "peer.pftrace"
    pairs = [(_convert(source), run(*peer)) for _ in range(setup.repeats)]
    _check(source)
    require(int(pairs[0][1].output) == source.slices, "the builder's slices")
    ours, theirs = ([pair[side].cpu for pair in pairs] for side in (0, 1))
    report("convert 200k: CPU / perfetto's builder", ratios(ours, theirs), detail=medians(ours, theirs))
