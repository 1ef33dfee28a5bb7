"""Nothing in the recorder's cache can crash or hang the job."""

import fcntl
import os
import shlex
import sys

import pytest

from kprof_trace.capture.collectors.torch.native import build
from tests.support import python, run, script

JOB = """
import os, pathlib, sys, torch, kprof_trace as kp
if "no memfd" in sys.argv:
    del os.memfd_create
with kp.record(engine="native") as recording:
    if "cut" in sys.argv:
        [os.truncate(path, 0) for path in pathlib.Path("cache").rglob("*.so")]
    torch.ones(2).sin()
assert "aten::sin" in recording.trace.table("kernels")["name"]
"""
# A real build takes 15 seconds, so this compiler gives the result of one.
COMPILER = "import shutil, sys; shutil.copy(sys.argv[1], sys.argv[sys.argv.index('-o') + 1])"


class Machine:
    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache" / "kprof_trace"
        self.cached, self.private = (
            self.cache / build._name(build.OPERATORS),
            folder / "tmp" / f"kprof_trace-{os.geteuid()}",
        )
        (folder / "tmp").mkdir()
        (folder / "built").write_bytes(build._fetch(build.OPERATORS))
        compiler = shlex.join([sys.executable, str(script(folder, COMPILER, "cxx.py")), str(folder / "built")])
        self.env = {"CXX": compiler, "XDG_CACHE_HOME": str(folder / "cache"), "TMPDIR": str(folder / "tmp")}

    def record(self, *arguments):
        return python(self.folder, JOB, *arguments, env=self.env).stderr

    def fill(self):
        assert "building" in self.record()
        return self.cached.read_bytes()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def give_away(path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(path, 1234, 1234)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, 65536),
        lambda path: os.truncate(path, 0),
        flip_a_bit,
        lambda path: path.chmod(0o666),
        give_away,
        lambda path: (path.unlink(), os.mkfifo(path)),
    ],
    ids=["cut", "empty", "altered", "writable", "foreign", "pipe"],
)
def test_a_file_that_cannot_be_trusted_is_built_again(machine, damage):
    whole = machine.fill()
    damage(machine.cached)
    assert "building" in machine.record()
    status = machine.cached.stat()
    assert (machine.cached.read_bytes(), status.st_uid, status.st_mode & 0o777) == (whole, os.geteuid(), 0o600)


@pytest.mark.parametrize("share", [lambda path: path.chmod(0o777), give_away], ids=["writable", "foreign"])
def test_a_shared_folder_is_passed_over_for_a_private_one(machine, share):
    machine.cache.mkdir(parents=True)
    share(machine.cache)
    first, second = machine.record(), machine.record()
    assert "building" in first and "building" not in second and f"kept in {machine.private}, and not in" in second
    assert list(machine.cache.iterdir()) == [] and machine.private.stat().st_mode & 0o777 == 0o700


def test_a_folder_that_cannot_be_made_is_passed_over(machine):
    machine.cache.parent.touch()
    assert f"kept in {machine.private}" in machine.record()


@pytest.mark.parametrize("how", ["", "no memfd"])
def test_cutting_the_cache_leaves_a_running_job_alone(machine, how):
    machine.fill()
    assert "building" not in machine.record("cut", how) and machine.cached.stat().st_size == 0
    assert list((machine.folder / "tmp").glob("*.so")) == []


def test_a_stale_lock_is_not_waited_for_and_what_a_killed_build_left_is_removed(machine):
    machine.cache.mkdir(mode=0o700, parents=True)
    (left := machine.cache / "building-killed").mkdir()
    os.utime(left, (0, 0))
    with machine.cached.with_suffix(".lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        machine.fill()
    assert sorted(path.suffix for path in machine.cache.iterdir()) == [".lock", ".so"]


def test_with_no_room_anywhere_kineto_records(machine):
    source = """
        import resource, torch, kprof_trace as kp
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with kp.record() as recording:
            torch.ones(2).sin()
        print("aten::sin" in recording.trace.table("kernels")["name"], *recording.trace.notes)
    """
    said = python(machine.folder, source, env=machine.env).stdout
    assert said.startswith("True warning: no_native_recorder") and "no folder can keep it" in said


def test_the_doctor_advises_a_folder_when_that_is_what_lacks(machine):
    machine.cache.parent.touch(), machine.private.touch()
    source = "from kprof_trace.doctor import examination; print(examination._run('recorder')[0][0].remedy)"
    remedy = run(sys.executable, "-c", source, env=machine.env).stdout
    assert "XDG_CACHE_HOME" in remedy and "compiler" not in remedy
