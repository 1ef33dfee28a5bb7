"""`kprof summary`, and the bytes and FLOPs behind it."""

import csv
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

import kprof_trace as kp
from tests.support import Seen, converted, kernel, kprof, launch, public, rows, span, step, write

TIMES = ("span_ns", "busy_ns", "compute_ns", "comm_ns", "overlap_ns")


def summary(tmp_path, events, **options):
    return kp.summarize(write(tmp_path / "in.json", events), **options).to_dict()


def by_name(table):
    return {row["name"]: row for row in table}


def operator(name, ts, dur, dims, dtype="float", **args):
    return span(name, ts, dur, **{"Input Dims": dims, "Input type": [dtype if d else "Scalar" for d in dims]}, **args)


def test_device_figures_equal_the_published_ones():
    with public("real/DEVICE_TIME.tsv").open() as file:
        expected = {row["file"]: [int(row[key]) for key in TIMES] for row in csv.DictReader(file, delimiter="\t")}
    found = {name: kp.summarize(public(f"real/{name}")).to_dict()["devices"] for name in expected}
    assert {name: [device[key] for device in devices for key in TIMES] for name, devices in found.items()} == expected


def test_communication_need_not_say_nccl():
    kernels = kp.summarize(public("real/tracelens/b200_eager.json.gz"), filter="multimem_all_reduce").to_dict()[
        "kernels"
    ]
    assert [(row["kind"], row["calls"], round(row["total_ns"], -4)) for row in kernels] == [
        ("communication", 73, 2_120_000)
    ]


def test_a_merged_file_gives_the_same_figures_as_its_inputs(tmp_path):
    folder = public("real/param/dlrm_8rank")
    merged = kp.summarize(kp.merge(folder).save(tmp_path / "all.pftrace")).to_dict()
    assert merged == kp.summarize(folder).to_dict()
    assert merged["devices"] == [kp.summarize(path).to_dict()["devices"][0] for path in sorted(folder.iterdir())]
    assert (merged["stragglers"][0]["rank"], merged["stragglers"][0]["doing"][:21]) == (7, "enumerate(DataLoader)")


@given(
    st.lists(
        st.tuples(st.sampled_from(["gemm", "ncclKernel", "copy"]), st.integers(1, 30), st.integers(0, 9)), min_size=1
    )
)
def test_device_times_are_unions(tmp_path, drawn):
    events = [kernel(name, ts, dur, cat="gpu_memcpy" if name == "copy" else "kernel") for name, ts, dur in drawn]
    compute, comm, copy = (
        {t for n, ts, dur in drawn if n == name for t in range(ts, ts + dur)} for name in ("gemm", "ncclKernel", "copy")
    )
    length = max(ts + dur for _, ts, dur in drawn) - min(ts for _, ts, _ in drawn)
    (device,) = summary(tmp_path, events)["devices"]
    expected = [length, len(compute | comm | copy), len(compute), len(comm), len(compute & comm)]
    assert [device[key] for key in TIMES] == [1000 * time for time in expected]
    assert device["idle_ns"] == device["span_ns"] - device["busy_ns"]


def test_communication_is_known_by_arguments_then_by_names(tmp_path):
    events = [
        kernel("opaque", 1, 1, **{"Collective name": "allreduce"}),
        kernel("my_ring", 3, 1),
        kernel("sum<cub::AllReduce>", 5, 1),
    ]
    kinds = [
        {row["name"] for row in summary(tmp_path, events, **o)["kernels"] if row["kind"] == "communication"}
        for o in ({}, {"comm": ["ring$"]})
    ]
    assert kinds == [{"opaque"}, {"opaque", "my_ring"}]


def test_an_operators_work_is_counted_once_and_marked_as_an_estimate(tmp_path):
    events = [operator("aten::matmul", 1, 50, [[8, 16], [16, 4]]), operator("aten::mm", 2, 40, [[8, 16], [16, 4]])]
    events += [launch(5, 1), launch(10, 2), kernel("gemm", 100, 10, 1), kernel("split_k", 110, 2, 2)]
    events += [span("aten::mystery", 60, 9), launch(61, 3), kernel("unknown", 120, 1, 3)]
    seen, _ = converted(tmp_path, events)
    size = 4 * (8 * 16 + 16 * 4 + 8 * 4)
    assert seen.one("gemm").args == {
        "correlation": 1,
        "bytes": size - size // 6,
        "flops": 854,
        "kprof_estimated": "its share, by time, of its operator's",
    }
    assert seen.counters["GPU 0", "GB/s of known bytes"] == [(100_000, 0.0747), (110_000, 0.0745), (112_000, 0)]
    found = kp.summarize(tmp_path / "out.pftrace").to_dict()
    assert [(row["name"], row["bytes"], row["flops"]) for row in found["kernels"]] == [
        ("gemm", size - size // 6, 854),
        ("split_k", size // 6, 170),
        ("unknown", None, None),
    ]
    assert found["totals"] == {"kernels": 3, "total_ns": 13_000, "bytes": size, "flops": 1024, "implausible": False}


def test_the_sources_own_figures_win_and_a_partial_total_is_null(tmp_path):
    events = [
        operator("triton_tem_0", 1, 9, [[4]], kernel_num_gb=0.5, kernel_flop=7),
        launch(2, 1),
        kernel("triton_tem_0", 20, 1, 1),
    ]
    assert [(row["bytes"], row["flops"]) for row in summary(tmp_path, events)["kernels"]] == [(500_000_000, 7)]
    (row,) = summary(tmp_path, [*events, kernel("triton_tem_0", 30, 1)])["kernels"]
    assert (row["bytes"], row["known_bytes"], row["bytes_per_s"]) == (None, 500_000_000, 5e14)


@pytest.mark.parametrize(
    ("name", "dims", "more", "elements"),
    [
        ("aten::add", [[8, 1], [4], []], {}, 8 + 4 + 32),
        ("aten::mul_", [[8], [8]], {}, 24),
        ("aten::relu", [[8]], {}, 16),
        ("aten::add", [[8, 4], [8, 4], []], {"Input Strides": [[4, 1], [0, 1], []]}, 32 + 4 + 32),
        ("aten::sum", [[8, 4], []], {}, 32),
        ("aten::mm", [[8, "odd"], [4]], {}, None),
        ("aten::embedding", [[50_000, 8], [2]], {}, 2 + 2 * 16),
    ],
)
def test_bytes_from_shapes(tmp_path, name, dims, more, elements):
    assert [row["bytes"] for row in summary(tmp_path, [operator(name, 1, 1, dims, **more)])["kernels"]] == [
        elements and 4 * elements
    ]


def test_long_kernels_far_from_the_peak_are_highlighted():
    device = kp.DeviceEvent("NPU", peak_bytes_per_s=1e9, peak_flops=1e12)
    runs = [("near", 1000, 900, 0), ("far", 1000, 100, 0), ("brief", 10, 1, 0), ("dense", 1000, 100, 800_000)]
    events = [kp.KernelEvent("NPU", name, 0, time, bytes=size, flops=flops) for name, time, size, flops in runs]
    found = by_name(kp.summarize(kp.Trace.from_events([device, *events])).to_dict()["kernels"])
    assert {name: (round(row["percent_of_peak"]), row["far_from_peak"]) for name, row in found.items()} == {
        "near": (90, False),
        "far": (10, True),
        "brief": (10, False),
        "dense": (80, False),
    }


def test_totals_by_step_and_graph_follow_the_launch(tmp_path):
    events = [step(3, 1, 100), step(4, 101, 100), span("## Call CompiledFxGraph abc ##", 10, 20, "user_annotation")]
    events += [
        launch(12, 1),
        kernel("a", 150, 10, 1),
        launch(110, 2, name="hipGraphLaunch"),
        kernel("b", 160, 5, 2),
        kernel("b", 170, 5, 2),
    ]
    found = summary(tmp_path, events)
    assert [(row["step"], row["kernels"], row["total_ns"]) for row in found["steps"]] == [
        (3, 1, 10_000),
        (4, 2, 10_000),
    ]
    assert sorted((row["name"], row["calls"], row["kernels"]) for row in found["graphs"]) == [
        ("CompiledFxGraph abc", 1, 1),
        ("HIP graph (2 entries)", 1, 2),
    ]


def test_a_garbage_collection_is_named_as_a_stragglers_cause(tmp_path):
    for rank in range(3):
        events, late = [], 400 * (rank == 2)
        for number, start in enumerate((1000, 2500, 4700)):
            events += [step(number, start, 900), span("forward", start, 100 + late, "user_annotation")]
            events += [span("garbage collection", start + 50, late, "python_gc")] * bool(late)
            events += [
                launch(start + 100 + late, number),
                kernel("ncclKernel_AllReduce", start + 110 + late, 450 - late, number),
            ]
        write(tmp_path / f"rank{rank}.json", events)
    (found,) = kp.summarize(tmp_path).to_dict()["stragglers"]
    assert (found["rank"], found["wait_ns_per_step"], found["collectives"]) == (2, 400_000, 3)
    assert (found["doing"], found["cause"], found["cause_ns"]) == (
        "garbage collection",
        "garbage collection",
        1_200_000,
    )


def test_the_terminal_report_fits_leads_with_kernels_and_ends_with_notes(tmp_path):
    events = [kernel("漢" * 200, 1, 50), kernel("\x1b[31m[bold]red", 60, 9), kernel("runaway", 70, 9e8), step(0, 1, 99)]
    text = kprof("summary", write(tmp_path / "in.json", events)).stdout
    assert max(map(cell_len, text.splitlines())) <= 100
    assert "\\x1b[31m[bold]red" in text and "\x1b" not in text
    assert [line for line in text.splitlines() if line.isalpha()] == ["Kernels", "Devices", "Steps", "Notes"]
    assert text.count("? an implausible duration is left out") == 3 and "implausible_duration" in text.split("Notes")[1]


def test_json_filter_and_pandas(tmp_path):
    copy = json.dumps(kernel("Memcpy DtoD", 9, 0, cat="gpu_memcpy", bytes=0, rate="@")).replace('"@"', "inf")
    source = write(tmp_path / "in.json", f"[{copy}, {json.dumps(kernel('gemm', 1, 2))}]")
    found = json.loads(kprof("summary", source, "--json", "--filter", "^Mem").stdout, parse_constant=pytest.fail)
    assert [(row["name"], row["bytes"], row["bytes_per_s"]) for row in found["kernels"]] == [("Memcpy DtoD", 0, None)]
    assert "no regular expression" in kprof("summary", source, "--filter", "(", status=2).stderr
    report = kp.summarize(source)
    assert list(pd.DataFrame(report.table("kernels")).total_ns) == [2000, 0]
    assert all(
        pd.DataFrame(report.table(name)).columns.size
        for name in ("devices", "graphs", "steps", "stragglers", "totals", "notes")
    )
    assert "<td" in report._repr_html_()


def test_an_imported_trace_gets_an_operator_log(tmp_path):
    events = [operator("aten::linear", 1, 50, [[8, 16], [4, 16]]), operator("aten::t", 2, 2, [[4, 16]])]
    events += [operator("aten::mm", 5, 40, [[8, 16], [16, 4]], "c10::Half"), launch(6, 1)]
    events.append(kernel("void blas::gemm<float>(int)", 100, 10, 1, grid=[2, 1, 1], block=[128, 1, 1]))
    text = kprof("summary", write(tmp_path / "in.json", events), "--ops").stdout
    assert text.split("Operators\n")[1].splitlines()[:3] == [
        "     #0     2 µs  aten::t(float32[4,16])",
        "     #1    40 µs  aten::mm(float16[8,16], float16[16,4])",
        "           10 µs    └ gemm  grid [2,1,1]  block [128,1,1]",
    ]
    assert rows(kp.summarize(tmp_path / "in.json", ops=True).table("ops"))[1]["outputs"] is None
    assert Seen(kp.load(tmp_path / "in.json").save(tmp_path / "out.pftrace")).arrow_names == [
        ("cudaLaunchKernel", "void blas::gemm<float>(int)")
    ]
