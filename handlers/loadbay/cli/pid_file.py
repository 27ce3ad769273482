"""The file by which `loadbay serve --stop` finds the server. It is not TorchServe's own.

The server holds a lock on it for as long as it lives, so a pid in an unlocked file is never signalled.
"""

import fcntl
import os
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from loadbay.cli.display import out
from loadbay.cli.programs import ToolError
from loadbay.host.state_dir import make_private

_STOP_SECONDS, _KILL_SECONDS = 60, 15


def claim() -> IO[bytes]:
    """The lock passes to a forked child, and lasts until every holder has closed the file."""
    file = _open()
    if not _lock(file):
        file.close()
        raise ToolError(
            "A server is already running. Stop it with `loadbay serve --stop`, or set another TMPDIR."
        )
    file.truncate(0)
    return file


def note_own_pid(file: IO[bytes]) -> None:
    file.write(b"%d\n" % os.getpid())


def stop_server() -> None:
    with _open() as file:
        if _lock(file):
            out.print("The model server is not currently running.")
            return
        while not (noted := os.pread(file.fileno(), 20, 0)).endswith(b"\n"):  # It has only just started.
            if _has_ended(file, 0.1):
                return
        # The second signal gives up the requests in hand.
        for seconds in (_STOP_SECONDS, _KILL_SECONDS):
            with suppress(ProcessLookupError):
                os.kill(int(noted), signal.SIGTERM)
            if _has_ended(file, seconds):
                out.print("The model server has stopped.")
                return
        raise ToolError(f"The server, with the pid {int(noted)}, has not stopped.")


def _has_ended(file: IO[bytes], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not _lock(file):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _open() -> IO[bytes]:
    folder = make_private(Path(tempfile.gettempdir(), f"loadbay-{os.getuid()}"), "server")
    return (folder / "server.pid").open("a+b", buffering=0)


def _lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
