"""Tells when a file has changed, and remembers what was read from it until then."""

import os
import time
from collections.abc import Callable
from functools import lru_cache, wraps
from pathlib import Path
from typing import NamedTuple, TypeVar

Fact = TypeVar("Fact")

# The checks go through all files several times, so a cache that cannot hold them all never helps.
_MOST_FILES = 1 << 16
# File times are coarse: a file this young could change again and keep its stamp.
_SETTLED_NS = 10**9


class Stamp(NamedTuple):
    """Changes when a file is written, replaced or given another mode."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int
    """The inode's time, which `cp -p` cannot set back."""


def stamp(path: str | Path) -> Stamp | None:
    """None where there is no file, or it cannot be reached."""
    try:
        status = os.stat(path)  # noqa: PTH116 (pathlib doubles the cost, and watching does little else)
    except (OSError, ValueError):
        return None
    return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def identity(path: Path) -> tuple[int, int]:
    """The same for every name of one file, as its pages in the page cache are."""
    status = path.stat()
    return status.st_dev, status.st_ino


def until_changed(read: Callable[[Path], Fact]) -> Callable[[Path], Fact]:
    """Cache a reader of small facts. What it raises is not kept."""

    @lru_cache(_MOST_FILES)
    def last_read(_: Path) -> list[tuple[Stamp, Fact]]:
        return []

    @wraps(read)
    def reader(path: Path) -> Fact:
        now = stamp(path)
        if now is None or time.time_ns() - now.changed < _SETTLED_NS:
            return read(path)
        last = last_read(path)
        for then, fact in last:
            if then == now:
                return fact
        fact = read(path)
        last[:] = [(now, fact)]
        return fact

    return reader
