"""Unpacks a `.mar` or `.tar.gz` as TorchServe would, within limits, and without weights where it can."""

import gzip
import io
import math
import os
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import EDQUOT, ENOSPC
from pathlib import Path, PurePosixPath
from typing import IO
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from loadbay.failures import Failure, Kind, LoadError, human_bytes
from loadbay.files.formats.identify import FAILED_TRANSFERS, by_first_bytes
from loadbay.files.formats.sparse_copy import MAX_HEADER_BYTES, FileSlice, copy_without_weights, stored_member
from loadbay.files.formats.zips import ZIP_ERRORS

MAX_ENTRIES = 20_000
MAX_INNER_ENTRIES = 200_000  # An existing archive may hold whole packages.
MAX_LEVELS = 64
# Weights hardly compress, so an archive that inflates past both of these is not a model.
INFLATED_BYTES = 4 << 30
INFLATED_RATIO = 100

_CHUNK = 1 << 20
_SMALL_BYTES = 4 << 20
_READ_ERRORS = (*ZIP_ERRORS, tarfile.TarError)
_ENCRYPTED, _SIZE_FOLLOWS, _UTF8_NAME = 0x1, 0x8, 0x800


class _Gzip(gzip.GzipFile):
    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= MAX_HEADER_BYTES:  # `tarfile` reads a header whole
            raise ValueError(f"a header is over the limit of {human_bytes(MAX_HEADER_BYTES)}")
        return super().read(size)


class Unpacker:
    """Unpacks one archive into an empty folder. Methods raise `LoadError`.

    `is_inner` means an existing archive that a config names as a model. Its format is told from its content,
    not its name. A link in it becomes an empty file, as under TorchServe, and is not refused.
    """

    def __init__(self, archive: Path, folder: Path, *, is_inner: bool = False) -> None:
        self._archive, self._folder, self._is_inner = archive, folder, is_inner
        self._most_copied = math.inf
        self._hollow: set[Path] = set()
        self._sparse: dict[Path, ZipInfo] = {}
        self._entries = self._bytes = 0

    def unpack(self, *, weights: bool) -> None:
        """Without `weights`, a stored member becomes a sparse file with its headers alone."""
        with self._reading() as file:
            if (form := by_first_bytes(file)) in FAILED_TRANSFERS:
                raise self._error(Kind.ARTIFACT_CORRUPT, f"is {form.value}", FAILED_TRANSFERS[form])
            start = os.pread(file.fileno(), 2, 0)
            file.seek(0)
            is_mar = start != b"\x1f\x8b" if self._is_inner else self._archive.name.endswith(".mar")
            if start == (b"\x1f\x8b" if is_mar else b"PK"):
                found, suffix = ("gzip file", ".tar.gz") if is_mar else ("zip", ".mar")
                hint = f"TorchServe goes by the name. Make it end in {suffix}."
                raise self._error(Kind.ARTIFACT_FORMAT, f"is a {found}", hint)
            if is_mar:
                self._unzip(file, weights)
            else:
                self._untar(file)

    def unpack_small_files(self) -> set[Path]:
        """Unpack the small files whole. Returns the large ones, which get their size but no content."""
        self._most_copied = _SMALL_BYTES
        self.unpack(weights=False)
        return self._hollow

    def fill(self, paths: set[Path]) -> None:
        """Replace these sparse files with full copies."""
        with self._reading() as file:
            if wanted := paths & self._sparse.keys():
                archive = ZipFile(file)
                for path in wanted:
                    _copy(archive.open(self._sparse.pop(path)), path)

    @contextmanager
    def _reading(self) -> Iterator[io.BufferedReader]:
        try:
            with self._archive.open("rb") as file:
                yield file
        except PermissionError as error:
            hint = "Check its owner and mode."
            raise self._error(Kind.PERMISSION_DENIED, "cannot be read", hint) from error
        except _READ_ERRORS as error:
            if isinstance(error, OSError) and error.errno in (ENOSPC, EDQUOT):
                hint = "Free some space, or point TMPDIR at a larger disk."
                raise self._error(Kind.DISK_FULL, "does not fit in the temp folder", hint) from error
            reason = getattr(error, "strerror", None) or str(error) or "it ends early"
            hint = "Copy or pack it again, and compare its size with the original's."
            raise self._error(Kind.ARTIFACT_CORRUPT, f"is truncated or damaged ({reason})", hint) from error

    def _unzip(self, file: io.BufferedReader, weights: bool) -> None:
        archive = ZipFile(FileSlice(file, 0, self._archive.stat().st_size))
        members = [
            (entry, self._count_entry(_java_name(entry), entry.file_size)) for entry in archive.infolist()
        ]
        for entry, path in members:
            stored = entry.compress_type == ZIP_STORED
            readable = not entry.flag_bits & _SIZE_FOLLOWS if stored else entry.compress_type == ZIP_DEFLATED
            if not readable or entry.flag_bits & _ENCRYPTED:
                problem = f"holds {entry.filename} in a form that Java cannot unzip"
                raise self._error(Kind.ARTIFACT_FORMAT, problem)
            (path if entry.is_dir() else path.parent).mkdir(parents=True, exist_ok=True)
            if entry.is_dir():
                continue
            with archive.open(entry) as member:
                if stored and not weights and copy_without_weights(stored_member(file, entry), path):
                    self._sparse[path] = entry
                else:
                    self._write(member, path, entry.file_size)

    def _untar(self, file: io.BufferedReader) -> None:
        with _Gzip(fileobj=file) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
            for entry in archive:
                # TorchServe drops the first folder of every name, whatever it is.
                name = f"{entry.name}/" if entry.isdir() else entry.name
                path = self._count_entry(name.split("/", 1)[-1], entry.size)
                if entry.isdir():
                    path.mkdir(parents=True, exist_ok=True)
                    continue
                if not entry.isfile() and not self._is_inner:
                    problem = (
                        f"holds {entry.name} as a link or device, which TorchServe unpacks as an empty file"
                    )
                    raise self._error(Kind.ARTIFACT_FORMAT, problem)
                path.parent.mkdir(parents=True, exist_ok=True)
                content = archive.extractfile(entry) if entry.isfile() else None
                self._write(content or io.BytesIO(), path, entry.size)
            while rest := stream.read(_CHUNK):  # gzip's checksum is at its very end
                self._count_entry("", len(rest))

    def _write(self, source: IO[bytes], path: Path, size: int) -> None:
        if size <= self._most_copied:
            _copy(source, path)
        else:
            self._hollow.add(path)
            with path.open("wb") as target:
                target.truncate(size)

    def _count_entry(self, name: str, size: int) -> Path:
        """Count one entry against the limits, and say where it goes."""
        self._entries += 1
        self._bytes += max(size, 0)
        parts = PurePosixPath(name.lstrip("/")).parts
        most_entries = MAX_INNER_ENTRIES if self._is_inner else MAX_ENTRIES
        if self._entries > most_entries:
            raise self._error(Kind.ARTIFACT_FORMAT, f"has more than the limit of {most_entries:,} entries")
        if self._bytes > INFLATED_BYTES and self._bytes > INFLATED_RATIO * self._archive.stat().st_size:
            limit = f"{human_bytes(INFLATED_BYTES)} and {INFLATED_RATIO} times its size"
            raise self._error(Kind.ARTIFACT_FORMAT, f"inflates past the limit of {limit}")
        if ".." in parts:
            raise self._error(Kind.ARTIFACT_CORRUPT, f"holds {name[:200]}, which leads out of the archive")
        if len(parts) > MAX_LEVELS:
            raise self._error(Kind.ARTIFACT_FORMAT, f"nests folders past the limit of {MAX_LEVELS} levels")
        return self._folder.joinpath(*parts)

    def _error(self, kind: Kind, problem: str, hint: str = "Make it with `loadbay pack`.") -> LoadError:
        name = self._archive.name
        retryable = kind is Kind.DISK_FULL
        return LoadError(Failure(kind, f"{name} {problem}.", hint=hint, where=name, retryable=retryable))


def _java_name(entry: ZipInfo) -> str:
    """Java reads every name as UTF-8. Python reads one without the flag for that as code page 437."""
    if not entry.flag_bits & _UTF8_NAME:
        with suppress(UnicodeError):
            return entry.filename.encode("cp437").decode()
    return entry.filename


def _copy(source: IO[bytes], path: Path) -> None:
    with source, path.open("wb") as target:
        shutil.copyfileobj(source, target, _CHUNK)
