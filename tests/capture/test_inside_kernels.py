"""Compiled kernels' arguments, their speed alone, and their code."""

import json
import shutil
import sys
from xml.etree import ElementTree

import pytest

import kprof_trace as kp
from tests.manual import assert_shown
from tests.support import ROOT, Seen, kernel, kprof, need, python, run, write

FUSED = "cpp_fused_add_relu_sum_0"
BYTES = 4 * (512 * 1024 + 1024 + 512)
pytestmark = pytest.mark.xdist_group("inside")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    need("clang", "g++")
    folder = tmp_path_factory.mktemp("inside")
    printed = run(sys.executable, ROOT / "examples" / "inside_kernels.py", cwd=folder, timeout=600).stdout
    assert "aten::add, aten::relu, aten::sum" in printed and "REDUCE" in (folder / "uops.dot").read_text()
    assert_shown("docs/inside.md", "in_ptr0 =", printed)
    assert_shown("docs/inside.md", "Kernels alone", printed)
    return folder / "kernels.pftrace"


def test_the_log_names_the_tensor_behind_each_argument(path):
    log = kp.summarize(path, ops=True).to_dict()["ops"]
    assert [(entry["op"], entry["is_lone_kernel"]) for entry in log] == [(n // 2, n % 2 == 1) for n in range(6)]
    inductors, tinygrads = ([entry["kernels"][0]["arguments"] for entry in log[first::2]] for first in (0, 1))
    assert [(one["name"], one["shape"], one["is_result"]) for one in inductors[0]] == [
        ("in_ptr0", [512, 1024], False),
        ("in_ptr1", [1024], False),
        ("out_ptr0", [512], True),
    ]
    assert [(one["shape"], one["is_result"]) for one in tinygrads[0]] == [
        ([512], True),
        ([512 * 1024], False),
        ([1024], False),
    ]
    # The inputs are the same in each call, and the result is new, though its address need not be.
    assert [len({call[place]["tensor"] for call in inductors}) for place in range(3)] == [1, 1, 3]
    assert [len({call[place]["buffer"] for call in tinygrads}) for place in range(3)] == [3, 1, 1]


def test_kernels_are_timed_alone_and_stay_out_of_the_jobs_figures(path):
    summary, seen = kp.summarize(path).to_dict(), Seen(path)
    assert [row["calls"] for row in summary["kernels"] if "copy" not in row["name"]][:2] == [3, 3]
    assert len(summary["isolated"]) == len(summary["isolated_graphs"]) == 2
    for row in summary["isolated"]:
        assert (row["calls"], row["bytes"], row["limit"]) == (3, BYTES, "copy")
        assert row["job_ns"] == sorted(one.dur for one in seen.named(row["name"]) if one.dur)[1]
    (file,) = (row["file"] for row in summary["isolated_graphs"] if row["file"] != "tinygrad")
    assert file.endswith(".py") and file in "".join(str(kp.summarize(path)).split())
    against_peak = kp.summarize(path, peak_bytes_per_s=1e15).to_dict()["isolated"]
    assert {row["limit"] for row in against_peak} == {"peak"}
    assert all(row["percent_of_limit"] == pytest.approx(1e-4 * BYTES / row["alone_ns"]) for row in against_peak)


@pytest.mark.parametrize(
    ("name", "nodes", "code"),
    [
        (FUSED, ["add aten::add", "relu aten::relu", "sum_1 aten::sum"], "clamp_min"),
        ("r_", ["MAX 0", "STORE"], "data1"),
    ],
)
def test_a_kernel_is_drawn_with_neither_runtime(tmp_path, path, name, nodes, code):
    need("dot")
    source = """
        import sys
        sys.modules.update(torch=None, tinygrad=None)
        from kprof_trace.cli import main
        main()
    """
    shutil.copy(kp.load(path).save(tmp_path / "copy.json"), tmp_path / "moved.json")
    (view,) = json.loads(python(tmp_path, source, "kernel", "moved.json", name, "-o", "k.svg", "--json").stdout)[
        "kernels"
    ]
    assert view["calls"] == 3 and code in view["source"]
    drawn = ElementTree.parse(tmp_path / "k.svg")
    assert set(nodes) <= {text.text for text in drawn.iterfind(".//{*}text")}
    assert len({shape.get("fill") for shape in drawn.iterfind(".//{*}path")} - {"none"}) >= 3


def test_code_is_stored_once(path):
    assert sorted(one.name[:2] for one in Seen(path).slices if "kernel source" in one.args) == ["cp", "r_"]


def test_a_librarys_kernel_has_calls_and_no_code(tmp_path):
    trace = write(tmp_path / "a.json", [kernel("gemm_a", 0, 3), kernel("gemm_a", 5, 5), kernel("gemm_b", 20, 1)])
    (view,) = json.loads(kprof("kernel", trace, "GEMM_A", "--json").stdout)["kernels"]
    assert (view["calls"], view["total_ns"], view["source"]) == (2, 8000, None)
    assert "--kernel-code" in kprof("kernel", trace, "gemm_a", "-o", tmp_path / "a.svg", status=2).stderr
    assert "give one of: gemm_a, gemm_b" in kprof("kernel", trace, "gemm", status=2).stderr
    assert "a.json: no kernel is named 'conv'" in kprof("kernel", trace, "conv", status=2).stderr


def test_copies_are_bounded_and_a_kernel_that_works_in_place_changes_nothing(tmp_path):
    need("g++")
    source = """
        import os, torch, kprof_trace as kp
        x, step = torch.zeros(250_000), torch.compile(lambda x: x.add_(1))
        for limit, pattern in (("5", ""), ("0.5", ""), ("5", "gemm")):
            os.environ["KPROF_ISOLATE_MB"] = limit
            with kp.record(isolate=pattern) as recording:
                step(x)
            notes = [note.detail for note in recording.trace.notes if note.reason == "kernel_not_isolated"]
            print(int(x.max()), len(kp.summarize(recording.trace).to_dict()["isolated"]), *notes)
    """
    assert python(tmp_path, source, timeout=600).stdout.splitlines() == [
        "1 1",
        "2 0 cpp_fused_add_copy__0: no room for its copies",
        "3 0 no compiled kernel that ran matches the pattern",
    ]


def test_a_kernel_that_moves_its_own_index_stays_in_bounds_and_has_no_rate(tmp_path):
    need("g++")
    source = """
        import torch, kprof_trace as kp
        @torch.compile
        def append(cache, place, value):
            cache[place] = value
            place.add_(1)
        with kp.record(isolate="") as recording:
            append(torch.zeros(4, 2**21)[:, :8], torch.tensor([0]), torch.ones(1, 8))
            torch.compile(lambda table, rows: table[rows] * 2)(torch.ones(2**20, 8), torch.tensor([3]))
        rows = sorted(kp.summarize(recording.trace).to_dict()["isolated"], key=lambda row: row["bytes"])
        print(len(rows), rows[-1]["bytes_per_s"], *(note.reason for note in recording.trace.notes))
    """
    assert python(tmp_path, source, timeout=600).stdout == "2 None pauses_cut_out\n"


def test_a_jits_replays_keep_their_arguments_and_results(tmp_path):
    need("clang")
    source = """
        import json, kprof_trace as kp
        from tinygrad import Tensor, TinyJit
        step = TinyJit(lambda x, w: w.assign(w + (x * 2).contiguous().sum()).realize())  # three kernels
        w, inputs = Tensor([0.0]).realize(), [Tensor([1.0, float(n)]).realize() for n in range(4)]
        with kp.record(live=True, isolate="", kernel_code=True) as recording:
            print([step(x, w).item() for x in inputs])
        log = kp.summarize(recording.trace, ops=True).to_dict()["ops"]
        print(json.dumps([[one["buffer"] for one in entry["kernels"][0]["arguments"]] for entry in log]))
        print(*(note.reason for note in recording.trace.notes))
    """
    done = python(tmp_path, source, env={"HCQ2": "1", "DEV": "CPU"})
    results, buffers, notes = done.stdout.splitlines()
    assert (results, notes) == ("[2.0, 6.0, 12.0, 20.0]", "operators_disturbed pauses_cut_out")
    doubling, adding, storing = (json.loads(buffers)[first::3] for first in range(3))
    assert len({x for _, x in doubling}) == 4 and len({w for w, _ in storing}) == 1
    assert [doubled for doubled, _ in doubling] == [doubled for _, _, doubled in adding]
    assert done.stderr.count("(result)") == 12
