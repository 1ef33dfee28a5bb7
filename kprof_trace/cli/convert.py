"""`kprof convert`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from kprof_trace.cli import shared
from kprof_trace.cli.console import complain, progress_bar, tell_notes
from kprof_trace.errors import TraceError, file_error

if TYPE_CHECKING:
    from kprof_trace.model.timeline import Timeline


def convert(
    source: Annotated[Path, Argument(metavar="IN", help="A trace, or a folder of traces.", readable=False)],
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="OUT", help="A .pftrace, .json or .json.gz file, or a folder.")
    ] = None,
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
    """Turn a profile into a .pftrace for ui.perfetto.dev."""
    from kprof_trace import readers

    def cut(timeline: Timeline) -> Timeline:
        slim = drop_args, short_names, pack_streams
        return shared.cut(timeline, steps, window, ranks, devices, categories, min_duration, *slim)

    if not source.is_dir():
        derived = readers.converted_name(source) if source.name else source
        _convert_one(source, derived if output is None else output / derived.name if output.is_dir() else output, cut)
        return
    failed = False
    for path, target in _plan_folder(source, output).items():
        try:
            _convert_one(path, target, cut, named=True)
        except TraceError as error:
            complain(error)
            failed = True
    if failed:
        raise Exit(2)


def _plan_folder(folder: Path, output: Path | None) -> dict[Path, Path]:
    from kprof_trace import readers, writers

    if output is not None and not output.is_dir():
        if output.name.endswith((*writers.PERFETTO_SUFFIXES, ".json", ".json.gz")):
            raise TraceError(f"{folder}: is a folder, so -o must be one too. For a single file, use kprof merge")
        try:
            output.mkdir(parents=True)
        except OSError as error:
            raise file_error(output, "be made a folder", error) from None
    paths = readers.traces_in(folder)
    names = [readers.converted_name(path).name for path in paths]
    plan = {
        path: (output or folder) / (name if names.count(name) == 1 else f"{path.name}.pftrace")
        for path, name in zip(paths, names, strict=True)
    }
    return {path: target for path, target in plan.items() if path != target} or plan


def _convert_one(source: Path, output: Path, cut: Callable[[Timeline], Timeline], named: bool = False) -> None:
    from kprof_trace import readers, writers

    writers.format_of(output)
    if source.exists():
        shared.check_output(output, [source])
    with progress_bar():
        timeline = readers.read(source)
        try:
            timeline = cut(timeline)
        except TraceError as error:
            raise TraceError(f"{source}: {error}") from None
        result = shared.save(timeline, output)
    tell_notes(timeline.notes, source.name if named else None)
    print(result)
