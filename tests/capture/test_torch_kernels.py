"""Kernels, costs and the operator log of real torch models."""

import gc
import re
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import kprof_trace as kp
from tests.manual import assert_shown
from tests.support import ROOT, Seen, kprof, need, python, rows, run


def kernels(recording):
    return {row["name"]: row for row in kp.summarize(recording.trace).to_dict()["kernels"]}


def transformer():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)
    return model, torch.randn(3, 10, 32)


def convolutional():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 6, (3, 2), dilation=2, bias=False),
        nn.ConvTranspose2d(6, 4, 3, stride=2, output_padding=1),
        nn.Flatten(2),
        nn.Conv1d(4, 2, 5),
        nn.AdaptiveAvgPool1d(7),
        nn.Linear(7, 5),
    )
    return model, torch.randn(2, 3, 20, 20)


@pytest.mark.parametrize("build", [transformer, convolutional])
def test_flops_equal_torchs_own_count(build):
    model, x = build()
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    with kp.record() as recording:
        model(x).sum().backward()
    expected = {str(op).replace(".", "::"): flops for op, flops in counter.get_flop_counts()["Global"].items()}
    assert {name: row["flops"] for name, row in kernels(recording).items() if row["flops"]} == expected


def test_fused_attention_has_the_flops_of_its_matmuls():
    query, key, value = (torch.randn(2, 4, length, 8, requires_grad=True) for length in (5, 7, 7))
    with kp.record() as recording:
        nn.functional.scaled_dot_product_attention(query, key, value).sum().backward()
    product = 2 * 2 * 4 * 5 * 7 * 8
    assert sorted(row["flops"] for name, row in kernels(recording).items() if "attention" in name) == [
        2 * product,
        5 * product,
    ]


def test_the_cpus_kernels_are_the_operators_that_work_and_none_overlaps():
    model, x = transformer()
    with kp.record() as recording:
        (x[0] @ x[0].T).relu().softmax(-1).sum()
        model(x).sum().backward()
    found = rows(recording.trace.table("kernels"))
    assert [row["name"] for row in found[:4]] == ["aten::mm", "aten::relu", "aten::_softmax", "aten::sum"]
    summary = kp.summarize(recording.trace).to_dict()
    assert summary["devices"][0]["busy_ns"] == summary["totals"]["total_ns"] == sum(row["duration_ns"] for row in found)


def test_garbage_collections_are_recorded(tmp_path):
    with kp.record(tmp_path / "run.pftrace", sources=[]), kp.annotate("tidy"):
        gc.collect()
    assert [
        s.parent for s in Seen(tmp_path / "run.pftrace").named("garbage collection") if s.args["generation"] == 2
    ] == ["tidy"]


def test_compiled_kernels_appear_by_name_with_no_recompile(tmp_path):
    need("g++")
    source = """
        import torch, kprof_trace as kp
        from torch._dynamo.utils import counters
        a, b, c = torch.ones(3, 1000)
        early = torch.compile(lambda a, b, c: a * b + c)
        early(a, b, c)
        settings = {"freezing": True, "max_autotune": True, "max_autotune_gemm_backends": "CPP"}
        with kp.record("run.pftrace", ops=True):
            for _ in range(3):
                early(a, b, c).sum()
            assert counters["stats"]["unique_graphs"] == 1
            late = torch.compile(torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.ReLU()))
            with torch._inductor.config.patch(settings), torch.no_grad():
                late(torch.ones(32, 64))
        from torch._inductor.codecache import PyCodeCache
        assert not hasattr(PyCodeCache.load_by_key_path, "__wrapped__")
        kernels = [value for m in PyCodeCache.modules for name, value in vars(m).items() if name.startswith("cpp_")]
        assert {type(kernel) for kernel in kernels} == {type(len)}
    """
    python(tmp_path, source, timeout=600)
    summary = kp.summarize(tmp_path / "run.pftrace", filter="^cpp_").to_dict()
    found = {row["name"]: (row["calls"], row["bytes"], row["flops"]) for row in summary["kernels"]}
    assert found["cpp_fused_add_mul_0"] == (3, 3 * 4 * 4000, None)
    assert found["cpp_fused_addmm_relu_0"][::2] == (1, 2 * 32 * 64 * 96)
    assert sorted(row["calls"] for row in summary["graphs"]) == [1, 3]
    seen = Seen(tmp_path / "run.pftrace")
    assert seen.named("cpp_fused_add_mul_0")[0].parent.startswith("## Call CompiledFxGraph")
    assert any(s.name.endswith("(dynamo_timed)") for s in seen.slices)
    assert re.search(
        r"aten::sum.*\n└ #\d+ cpp_fused_add_mul_0  float32\[1000\]", kprof("graph", tmp_path / "run.pftrace").stdout
    )


def test_an_aotinductor_package_shows_its_kernels(tmp_path):
    need("g++")
    source = """
        import torch, kprof_trace as kp
        class Model(torch.nn.Module):
            def forward(self, x): return (x.sin() * x) @ x
        program, settings = torch.export.export(Model(), (torch.ones(9, 9),)), {"cpp.enable_kernel_profile": True}
        settings |= {"aot_inductor.precompile_headers": False, "aot_inductor.compile_wrapper_opt_level": "O0"}
        package = torch._inductor.aoti_compile_and_package(program, inductor_configs=settings)
        model = torch._inductor.aoti_load_package(package)
        with kp.record("run.pftrace"):
            model(torch.ones(9, 9))
    """
    python(tmp_path, source, timeout=600)
    *_, fused, product = kp.load(tmp_path / "run.pftrace").table("kernels")["name"]
    assert "cpp_fused_mul_sin" in fused and product == "aoti_torch_cpu_mm_out"


def test_the_log_holds_what_a_dispatch_mode_sees_once_each():
    class Names(TorchDispatchMode):
        seen = ()

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.seen += (function._schema.name,)
            return function(*args, **(kwargs or {}))

    def work():
        hidden = nn.functional.linear(x, weight).relu_()
        torch.cat([hidden, hidden.t().t()]).softmax(-1).add(hidden[:1], alpha=3).sum().item()

    x, weight = torch.ones(4, 8), torch.ones(2, 8)
    with Names() as mode:
        work()
    with kp.record(ops=True) as recording:
        work()
    log = kp.summarize(recording.trace, ops=True).to_dict()["ops"]
    assert [(entry["op"], entry["name"]) for entry in log] == list(enumerate(mode.seen))
    assert list(recording.trace.table("operators")["name"]).count("aten::mm") == 1
    mm, add = (next(entry for entry in log if entry["name"] == name) for name in ("aten::mm", "aten::add"))
    assert [(t["shape"], t["dtype"], t["device"]) for t in mm["inputs"] + mm["outputs"]] == [
        (s, "float32", "cpu") for s in ([4, 8], [8, 2], [4, 2])
    ]
    assert (add["scalars"], mm["inputs"][1]["tensor"]) == ({"alpha": 3}, log[0]["outputs"][0]["tensor"])


def test_logging_keeps_no_tensor_alive():
    with kp.record(ops=True):
        tensor = torch.ones(9).sin()
        alive = [weakref.ref(tensor), weakref.ref(tensor.untyped_storage())]
        tensor.cos()
        del tensor
        assert [reference() for reference in alive] == [None, None]


def edges(dot):
    labels = dict(re.findall(r'(n\d+) \[label="(?:#\d+|t\d+) ([^\\]+)', dot))
    return sorted((labels[a], labels[b]) for a, b in re.findall(r"(n\d+) -> (n\d+)", dot))


def test_the_graph_follows_views_and_in_place_writes(tmp_path):
    done = run(sys.executable, ROOT / "examples" / "operator_log.py", cwd=tmp_path)
    assert_shown("docs/reports.md", "aten::clamp_(", done.stdout)
    assert_shown("docs/reports.md", "[elementwise]", done.stdout)
    assert re.search(
        r"#1 .* aten::mm\(t\d+:float32\[64,32\], t\d+:float32\[32,16\]\) -> t\d+:float32\[64,16\]", done.stdout
    )
    assert edges((tmp_path / "ops.dot").read_text()) == [
        ("aten::clamp_", "aten::sum"),
        ("aten::mm", "aten::slice"),
        ("aten::mm", "aten::sum"),
        ("aten::slice", "aten::clamp_"),
        ("aten::t", "aten::mm"),
        ("input", "aten::mm"),
        ("input", "aten::t"),
    ]
    assert {"[load]", "[view]", "[matmul]", "[elementwise]", "[reduce]"} <= set(done.stdout.split())


def test_a_graph_can_be_limited_and_reused_memory_makes_no_edge(tmp_path):
    with kp.record(tmp_path / "run.pftrace", ops=True) as recording:
        for _ in range(3):
            with kp.annotate("first"):
                torch.ones(64).sin()
            torch.zeros(64).cos()
            recording.step()
    for flags, expected in (
        (["--steps", "1:2"], [("aten::ones", "aten::sin"), ("aten::zeros", "aten::cos")]),
        (["--range", "first"], [("aten::ones", "aten::sin")] * 3),
    ):
        kprof("graph", recording.path, "-o", tmp_path / "out.dot", *flags)
        assert edges((tmp_path / "out.dot").read_text()) == expected
    assert "the ranges are: " in kprof("graph", recording.path, "--range", "other", status=2).stderr


def test_the_graph_has_the_layout_of_views_and_counts_by_kind(tmp_path):
    x = torch.ones(4, 6)
    with kp.record(tmp_path / "run.pftrace", ops=True):
        x[1:, 2::2].t().sum(0)
    tree = kprof("graph", tmp_path / "run.pftrace").stdout
    assert "aten::t  float32[2,3] strides [2,6] offset 8 " in tree and "aten::sum  float32[3]  " in tree
    assert tree.endswith("4 operators: 3 view, 1 reduce\n")


def test_graph_events_are_drawn_and_names_stay_text(tmp_path):
    need("dot")
    name = 'a"]; x -> y [label="\\N &amp;'
    graph = kp.GraphEvent([kp.KernelEvent("A", name, 0, 5), kp.CopyEvent("A", "move", 5, 9)], [[], [0]])
    kprof("graph", kp.Trace.from_events([graph]).save(tmp_path / "in.pftrace"), "-o", tmp_path / "out.svg")
    from xml.etree import ElementTree

    drawn = ElementTree.parse(tmp_path / "out.svg")
    assert [text.text for text in drawn.findall(".//{*}text")] == [
        "2 operators: 1 other, 1 copy",
        f"#0.0 {name}",
        "A",
        "5 ns",
        "#0.1 move",
        "A",
        "4 ns",
    ]
    plain = kp.Trace.from_events([kp.KernelEvent("A", "k", 0, 1)]).save(tmp_path / "plain.pftrace")
    assert "has no dataflow. Record one with kprof_trace.record(ops=True)" in kprof("graph", plain, status=2).stderr


def test_the_kernel_table_and_comparison_examples(tmp_path):
    need("g++")
    table = run(sys.executable, ROOT / "examples" / "kernel_table.py", cwd=tmp_path, timeout=600).stdout
    assert re.search(r"cpp_fused_add_mul_sigmoid_0 +~ +3 ", table) and "aten::mm" in table
    assert_shown("docs/reports.md", "The recording: CPU", table)
    compared = run(sys.executable, ROOT / "examples" / "eager_vs_compiled.py", cwd=tmp_path, timeout=600).stdout
    assert re.search("aten::sigmoid .* removed", compared) and re.search("cpp_fused.* added", compared)
    assert {s.row[1].split()[3] for s in Seen(tmp_path / "both.pftrace").named("block")} == {"before", "after"}
