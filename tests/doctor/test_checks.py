"""The doctor's checks of a GPU, on traces such as a GPU gives when it works and when it does not."""

import pytest

import kprof_trace as kp
from kprof_trace.doctor.checks import Inspection
from tests.support import kernel, launch, span, write


def known_job(lag=0, missing=()):
    events = [span("work", 1000, 900, "user_annotation"), span("aten::mm", 1010, 20), launch(1012, 1)]
    events += [kernel("gemm", 1040 + lag, 50, 1), kernel("copy", 1100 + lag, 9, cat="gpu_memcpy", bytes=4 * 256**2)]
    for n in (2, 3):
        events += [launch(1000 + 100 * n, n, name="cudaGraphLaunch"), kernel("node", 1020 + 100 * n + lag, 9, n)]
    return [event for event in events if event["name"] not in missing]


@pytest.mark.parametrize(
    ("events", "failed"),
    [
        (known_job(), []),
        (known_job(missing=["gemm", "node", "copy"]), ["kernels"]),
        (known_job(missing=["copy", "node"]), ["copies", "graph replay"]),
        (known_job(lag=-500), ["arrows", "clocks"]),
    ],
)
def test_each_fault_fails_its_own_check(tmp_path, events, failed):
    checks = list(Inspection("torch cuda:0", kp.load(write(tmp_path / "in.json", events)), {}).checks())
    assert [check.name for check in checks if check.status != "ok" and check.cause and check.remedy] == failed
