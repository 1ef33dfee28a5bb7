"""Query a trace with Perfetto's own trace processor."""

from __future__ import annotations

import argparse
import atexit
import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path
from typing import IO, Any, cast

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from .build import node_program, ui_build_directory

Row = dict[str, Any]

_UPLOAD_CHUNK_BYTES = 8 * 1024 * 1024
_ERRORS_SQL = """
    select name, idx, severity, source, value from stats
    where severity in ('error', 'data_loss') and value != 0
    order by name, idx
"""


class TraceProcessorError(RuntimeError):
    """The trace processor could not start, or stopped unexpectedly."""


class TraceLoadError(TraceProcessorError):
    """The trace processor rejected the trace."""


class QueryError(TraceProcessorError):
    """The trace processor rejected a query."""


class PerfettoSQL:
    """A trace (protobuf or Chrome JSON, gzipped or not) loaded for querying."""

    def __init__(self, trace: str | os.PathLike[str]) -> None:
        with open(trace, "rb") as file:
            self._server = _idle_servers.pop() if _idle_servers else _RpcServer(_server_command())
            try:
                self._server.call("TPM_RESET_TRACE_PROCESSOR")
                started = time.perf_counter()
                self._load(file)
                self.load_seconds = time.perf_counter() - started
            except BaseException:
                self._server.close()
                raise

    def __enter__(self) -> PerfettoSQL:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Keep the engine for the next trace, unless a failure may have left a reply unread."""
        if kind is None:
            _idle_servers.append(self._server)
        else:
            self._server.close()

    def query(self, sql: str) -> list[Row]:
        """Run PerfettoSQL and return the rows of its last statement."""
        results = [self._server.call("TPM_QUERY_STREAMING", query_args={"sql_query": sql}).query_result]
        while results[-1].batch and not results[-1].batch[-1].is_last_batch:
            results.append(self._server.receive().query_result)
        if results[-1].error:
            raise QueryError(results[-1].error)
        columns = _distinct_names(results[0].column_names)
        cells = (cell for result in results for batch in result.batch for cell in _cells(batch))
        return [dict(zip(columns, row, strict=True)) for row in zip(*[cells] * len(columns), strict=True)]

    def errors(self) -> list[Row]:
        """Return the import statistics that report an error or lost data."""
        return self.query(_ERRORS_SQL)

    def _load(self, file: IO[bytes]) -> None:
        chunk = file.read(_UPLOAD_CHUNK_BYTES)
        if not chunk:
            raise TraceLoadError("the trace is empty")
        while chunk:
            reply = self._server.call("TPM_APPEND_TRACE_DATA", append_trace_data=chunk)
            if reply.append_result.error:
                raise TraceLoadError(reply.append_result.error)
            chunk = file.read(_UPLOAD_CHUNK_BYTES)
        reply = self._server.call("TPM_FINALIZE_TRACE_DATA")
        if reply.finalize_data_result.error:
            raise TraceLoadError(reply.finalize_data_result.error)


class _RpcServer:
    """A child process that speaks the trace processor's RPC protocol on stdio."""

    def __init__(self, command: list[str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        except OSError as error:
            self._log.close()
            raise TraceProcessorError(f"cannot start {command[0]}: {error.strerror}") from error
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        self._sequence = 0

    def call(self, method: str, **arguments: object) -> Any:
        """Send one request and return its first reply."""
        request = {"seq": self._sequence, "request": method, **arguments}
        self._sequence += 1
        try:
            self._requests.write(_message_class("TraceProcessorRpcStream")(msg=[request]).SerializeToString())
            self._requests.flush()
        except BrokenPipeError:
            raise self._stopped() from None
        return self.receive()

    def receive(self) -> Any:
        """Return the next reply, which is framed as a field tag and a varint length."""
        self._read(1)
        length, shift, more = 0, 0, True
        while more:
            byte = self._read(1)[0]
            length |= (byte & 0x7F) << shift
            shift, more = shift + 7, byte >= 0x80
        reply = _message_class("TraceProcessorRpc").FromString(self._read(length))
        if reply.fatal_error:
            raise TraceProcessorError(reply.fatal_error)
        return reply

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._requests, self._replies, self._log):
            with contextlib.suppress(BrokenPipeError):
                stream.close()

    def _read(self, size: int) -> bytes:
        data = self._replies.read(size)
        if len(data) < size:
            raise self._stopped()
        return data

    def _stopped(self) -> TraceProcessorError:
        status = self._process.wait()
        self._log.seek(0)
        log_tail = self._log.read().decode(errors="replace")[-2000:]
        return TraceProcessorError(f"the trace processor exited with status {status}\n{log_tail}".strip())


# Starting an engine costs more than most tests do, so a process keeps the one that it has.
_idle_servers: list[_RpcServer] = []


@atexit.register
def _stop_idle_servers() -> None:
    while _idle_servers:
        _idle_servers.pop().close()


def _server_command() -> list[str]:
    if native_shell := os.environ.get("TRACE_PROCESSOR"):
        return [native_shell, "--stdiod"]
    host = Path(__file__).with_name("wasm_trace_processor.mjs")
    return [node_program(), str(host), str(ui_build_directory())]


@functools.cache
def _rpc_descriptors() -> descriptor_pool.DescriptorPool:
    serialized = (resources.files("perfetto") / "trace_processor" / "trace_processor.descriptor").read_bytes()
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(serialized).file:
        pool.Add(file)
    return pool


def _message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_rpc_descriptors().FindMessageTypeByName(f"perfetto.protos.{name}"))


def _distinct_names(names: Iterable[str]) -> list[str]:
    """Rename repeated columns to `name:1`, `name:2`... so that none is lost in a dict."""
    distinct: list[str] = []
    for name in names:
        candidate, repeats = name, 0
        while candidate in distinct:
            repeats += 1
            candidate = f"{name}:{repeats}"
        distinct.append(candidate)
    return distinct


def _cells(batch: Any) -> Iterator[Any]:
    """Yield a result batch's values in row-major order."""
    text = batch.string_cells
    if isinstance(text, bytes):  # protobuf returns bytes when the text is not valid UTF-8
        text = text.decode(errors="backslashreplace")
    values = {
        batch.CELL_VARINT: iter(batch.varint_cells),
        batch.CELL_FLOAT64: iter(batch.float64_cells),
        batch.CELL_STRING: iter(text.split("\0")),
        batch.CELL_BLOB: iter(batch.blob_cells),
    }
    for kind in batch.cells:
        yield next(values[kind]) if kind in values else None


def _print_rows(rows: list[Row]) -> None:
    if rows:
        print(*rows[0], sep="\t")
    for row in rows:
        print(*("NULL" if value is None else value for value in row.values()), sep="\t")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("sql", nargs="*", help="queries whose rows are printed, tab-separated")
    parser.add_argument("--errors", action="store_true", help="print import errors; exit 1 if there are any")
    parser.add_argument("--time", action="store_true", help="print the seconds spent loading the trace")
    options = parser.parse_intermixed_args()
    try:
        with PerfettoSQL(options.trace) as processor:
            if options.time:
                print(f"loaded in {processor.load_seconds:.3f} s")
            for sql in options.sql:
                _print_rows(processor.query(sql))
            errors = processor.errors() if options.errors else []
    except (OSError, TraceProcessorError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    _print_rows(errors)
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
