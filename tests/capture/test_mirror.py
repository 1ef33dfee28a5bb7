"""Mirroring on tinygrad, the live log, and one operator alone."""

import json
import re
import sys

import pytest
import torch
from torch.nn import functional

import kprof_trace as kp
from tests.manual import assert_shown
from tests.support import ROOT, Seen, kprof, need, python, reasons, run

NO_WORK = {"it computes nothing"}
pytestmark = pytest.mark.xdist_group("mirror")  # tinygrad keeps what it has compiled


@pytest.fixture(autouse=True)
def _clang():
    need("clang")
    torch.manual_seed(0)


def mirrored(job, **options):
    with kp.record(mirror="tinygrad", **options) as recording:
        job()
    return by_operator(recording.trace)


def by_operator(trace):
    return {row["operator"].removeprefix("aten::"): row for row in kp.summarize(trace).to_dict()["mirror"]}


def assert_all_agree(found, tolerance=2e-5):
    assert {reason for row in found.values() for reason in row["not_mirrored"]} <= NO_WORK
    assert {name: row["max_error"] for name, row in found.items() if (row["max_error"] or 0) > tolerance} == {}
    assert not any(row["mismatches"] for row in found.values())


def test_a_residual_net_is_mirrored_whole_with_an_arrow_to_each_kernel(tmp_path):
    printed = run(sys.executable, ROOT / "examples" / "mirror.py", cwd=tmp_path).stdout
    assert "tinygrad mirrored 12 of 13 operator calls" in printed and "All the results" in printed
    assert_shown("docs/inside.md", "tinygrad mirrored", printed)
    trace, seen = kp.load(tmp_path / "mirror.pftrace"), Seen(tmp_path / "mirror.pftrace")
    found = by_operator(trace)
    assert_all_agree(found)
    assert {"convolution", "max_pool2d_with_indices", "native_batch_norm", "mean", "addmm"} <= found.keys()

    kernels = [one for one in seen.slices if one.category == "mirror_kernel"]
    assert sorted(seen.arrow_names) == sorted((one.args["mirrors"], one.name) for one in kernels)
    convolution = found["convolution"]
    assert convolution["torch_ns"] == sum(one.dur for one in seen.named("aten::convolution"))
    assert convolution["tinygrad_ns"] == sum(one.dur for one in kernels if one.args["mirrors"] == "aten::convolution")
    # The job's own figures have none of that, and none of the seconds of compiling.
    assert {name.partition("::")[0] for name in trace.table("kernels")["name"]} == {"aten"}
    assert not [one for one in seen.named("garbage collection") if not one.dur]
    warning, note = trace.notes
    assert (warning.reason, note.reason) == ("operators_disturbed", "pauses_cut_out")
    assert "operators_disturbed" in str(kp.compare(trace, trace))
    assert kp.explain(trace).to_dict()["span_ns"] < 1e9 * float(note.detail.removesuffix(" s")) / 2


def test_our_compiler_is_not_work_that_the_recording_missed_but_the_jobs_child_is(tmp_path):
    slow_clang = tmp_path / "slow_clang"
    slow_clang.write_text(f"""#!{sys.executable}
import os, sys, time
while time.process_time() < 1.5: pass
os.execvp("clang", ["clang", *sys.argv[1:]])
""")
    slow_clang.chmod(0o755)
    source = """import resource, subprocess, torch, kprof_trace as kp
x = torch.ones(8)
x.neg()
for command in (["true"], ["./slow_clang", "--version"]):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with kp.record(mirror="tinygrad") as recording:
        x.neg()
        subprocess.run(command, capture_output=True)
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
    print(seconds > 1.4, any(note.reason == "work_not_recorded" for note in recording.trace.notes))
"""
    printed = python(tmp_path, source, env={"CC": str(slow_clang), "CACHEDB": str(tmp_path / "empty.db")}).stdout
    assert printed.splitlines() == ["True False", "True True"]


def test_gpt2_is_mirrored_whole():
    """DistilGPT2's code, at a smaller size."""
    transformers = pytest.importorskip("transformers")
    sizes = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=32, n_layer=2, n_head=4)
    model, tokens = transformers.GPT2LMHeadModel(sizes).eval(), torch.tensor([[3, 1, 4, 1, 5, 9]])
    with torch.no_grad():
        found = mirrored(lambda: model(tokens).logits.softmax(-1).argmax(-1))
    assert_all_agree(found)
    assert all(found[name]["tinygrad_ns"] for name in ("embedding", "native_layer_norm", "arange", "_softmax"))
    assert (found["_scaled_dot_product_flash_attention_for_cpu"]["mirrored"], found["addmm"]["mirrored"]) == (2, 8)


def test_what_the_table_lacks_is_decomposed():
    x = torch.randn(2, 3, 4)
    found = mirrored(lambda: (functional.elu(x), functional.pad(x, (1, 2), "reflect"), torch.eye(3), x.logsumexp(1)))
    assert_all_agree(found)
    assert all(found[name]["mirrored"] for name in ("elu", "reflection_pad1d", "eye", "logsumexp"))


def test_odd_layouts_types_and_writes_in_place_agree():
    x, out = torch.randn(8, 8), torch.empty(8, 8)

    def job():
        x[1:, ::2].mul_(x[:7, 1::2]), x.add_(x.t().clone()), torch.exp(x[0].expand(8, 8), out=out)
        (x.bfloat16() * 3).half(), (x > 0).sum(), torch.full((2,), torch.nan).log()
        with torch.autocast("cpu"):
            x @ x

    assert_all_agree(mirrored(job), 1e-2)


@pytest.mark.parametrize(
    ("operator", "wrong", "error"),
    [("mm", lambda x, y: x @ y * 1.001, 0.001), ("mm", lambda x, y: (x @ y).T, 1), ("mm", lambda x, y: x @ y / 0, 1)],
)
def test_a_wrong_entry_in_the_table_is_a_mismatch(monkeypatch, operator, wrong, error):
    from kprof_trace.capture.collectors.mirror import table

    monkeypatch.setitem(table.OTHERS, operator, wrong)
    x, y = torch.randn(4, 64), torch.randn(64, 8)
    with kp.record(mirror="tinygrad") as recording:
        (x.neg() @ y).neg()
    found = by_operator(recording.trace)
    assert (found["mm"]["mismatches"], found["neg"]["mismatches"]) == (1, 0)
    assert found["mm"]["max_error"] == pytest.approx(error, rel=0.01)
    assert "MISMATCH in 1 call: aten::mm (#1)" in " ".join(str(kp.summarize(recording.trace)).split())


def test_rounding_is_no_mismatch():
    x, y, angles = torch.randn(2048).sort().values, torch.randn(4, 64, requires_grad=True), torch.arange(32768.0)
    x -= x.mean()
    small = x * 1e-5
    found = mirrored(lambda: (x.sum(), y.softmax(1).sum().backward(), angles.cos(), small.erf(), small.sinh()))
    assert_all_agree(found, 1e-4)


def test_our_own_python_and_warnings_are_not_the_jobs(tmp_path):
    source = """import warnings, torch, kprof_trace as kp
x = torch.ones(1, 8)
with warnings.catch_warnings(record=True, action="always") as caught, kp.record(mirror="tinygrad", stacks=True) as run:
    x.neg()
    x.var(0)
print(len(caught), *run.trace.table("kernels")["line"], len(run.trace.table("events")["name"]) < 5000, sep="\\n")
"""
    warned, first, second, is_small = python(tmp_path, source).stdout.splitlines()
    assert (warned, is_small) == ("1", "True") and "job.py(4)" in first and "job.py(5)" in second


def test_what_cannot_be_mirrored_is_counted_with_its_reason():
    x, sparse, calls = torch.randn(8), torch.eye(2).to_sparse(), []

    @torch.library.custom_op("test_mirror::own", mutates_args=())
    def own(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x + 1

    def job():
        x.sort(), sparse.neg(), own(x), torch.rand(4), x.to(torch.complex64)
        with pytest.raises(RuntimeError):
            x.dot(x[:2])

    found = mirrored(job)
    because = {name: " ".join(row["not_mirrored"]) for name, row in found.items()}
    assert "decompositions have aten::sort" in because["sort"] and "sparse" in because["neg"]
    assert "complex64" in because["_to_copy"] and "raised" in because["dot"]
    assert "test_mirror::own" in because["test_mirror::own"] and calls == [1]
    assert (found["rand"]["mirrored"], found["rand"]["max_error"]) == (1, None) and found["rand"]["tinygrad_ns"]


TRAINING = """
import hashlib, json, random, sys, numpy, torch, tinygrad, kprof_trace as kp
from torch import nn

def train(**options):
    torch.manual_seed(1), random.seed(1), numpy.random.seed(1), tinygrad.Tensor.manual_seed(1)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    with kp.record(**options) as recording:
        for _ in range(2):
            loss(model(torch.randn(8, 4))).backward()
            optimizer.step(), optimizer.zero_grad(), kp.step()
    state = [*model.state_dict().values(), torch.get_rng_state(), torch.tensor(tinygrad.Tensor.rand(2).numpy())]
    digest = hashlib.sha256(b"".join(one.numpy().tobytes() for one in state)).hexdigest()
    return [digest, random.random(), numpy.random.rand()], recording

loss = torch.compile(lambda y: (y * y).mean())
plain, _ = train(enabled=False)
for options in ({"live": True}, {"only": 9}, {"isolate": ""}, {"kernel_code": True}, {"mirror": "tinygrad"}):
    result, recording = train(**options)
    assert result == plain, options
print(json.dumps(kp.summarize(recording.trace).to_dict()["mirror"]))
"""


def test_training_is_bit_identical_under_each_option_and_compiled_regions_are_left_alone(tmp_path):
    found = {row["operator"]: row for row in json.loads(python(tmp_path, TRAINING, timeout=600).stdout)}
    assert found["aten::native_batch_norm_backward"]["mirrored"] == 2
    assert not any(row["mismatches"] for row in found.values())
    compiled = [row["not_mirrored"] for name, row in found.items() if name.startswith("cpp_")]
    assert compiled == [{"it is in a compiled region": 2}] * 2


def test_the_live_log_and_one_operator_of_it(tmp_path):
    job = ROOT / "examples" / "live_log.py"
    command = [sys.executable, "-m", "kprof_trace", "run", "--live", "--mirror", "tinygrad"]
    done = run(*command, job, cwd=tmp_path)
    assert done.stdout == "torch.Size([256, 64])\n"
    assert_shown("docs/inside.md", "aten::t(", done.stderr)
    lines = re.findall(r"(#\d+) .*?s  (.*)", done.stderr)
    assert lines[3] == ("#3", "aten::mm(t0:float32[256,128], t4:float32[128,64]) -> t5:float32[256,64]")
    assert "data0 = t5:float32[256,64] (result)" in done.stderr and "data2 = t4:float32[128,64]" in done.stderr
    saved = kprof("summary", tmp_path / "live_log.pftrace", "--ops", env={"COLUMNS": "200"}).stdout
    assert re.findall(r"(#\d+) .*?s  (.*)", saved) == lines and len(lines) == 5

    assert re.findall(r"(#\d+) .*?s  (.*)", run(*command, "--only", "3", job, cwd=tmp_path).stderr) == lines[3:4]
    trace = kp.load(tmp_path / "live_log.pftrace")
    assert list(by_operator(trace)) == ["mm"] and list(trace.table("kernels")["name"]) == ["aten::mm"]


def test_numbers_go_on_across_flushes_and_one_past_the_end_is_noted(tmp_path):
    def job(**options):
        with kp.record(tmp_path / "run.pftrace", flush_every=1, **options) as recording:
            for _ in range(3):
                torch.ones(2).neg(), kp.step()
        return recording.trace

    assert [(one["op"], one["name"]) for one in kp.summarize(job(only=5), ops=True).to_dict()["ops"]] == [
        (5, "aten::neg")
    ]
    assert "operator_not_reached" in reasons(job(only=6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mirror": "jax"}, "the only one is tinygrad"),
        ({"only": -1}, "not the number"),
        ({"isolate": "("}, "no regular expression"),
        ({"isolate": False}, "no regular expression"),
        ({"mirror": "tinygrad", "memory": True}, "would count as the job's"),
        ({"mirror": "tinygrad", "sources": "tinygrad"}, "must include torch"),
        ({"mirror": "tinygrad", "keep_last": 3}, "mirror"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(kp.TraceError, match=message):
        kp.record(tmp_path / "run.pftrace", **options).start()
