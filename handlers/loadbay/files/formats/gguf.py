"""Reads the header of a GGUF file, llama.cpp's format.

The `gguf` package's reader takes seconds over a vocabulary, and trusts every count in the file.
"""

import math
import os
import re
import struct
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

MAX_HEADER_BYTES = 64 << 20
MAX_ENTRIES = 65_536
"""Of keys, and of tensors."""
MAX_STRINGS = 2_000_000
"""In all of a header's lists together. The largest vocabularies have under a million, with their merges."""

_MAX_DIMENSIONS = 4
_STRING, _LIST = 8, 9
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_PART = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.gguf")
_CUT = "it ends inside its header"


class Damaged(ValueError):
    """Its message is a clause, such as "it ends inside its header"."""


class Unreadable(ValueError):
    """The file may be sound, but is in another format or version, or is over a limit."""


@dataclass(frozen=True)
class Strings:
    """A list of strings, which is counted and not kept."""

    count: int


@dataclass(frozen=True)
class Header:
    values: Mapping[str, Any]
    """A list of numbers is a `memoryview`."""
    tensor_names: Collection[str]
    size: int
    """Of the whole file."""

    def text(self, key: str) -> str:
        value = self.values.get(key)
        return value if isinstance(value, str) else ""

    def count(self, key: str, default: int = 0) -> int:
        """A whole number. Where each layer has its own, the largest."""
        value = self.values.get(key)
        if isinstance(value, memoryview):
            value = max(value[:MAX_ENTRIES], default=None)
        return value if isinstance(value, int) and value >= 0 else default


def part_names(name: str) -> list[str]:
    """The names of all the files of the split set that this one belongs to, or else only its own."""
    found = _PART.fullmatch(name)
    if not found or not 0 < int(found[2]) <= int(found[3]):
        return [name]
    return [f"{found[1]}-{number:05}-of-{found[3]}.gguf" for number in range(1, int(found[3]) + 1)]


def read_header(path: Path) -> Header:
    """Raises `Damaged`, also for a file that ends before its tensors do, or `Unreadable`."""
    with path.open("rb") as file:
        reader = _Reader(file)
        if file.read(4) != b"GGUF":
            raise Unreadable("it is not a GGUF file")
        if reader.number("I") not in (2, 3):
            raise Unreadable("it is not a little-endian GGUF file of version 2 or 3")
        tensors, keys = reader.number("Q"), reader.number("Q")
        if max(tensors, keys) > MAX_ENTRIES:
            raise Unreadable(f"it has over {MAX_ENTRIES:,} keys or tensors")
        values = {reader.string(): reader.value() for _ in range(keys)}
        ends = {reader.string(): reader.tensor_end() for _ in range(tensors)}
        header = Header(values, ends.keys(), reader.size)
        padding = -file.tell() % (header.count("general.alignment") or 32)
        wanted = file.tell() + padding + max(ends.values(), default=0)
    if tensors and wanted > header.size:
        raise Damaged(f"it is cut short, with {header.size:,} of its {wanted:,} bytes")
    return header


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size = file, os.fstat(file.fileno()).st_size
        self._strings_left = MAX_STRINGS

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._read(struct.calcsize(code)))[0]

    def string(self) -> str:
        return self._read(self.number("Q")).decode(errors="replace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind == _STRING:
            return self.string()
        if kind != _LIST:
            return self.number(_code(kind))
        kind, count = self.number("I"), self.number("Q")
        if kind == _STRING:
            return self._skip_strings(count)
        code: Any = _code(kind)
        return memoryview(self._read(count * struct.calcsize(code))).cast(code)

    def tensor_end(self) -> int:
        """Where the next tensor's data ends, from the start of all the data."""
        from gguf import GGML_QUANT_SIZES

        dimensions = self.number("I")
        if dimensions > _MAX_DIMENSIONS:
            raise Damaged(f"a tensor has {dimensions:,} dimensions")
        elements = math.prod(self.number("Q") for _ in range(dimensions))
        kind, offset = self.number("I"), self.number("Q")
        # llama.cpp may know newer types than the `gguf` package does.
        block, block_bytes = GGML_QUANT_SIZES.get(kind, (1, 0))
        return int(offset + elements // block * block_bytes)

    def _skip_strings(self, count: int) -> Strings:
        self._strings_left -= count
        if self._strings_left < 0:
            raise Unreadable(f"its header has over {MAX_STRINGS:,} strings")
        read, position = self._file.read, self._file.tell()
        end = min(self.size, MAX_HEADER_BYTES)
        for _ in range(count):
            length = int.from_bytes(read(8), "little")
            position += 8 + length
            if position > end:
                self._check(position)
            read(length)
        return Strings(count)

    def _read(self, count: int) -> bytes:
        self._check(self._file.tell() + count)
        data = self._file.read(count)
        if len(data) < count:  # It has shrunk meanwhile.
            raise Damaged(_CUT)
        return data

    def _check(self, position: int) -> None:
        if position > self.size:
            raise Damaged(_CUT)
        if position > MAX_HEADER_BYTES:
            raise Unreadable(f"its header is over {MAX_HEADER_BYTES >> 20} MiB")


def _code(kind: int) -> str:
    if kind not in _NUMBER_CODES:
        raise Damaged(f"its header has a value of the unknown type {kind}")
    return _NUMBER_CODES[kind]
