"""Checks `kprof tune` and `kprof bench`: `python -m benchmarks.tuning claims [SCRIPT ...] | nothing [N] | gate [N]`."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from kprof_trace.analysis.trials.intervals import at_one_look

SCRIPTS = Path(__file__).with_name("scripts")
TUNED = ("trainer.py", "lightning_autoencoder.py", "resnet.py", "vit_inference.py", "generate.py", "ddp.py")
PAIRS_OF_RUNS = 5


def _kprof(*arguments: str, folder: Path) -> tuple[dict[str, Any], float]:
    began, command = time.monotonic(), [sys.executable, "-m", "kprof_trace", arguments[0], "--json", *arguments[1:]]
    printed = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=False).stdout
    return json.loads(printed), time.monotonic() - began


def _words(script: str) -> list[str]:
    return [*["-m", "torch.distributed.run", "--nproc-per-node=2"] * (script == "ddp.py"), script]


def _own_step_seconds(script: str, folder: Path, variables: dict[str, str]) -> float:
    """Run a script as its user would, and return the step time that it prints."""
    command, environment = [sys.executable, *_words(script)], os.environ | variables
    printed = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True).stdout
    return float(printed.rpartition("step_seconds")[2].split()[0])


def claim(script: str, folder: Path) -> str:
    """Tune a script, paste the printed code into a copy, and let the two time themselves in turns."""
    before, after = (Path(shutil.copytree(SCRIPTS, folder / side)) for side in ("before", "after"))
    result, seconds = _kprof("tune", "-o", "tuned", *_words(script), folder=before)
    if (patch := before / "tuned" / "fixes.patch").exists():
        subprocess.run(["patch", "-sp0", "-i", patch], cwd=after, check=True)
    exports = (edit["code"].split()[1:] for edit in result["edits"] if edit["code"].startswith("export "))
    variables = dict(word.split("=") for words in exports for word in words)
    pasted = at_one_look(
        [
            _own_step_seconds(script, before, {}) / _own_step_seconds(script, after, variables)
            for _ in range(PAIRS_OF_RUNS)
        ]
    )
    kept = ", ".join(f"`{fix['id']}`" for fix in result["fixes"] if fix["status"] == "kept") or "None"
    claimed = f"{result['speedup']:.2f} ({result['speedup_low']:.2f} to {result['speedup_high']:.2f})"
    measured = f"{pasted.estimate:.2f} ({pasted.low:.2f} to {pasted.high:.2f})"
    return f"| `{script}` | {kept} | {claimed} | {measured} | {seconds:.0f} s |"


def nothing(trials: int) -> str:
    """`gc-freeze` takes effect in this job, and cannot gain anything there."""
    results = [_kprof("tune", "--fixes", "gc-freeze", "tuned_already.py", folder=SCRIPTS)[0] for _ in range(trials)]
    kept = [[fix["id"] for fix in result["fixes"] if fix["status"] == "kept"] for result in results]
    return f"No fix was kept in {kept.count([])} of {trials} trials. Kept: {[one for one in kept if one]}"


def gate(trials: int, slowdown: float) -> str:
    command = f"{shlex.quote(sys.executable)} tuned_already.py"
    runs = [
        _kprof("bench", command, f"{command} {slowdown}", "--fail-above", "5", folder=SCRIPTS) for _ in range(trials)
    ]
    verdicts, times = [result["gate"]["verdict"] for result, _ in runs], [seconds for _, seconds in runs]
    counts = " | ".join(str(verdicts.count(one)) for one in ("passed", "inconclusive", "failed"))
    return f"| {slowdown:.0%} | {counts} | {statistics.median(times):.0f} s | {max(times):.0f} s |"


def main(what: str, *arguments: str) -> None:
    if what == "claims":
        for script in arguments or TUNED:
            with tempfile.TemporaryDirectory() as folder:
                print(claim(script, Path(folder)), flush=True)
    elif what == "nothing":
        print(nothing(int(arguments[0]) if arguments else 20))
    else:
        for slowdown in (0, 0.3):
            print(gate(int(arguments[0]) if arguments else 20, slowdown), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
