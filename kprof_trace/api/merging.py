"""Reads the traces of a merge, each on any worker, and hands them to the pass that joins them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kprof_trace.api import captures, loading
from kprof_trace.api.duplicates import each_once
from kprof_trace.api.inputs import Inputs, title_of
from kprof_trace.formats.folders import expand_folders
from kprof_trace.model.clocks import ClockFit
from kprof_trace.model.notes import Diagnostics, Note
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.spool import Spool, freeze
from kprof_trace.model.timeline import AlignmentMethod, Clock, Rank, Timeline
from kprof_trace.passes.align.participants import Participants, participants_of
from kprof_trace.passes.align.ranks import Member
from kprof_trace.passes.enrich import collectives
from kprof_trace.passes.merge import runs
from kprof_trace.passes.merge.joining import MergeOptions, join
from kprof_trace.util import progress
from kprof_trace.util.choices import Align, Layout, choose
from kprof_trace.util.parallel import Executor, map_ranks
from kprof_trace.util.text import listing, valid_unicode


@dataclass
class _ReadRank:
    """One rank of one input, as a worker returns it. The lists have an item for each part."""

    rank: Rank  # without its parts, if those are frozen
    frozen: list[bytes] = field(default_factory=list)
    participants: list[Participants] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # of the parts that are not empty


@dataclass
class _File:
    name: str
    folder: str
    header: Timeline  # without its ranks
    members: list[Member]
    source: runs.Source

    def alone(self) -> Timeline:
        return replace(self.header, ranks=tuple(member.rank for member in self.members))


def run(inputs: Inputs, align: str, offsets_ns: Mapping[int, int] | Sequence[int] | None, layout: str) -> Timeline:
    checked = MergeOptions(
        align=choose(Align, align, "align"), offsets=offsets_ns, layout=choose(Layout, layout, "layout")
    )
    return inputs.filtered(merge(inputs.sources, checked, inputs.executor))


def merge(
    inputs: Sequence[Path | Timeline], options: MergeOptions | None = None, executor: Executor | None = None
) -> Timeline:
    files, diagnostics = _read_all(inputs, executor), Diagnostics()
    if len(found := _runs_of(files)) > 1:
        diagnostics.add(Reason.RUNS_MIXED, len(found), detail=listing(_titles(found)))
    return _joined(files, options or MergeOptions(), diagnostics)


def each_run(inputs: Inputs) -> list[Inputs]:
    """Sort the inputs into runs, and merge each run's files. The latest run comes last."""
    found = _runs_of(_read_all(inputs.sources, inputs.executor))
    timelines = [
        files[0].alone() if len(files) == 1 < len(found) else _joined(files, MergeOptions(), Diagnostics())
        for files in found
    ]
    titles = _titles(found) if len(found) > 1 else [inputs.title]
    return [replace(inputs, sources=[one], title=title) for one, title in zip(timelines, titles, strict=True)]


def _read_all(inputs: Sequence[Path | Timeline], executor: Executor | None) -> list[_File]:
    inputs, spool, files = each_once(expand_folders(inputs)), Spool(), list[_File]()
    freezes = executor is not None or len(inputs) > 1  # a single trace fits in memory as it is
    jobs = [(given.absolute() if executor and isinstance(given, Path) else given, freezes) for given in inputs]
    results = map_ranks(_read, jobs, executor) if freezes else [_read(*jobs[0])]
    graphs = []
    for index, (header, found, activity, of_file) in enumerate(results):
        progress.report("Reading", index + 1, len(inputs))
        given = inputs[index]
        name = valid_unicode(given.name) if isinstance(given, Path) else f"trace {index}"
        folder = valid_unicode(given.absolute().parent.name) if isinstance(given, Path) else ""
        source = runs.Source(replace(header, ranks=tuple(read.rank for read in found)), name, activity)
        members = [_member(read, name, folder, header.clock, f"input {index}", spool) for read in found]
        files.append(_File(name, folder, header, members, source))
        graphs.append(of_file)
    joined = captures.joined(
        [captures.Read(file.alone(), own) for file, own in zip(files, graphs, strict=True)], executor
    )
    for index, timeline in joined.items():
        files[index].header = replace(timeline, ranks=())
        for member, rank in zip(files[index].members, timeline.ranks, strict=True):
            member.rank = rank
    return [files[index] for index in joined]


def _read(given: Path | Timeline, freezes: bool) -> tuple[Timeline, list[_ReadRank], runs.Activity, captures.Graphs]:
    """Return a timeline without its ranks, the ranks, and what they did. Any worker that sees the file can run this."""
    timeline = loading.read(given) if isinstance(given, Path) else given
    found, patterns, activity = [], collectives.users_patterns(), runs.Activity()
    graphs = captures.Graphs(given if isinstance(given, Path) else None)
    for rank in timeline.ranks:
        read = _ReadRank(replace(rank, parts=()) if freezes else rank)
        for part in rank.load():
            if freezes:
                read.frozen.append(freeze(part))
            part = collectives.add_users(part, patterns)
            read.participants.append(participants_of(part))
            read.starts += (part.span() or ())[:1]
            activity.add(part)
            graphs.add(rank, part)
        found.append(read)
    return replace(timeline, ranks=()), found, activity, graphs


def _runs_of(files: Sequence[_File]) -> list[list[_File]]:
    return [[files[index] for index in run] for run in runs.split([file.source for file in files])]


def _titles(found: Sequence[Sequence[_File]]) -> list[str]:
    """Name each run after its first file, with that file's folder if the runs are in several."""
    in_folders = len({files[0].folder for files in found}) > 1
    return [title_of([str(Path(file.folder * in_folders, file.name)) for file in files]) for files in found]


def _joined(files: Sequence[_File], options: MergeOptions, diagnostics: Diagnostics) -> Timeline:
    members: list[Member] = []
    for file in files:
        diagnostics.extend(_from_file(note, file.name) if len(files) > 1 else note for note in file.header.notes)
        _number_after(members, file.members)
        members += file.members
    return join(members, options, diagnostics)


def _number_after(earlier: Sequence[Member], found: Sequence[Member]) -> None:
    """Renumber processes to follow the earlier inputs'. A profiler that knows no ranks starts at 0 on each machine."""
    taken = {member.rank.number for member in earlier if member.rank.number is not None}
    if len(found) > 1 and found[0].rank.producer.numbers_processes and found[0].rank.number in taken:
        for number, member in enumerate(found, max(taken) + 1):
            member.rank = replace(member.rank, number=number)


def _member(read: _ReadRank, file: str, folder: str, clock: Clock, own_clock: str, spool: Spool) -> Member:
    """`own_clock` is a name for the clock of this input alone."""
    rank = replace(read.rank, parts=read.rank.parts or tuple(map(spool.keep, read.frozen)))
    if rank.alignment and rank.alignment.method != AlignmentMethod.NONE:  # it is aligned with the rest of its file
        rank = replace(rank, measured=ClockFit(error_ns=rank.alignment.fit.error_ns, reference=own_clock))
    local_clock = "system" if rank.producer.uses_system_clock else own_clock
    return Member(
        rank=rank,
        file=file,
        folder=folder,
        clock=clock if clock == Clock.UNIX else local_clock,
        start=min(read.starts, default=0),
        participants=Participants.concat(read.participants or [participants_of(Part())]),
        participants_per_part=list(map(len, read.participants)),
    )


def _from_file(note: Note, name: str) -> Note:
    if note.severity == "info":
        return replace(note, position=None)
    place = name if note.position is None else f"{name} at byte {note.position}"
    return replace(note, position=None, detail=f"{note.detail} in {place}".strip())
