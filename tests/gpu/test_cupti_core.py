"""The C++ of our collector, by itself: torch and Python are not built for the sanitizers."""

from pathlib import Path

import pytest
import torch

from tests.capture.test_cuda import SPIN_PTX
from tests.standin_gpu import build
from tests.support import ROOT, need, run

pytestmark = [pytest.mark.gpu, pytest.mark.standin]


@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_its_threads_are_clean_and_lose_no_kernel(tmp_path, sanitizers):
    need("clang++", "setarch")
    headers = [f"-isystem{folder}" for folder in sorted(Path(torch.__file__).parents[1].glob("nvidia/*/include"))]
    flags = (
        "-std=c++17",
        "-O1",
        "-g",
        "-Wall",
        "-Wextra",
        "-Werror",
        f"-fsanitize={sanitizers}",
        "-fno-sanitize-recover=all",
    )
    sources = ROOT / "tests/gpu/cupti_client.cpp", build.built_folder() / build.LIBRARY
    run(
        "clang++",
        *flags,
        f"-I{ROOT / 'kprof_trace/_native'}",
        *headers,
        *sources,
        "-pthread",
        "-o",
        tmp_path / "client",
    )
    # The stand-in never frees what lives as long as its process.
    fixed_addresses = ["setarch", "-R"] * (run("setarch", "-R", "true", status=None).returncode == 0)
    done = run(*fixed_addresses, tmp_path / "client", SPIN_PTX, env={"ASAN_OPTIONS": "detect_leaks=0"})
    launched, kept = done.stdout.split()
    assert kept == launched and done.stderr == ""
