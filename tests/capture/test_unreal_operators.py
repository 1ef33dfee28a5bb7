"""Operators that compute nothing are no kernels."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import kprof_trace as kp
from tests.support import reasons, span, write


def kernels(recording):
    return Counter(recording.trace.table("kernels")["name"])


def forward(device):
    layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 8), nn.LayerNorm(8)).to(device)
    x = torch.ones(2, 3, 8, 8, device=device)
    return lambda: (layers(x).softmax(-1) @ layers[3].weight).sum()


def test_meta_tensors_compute_nothing():
    real, meta = forward("cpu"), forward("meta")
    with kp.record() as alone:
        real()
    with kp.record() as both:
        real(), meta()
    assert kernels(both) == kernels(alone) and kernels(alone)["aten::convolution"] == 1


def test_fake_tensors_compute_nothing():
    mode, real = FakeTensorMode(), torch.ones(8, 8)
    fake = mode.from_tensor(real)
    with kp.record() as recording:
        (fake @ fake).relu().sum()
        with mode:
            (fake @ fake).relu().sum()
        real @ real
    assert kernels(recording) == {"aten::mm": 1}


def test_tracing_for_compilation_computes_nothing():
    compiled, x = (
        torch.compile(lambda a, b: (a @ b).relu(), backend="aot_eager"),
        torch.ones(64, 64, requires_grad=True),
    )
    with kp.record() as recording:
        compiled(x, x), compiled(x, x)
    assert kernels(recording) == {"aten::mm": 2, "aten::relu": 2}
    assert kp.summarize(recording.trace).to_dict()["totals"]["flops"] == 2 * 2 * 64**3


def test_an_operator_under_a_dispatch_mode_counts_once():
    real = forward("cpu")
    with kp.record() as plain:
        real()
    with kp.record() as counted, FlopCounterMode(display=False):
        real()
    assert kernels(counted) == kernels(plain)


@pytest.mark.parametrize(("strides", "found"), [([[65536, 1]] * 2, []), ([[], [65536, 1]], [("aten::mm", None)])])
def test_a_speed_that_no_cpu_has_is_never_reported(tmp_path, strides, found):
    """A tensor without strides is sparse, so that work is real, and only its estimate is wrong."""
    shapes = {"Input Dims": [[65536, 65536]] * 2, "Input type": ["float"] * 2, "Input Strides": strides}
    trace = kp.load(write(tmp_path / "in.json", [span("aten::mm", 1, 50, **shapes)]))
    assert [(row["name"], row["flops"]) for row in kp.summarize(trace).to_dict()["kernels"]] == found
    assert reasons(trace) == ({} if found else {"impossible_rate": 1})
