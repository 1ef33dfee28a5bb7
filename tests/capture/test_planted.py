"""Real jobs with a planted fault: it is the first finding, and goes with its fix."""

import sys

import pytest
import torch

import kprof_trace as kp
from benchmarks import planted
from tests.support import ROOT, needs_a_quiet_moment, run


def findings(folder, name, version):
    run(sys.executable, "-m", "benchmarks.planted", name, version, folder / "a.pftrace", cwd=ROOT)
    return kp.explain(folder / "a.pftrace").to_dict()["findings"]


@pytest.mark.parametrize(("name", "kind"), planted.KINDS.items())
@needs_a_quiet_moment
def test_the_fault_comes_first(tmp_path, name, kind):
    # One recompile may take so much longer than the others that its step is told of first.
    first = next(one for one in findings(tmp_path, name, "planted") if (one["kind"], kind) != ("step", "compile"))
    assert first["kind"] == kind
    assert name != "stalls" or "every 4 steps" in first["title"]
    assert name != "straggler" or (first["ranks"], first["range"]) == ([1], "report metrics")


@pytest.mark.parametrize("name", ["stalls", "gc", "recompile"])
@needs_a_quiet_moment
def test_the_fixed_job_has_no_such_finding(tmp_path, name):
    assert planted.KINDS[name] not in [found["kind"] for found in findings(tmp_path, name, "fixed")]


@needs_a_quiet_moment
def test_the_recorders_own_flushes_are_no_finding(tmp_path):
    x = torch.ones(700, 700)
    with kp.record(tmp_path / "a.pftrace", flush_every=1):
        for _ in range(6):
            x @ x, kp.step()
    found = kp.explain(tmp_path / "a.pftrace").to_dict()
    assert sum(row["total_ns"] for row in found["path"]) == found["span_ns"]
    assert found["verdict"].startswith("Compute-bound") and found["kinds"][-1]["kind"] == "excluded"
