"""What `explain` says of real jobs that die or hang."""

import signal
import subprocess
import sys
import time

import pytest

import kprof_trace as kp
from tests.support import Seen, kprof, python, run, script

JOB = """
import ctypes, os, signal, sys, threading, time, kprof_trace as kp
def fail():
    {death}  # dies
def train():
    for step in range(12):
        with kp.annotate("epoch"), kp.annotate("forward"):
            time.sleep(0.002)
            if step == 8: fail()
        kp.step()
"""
WAYS = {
    "with": 'with kp.record("run.pftrace"): train()',
    "ring": 'with kp.record("run.pftrace", keep_last=3): train()',
    "start": 'kp.record("run.pftrace", flush_every=1).start(), train()',
    "run": "train()",
}
DEATHS = {
    "{}[1]": (1, "exception", "KeyError: 1"),
    "sys.exit(3)": (3, "exit", "exit status 3"),
    "os._exit(4)": (4, "exit", "exit status 4"),
    "signal.raise_signal(signal.SIGTERM)": (-signal.SIGTERM, "signal", "SIGTERM"),
    "signal.raise_signal(signal.SIGINT)": (-signal.SIGINT, "signal", "SIGINT"),
    "ctypes.string_at(0)": (-signal.SIGSEGV, "signal", "SIGSEGV"),
    "os.abort()": (-signal.SIGABRT, "signal", "SIGABRT"),
    "time.sleep(1.1), os.kill(os.getpid(), 9)": (-signal.SIGKILL, "killed", "killed with no warning, as by SIGKILL"),
}


def recorded(folder, source, way="with", status=0, flags=()):
    launcher = ["-m", "kprof_trace", "run", "-o", "run.pftrace"] * (way == "run")
    run(sys.executable, *flags, *launcher, script(folder, source + WAYS.get(way, way)), cwd=folder, status=status)
    if list(folder.glob("*.flight")):
        kprof("recover", "run.pftrace", cwd=folder)
    return kp.explain(folder / "run.pftrace").to_dict()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("death", DEATHS)
def test_a_death_has_its_cause_step_range_and_line(tmp_path, death, way):
    status, how, message = DEATHS[death]
    report = recorded(tmp_path, JOB.format(death=death), way, status)
    ending, ids = report["ending"], [found["id"] for found in report["findings"]]
    assert [ending[key] for key in ("how", "message", "step", "range")] == [how, message, 8, "forward"]
    assert ending["line"].endswith("job.py(4): fail") and "step 8" in report["verdict"]
    assert ids[ids[0] == "hang"] == "died" and (how == "killed" or ids[0] == "died")


def test_a_death_comes_before_an_earlier_slow_step(tmp_path):
    source = JOB.format(death="{}[1]").replace("sleep(0.002)", "sleep(1 if step == 5 else 0.002)")
    report = recorded(tmp_path, source, status=1)
    assert [found["id"] for found in report["findings"]][:2] == ["died", "slow-step"] and "step 8" in report["verdict"]


def test_the_death_is_marked_on_the_timeline_and_survives_json(tmp_path):
    report = recorded(tmp_path, JOB.format(death="raise MemoryError('<b>\\x1b[2J')"), status=1)
    seen = Seen(tmp_path / "run.pftrace")
    (mark,) = [one for one in seen.slices if one.row[-1] == "ending"]
    assert mark.name.startswith("died: MemoryError") and seen.named("forward")[-1].ts < mark.ts
    assert report["verdict"] == 'The job ran out of memory in step 8, in "forward".'
    assert "\x1b" not in kprof("explain", "run.pftrace", cwd=tmp_path).stdout
    assert (
        kp.explain(kp.load(tmp_path / "run.pftrace").save(tmp_path / "a.json")).to_dict()["ending"] == report["ending"]
    )


@pytest.mark.parametrize("way", ["with", "start", "run"])
@pytest.mark.parametrize(
    "death",
    [
        "sys.exit(0)",
        "with __import__('contextlib').suppress(SystemExit): sys.exit(2)",
        "signal.signal(15, lambda *_: None), signal.raise_signal(15)",
        "threading.Thread(target=sys.exit, args=[3]).start()",
    ],
)
def test_a_job_that_ends_well_has_no_ending(tmp_path, death, way):
    assert recorded(tmp_path, JOB.format(death=death), way)["ending"] is None


def test_a_handler_that_exits_is_put_down_to_its_signal(tmp_path):
    death = "signal.signal(15, lambda *_: sys.exit(0)), signal.raise_signal(15)"
    assert recorded(tmp_path, JOB.format(death=death))["ending"]["message"] == "SIGTERM"


def test_an_error_that_was_caught_lends_no_range_to_a_later_one(tmp_path):
    way = """
with kp.record("run.pftrace"):
    try: train()
    except KeyError: pass
    {}[2]
"""
    ending = recorded(tmp_path, JOB.format(death="{}[1]"), way, 1)["ending"]
    assert (ending["message"], ending["range"]) == ("KeyError: 2", None)


def test_faulthandler_still_prints_its_stack(tmp_path):
    source = JOB.format(death="ctypes.string_at(0)") + WAYS["ring"]
    assert "Segmentation fault" in python(tmp_path, source, env={"PYTHONFAULTHANDLER": "1"}, status=-11).stderr
    kprof("recover", "run.pftrace", cwd=tmp_path)
    assert kp.explain(tmp_path / "run.pftrace").to_dict()["ending"]["message"] == "SIGSEGV"


@pytest.mark.parametrize(("leaves", "rank"), [("return", 0), ("time.sleep(1); raise KeyError(1)", 1)])
def test_a_wait_for_a_rank_that_has_gone_is_not_communication(tmp_path, leaves, rank):
    source = f"""
import time, torch, torch.distributed as dist, kprof_trace as kp
def work(rank):
    dist.init_process_group("gloo", init_method="file://{tmp_path}/store", rank=rank, world_size=2)
    for step in range(9):
        with kp.annotate("work"): time.sleep(0.05)
        if (step, rank) == (8, 1): {leaves}
        dist.all_reduce(torch.ones(4)), kp.step()
def train():
    torch.multiprocessing.spawn(work, nprocs=2)
if __name__ == "__main__": """
    report = recorded(tmp_path, source, "run", 1)
    (died,) = [found for found in report["findings"] if found["id"] == "died"]
    assert (report["ending"]["rank"], report["ending"]["step"], report["bound"]) == (rank, 8, "host")
    assert ("Rank 1 had ended with no error" in died["evidence"]) == (leaves == "return")
    assert report["communication"]["share"] < 0.3


def dumped(folder, stuck, prelude=""):
    source = JOB.format(death=f"print(flush=True); {stuck}") + prelude + WAYS["ring"]
    with subprocess.Popen([sys.executable, script(folder, source)], cwd=folder, stdout=subprocess.PIPE) as job:
        try:
            job.stdout.readline(), time.sleep(1)
            said = kprof("dump", job.pid, "-o", "now.pftrace", cwd=folder).stdout
        finally:
            job.kill()
    return kp.explain(folder / "now.pftrace").to_dict(), said


def test_a_deadlock_has_both_threads_stacks(tmp_path):
    prelude = "lock = threading.Lock()\nlock.acquire()\ndef save():\n    lock.acquire()\n"
    report, said = dumped(tmp_path, "(other := threading.Thread(target=save)).start(), other.join()", prelude)
    assert report["verdict"] == "The job hangs in step 8." and report["ending"] is None
    assert [found["id"] for found in report["findings"] if found["kind"] != "trace"] == ["hang"]
    threads = [(one["line"].rpartition("/")[2], one["is_asleep"]) for one in report["hang"]["threads"]]
    assert threads == [("job.py(4): fail", True), ("job.py(14): save", True)]
    assert "job.py(14): save" in said and "deadlock" in report["findings"][0]["advice"]


@pytest.mark.parametrize(
    ("stuck", "state"),
    [("ctypes.PyDLL(None).sleep(600)", "is blocked at"), ("sum(range(10**12))", "is running, in one call at")],
)
def test_a_stack_is_read_while_the_gil_is_held(tmp_path, stuck, state):
    (found, *_) = dumped(tmp_path, stuck)[0]["findings"]
    assert found["id"] == "hang" and found["line"].endswith("job.py(4): fail") and state in found["evidence"]


def test_a_long_step_that_is_still_at_work_is_no_hang(tmp_path):
    prelude = """
import torch
def evaluate():
    with kp.annotate("evaluate"):
        while True: torch.ones(300, 300) @ torch.ones(300, 300)
"""
    report = dumped(tmp_path, "evaluate()", prelude)[0]
    assert "hang" not in report and report["verdict"].endswith("and is still at work.")
    assert report["slow_step"]["step"] == 8 and report["slow_step"]["differences"][0]["name"] == "evaluate"


def test_a_heartbeat_on_another_thread_hides_no_hang(tmp_path):
    prelude = """
def beat():
    while True:
        with kp.annotate("heartbeat"): time.sleep(0.001)
threading.Thread(target=beat, daemon=True).start()
"""
    (found, *_) = dumped(tmp_path, "threading.Event().wait()", prelude)[0]["findings"]
    assert found["id"] == "hang" and found["line"].endswith("job.py(4): fail")


def test_the_save_after_a_handled_signal_is_no_slow_step(tmp_path):
    death = "signal.signal(15, lambda *_: None), signal.raise_signal(15)"
    report = recorded(tmp_path, JOB.format(death=death).replace("0.002", "0.01"))
    assert report.get("slow_step", {}).get("step") != 8


def test_an_errors_cause_is_given_and_its_words_are_not_taken_for_its_type(tmp_path):
    report = recorded(tmp_path, JOB.format(death="raise ValueError('out of memory') from KeyError('label')"), status=1)
    assert report["verdict"].endswith("of ValueError.") and "KeyError: 'label'" in report["findings"][0]["evidence"]
