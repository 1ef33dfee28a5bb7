"""The package installs and runs away from its checkout."""

import sys
import zipfile

from tests.support import ROOT, Seen, run


def test_a_wheel_built_from_the_sdist_records_converts_and_explains(tmp_path):
    run(
        sys.executable,
        "-m",
        "build",
        "--no-isolation",
        "-C",
        "cmake.build-type=Debug",
        "-o",
        tmp_path,
        ROOT,
        timeout=600,
    )
    (wheel,) = tmp_path.glob("*.whl")
    shipped = {name.rpartition("/")[2] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in shipped if name.endswith(".cpp")} == {"allocations.cpp", "recorder.cpp"}
    assert {"describe.h", "writer.h", "pool.h", "clock.h"} <= shipped
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    # -S leaves out the editable install, and the dependencies are found through the path.
    environment = {"PYTHONPATH": ":".join([str(site), *(entry for entry in sys.path if entry.endswith("-packages"))])}
    source = """import torch, kprof_trace as kp
with kp.record('a.json', engine='native'), kp.annotate('work'): torch.ones(9, 9).exp(), print(kp.__file__)"""
    assert run(sys.executable, "-S", "-c", source, cwd=tmp_path, env=environment).stdout.startswith(str(site))
    run(sys.executable, "-S", site / "bin" / "kprof", "convert", "a.json", cwd=tmp_path, env=environment)
    assert "input devices" in Seen(tmp_path / "a.pftrace").one("aten::exp").args
    command = sys.executable, "-S", site / "bin" / "kprof", "explain", "a.pftrace", "--html", "a.html"
    assert "Critical path" in run(*command, "--details", cwd=tmp_path, env=environment).stdout
