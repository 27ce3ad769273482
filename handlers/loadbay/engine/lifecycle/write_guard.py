"""Protects mapped weights from a write to their file, such as `cp` over it.

The guard takes a read lease on the file, so the kernel holds a writer back and sends a signal. The guard's
thread then moves the model onto a copy of the file, and lets the writer go on.
"""

import fcntl
import logging
import os
import resource
import signal
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from loadbay.files.stamps import stamp

log = logging.getLogger("loadbay")

_F_SETOWN_EX, _F_OWNER_TID = 15, 0
_SIGNAL = signal.SIGURG  # By default it is ignored, and SIGIO would end the process.


class GuardedFile:
    def __init__(self, path: Path, guard: "WriteGuard") -> None:
        self.path, self._guard, self._stamp = path, guard, stamp(path)
        self.is_being_written = False
        self.is_safe = False
        """A writer would be held back, or the model has moved to a copy."""

    def was_overwritten(self) -> bool:
        """Whether the mapped weights may have changed. A file that was renamed over this one leaves them."""
        if self.is_safe or not self._stamp or not (now := stamp(self.path)):
            return False
        return (now.device, now.inode) == (self._stamp.device, self._stamp.inode) and now != self._stamp

    def loaded(self, move_to_copy: Callable[[str], None]) -> None:
        """Until this is called, a writer waits, since the load may still read or map the file."""
        self._guard.arm(self, move_to_copy)

    def release(self) -> None:
        self._guard.release(self)


class WriteGuard:
    def __init__(self, *, enabled: bool) -> None:
        self._leases: dict[GuardedFile, int] = {}
        self._armed: dict[GuardedFile, Callable[[str], None]] = {}
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        if enabled and hasattr(fcntl, "F_SETLEASE"):
            listening = threading.Event()
            self._thread = threading.Thread(
                target=self._run, args=[listening], name="loadbay-guard", daemon=True
            )
            self._thread.start()
            listening.wait()

    def take(self, path: Path) -> GuardedFile:
        """A lease needs the file's owner or CAP_LEASE, and a file system that has leases."""
        file = GuardedFile(path, self)
        # Each mapping has a descriptor too, and a model that cannot load is worse than one with no lease.
        if not self._thread or len(self._leases) > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:
            return file
        with self._lock, suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                fcntl.fcntl(descriptor, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, self._thread.native_id))
                fcntl.fcntl(descriptor, fcntl.F_SETSIG, _SIGNAL)
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except OSError as error:
                os.close(descriptor)
                file.is_being_written = isinstance(error, BlockingIOError)
            else:
                self._leases[file], file.is_safe = descriptor, True
        return file

    def arm(self, file: GuardedFile, move_to_copy: Callable[[str], None]) -> None:
        with self._lock:
            if file in self._leases:
                self._armed[file] = move_to_copy
                if _has_writer(self._leases[file]) and self._thread and self._thread.ident:
                    signal.pthread_kill(self._thread.ident, _SIGNAL)

    def release(self, file: GuardedFile) -> None:
        with self._lock:
            self._armed.pop(file, None)
            descriptor = self._leases.pop(file, None)
        if descriptor is not None:
            _end_lease(descriptor)

    def _run(self, listening: threading.Event) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [_SIGNAL])
        listening.set()
        while True:
            signal.sigwait([_SIGNAL])
            with self._lock:
                for file in [file for file in self._armed if _has_writer(self._leases[file])]:
                    arguments = (file, self._leases.pop(file), self._armed.pop(file))
                    threading.Thread(
                        target=_let_writer_in, args=arguments, name="loadbay-copy", daemon=True
                    ).start()


def _let_writer_in(file: GuardedFile, descriptor: int, move_to_copy: Callable[[str], None]) -> None:
    file.is_safe = False
    try:
        move_to_copy(str(Path(f"/proc/self/fd/{descriptor}").readlink()))
        file.is_safe = not file.was_overwritten()  # The kernel holds a writer for 45 s at most.
    except (OSError, EOFError) as error:
        log.warning("loadbay: %s is about to be overwritten, and cannot be copied: %s", file.path, error)
    finally:
        _end_lease(descriptor)


def _has_writer(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK


def _end_lease(descriptor: int) -> None:
    with suppress(OSError):  # Closing is not enough, if a class has forked this process.
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    os.close(descriptor)
