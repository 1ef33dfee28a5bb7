"""Puts bytes in files, so that a reader never sees half of a write."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from kprof_trace.errors import file_error


def write_atomically(path: Path, chunks: Iterable[bytes]) -> int:
    """Return the size."""
    with replacing(path) as file:
        return sum(map(file.write, chunks))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file beside the target, and rename it if all went well."""
    target = Path(os.path.realpath(path))
    temporary = _beside(target)
    try:
        if _is_special(path):
            with open(path, "wb") as file:
                yield file
            return
        with open(temporary, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise file_error(path, "be written", error) from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def append_whole(path: Path, chunks: Iterable[bytes], at: int | None = None) -> int:
    """Append at the end, or after the first `at` bytes. If not all of it fits, none stays. Returns the new size."""
    try:
        with open(path, "r+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END) if at is None else file.seek(file.truncate(at))
            try:
                for chunk in chunks:
                    rest = memoryview(chunk)
                    while rest:
                        rest = rest[file.write(rest) :]
            except BaseException:
                file.truncate(size)
                raise
            return file.tell()
    except OSError as error:
        raise file_error(path, "be written", error) from None


def check_writable(path: Path) -> None:
    """Fail now if `write_atomically` would fail later for want of a folder or a permission."""
    target = Path(os.path.realpath(path))
    try:
        if target.is_dir():
            raise OSError(errno.EISDIR, "it is a folder")
        if not _is_special(path):
            temporary = _beside(target)
            temporary.touch(exist_ok=False)
            temporary.unlink()
    except OSError as error:
        raise file_error(path, "be written", error) from None


def _beside(target: Path) -> Path:
    return target.parent / f".{target.name[:50]}.{os.urandom(6).hex()}.tmp"


def _is_special(target: Path) -> bool:
    """Renaming over a device or a pipe would replace it."""
    return target.exists() and not target.is_file()
