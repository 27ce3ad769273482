"""Walks a protobuf message in a file, and reads only the fields that are asked for.

The `protobuf` package can only parse a whole message, which for a model means all of its weights.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from loadbay.files.formats.zips import OverLimit

MAX_FIELDS = 4_000_000
MAX_DEPTH = 100  # protobuf's own

_MAX_TEXT_BYTES = 4096
_WINDOW = 8192
_LONGEST_HEADER = 20  # a field's tag, and its value or length
_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class DamagedMessage(Exception):
    """The text completes "The file is damaged: ..."."""


@dataclass(frozen=True, slots=True)
class Message:
    """A range of a file that holds a message, a text or bytes."""

    reader: "_Reader"
    start: int
    end: int
    depth: int = 0

    def fields(self) -> Iterator[tuple[int, "int | Message"]]:
        """Each field's number and value. Floats are left out."""
        if self.depth > MAX_DEPTH:
            raise OverLimit(f"nests its messages past the limit of {MAX_DEPTH} levels")
        position = self.start
        while position < self.end:
            tag, value, start = self.reader.header(position)
            number, form = tag >> 3, tag & 7
            if not number or form not in (_VARINT, _SIZED, *_FIXED_SIZES):
                raise DamagedMessage(f"no field starts at byte {position:,}")
            position = start + (value if form == _SIZED else _FIXED_SIZES.get(form, 0))
            if position > self.end:
                raise DamagedMessage(f"a field runs to byte {position:,}, past the end at {self.end:,}")
            if form == _VARINT:
                yield number, value
            elif form == _SIZED:
                yield number, Message(self.reader, start, position, self.depth + 1)

    def parts(self, number: int) -> list["Message"]:
        return [value for found, value in self.fields() if found == number and isinstance(value, Message)]

    def integer(self, number: int) -> int:
        """As in protobuf, a field's last value counts, and an absent one is 0."""
        values = [value for found, value in self.fields() if found == number and isinstance(value, int)]
        return values[-1] if values else 0

    def text(self, number: int) -> str:
        parts = self.parts(number)
        return str(parts[-1]) if parts else ""

    def __str__(self) -> str:
        if self.end - self.start > _MAX_TEXT_BYTES:
            raise OverLimit(f"has a name over the limit of {_MAX_TEXT_BYTES:,} bytes")
        return self.reader.read(self.start, self.end - self.start).decode(errors="replace")


def open_message(file: IO[bytes] | Any) -> Message:
    """`file` needs `seek` and `read`."""
    return Message(_Reader(file), 0, file.seek(0, os.SEEK_END))


class _Reader:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._window, self._start, self._fields = file, b"", 0, 0

    def read(self, start: int, size: int) -> bytes:
        if not self._start <= start <= self._start + len(self._window) - size:
            self._start = self._file.seek(start)
            self._window = self._file.read(_WINDOW)
        return self._window[start - self._start : start - self._start + size]

    def header(self, position: int) -> tuple[int, int, int]:
        """A field's tag, the number that follows it, and where its content starts."""
        self._fields += 1
        if self._fields > MAX_FIELDS:
            raise OverLimit(f"has a graph past the limit of {MAX_FIELDS:,} fields")
        content = self.read(position, _LONGEST_HEADER)
        tag, used = _varint(content, 0)
        value, used = _varint(content, used) if tag & 7 in (_VARINT, _SIZED) else (0, used)
        return tag, value, position + used


def _varint(content: bytes, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(content[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DamagedMessage("a number has no end")
