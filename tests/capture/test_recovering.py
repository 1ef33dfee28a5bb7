"""The buffer brings a killed job's trace back, and costs a living job little."""

import gzip
import os
import random
import signal
import subprocess
import sys
import time

import pytest

import kprof_trace as kp
from tests.capture.test_surviving import negations_in
from tests.support import ROOT, Seen, kprof, python, script

RELEASED = ROOT / "tests" / "data" / "version2"


KILLED_JOB = """
    import os, sys, time, torch, kprof_trace as kp
    def work():
        x = torch.ones(1)
        for step in range(6):
            with kp.annotate("forward", batch=step):
                for _ in range(12_000): x.neg()
            kp.counter("loss", step)
            if step == 5:
                time.sleep(0.7)  # a backup may be half a second behind
                print("ready", flush=True)
            kp.step()
    if len(sys.argv) > 1:
        with kp.record("run.pftrace", **eval(sys.argv[1])): work()
    else:
        work()
"""
MODES = {
    "plain": ["job.py", "{}"],
    "window": ["job.py", "dict(steps=(0, 6))"],
    "rolling": ["job.py", "dict(flush_every=3)"],
    "flight": ["job.py", "dict(keep_last=10)"],
    "all ranks": ["job.py", "dict(all_ranks=True)"],
    "run": ["-m", "kprof_trace", "run", "-o", "run.pftrace", "job.py"],
    "children": ["-m", "kprof_trace", "run", "--children", "-o", "run.pftrace", "job.py"],
}


@pytest.mark.parametrize("mode", MODES)
def test_a_kill_at_any_moment_of_saving_leaves_the_trace_or_its_buffer(tmp_path, mode):
    """The first run is not killed. It shows how long a save takes, and the kills are spread over that."""
    generator, saving_seconds, trials, recovered = random.Random(mode), None, 4, 0
    for trial in range(trials + 1):
        folder = tmp_path / str(trial)
        folder.mkdir()
        script(folder, KILLED_JOB)
        with subprocess.Popen(
            [sys.executable, *MODES[mode]], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as job:
            assert job.stdout.readline() == b"ready\n", job.stderr.read()
            began = time.monotonic()
            if saving_seconds is None:
                assert b"wrote" in job.stderr.readline()
                saving_seconds = time.monotonic() - began
            else:
                time.sleep(saving_seconds * (trial - generator.random()) / trials * (trial > 1))
                job.kill()
        if list(folder.glob("*.flight")):
            recovered += 1
            kprof("recover", "run.pftrace", cwd=folder)
        trace = kp.load(folder / "run.pftrace")
        assert negations_in(trace) == 72_000
        assert [values["batch"] for values in trace.table("ranges")["args"] if "batch" in values] == list(range(6))
        assert trace.table("steps")["step"].tolist() in (list(range(5)), list(range(6)))
        assert not list(folder.glob("*.flight"))
    assert recovered and Seen(trace.select(categories="user_annotation").save(folder / "cut.pftrace")).named("forward")


@pytest.mark.parametrize("options", ["", "flush_every=2"])
def test_what_follows_a_save_at_a_signal_is_recovered_beside_it(tmp_path, options):
    source = f"""
        import os, signal, time, torch, kprof_trace as kp
        signal.signal(signal.SIGTERM, lambda *_: None)
        with kp.record("run.pftrace", {options}), kp.annotate("epoch"):
            for step in range(7):
                with kp.annotate("forward"): torch.ones(1).neg()
                if step == 4: os.kill(os.getpid(), signal.SIGTERM)
                kp.step()
            time.sleep(1.5)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    python(tmp_path, source, status=-9)
    kprof("recover", "run.pftrace", cwd=tmp_path)
    seen = Seen(tmp_path / "run.pftrace")
    assert [len(seen.named(name)) for name in ("forward", "aten::neg", "epoch")] == [7, 7, 1]
    assert kp.load(tmp_path / "run.pftrace").table("steps")["step"].tolist() == list(range(7))


def test_ranges_that_began_many_flushes_ago_are_recovered(tmp_path):
    source = """
        import os, time, kprof_trace as kp
        with kp.record("run.pftrace", flush_every=1), kp.annotate("job", sizes=[1, 2]):
            with kp.annotate("epoch", number=3):
                for _ in range(4):
                    for _ in range(5000): kp.mark("tick")  # more than a chunk
                    kp.step(), time.sleep(0.6)
            time.sleep(1.5)
            os.kill(os.getpid(), 9)
    """
    python(tmp_path, source, status=-9)
    kprof("recover", "run.pftrace", cwd=tmp_path)
    seen = Seen(tmp_path / "run.pftrace")
    assert (seen.one("epoch").parent, seen.one("epoch").args) == ("job", {"number": 3})
    assert seen.one("job").args["kprof_repaired"] == "range_left_open"
    epoch, ticks = seen.one("epoch"), seen.named("tick")
    assert len(ticks) == 20_000 and epoch.ts <= ticks[0].ts < ticks[-1].ts < epoch.ts + epoch.dur
    assert epoch.row == ticks[0].row


@pytest.mark.parametrize("engine", ["native", "kineto"])
def test_a_kill_after_kinetos_export_loses_nothing_of_it(tmp_path, engine):
    source = f"""
        import os, sys, torch, kprof_trace as kp
        def die(event, arguments):
            if event == "open" and str(arguments[0]).endswith(".tmp") and armed: os.kill(os.getpid(), 9)
        armed = False
        sys.addaudithook(die)
        with kp.record("run.pftrace", engine="{engine}"):
            for _ in range(3):
                with kp.annotate("forward"): torch.ones(1).neg()
                kp.step()
            armed = True
    """
    (tmp_path / "tmp").mkdir()
    python(tmp_path, source, status=-9, env={"TMPDIR": str(tmp_path / "tmp")})
    kprof("recover", "run.pftrace", cwd=tmp_path)
    assert [found.parent for found in Seen(tmp_path / "run.pftrace").named("aten::neg")] == ["forward"] * 3
    assert not list((tmp_path / "tmp").glob("kprof-raw*"))


def test_a_rolling_backup_reuses_its_room(tmp_path):
    source = """
        import glob, os, time, torch, kprof_trace as kp
        x, sizes = torch.ones(1), []
        with kp.record("run.pftrace", flush_every=1):
            for step in range(8):
                for _ in range(30_000): x.neg()
                kp.step()
                time.sleep(0.6)
                sizes.append(os.path.getsize(*glob.glob("*.flight")))
        print(sizes[-1] <= 3 * sizes[0], sizes)
    """
    assert python(tmp_path, source).stdout.startswith("True")


def test_a_failed_save_keeps_the_buffer(tmp_path):
    source = """
        import resource, time, kprof_trace as kp
        with kp.record("run.pftrace", keep_last=5):
            kp.mark("precious")
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
    """
    assert "kprof recover" in python(tmp_path, source).stderr
    kprof("recover", "run.pftrace", cwd=tmp_path)
    assert Seen(tmp_path / "run.pftrace").one("precious")


RESTARTED = """
    import os, signal, sys, time, kprof_trace as kp
    attempt, killed = sys.argv[1:]
    with kp.record("run.pftrace", keep_last=5):
        kp.mark(f"attempt {attempt}")
        os.kill(os.getpid(), signal.SIGKILL if os.environ["RANK"] in killed else signal.SIGTERM)
"""


@pytest.mark.parametrize("output", [[], ["-o", "out/"]])
@pytest.mark.parametrize(("first_size", "first_killed"), [(2, "0"), (2, "01"), (3, "2")])
def test_recover_takes_the_last_run_alone(tmp_path, output, first_size, first_killed):
    for attempt, size, killed in ((1, first_size, first_killed), (2, 2, "1")):
        for rank in range(size):
            python(tmp_path, RESTARTED, attempt, killed, env={"RANK": str(rank), "WORLD_SIZE": str(size)}, status=None)
    assert "is from an earlier run" in kprof("recover", "run.pftrace", *output, cwd=tmp_path).stderr
    written = sorted((tmp_path / "out" if output else tmp_path).glob("*.pftrace"))
    assert [path.name for path in written] == ["run.rank0.pftrace", "run.rank1.pftrace"][bool(output) :]
    assert all(Seen(path).one("attempt 2") for path in written)
    assert len(list(tmp_path.glob("*.flight"))) == len(first_killed)


@pytest.mark.parametrize("killed_job", ["does nothing", "ran beside another"])
def test_recover_spares_a_good_trace(tmp_path, killed_job):
    source = """
        import os, subprocess, sys, time, kprof_trace as kp
        with kp.record("run.pftrace"):
            if sys.argv[1] == "good":
                kp.mark("good")
                sys.exit()
            if sys.argv[1] != "does nothing":
                kp.mark("killed")
                subprocess.run([sys.executable, __file__, "good"])
            time.sleep(1.2)
            os.kill(os.getpid(), 9)
    """
    python(tmp_path, source, "good")
    python(tmp_path, source, killed_job, status=-9)
    kprof("recover", "run.pftrace", cwd=tmp_path, status=0 if killed_job == "does nothing" else 2)
    assert Seen(tmp_path / "run.pftrace").one("good")
    if killed_job != "does nothing":
        kprof("recover", "run.pftrace", "-o", "killed.pftrace", cwd=tmp_path)
        assert Seen(tmp_path / "killed.pftrace").one("killed")


def test_what_a_killed_run_had_flushed_outlives_its_restart_for_as_long_as_its_buffer(tmp_path):
    source = """
        import os, sys, time, torch, kprof_trace as kp
        class Data(list):
            def __getitem__(self, index):
                with kp.annotate("decode"): return index
        with kp.record("run.pftrace", flush_every=4):
            for _ in torch.utils.data.DataLoader(Data(range(int(sys.argv[1]))), num_workers=1, prefetch_factor=1):
                time.sleep(0.1)
                kp.step()
            if sys.argv[1] != "2": time.sleep(1.2), os.kill(os.getpid(), 9)
    """
    for steps, status in ((11, -9), (2, 0)):
        python(tmp_path, source, steps, status=status)
    kprof("recover", *tmp_path.glob("*.flight"), "-o", "killed.pftrace", cwd=tmp_path)
    assert kp.load(tmp_path / "killed.pftrace").table("steps")["step"].tolist() == list(range(11))
    assert len(Seen(tmp_path / "killed.pftrace").named("decode")) == 11
    for steps, status in ((5, -9), (2, 0)):
        python(tmp_path, source, steps, status=status)
    next(tmp_path.glob("*.flight")).unlink()
    python(tmp_path, source, 2)
    assert sorted(os.listdir(tmp_path)) == ["job.py", "killed.pftrace", "run.pftrace"]


def test_old_buffers_are_told_of_and_shrunk_but_kept(tmp_path):
    for attempt in range(3):
        done = python(tmp_path, RESTARTED, attempt, "0", env={"RANK": "0"}, status=-9)
    assert "2 buffers of killed runs" in done.stderr
    sizes = {path: path.stat().st_size >> 20 for path in tmp_path.glob("*.flight")}
    assert sorted(sizes.values()) == [0, 0, 64]
    kprof("recover", min(sizes, key=sizes.get), "-o", "old.pftrace", cwd=tmp_path)
    assert {"attempt 0", "attempt 1"} & set(kp.load(tmp_path / "old.pftrace").table("events")["name"])


def test_a_flight_recorder_that_is_short_of_room_runs_with_less(tmp_path):
    source = """
        import glob, os, resource, kprof_trace as kp
        resource.setrlimit(resource.RLIMIT_FSIZE, (10 << 20, resource.RLIM_INFINITY))
        with kp.record("run.pftrace", keep_last=5):
            kp.mark("kept")
            print(os.path.getsize(*glob.glob("*.flight")) >> 20)
    """
    done = python(tmp_path, source)
    assert (done.stdout, "a buffer of 8 MB" in done.stderr) == ("8\n", True)
    assert Seen(tmp_path / "run.pftrace").one("kept")


@pytest.mark.parametrize("options", ["", "keep_last=5"])
def test_a_buffer_that_is_truncated_does_not_harm_the_job(tmp_path, options):
    source = f"""
        import glob, os, torch, kprof_trace as kp
        with kp.record("run.pftrace", {options}):
            for step in range(6):
                if step == 3: os.truncate(*glob.glob("*.flight"), 0)
                for _ in range(5000): torch.ones(1).neg()
                kp.step()
        print("finished")
    """
    assert python(tmp_path, source).stdout == "finished\n"
    assert kp.load(tmp_path / "run.pftrace").table("steps")["step"].tolist()[-2:] == [4, 5]


def test_the_buffer_that_replaces_a_truncated_one_keeps_its_rank(tmp_path):
    source = """
        import glob, os, kprof_trace as kp
        with kp.record("run.pftrace", keep_last=5):
            for step in range(6):
                if step == 2: os.truncate(*glob.glob("*.flight"), 0), __import__("time").sleep(0.3)
                with kp.annotate("work"): pass
                kp.step()
            os.kill(os.getpid(), 9)
    """
    python(tmp_path, source, status=-signal.SIGKILL, env={"RANK": "1", "WORLD_SIZE": "2"})
    kprof("recover", tmp_path / "run.pftrace")
    assert [path.name for path in tmp_path.glob("*.pftrace")] == ["run.rank1.pftrace"]
    assert Seen(tmp_path / "run.rank1.pftrace").named("work")


def test_idle_threads_give_their_chunks_back_but_a_stuck_one_keeps_its_own(tmp_path):
    source = """
        import threading, torch, kprof_trace as kp
        x, never, together = torch.ones(1), threading.Event(), threading.Barrier(129)
        def idle():
            with kp.annotate("prefetch"): x.neg()
            together.wait(), never.wait()
        def stuck():
            with kp.annotate("stuck"): never.wait()
        with kp.record("run.pftrace", keep_last=20):
            for work in [stuck] + [idle] * 128: threading.Thread(target=work, daemon=True).start()
            together.wait()
            for _ in range(1000):
                with kp.annotate("forward"): x.relu()
                kp.step()
    """
    python(tmp_path, source)
    seen = Seen(tmp_path / "run.pftrace")
    assert [len(seen.named(name)) for name in ("aten::relu", "forward", "stuck")] == [20, 20, 1]


def test_the_job_gets_its_memory_back(tmp_path):
    source = """
        import resource, torch, kprof_trace as kp
        def megabytes(column):
            return int(open("/proc/self/statm").read().split()[column]) * resource.getpagesize() >> 20
        x = torch.ones(1)
        with kp.record("warm-up.pftrace"):
            for _ in range(100_000): x.neg()
        resident = megabytes(1)
        with kp.record("run.pftrace", steps=(0, 1)) as recording:
            for _ in range(1_000_000): x.neg()
            kp.step()
            print(megabytes(1) - resident)
        addresses = megabytes(0)
        for _ in range(20):
            with kp.record("flight.pftrace", keep_last=5): x.neg()
        print(megabytes(0) - addresses, kp.summarize(recording.trace).table("kernels")["calls"].sum())
    """
    # By default glibc may keep up to 64 MB of freed memory at the top of a thread's heap, which no trim reaches.
    printed = python(tmp_path, source, env={"MALLOC_TRIM_THRESHOLD_": "131072"}).stdout
    resident, addresses, operators = map(int, printed.split())
    # Twenty rings would be 1,280 MB. The allocator may reserve 64 MB for each of a few threads.
    assert resident < 50 and addresses < 700 and operators == 1_000_000


def test_a_buffer_that_the_second_release_left_is_recovered_as_it_was(tmp_path):
    (tmp_path / "killed.pftrace.example.flight").write_bytes(
        gzip.decompress((RELEASED / "killed.pftrace.example.flight.gz").read_bytes())
    )
    assert "in checkpoint for" in kprof("recover", "killed.pftrace", cwd=tmp_path).stdout
    ours, released = Seen(tmp_path / "killed.pftrace"), Seen(RELEASED / "recovered.pftrace")
    assert (ours.slices[:-1], ours.counters) == (released.slices[:-1], released.counters) and len(ours.slices) > 50
    assert ours.slices[-1].ts == released.slices[-1].ts and ours.slices[-1].name.startswith("died: killed")
    endings = [
        kp.explain(path).to_dict()["ending"] for path in (tmp_path / "killed.pftrace", RELEASED / "recovered.pftrace")
    ]
    assert len({(ending["how"], ending["step"]) for ending in endings}) == 1
