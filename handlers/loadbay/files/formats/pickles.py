"""Reads the tensors out of a TorchScript pickle without running it.

torch writes a tensor as `( STORAGE offset ( sizes ) ( strides ) ...`, and a storage, the first time that it
is used, as `( "storage" type key device length ) BINPERSID`. Anything repeated is fetched from the memo.
"""

import pickletools
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from itertools import takewhile
from typing import Any

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
# By storage type, from c10/core/ScalarType.h. Every other type takes one byte.
_BITS = {
    f"torch {name}Storage": bits
    for bits, names in {
        2: "QUInt2x4",
        4: "QUInt4x2",
        16: "Short UInt16 Half BFloat16 Bits16",
        32: "Int UInt32 Float QInt32 ComplexHalf",
        64: "Long UInt64 Double ComplexFloat",
        128: "ComplexDouble",
    }.items()
    for name in names.split()
}


@dataclass(frozen=True)
class StoredTensor:
    """`key` names the tensor's record, which must be at least `needed_bytes` long."""

    key: str
    device: str
    needed_bytes: int


@dataclass(slots=True)
class _Instruction:
    """One instruction and its offsets. A fetch from the memo has the name and value of what it fetches."""

    name: str
    value: Any
    start: int
    end: int
    source: int


class Pickle:
    """Raises `ValueError` for bytes that torch would not have written."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._keys: set[int] = set()
        try:
            self._ops = self._read_instructions()
            self.tensors = list(self._read_tensors())
        except (LookupError, TypeError, AttributeError, RuntimeError) as error:
            raise ValueError("a pickle is malformed") from error

    def with_key_prefix(self, prefix: str) -> bytes:
        """The same pickle with its storages renamed. A string that merely equals a key is kept."""
        pieces, copied = [], 0
        for op in self._ops:
            is_key = op.start in self._keys
            # The memo will hold the new key, so a string that was fetched from it is written in full.
            if is_key or op.source in self._keys:
                text = (prefix.encode() if is_key else b"") + op.value
                pieces += [self._data[copied : op.start], b"X", struct.pack("<I", len(text)), text]
                copied = op.end
        return b"".join([*pieces, self._data[copied:]])

    def _read_instructions(self) -> list[_Instruction]:
        stream = BytesIO(self._data)
        ops: list[_Instruction] = []
        memo: dict[Any, _Instruction] = {}
        while not ops or ops[-1].name != "STOP":
            start = stream.tell()
            opcode = _OPCODES[stream.read(1)]
            # A TorchScript string may hold any bytes, so `pickletools.genops` cannot read it.
            argument = pickletools.bytes4 if opcode.name == "BINUNICODE" else opcode.arg
            value: Any = argument.reader(stream) if argument else None
            op = _Instruction(opcode.name, value, start, stream.tell(), start)
            if op.name.endswith("BINPUT"):
                memo[value] = ops[-1]
                continue
            if op.name.endswith("BINGET"):
                op.name, op.value, op.source = memo[value].name, memo[value].value, memo[value].source
            elif op.name == "BINPERSID":
                kind, key, device = ops[-5:-2]
                self._keys.add(key.start)
                op.value = (key.value.decode(), device.value.decode(), _BITS.get(kind.value, 8))
            ops.append(op)
        return ops

    def _read_tensors(self) -> Iterator[StoredTensor]:
        ops = iter(self._ops)
        for op in ops:
            if op.name != "BINPERSID":
                continue
            key, device, bits = op.value
            offset = next(ops).value
            sizes, strides = _numbers(ops), _numbers(ops)
            if min([offset, *sizes, *strides]) < 0:
                raise ValueError("a tensor has a negative size, stride or offset")
            last = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
            yield StoredTensor(key, device, 0 if 0 in sizes else ((last + 1) * bits + 7) // 8)


def _numbers(ops: Iterator[_Instruction]) -> list[int]:
    return [op.value for op in takewhile(lambda op: op.name != "TUPLE", ops)][1:]
