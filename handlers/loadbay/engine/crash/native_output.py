"""Captures what native code prints during a load, which bypasses Python's logging."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from loadbay.host.telemetry.tags import tagged

_KEPT_BYTES = 256 << 10
_DESCRIPTORS = (1, 2)


def tail(path: Path) -> str:
    """The end of a file of output, which is where a failure is."""
    try:
        with path.open("rb") as file:
            return _tail(file, 0)
    except OSError:
        return ""


def _tail(file: IO[bytes], start: int) -> str:
    start = max(start, os.fstat(file.fileno()).st_size - _KEPT_BYTES)
    return os.pread(file.fileno(), _KEPT_BYTES, start).decode(errors="replace")


class _Capture:
    """Descriptors 1 and 2, sent to a file that survives a crash. Loads that overlap share the file."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._loads = 0
        self._undo = ExitStack()
        self._real: dict[int, int] = {}
        self._relayed = 0

    @contextmanager
    def during_load(self, path: Path) -> Iterator[Callable[[], str]]:
        """Gives a reader of what has been printed since this load began."""
        with self._lock:
            if not self._loads:
                self._start(path)
            self._loads += 1
            start = os.fstat(self._file.fileno()).st_size
        try:
            yield lambda: _tail(self._file, start)
        finally:
            with self._lock:
                self._loads -= 1
                if not self._loads:
                    self._undo.close()

    def relay(self) -> None:
        """Pass on what has been captured since the last call, so that a long load is not silent."""
        with self._lock, suppress(OSError):
            while self._real and (chunk := os.pread(self._file.fileno(), 1 << 16, self._relayed)):
                self._relayed += len(chunk)
                with os.fdopen(self._real[2], "wb", closefd=False) as real:
                    real.write(os.fsencode(tagged(os.fsdecode(chunk))))

    def _start(self, path: Path) -> None:
        with ExitStack() as undo:
            self._file, self._relayed = undo.enter_context(path.open("a+b")), 0
            undo.callback(self._file.truncate, 0)  # A later death is not to be explained by this output.
            _flush()
            undo.callback(self._real.clear)
            for descriptor in _DESCRIPTORS:
                self._real[descriptor] = os.dup(descriptor)
                undo.callback(os.close, self._real[descriptor])
            self._spare_logging(undo)
            undo.callback(self.relay)
            for descriptor, real in self._real.items():
                os.dup2(self._file.fileno(), descriptor)
                undo.callback(os.dup2, real, descriptor)
            undo.callback(_flush)
            self._undo = undo.pop_all()

    def _spare_logging(self, undo: ExitStack) -> None:
        """The worker answers meanwhile, and its log lines and metrics are not this load's output."""
        for handler in logging.getLogger().handlers:
            if type(handler) is logging.StreamHandler and handler.stream in (sys.__stdout__, sys.__stderr__):
                real = os.fdopen(self._real[handler.stream.fileno()], "w", errors="replace", closefd=False)
                undo.callback(handler.setStream, handler.setStream(real))


capture = _Capture()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
