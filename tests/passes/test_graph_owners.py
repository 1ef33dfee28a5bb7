"""Replays take their operators from a capture, and keep none where the match is in doubt."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kprof_trace as kp
from tests.passes.servers import Server, layer, summary
from tests.support import Seen, kprof, public, reasons, rows, write

OPERATORS = [name for name, *_ in layer(1)]


def owners(trace):
    return [(row["operator"] or None, row["flops"]) for row in rows(trace.table("kernels"))]


def expected(tokens, width=4096):
    return list(zip(OPERATORS, [None, tokens and 2 * tokens * 4096 * width, None, None], strict=True))


def doubt(trace):
    return "; ".join(note.detail for note in trace.notes if note.reason == "graph_in_doubt")


def test_a_capture_in_the_same_trace_shows_in_tables_and_on_the_timeline_and_survives_filters(tmp_path):
    trace = kp.load(Server().capture(layer(32)).replay(layer(32)).replay(layer(32)).save(tmp_path / "in.json"))
    assert owners(trace) == 2 * expected(32) and not doubt(trace)
    seen = Seen(trace.save(tmp_path / "out.pftrace"))
    drawn = [one for one in seen.slices if one.category == "graph_operator"]
    assert [(one.name, one.parent, one.dur) for one in drawn[:2]] == [
        (OPERATORS[0], "CUDA graph", 10_000),
        ("aten::mm", "CUDA graph", 50_000),
    ]
    arguments = seen.named("sm90_xmma_gemm_bf16")[0].args
    assert (arguments["owning operator"], json.loads(arguments["Input Dims"])) == (
        "aten::mm",
        [[32, 4096], [4096, 4096]],
    )
    for flags in ([], ["--categories", "kernel", "--drop-args"]):
        kprof("convert", tmp_path / "out.pftrace", "-o", tmp_path / "copy.json", *flags)
        top = summary(tmp_path / "copy.json", by="shape")["groups"][0]
        assert (top["name"], top["calls"], top["total_ns"]) == (
            "aten::mm(bfloat16[32,4096], bfloat16[4096,4096])",
            2,
            100_000,
        )


@pytest.mark.parametrize("given_as", ["file", "folder", "both", "converted", "beside"])
def test_a_capture_in_another_file_is_no_rank_and_no_device(tmp_path, given_as):
    run = Server().decode(32, layer(32)).save(tmp_path / "run.json")
    folder = tmp_path if given_as in ("converted", "beside") else tmp_path / "capture_traces"
    capture = (
        Server().batch("warm-up", eager=layer(32)).capture(layer(32), label="capture_32_FULL").save(folder / "c.json")
    )
    if given_as == "converted":
        run, capture = (kp.load(path).save(path.with_suffix(".pftrace")) for path in (run, capture))
    inputs = {"file": [run], "folder": [tmp_path], "beside": [tmp_path]}.get(given_as, [capture, run])
    report = json.loads(kprof("summary", *inputs, "--by", "operator", "--json").stdout)
    assert sorted(row["name"] for row in report["groups"]) == sorted(OPERATORS)
    assert len(report["devices"]) == 1 and report["totals"]["total_ns"] == 100_000
    assert [note["count"] for note in report["notes"] if note["reason"] == "captures_joined"] == [1]
    assert "runs" not in json.loads(kprof("explain", *inputs, "--json").stdout)
    if len(inputs) == 1:
        compared = json.loads(kprof("compare", *inputs, *inputs, "--json").stdout)
        assert compared["runs"] == [1, 1] and sorted(row["name"] for row in compared["operators"]) == sorted(OPERATORS)


def test_each_rank_takes_its_own_capture_and_a_broken_file_is_named(tmp_path):
    for rank, width in enumerate((1024, 2048)):
        Server().replay(layer(8)).save(tmp_path / f"r{rank}.json", distributedInfo={"rank": rank, "world_size": 2})
        Server().capture(layer(8, width)).save(tmp_path / "capture_traces" / f"graph_capture_rank_{rank}.json")
    write(tmp_path / "capture_traces" / "graph_capture_rank_0.1.json.gz", b"\x1f\x8b")
    write(tmp_path / "capture_traces" / "execution_details.json", '[{"file": "x", "batch_size": 8, "mode": "FULL"}]')
    trace = kp.merge([tmp_path])
    assert owners(trace) == expected(8, 1024) + expected(8, 2048)
    assert ["graph_capture_rank_0.1" in note.detail for note in trace.notes if note.reason == "capture_unreadable"] == [
        True
    ]


@settings(max_examples=25)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=4), st.permutations([1, 2, 4, 8, 16, 32, 64]))
def test_a_batch_takes_the_smallest_capture_that_holds_it(tmp_path_factory, batches, sizes):
    server = Server()
    for size in sizes:
        server.capture(layer(size), label=f"capture_{size}_FULL")
    for tokens in batches:
        server.decode(tokens, layer(tokens))
    trace = kp.load(server.save(tmp_path_factory.mktemp("sizes") / "in.json"))
    padded = [min((size for size in sizes if size >= tokens), default=None) for tokens in batches]
    assert owners(trace) == [pair for size in padded for pair in expected(size)]
    assert bool(doubt(trace)) == (None in padded)


def test_the_pieces_of_a_model_are_replayed_in_the_order_of_their_captures(tmp_path):
    server, widths = Server(), (512, 2048, 1024)
    for size in (16, 8):
        server.capture(*(layer(size, width) for width in widths), label=f"capture_{size}_PIECEWISE")
    trace = kp.load(server.decode(5, *[layer(8)] * 3).decode(16, *[layer(16)] * 3).save(tmp_path / "in.json"))
    assert owners(trace) == [pair for size in (8, 16) for width in widths for pair in expected(size, width)]


def test_like_captures_are_told_apart_only_by_when_their_graphs_first_ran(tmp_path):
    first, second = {"graph id": 2}, {"graph id": 4}
    server = Server().capture(layer(8)).replay(layer(8), **first).capture(layer(16)).replay(layer(8), **second)
    assert owners(kp.load(server.replay(layer(8), **first).save(tmp_path / "in.json"))) == expected(8) + expected(
        16
    ) + expected(8)
    # Either of these graphs may be from before the trace.
    server = Server().capture(layer(8), layer(16)).replay(layer(8), **first).replay(layer(8), **second)
    trace = kp.load(server.save(tmp_path / "in.json"))
    assert owners(trace) == 2 * expected(None) and "2 captures of different shapes" in doubt(trace)
    server = Server().capture(layer(8)).replay(layer(8), **first).replay(layer(8), **second)
    trace = kp.load(server.save(tmp_path / "in.json"))
    assert owners(trace) == 2 * expected(None) and "several graphs fit" in doubt(trace)


def test_the_eager_warm_up_shows_which_grids_a_capture_has(tmp_path):
    server = Server()
    for tokens in (8, 16):
        server.batch("warm-up", eager=layer(tokens))
        for event in server.events:
            event["args"].setdefault("grid" if event["cat"] == "kernel" else "unused", [tokens, 1, 1])
    server.capture(layer(8), layer(16)).replay(layer(16), grid=[16, 1, 1]).replay(layer(4), grid=[4, 1, 1])
    trace = kp.load(server.save(tmp_path / "in.json"))
    assert owners(trace)[8:] == expected(16) + [(None, None)] * 4 and "outside the graph" in doubt(trace)


def test_a_graph_holds_the_largest_batch_that_it_ran(tmp_path):
    server = Server().capture(layer(8), label="capture_8_FULL").capture(layer(64), label="capture_64_FULL")
    for event in server.decode(3, layer(64)).decode(60, layer(64)).events:
        event["args"]["graph id"] = 6
    assert owners(kp.load(server.save(tmp_path / "in.json"))) == 2 * expected(64)


@pytest.mark.parametrize(
    ("captured", "named", "why"),
    [
        ([layer(8)[:3]], False, "it has 4 nodes, and the nearest capture 3"),
        (
            [[layer(8)[index] for index in (1, 0, 2, 3)]],
            False,
            "entry 2 is sm90_xmma_gemm_bf16, where the capture has lib::rms_norm",
        ),
        ([[*layer(8)[:3], ("lib::attention", [], "other_attention", 1)]], True, "entry 4 is paged_attention_kernel"),
        ([layer(8), [("lib::layer_norm", [], "", 1), *layer(8)[1:]]], False, "2 captures of different operators"),
    ],
)
def test_a_doubtful_graph_has_no_owners_and_a_note_says_why(tmp_path, captured, named, why):
    trace = kp.load(Server().capture(*captured, named=named).replay(layer(8)).save(tmp_path / "in.json"))
    assert owners(trace) == [(None, None)] * 4 and why in doubt(trace)


def test_a_graph_from_before_the_trace_does_not_take_a_later_capture(tmp_path):
    old = {"graph id": 1}
    trace = kp.load(
        Server().replay(layer(8), **old).capture(layer(16)).replay(layer(8), **old).save(tmp_path / "in.json")
    )
    assert owners(trace) == [(None, None)] * 8 and reasons(trace)["graph_in_doubt"] == 2


@pytest.mark.parametrize(("has_ids", "named"), [(True, False), (False, True), (False, False)])
def test_branches_that_overtake_each_other_need_node_ids_or_names(tmp_path, has_ids, named):
    nodes = [layer(8, 512)[1], layer(8)[0], layer(8, 1024)[1]]
    server = Server().capture(nodes, named=named, forks=True)
    number = server.call("cudaGraphLaunch")
    for index, stream in ((2, 9), (0, 7), (1, 7)):
        server.run(
            nodes[index][2], 10, number, stream=stream, **{"graph node id": (3 << 32) + index} if has_ids else {}
        )
    trace = kp.load(server.save(tmp_path / "in.json"))
    if has_ids:
        assert owners(trace) == [expected(8, 1024)[1], expected(8, 512)[1], expected(8)[0]] and not doubt(trace)
    else:
        assert owners(trace) == ([("aten::mm", None)] * 2 + [expected(8)[0]] if named else [(None, None)] * 3)
        assert "several streams" in doubt(trace)


def test_every_kernel_of_vllms_graph_has_its_operator():
    paths = public("real/tracelens/vllm_decode_graph.json.gz"), public("../cases/public/vllm_decode_capture.json.gz")
    report = summary(*paths, by="operator")
    times = {row["name"]: row["total_ns"] / 1000 for row in report["groups"]}
    assert report["grouping"]["unowned_ns"] == 0
    assert [times["vllm::moe_forward"], times["vllm::unified_attention_with_output"]] == pytest.approx(
        [7172, 724], abs=1
    )
    # This kernel looks up 32 rows of a table of 1.2 GB.
    assert [row["bytes"] for row in report["groups"] if row["name"] == "triton_poi_fused_0"] == [None]
    # The experts' weights are in no shape, so a share of the bandwidth would be far too low.
    (decode,) = report["phases"]
    assert (round(decode["tokens_per_s"]), decode["weight_bytes"], decode["limit"]) == (2979, None, None)
