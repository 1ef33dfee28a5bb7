"""The exceptions that the package raises for things that a user can put right."""

from __future__ import annotations


class TraceError(ValueError):
    """Bad input or usage. The message names the file or event, and the cause."""


class RecordingError(TraceError, RuntimeError):
    """A recording cannot start: another recording or torch profiler is running."""


class FileError(OSError, TraceError):
    """A file cannot be read or written."""


def file_error(path: object, action: str, error: OSError) -> FileError:
    """Describe a failed file operation, such as "be read"."""
    return FileError(f"{path}: cannot {action}: {error.strerror or error}")
