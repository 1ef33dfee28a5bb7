"""Checks whether a replay can be of a capture, by counts and names, and pairs its entries with the capture's nodes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from kprof_trace.knowledge.categories import Category, category_of
from kprof_trace.knowledge.kernel_names import short_name
from kprof_trace.knowledge.operators import COMPILED_KERNEL, MATMULS, UNARY, base_name
from kprof_trace.passes.enrich.graphs.captures import Capture, Node, Owner, Scope
from kprof_trace.util.text import abridged

_HEAVY = {Category.MATMUL, Category.ATTENTION}
_LIGHT = {Category.ELEMENTWISE, Category.NORM, Category.EMBEDDING}
_NAMED_BY_TORCH = re.compile(r"\b([a-z0-9_]+)_kernel_cuda\b")
_MOST_UNLIKE_EAGER = 0.25  # of the nodes


class Entry(NamedTuple):
    """A kernel, a copy or a memset of a replay."""

    name: str
    grid: str
    is_kernel: bool
    stream: int  # the same for all, if the entries are known to be in the order in which their nodes were made


class Match(NamedTuple):
    nodes: tuple[Node, ...]  # one for each entry
    scopes: tuple[Scope, ...]


class MisfitError(Exception):
    """Its message says why the replay is not of that capture."""


def fit(entries: Sequence[Entry], capture: Capture) -> Match:
    """Pair the entries with as many nodes. They are in the order of their nodes' ids, or else of their starts."""
    if not capture.has_branches or len({entry.stream for entry in entries}) == 1:
        try:
            return _checked(entries, Match(capture.nodes, capture.scopes))
        except MisfitError:
            if not capture.has_branches or not _has_names(capture):
                raise
    if not _has_names(capture):
        raise MisfitError("it spans several streams, and the trace has neither node ids nor the launches' kernel names")
    return _checked(entries, _by_names(entries, capture))


def agreed(matches: Sequence[Match]) -> Match:
    """Keep only what several matches of one replay agree on."""
    nodes = (_agreed(options) for options in zip(*(match.nodes for match in matches), strict=True))
    shared = set(matches[0].scopes).intersection(*(match.scopes for match in matches))
    return Match(tuple(nodes), tuple(scope for scope in matches[0].scopes if scope in shared))


def without_sizes(match: Match) -> Match:
    """Drop what depends on the size of the batch."""
    unknown = Owner()
    owners = (node.owner._replace(inputs=unknown.inputs, shape="", cost=None) for node in match.nodes)
    return match._replace(
        nodes=tuple(node._replace(owner=owner) for node, owner in zip(match.nodes, owners, strict=True))
    )


def _agreed(options: Sequence[Node]) -> Node:
    owners = list(dict.fromkeys(node.owner for node in options))
    if len(owners) == 1:
        return options[0]
    if len({owner.operator for owner in owners}) > 1:
        return options[0]._replace(owner=Owner(), operator_call=-1)
    fields = zip(zip(*owners, strict=True), Owner(), strict=True)
    return options[0]._replace(owner=Owner._make(own[0] if len(set(own)) == 1 else unknown for own, unknown in fields))


def _has_names(capture: Capture) -> bool:
    return all(node.kernel for node in capture.nodes if node.is_kernel)


def _by_names(entries: Sequence[Entry], capture: Capture) -> Match:
    """The n-th run of a kernel is its n-th node. If it ran on several streams, it may be any of its nodes."""
    has_grids = all(one.grid for one in entries if one.is_kernel)
    has_grids &= all(one.grid for one in capture.nodes if one.is_kernel)

    def key(name: str, grid: str, is_kernel: bool) -> tuple[str, str]:
        return (_short(name), _digits(grid) * has_grids) if is_kernel else ("", "")

    nodes, positions = defaultdict(list), defaultdict(list)
    for node in capture.nodes:
        nodes[key(node.kernel, node.grid, node.is_kernel)].append(node)
    for position, entry in enumerate(entries):
        positions[key(entry.name, entry.grid, entry.is_kernel)].append(position)
    paired: dict[int, Node] = {}
    for kernel, own in positions.items():
        if len(own) != len(nodes[kernel]):
            name = abridged(kernel[0], 60) or "copies"
            raise MisfitError(f"it has {len(own)} of {name}, and the capture {len(nodes[kernel])}")
        owner = _agreed(nodes[kernel]).owner if len({entries[position].stream for position in own}) > 1 else None
        paired |= {
            position: node._replace(owner=owner or node.owner)
            for position, node in zip(own, nodes[kernel], strict=True)
        }
    return Match(tuple(paired[position] for position in range(len(entries))), ())


def _checked(entries: Sequence[Entry], match: Match) -> Match:
    of_products: dict[int, list[int]] = defaultdict(list)
    for position, (entry, node) in enumerate(zip(entries, match.nodes, strict=True)):
        if not _may_be(entry, node):
            raise _misfit(position, entry, node)
        if base_name(node.owner.operator) in MATMULS:
            of_products[node.operator_call].append(position)
    for own in of_products.values():
        if all(_category("", entries[position].name) in _LIGHT for position in own):
            raise _misfit(own[0], entries[own[0]], match.nodes[own[0]])
    # A library may choose a few other kernels in a graph, but not most.
    pairs = zip(entries, match.nodes, strict=True)
    agree = [
        _is_run_of(entry, *node.eager) for entry, node in pairs if node.eager and node.is_kernel and not node.kernel
    ]
    if agree.count(False) > _MOST_UNLIKE_EAGER * len(agree):
        raise MisfitError("its kernels or their grids are not those that the captured operators ran outside the graph")
    return match


def _may_be(entry: Entry, node: Node) -> bool:
    """CUDA's launches do not name their kernels. Then a kernel must at least be of a sort that its operator runs."""
    if not entry.is_kernel or not node.is_kernel:
        return entry.is_kernel == node.is_kernel
    if not _is_run_of(entry, node.kernel or entry.name, node.grid):
        return False
    if node.kernel:
        return True
    base, named = base_name(node.owner.operator), _NAMED_BY_TORCH.search(entry.name)
    if named and named[1] in UNARY and base in UNARY | {"add", "sub", "mul"}:
        return named[1] in base or base in named[1]
    if node.owner.operator.startswith("triton_") and COMPILED_KERNEL.match(entry.name):
        return entry.name.startswith(node.owner.operator)
    of_operator, of_kernel = _category(node.owner.operator, ""), _category("", entry.name)
    if base in MATMULS:
        return of_kernel is not Category.ATTENTION
    return not (of_operator in (*_LIGHT, Category.COPY) and of_kernel in _HEAVY)


def _is_run_of(entry: Entry, kernel: str, grid: str) -> bool:
    has_other_grid = entry.grid and grid and _digits(entry.grid) != _digits(grid)
    return not has_other_grid and (kernel == entry.name or _short(kernel) == _short(entry.name))


def _misfit(position: int, entry: Entry, node: Node) -> MisfitError:
    captured = _short(node.kernel) or node.owner.operator or ("a kernel" if node.is_kernel else "a copy")
    ran = _short(entry.name)
    if ran == captured:
        return MisfitError(f"entry {position + 1}, {abridged(ran, 60)}, has another grid in the capture")
    return MisfitError(f"entry {position + 1} is {abridged(ran, 60)}, where the capture has {abridged(captured, 60)}")


def _digits(grid: str) -> str:
    return ",".join(re.findall("[0-9]+", grid))


_short = lru_cache(1 << 12)(short_name)
_category = lru_cache(1 << 12)(category_of)
