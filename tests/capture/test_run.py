"""`kprof run`."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest

import kprof_trace as kp
from tests.support import Seen, kprof, reasons, rows, run, script

TRAINING = """
import torch
model = torch.nn.Linear(4, 1)
optimizers = [torch.optim.SGD([parameter], lr=0.1) for parameter in model.parameters()]
def update():
    model(torch.ones(2, 4)).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
"""
TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"


def steps(path):
    return list(kp.load(path).table("steps")["step"])


@pytest.mark.parametrize("how", [["pkg/job.py"], ["-m", "pkg.job"]])
@pytest.mark.parametrize(
    "ending", ["sys.exit(7)", "raise KeyError('own')", "sys.exit('message')", "raise KeyboardInterrupt"]
)
def test_a_program_sees_and_gives_what_it_does_under_python(tmp_path, how, ending):
    (tmp_path / "pkg").mkdir()
    source = f"""
        import os, pickle, signal, sys
        class Own: pass
        print(sys.argv, __name__, __file__, __package__, sys.path[:2], sys.stdin.read(), sorted(globals()))
        print(pickle.loads(pickle.dumps(Own)), signal.getsignal(signal.SIGTERM), sorted(os.environ.items()))
        print([name for name in ("torch", "tinygrad", "cuda") if name in sys.modules])
        {ending}
    """
    script(tmp_path, source, "pkg/job.py")
    plain, recorded = (
        subprocess.run(
            [sys.executable, *before, *how, "-o", "--help", "--", "a b"],
            cwd=tmp_path,
            input="in",
            capture_output=True,
            text=True,
        )
        for before in ([], ["-m", "kprof_trace", "run", "-o", "out.pftrace"])
    )
    assert (recorded.returncode, recorded.stdout) == (plain.returncode, plain.stdout)
    assert recorded.stderr.rpartition("kprof_trace: wrote out.pftrace")[0] == plain.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "missing.py: cannot be run"),
        (["--steps", "5:2", "job.py"], "not one run of steps"),
        (["-o", "no/a.pftrace", "job.py"], "cannot be written"),
    ],
)
def test_bad_usage_fails_before_the_program_starts(tmp_path, arguments, message):
    script(tmp_path, "print('ran')")
    done = kprof("run", *arguments, cwd=tmp_path, status=2)
    assert message in done.stderr and not done.stdout


def test_steps_come_from_the_first_optimizer(tmp_path):
    script(tmp_path, TRAINING + "for _ in range(6): update()")
    done = kprof("run", "--steps", "2:5", "--flush-every", 1, "--summary", "job.py", cwd=tmp_path)
    trace = kp.load(tmp_path / "job.pftrace")
    assert (steps(tmp_path / "job.pftrace"), reasons(trace)) == ([2, 3, 4], {"several_optimizers": 1})
    assert [row["step"] for row in rows(trace.table("kernels")) if row["name"] == "aten::addmm"] == [2, 3, 4]
    assert "aten::addmm" in done.stdout


def test_a_programs_own_steps_win(tmp_path):
    script(tmp_path, TRAINING + "import kprof_trace as kp\nfor _ in range(2): update(), update(), kp.step()")
    kprof("run", "job.py", cwd=tmp_path)
    found = rows(kp.load(tmp_path / "job.pftrace").table("kernels"))
    assert [row["step"] for row in found if row["name"] == "aten::addmm"] == [0, 0, 1, 1]


def test_a_program_that_records_itself_is_not_broken(tmp_path):
    script(tmp_path, "import kprof_trace as kp\nkp.mark('before')\nwith kp.record('own.pftrace'): kp.mark('inside')")
    kprof("run", "job.py", cwd=tmp_path)
    assert Seen(tmp_path / "job.pftrace").one("before") and Seen(tmp_path / "own.pftrace").one("inside")


@pytest.mark.parametrize(
    ("name", "count"), [("Server.handle", 3), ("serve", 2), ("batch", 4), ("decorated", 1), ("typo", 0)]
)
def test_steps_come_from_a_named_function_or_range(tmp_path, name, count):
    source = """
        import asyncio, kprof_trace as kp
        class Server:
            def handle(self, depth): return depth and self.handle(depth - 1)
        async def serve():
            for _ in range(3): await asyncio.sleep(0)
        @kp.annotate("decorated")
        def decorated(): pass
        decorated()
        for _ in range(3): Server().handle(2)
        for _ in range(2): asyncio.run(serve())
        for _ in range(4):
            with kp.annotate("batch"): pass
    """
    kprof("run", "--step-on", name, script(tmp_path, source), cwd=tmp_path)
    assert steps(tmp_path / "job.pftrace") == list(range(count))
    assert ("step_name_unseen" in reasons(kp.load(tmp_path / "job.pftrace"))) == (not count)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_are_recorded_and_merged(tmp_path, method):
    source = f"""
        import multiprocessing, time, torch
        def work(count, done):
            for _ in range(count): torch.ones(2).sin()
            done.set()
            time.sleep(60 * (count == 3))
        if __name__ == "__main__":
            torch.ones(2).cos()
            context = multiprocessing.get_context("{method}")
            for count in (2, 3):  # the second is a daemon, and is terminated at exit
                done = context.Event()
                context.Process(target=work, args=(count, done), daemon=count == 3).start()
                done.wait()
    """
    kprof("run", "--children", script(tmp_path, source), cwd=tmp_path)
    seen = Seen(tmp_path / "job.pftrace")
    assert sorted(Counter(s.row[1] for s in seen.named("aten::sin")).values()) == [2, 3]
    assert seen.one("aten::cos").row[1].startswith("Trace 1 · parent")
    assert sorted(os.listdir(tmp_path)) == ["job.pftrace", "job.py"]


def test_a_window_of_a_server_that_never_exits(tmp_path):
    source = """
        import os, sys, time, torch
        def handle(): torch.ones(2).sin(), time.sleep(0.01)
        print(time.time_ns(), flush=True)
        while not os.path.exists("job.pftrace"): handle()
        for _ in range(5): handle()
        print("still serving", flush=True)
        time.sleep(600)
    """
    # The window opens once torch has had ample time to load.
    command = [sys.executable, "-m", "kprof_trace", "run", "--delay", "15", "--duration", "0.5", "--step-on", "handle"]
    started = time.time_ns()
    with subprocess.Popen([*command, script(tmp_path, source)], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as job:
        try:
            job.stdout.readline()
            assert job.stdout.readline() == "still serving\n"
        finally:
            job.terminate()
    found = Seen(tmp_path / "job.pftrace").named("aten::sin")
    assert job.returncode == -signal.SIGTERM and found[0].ts >= started + 15 * 10**9
    assert 0 < len(steps(tmp_path / "job.pftrace")) <= len(found)


def test_under_torchrun_all_ranks_are_merged(tmp_path):
    source = "import torch.distributed as dist\ndist.init_process_group('gloo')\n" + TRAINING
    source += "for _ in range(2): update(), dist.barrier()\ndist.destroy_process_group()"
    run(*TORCHRUN, "-m", "kprof_trace", "run", "--all-ranks", script(tmp_path, source), cwd=tmp_path)
    trace = kp.load(tmp_path / "job.pftrace")
    assert list(trace.table("ranks")["method"]) == ["reference", "measured"]
    assert [(row["rank"], row["step"]) for row in rows(trace.table("steps"))] == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_a_child_that_is_killed_is_noted(tmp_path):
    source = """
        import os, signal
        if not (child := os.fork()):
            os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(child, 0)
        print(child)
    """
    done = kprof("run", "--children", script(tmp_path, source), cwd=tmp_path)
    (note,) = kp.load(tmp_path / "job.pftrace").notes
    assert (note.reason, note.detail) == ("child_unfinished", done.stdout.strip())


@pytest.mark.parametrize("breaks", ["os.close({})", "os.dup2(os.open('/dev/full', os.O_WRONLY), {})"])
def test_a_summary_that_cannot_be_written_leaves_the_status_alone(tmp_path, breaks):
    source = f"import os, sys\n{breaks.format(1)}, {breaks.format(2)}, sys.exit(5)"
    kprof("run", "--summary", script(tmp_path, source), cwd=tmp_path, status=5)
    assert kp.load(tmp_path / "job.pftrace").notes == []


def test_step_on_takes_the_scripts_own_function_over_a_librarys(tmp_path):
    source = """
import torch
weight = torch.ones(2, requires_grad=True)
optimizer = torch.optim.SGD([weight])
def step():
    weight.sum().backward(), optimizer.step()
for _ in range(3):
    step()
"""
    kprof("run", "--step-on", "step", "-o", "run.pftrace", script(tmp_path, source), cwd=tmp_path)
    assert len(kp.summarize(tmp_path / "run.pftrace").to_dict()["steps"]) == 3


@pytest.mark.parametrize("step", ["Collectors.close", "Deaths.write"])
def test_a_job_that_ends_while_its_timed_window_closes_is_saved(tmp_path, step):
    source = f"""
        import threading, time, kprof_trace as kp
        from kprof_trace.capture.collectors.group import Collectors
        from kprof_trace.capture.session.deaths import Deaths
        original, closing = {step}, threading.Event()
        def slowly(*arguments): closing.set(), time.sleep(0.5), original(*arguments)
        {step} = slowly
        while not closing.wait(0.01):
            with kp.annotate("work"): pass
    """
    kprof("run", "--duration", "1", script(tmp_path, source), cwd=tmp_path)
    assert Seen(tmp_path / "job.pftrace").named("work") and not reasons(kp.load(tmp_path / "job.pftrace"))


def test_a_job_that_ends_while_threads_compress_its_trace_is_saved(tmp_path):
    source = """
        import threading, time, kprof_trace as kp
        from kprof_trace.capture import active
        from kprof_trace.formats.pftrace import writer
        original, compressing = writer._deflated, threading.Event()
        def slowly(data, level):
            if len(data) > 100_000: compressing.set(), time.sleep(0.05)
            return original(data, level)
        writer._deflated = slowly
        for _ in range(200_000):
            with kp.annotate("work"): pass
        threading.Thread(target=active.session._close_window, daemon=True).start()  # as its timer would
        compressing.wait()
    """
    kprof("run", "--duration", "600", script(tmp_path, source), cwd=tmp_path)
    assert len(Seen(tmp_path / "job.pftrace").named("work")) == 200_000


def test_ranks_that_end_while_their_traces_are_gathered_are_merged(tmp_path):
    source = """
        import threading, time, torch, torch.distributed as dist, kprof_trace as kp
        from kprof_trace.capture import active
        from kprof_trace.capture.output.all_ranks.rendezvous import Rendezvous
        original, gathering = Rendezvous.last, threading.Event()
        def slowly(*arguments, **options):
            gathering.set(), time.sleep(0.5)
            return original(*arguments, **options)
        Rendezvous.last = slowly
        dist.init_process_group("gloo")
        torch.ones(2).sin(), kp.step(), dist.barrier()
        threading.Thread(target=active.session._close_window, daemon=True).start()  # as its timer would
        gathering.wait()
    """
    flags = ["--all-ranks", "--duration", "600"]
    run(*TORCHRUN, "-m", "kprof_trace", "run", *flags, script(tmp_path, source), cwd=tmp_path)
    assert list(kp.load(tmp_path / "job.pftrace").table("ranks")["rank"]) == [0, 1]


def test_our_threads_start_in_an_exit_handler_which_python_3_12_refuses_to_its_own(tmp_path):
    source = """
        import atexit
        from kprof_trace.capture.process import hidden
        atexit.register(lambda: hidden.start(lambda: print("ran")).wait())
    """
    assert run(sys.executable, script(tmp_path, source)).stdout == "ran\n"
