"""Moves this process's mappings of a file onto a copy of it, while threads go on reading them."""

import ctypes
import mmap
import os
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

_MAP_FIXED = 0x10

unmapping = threading.RLock()
"""Held while a model is freed, so that no address is given to something else as its mapping is moved."""


@dataclass(frozen=True)
class FileMapping:
    path: str
    start: int
    size: int
    is_writable: bool


def file_mappings(pid: int | str = "self") -> list[FileMapping]:
    """The private and read-only mappings, through which the process cannot change the file."""
    found = []
    for line in Path(f"/proc/{pid}/maps").read_text(errors="surrogateescape").splitlines():
        addresses, modes, _, _, _, *path = line.split(maxsplit=5)
        if path and modes in ("r--p", "rw-p", "r--s"):
            start, end = (int(address, 16) for address in addresses.split("-"))
            found.append(FileMapping(path[0], start, end - start, "w" in modes))
    return found


def move_to_copy(path: str) -> None:
    """The copy is a temp file. Unlike private memory, it fails cleanly when there is no room for it."""
    for mapping in (one for one in file_mappings() if one.path == path):
        with tempfile.TemporaryFile(prefix="loadbay-") as copy:
            # From memory and not from the file, to keep what the model has written to its own buffers.
            pages = memoryview((ctypes.c_ubyte * mapping.size).from_address(mapping.start))
            while pages:
                pages = pages[os.write(copy.fileno(), pages) :]
            with unmapping:
                if mapping in file_mappings():
                    _map_over(mapping, copy.fileno())


def _map_over(mapping: FileMapping, descriptor: int) -> None:
    """Python's `mmap` cannot choose the address."""
    native = ctypes.CDLL(None, use_errno=True).mmap
    native.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    native.restype = ctypes.c_void_p
    access = mmap.PROT_READ | mmap.PROT_WRITE if mapping.is_writable else mmap.PROT_READ
    address = native(mapping.start, mapping.size, access, mmap.MAP_PRIVATE | _MAP_FIXED, descriptor, 0)
    if address != mapping.start:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
