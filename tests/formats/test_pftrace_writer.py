"""Perfetto reads back exactly what we write."""

import zlib
from collections import Counter

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as perfetto

import kprof_trace as kp
from kprof_trace import _native
from kprof_trace.model.arrows import with_arrows
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.part import Part
from kprof_trace.model.tables import Arrows, Events
from kprof_trace.model.timeline import Rank, Timeline, held
from kprof_trace.model.tracks import Role, Track
from kprof_trace.passes.enrich import ensure_enriched
from tests.support import Seen, converted, kernel, launch, span, write

EPOCH = 1_719_853_884_000_000_000

# Few distinct times, so that slices often nest, cross, touch and coincide.
slices = st.tuples(st.integers(0, 2), st.integers(0, 8), st.sampled_from([0, 0, 1, 2, 3, 5, 8]), st.booleans())
scenes = st.lists(slices, min_size=1, max_size=14).flatmap(
    lambda drawn: st.tuples(st.just(drawn), st.lists(st.tuples(*[st.integers(0, len(drawn) - 1)] * 2), max_size=10))
)


@settings(max_examples=12, phases=[Phase.generate])  # shrinking would load a trace for every try
@given(st.lists(scenes, min_size=25, max_size=25))
def test_any_slices_and_arrows_come_back(tmp_path, drawn):
    ranks, spans, arrows = [], [], []
    for number, (scene, pairs) in enumerate(drawn):
        pool, names = _native.Pool(), [f"{number}.{index}" for index in range(len(scene))]
        track, start, length, instant = np.array(scene).T
        start, end = start + EPOCH, start + length + EPOCH
        events = Events.of(start, end, [pool.intern(name) for name in names], 0, track, 0, instant * (length == 0))
        # An arrow may lead to any slice that does not begin earlier; those of one instant must not form a cycle.
        pairs = [
            (a, b)
            for a, b in pairs
            if (a > b if start[a] == end[a] == start[b] == end[b] else a != b) and start[b] >= start[a]
        ]
        diagnostics = Diagnostics()
        part = Part(pool, tuple(Track("", f"row {index}", Role.THREAD) for index in range(3)), events)
        part = with_arrows(part, Arrows.of(*np.array(pairs, int).reshape(-1, 2).T), diagnostics)
        assert diagnostics.freeze() == ()
        ranks.append(Rank(number, parts=(held(ensure_enriched(part)),)))
        spans += [(name, start[i], length[i], f"row {track[i]}") for i, name in enumerate(names)]
        arrows += [(names[a], names[b]) for a, b in pairs]
    path = kp.Trace(Timeline(tuple(ranks), "unix").identified("random")).save(tmp_path / "random.pftrace")

    seen = Seen(path)
    assert Counter((s.name, s.ts, s.dur, s.row[-1]) for s in seen.slices) == Counter(spans)
    assert seen.arrow_names == sorted(arrows)
    assert kp.load(path).save(tmp_path / "again.pftrace").read_bytes() == path.read_bytes()
    assert (
        kp.load(kp.load(path).save(tmp_path / "a.json")).save(tmp_path / "b.pftrace").read_bytes() == path.read_bytes()
    )


def test_nesting_past_perfettos_limit_spills_to_another_lane(tmp_path):
    seen, _ = converted(tmp_path, [span(f"f{depth}", 1 + depth, 3000 - 2 * depth) for depth in range(1200)])
    assert seen.spans == sorted((f"f{depth}", 1000 + 1000 * depth, 3000_000 - 2000 * depth) for depth in range(1200))


def test_thousands_of_crossing_slices_keep_their_times(tmp_path):
    seen, _ = converted(tmp_path, [span("wait", 1 + index, 300) for index in range(2000)])
    assert seen.spans == [("wait", 1000 + 1000 * index, 300_000) for index in range(2000)]


def test_scalars_keep_their_types_and_lists_become_json_text(tmp_path):
    args = {"count": -3, "ratio": 2.0, "flag": True, "text": "[1, 2]", "dims": [[1, 2], []], "none": None}
    seen, notes = converted(tmp_path, [span("op", 1, 1, **args, huge=2**64 - 1, huger=2**70)])
    shown = seen.one("op").args
    assert {key: shown[key] for key in args} == args | {"dims": "[[1,2],[]]", "none": "null"}
    assert [type(shown[key]) for key in ("count", "ratio", "flag")] == [int, float, bool]
    assert kp.load(tmp_path / "out.pftrace").table("events")["args"][0] == args | {"huge": 2**64 - 1, "huger": 2**70}
    assert notes == {}


def test_nul_does_not_cut_a_name(tmp_path):
    seen, _ = converted(tmp_path, [span("a\0b", 1, 1)])
    assert seen.spans == [("a␀b", 1000, 1000)]
    assert list(kp.load(tmp_path / "out.pftrace").table("events")["name"]) == ["a\0b"]


def test_devices_sort_by_number_and_python_frames_have_their_own_row(tmp_path):
    events = [
        span("main.py(1): run", 1, 50, "python_function"),
        span("aten::mm", 2, 10),
        launch(3, 1),
        kernel("gemm", 20, 5, 1, device=10),
        kernel("other", 20, 5, device=2),
    ]
    properties = [{"id": 2, "name": "NVIDIA H100"}, {"id": 3, "name": "idle"}, {"id": 10, "name": ""}]
    write(tmp_path / "in.json", events, deviceProperties=properties, distributedInfo={"rank": 3})
    path = kp.load(tmp_path / "in.json").save(tmp_path / "out.pftrace")
    order = "select name from track where parent_id in (select id from track where parent_id is null)"
    seen = Seen(path, order + " order by extract_arg(source_arg_set_id, 'sibling_order_rank')")
    assert seen.one("other").row == ("", "GPU 02 · NVIDIA H100", "stream 7")
    assert [row["name"] for row in seen.answers[0] if "thread" in row["name"]] == ["thread 41", "thread 41 · Python"]
    assert seen.one("gemm").row[1] == "GPU 10"


@pytest.mark.parametrize(("base", "shown"), [(EPOCH, "2024-07-01T17:11:24.000001000"), (0, None)])
def test_only_unix_time_gets_a_wall_clock(tmp_path, base, shown):
    path = kp.load(write(tmp_path / "in.json", [span("op", 1, 1)], baseTimeNanoseconds=base)).save(
        tmp_path / "a.pftrace"
    )
    assert Seen(path, "select abs_time_str(ts) as time from slice").answers == [[{"time": shown}]]


def test_packets_are_compressed_interned_and_all_known_to_perfetto(tmp_path):
    counter = {"ph": "C", "name": "load", "pid": 41, "ts": 5, "args": {"a": 0.5, "b": 2}}
    events = [launch(1, 1), kernel("k", 9, 1, 1), counter]
    events += [span("aten::add", 10 + index, 1, dims=[[4, 4]], ratio=0.5) for index in range(20_000)]
    path = kp.load(write(tmp_path / "in.json", events)).save(tmp_path / "out.pftrace")
    chunks = [p.compressed_packets for p in perfetto.Trace.FromString(path.read_bytes()).packet if p.compressed_packets]
    raw = b"".join(map(zlib.decompress, chunks))
    assert len(chunks) > 1 and max(len(zlib.decompress(chunk)) for chunk in chunks) < 512_000
    assert raw.count(b"aten::add") == raw.count(b"[[4,4]]") == 1
    decoded = perfetto.Trace.FromString(raw)
    decoded.DiscardUnknownFields()
    assert decoded.ByteSize() == len(raw)
    slices = [packet for packet in decoded.packet if packet.track_event.debug_annotations]
    assert len(slices) >= 20_000 and max(packet.timestamp for packet in slices[2:]) <= 4000  # deltas


def test_a_failed_save_leaves_the_old_file_and_no_litter(tmp_path):
    def broken():
        raise OSError(28, "No space left on device")

    target = kp.load(write(tmp_path / "in.json", [span("old", 0, 1)])).save(tmp_path / "run.pftrace")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(kp.TraceError, match=r"run\.pftrace: cannot be written: No space"):
        kp.Trace(Timeline((Rank(parts=(broken,)),))).save(target)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
