"""Protects mapped weights from a write to their file, such as `cp` over it.

The guard takes a read lease on the file, so the kernel holds a writer back and sends a signal. The guard's
thread then moves the model onto a copy of the file, and lets the writer go on.
"""

import fcntl
import logging
import resource
import signal
import threading
from collections.abc import Callable
from pathlib import Path

from loadbay.files.stamps import stamp
from loadbay.files.watching.read_leases import WRITER_SIGNAL, end_lease, is_holding_a_writer, take_lease

log = logging.getLogger("loadbay")


class GuardedFile:
    def __init__(self, path: Path, guard: "WriteGuard") -> None:
        self.path, self._guard, self._stamp = path, guard, stamp(path)
        self.is_being_written = False
        self.is_safe = False
        """A writer would be held back, or the model has moved to a copy."""

    def was_overwritten(self) -> bool:
        """Whether the mapped weights may have changed. A file that was renamed over this one leaves them."""
        now = None if self.is_safe else stamp(self.path)
        if not now or not self._stamp:
            return False
        return (now.device, now.inode) == (self._stamp.device, self._stamp.inode) and now != self._stamp

    def loaded(self, move_to_copy: Callable[[str], None]) -> None:
        """Until this is called, a writer waits, since the load may still read or map the file."""
        self._guard.arm(self, move_to_copy)

    def release(self) -> None:
        self._guard.release(self)


class WriteGuard:
    def __init__(self) -> None:
        self._leases: dict[GuardedFile, int] = {}
        self._armed: dict[GuardedFile, Callable[[str], None]] = {}
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Until this is called, files are only checked for a write after it has happened."""
        if hasattr(fcntl, "F_SETLEASE"):
            ready = threading.Event()
            self._thread = threading.Thread(target=self._run, args=[ready], name="loadbay-guard", daemon=True)
            self._thread.start()
            ready.wait()

    def take(self, path: Path) -> GuardedFile:
        file = GuardedFile(path, self)
        # Each mapping has a descriptor too, and a model that cannot load is worse than one with no lease.
        if not self._thread or len(self._leases) > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:
            return file
        with self._lock:
            try:
                self._leases[file] = take_lease(path, self._thread.native_id)
                file.is_safe = True
            except OSError as error:
                file.is_being_written = isinstance(error, BlockingIOError)
        return file

    def arm(self, file: GuardedFile, move_to_copy: Callable[[str], None]) -> None:
        with self._lock:
            if file in self._leases:
                self._armed[file] = move_to_copy
                if is_holding_a_writer(self._leases[file]) and self._thread and self._thread.ident:
                    signal.pthread_kill(self._thread.ident, WRITER_SIGNAL)

    def release(self, file: GuardedFile) -> None:
        with self._lock:
            self._armed.pop(file, None)
            descriptor = self._leases.pop(file, None)
        if descriptor is not None:
            end_lease(descriptor)

    def _run(self, ready: threading.Event) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [WRITER_SIGNAL])
        ready.set()
        while True:
            signal.sigwait([WRITER_SIGNAL])
            with self._lock:
                for file in [file for file in self._armed if is_holding_a_writer(self._leases[file])]:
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
        end_lease(descriptor)
