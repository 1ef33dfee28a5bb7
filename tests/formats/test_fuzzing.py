"""What the fuzzers found, and a short pass under the sanitizers."""

import importlib.util
import os
import platform
import sys

import pytest

from fuzz import targets
from tests.support import ROOT, need, run, write

FINDINGS = sorted((ROOT / "tests" / "data" / "fuzz").iterdir())


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: path.name)
def test_each_finding_gives_a_whole_trace_or_a_message(tmp_path, path):
    targets.run(path.name.partition("-")[0], path.read_bytes(), tmp_path)  # it holds the assertions


def test_a_short_seeded_pass_under_the_sanitizers(tmp_path):
    need("clang++", "cmake")
    if importlib.util.find_spec("atheris") is None:
        (pytest.fail if os.environ.get("CI") and platform.machine() == "x86_64" else pytest.skip)("needs atheris")
    done = run(sys.executable, "-m", "fuzz", "--runs", 1000, "--seed", 1, "--work", tmp_path, cwd=ROOT, timeout=600)
    assert done.stderr.count("Done 1000 runs") == 3


@pytest.mark.parametrize(
    ("head", "filler", "message"),
    [
        (b'[{"ph":"X","args":', b"[", "deeper than the limit"),
        (b'[{"ph":"X","name":"', b"x", "longer than the limit"),
        (b'[{"ph":"X","ts":', b"9", "longer than the limit"),
        (b"[", b" ", "limit of 500 times"),
    ],
)
def test_limits_hold_under_a_cap_on_memory_and_time(tmp_path, head, filler, message):
    import gzip

    need("prlimit")
    bomb = write(tmp_path / "bomb.json.gz", gzip.compress(head) + gzip.compress(filler * (16 << 20)) * 640)  # 10 GiB
    caps = ["prlimit", f"--as={1 << 30}", "--cpu=30"]
    assert message in run(*caps, sys.executable, "-m", "kprof_trace", "convert", bomb, status=2).stderr
