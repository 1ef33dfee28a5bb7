"""An input file's content, decompressed and within our limits, as a stream or for random access."""

from __future__ import annotations

import codecs
import contextlib
import hashlib
import itertools
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from isal import isal_zlib

from kprof_trace.errors import TraceError, file_error
from kprof_trace.model.reasons import Reason
from kprof_trace.util import parallel, progress

_Result = TypeVar("_Result")

CHUNK_BYTES = 1 << 18  # small enough to stay in the processor's cache
MAX_BYTES = 256 << 30
# Real traces deflate 10 to 50 times, and nothing deflates more than 1,032 times.
MAX_RATIO, RATIO_APPLIES_FROM = 500, 1 << 30

InflateError: type[Exception] = isal_zlib.IsalError  # type: ignore[assignment]  # its stub calls it an instance

_BATCH_CHUNKS = 16
_HEAD_BYTES = 1 << 16
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 14
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_WINDOW_BITS = 31
_ZSTD_MAGIC = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # of a frame, or of one to be skipped
_ZSTD_FEED_BYTES = 512  # its output has no limit, and four bytes can stand for 128 KiB
COMPRESSION_SUFFIX = r"(?:\.gz|\.zst)"
COMPRESSIONS = ("", ".gz", ".zst")


class InputFile:
    """A context manager for one input. `head` is its first 64 KiB, and its content can be consumed only once."""

    def __init__(self, path: Path, chunk_bytes: int = CHUNK_BYTES) -> None:
        self.path = path
        self.size = 0  # decompressed bytes so far
        self.damage: Reason | None = None  # why the bytes ended early
        self._chunk_bytes = chunk_bytes
        self._consumed = self._unpacked = 0

    def __enter__(self) -> Self:
        try:
            self._file = open(0, "rb", closefd=False) if str(self.path) == "-" else open(self.path, "rb")
        except OSError as error:
            raise file_error(self.path, "be read", error) from None
        try:
            self._stored_bytes = os.fstat(self._file.fileno()).st_size
            magic, raw = _peek(self._raw_chunks(), 4)
            is_gzip = magic.startswith(_GZIP_MAGIC)
            unpack = self._gunzip if is_gzip else self._unzstd if _ZSTD_MAGIC.match(magic) else None
            self._compressed = unpack is not None
            self.head, self._chunks = _peek(self._limited(unpack(raw) if unpack else raw))
        except BaseException:
            self._file.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def error(self, cause: object) -> TraceError:
        return TraceError(f"{self.path}: {cause}")

    def chunks(self) -> Iterator[bytes]:
        return self._chunks

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[Path]:
        """Yield the path of a plain file with this content: the file itself, or else a temporary copy."""
        if self.path.is_file() and not self._compressed:
            yield self.path
            return
        import tempfile

        with tempfile.NamedTemporaryFile(prefix="kprof-") as copy:
            try:
                copy.writelines(self._chunks)
                copy.flush()
            except TraceError:
                raise
            except OSError as error:
                raise file_error("the temporary folder (TMPDIR)", "be written", error) from None
            yield Path(copy.name)

    @property
    def is_named_as_a_trace(self) -> bool:
        pattern = rf"\.trace\.|(\.pftrace{COMPRESSION_SUFFIX}?|\.json{COMPRESSION_SUFFIX})$"
        return re.search(pattern, self.path.name) is not None

    @property
    def is_longer_than_its_head(self) -> bool:
        return len(self.head) == _HEAD_BYTES

    def fingerprint(self) -> str:
        """Return a digest of the head, a hyphen, and a digest of samples from all through the file as it is stored."""
        stride = max(self._stored_bytes // _SAMPLES, _SAMPLE_BYTES)
        offsets = [*range(0, self._stored_bytes, stride), max(self._stored_bytes - _SAMPLE_BYTES, 0)]
        samples = [os.pread(self._file.fileno(), _SAMPLE_BYTES, at) for at in offsets] if self._stored_bytes else []
        parts = self.head, b"".join([b"%d" % self._stored_bytes, *samples])
        return "-".join(hashlib.sha256(part).hexdigest()[:12] for part in parts)

    def head_text(self) -> str:
        return self.head.decode(json.detect_encoding(self.head), "replace")

    def parse(self, feed: Callable[[bytes], None], finish: Callable[[], _Result]) -> _Result:
        """Feed the text to one of the native parsers. They raise ValueError when the input passes a limit."""
        try:
            chunks = self._utf8_chunks()
            batch = list(itertools.islice(chunks, _BATCH_CHUNKS * self._compressed))
            while len(batch) == _BATCH_CHUNKS:  # the next are decompressed while these are parsed
                with parallel.beside(partial(list, map(feed, batch))):
                    batch = list(itertools.islice(chunks, _BATCH_CHUNKS))
            for chunk in itertools.chain(batch, chunks):
                feed(chunk)
            return finish()
        except TraceError:
            raise
        except ValueError as limit:
            raise self.error(limit) from None

    def _utf8_chunks(self) -> Iterator[bytes]:
        """Yield the text as UTF-8 with no byte-order mark. Bad sequences are left for the scanner to count."""
        encoding = json.detect_encoding(self.head)
        if encoding.startswith("utf-8"):
            yield next(self._chunks, b"").removeprefix(codecs.BOM_UTF8)
            yield from self._chunks
            return
        decoder = codecs.getincrementaldecoder(encoding)("surrogatepass" if "16" in encoding else "replace")
        for chunk in self._chunks:
            yield decoder.decode(chunk).encode(errors="surrogatepass")

    def count_unpacked(self, size: int) -> None:
        """Count decompressed bytes against the limits. A format calls this for compressed data of its own."""
        self._unpacked += size
        if max(self._unpacked, self._stored_bytes) > MAX_BYTES:
            raise self.error("holds more than the limit of 256 GiB")
        if self._unpacked > max(RATIO_APPLIES_FROM, MAX_RATIO * self._consumed):
            raise self.error(f"decompresses to more than the limit of {MAX_RATIO} times its size")

    def _raw_chunks(self) -> Iterator[bytes]:
        task = f"Reading {self.path.name}"
        try:
            while chunk := self._file.read(self._chunk_bytes):
                self._consumed += len(chunk)
                progress.report(task, self._consumed, self._stored_bytes)
                yield chunk
        except OSError as error:
            raise file_error(self.path, "be read", error) from None

    def _limited(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self.size += len(chunk)
            self.count_unpacked(len(chunk))
            yield chunk

    def _gunzip(self, raw: Iterator[bytes]) -> Iterator[bytes]:
        """Inflate each member in turn. A chunk is never larger than usual, however well it was compressed."""
        data = b""
        while data := _past_padding(data, raw):
            member_start, produced = self._consumed - len(data), 0
            inflater = isal_zlib.decompressobj(_GZIP_WINDOW_BITS)
            try:
                while not inflater.eof:
                    chunk = inflater.decompress(data, self._chunk_bytes)
                    produced += len(chunk)
                    yield chunk
                    data = inflater.unconsumed_tail
                    needs_input = not (chunk or data or inflater.eof)
                    if needs_input and not (data := next(raw, b"")):
                        self.damage = Reason.CUT_SHORT
                        return
            except InflateError:
                self.damage = Reason.DAMAGED_GZIP
                yield from self._salvage(member_start, produced)
                return
            data = inflater.unused_data

    def _unzstd(self, raw: Iterator[bytes]) -> Iterator[bytes]:
        import zstandard

        decompressor, frame = zstandard.ZstdDecompressor(), None
        for chunk in raw:
            for start in range(0, len(chunk), _ZSTD_FEED_BYTES):
                data = chunk[start : start + _ZSTD_FEED_BYTES]
                while data:
                    frame = frame or decompressor.decompressobj()
                    try:
                        unpacked = frame.decompress(data)
                    except zstandard.ZstdError as error:
                        if "too much memory" in str(error):
                            raise self.error("needs a zstd window over the limit of 128 MiB: decompress it") from None
                        self.damage = Reason.DAMAGED_GZIP
                        return
                    yield from (unpacked[at : at + CHUNK_BYTES] for at in range(0, len(unpacked), CHUNK_BYTES))
                    data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
        if frame:
            self.damage = Reason.CUT_SHORT

    def _salvage(self, member_start: int, skip: int) -> Iterator[bytes]:
        """Inflate a damaged member again up to its last good byte, since the call that failed returned nothing."""
        if not self._file.seekable():
            return
        self._file.seek(member_start)
        inflater, step = zlib.decompressobj(_GZIP_WINDOW_BITS), 4096
        while not inflater.eof and (data := self._file.read(step)):
            before = inflater.copy() if step > 1 else inflater
            try:
                chunk = inflater.decompress(data)
            except zlib.error:
                if step == 1:
                    return
                self._file.seek(-len(data), os.SEEK_CUR)
                inflater, step = before, 1
                continue
            yield chunk[skip:]
            skip = max(skip - len(chunk), 0)


def _past_padding(data: bytes, raw: Iterator[bytes]) -> bytes:
    """Return the next bytes that are not the zeros which some tools put between gzip members. Empty at the end."""
    return next(filter(None, (chunk.lstrip(b"\0") for chunk in itertools.chain([data], raw))), b"")


def _peek(chunks: Iterator[bytes], size: int = _HEAD_BYTES) -> tuple[bytes, Iterator[bytes]]:
    """Return the first bytes, and an iterator over all of them."""
    taken = bytearray()
    for chunk in chunks:
        taken += chunk
        if len(taken) >= size:
            break
    return bytes(taken[:size]), itertools.chain([bytes(taken)], chunks)


def inflate(data: bytes, limit: int) -> bytes:
    """Inflate one zlib stream. Raises ValueError if it is damaged, truncated or larger than the limit."""
    inflater = isal_zlib.decompressobj()
    try:
        inflated = inflater.decompress(data, limit)
    except InflateError as error:
        raise ValueError(str(error)) from None
    if not inflater.eof:
        raise ValueError("a compressed packet is cut short or too large")
    return inflated
