"""What the reports say of memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from kprof_trace.analysis.compare.comparison import MemoryChangeRow
from kprof_trace.analysis.index import CPU
from kprof_trace.analysis.summary.memory import main_device
from kprof_trace.analysis.summary.memory.rows import (
    ActivationRow,
    MemoryOwnerRow,
    MemoryRow,
    MemoryWhatIf,
    OutOfMemoryRow,
    roles_in_words,
)
from kprof_trace.analysis.summary.summary import Summary
from kprof_trace.model.memory import USES, Use
from kprof_trace.report.folding import Folding
from kprof_trace.report.page import DEVICE, RANK, Heading, Section, brief_line
from kprof_trace.util.text import clipped, duration, milliseconds, percent, size

_MOSTLY_USABLE = 0.9
_ROWS, _TREE_ROWS = 8, 16
_CHANGES = {
    "half-batch": "half the batch",
    "checkpointing": "checkpointing",
    "16-bit-optimizer": "16-bit optimizer state",
    "sharded-optimizer": "sharded optimizer state",
    "largest-batch": "the largest batch that fits",
}


def peak_headlines(rows: Sequence[MemoryRow]) -> Iterator[str]:
    if (row := main_device(rows)) is None:
        return
    beyond = " beyond what was there at the start" if row.counts_from_start else ""
    step = "" if row.peak_step is None else f", in step {row.peak_step}"
    sentence = f"Memory on {_where(row, rows)} peaks at {size(row.peak_bytes)}{beyond}{step}"
    roles = roles_in_words(row.roles)
    sentence += "." if not roles else f". By inference: {roles}." if row.roles_inferred else f": {roles}."
    if row.reserved_bytes:
        capacity = f" of the device's {size(row.capacity_bytes)}" if row.capacity_bytes else ""
        if row.usable_bytes and row.usable_bytes < _MOSTLY_USABLE * (row.capacity_bytes or 0):
            capacity = f" of the {size(row.usable_bytes)} that it can use"
        sentence += f" Torch reserves up to {size(row.reserved_bytes)}{capacity}"
        lost = row.fragmented_bytes
        sentence += f", and at the peak {size(lost)} of that is lost to fragmentation." if lost else "."
    yield sentence


def headlines(rows: Sequence[MemoryRow], owners: Sequence[MemoryOwnerRow]) -> Iterator[str]:
    yield from peak_headlines(rows)
    if fastest := max((row for row in rows if row.grows_steadily), key=_growth, default=None):
        first = next(iter(_growing_owners(owners, fastest)), None)
        source = first and (first.line or first.module or first.operator)
        sentence = f"On {_where(fastest, rows)} it grows by {size(_growth(fastest))} a step"
        yield sentence + (f", chiefly from {clipped(source, 120)}." if source else ".")


def sections(summary: Summary, terminal_rows: int) -> Iterator[Section[Any]]:
    yield _peaks(summary.memory)
    yield _roles(summary.memory)
    yield _failures(summary.out_of_memory)
    if main := main_device([row for row in summary.memory if row.by]):
        yield from _activations(_on(main, summary.activations), main, terminal_rows)
        yield from _owners(summary, main, terminal_rows)


def what_if(rows: Sequence[MemoryWhatIf], memory: MemoryRow | None) -> Section[MemoryWhatIf]:
    def batch(row: MemoryWhatIf) -> str | None:
        if row.batch_factor is None:
            return None
        return f"{row.batch_factor:.3g} times" if row.batch_size is None else f"{row.batch_size:,}"

    def peak(row: MemoryWhatIf) -> str:
        return "≥ " * row.is_lower_bound + size(row.peak_bytes)

    def share(row: MemoryWhatIf) -> float | None:
        is_less = memory and 0 < row.peak_bytes <= memory.peak_bytes and not row.is_lower_bound
        return row.peak_bytes / memory.peak_bytes if memory and is_less and row.change != "largest-batch" else None

    headings: list[Heading[MemoryWhatIf]] = [
        Heading("with", lambda row: _CHANGES[row.change], is_text=True),
        Heading("peak", peak),
        Heading("of now", share, percent),
        Heading("batch", batch),
        Heading("adds a step", lambda row: row.added_ns_per_step, duration),
    ]
    legend = f"This assumes that {'; that '.join(row.assumes for row in rows)}."
    legend += " Each is a lower bound, since the trace lacks the rest of the step that failed." * any(
        row.is_lower_bound for row in rows
    )
    return Section(f"Predicted peak on {memory and memory.device}", headings, rows, len(rows), legend)


def change_headlines(rows: Sequence[MemoryChangeRow]) -> Iterator[str]:
    if changed := [row for row in rows if row.change_bytes is not None]:
        row = max(changed, key=lambda row: abs(row.change_bytes or 0))
        sizes = f"from {size(row.before_peak_bytes or 0)} to {size(row.after_peak_bytes or 0)}"
        change = "" if row.change_percent is None else f": {row.change_percent:+.1f}%"
        roles = {use: amount for use in USES if (amount := (row.change_by_role or {}).get(use.key))}
        by_role = ", ".join(
            f"{use.noun} {_signed(roles[use])}" for use in sorted(roles, key=lambda use: -abs(roles[use]))
        )
        by_role = f" By role: {by_role}." if roles.keys() - {Use.OTHER} else ""
        yield f"Peak memory on {row.device} of rank {row.rank} went {sizes}{change}.{by_role}"


def changes(rows: Sequence[MemoryChangeRow]) -> Section[MemoryChangeRow]:
    def of_role(use: Use) -> Heading[MemoryChangeRow]:
        return Heading(use.key, lambda row: (row.change_by_role or {}).get(use.key) or None, _signed)

    headings: list[Heading[MemoryChangeRow]] = [
        RANK,
        DEVICE,
        Heading("before", lambda row: row.before_peak_bytes, size),
        Heading("after", lambda row: row.after_peak_bytes, size),
        Heading("change", lambda row: row.change_bytes, _signed),
        *map(of_role, USES),
    ]
    return Section("Peak memory", headings, rows, _ROWS, "Each side's roles are those at its own peak.")


def _signed(amount: int) -> str:
    return f"+{size(amount)}" if amount > 0 else size(amount)


def _where(row: MemoryRow, rows: Sequence[MemoryRow]) -> str:
    return f"{row.device} of rank {row.rank}" if len({one.rank for one in rows}) > 1 else row.device


def _on(memory: MemoryRow, rows: Sequence[Any]) -> list[Any]:
    return [row for row in rows if (row.rank, row.device) == (memory.rank, memory.device)]


def _growth(row: MemoryRow | MemoryOwnerRow) -> float:
    return row.growth_bytes_per_step or 0


def _growing_owners(owners: Sequence[MemoryOwnerRow], memory: MemoryRow) -> list[MemoryOwnerRow]:
    return sorted((row for row in _on(memory, owners) if _growth(row) > 0), key=_growth, reverse=True)


def _peaks(rows: list[MemoryRow]) -> Section[MemoryRow]:
    headings: list[Heading[MemoryRow]] = [
        RANK,
        DEVICE,
        Heading("peak", lambda row: row.peak_bytes, size),
        Heading("", lambda row: "+" if row.counts_from_start else "", is_text=True),
        Heading("in step", lambda row: row.peak_step),
        Heading("at ms", lambda row: row.peak_after_ns, milliseconds, dispensable=1),
        Heading("reserved", lambda row: row.reserved_bytes, size),
        Heading("fragmented", lambda row: row.fragmented_bytes, size),
        Heading("capacity", lambda row: row.capacity_bytes, size),
        Heading("growth a step", lambda row: row.growth_bytes_per_step, size),
    ]
    legend = "+ without what was allocated before the trace" if any(row.counts_from_start for row in rows) else ""
    return Section("Memory", headings, rows, _ROWS, legend)


def _roles(rows: list[MemoryRow]) -> Section[MemoryRow]:
    """The headline has the roles of one device already."""

    def of_role(use: Use) -> Heading[MemoryRow]:
        return Heading(use.key, lambda row: row.roles[use.key], size)

    known = [row for row in rows if roles_in_words(row.roles)]
    headings = [RANK, DEVICE, *map(of_role, USES), Heading[MemoryRow]("", lambda row: "~" * row.roles_inferred)]
    legend = "~ inferred from lifetimes" * any(row.roles_inferred for row in known)
    return Section("Peaks by role", headings, known if len(known) > 1 else [], _ROWS, legend)


def _failures(rows: list[OutOfMemoryRow]) -> Section[OutOfMemoryRow]:
    headings: list[Heading[OutOfMemoryRow]] = [
        RANK,
        DEVICE,
        Heading("step", lambda row: row.step),
        Heading("asked", lambda row: row.asked_bytes, size),
        Heading("allocated", lambda row: row.allocated_bytes, size),
        Heading("reserved", lambda row: row.reserved_bytes, size),
        Heading("largest free", lambda row: row.largest_free_bytes, size),
        Heading("line", lambda row: row.line and brief_line(row.line), is_text=True),
    ]
    return Section("Out of memory", headings, rows, _ROWS)


def _activations(rows: list[ActivationRow], memory: MemoryRow, terminal_rows: int) -> Iterator[Section[ActivationRow]]:
    def merged(alike: Sequence[ActivationRow]) -> ActivationRow:
        return replace(alike[0], bytes=sum(row.bytes for row in alike))

    whole = max(memory.roles[Use.ACTIVATIONS.key], 1)
    tree = Folding[ActivationRow](lambda row: row.bytes, lambda _: 0, merged).fold(
        [one for one in rows if one.by == "module"]
    )
    for by, listed in (("module", tree), ("line", [row for row in rows if row.by == "line"])):
        headings: list[Heading[ActivationRow]] = [
            Heading(by, lambda row: "  " * (len(row.path) - 1) + brief_line(row.name), is_text=True),
            Heading("bytes", lambda row: row.bytes, size),
            Heading("share", lambda row: row.bytes / whole, percent),
        ]
        least = min(sorted((row.bytes for row in listed), reverse=True)[: max(terminal_rows, _TREE_ROWS)], default=0)
        shown = [row for row in listed if row.bytes >= least] if by == "module" else listed[:terminal_rows]
        yield Section(f"Activations at the peak, by {by}", headings, listed, shown)


def _owners(summary: Summary, main: MemoryRow, terminal_rows: int) -> Iterator[Section[MemoryOwnerRow]]:
    """Show the main device, and the one that grows fastest."""
    fastest = max((row for row in summary.memory if row.by), key=_growth)
    alive = [row for row in _on(main, summary.memory_owners) if row.bytes_at_peak]
    kept = _growing_owners(summary.memory_owners, fastest) if _growth(fastest) > 0 else []
    at_peak: Heading[MemoryOwnerRow] = Heading("bytes", lambda row: row.bytes_at_peak, size)
    growth: Heading[MemoryOwnerRow] = Heading("a step", lambda row: row.growth_bytes_per_step, size)
    for title, memory, rows, metric in (
        ("Alive at the peak", main, alive, at_peak),
        ("Never freed", fastest, kept, growth),
    ):
        headings = [Heading[MemoryOwnerRow](memory.by or "", lambda row: brief_line(row.name), is_text=True), metric]
        if memory.by not in ("operator", "shape"):
            headings.append(Heading("mostly by", lambda row: row.operator, is_text=True))
        hint = "" if any(row.line for row in rows) else "kprof run --memory, or torch's with_stack=True, has the lines."
        if rows is kept and memory.device == CPU and memory.roles_inferred:
            hint += " torch does not see what another thread frees."
        yield Section(f"{title}, on {memory.device} of rank {memory.rank}", headings, rows, terminal_rows, hint.strip())
