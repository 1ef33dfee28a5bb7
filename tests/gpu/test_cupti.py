"""Our own collector of GPU work, which `engine="native"` uses."""

import json
import subprocess
import sys

import pytest

import kprof_trace as kp
from kprof_trace.doctor.engines import differences_between
from tests.capture.test_cuda import PRELUDE as WITHOUT_TORCH
from tests.gpu.jobs import MATRIX, PRELUDE, assert_joined_in_perfetto, job, operators, recorded, serious_notes
from tests.support import kprof, needs_a_quiet_moment, reasons, rows, script

pytestmark = pytest.mark.gpu
NATIVE = "kp.record('run.pftrace', engine='native'"


def engine_of(trace):
    return trace.table("devices")["properties"][0]["recorded by"]


@needs_a_quiet_moment
def test_both_engines_agree_on_an_eager_a_compiled_and_a_graphed_model(tmp_path):
    source = """
        layers = torch.nn.Linear(4096, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 4096), torch.nn.LayerNorm(4096)
        model, batch = torch.nn.Sequential(*layers).cuda().requires_grad_(False), torch.ones(8, 4096).pin_memory()
        x, compiled, graph = torch.empty(16384, 4096, device="cuda"), torch.compile(model), torch.cuda.CUDAGraph()
        def replay(x): return graph.replay() or out
        for engine in ("native", "auto"):
            for name, forward in (("eager", model), ("compiled", compiled), ("graphed", replay)):
                with kp.record(f"{name}.{engine}.pftrace", engine=engine, steps="2:7"):
                    if forward is replay:
                        graph.reset()
                        with torch.cuda.graph(graph): out = model(x)
                    for step in range(7):
                        with kp.annotate("work" if step == 4 else "other"):
                            x[:8].copy_(batch, non_blocking=True), forward(x).sum().item()
                        kp.step()
    """
    job(tmp_path, PRELUDE, source)
    for name in ("eager", "compiled", "graphed"):
        ours, kinetos = (kp.load(tmp_path / f"{name}.{engine}.pftrace") for engine in ("native", "auto"))
        assert (engine_of(ours), engine_of(kinetos)) == ("kprof_trace", "Kineto") and serious_notes(ours) == []
        # Its last check wants every kernel in one range.
        assert [text for text in differences_between(ours, kinetos) if "off the CPU's clock" not in text] == []
        assert ours.table("kernels")["flops"].tolist() == kinetos.table("kernels")["flops"].tolist()
        own, their = (kp.explain(trace).to_dict() for trace in (ours, kinetos))
        assert own["bound"] == their["bound"] == "compute"
        assert own["findings"][0]["id"] == their["findings"][0]["id"]  # smaller ones follow the machine's load
        assert own["step_ns"] == pytest.approx(their["step_ns"], rel=0.15)
    assert_joined_in_perfetto(tmp_path / "eager.native.pftrace")


@pytest.mark.parametrize(
    "first_line", ["", "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0); import time; time.sleep(0.3)"]
)
def test_a_job_without_torch(tmp_path, first_line):
    source = """
spin(stream, 5)
call("cuEventRecord", event := call("cuEventCreate", 0), stream), call("cuStreamWaitEvent", other_stream, event, 0)
spin(other_stream, 7), call("cuStreamSynchronize", other_stream), spin(stream, 20)
assert "torch" not in sys.modules
"""
    kprof("run", "--engine", "native", script(tmp_path, first_line + WITHOUT_TORCH + source), cwd=tmp_path)
    trace = kp.load(tmp_path / "job.pftrace")
    kernels = rows(trace.table("kernels"))
    assert [row["duration_ns"] / 1e6 for row in kernels] == pytest.approx([5, 7, 20], rel=0.05)
    assert {row["name"] for row in kernels} == {"spin_kernel"} and serious_notes(trace) == []
    (wait,) = [row["args"] for row in rows(trace.table("events")) if row["name"] == "Stream Wait Event"]
    assert (wait["wait_on_stream"], wait["stream"]) == (kernels[0]["args"]["stream"], kernels[1]["args"]["stream"])
    assert len(trace.table("devices")["name"]) == 1 and trace.table("devices")["model"][0].startswith("NVIDIA")


def test_a_recording_may_end_during_a_capture_and_leaves_no_wrapper_behind(tmp_path):
    source = f"""
        profile = torch.autograd.profiler.profile
        def wrapped(): return vars(torch.cuda.CUDAGraph)["capture_begin"], vars(profile)["__exit__"]
        before, graph, recording = wrapped(), torch.cuda.CUDAGraph(), {NATIVE}).start()
        x.sin()
        with torch.cuda.graph(graph): x.cos(), recording.stop(), x.tan()
        graph.replay(), torch.cuda.synchronize()
        assert wrapped() == before
    """
    trace = recorded(tmp_path, MATRIX, source)
    assert "aten::sin" in operators(trace) and "aten::cos" not in operators(trace) and serious_notes(trace) == []


def test_a_kernel_that_never_ends_does_not_keep_the_recording_from_ending(tmp_path):
    source = f"""
        from kprof_trace.capture.collectors.cupti import collector
        collector._WAIT_SECONDS = 0.3
        with {NATIVE}, flush_every=1): x.sin(), torch.cuda._sleep(10**12), kp.step(), x.cos(), kp.step()
        os._exit(0)
    """
    trace = recorded(tmp_path, MATRIX, source, timeout=40)
    marks = [name for name in trace.table("events")["name"] if name.startswith("not finished: ")]
    assert operators(trace) == ["aten::sin"] and reasons(trace)["work_unfinished"] == len(marks) == 2
    assert "spin_kernel" in marks[0]


def test_a_dump_shows_the_last_kernels_and_the_launch_that_has_not_finished(tmp_path):
    """The host runs ten steps ahead of the kernel that hangs, which is more than are kept."""
    source = """
for step in range(25):
    x.sin(), time.sleep(0.002)
    if step == 14: x.cos(), torch.cuda._sleep(10**12)
    kp.step()
    if step == 5: print(flush=True), input()
    if 5 < step < 10: time.sleep(0.3)
print(flush=True), torch.cuda.synchronize()
"""
    command = [sys.executable, "-m", "kprof_trace", "run", "--engine", "native", "--keep-last", "3"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, script(tmp_path, MATRIX + source)], cwd=tmp_path, **pipes) as process:
        try:
            process.stdout.readline()
            kprof("dump", process.pid, "-o", tmp_path / "healthy.pftrace")
            process.stdin.write(b"\n"), process.stdin.flush(), process.stdout.readline()
            subprocess.run(["sleep", "2"], check=True)
            kprof("dump", process.pid, "-o", tmp_path / "hung.pftrace")
        finally:
            process.kill()
    healthy, hung = (kp.load(tmp_path / f"{name}.pftrace") for name in ("healthy", "hung"))
    assert operators(healthy) == ["aten::sin"] * 3 and not healthy.notes and engine_of(healthy) == "kprof_trace"
    assert operators(hung) == ["aten::sin", "aten::sin", "aten::cos"]
    found = json.loads(kprof("explain", tmp_path / "hung.pftrace", "--json").stdout)["findings"][0]
    assert found["id"] == "hang" and "The first work that has not finished is spin_kernel" in found["evidence"]
    assert "launch_without_record" not in reasons(hung)
    kprof("recover", tmp_path / "job.pftrace")
    assert operators(kp.load(tmp_path / "job.pftrace")) == operators(hung)


@needs_a_quiet_moment
def test_the_flight_recorder_keeps_the_kernels_of_its_last_steps_and_of_a_slow_one(tmp_path):
    source = f"""
        with {NATIVE}, keep_last=4, save_slow=3):
            for step in range(16): x.sin(), torch.cuda._sleep(10**7 * (20 if step == 9 else 2)), kp.step()
    """
    trace = recorded(tmp_path, MATRIX, source)
    steps = [step for step in trace.table("kernels")["step"].tolist() if step is not None]  # others were queued before
    assert steps == [12, 12, 13, 13, 14, 14, 15, 15] and serious_notes(trace) == []
    usual = trace.table("kernels")["duration_ns"][-1]
    assert trace.table("steps")["time_ns"].tolist() == pytest.approx([usual] * 4, rel=0.2)
    slow = rows(kp.load(tmp_path / "run.slow9.pftrace").table("kernels"))
    times = {row["step"]: row["duration_ns"] for row in slow if "spin" in row["name"] and row["step"] is not None}
    assert list(times) == [8, 9, 10] and times[9] == pytest.approx(10 * times[8], rel=0.05)


def test_steps_whose_records_a_kill_loses_are_not_counted(tmp_path):
    source = f"""
        {NATIVE}, keep_last=50).start()
        for step in range(5): x.sin(), kp.step()
        time.sleep(1)
        for step in range(5): torch.cuda._sleep(10**10), kp.step()
        os.kill(os.getpid(), 9)
    """
    job(tmp_path, MATRIX, source, status=-9)
    kprof("recover", "run.pftrace", cwd=tmp_path)
    trace = kp.load(tmp_path / "run.pftrace")
    assert operators(trace) == ["aten::sin"] * 5 and "gpu_records_lag" in reasons(trace)
    assert trace.table("steps")["cut_short"].tolist()[5:] == [True] * 5


@pytest.mark.standin
@needs_a_quiet_moment
def test_a_busy_gpus_last_kernels_outlive_a_kill(tmp_path):
    source = f"""
        x.sum().item(), torch.cuda._sleep(1), {NATIVE}, keep_last=100).start()
        for step in range(200): torch.cuda._sleep(14_000_000), x.sum().item(), kp.step()
        os.kill(os.getpid(), 9)
    """
    job(tmp_path, MATRIX, source, status=-9)
    kprof("recover", "run.pftrace", cwd=tmp_path)
    assert operators(kp.load(tmp_path / "run.pftrace")).count("aten::sum") >= 30
    report = kp.explain(tmp_path / "run.pftrace").to_dict()
    assert report["bound"] == "compute" and report["gpus"][0]["busy_share"] > 0.7


@pytest.mark.standin
@needs_a_quiet_moment
@pytest.mark.parametrize("engine", ["native", "auto"])
def test_steps_under_the_jobs_own_profiler_are_left_out(tmp_path, engine):
    source = f"""
        def step(): torch.cuda._sleep(30_000_000), torch.cuda.synchronize(), kp.step()
        step()
        with kp.record("run.pftrace", engine="{engine}"):
            for _ in range(4): step()
            with torch.profiler.profile():
                for _ in range(8): step()
            for _ in range(5): step()
    """
    trace = recorded(tmp_path, MATRIX, source)
    assert trace.table("steps")["cut_short"].tolist() == [False] * 4 + [True] * 9 + [False] * 4
    report = kp.explain(trace).to_dict()
    assert report["gpus"][0]["busy_share"] > 0.7 and report["step_ns"] == pytest.approx(21.4e6, rel=0.2)


@pytest.mark.standin
def test_it_gives_way_to_nsight_refuses_an_unknown_version_and_counts_what_is_dropped(tmp_path):
    source = """
        from kprof_trace.capture.collectors.cupti import library
        for name in ("NSYS_PROFILING_SESSION_ID", "STANDIN_GPU_DROPS_RECORDS", "STANDIN_GPU_CUPTI_VERSION"):
            library.load.cache_clear()
            os.environ[name] = "140000"
            with kp.record(f"{name}.pftrace", engine="native"):
                x.sin(), x.sin()
                del os.environ[name]
                x.cos()
    """
    said = job(tmp_path, MATRIX, source).stderr
    nsight, unknown, dropped = (
        kp.load(next(tmp_path.glob(f"*{name}*.pftrace"))) for name in ("NSYS", "VERSION", "DROPS")
    )
    assert "not recorded, because another tool, such as nsys" in said and reasons(nsight) == {"no_device_records": 1}
    assert not len(nsight.table("kernels")["name"])
    assert "version 140000 are not known" in unknown.notes[0].message and engine_of(unknown) == "Kineto"
    assert operators(unknown) == ["aten::sin", "aten::sin", "aten::cos"]
    assert reasons(dropped)["cupti_dropped"] == 4 and operators(dropped) == ["aten::cos"]  # two launches and kernels
