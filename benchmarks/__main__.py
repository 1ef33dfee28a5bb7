"""The benchmark command. docs/performance.md has its results and its method."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from benchmarks import (
    analysis,
    conversion,
    formats,
    gate_simulation,
    inputs,
    memory,
    recorder,
    recording,
    sampling,
    sharing,
    unprofiled,
)
from benchmarks.measure import Setup

BENCHMARKS = {
    "convert": conversion.million,
    "scale": conversion.scale,
    "memory": conversion.memory,
    "size": conversion.size,
    "builder": conversion.builder,
    "nsys": formats.nsys,
    "xspace": formats.xspace,
    "rocprof": formats.rocprof,
    "operators": recording.operators,
    "launches": recorder.launches,
    "long": recording.long,
    "training": recorder.training,
    "blocking": recorder.blocking,
    "generation": recorder.generation,
    "sampling": sampling.cost,
    "allocations": memory.recording,
    "snapshot": memory.snapshot,
    "ring": recorder.ring,
    "ranges": recording.ranges,
    "rolling": recording.rolling,
    "startup": recording.startup,
    "summary": analysis.summary,
    "merge": analysis.merge,
    "gate": recording.gate,
    "verdicts": gate_simulation.table,
    "flushes": recording.flushes,
    "groups": analysis.groupings,
    "modules": recording.modules,
    "explain": analysis.explain,
    "launchers": analysis.launchers,
    "fixes": analysis.fixes,
    "waste": analysis.waste,
    "unprofiled": unprofiled.steps,
    "names": analysis.names,
    "html": sharing.html,
    "export": sharing.export,
    "pytest": sharing.plugin,
}


def main() -> None:
    listed = "\n".join(f"  {name:<12}{function.__doc__}" for name, function in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks", epilog=f"benchmarks:\n{listed}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="which to run (default: all)")
    parser.add_argument("--traces", nargs="+", type=Path, help="real Kineto traces (default: a profile of the demo)")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        traces = options.traces or [inputs.record_demo_profile(Path(folder) / "demo.json")]
        for name in options.names or BENCHMARKS:
            BENCHMARKS[name](Setup(Path(folder), traces, options.repeats))


if __name__ == "__main__":
    main()
