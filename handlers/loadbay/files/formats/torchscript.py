"""The index of a TorchScript zip: its records, format version and weights' size."""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO
from zipfile import ZIP_STORED, ZipFile, ZipInfo

from loadbay.files.formats.pickles import Pickle, StoredTensor
from loadbay.files.formats.zips import ZIP_ERRORS, OverLimit, open_zip

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MAX_HEADER_BYTES = 256 << 20
_MAX_PICKLE_BYTES = 32 << 20
# torch's own allocator gives this alignment, and some kernels count on it.
_ALIGNMENT = 64


class DamagedArchive(Exception):
    """The file's own headers contradict each other."""


@dataclass(frozen=True)
class Record:
    """Where one tensor storage lies in the file."""

    offset: int
    size: int
    compressed: bool

    @property
    def mappable(self) -> bool:
        return not self.size or not (self.compressed or self.offset % _ALIGNMENT)


@dataclass(frozen=True)
class Index:
    """Everything in the file but its weights. Names are relative to the zip's root folder."""

    version: int
    byte_order: str
    code: dict[str, bytes]
    pickles: dict[str, Pickle]
    records: dict[str, Record]

    @property
    def weight_bytes(self) -> int:
        return sum(record.size for record in self.records.values())

    def tensors(self) -> Iterator[tuple[str, StoredTensor]]:
        """Each tensor, with the name of its record."""
        for folder, pickle in self.pickles.items():
            yield from ((f"{folder}/{tensor.key}", tensor) for tensor in pickle.tensors)


def read_index(file: BinaryIO) -> Index:
    """Raises `OverLimit`, or `DamagedArchive` unless every tensor with data lies within its own record."""
    try:
        index = _read(file)
    except KeyError as error:
        raise DamagedArchive(f"it has no record {error.args[0]}") from error
    except ZIP_ERRORS as error:
        raise DamagedArchive(str(error) or "a record ends early") from error
    for name, tensor in index.tensors():
        held = index.records[name].size if name in index.records else 0
        if held < tensor.needed_bytes and tensor.device != "meta":
            raise DamagedArchive(f"record {name} has {held} of the {tensor.needed_bytes} bytes of its tensor")
    return index


def _read(file: BinaryIO) -> Index:
    file_size = file.seek(0, os.SEEK_END)
    archive = open_zip(file)
    root = next(iter(archive.namelist()), "").partition("/")[0] + "/"
    entries = {
        entry.filename.removeprefix(root): entry
        for entry in archive.infolist()
        if entry.filename.startswith(root) and not entry.is_dir()
    }
    _refuse_large_headers(entries)

    def read(name: str) -> bytes:
        with archive.open(entries[name]) as record:
            return record.read(entries[name].file_size + 1)

    weights = {name: entry for name, entry in entries.items() if name.startswith(("constants/", "data/"))}
    return Index(
        version=int(read(".data/version" if ".data/version" in entries else "version")),
        byte_order=read("byteorder").decode() if "byteorder" in entries else "little",
        code={name: read(name) for name in entries if name.startswith("code/")},
        pickles={folder: Pickle(read(f"{folder}.pkl")) for folder in ("constants", "data")},
        records=locate_records(file, archive, weights, file_size),
    )


def locate_records(
    file: BinaryIO, archive: ZipFile, entries: dict[str, ZipInfo], size: int
) -> dict[str, Record]:
    # A record ends before the next one starts, or a tensor could be read from the next one's bytes.
    starts = sorted(entry.header_offset for entry in archive.infolist())
    ends = dict(zip(starts, [*starts[1:], archive.start_dir], strict=False))
    return {name: _locate(file, one, min(ends[one.header_offset], size)) for name, one in entries.items()}


def _refuse_large_headers(entries: dict[str, ZipInfo]) -> None:
    for what, prefixes, most in (
        ("pickles", ("data.pkl", "constants.pkl"), _MAX_PICKLE_BYTES),
        ("code and headers", ("code/", "version", ".data/version", "byteorder"), _MAX_HEADER_BYTES),
    ):
        if sum(entry.file_size for name, entry in entries.items() if name.startswith(prefixes)) > most:
            raise OverLimit(f"has {what} over the limit of {most >> 20} MiB")


def _locate(file: BinaryIO, entry: ZipInfo, end: int) -> Record:
    """Only the local header has the padding that aligns a record, so the directory cannot give its offset."""
    file.seek(entry.header_offset)
    header = file.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size, b"\0")
    signature, name_length, padding = _LOCAL_HEADER.unpack(header)
    offset = entry.header_offset + _LOCAL_HEADER.size + name_length + padding
    compressed = entry.compress_type != ZIP_STORED
    length = entry.compress_size if compressed else entry.file_size
    if signature != b"PK\x03\x04" or length != entry.compress_size or offset + length > end:
        raise ValueError(f"record {entry.filename} is not where the zip's directory says")
    return Record(offset, entry.file_size, compressed)
