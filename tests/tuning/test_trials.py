"""How trials take turns and end."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from kprof_trace.tuning import duel, machine
from kprof_trace.tuning.duel import Duel, Limits
from kprof_trace.tuning.trial import Side, Trial, TrialError
from kprof_trace.tuning.workspace import Workspace
from tests.support import needs_a_quiet_moment, script
from tests.tuning.trials import tried

SLEEPER = """
import sys, time, kprof_trace as kp
for step in range(12):
    time.sleep(0.02)
    exec(sys.argv[1])
    kp.step()
"""


def sides(folder, *acts):
    return tuple(Side([sys.executable, str(script(folder, SLEEPER)), act], {}) for act in acts)


def running(mark):
    processes = psutil.process_iter(["cmdline", "status"])
    return [one for one in processes if mark in " ".join(one.info["cmdline"] or ()) and one.info["status"] != "zombie"]


def test_a_trial_is_paused_whole_and_ends_without_its_handlers(tmp_path, monkeypatch):
    """A named pipe among the caches gets past the sandbox, and so shows what each process does."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
    source = f"""
import atexit, os, signal, subprocess, time, kprof_trace as kp
say = lambda *_: open({str(pipe)!r}, "w").write("handler")
atexit.register(say), signal.signal(signal.SIGTERM, say)
os.system("(setsid sh -c 'while true; do echo . > {pipe}; sleep 0.01; done' &)")
try:
    while True:
        time.sleep(0.05), kp.step()
finally:
    say()
"""
    side = Side([sys.executable, str(script(tmp_path, source))], {})
    with Workspace(60) as workspace, Trial(workspace, side) as trial:
        trial.advance(1), trial.advance(8)
        assert set(os.read(reader, 9999)) == set(b".\n")
        time.sleep(0.3)
        assert {one.status() for one in running(str(tmp_path))} == {"stopped"}
    os.write(reader, b"end")
    assert (
        os.read(reader, 9999).strip(b".\n") == b"end"
        and running(str(tmp_path)) == []
        and not workspace.scratch.exists()
    )


def test_nothing_is_left_when_kprof_is_killed(tmp_path):
    command = f"{sys.executable} {script(tmp_path, SLEEPER)} 'time.sleep(1)'"
    (scratch := tmp_path / "scratch").mkdir()
    bench = subprocess.Popen(
        [sys.executable, "-m", "kprof_trace", "bench", command, command], env=os.environ | {"TMPDIR": str(scratch)}
    )
    while not any(one.status() == "stopped" for one in running(str(tmp_path))):
        assert bench.poll() is None
        time.sleep(0.05)
    bench.send_signal(signal.SIGKILL), bench.wait()
    until = time.monotonic() + 30
    while running(str(tmp_path)) and time.monotonic() < until:
        time.sleep(0.05)
    assert running(str(tmp_path)) == [] and list(scratch.iterdir()) == []


@pytest.mark.parametrize(
    ("act", "reason"),
    [
        ("assert step < 5, 'no'", "AssertionError: no"),
        ("step == 4 and time.sleep(99)", "did not get past step"),
        ("step == 4 and sys.exit()", "ended after 4 steps"),
        ("import os; os.kill(os.getpid(), 9)", "ran out of memory"),
    ],
)
def test_a_side_that_goes_wrong_is_named(tmp_path, monkeypatch, act, reason):
    monkeypatch.setattr(duel, "_LEAST_PATIENCE_SECONDS", 2)
    both = sides(tmp_path, "pass", act)
    with Workspace(60) as workspace, pytest.raises(TrialError, match=reason) as raised:
        Duel(workspace, both, Limits(), trusts=1, compiles=False).play()
    assert raised.value.side is both[1] and running(str(tmp_path)) == []


@needs_a_quiet_moment
@pytest.mark.parametrize("obstacle", [None, "memory", "port"])
def test_two_copies_that_cannot_both_be_alive_run_apart(tmp_path, monkeypatch, obstacle):
    if obstacle == "memory":
        monkeypatch.setattr(machine, "free_memory", lambda: 1)
    holds = f"import socket; held = step and held or socket.socket(1); step or held.bind('\\x00{os.getpid()}')"
    common, limits = holds if obstacle == "port" else "pass", Limits()
    with Workspace(60) as workspace:
        both = sides(tmp_path, common, f"{common}; time.sleep(0.02)")
        played = Duel(workspace, both, limits, trusts=1, compiles=False).play()
    assert limits.takes_turns == (obstacle is None)
    assert (played.first_ns, played.second_ns) == pytest.approx((20e6, 40e6), rel=0.25)


def test_a_stall_that_only_the_second_command_has_is_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(duel, "_LEAST_PATIENCE_SECONDS", 0.3)
    with Workspace(60) as workspace:
        both = sides(tmp_path, "pass", "step == 9 and time.sleep(2)")
        assert Duel(workspace, both, Limits(steps=12), trusts=2, compiles=False).play().second_ns > 200e6


def test_step_on_leaves_no_trace_hook(tmp_path):
    source = """
import sys
assert "numpy" not in sys.modules, "a script may set its variables first"
class Engine:
    def handle(self):
        print("call", sys.gettrace() is not None, flush=True)
while True:
    Engine().handle()
"""
    trial = tried(tmp_path, source, {}, steps=4, step_on="Engine.handle")
    assert trial.printed.split()[1::2] == ["True", "False", "False", "False"]


def test_trials_are_seeded_alike_and_a_scripts_own_recording_is_off(tmp_path):
    source = """
import random, numpy, torch, kprof_trace as kp
with kp.record("own.pftrace") as recording:
    while True:
        (torch.rand(1, requires_grad=True) + random.random() + numpy.random.rand()).backward()
        print(recording.path, flush=True), recording.step()
"""
    first, second = (tried(tmp_path, source, {}) for _ in range(2))
    assert first.values == second.values and first.values[0] != first.values[1] and first.printed == "None\nNone\n"
