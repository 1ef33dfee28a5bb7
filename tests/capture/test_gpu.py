"""Recording on a real GPU. `make gpu` runs these with no network, so they read tables and not Perfetto."""

import json
import sys

import pytest

import kprof_trace as kp
from tests.support import ROOT, kprof, python, reasons, rows, run, script

pytestmark = pytest.mark.gpu
PRELUDE = "import os, time, torch, kprof_trace as kp\n"
MATRIX = PRELUDE + "x = torch.ones(1024, 1024, device='cuda')\n(x @ x).sin(), torch.cuda.synchronize()\n"


def recorded(folder, source, **options):
    python(folder, source, **options)
    return kp.load(folder / "run.pftrace")


def operators(trace):
    return set(trace.table("kernels")["operator"])


def test_the_doctor_finds_nothing_wrong():
    checks = json.loads(kprof("doctor", "--json").stdout)["checks"]
    passed = {check["name"] for check in checks if (check["job"], check["status"]) == ("torch cuda:0", "ok")}
    assert passed >= {"kernels", "copies", "arrows", "graph replay", "clocks"}


def test_a_child_forked_before_cuda_starts_can_use_it(tmp_path):
    source = """
with kp.record("run.pftrace"):
    torch.ones(2).sin()
    if not (pid := os.fork()): os._exit(int(torch.ones(1, device="cuda").item() != 1))
    assert os.waitpid(pid, 0)[1] == 0
"""
    assert "aten::sin" in operators(recorded(tmp_path, PRELUDE + source))


def test_cuda_that_starts_inside_the_recording_is_recorded(tmp_path):
    trace = recorded(tmp_path, PRELUDE + "with kp.record('run.pftrace'): torch.ones(9).cos().cuda().sin()")
    assert operators(trace) >= {"aten::sin"} and "aten::cos" in trace.table("operators")["name"]
    assert set(trace.table("kernels")["device"]) == {"GPU 0"}


@pytest.mark.parametrize("options", ["flush_every=1", "steps='0:1'"])
def test_a_graph_capture_survives_a_step(tmp_path, options):
    source = f"""
graph = torch.cuda.CUDAGraph()
with kp.record("run.pftrace", {options}):
    with torch.cuda.graph(graph):
        y = x.sin().cos()
        kp.step()
    graph.replay(), kp.step()
assert torch.equal(y, x.sin().cos())
"""
    trace = recorded(tmp_path, MATRIX + source)
    assert len(trace.table("graphs")["name"]) == 1 and "launch_without_record" not in reasons(trace)


def test_a_captured_optimizer_step_is_noted(tmp_path):
    source = """
x.requires_grad_().grad = torch.ones_like(x)
optimizer = torch.optim.Adam([x], capturable=True)
optimizer.step()
with torch.cuda.graph(torch.cuda.CUDAGraph()): optimizer.step()
"""
    kprof("run", script(tmp_path, MATRIX + source), cwd=tmp_path)
    assert "step_in_graph" in reasons(kp.load(tmp_path / "job.pftrace"))


def test_streams_and_their_waits(tmp_path):
    source = """
side = torch.Stream("cuda")
with kp.record("run.pftrace"):
    x @ x
    side.wait_stream(torch.accelerator.current_stream())
    with side, kp.annotate("aside", stream=side): x.sin()
    side.synchronize()
"""
    trace = recorded(tmp_path, MATRIX + source)
    assert len(set(trace.table("kernels")["track"])) == 2 and "wait" in trace.table("events")["kind"]
    assert any(row["track"].startswith("CUDA stream") for row in rows(trace.table("ranges")))


def test_with_one_queue_the_job_never_waits_for_an_anchor(tmp_path):
    source = """
with kp.record("run.pftrace"):
    torch.cuda._sleep(4 * 10**9)
    done = torch.cuda.Event()
    done.record()
    with kp.annotate("queued", stream=torch.cuda.current_stream()): pass
    assert not done.query()
"""
    trace = recorded(tmp_path, MATRIX + source, env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
    assert "stream_range_untimed" not in reasons(trace)


def test_triton_kernels_are_named(tmp_path):
    source = "f = torch.compile(lambda x: x.sin() * x)\nf(x)\nwith kp.record('run.pftrace'): f(x)"
    (kernel,) = rows(recorded(tmp_path, MATRIX + source).table("kernels"))
    assert kernel["name"].startswith("triton_poi_fused") and kernel["device"] == "GPU 0"


def test_nccl_with_one_rank(tmp_path):
    source = """
import torch.distributed as dist
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
with kp.record("run.pftrace", all_ranks=True):
    dist.all_gather_into_tensor(torch.empty_like(x), x), dist.all_reduce(x), x.sin(), kp.step()
dist.destroy_process_group()
"""
    trace = recorded(tmp_path, MATRIX + source)
    assert any(name.startswith("nccl:") for name in trace.table("events")["name"]) and "aten::sin" in operators(trace)
    assert not [note for note in trace.notes if note.severity == "loss"]


def test_kineto_accepts_our_limits_and_loses_no_launch(tmp_path):
    """The cost of recording is reported, and not judged: `pytest -m gpu -rP` shows it."""
    source = """
def timed():
    started = time.perf_counter()
    for _ in range(50_000): x[0].sin_()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / 50_000 * 1e6
plain = timed()
with kp.record("run.pftrace"): print(f"{plain:.1f} µs a launch, and {timed():.1f} µs while recording")
"""
    done = python(tmp_path, MATRIX + source)
    sys.stdout.write(done.stdout)
    assert len(kp.load(tmp_path / "run.pftrace").table("kernels")["name"]) == 50_000 and "WARNING" not in done.stderr


def test_when_cupti_is_taken_the_user_sees_why(tmp_path):
    source = """
import ctypes
cupti = ctypes.CDLL(next(line.split()[-1] for line in open("/proc/self/maps") if "libcupti" in line))
callback = ctypes.CFUNCTYPE(None)(lambda: None)
assert cupti.cuptiSubscribe(ctypes.byref(ctypes.c_void_p()), callback, None) == 0
with kp.record("run.pftrace"): x.sin()
"""
    if pytest.importorskip("torch").version.hip:
        pytest.skip("needs CUPTI")
    said = python(tmp_path, MATRIX + source).stderr
    assert "CUPTI" in said or "GPU 0" in kp.load(tmp_path / "run.pftrace").table("kernels")["device"]


def test_the_example(tmp_path):
    run(sys.executable, ROOT / "examples" / "cuda_streams.py", cwd=tmp_path)
    trace = kp.load(tmp_path / "cuda.pftrace")
    assert [row["step"] for row in rows(trace.table("graphs"))] == [0, 1, 2]
    assert [row["bytes"] for row in rows(trace.table("copies")) if "HtoD" in row["name"]] == [2048 * 2048 * 4] * 3
    timed = [
        row for row in rows(trace.table("ranges")) if row["name"] == "replay" and row["track"].startswith("CUDA stream")
    ]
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
    trace = recorded(tmp_path, MATRIX + source)
    (drawn,) = (row for row in rows(trace.table("ranges")) if (row["name"], row["track"]) == ("backward", "ranges"))
    kernels = rows(trace.table("kernels"))
    assert kernels and all(drawn["start_ns"] <= row["start_ns"] and row["end_ns"] <= drawn["end_ns"] for row in kernels)
