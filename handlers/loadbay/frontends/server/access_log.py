"""A line of JSON for each request, and the count of requests by client and status."""

import os
import select
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

import orjson

from loadbay.api.traffic import NO_MODEL
from loadbay.frontends.server.http_request import HttpRequest
from loadbay.frontends.server.log_files import append, warn_once

_FLUSH_SECONDS, _LAST_FLUSH_SECONDS = 0.2, 2
_MOST_UNWRITTEN = 50_000
_MOST_PATH_CHARACTERS = 500
_JSON_OPTIONS = orjson.OPT_UTC_Z | orjson.OPT_APPEND_NEWLINE


class AccessLog:
    def __init__(self, write: Callable[[list[bytes]], None] | None = None) -> None:
        """Without `write` it only counts."""
        self.counts = Counter[tuple[str | None, int]]()
        self._write, self._unwritten = write, deque[bytes]()

    def record(self, request: HttpRequest, status: int, size: int) -> None:
        """`size` is that of the answer's body. Only a request's first outcome counts."""
        if request.is_recorded:
            return
        request.is_recorded = True
        self.counts[request.client, status] += 1
        if not self._write:
            return
        if len(self._unwritten) >= _MOST_UNWRITTEN:
            warn_once("loadbay: lines of the access log are being lost, since it is written too slowly")
            return
        line = {
            "time": datetime.now(timezone.utc),
            "request_id": request.request_id,
            "client": request.client,
            "method": request.method or None,
            "path": f"/{'/'.join(request.path)}"[:_MOST_PATH_CHARACTERS] if request.method else None,
            "model": None if request.model == NO_MODEL else request.model,
            "status": status,
            "seconds": round(time.monotonic() - request.arrived, 6),
            "bytes": size,
        }
        self._unwritten.append(orjson.dumps(line, option=_JSON_OPTIONS))

    def flush(self) -> None:
        if self._write and self._unwritten:
            self._write([self._unwritten.popleft() for _ in range(len(self._unwritten))])


@contextmanager
def open_access_log(folder: Path | None) -> Iterator[AccessLog]:
    """`-` is the standard output, and None only counts. A thread writes, so no request waits for a disk."""
    if not folder:
        yield AccessLog()
        return
    to_file = partial(_to_file, (folder / "access.log").absolute())
    access_log, has_ended = AccessLog(_to_output if str(folder) == "-" else to_file), threading.Event()

    def keep_flushing() -> None:
        while not has_ended.wait(_FLUSH_SECONDS):
            access_log.flush()
        access_log.flush()

    writer = threading.Thread(target=keep_flushing, name="access-log", daemon=True)
    writer.start()
    try:
        yield access_log
    finally:
        has_ended.set()
        writer.join(_LAST_FLUSH_SECONDS)


def _to_file(file: Path, lines: list[bytes]) -> None:
    append(file, b"".join(lines))


def _to_output(lines: list[bytes]) -> None:
    """The workers write there too, and a pipe keeps only a short write whole."""
    pieces = [b""]
    for line in lines:
        if len(pieces[-1]) + len(line) > select.PIPE_BUF:
            pieces.append(b"")
        pieces[-1] += line
    try:
        for piece in pieces:
            rest = piece
            while rest:
                rest = rest[os.write(1, rest) :]
    except OSError as error:
        warn_once(f"loadbay: lines of the access log are being lost: {error.strerror}")
