"""`kprof dump` and `kprof recover`."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from click import IntRange, argument, command, option

from kprof_trace.cli import shared
from kprof_trace.cli.console import tell
from kprof_trace.errors import TraceError
from kprof_trace.util.text import nanoseconds, printable

if TYPE_CHECKING:
    from kprof_trace.capture.buffer.peers import PeerBuffer
    from kprof_trace.capture.journal.snapshot import Snapshot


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
    from kprof_trace.api import merging, outputs
    from kprof_trace.capture.flight import outside
    from kprof_trace.capture.journal import excerpts
    from kprof_trace.capture.workload import any_work
    from kprof_trace.formats import registry
    from kprof_trace.model.timeline import Origin

    seconds = nanoseconds(timeout, "--timeout", "s") / 1e9
    jobs = list({job.path: job for pid in pids for job in outside.of_process(pid)}.values())
    jobs.sort(key=lambda job: job.metadata.rank or 0)
    output = shared.in_folder(out, Path(f"dump-{pids[0]}.pftrace"))
    outputs.check_file(output, [job.path for job in jobs], Origin.DUMP)
    registry.encoder_for(output)
    if steps:
        found = outside.record_next_steps(jobs, steps, seconds)
    else:  # all are copied first, so that they show nearly one moment
        outside.fetch_gpu_records(jobs)
        copies = [outside.take(job, is_running=True) for job in jobs]
        found = [excerpts.timeline_of(_shown(taken, is_running=True), ending=excerpts.DUMP) for taken in copies]
        # A parent that only waits for its ranks is no rank itself.
        is_rank = [job.metadata.rank is not None or any_work(own) for job, own in zip(jobs, found, strict=True)]
        found = list(itertools.compress(found, is_rank)) or found
    tell(shared.save(replace(found[0] if len(found) == 1 else merging.merge(found), origin=Origin.DUMP), output))


@command()
@argument("path", type=Path)
@option("-o", "--output", "out", metavar="OUT", help="Write here instead.")
def recover(path: Path, out: str | None) -> None:
    """Save what a job had recorded when it was killed.

    PATH is the one that was recorded to, or a buffer.
    """
    from kprof_trace.api.outputs import check_file
    from kprof_trace.capture.flight import recovery
    from kprof_trace.model.timeline import Origin

    found = recovery.left_for(path)
    ended = [job for job in found if not job.is_in_use()]
    if not ended:
        advice = "" if found[0].metadata.is_backup else f"; use kprof dump {found[0].metadata.pid}"
        raise TraceError(f"{path}: its job is still running{advice}")
    chosen = recovery.last_run(ended) or (recovery.last_run(ended, even_if_outdated=True) if out else [])
    if not chosen:
        raise TraceError(
            f"{ended[0].output}: is newer than {ended[0].path.name}, and is not replaced; choose a name with -o"
        )
    outputs = [_named(out, job, has_peers=len(chosen) > 1) if out else job.output for job in chosen]
    for job, output in zip(chosen, outputs, strict=True):
        check_file(output, [job.path], Origin.RECORDING)
        if out and output.is_file():  # a clean exit would have replaced only its own path
            _check_is_its_own(output, job)
    # A parent comes last, so that it can merge its ranks' files.
    for job, output in sorted(zip(chosen, outputs, strict=True), key=lambda pair: pair[0].metadata.starts_ranks):
        _recover_one(job, output, is_alone=len(chosen) == 1, merges=not out)
    for job in ended:
        if job not in chosen:
            tell(f"{job.path}: is from an earlier run; recover it by that name, with -o")


def _recover_one(job: PeerBuffer, output: Path, *, is_alone: bool, merges: bool) -> None:
    from kprof_trace.capture.flight import outside, recovery
    from kprof_trace.capture.launch import ranks
    from kprof_trace.capture.process import identity
    from kprof_trace.capture.workload import any_work

    timeline = recovery.timeline_of(job, _shown(outside.take(job, is_running=False), is_running=False))
    tell(f"{job.path}: its job was last alive at {time.strftime('%F %T', time.localtime(job.last_alive))}")
    merged = ranks.merged_after_kill(job, timeline) if merges and job.metadata.starts_ranks else None
    whole = identity.merged_path(job.given) if merged else None
    if output != whole and (any_work(timeline) or (is_alone and not output.exists())):
        tell(shared.save(timeline, output))
    elif not merged:
        tell(f"{job.path}: has none of the job's work, so {output} is not written")
    if merged and whole:
        tell(shared.save(merged, whole))
    if job.is_local:
        recovery.remove(job)
    else:  # its job may be alive after all
        tell(f"{job.path}: is from host {job.metadata.host}, so it stays; delete it when its job has ended")


def _named(out: str, job: PeerBuffer, *, has_peers: bool) -> Path:
    from kprof_trace.capture.process import identity

    given = shared.in_folder(out, Path(job.output.name))
    if not has_peers or job.metadata.rank is None:
        return given
    return identity.path_of_rank(given, job.metadata.rank)


def _check_is_its_own(output: Path, job: PeerBuffer) -> None:
    from kprof_trace.capture.flight import recovery
    from kprof_trace.formats import overwriting
    from kprof_trace.model.timeline import Origin

    if not (job.output.exists() and output.samefile(job.output)) or recovery.is_outdated(job):
        overwriting.check_trace(output, Origin.COPY, {job.metadata.recording})


def _shown(taken: Snapshot, is_running: bool) -> Snapshot:
    from kprof_trace.capture.flight import whereabouts

    for line in whereabouts.lines(taken, is_running):
        print(printable(line))
    return taken
