"""Builds the native core with sanitizers, and fuzzes the parsers. It needs clang and atheris, on Linux."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

import atheris
import nanobind

ROOT = Path(__file__).parent.parent
TARGETS = ("json", "pftrace", "pickle", "rocprof", "xspace", "perfetto", "sqlite")
_SANITIZERS = "-fsanitize=address,undefined -fno-sanitize=vptr,function -fno-sanitize-recover=all"


def build(folder: Path, optimisation: str) -> Path:
    flags = f"{_SANITIZERS} -fsanitize=fuzzer-no-link {optimisation} -g1 -D_GLIBCXX_ASSERTIONS"
    settings = {
        "CMAKE_CXX_COMPILER": "clang++",
        "CMAKE_BUILD_TYPE": "Debug",
        "CMAKE_CXX_FLAGS_DEBUG": flags,
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
    }
    configure = ["cmake", "-S", ROOT, "-B", folder, *(f"-D{name}={value}" for name, value in settings.items())]
    for command in (configure, ["cmake", "--build", folder, "--parallel", "2", "--target", "_kprof_native"]):
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return next(folder.glob("_kprof_native*.so"))


def main() -> int:
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", default=TARGETS, metavar="TARGET", help=f"of {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=int, default=900, help="for each target")
    parser.add_argument("--runs", type=int, default=-1, help="stop after this many inputs instead")
    parser.add_argument("--seed", type=int, default=0, help="0 picks one at random")
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "fuzz", help="for the build, corpus and findings")
    options = parser.parse_args()
    # A short pass would spend longer optimising than running.
    module = build(options.work / "native", "-O0" if 0 <= options.runs <= 10_000 else "-O1")
    # Python itself has no sanitizer, so the runtime goes first, and with it the library that throws exceptions.
    libstdcxx = subprocess.check_output(["clang++", "-print-file-name=libstdc++.so"], text=True).strip()
    environment = os.environ | {
        "LD_PRELOAD": f"{atheris.path()}/asan_with_fuzzer.so {libstdcxx}",
        "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=32",
        "OPENBLAS_NUM_THREADS": "1",
    }
    for target in options.targets:
        corpus = options.work / target
        corpus.mkdir(parents=True, exist_ok=True)
        limits = {"max_total_time": options.seconds, "runs": options.runs, "seed": options.seed, "max_len": 6000}
        limits |= {"max_len": 20_000} if target == "sqlite" else {}
        limits |= {"timeout": 20, "rss_limit_mb": 2500, "malloc_limit_mb": 1200, "print_final_stats": 1}
        flags = [f"-{name}={value}" for name, value in limits.items()] + [f"-artifact_prefix={corpus}-"]
        command = [sys.executable, "-m", "fuzz.instrumented", str(module), target, str(corpus), *flags]
        if status := subprocess.run(command, env=environment, cwd=ROOT, check=False).returncode:
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main())
