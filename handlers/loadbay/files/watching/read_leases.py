"""Linux's read leases. The kernel refuses one on a file that is open for writing, and holds new writers."""

import fcntl
import os
import signal
import struct
from contextlib import suppress
from pathlib import Path

WRITER_SIGNAL = signal.SIGURG  # By default it is ignored, and SIGIO would end the process.
_F_SETOWN_EX, _F_OWNER_TID = 15, 0


def take_lease(path: Path, thread: int | None = None) -> int:
    """Gives a descriptor. When a writer opens the file, the thread with this native id is signalled.

    Raises `BlockingIOError` if the file has a writer, and another `OSError` if the file system has no leases,
    or this process has neither the file's owner nor CAP_LEASE.
    """
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        if thread:
            fcntl.fcntl(descriptor, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, thread))
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, WRITER_SIGNAL)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def end_lease(descriptor: int) -> None:
    with suppress(OSError):  # Closing is not enough, if a class has forked this process.
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    os.close(descriptor)


def is_holding_a_writer(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK


def is_being_written(path: Path) -> bool:
    """False where no lease can be had."""
    try:
        end_lease(take_lease(path))
    except (OSError, AttributeError) as error:  # The latter on a system other than Linux.
        return isinstance(error, BlockingIOError)
    return False
