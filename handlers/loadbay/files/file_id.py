"""The one identity of a file: the digest of all its bytes, and whether those match their own CRCs.

A host reads each version of a file once. The result is kept in the cache folder, under the file's inode.
"""

import fcntl
import hashlib
import json
import os
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from loadbay.files.formats.zips import damaged_record
from loadbay.files.stamps import Stamp, stamp
from loadbay.host.cache_dir import cache_dir

_WORTH_A_RECORD_BYTES = 256 << 10
_MOST_RECORDS = 20_000
_SECOND_NS = 10**9


class FileId(NamedTuple):
    sha256: str
    damaged_record: str | None
    """For a zip, such as a TorchScript file: the first record that does not match its CRC."""


def file_id(path: Path) -> FileId:
    """Raises `OSError`."""
    now = stamp(path)
    if now is None or not _has_settled(now):
        return _read(path)
    return _remembered(path, now)


def _has_settled(file: Stamp) -> bool:
    """A file that is younger than one tick of its file system's clock could change and keep its stamp."""
    tick = 2 * _SECOND_NS if file.changed % _SECOND_NS == 0 else _SECOND_NS // 50
    return time.time_ns() - file.changed > tick


@lru_cache(1 << 14)
def _remembered(path: Path, file: Stamp) -> FileId:
    if file.size < _WORTH_A_RECORD_BYTES:
        return _read(path)
    try:
        folder = cache_dir("files")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        record = os.open(folder / f"{file.device}-{file.inode}", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError:
        return _read(path)
    try:
        with suppress(OSError):
            fcntl.flock(record, fcntl.LOCK_EX)  # Another worker may be reading the same file now.
        with suppress(ValueError, TypeError):
            then, known = json.loads(os.pread(record, 1 << 16, 0))
            if Stamp(*then) == file:
                return FileId(*known)
        found = _read(path)
        with suppress(OSError):
            if stamp(path) == file:
                os.ftruncate(record, 0)
                os.pwrite(record, json.dumps([file, found]).encode(), 0)
                _trim(folder)
        return found
    finally:
        with suppress(OSError):
            fcntl.flock(record, fcntl.LOCK_UN)  # Closing is not enough, if a class has forked this process.
        os.close(record)


def _trim(folder: Path) -> None:
    """Each unpacking of an archive leaves records of files that are gone. The older half is dropped."""
    records = os.listdir(folder)  # noqa: PTH208
    if len(records) > _MOST_RECORDS:
        by_age = sorted((folder / name for name in records), key=os.path.getmtime)
        for record in by_age[: len(by_age) // 2]:
            record.unlink(missing_ok=True)


def _read(path: Path) -> FileId:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return FileId(digest.hexdigest(), damaged_record(path))
