"""Jobs that fail, are stopped or are looked into while they run on a GPU."""

import signal
import subprocess
import sys

import pytest

import kprof_trace as kp
from tests.gpu.jobs import MATRIX, job, operators, recorded, serious_notes
from tests.support import kprof, needs_a_quiet_moment, reasons, rows, script

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("options", ["", "memory=True"])
def test_out_of_memory(tmp_path, options):
    source = f"with kp.record('run.pftrace', {options}): x.sin(), torch.empty(2**40, device='cuda')"
    assert "OutOfMemoryError" in job(tmp_path, MATRIX, source, status=1).stderr.splitlines()[-1]
    trace = kp.load(tmp_path / "run.pftrace")
    assert operators(trace) == ["aten::sin"] and serious_notes(trace) == []


@pytest.mark.parametrize("options", ["", "engine='kineto'", "engine='native', flush_every=1", "keep_last=3"])
def test_a_device_side_assertion(tmp_path, options):
    source = f"""
        stream = torch.cuda.current_stream()
        with kp.record("run.pftrace", {options}):
            with kp.annotate("good", stream=stream): x.sin(), torch.cuda.synchronize()
            kp.step()
            with kp.annotate("bad", stream=stream): x[torch.tensor([2000], device="cuda"), 0].sum().item()
    """
    said = job(tmp_path, MATRIX, source, status=1, env={"STANDIN_GPU_FAULT": "index_elementwise"}).stderr
    assert said.count("Traceback") == 1 and "device-side assert" in said
    trace = kp.load(tmp_path / "run.pftrace")
    assert "aten::index" in trace.table("operators")["name"] and "source_failed" not in reasons(trace)
    if "keep_last" not in options:
        assert operators(trace)[0] == "aten::sin" and "device_failed" in reasons(trace)


def test_sigterm_while_the_host_waits_for_a_kernel_that_never_ends(tmp_path):
    source = """
        with kp.record("run.pftrace"):
            x.sin(), torch.cuda.synchronize(), torch.cuda._sleep(60 * 10**9)
            threading.Timer(0.2, os.kill, (os.getpid(), 15)).start()
            x.sum().item()
    """
    trace = recorded(tmp_path, MATRIX, source, status=-signal.SIGTERM, timeout=40)
    assert operators(trace)[0] == "aten::sin" and "aten::item" in trace.table("operators")["name"]


@needs_a_quiet_moment
def test_the_flight_recorder_leaves_cupti_off_and_times_steps_on_the_gpu(tmp_path):
    source = """
        with kp.record("run.pftrace", keep_last=20, save_slow=3):
            for step in range(12): x.sin(), torch.cuda._sleep(10**7 * (20 if step == 9 else 2)), kp.step()
    """
    trace = recorded(tmp_path, MATRIX, source)
    assert reasons(trace) == {"device_work_not_kept": 1} and not len(trace.table("kernels")["name"])
    times = [row["time_ns"] for row in rows(trace.table("steps"))]
    assert times[9] == pytest.approx(10 * times[5], rel=0.3)
    assert [path.name for path in tmp_path.glob("run.slow*")] == ["run.slow9.pftrace"]


def test_a_running_job_is_dumped_with_its_kernels_and_recovered_after_a_kill(tmp_path):
    source = "kp.step(), print(flush=True)\nwhile True: x.sin(), time.sleep(0.01), kp.step()"
    command = [sys.executable, "-m", "kprof_trace", "run", "--keep-last", "5", script(tmp_path, MATRIX + source)]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            kprof("dump", process.pid, "--steps", "3", "-o", tmp_path / "full.pftrace")
        finally:
            process.kill()
    assert operators(kp.load(tmp_path / "full.pftrace")) == ["aten::sin"] * 3
    kprof("recover", tmp_path / "job.pftrace")
    trace = kp.load(tmp_path / "job.pftrace")
    assert "aten::sin" in trace.table("operators")["name"] and not len(trace.table("kernels")["name"])
