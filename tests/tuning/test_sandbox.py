"""A trial sees its own changes to the user's files, and makes none."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kprof_trace.tuning import sandbox
from kprof_trace.tuning.protocol import Plan

PLAY = """
import json, os, shutil, sys
def write(path, mode):
    with open(path, mode) as file:
        file.write("x")
def tree():
    for folder, folders, files in os.walk("."):
        for name in sorted(folders + files):
            path = os.path.join(folder, name)
            yield path, os.path.islink(path), open(path).read() if os.path.isfile(path) else os.path.exists(path)
ACTS = {
    "write": lambda a, b: write(a, "w"), "append": lambda a, b: write(a, "a"), "create": lambda a, b: write(a, "x"),
    "update": lambda a, b: write(a, "r+"), "read": lambda a, b: open(a).read(),
    "list": lambda a, b: sorted(os.listdir(a)),
    "mkdir": lambda a, b: os.mkdir(a), "rmdir": lambda a, b: os.rmdir(a), "unlink": lambda a, b: os.unlink(a),
    "rmtree": lambda a, b: shutil.rmtree(a), "rename": os.rename, "copy": lambda a, b: bool(shutil.copy2(a, b)),
    "symlink": lambda a, b: os.symlink(os.path.abspath(a), b), "truncate": lambda a, b: os.truncate(a, 1),
    "scan": lambda a, b: sorted((one.name, one.is_symlink()) for one in os.scandir(a)),
    "chmod": lambda a, b: os.chmod(a, 0o750), "size": lambda a, b: os.path.isfile(a) and os.path.getsize(a),
}
seen = []
for act, a, b in json.loads(sys.argv[1]):
    os.path.exists(a), os.path.lexists(b)  # which the sandbox may remember
    try:
        seen.append(ACTS[act](a, b))
    except OSError:
        seen.append("fails")
print(json.dumps([seen, sorted(tree())]))
"""
ACTS = "write append create update read list mkdir rmdir unlink rmtree rename copy symlink truncate chmod size scan"
PATHS = st.sampled_from(
    ["a", "new", "d", "d/b", "d/new", "d/e", "d/e/c", "d/../a", "new/b", "new/e/c", "to_d", "to_d/b", "to_a", "empty"]
)


def users_files(folder):
    (folder / "d" / "e").mkdir(parents=True)
    (folder / "empty").mkdir()
    for name in ("a", "d/b", "d/e/c"):
        (folder / name).write_text(name * 2)
    (folder / "to_d").symlink_to("d")
    (folder / "to_a").symlink_to(folder / "a")
    return folder


def state(folder):
    entries = ((path, path.lstat()) for path in [folder, *folder.rglob("*")])
    return {path: (one.st_mode, one.st_mtime_ns, path.is_file() and path.read_bytes()) for path, one in entries}


def contained(folder, *command):
    before = state(folder)
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | sandbox.variables(Path(scratch), Path(scratch), os.environ)
        environment |= Plan({}, is_trial=True).variables(environment)
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert state(folder) == before
    assert done.returncode == 0, done.stderr
    return done.stdout


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(ACTS.split()), PATHS, PATHS), min_size=4, max_size=14))
@example([("rename", "d", "new"), ("append", "new/e/c", ""), ("mkdir", "d", ""), ("list", "d", "")])
@example([("rmtree", "d", ""), ("mkdir", "d", ""), ("write", "to_d/b", ""), ("rename", "a", "d/new")])
def test_a_job_cannot_tell_that_its_changes_are_not_real(acts):
    command = sys.executable, "-S", "-c", PLAY, json.dumps(acts)
    with tempfile.TemporaryDirectory() as folder:
        real = subprocess.check_output(command, cwd=users_files(Path(folder, "real")), text=True)
        assert contained(users_files(Path(folder, "trial")), *command) == real


def test_the_writers_of_real_jobs_are_contained(tmp_path):
    source = """
import os, sqlite3, tempfile, numpy, pyarrow.parquet, safetensors.torch, torch
ones = torch.ones(3)
torch.save(ones, "a"), safetensors.torch.save_file({"x": ones}, "d/b"), numpy.save("d/e/c.npy", ones.numpy())
pyarrow.parquet.write_table(pyarrow.table({"x": [1]}), "d/e/c")
with sqlite3.connect("runs.db") as database:
    database.execute("create table runs as select 7")
with tempfile.TemporaryDirectory(dir=".") as folder:
    os.chdir(folder), open("log", "w").close(), os.chdir("..")
loaded = torch.load("a"), safetensors.torch.load_file("d/b")["x"], numpy.load("d/e/c.npy")
batches = list(torch.utils.data.DataLoader(range(4), 4, num_workers=1))
print(*(int(one.sum()) for one in (*loaded, *batches)), *sqlite3.connect("runs.db").execute("select * from runs"))
"""
    assert contained(users_files(tmp_path), sys.executable, "-c", source) == "3 3 3 6 (7,)\n"


def test_other_programs_are_contained(tmp_path):
    commands = "echo new >> a; cp -a d copy; rm -r d; sed -i s/b/B/g copy/b; mv copy/e e; cp /bin/cat .; cd e; "
    commands += "../cat ../a c ../copy/b"
    assert contained(users_files(tmp_path), "sh", "-ec", commands) == "aanew\nd/e/cd/e/cd/Bd/B"


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a compiler")
def test_the_kernel_refuses_a_program_that_goes_past_the_c_library(tmp_path):
    asks = "import ctypes; exit(ctypes.CDLL(None).syscall(444, 0, 0, 1) < 2)"
    if subprocess.call([sys.executable, "-c", asks]):
        pytest.skip("needs Linux's Landlock")
    source = '#include <cstdio>\nint main() { printf("%d %d", fopen("a", "w") != nullptr, remove("d/b")); }'
    subprocess.run(["g++", "-static", "-x", "c++", "-", "-o", tmp_path / "writer"], input=source, text=True, check=True)
    assert contained(users_files(tmp_path), "env", "./writer") == "0 -1"


def test_it_brings_no_cpp_runtime_into_the_job(tmp_path):
    """The system's would be loaded before the newer one that a conda environment needs."""
    mapped = contained(tmp_path, "cat", "/proc/self/maps")
    assert "_kprof_sandbox" in mapped and "libstdc++" not in mapped
