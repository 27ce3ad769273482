"""What runs in a forked process: it calls the functions that its parent sends, on its main thread."""

import faulthandler
import logging
import os
import signal
import socket
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from loadbay.host.processes.channel import Channel
from loadbay.host.processes.lineage import tag_this_process

_parent: Channel


def ask_parent(callback: str, *arguments: Any) -> Any:
    """Call one of the `callbacks` of this process's `Process`."""
    return _parent.call(callback, *arguments)


def main(tags: range, calls: int, callbacks: int, output: int) -> None:
    global _parent
    os.setsid()
    tag_this_process(tags)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    os.close(output)
    for descriptor in (calls, callbacks):
        os.set_inheritable(descriptor, False)
    _parent = Channel(socket.socket(fileno=callbacks))
    Channel(socket.socket(fileno=calls)).serve(_Runner().run)
    os._exit(0)  # The model's own threads may never end.


def set_up(
    name: str, variables: Mapping[str, str], folder: str, path: Sequence[str], has_own_packages: bool
) -> None:
    """The first call. Afterwards, the process is as a new interpreter that has imported torch would be."""
    Path("/proc/self/comm").write_bytes(os.fsencode(name))
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    with suppress(OSError):
        os.chdir(folder)
    own_packages = [sysconfig.get_path("purelib")] if has_own_packages else []
    sys.path[:] = [*own_packages, *path]
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    logging.basicConfig(stream=sys.stdout, format="%(message)s", level=logging.INFO, force=True)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    # Python's own generator is seeded again at each fork, but these two are not.
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


class _Runner:
    """When memory runs out, the kernel should kill a child that is at work, and not the larger worker."""

    def __init__(self) -> None:
        self._oom_score, self._usual_score = -1, b""
        with suppress(OSError):
            self._oom_score = os.open("/proc/self/oom_score_adj", os.O_RDWR)
            self._usual_score = os.read(self._oom_score, 16)

    def run(self, function: Callable[..., Any] | str, *arguments: Any) -> tuple[Any, float]:
        """The function's result, and the CPU time that it took."""
        self._set_oom_score(b"1000")
        try:
            started = time.thread_time()
            resolved = resolve_name(function) if isinstance(function, str) else function
            return resolved(*arguments), time.thread_time() - started
        finally:
            self._set_oom_score(self._usual_score)

    def _set_oom_score(self, score: bytes) -> None:
        with suppress(OSError):
            os.pwrite(self._oom_score, score, 0)
