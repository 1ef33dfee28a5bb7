"""`kprof tune` and `kprof bench`, from end to end. The jobs sleep, so that their times are known."""

import json
import os
import signal
import subprocess
import sys

import pytest

from kprof_trace.tuning.checking import Checker
from kprof_trace.tuning.protocol import Facts
from kprof_trace.tuning.trial import Side
from kprof_trace.tuning.workspace import Workspace
from tests.support import Seen, kprof, needs_a_quiet_moment, run, script
from tests.tuning.test_trials import SLEEPER, running
from tests.tuning.trials import tried

# It needs no torch, and so starts at once. Freezing halves its step, and one more thing may follow from it.
FREEZES = """
import gc, sys, time, kprof_trace as kp
for step in range(16):
    is_fixed = is_fixed if step > 1 else gc.get_freeze_count() > 1000
    time.sleep(0.02 if is_fixed else 0.04)
    {}
    step or open("checkpoint", "w").write("short")
    kp.step()
"""


def tune(folder, *arguments, **options):
    return kprof("tune", *arguments, cwd=folder, env={"TMPDIR": str(folder)}, **options)


def bench(folder, first, second, *flags, status=0):
    script(folder, SLEEPER)
    return kprof("bench", f"job.py '{first}'", f"job.py '{second}'", *flags, cwd=folder, status=status, timeout=200)


@needs_a_quiet_moment
def test_a_fix_is_kept_and_proved_and_nothing_of_the_users_is_touched(tmp_path):
    script(tmp_path, FREEZES.format("pass"))
    (tmp_path / "checkpoint").write_text("precious")
    flags = "--fixes", "malloc, gc-freeze,tf32,pin-memory", "--json", "-o", "kept", "--html", "page.html"
    done = tune(tmp_path, *flags, "job.py")
    result = json.loads(done.stdout)
    assert (
        result["speedup_low"] < result["speedup"] == pytest.approx(2, rel=0.1)
        and result["speedup"] < result["speedup_high"]
    )
    assert (result["baseline_step_ns"], result["tuned_step_ns"]) == pytest.approx((40e6, 20e6), rel=0.1)
    statuses = {fix["id"]: fix["status"] for fix in result["fixes"]}
    assert statuses == {"gc-freeze": "kept", "malloc": "no gain", "tf32": "not tried", "pin-memory": "not tried"}
    assert (result["fixes"][0]["code"], result["fixes"][0]["loss_error"], result["compared"]) == (
        "gc.freeze()",
        None,
        None,
    )
    assert (tmp_path / "checkpoint").read_text() == "precious" and "Not contained" in done.stderr.splitlines()[1]
    assert "No loss or output could be compared" in (tmp_path / "page.html").read_text()
    assert len(Seen(tmp_path / "kept" / "after.pftrace").slices) >= 3
    run("patch", "-p0", "-i", "kept/fixes.patch", cwd=tmp_path)
    assert "\ngc.freeze()\nfor step" in (tmp_path / "job.py").read_text()


def test_a_fix_that_fails_costs_only_its_own_trial(tmp_path):
    script(tmp_path, FREEZES.format("assert not is_fixed, 'frozen'"))
    said = " ".join(tune(tmp_path, "--fixes", "gc-freeze,malloc", "job.py").stdout.split())
    assert "no fix was kept" in said and "gc-freeze: failed: AssertionError: frozen" in said and "malloc: " in said


def test_ctrl_c_gives_what_is_known(tmp_path):
    command = [
        sys.executable,
        "-m",
        "kprof_trace",
        "tune",
        "--fixes",
        "gc-freeze",
        script(tmp_path, FREEZES.format("pass")),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Measuring"))
        process.send_signal(signal.SIGINT)
        said = " ".join(process.stdout.read().split())
    assert process.returncode == 130 and "That is not confirmed. It was interrupted." in said and "gc.freeze()" in said
    assert running(str(tmp_path)) == []


def test_results_are_judged_by_rounding_and_then_by_seeds(tmp_path):
    source = """
import torch
torch.manual_seed(5)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout())
optimizer = torch.optim.SGD(model.parameters(), 0)
while True:
    model(torch.ones(64, 64)).square().mean().backward(), optimizer.step()
"""
    trial = tried(tmp_path, source, {}, steps=12)
    with Workspace(200) as workspace:
        checker = Checker(workspace, Side(trial.side.command, {}), Facts("optimizer"))
        checker.add_original(trial.values)
        rounded, doubled = ([[factor * value for value in step] for step in trial.values] for factor in (1.00001, 2))
        cases = [
            (rounded, "threads"),
            (trial.values[::-1], "threads"),
            (trial.values[::-1], "compile"),
            (doubled, "compile"),
        ]
        checks = [checker.check(values, {fix: None}) for values, fix in cases]
    assert [(one.holds, one.judged_by) for one in checks] == [
        (True, "rounding"),
        (False, "rounding"),
        (True, "seeds"),
        (False, "seeds"),
    ]


def test_under_torchrun_the_first_rank_tunes_all(tmp_path):
    source = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters())
for _ in range(9):
    model(torch.ones(4)).sum().backward(), optimizer.step()
dist.destroy_process_group()
"""
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
    flags = "--fixes", "sdpa", "--json", "-o", "kept"
    result = json.loads(
        run(*launcher, "-m", "kprof_trace", "tune", *flags, script(tmp_path, source), cwd=tmp_path).stdout
    )
    assert result["fixes"][0]["reason"].startswith("the model has no switch") and result["compared"] == "losses"
    assert sum(one.name == "Optimizer.step#SGD.step" for one in Seen(tmp_path / "kept" / "before.pftrace").slices) >= 6


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("raise ValueError('no data')", [], "job.py: failed with no fix applied: ValueError: no data"),
        ("pass", [], "job.py: ended after 0 steps"),
        ("import time; time.sleep(99)", ["--budget", "0.5s"], "the budget ended"),
        ("pass", ["--budget", "soon"], "is not a time"),
        ("pass", ["--fixes", "turbo"], "there is no fix 'turbo'"),
        ("pass", ["--fixes", "threads=0"], "needs a number"),
    ],
)
def test_bad_input(tmp_path, source, flags, message):
    script(tmp_path, source)
    assert message in tune(tmp_path, *flags, "job.py", status=2).stderr


@needs_a_quiet_moment
@pytest.mark.parametrize(("extra", "verdict", "change"), [(0, "passed", 0), (0.012, "failed", 60)])
def test_the_gate(tmp_path, extra, verdict, change):
    done = bench(
        tmp_path, "time.sleep(0)", f"time.sleep({extra})", "--fail-above", "20%", "--json", status=int(extra > 0)
    )
    gate = json.loads(done.stdout)["gate"]
    assert (gate["verdict"], gate["change_percent"]) == (verdict, pytest.approx(change, abs=10))


@needs_a_quiet_moment
def test_commands_with_no_steps_are_timed_whole(tmp_path):
    done = kprof("bench", "sleep 0.1; touch made", "sleep 0.2", "--markdown", cwd=tmp_path, timeout=200)
    assert "The whole command's time went from 1" in done.stdout and "The change is real" in done.stdout
    assert list(tmp_path.iterdir()) == []
    assert "command B failed: it exited with status 3" in kprof("bench", "true", "exit 3", status=2, timeout=200).stderr


@pytest.mark.parametrize("line", ["python job.py pass && python job.py pass", "sh twice.sh"])
def test_a_command_with_two_programs_is_timed_whole(tmp_path, line):
    script(tmp_path, SLEEPER.replace("12", "5"))
    script(tmp_path, "for _ in 1 2; do python job.py pass; done", "twice.sh")
    path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    result = json.loads(kprof("bench", line, "python job.py pass", "--json", cwd=tmp_path, env=path).stdout)
    assert result["step"] is None and result["gate"]["before_ns"] > 2 * 5 * 20e6
