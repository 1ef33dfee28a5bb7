"""`kprof dump` and `kprof recover`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from click import IntRange, argument, command, option

from kprof_trace.cli import shared
from kprof_trace.cli.console import tell
from kprof_trace.errors import TraceError
from kprof_trace.text import nanoseconds, printable

if TYPE_CHECKING:
    from kprof_trace.capture.flight.snapshot import Snapshot
    from kprof_trace.model.timeline import Timeline


@command()
@argument("pids", type=IntRange(1), nargs=-1, required=True, metavar="PID...")
@option("-o", "--output", "out", metavar="OUT", help="By default, named after the PID.")
@option("--steps", type=IntRange(1, 10**9), metavar="N", help="Ask for a full recording of the next N steps.")
@option(
    "--timeout",
    default="60",
    show_default=True,
    metavar="SECONDS",
    help="With --steps, give up after so long with no step.",
)
def dump(pids: Sequence[int], out: str | None, steps: int | None, timeout: str) -> None:
    """Read a running job's flight recorder, even if the job hangs.

    Each PID is of a process with keep_last, or of its launcher.
    """
    from kprof_trace import merging
    from kprof_trace.capture.flight import outside
    from kprof_trace.formats import registry

    patience = nanoseconds(timeout, "--timeout", "s") / 1e9
    jobs = list({job.path: job for pid in pids for job in outside.of_process(pid)}.values())
    jobs.sort(key=lambda job: job.facts.rank or 0)
    output = shared.in_folder(out, Path(f"dump-{pids[0]}.pftrace"))
    shared.check_output(output, [job.path for job in jobs])
    registry.encoder_for(output)
    if steps:
        found = outside.record_next_steps(jobs, steps, patience)
    else:  # all are copied first, so that they show nearly one moment
        found = [_shown(taken, is_running=True) for taken in [job.take(is_running=True) for job in jobs]]
    tell(shared.save(found[0] if len(found) == 1 else merging.merge(found), output))


@command()
@argument("path", type=Path)
@option("-o", "--output", "out", metavar="OUT", help="Write here instead.")
def recover(path: Path, out: str | None) -> None:
    """Save the last moments of a job that had keep_last and was killed.

    PATH is the one that was recorded to, or a buffer.
    """
    from kprof_trace.capture.flight import layout, outside
    from kprof_trace.capture.process import identity
    from kprof_trace.model.timeline import Rank

    found = outside.left_for(path)
    ended = [job for job in found if not job.is_in_use()]
    if not ended:
        raise TraceError(f"{path}: its job is still running; use kprof dump {found[0].facts.pid}")
    latest = {job.facts.rank or 0: job for job in reversed(ended)}
    for _, job in sorted(latest.items()):
        output = job.output
        if out:
            given = shared.in_folder(out, Path(output.name))
            output = identity.path_for(given, Rank(job.facts.rank, job.facts.world_size)) if len(latest) > 1 else given
        elif output.exists() and output.stat().st_mtime > job.last_alive + 1:
            raise TraceError(f"{output}: is newer than {job.path.name}, and is not replaced; choose a name with -o")
        shared.check_output(output, [job.path])
        tell(shared.save(_shown(job.take(is_running=False), is_running=False), output))
        if not job.is_local:  # to remove it from under a living job could kill that job
            tell(f"{job.path}: is from host {job.facts.host}, so it stays; delete it when its job has ended")
        for leftover in (job.path, layout.answer_path(job.path)) if job.is_local else ():
            with contextlib.suppress(OSError):
                leftover.unlink()
    for job in ended:
        if job not in latest.values():
            tell(f"{job.path}: is from an earlier run; recover it by that name, with -o")


def _shown(taken: Snapshot, is_running: bool) -> Timeline:
    from kprof_trace.capture.flight import moments, whereabouts

    for line in whereabouts.lines(taken, is_running):
        print(printable(line))
    return moments.timeline_of(taken, moment=moments.DUMP if is_running else moments.DEATH)
