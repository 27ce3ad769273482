"""Copies a model out of an uncompressed zip as a sparse file: its headers, without its weights."""

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO
from zipfile import BadZipFile, ZipFile, ZipInfo

from loadbay.failures import human_bytes
from loadbay.files.formats.onnx import weight_ranges
from loadbay.files.formats.protobuf import DamagedMessage
from loadbay.files.formats.safetensors import header_end
from loadbay.files.formats.zips import OverLimit

MAX_HEADER_BYTES = 16 << 20

_EDGE = 1 << 17  # bytes kept at each end, for any magic number or a zip's end record
_RECORD_HEADER = 1024  # holds a record's name and the padding that aligns it
_CHUNK = 1 << 20
_WEIGHTS = re.compile(r"[^/]*/(data|constants)/.+")


class FileSlice(io.RawIOBase):
    """A range of a file, as a file. `zipfile` reads a directory whole, so a read has a limit."""

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self._file, self._start, self.size, self._position = file, start, size, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("an offset lies before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self.size - self._position)
        size = left if size < 0 else min(size, left)
        if size > MAX_HEADER_BYTES:
            raise ValueError(f"its list of entries is over the limit of {human_bytes(MAX_HEADER_BYTES)}")
        content = os.pread(self._file.fileno(), size, self._start + self._position)
        self._position += len(content)
        return content


def stored_member(file: BinaryIO, entry: ZipInfo) -> FileSlice:
    lengths = os.pread(file.fileno(), 4, entry.header_offset + 26).ljust(4, b"\0")
    start = entry.header_offset + 30 + sum(struct.unpack("<HH", lengths))
    if start + entry.file_size > os.fstat(file.fileno()).st_size:
        raise EOFError(f"{entry.filename} ends early")
    return FileSlice(file, start, entry.file_size)


def copy_without_weights(member: FileSlice, path: Path) -> bool:
    """False, with nothing written, for a file that has no weights to leave out."""
    if member.size <= 2 * _EDGE or not (holes := sorted(_holes(member))):
        return False
    with path.open("wb") as target:
        target.truncate(member.size)
        position = 0
        for start, end in [*holes, (member.size, member.size)]:
            target.seek(member.seek(position))
            for offset in range(position, min(start, member.size), _CHUNK):
                target.write(member.read(min(_CHUNK, start - offset)))
            position = min(max(position, end), member.size)
    return True


def _holes(member: FileSlice) -> Iterator[tuple[int, int]]:
    head = member.read(4096)
    if b"\0" not in head:  # text: a tokenizer, labels or code
        return
    if head.startswith(b"PK\x03\x04"):
        try:
            records = ZipFile(member).infolist()
        except (BadZipFile, ValueError, RuntimeError, OSError):
            pass  # the model's own check will say so, from the file's first and last bytes
        else:
            for record in records:
                if record.compress_size > _RECORD_HEADER and _WEIGHTS.fullmatch(record.filename):
                    yield record.header_offset + _RECORD_HEADER, record.header_offset + record.compress_size
            return
    if head.startswith(b"\x08") and head[8:9] != b"{":
        with suppress(DamagedMessage, OverLimit):
            yield from weight_ranges(member)
            return
    start = max(_EDGE, header_end(head)) if head[8:9] == b"{" else _EDGE
    if start < member.size - _EDGE:
        yield start, member.size - _EDGE
