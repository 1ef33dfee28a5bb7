"""A GPU's state, through NVML."""

import os

import pytest

import kprof_trace as kp
from tests.gpu.jobs import job
from tests.support import Seen, kprof, needs_a_quiet_moment

pytestmark = pytest.mark.gpu
plants_a_fault = pytest.mark.skipif("STANDIN_GPU" not in os.environ, reason="only the stand-in's state can be set")

LOOP = """
import os, subprocess, sys, threading, time, torch, kprof_trace as kp
x = torch.ones(4096, 4096, device="cuda")
def train(steps):
    for _ in range(steps):
        (x @ x)[0, 0].item(), kp.step()
train(2)
"""


def findings(folder):
    return {found["id"]: found for found in kp.explain(folder / "run.pftrace").to_dict()["findings"]}


def test_only_the_gpu_in_use_has_counters(tmp_path):
    job(tmp_path, LOOP, "with kp.record('run.pftrace'): train(100)")
    counters = kp.load(tmp_path / "run.pftrace").table("counters")
    assert {"SM clock", "memory clock", "power", "temperature", "GPU utilization"} <= set(counters["name"])
    assert set(counters["device"][counters["name"] == "SM clock"]) == {"GPU 0"}
    assert not {"slowdown", "shared-gpu"} & set(findings(tmp_path))
    assert findings(tmp_path).get("sync", {"line": "job.py"})["line"].startswith("job.py")


@plants_a_fault
@needs_a_quiet_moment  # on a busy machine a reading costs more, and so they become rare
@pytest.mark.parametrize("options", ["", "keep_last=200"])
@pytest.mark.parametrize(("bits", "reason"), [(0x20, "heat"), (0x4, "the power cap"), (0x88, "the power brake")])
def test_a_fall_in_the_clock_is_named_with_its_reason(tmp_path, options, bits, reason):
    source = f"""
        with kp.record("run.pftrace", {options}):
            train(60)
            os.environ.update(STANDIN_GPU_CLOCK_MHZ="900", STANDIN_GPU_CLOCK_REASONS="{bits}")
            train(60)
    """
    job(tmp_path, LOOP, source)
    evidence = findings(tmp_path)["slowdown"]["evidence"]
    assert f"throttled by {reason}" in evidence and "900 MHz" in evidence and "1410" in evidence
    assert {value for _, value in Seen(tmp_path / "run.pftrace").machine["SM clock"]} == {1410, 900}


@plants_a_fault
@needs_a_quiet_moment
@pytest.mark.parametrize("options", ["", "keep_last=200"])
def test_busy_cores_do_not_hide_a_throttled_gpu(tmp_path, options):
    source = f"""
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        rival = subprocess.Popen([sys.executable, "-c", "import os\\nwhile os.getppid() == %d: pass" % os.getpid()])
        def work(steps):
            for _ in range(steps):
                until = time.thread_time() + 0.02  # far longer than the kernel, however fast the CPU is
                while time.thread_time() < until: sum(range(1000))
                train(1)
        with kp.record("run.pftrace", {options}):
            work(40), os.environ.update(STANDIN_GPU_CLOCK_MHZ="450", STANDIN_GPU_CLOCK_REASONS="4"), work(40)
        rival.kill()
    """
    job(tmp_path, LOOP, source)
    assert {"cpu-contention", "slowdown"} <= set(findings(tmp_path))


@plants_a_fault
def test_a_clock_that_was_not_read_after_the_fall_is_not_said_to_have_held(tmp_path):
    source = """
        from kprof_trace.capture import active
        from kprof_trace.capture.collectors.sampling import SamplingCollector
        with kp.record("run.pftrace"):
            train(30), active.session.collectors.context.collectors.get(SamplingCollector).close()
            os.environ.update(STANDIN_GPU_CLOCK_MHZ="900"), train(30)
    """
    job(tmp_path, LOOP, source)
    assert "clock" not in findings(tmp_path)["slowdown"]["evidence"]


@plants_a_fault
def test_other_processes_are_counted(tmp_path):
    job(tmp_path, LOOP, "with kp.record('run.pftrace'): train(80)", env={"STANDIN_GPU_OTHER_PROCESSES": "2"})
    assert findings(tmp_path)["shared-gpu"]["title"] == "GPU 0 is shared with 2 other processes"


@pytest.mark.parametrize(
    ("stuck", "is_working"),
    [("torch.cuda._sleep(10**11), torch.cuda.synchronize()", True), ("threading.Event().wait()", False)],
)
def test_a_kernel_that_never_ends_is_told_from_a_deadlock(tmp_path, stuck, is_working):
    source = f"""
        kp.record("run.pftrace", keep_last=5).start(), train(10)
        threading.Timer(2.5, os.kill, [os.getpid(), 9]).start()
        {stuck}
    """
    job(tmp_path, LOOP, source, status=-9)
    kprof("recover", "run.pftrace", cwd=tmp_path)
    report = kp.explain(tmp_path / "run.pftrace").to_dict()
    assert report["hang"]["is_gpu_working"] is is_working and ("still working" in report["verdict"]) == is_working
