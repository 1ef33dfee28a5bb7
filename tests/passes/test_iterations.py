"""Steps that are inferred from the repeating sequence of kernels."""

import gzip
import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kprof_trace as kp
from kprof_trace.passes.enrich import repeats
from tests.support import kernel, kprof, launch, public, python, reasons, rows, span, step, write

LAYER = ["norm", "gemm", "attention", "gemm", "norm", "gemm", "gelu", "gemm"]
MODEL = ["embedding", *LAYER * 6, "norm", "head", "argmax"]


def launched(path, names, extra=(), period=10, **members):
    """One kernel every `period` µs."""
    events = list(extra)
    for n, name in enumerate(names):
        events += [launch(100 + period * n, n + 1, 2), kernel(name, 103 + period * n, 5, n + 1)]
    return write(path, events, **members)


def step_times(trace):
    return [row["time_ns"] for row in rows(trace.table("steps")) if not row["cut_short"]]


@given(st.integers(0, 9999), st.integers(5, 40))
def test_a_loop_is_found_whatever_its_body_and_wherever_the_capture_begins(seed, count):
    generator = random.Random(seed)
    layer = generator.choices(range(1, 6), k=generator.randint(1, 6))
    body = [0, *layer * generator.randint(1, 9), *generator.choices(range(1, 9), k=generator.randint(0, 4))]
    names = np.array(
        (body * count)[generator.randrange(len(body)) : len(body) * count - generator.randrange(len(body))]
    )
    found = repeats.find(names, [names], np.ones(9, bool))
    starts = repeats.starts(names, found, np.zeros(len(names)))
    assert (found.length, set(np.diff(starts))) == (len(body), {len(body)}) and len(starts) >= count - 2


@given(st.integers(0, 9999), st.integers(5, 60), st.integers(50, 2000))
def test_nothing_is_found_in_a_random_sequence(seed, kinds, length):
    names = np.random.default_rng(seed).integers(kinds, size=length)
    assert repeats.find(names, [names], np.ones(kinds, bool)) is None


@pytest.mark.parametrize(
    ("names", "timed"),
    [
        (MODEL * 5, 4),
        (["autotune", "autotune2", *MODEL * 5], 4),
        ((MODEL * 7)[20:-13], 5),
        (MODEL, 0),
        (MODEL * 2, 0),
        (MODEL[:-3], 0),
        (MODEL[1:], 0),
        (["embedding", *(LAYER * 5 + ["global"]) * 4, "head"], 0),
    ],
)
def test_iterations_are_told_from_layers(tmp_path, names, timed):
    assert step_times(kp.load(launched(tmp_path / "a.json", names))) == [10_000 * len(MODEL)] * timed


def test_what_repeats_within_one_module_is_its_layers(tmp_path):
    module = span("nn.Module: Encoder_0", 90, 1000, "python_function")
    assert len(step_times(kp.load(launched(tmp_path / "a.json", LAYER * 6)))) == 5
    assert step_times(kp.load(launched(tmp_path / "a.json", LAYER * 6, [module]))) == []


def test_the_hosts_waits_show_a_loop_in_which_all_kernels_are_alike(tmp_path):
    waits = [span("cudaStreamSynchronize", 135 + 40 * n, 4, "cuda_runtime") for n in range(6)]
    assert step_times(kp.load(launched(tmp_path / "a.json", ["gemm"] * 24, waits))) == [40_000] * 5


@pytest.mark.parametrize(
    ("sign", "extra", "length"),
    [
        (("cudaDeviceSynchronize", "cuda_runtime"), "log", 8),
        (("Optimizer.step#SGD.step", "user_annotation"), "log", 8),
        (("cudaDeviceSynchronize", "cuda_runtime"), "fused_adam", 81),
        (("cudaDeviceSynchronize", "cuda_runtime"), "embedding", 81),
        (("cudaStreamSynchronize", "cuda_runtime"), "log", 81),
    ],
)
def test_an_occasional_kernel_lengthens_the_step_only_if_an_iteration_needs_it(tmp_path, sign, extra, length):
    names = [*LAYER * 10, extra] * 4
    signs = [span(sign[0], 105 + 10 * n, 1, sign[1]) for n, name in enumerate(names) if name == "gelu"]
    assert np.median(step_times(kp.load(launched(tmp_path / "a.json", names, signs)))) == 10_000 * length


def test_marked_steps_are_kept_and_ranks_must_agree(tmp_path):
    marked = kp.load(launched(tmp_path / "a.json", MODEL * 5, [step(7, 90, 9000)]))
    assert [(row["step"], row["inferred"]) for row in rows(marked.table("steps"))] == [(7, False)]
    for other, period, timed in [(MODEL * 5, 10, 8), (MODEL * 5, 30, 0), (MODEL, 10, 0)]:
        first = launched(tmp_path / "0.json", MODEL * 5, distributedInfo={"rank": 0})
        second = launched(tmp_path / "1.json", other, period=period, distributedInfo={"rank": 1})
        assert len(step_times(kp.merge([first, second]))) == timed


def test_every_report_has_the_same_steps_and_marks_them(tmp_path):
    path = launched(tmp_path / "a.json", MODEL * 5)
    summary, explanation, comparison = kp.summarize(path), kp.explain(path), kp.compare(path, path)
    for report in (summary, explanation, comparison):
        found = report.to_dict()
        assert {(row["time_ns"], row["inferred"]) for row in found["steps"][:4]} == {(520_000, True)}
        assert "steps_inferred" in [note["reason"] for note in found["notes"]]
    assert "over 4 inferred steps" in str(summary) and "A mean inferred step" in str(explanation)
    assert "Each inferred step's path" in str(kp.explain(path, details=True))
    assert "The steps are inferred" in str(comparison)
    kprof("export", path, "-o", tmp_path / "tables", "--format", "csv", "--tables", "steps")
    assert (tmp_path / "tables" / "steps.csv").read_text().count(",true\n") == 5


@settings(max_examples=20)
@given(st.integers(0, 3), st.sampled_from(["pftrace", "json"]), st.sampled_from([None, "kernel"]))
def test_inferred_steps_survive_cuts_and_saving(tmp_path, number, suffix, categories):
    whole = kp.load(launched(tmp_path / "a.json", MODEL * 5))
    assert rows(kp.load(whole.save(tmp_path / f"whole.{suffix}")).table("steps")) == rows(whole.table("steps"))
    cut = kp.load(whole.select(steps=number, categories=categories).save(tmp_path / f"cut.{suffix}"))
    assert rows(cut.table("steps")) == [rows(whole.table("steps"))[number]]
    assert (list(cut.table("kernels")["name"]), reasons(cut)["steps_inferred"]) == (MODEL, 5)


def test_a_filter_does_not_turn_layers_into_steps(tmp_path):
    whole = kp.load(launched(tmp_path / "a.json", MODEL))
    starts = whole.table("kernels")["start_ns"]
    cut = whole.select(window_ns=(starts[1] - 3000, starts[49] - 3000))
    assert (list(cut.table("kernels")["name"]), step_times(cut)) == (LAYER * 6, [])


def test_real_loops_on_a_cpu(tmp_path):
    job = """
    import torch, kprof_trace as kp
    from torch import nn

    def model():
        layers = [nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(5)]
        return nn.Sequential(nn.Embedding(50, 16), *layers, nn.Linear(16, 50))

    def train(count):
        net = model()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        for length in range(count):
            for _ in range(2):
                net(torch.randint(50, (2, 3 + length))).sum().backward()
            optimizer.step(), optimizer.zero_grad()

    @torch.no_grad()
    def generate(count):
        net, tokens = model().eval(), torch.zeros(1, 3, dtype=torch.long)
        for _ in range(count):
            tokens = torch.cat([tokens, net(tokens)[:, -1:].argmax(-1)], 1)

    @torch.no_grad()
    def perceptron(count):
        widths = [8, 32, 16, 64, 24]
        net = nn.Sequential(*(one for pair in zip(widths, widths[1:]) for one in (nn.Linear(*pair), nn.ReLU())))
        batch = torch.ones(4, 8)
        for _ in range(count):
            net(batch)

    for job in (train, generate, perceptron):
        for count in (1, 6):
            with kp.record() as recording:
                job(count)
            print(len(recording.trace.table("steps")["step"]))
    """
    assert python(tmp_path, job).stdout.split() == ["0", "6"] * 3


def without_marks(path, folder):
    document = json.loads(gzip.decompress(path.read_bytes()))
    marks = "ProfilerStep", "execute_"
    document["traceEvents"] = [e for e in document["traceEvents"] if not e.get("name", "").startswith(marks)]
    return kp.load(write(folder / "stripped.json", json.dumps(document)))


@pytest.mark.parametrize(
    "name", ["hta/nccl_args", "hta/ns_epoch_ddp", "hta/v100_cuda_graphs", "kineto/resnet50_2021_06"]
)
def test_a_real_job_without_its_marks_has_the_same_steps(tmp_path, name):
    path = public(f"real/{name}.json.gz")
    marked, inferred = step_times(kp.load(path)), step_times(without_marks(path, tmp_path))
    assert (len(inferred), np.median(inferred)) == (len(marked) - 1, pytest.approx(np.median(marked), rel=0.01))


@pytest.mark.parametrize("name", ["b200_eager", "vllm_decode_graph", "qwen_h100", "xdit_sd35"])
def test_one_pass_of_a_real_model_has_no_steps(tmp_path, name):
    assert step_times(without_marks(public(f"real/tracelens/{name}.json.gz"), tmp_path)) == []
