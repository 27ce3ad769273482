"""Ends a server's processes once whoever started it says so, or has been killed.

This file is run as a script, with the server's process id and its temp folder. It waits on standard input.
"""

import os
import shutil
import signal
import sys
from contextlib import suppress

import psutil

_STOP_SECONDS = 3


def reap(server: int) -> None:
    """`server` leads its process group."""
    launcher, descendants = None, []
    with suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(server)
    os.read(sys.stdin.fileno(), 1)
    # The process group holds workers that outlived the JVM; the tree holds ranks that left the group.
    with suppress(psutil.NoSuchProcess):
        descendants = launcher.children(recursive=True) if launcher else []
    _signal(server, descendants, signal.SIGTERM)
    psutil.wait_procs(descendants, timeout=_STOP_SECONDS)
    _signal(server, descendants, signal.SIGKILL)


def _signal(group: int, descendants: list[psutil.Process], number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


if __name__ == "__main__":
    reap(int(sys.argv[1]))
    shutil.rmtree(sys.argv[2], ignore_errors=True)
