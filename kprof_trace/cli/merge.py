"""`kprof merge`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from kprof_trace.cli import shared
from kprof_trace.cli.console import progress_bar, tell, tell_notes
from kprof_trace.errors import TraceError
from kprof_trace.text import duration

if TYPE_CHECKING:
    from kprof_trace.parallel import Executor


def merge(
    inputs: shared.Inputs,
    output: Annotated[Path, Option("-o", "--output", metavar="OUT", help="The merged trace.")],
    align: Annotated[str, Option(metavar="auto|none", help="Whether to correct the ranks' clocks.")] = "auto",
    offset: Annotated[
        list[str] | None, Option(metavar="RANK=TIME", help="Move a rank by hand: 1=-250us. A bare number is in ns.")
    ] = None,
    layout: Annotated[str, Option(metavar="ranks|devices", help="Group by rank, or put all devices first.")] = "ranks",
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Do the per-rank work on this Dask cluster.")
    ] = None,
    as_json: shared.Json = False,
    steps: shared.Steps = None,
    window: shared.Window = None,
    ranks: shared.Ranks = None,
    devices: shared.Devices = None,
    categories: shared.Categories = None,
    min_duration: shared.MinDuration = None,
    drop_args: shared.DropArgs = False,
    short_names: shared.ShortNames = False,
    pack_streams: shared.PackStreams = False,
) -> None:
    """Put the traces of many ranks on one clock, in one file."""
    from kprof_trace import merging, readers, writers
    from kprof_trace.analysis.tables import rank_rows

    writers.format_of(output)
    paths = readers.expand_folders(inputs)
    shared.check_output(output, paths)
    offsets = dict(map(_parse_offset, shared.split(offset) or []))
    with _cluster(scheduler) as executor, progress_bar():
        timeline = merging.merge(paths, align, offsets, executor, layout)
        slim = drop_args, short_names, pack_streams
        timeline = shared.cut(timeline, steps, window, ranks, devices, categories, min_duration, *slim)
        result = shared.save(timeline, output, executor)
    tell_notes(timeline.notes)
    if as_json:
        tell(result)
        print(
            json.dumps({"ranks": rank_rows(timeline), "notes": [note.to_dict() for note in timeline.notes]}, indent=2)
        )
    else:
        print(*_alignment_lines(rank_rows(timeline)), result, sep="\n")


def _parse_offset(text: str) -> tuple[int, int]:
    rank, _, time = text.replace(":", "=").partition("=")
    if not rank.isdecimal() or not time:
        raise TraceError(f"--offset: {text!r} is not RANK=TIME, such as 1=-250us")
    return int(rank), shared.nanoseconds(time, "--offset", "ns")


def _alignment_lines(ranks: list[dict[str, Any]]) -> Iterator[str]:
    yield f"{'rank':>5}  {'method':<12}{'shift (ns)':>22}{'drift (ppm)':>13}{'uncertainty':>13}"
    for rank in ranks:
        error = "unknown" if rank["uncertainty_ns"] is None else f"±{duration(rank['uncertainty_ns'])}"
        yield f"{rank['rank']:>5}  {rank['method']:<12}{rank['shift_ns']:>+22,}{rank['drift_ppm']:>13.2f}{error:>13}"


@contextlib.contextmanager
def _cluster(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise TraceError("--scheduler needs Dask: install kprof_trace with its dask extra") from None
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise TraceError(f"{address}: no Dask scheduler answers there: {error}") from None
    with client:
        yield client
