"""Finds where in the program each kernel, copy and allocation comes from: its shapes, module, line and ranges.

This runs when a report asks for it, or before a filter removes the events that it is derived from. A plain conversion
does not pay for it.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, lru_cache, reduce

import numpy as np

from kprof_trace.knowledge import compiler, frames, labels, tensors
from kprof_trace.knowledge.operators import compiled_graph_title, is_aten
from kprof_trace.knowledge.scopes import is_backward, layers_of
from kprof_trace.model import intervals, paths
from kprof_trace.model.args import parse_json
from kprof_trace.model.columns import Ids, Mask, Rows, Times, marked, pick, spread
from kprof_trace.model.fields import Field, Mark
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part, concat
from kprof_trace.model.tables import CallSites
from kprof_trace.model.tracks import Role
from kprof_trace.passes.enrich import operators, owners
from kprof_trace.passes.enrich.callers import Callers
from kprof_trace.passes.enrich.compilations import stated_ids


def attach(part: Part, still_open: Part | None = None) -> Part:
    """Fill in the part's call sites. `still_open` has the ranges and modules that had not ended when it was flushed."""
    if len(part.call_sites):
        return part
    whole = concat([part, labels.translate(still_open)]) if still_open else part
    finder = CallSiteFinder(replace(whole, work=part.work))
    rows = np.concatenate([part.work.row, part.allocations.row])
    found = CallSites.of(rows, **{name: getattr(finder, name)(rows) for name in CallSites.DESCRIBING})
    scopes = {column: finder.scopes(column) for column in ("module", "range", "operator")}
    # A compiled graph may be a range too, and then has two rows.
    of_scopes = (CallSites.of(rows, **{column: texts}) for column, (rows, texts) in scopes.items())
    table = CallSites.concat([found, *of_scopes])
    return replace(part, call_sites=table.take(table.row < len(part.events)))


class CallSiteFinder:
    """Finds call sites. Each method takes rows of events and returns text ids, with 0 for none."""

    def __init__(self, part: Part) -> None:
        self._part, self.callers = _with_allocations_on_threads(part), Callers(part)

    def operator(self, rows: Rows) -> Ids:
        return owners.names(self._part, rows, self.owner(rows))

    def shape(self, rows: Rows) -> Ids:
        part, owner = self._part, self.owner(rows)
        columns = [part.field(field, owner).text_ids() for field in (Field.INPUT_SHAPES, Field.INPUT_DTYPES)]
        names = owners.names(part, rows, owner)
        found = np.where(owner >= 0, self._part.convert_texts(_with_inputs, names, *columns), names)
        return self._or_as_captured("shape", rows, found)

    def module(self, rows: Rows) -> Ids:
        scopes, path = self._modules
        found = self._text_of(scopes, path, self._forward_scope(scopes, self._host(rows)))
        found = self._or_as_captured("module", rows, found)
        stated = self._part.field(Field.SCOPE, rows).text_ids()
        return np.where(stated > 0, self._part.convert_texts(_path_of_scope, stated), found) if stated.any() else found

    def line(self, rows: Rows) -> Ids:
        """Return each row's source line. Our recorder has the exact line; a frame has only its function's first."""
        part, host = self._part, self._host(rows)
        found = np.zeros(len(rows), np.int64)
        for scopes in self._lines:
            scope = self._forward_scope(scopes, np.where(found > 0, -1, host))
            found = np.where(scope >= 0, part.events.name[scope], found)
        if part.pool.find(part.key_of(Field.STACK)) >= 0:
            found = np.where(found > 0, found, self._line_in_stack(host))
        if part.pool.find(Field.ALLOCATED_AT) >= 0:
            found = np.where(found > 0, found, part.field(Field.ALLOCATED_AT, rows).text_ids())
        return self._or_as_captured("line", rows, found)

    def range(self, rows: Rows) -> Ids:
        """Return each row's path of ranges. In a replay, those of the capture lie below those of the launch."""
        around, captured = self._range_around(rows), self.as_captured("range", rows)
        return self._part.convert_texts(paths.joined, around, captured) if captured.any() else around

    def _range_around(self, rows: Rows) -> Ids:
        """Autograd's threads inherit the ranges of the thread that called backward()."""
        part, callers, (scopes, path) = self._part, self.callers, self._ranges
        if not len(scopes):
            return np.zeros(len(rows), np.int64)
        host = self._host(rows)
        own = self._text_of(scopes, path, callers.around(scopes, host))
        if not len(part.launches):
            own = np.where(host < 0, self._text_of(scopes, path, self._range_on_device(scopes, rows)), own)
        return np.where(own > 0, own, self._range_of_caller(scopes, path, host))

    def backward(self, rows: Rows) -> Mask:
        stated = self._part.map_texts(self._part.field(Field.SCOPE, rows).text_ids(), is_backward, bool)
        stated |= self.as_captured("backward", rows) > 0
        return np.logical_or(stated, self.callers.backward_node(self._host(rows)) >= 0)

    def as_captured(self, column: str, rows: Rows) -> Ids:
        """Return a column of `Replayed` for these events, with 0 for any that no capture describes."""
        table = self._part.replayed
        if not len(table):
            return np.zeros(len(rows), np.int64)
        return np.maximum(spread(table.row, vars(table)[column].astype(np.int64), len(self._part.events))[rows], 0)

    def _or_as_captured(self, column: str, rows: Rows, found: Ids) -> Ids:
        captured = self.as_captured(column, rows)
        return np.where(captured > 0, captured, found)

    def at(self, thread: Ids, time: Times) -> dict[str, Ids]:
        """Return the range, the line and the module that each thread was in at each time."""
        events = self._part.events

        def innermost(scopes: Rows, texts: Ids) -> Ids:
            within = self.callers.thread[scopes], events.start[scopes], events.end[scopes]
            return np.maximum(pick(texts.astype(np.int64), intervals.around(*within, thread, time)), 0)

        exact, in_frame = (innermost(rows, events.name[rows]) for rows in self._lines)
        line = np.where(exact > 0, exact, in_frame)
        return {"range": innermost(*self._ranges), "line": line, "module": innermost(*self._modules)}

    def scopes(self, column: str) -> tuple[Rows, Ids]:
        """Return the slices of every "module" or "range" with their paths, or for "operator" of compiled graphs."""
        if column == "operator":
            return self._graphs
        part, (rows, path) = self._part, self._ranges if column == "range" else self._modules
        drawn = part.replayed.take((vars(part.replayed)[column] > 0) & part.events.are(Kind.OTHER, part.replayed.row))
        if column == "range":
            of_drawn = part.convert_texts(paths.joined, self._range_around(drawn.call), drawn.range)
        else:  # a wrapper, such as DistributedDataParallel, has the path of the module inside it
            is_own_call = pick(path, self.callers.parents(rows)) != path
            rows, path, of_drawn = rows[is_own_call], path[is_own_call], drawn.module
        return np.append(rows, drawn.row), np.append(path, of_drawn)

    def _host(self, rows: Rows) -> Rows:
        """Return the host event for each row: a kernel's launch, an instant's operator, or else the row itself."""
        part = self._part
        host = np.where(part.events.are(Kind.ON_DEVICE, rows), self._launch[rows], rows)
        instants = np.flatnonzero(part.events.instant[rows] & (host >= 0))
        if len(instants):
            operator = part.holding(part.rows(Kind.OPERATOR), host[instants])
            host[instants] = np.where(operator >= 0, operator, host[instants])
        return host

    @cached_property
    def _launch(self) -> Rows:
        return self._part.launch_calls()

    def owner(self, rows: Rows) -> Rows:
        """Return the slice of each row's operator, or -1."""
        part, events = self._part, self._part.events
        owner = np.where(events.are(Kind.ON_DEVICE, rows), self._launch[rows], rows)
        inside = np.flatnonzero((owner >= 0) & ~events.are(Kind.OPERATOR, owner))
        if len(inside):
            calls, computing = owner[inside], operators.computing(part)
            owner[inside] = owners.launching_operators(part, computing, calls)
            # Attribute an allocation to the operator that the program called, not to the aten::empty inside it.
            allocates = events.instant[calls] & (owner[inside] >= 0) & ~marked(computing, len(events))[owner[inside]]
            if allocates.any():
                called = part.outermost(part.named(part.rows(Kind.OPERATOR), is_aten))
                outer = part.holding(called, calls[allocates])
                owner[inside[allocates]] = np.where(outer >= 0, outer, owner[inside[allocates]])
        return owner

    def _forward_scope(self, scopes: Rows, host: Rows) -> Rows:
        """Return each row's scope. Backward work takes its forward operator's, unless it is a recomputed layer."""
        callers, events = self.callers, self._part.events
        found = callers.around(scopes, host)
        node = callers.backward_node(host) if len(scopes) else found
        is_own = (found >= 0) & (events.start[found] >= events.start[node]) & (events.end[found] <= events.end[node])
        moved = np.flatnonzero((node >= 0) & ~is_own)
        if len(moved):
            forward = callers.forward_operator(node[moved])
            waiting = callers.around(scopes, host[moved], callers.calling_thread(node[moved]))
            found[moved] = np.where(forward >= 0, callers.around(scopes, forward), waiting)
        return found

    def _line_in_stack(self, host: Rows) -> Ids:
        """Return lines from the stacks that early profilers put in an operator's arguments."""
        part, callers = self._part, self.callers
        rows = part.rows(Kind.OPERATOR)
        stacks = part.field(Field.STACK, rows).text_ids()
        line = part.convert_texts(frames.innermost_user_frame, stacks)
        forward = callers.forward_operator(callers.backward_node(host))
        found = callers.around(rows[line > 0], np.where(forward >= 0, forward, host))
        return self._text_of(rows, line, found)

    @cached_property
    def _lines(self) -> tuple[Rows, Rows]:
        """Return our recorder's slices of lines, and a profiler's frames of user code."""
        return self._part.rows(Kind.LINE), self._part.named(self._part.rows(Kind.PYTHON), frames.is_user_code)

    @cached_property
    def _modules(self) -> tuple[Rows, Ids]:
        part = self._part
        if len(named := part.rows(Kind.MODULE)):
            model = part.field(Field.MODEL, named).text_ids()
            return named, self._part.convert_texts(_path_in_model, model, part.events.name[named])
        rows = part.named(part.rows(Kind.PYTHON), frames.module_of)
        names = part.convert_texts(frames.module_of, part.events.name[rows])
        parents = self.callers.parents(rows)
        # A layer that is recomputed in the backward pass gets the parent that it had in the forward pass.
        again = (parents < 0) & (self.callers.backward_node(rows) >= 0)
        if again.any():
            first, start = np.flatnonzero(~again), part.events.start[rows]
            earlier = pick(first, intervals.latest(names[first], start[first], names[again], start[again]))
            parents[again] = pick(parents, earlier)
        return rows, self._paths(names, parents)

    @cached_property
    def _ranges(self) -> tuple[Rows, Ids]:
        part, callers = self._part, self.callers
        rows = part.rows(Kind.RANGE)
        if not len(part.launches):  # only the profiler's device ranges can then attribute the work
            drawn = part.rows(Kind.DEVICE_RANGE)
            rows = np.concatenate([rows, drawn[~part.arg(Mark.DERIVED, drawn).present]])
        rows = part.lacking(Trait.STEP, rows)
        names, parents = part.events.name[rows].astype(np.int64), callers.parents(rows)
        graphs, titles = self._graphs
        if len(graphs):
            title = spread(graphs, titles, len(part.events))[rows]
            names = np.where(title >= 0, title, names)
        tops = np.flatnonzero(parents < 0)
        caller = callers.calling_thread(callers.backward_node(rows[tops]))
        above = callers.around(rows, rows[tops], np.where(caller == callers.thread[rows[tops]], -1, caller))
        parents[tops] = pick(spread(rows, np.arange(len(rows)), len(part.events)), above)
        return rows, self._paths(names, parents)

    def _range_of_caller(self, scopes: Rows, path: Ids, host: Rows) -> Ids:
        caller = self.callers.calling_thread(self.callers.backward_node(host))
        return self._text_of(scopes, path, self.callers.around(scopes, host, caller))

    def _range_on_device(self, scopes: Rows, rows: Rows) -> Rows:
        events, device = self._part.events, self._part.device_numbers()[1]
        drawn = scopes[events.are(Kind.DEVICE_RANGE, scopes)]
        within = (device[events.track[drawn]], events.start[drawn], events.end[drawn])
        return pick(drawn, intervals.holding(*within, device[events.track[rows]], events.start[rows], events.end[rows]))

    @cached_property
    def _graphs(self) -> tuple[Rows, Ids]:
        """Return compiled graphs and their titles: the recorded function, or else the frame or region around each."""
        part = self._part
        rows = part.having(Trait.COMPILED_GRAPH, part.rows(Kind.RANGE | Kind.OPERATOR))
        if not len(rows):
            return rows, rows
        regions = np.sort(part.compiler_events.row[part.compiler_events.is_region])
        region = self._forward_scope(regions, rows)
        frame = self._forward_scope(self._lines[1], rows)
        texts = (
            np.where(region >= 0, part.field(Field.FUNCTION, region).text_ids(), 0),
            np.where(frame >= 0, part.events.name[frame], 0),
            stated_ids(part, region),
            part.events.name[rows],
            np.where(self.backward(rows), part.pool.intern("backward"), 0),
        )
        return rows, self._part.convert_texts(_graph_title, *texts)

    def _paths(self, names: Ids, parents: Rows) -> Ids:
        """Build each node's path from its name and its parent, one level of the tree at a time."""
        path, pending = np.zeros(len(names), np.int64), np.arange(len(names))
        for _ in range(paths.MAX_DEPTH):
            above = pick(path, parents[pending])
            ready, pending = pending[above != 0], pending[above == 0]
            if not len(ready):
                break
            path[ready] = self._part.convert_texts(paths.below, np.maximum(above[above != 0], 0), names[ready])
        if len(pending):
            ancestor = np.where(path > 0, np.arange(len(names)), parents)
            for _ in range(len(names).bit_length()):
                ancestor = ancestor[ancestor]
            path = path[ancestor]
        return path

    def _text_of(self, scopes: Rows, texts: Ids, found: Rows) -> Ids:
        if not len(scopes):
            return np.zeros(len(found), np.int64)
        return np.maximum(pick(spread(scopes, texts, len(self._part.events)), found), 0)


def _with_allocations_on_threads(part: Part) -> Part:
    """They are shown on tracks of their own, but belong to the operators of their threads."""
    if not len(part.allocations):
        return part
    threads = [track._replace(role=Role.THREAD) if track.role == Role.ALLOCATIONS else track for track in part.tracks]
    return part.retracked(threads)


def _path_of_scope(scope: str) -> str:
    return reduce(paths.below, layers_of(scope)[: paths.MAX_DEPTH], "")


def _path_in_model(model: str, name: str) -> str:
    """Return a module's path. The slice of the model itself has no `model`, and is named after it."""
    if not model:
        return paths.below("", name)
    path, names = paths.below("", model), name.split(".")[: paths.MAX_DEPTH]
    for depth in range(len(names)):
        path = paths.below(path, ".".join(names[: depth + 1]))
    return path


def _graph_title(function: str, frame: str, compile_id: str, own_name: str, direction: str) -> str:
    title = compiler.function_title(function or frames.function_of(frame))
    version = compiler.version_of(compile_id)
    remarks = [remark for remark in (f"recompile {version}" if title and version else "", direction) if remark]
    title = title or (f"compiled function {compile_id}" if compile_id else "")
    if not title:
        return compiled_graph_title(own_name)
    return f"{title} ({', '.join(remarks)})" if remarks else title


@lru_cache(1 << 15)  # ranks repeat each other's shapes
def _with_inputs(name: str, shapes: str, dtypes: str) -> str:
    inputs = tensors.format_inputs(parse_json(shapes or "null"), parse_json(dtypes or "null"))
    return name if inputs is None else f"{name}({inputs})"
