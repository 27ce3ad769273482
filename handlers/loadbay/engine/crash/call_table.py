"""Which model each thread is running, in a mapped file that outlasts a crash and is cheap to write."""

import mmap
import struct
from pathlib import Path

from loadbay.engine.crash.death_monitor import CALL_ROW

_ROWS = 1024
_EMPTY = bytes(CALL_ROW.size)


class CallTable:
    def __init__(self) -> None:
        self._rows = mmap.mmap(-1, CALL_ROW.size * _ROWS)
        self._free = list(range(0, len(self._rows), CALL_ROW.size))[::-1]
        self._offsets: dict[int, int] = {}

    def keep_in(self, path: Path) -> None:
        with path.open("w+b") as file:
            file.write(self._rows)  # Written out, since a sparse file on a full disk would raise SIGBUS.
            file.flush()
            self._rows = mmap.mmap(file.fileno(), 0)

    def write(self, thread: int, deadline: float, mark: str) -> None:
        """`deadline` is by `time.monotonic`. One thread at a time may write or clear."""
        if thread not in self._offsets and self._free:
            self._offsets[thread] = self._free.pop()
        if thread in self._offsets:
            CALL_ROW.pack_into(self._rows, self._offsets[thread], thread, deadline, mark.encode())

    def clear(self, thread: int) -> None:
        if thread in self._offsets:
            offset = self._offsets.pop(thread)
            self._rows[offset : offset + CALL_ROW.size] = _EMPTY
            self._free.append(offset)


def read_calls(path: Path) -> dict[int, str]:
    """The mark of the model that each thread of a dead worker was running."""
    try:
        rows = list(CALL_ROW.iter_unpack(path.read_bytes()))
    except (OSError, struct.error):
        return {}
    return {thread: mark.rstrip(b"\0").decode(errors="replace") for thread, _, mark in rows if mark[0]}
