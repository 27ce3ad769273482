"""Passes a child process's output on to the log, under its name, and keeps the end of it."""

import logging
import os
import select
import threading
import time
from contextlib import suppress
from itertools import groupby

log = logging.getLogger("loadbay")

MOST_LINES_PER_SECOND = 1000
_KEPT_BYTES = 64 << 10
_MOST_LINE_BYTES = 8 << 10
# A handler logs two metrics for each request. Waking for each would take the GIL from the request itself.
_GATHER_SECONDS, _SMALL_BYTES = 0.01, 16 << 10
_METRIC = b"[METRICS]"  # TorchServe's frontend knows a metric by how its line begins.


class Output:
    def __init__(self, name: str, pipe: int, *, is_logged: bool) -> None:
        self._name, self._pipe, self._is_logged = name, pipe, is_logged
        self._kept = self._unfinished_line = b""
        self._second = self._lines_left = 0
        self._is_closed = False
        self._lock = threading.Lock()
        os.set_blocking(pipe, False)

    def text(self) -> str:
        """The end of all that the process has written by now."""
        self._read()
        return self._kept.decode(errors="replace")

    def forget(self) -> None:
        self._kept = b""

    def relay(self) -> None:
        """Runs until the process has closed the pipe."""
        readable = select.poll()
        readable.register(self._pipe, select.POLLIN)
        while not self._is_closed:
            readable.poll()
            if self._read() < _SMALL_BYTES:
                time.sleep(_GATHER_SECONDS)
            elif self._lines_left < 0:
                time.sleep(0.001)
        os.close(self._pipe)

    def _read(self) -> int:
        """Gives the number of bytes."""
        with self._lock, suppress(BlockingIOError):
            if self._is_closed:
                return 0
            chunk = os.read(self._pipe, _KEPT_BYTES)
            self._is_closed = not chunk
            self._kept = (self._kept + chunk)[-_KEPT_BYTES:]
            finished, _, unfinished = (self._unfinished_line + (chunk or b"\n")).rpartition(b"\n")
            self._unfinished_line = unfinished[:_MOST_LINE_BYTES]
            if self._is_logged:
                self._log(finished)
            return len(chunk)
        return 0

    def _log(self, output: bytes) -> None:
        """The excess of a flood is dropped, since it would fill the pipe to the server and stop other models.

        A metric is never dropped.
        """
        if int(time.monotonic()) != self._second:
            self._second, self._lines_left = int(time.monotonic()), MOST_LINES_PER_SECOND
        if self._lines_left < 0 and _METRIC not in output:
            return
        for is_metric, lines in groupby(output.splitlines(), lambda line: line.startswith(_METRIC)):
            if is_metric:
                log.warning(b"\n".join(lines).decode(errors="replace"))
                continue
            for line in lines:
                if self._lines_left < 0:
                    break
                self._log_line(line[:_MOST_LINE_BYTES])

    def _log_line(self, line: bytes) -> None:
        for part in line.decode(errors="replace").splitlines():  # Java ends a line at U+2028 too.
            log.warning("[%s]: %s", self._name, part)
        self._lines_left -= 1 + len(line) // 256
        if self._lines_left < 0:
            log.warning("loadbay: %s prints too much, so some of its output is left out", self._name)
