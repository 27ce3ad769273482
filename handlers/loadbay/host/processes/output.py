"""Passes a child process's output on to the log, under its name and its requests, and keeps the end of it."""

import fcntl
import logging
import os
import select
import sys
import termios
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby

from loadbay.host.telemetry.tags import RequestTag, about, tag_for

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
        self._bytes_read = 0
        self._requests: Sequence[RequestTag] = ()
        self._earlier: deque[tuple[int, Sequence[RequestTag]]] = deque()
        """Where each earlier stretch of unread output ends, and the requests that it was written for."""
        self._lock = threading.Lock()
        os.set_blocking(pipe, False)

    def text(self) -> str:
        """The end of all that the process has written by now."""
        self._read()
        return self._kept.decode(errors="replace")

    def attribute_to(self, requests: Sequence[RequestTag]) -> None:
        """What the process writes from now on is for these. Native code is covered too."""
        with self._lock:
            if not self._is_closed:
                unread = int.from_bytes(fcntl.ioctl(self._pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
                end = self._bytes_read + unread
                if end > (self._earlier[-1][0] if self._earlier else self._bytes_read):
                    self._earlier.append((end, self._requests))
            self._requests = requests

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
            self._bytes_read += len(chunk)
            finished, _, unfinished = (self._unfinished_line + (chunk or b"\n")).rpartition(b"\n")
            self._unfinished_line = unfinished[:_MOST_LINE_BYTES]
            if self._is_logged:
                with about(None, ()):  # This may be a request's thread, and the lines have their own tags.
                    self._log(finished, self._bytes_read - len(unfinished) - len(finished) - 1)
            while self._earlier and self._earlier[0][0] <= self._bytes_read:
                self._earlier.popleft()
            return len(chunk)
        return 0

    def _log(self, output: bytes, position: int) -> None:
        """The excess of a flood is dropped, since it would fill the pipe to the server and stop other models.

        A metric is never dropped. `position` is where `output` begins in all that the process has written.
        """
        if int(time.monotonic()) != self._second:
            self._second, self._lines_left = int(time.monotonic()), MOST_LINES_PER_SECOND
        if self._lines_left < 0 and _METRIC not in output:
            return
        for is_metric, lines in groupby(output.splitlines(True), lambda line: line.startswith(_METRIC)):
            if is_metric:
                metrics = b"".join(lines)
                position += len(metrics)
                log.warning(b"\n".join(metrics.splitlines()).decode(errors="replace"))
                continue
            for line in lines:
                position += len(line)
                if self._lines_left >= 0:
                    self._log_line(line.rstrip(b"\r\n")[:_MOST_LINE_BYTES], self._requests_at(position))

    def _requests_at(self, position: int) -> Sequence[RequestTag]:
        while self._earlier and self._earlier[0][0] < position:
            self._earlier.popleft()
        return self._earlier[0][1] if self._earlier else self._requests

    def _log_line(self, line: bytes, requests: Sequence[RequestTag]) -> None:
        for part in line.decode(errors="replace").splitlines():  # Java ends a line at U+2028 too.
            log.warning("%s%s", tag_for(self._name, requests), part)
        self._lines_left -= 1 + len(line) // 256
        if self._lines_left < 0:
            log.warning("loadbay: %s prints too much, so some of its output is left out", self._name)
