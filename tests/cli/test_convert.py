"""`kprof convert`, as a user runs it."""

import gzip
import os
import pty
import subprocess
import sys
import time

import pytest

from tests.support import Seen, document, kprof, python, span, write


def test_the_result_goes_to_stdout_and_notes_to_stderr(tmp_path):
    write(tmp_path / "w0.pt.trace.json.gz", gzip.compress(document([span("\x1b[2J", 1, -1)]).encode()))
    done = kprof("convert", "w0.pt.trace.json.gz", cwd=tmp_path)
    assert done.stdout.startswith("wrote w0.pftrace: 1 event,")
    assert "unknown_duration (1)" in done.stderr and "\\x1b[2J" in done.stderr and "\x1b" not in done.stderr
    assert Seen(tmp_path / "w0.pftrace").spans == [("\x1b[2J", 1000, 0)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.json"], "missing.json: cannot be read: No such file"),
        (["empty.json"], "empty.json: is empty"),
        (["good.json", "-o", "good.json"], "good.json: is also an input"),
        (["good.json", "-o", "link.pftrace"], "link.pftrace: is also an input"),
        (["good.json", "-o", "nowhere/a.pftrace"], "nowhere/a.pftrace: cannot be written"),
        (["good.json", "-o", "a.csv"], "use .pftrace, .json, .json.gz or .json.zst"),
    ],
)
def test_bad_input_exits_2_and_changes_nothing(tmp_path, arguments, message):
    write(tmp_path / "empty.json", "")
    (tmp_path / "link.pftrace").symlink_to(write(tmp_path / "good.json", [span("op", 1, 1)]))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in kprof("convert", *arguments, cwd=tmp_path, status=2).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_folder_converts_in_one_call_despite_a_bad_file(tmp_path):
    for name in ("a.json", "a.json.gz", "b.trace.json"):
        write(tmp_path / name, [span(name, 1, 1)])
    write(tmp_path / "config.json", '{"n_layer": 12}')
    write(tmp_path / "c.trace.json", '{"traceEvents": [')
    assert "c.trace.json: has no trace events" in kprof("convert", tmp_path, "-o", tmp_path / "out", status=2).stderr
    assert sorted(os.listdir(tmp_path / "out")) == ["a.json.gz.pftrace", "a.json.pftrace", "b.pftrace"]


def test_a_slow_pipe_gets_a_progress_bar_on_a_terminal(tmp_path):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "kprof_trace", "convert", "/dev/stdin", "-o", tmp_path / "out.pftrace"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as job:
        job.stdin.write(b"[" + b" " * (1 << 20))  # returns once the command is reading
        time.sleep(0.5)
        job.stdin.write(b" " * (1 << 20))
        time.sleep(0.5)
        job.stdin.write(b'{"ph": "X", "ts": 1, "dur": 1}]')
    os.close(terminal)
    assert b"Reading stdin" in os.read(screen, 1 << 16) and job.returncode == 0


def test_importing_and_converting_load_no_framework(tmp_path):
    write(tmp_path / "in.json", [span("op", 1, 1)])
    source = """
        import sys, kprof_trace as kp
        print("numpy" in sys.modules)
        kp.load("in.json").save("out.pftrace")
        with kp.record("run.pftrace"), kp.annotate("work"): pass
        print([name for name in ("torch", "tinygrad", "cuda") if name in sys.modules])
    """
    assert python(tmp_path, source).stdout == "False\n[]\n"
