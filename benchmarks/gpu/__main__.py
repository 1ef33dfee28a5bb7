"""Prints each predicted step beside the measured one. If FOLDER is new, the pairs are recorded into it first."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import kprof_trace as kp


def _predicted_ns(path: Path, finding: str) -> float | None:
    report = kp.explain(path).to_dict()
    savings = [one["saving_ns_per_step"] for one in report["findings"] if one["id"] == finding]
    saving = report["combined_saving_ns_per_step"] if finding == "all" else next(iter(savings), None)
    return saving and report["unprofiled_step_ns"] - saving


def _row(folder: Path, name: str) -> str:
    measured, finding = json.loads((folder / f"{name}.json").read_text()), name.partition(".")[0]
    cells = [f"`{name}`", f"{measured['planted'] / 1e6:.3g}", f"{measured['fixed'] / 1e6:.3g}"]
    for source in ("planted.pftrace", "imported.json.gz"):
        predicted = _predicted_ns(folder / f"{name}.{source}", finding)
        cells.append(f"{predicted / 1e6:.3g} ({predicted / measured['fixed'] - 1:+.0%})" if predicted else "none")
    left = [one["id"] for one in kp.explain(folder / f"{name}.fixed.pftrace").to_dict()["findings"]]
    return f"| {' | '.join(cells)} | {'no' if finding in left else 'yes'} |"


def main(folder: Path, names: list[str]) -> None:
    if not folder.exists():
        from benchmarks.gpu.recording import PAIRS, record

        folder.mkdir(parents=True)
        record(names or list(PAIRS), folder)
    print("| Pair | Planted, ms | Fixed, ms | Predicted | From `torch.profiler`, with no shapes | Finding is gone |")
    print("|---|---|---|---|---|---|")
    for name in names or sorted(path.stem for path in folder.glob("*.json")):
        print(_row(folder, name), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
