"""Jobs that are stopped, stuck, killed or out of disk."""

import contextlib
import signal
import subprocess
import sys
import textwrap
import time

import pytest

import kprof_trace as kp
from tests.support import Seen, python, reasons, script

MARKED = {"kprof_repaired": "range_left_open"}


@contextlib.contextmanager
def started(folder, source, *arguments):
    """Yield the process once it has printed a line."""
    prelude = (
        "import os, signal, sys, time, kprof_trace as kp\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    )
    command = [sys.executable, "-u", script(folder, prelude + textwrap.dedent(source)), *arguments]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout.readline() == "ready\n", job.stderr.read()
            time.sleep(0.3)
            yield job
        finally:
            job.kill()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_the_trace_and_then_ends_the_job(tmp_path, number):
    source = """
        import torch
        with kp.record("run.pftrace"), kp.annotate("waiting"):
            torch.ones(1).sin()
            print("ready")
            time.sleep(60)
    """
    with started(tmp_path, source) as job:
        job.send_signal(number)
        assert job.wait(30) == -number
    seen = Seen(tmp_path / "run.pftrace")
    assert (seen.one("waiting").args, seen.one("aten::sin").row) == (MARKED, seen.one("waiting").row)
    assert [s.row[-1].endswith(f"stack at {number.name}") for s in seen.slices if "job.py(" in s.name] == [True]
    assert reasons(kp.load(tmp_path / "run.pftrace")) == {"interrupted": 1, "range_left_open": 1}


@pytest.mark.parametrize("flush_every", [None, 1])
@pytest.mark.parametrize("ending", ["os._exit(3)", "stop.append(1)"])
def test_the_jobs_own_handler_runs_after_the_save(tmp_path, flush_every, ending):
    source = f"""
        stop = []
        with kp.record("run.pftrace", flush_every={flush_every}), kp.annotate("epoch"):
            assert signal.signal(signal.SIGTERM, lambda *_: {ending}) == signal.SIG_DFL
            kp.step()
            print("ready")
            while not stop: time.sleep(0.01)
            kp.mark("wound down")
            kp.step()
        assert signal.getsignal(signal.SIGTERM).__name__ == "<lambda>"
    """
    with started(tmp_path, source) as job:
        job.terminate()
        assert job.wait(30) == (3 if "exit" in ending else 0)
    seen = Seen(tmp_path / "run.pftrace")
    assert seen.one("epoch").args == MARKED
    assert [s.ts < seen.one("epoch").ts + seen.one("epoch").dur for s in seen.named("wound down")] == [True] * (
        "stop" in ending
    )


@pytest.mark.parametrize(("engine", "threads"), [("kineto", False), ("kineto", True), ("native", True)])
def test_a_watchdog_saves_a_rank_that_is_blocked_in_a_collective(tmp_path, engine, threads):
    source = f"""
        import torch, torch.distributed as dist
        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", init_method="file://{tmp_path}/store", rank=rank, world_size=2)
        parent = os.getppid()
        while rank and os.getppid() == parent: time.sleep(0.1)  # this rank never joins
        if rank: os._exit(0)
        def synchronise():
            print("ready")
            dist.all_reduce(torch.ones(1))
        with kp.record("run.pftrace", engine="{engine}", threads={threads}), kp.annotate("gradients"):
            torch.ones(1).sin()
            synchronise()
    """
    with started(tmp_path, source) as job:
        job.terminate()
        assert job.wait(30) == -signal.SIGTERM
    seen, notes = Seen(tmp_path / "run.rank0.pftrace"), reasons(kp.load(tmp_path / "run.rank0.pftrace"))
    stack = [s.name.rpartition(": ")[2] for s in seen.slices if "MainThread) · stack" in s.row[-1]]
    assert (stack[:2], stack[-1], seen.one("gradients").args) == (["<module>", "synchronise"], "all_reduce", MARKED)
    assert (len(seen.named("aten::sin")), "wrong_thread" in notes, notes["main_thread_stuck"]) == (
        threads,
        not threads,
        1,
    )


def test_native_code_that_holds_the_gil_cannot_make_the_job_unkillable(tmp_path):
    source = """
        import ctypes
        with kp.record("run.pftrace", flush_every=1):
            kp.step()
            libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
            print("ready")
            libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)
    """
    with started(tmp_path, source) as job:
        job.terminate()
        assert job.wait(30) == -signal.SIGTERM and "holds the GIL" in job.stderr.read()
    assert Seen(tmp_path / "run.pftrace").one("ProfilerStep#0")


def test_after_sigkill_a_rolling_file_opens_up_to_its_last_flush(tmp_path):
    source = """
        with kp.record("run.pftrace", flush_every=1):
            for step in range(10**6):
                for _ in range(200):
                    with kp.annotate("work"): pass
                kp.step()
                if step == 3: print("ready")
    """
    with started(tmp_path, source) as job:
        job.kill()
        job.wait()
    flushed = len(kp.load(tmp_path / "run.pftrace").table("steps")["step"])
    assert flushed > 3 and len(Seen(tmp_path / "run.pftrace").named("work")) >= 200 * (flushed - 1)


def test_a_full_disk_loses_only_what_did_not_fit_and_says_so(tmp_path):
    source = """
        import os, resource, torch, kprof_trace as kp
        limit = lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
        with kp.record("run.pftrace", flush_every=1):
            for step in range(6):
                if step in (2, 4):
                    limit(os.path.getsize("run.pftrace") + 100 if step == 2 else resource.RLIM_INFINITY)
                for _ in range(50):
                    with kp.annotate("work"): torch.ones(1).sin()
                kp.step()
        print("the job finished")
    """
    done = python(tmp_path, source, env={"TMPDIR": str(tmp_path)})
    trace = kp.load(tmp_path / "run.pftrace")
    assert done.stdout == "the job finished\n" and "run.pftrace: cannot be written: File too large" in done.stderr
    assert list(trace.table("steps")["step"]) == [0, 1, 4, 5]
    assert [note.detail for note in trace.notes if note.reason == "write_failed"] == ["step 2; step 3"]
    assert len(Seen(tmp_path / "run.pftrace").named("aten::sin")) == 200
