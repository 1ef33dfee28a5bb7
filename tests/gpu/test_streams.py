"""Streams, graphs and several devices."""

import json
import sys

import pytest

import kprof_trace as kp
from tests.gpu.jobs import MATRIX, PRELUDE, job, operators, recorded, serious_notes
from tests.support import ROOT, reasons, rows, run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("options", ["flush_every=1", "steps='0:1'", "flush_every=1, engine='kineto'"])
def test_a_graph_capture_survives_a_step(tmp_path, options):
    source = f"""
        graph = torch.cuda.CUDAGraph()
        with kp.record("run.pftrace", {options}):
            with torch.cuda.graph(graph):
                x.sin().cos()
                kp.step()
            graph.replay(), kp.step()
    """
    trace = recorded(tmp_path, MATRIX, source)
    assert len(trace.table("graphs")["name"]) == 1 and serious_notes(trace) == []
    assert list(trace.table("steps")["step"]) == [0, 1]


@pytest.mark.computed_values
def test_a_graph_that_was_captured_while_recording_computes_the_same(tmp_path):
    source = """
        with kp.record("run.pftrace", flush_every=1):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): y = x.sin().cos(); kp.step()
            graph.replay()
        print(torch.equal(y, x.sin().cos()), round(y[0, 0].item(), 3))
    """
    assert job(tmp_path, MATRIX, source).stdout == "True 0.666\n"


def test_a_recording_that_ends_or_a_capture_that_fails_spoils_nothing(tmp_path):
    source = """
        recording, graph = kp.record("first.pftrace").start(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph): x.sin(), recording.stop()
        with kp.record("run.pftrace", flush_every=1):
            try: torch.cuda.CUDAGraph().capture_begin()  # the default stream cannot be captured
            except RuntimeError: graph.replay(), kp.step()
            assert len(kp.load("run.pftrace").table("graphs")["name"]) == 1
    """
    assert serious_notes(recorded(tmp_path, MATRIX, source)) == ["graph_in_doubt"]  # its capture was cut off


def test_streams_and_their_waits(tmp_path):
    source = """
        side = torch.Stream("cuda")
        with kp.record("run.pftrace"):
            x @ x
            side.wait_stream(torch.accelerator.current_stream())
            with side, kp.annotate("aside", stream=side): x.sin()
            side.synchronize()
    """
    trace = recorded(tmp_path, MATRIX, source)
    assert len(set(trace.table("kernels")["track"])) == 2
    waits = [row["name"] for row in rows(trace.table("events")) if row["kind"] == "wait"]
    assert sorted(waits) == ["Stream Sync", "Stream Wait Event"]  # and none of our own
    assert any(row["track"].startswith("CUDA stream") for row in rows(trace.table("ranges")))


def test_with_one_queue_the_job_never_waits_for_an_anchor(tmp_path):
    source = """
        with kp.record("run.pftrace"):
            torch.cuda._sleep(2 * 10**9)
            done = torch.cuda.Event()
            done.record()
            with kp.annotate("queued", stream=torch.cuda.current_stream()): pass
            assert not done.query()
    """
    trace = recorded(tmp_path, MATRIX, source, env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
    assert "stream_range_untimed" not in reasons(trace)


def test_kineto_accepts_our_limits_and_loses_no_launch(tmp_path):
    trace = recorded(tmp_path, MATRIX, "with kp.record('run.pftrace'):\n  for _ in range(50_000): x[0].sin_()")
    assert operators(trace) == ["aten::sin_"] * 50_000 and serious_notes(trace) == []


def test_the_example(tmp_path):
    run(sys.executable, ROOT / "examples" / "cuda_streams.py", cwd=tmp_path)
    trace = kp.load(tmp_path / "cuda.pftrace")
    assert [row["step"] for row in rows(trace.table("graphs"))] == [0, 1, 2]
    assert [row["bytes"] for row in rows(trace.table("copies")) if "HtoD" in row["name"]] == [2048 * 2048 * 4] * 3
    ranges = rows(trace.table("ranges"))
    timed = [row for row in ranges if row["name"] == "replay" and row["track"].startswith("CUDA stream")]
    for ours, graph in zip(timed, rows(trace.table("graphs")), strict=True):
        # Events and CUPTI are independent clocks, and must agree.
        assert ours["start_ns"] - 50_000 <= graph["start_ns"] and graph["end_ns"] <= ours["end_ns"] + 50_000
    assert json.dumps(rows(trace.table("devices"))[0]["properties"]).count("GPU-") == 1


def test_a_range_covers_its_backward_pass(tmp_path):
    source = """
        loss = (x.requires_grad_() @ x).sum()
        torch.cuda.synchronize()
        with kp.record("run.pftrace"), kp.annotate("backward"): loss.backward()
    """
    trace = recorded(tmp_path, MATRIX, source)
    (drawn,) = (row for row in rows(trace.table("ranges")) if (row["name"], row["track"]) == ("backward", "ranges"))
    kernels = rows(trace.table("kernels"))
    assert kernels and all(drawn["start_ns"] <= row["start_ns"] and row["end_ns"] <= drawn["end_ns"] for row in kernels)


@pytest.mark.parametrize("engine", ["auto", "kineto"])
def test_two_devices(tmp_path, engine):
    if pytest.importorskip("torch").cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    source = f"""
        torch.cuda.set_device(1)
        with kp.record("second.pftrace", engine="{engine}"): x = torch.ones(512, 512, device="cuda")
        assert not torch._C._cuda_hasPrimaryContext(0)
        with kp.record("run.pftrace", engine="{engine}"):
            y = x.to("cuda:0").sin()
            torch.cuda._sleep(10**8), x.cos(), torch.cuda.synchronize(1)
    """
    trace = recorded(tmp_path, PRELUDE, source)
    assert list(kp.load(tmp_path / "second.pftrace").table("devices")["name"]) == ["GPU 1"]
    assert {row["device"] for row in rows(trace.table("events")) if row["name"] == "Context Sync"} == {"GPU 1"}
    kernels = {(row["operator"], row["device"]) for row in rows(trace.table("kernels"))}
    assert kernels >= {("aten::sin", "GPU 0"), ("aten::cos", "GPU 1")} and serious_notes(trace) == []
