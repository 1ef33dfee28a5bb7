"""Finds the places in the user's own files where a fix would be written."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from kprof_trace.tuning.edits import Edit

_NOT_THE_USERS = os.path.join(sysconfig.get_path("stdlib"), ""), os.path.join(Path(__file__).parents[2], "")
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_CLOSING_BRACKETS = re.compile(rb"((\s|#.*\n)*\))+")  # that an argument has of its own
_SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef)


class _File:
    def __init__(self, path: str) -> None:
        source = Path(path).read_bytes()
        self.path, self.tree, self.lines = os.path.abspath(path), ast.parse(source), source.splitlines(keepends=True)
        self._starts = [0, *itertools.accumulate(map(len, self.lines))]

    def offset(self, line: int | None, column: int | None = 0) -> int:
        return self._starts[(line or 1) - 1] + (column or 0)

    def span(self, node: ast.expr | ast.stmt | ast.keyword) -> tuple[int, int]:
        return self.offset(node.lineno, node.col_offset), self.offset(node.end_lineno, node.end_col_offset)

    def replacing(self, node: ast.expr | ast.stmt, text: str) -> Edit:
        return Edit(text, self.path, *self.span(node))

    def statements_around(self, line: int) -> list[ast.AST]:
        """Return the module, and then each statement that has this line, outermost first."""
        inner = (node for node in ast.walk(self.tree) if isinstance(node, ast.stmt))
        return [self.tree, *(node for node in inner if node.lineno <= line <= (node.end_lineno or 0))]


@functools.cache
def _users_file(path: str) -> _File | None:
    if "-packages" + os.sep not in path and not path.startswith(_NOT_THE_USERS):
        with contextlib.suppress(OSError, SyntaxError, ValueError):  # generated code has no file
            return _File(path)
    return None


def _users_frames() -> Iterator[tuple[FrameType, _File]]:
    """Yield the frames of the user's own code, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if file := _users_file(frame.f_code.co_filename):
            yield frame, file
        frame = frame.f_back


def users_place() -> object:
    """Return a key for the instruction that the user's code is running."""
    return next(((frame.f_code, frame.f_lasti) for frame, _ in _users_frames()), None)


@functools.cache
def _calls_at(code: CodeType, instruction: int, file: _File) -> list[ast.Call]:
    """Return the calls that an instruction may be making. One that enters a `with` has the whole statement's place."""
    _, line, _, column = next(itertools.islice(code.co_positions(), instruction // 2, None))
    ending = (node for node in ast.walk(file.tree) if isinstance(node, ast.Call | ast.With))
    nodes = [node for node in ending if (node.end_lineno, node.end_col_offset) == (line, column)]
    entered = [item.context_expr for node in nodes if isinstance(node, ast.With) for item in node.items]
    return [node for node in (*nodes, *entered) if isinstance(node, ast.Call)]


def _value_of(node: ast.expr, frame: FrameType) -> object:
    """Look up a dotted name, and evaluate nothing else."""
    if isinstance(node, ast.Attribute):
        return getattr(_value_of(node.value, frame), node.attr, None)
    return frame.f_locals.get(node.id, frame.f_globals.get(node.id)) if isinstance(node, ast.Name) else None


class Call:
    """A call in the user's code."""

    def __init__(self, file: _File, node: ast.Call) -> None:
        self._file, self._node = file, node

    @classmethod
    def running(cls, *callees: object) -> Call | None:
        """Return the call that the user's code is making, if it is of one of these and not of a library around it."""
        for frame, file in itertools.islice(_users_frames(), 1):
            for node in _calls_at(frame.f_code, frame.f_lasti, file):
                if any(_value_of(node.func, frame) is one for one in callees):
                    return cls(file, node)
        return None

    @classmethod
    def running_method(cls, *names: str) -> Call | None:
        for frame, file in itertools.islice(_users_frames(), 1):
            for node in _calls_at(frame.f_code, frame.f_lasti, file):
                if isinstance(node.func, ast.Attribute) and node.func.attr in names:
                    return cls(file, node)
        return None

    @classmethod
    def with_keyword(cls, name: str) -> Call | None:
        """Return a call that passes this keyword, anywhere in the user's files that are running."""
        for _, file in _users_frames():
            for node in ast.walk(file.tree):
                if isinstance(node, ast.Call) and any(keyword.arg == name for keyword in node.keywords):
                    return cls(file, node)
        return None

    def replaced_by(self, code: str) -> Edit:
        return self._file.replacing(self._node, code)

    def removed(self) -> Edit:
        statement = self._file.statements_around(self._node.lineno)[-1]
        return self.replaced_by("pass" if isinstance(statement, ast.Expr) and statement.value is self._node else "None")

    def with_keywords(self, new: Mapping[str, object], given: Mapping[str, Any]) -> list[Edit]:
        """Return the edits that pass these keywords. `given` has those that the call passes now."""
        file, node, edits, added = self._file, self._node, [], []
        written = {keyword.arg: keyword.value for keyword in node.keywords}
        unpacked = {name: value for name, value in new.items() if name in given and name not in written}
        if unpacked and None in written:
            start, end = file.span(written[None])
            items = "".join(f", {name!r}: {value!r}" for name, value in unpacked.items())
            edits += [Edit("{**", file.path, start, start), Edit(f"{items}}}", file.path, end, end)]
        for name, value in new.items():
            if name in written:
                edits.append(file.replacing(written[name], repr(value)))
            elif name not in unpacked or None not in written:
                added.append(f"{name}={value!r}")
        return edits + self._appending(", ".join(added)) if added else edits

    def _appending(self, code: str) -> list[Edit]:
        file, closing = self._file, self._file.span(self._node)[1] - 1
        arguments: list[ast.expr | ast.keyword] = [*self._node.args, *self._node.keywords]
        if not arguments:
            return [Edit(code, file.path, closing, closing)]
        start, end = max(map(file.span, arguments))
        if end > closing:  # a lone generator shares the call's brackets
            return [Edit("(", file.path, start, start), Edit(f", {code})", file.path, end, end)]
        brackets = _CLOSING_BRACKETS.match(b"".join(file.lines), end, closing)
        end = brackets.end() if brackets else end
        return [Edit(f", {code}", file.path, end, end)]


def statement_replaced_by(code: str, containing: str) -> Edit | None:
    """Replace the simple statement that the user's code is running, if it has this text."""
    for frame, file in itertools.islice(_users_frames(), 1):
        node = file.statements_around(frame.f_lineno)[-1]
        if isinstance(node, ast.Assign | ast.Expr) and containing in ast.unparse(node):
            return file.replacing(node, code)
    return None


class SetUp:
    """The place just before the job's loop, where a line that should run once can go."""

    def __init__(self, model: Any = None) -> None:
        """Call this from within the loop. With a model, the place is one where some variable leads to it."""
        self.model, self._file, self._names = "model", None, set[str]()
        for frame, file in reversed(list(_users_frames())):
            around = file.statements_around(frame.f_lineno)
            scope = max(place for place, node in enumerate(around) if isinstance(node, _SCOPES))
            bound = _bound_in(around[scope], before=frame.f_lineno)
            variables = {name: value for name, value in frame.f_locals.items() if name in bound}
            variable, path = ("", "") if model is None else _way_to(model, variables)
            begin_lines = [node for node in around[scope + 1 :] if _begins_its_line(node, file)]
            if begin_lines and (variable or model is None):
                loops = (node for node in begin_lines if isinstance(node, _LOOPS) and variable not in _bound_in(node))
                self._before: Any = next(loops, begin_lines[-1])
                self.model, self._file, self._names = variable + path, file, {*frame.f_globals, *frame.f_locals}
                return

    def adding(self, code: str, needs: str = "") -> Edit:
        """Return the edit that adds a line. `needs` is a module that it uses."""
        lines = [f"import {needs}"] * bool(needs and needs not in self._names) + [code]
        if self._file is None:
            return Edit(f"{code}  # before the loop")
        line = self._file.lines[self._before.lineno - 1]
        indent, ending = line[: self._before.col_offset].decode(), "\r\n" if line.endswith(b"\r\n") else "\n"
        at = self._file.offset(self._before.lineno)
        return Edit("".join(indent + one + ending for one in lines), self._file.path, at, at)


def _begins_its_line(node: Any, file: _File) -> bool:
    return not file.lines[node.lineno - 1][: node.col_offset].strip()


def _bound_in(scope: ast.AST, before: int = sys.maxsize) -> set[str]:
    """Return the names that a scope's own code has bound before a line."""
    names, waiting = set(), list(ast.iter_child_nodes(scope))
    for node in waiting:
        if isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.lineno < before:
            names.add(node.id)
        elif not isinstance(node, (*_SCOPES, ast.ClassDef)):
            waiting += ast.iter_child_nodes(node)
    return names


def way_to_submodule(name: str) -> str:
    return name and (f".{name}" if all(map(str.isidentifier, name.split("."))) else f".get_submodule({name!r})")


def _way_to(model: Any, variables: Mapping[str, Any]) -> tuple[str, str]:
    """Return a variable, and the attributes that lead from it to the model. The shortest way is the best."""
    module_type, ways = sys.modules["torch"].nn.Module, []
    for variable, value in variables.items():
        holders = {"": value} if isinstance(value, module_type) else {}
        if not holders and not isinstance(value, type | type(sys)):
            holders = {f".{name}": one for name, one in getattr(value, "__dict__", {}).items()}
        for attribute, holder in holders.items():
            for name, module in holder.named_modules() if isinstance(holder, module_type) else ():
                if module is model:
                    ways.append((variable, attribute + way_to_submodule(name)))
    return min(ways, key=lambda way: (way[1].count("."), way[0] != "model"), default=("", ""))
