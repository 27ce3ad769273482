"""A process that only imports and forks, so that its children start in milliseconds and share its memory.

CUDA and OpenMP's threads do not survive a fork. So nothing here asks torch about a GPU, or runs an operator.
"""

import gc
import os
import pickle
import select
import signal
import socket
import stat
import struct
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from loadbay.host.processes import child
from loadbay.host.processes.lineage import kill_tagged

NUMBER = struct.Struct("i")
"""What the server writes to a child's status socket: first its pid, and later its exit status."""
NEW_CHILD, NEW_SERVER, STOP = "child", "server", "stop"

# TorchServe's BaseHandler imports ONNX Runtime wherever it is installed. Importing BaseHandler touches CUDA.
_ALWAYS_IMPORTED = ("torch", "onnxruntime")
_MOST_REQUEST_BYTES, _MOST_DESCRIPTORS = 1 << 16, 4


def import_all(modules: Iterable[str] = _ALWAYS_IMPORTED) -> None:
    """A module that fails here fails again in the child that needs it, where the error is reported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Its official builds report to Microsoft.
    for module in modules:
        with suppress(Exception):
            import_module(module)


def serve(requests: socket.socket, tags: range) -> NoReturn:
    """When `requests` closes, whoever started this server has died. It then kills all that have `tags`."""
    os.setsid()
    _drop_connections(keep=requests.fileno())
    Path("/proc/self/comm").write_text("loadbay-forks")
    for name in ("multi_handler", "loadbay.handler"):  # A worker makes its copy while it imports these.
        sys.modules.pop(name, None)
    import_all()
    _Server(requests, tags).run()


def fork(main: Callable[[], object]) -> int:
    """The new process never returns into its parent's code."""
    if pid := os.fork():
        return pid
    try:
        main()
    finally:
        os._exit(1)


class _Server:
    def __init__(self, requests: socket.socket, tags: range) -> None:
        self._requests, self._tags = requests, tags
        self._status_sockets: dict[int, int] = {}
        self._exits, self._on_exit = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def run(self) -> NoReturn:
        signal.set_wakeup_fd(self._on_exit, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        events = select.poll()
        events.register(self._requests, select.POLLIN)
        events.register(self._exits, select.POLLIN)
        while True:
            for descriptor, _ in events.poll():
                if descriptor == self._exits:
                    self._report_exits()
                else:
                    self._take_request()

    def _take_request(self) -> None:
        message, descriptors, _, _ = socket.recv_fds(self._requests, _MOST_REQUEST_BYTES, _MOST_DESCRIPTORS)
        if not message:
            kill_tagged(self._tags)
            os._exit(0)
        kind, modules, tags = pickle.loads(message)
        if kind == STOP:
            os._exit(0)
        with suppress(OSError):  # No more processes or descriptors. The caller sees its socket close.
            if kind == NEW_SERVER:
                fork(partial(self._become_server, descriptors[0], modules))
            else:
                self._start_child(descriptors, modules, tags)
        for descriptor in descriptors:
            os.close(descriptor)

    def _start_child(self, descriptors: list[int], modules: list[str], tags: range) -> None:
        import_all(modules)
        gc.freeze()  # A collection in the child would write to every shared page.
        pid = fork(partial(self._become_child, tags, *descriptors))
        self._status_sockets[pid] = os.dup(descriptors[0])
        os.write(descriptors[0], NUMBER.pack(pid))

    def _report_exits(self) -> None:
        os.read(self._exits, 4096)
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                if descriptor := self._status_sockets.pop(pid, None):
                    with suppress(OSError):
                        os.write(descriptor, NUMBER.pack(os.waitstatus_to_exitcode(status)))
                    os.close(descriptor)

    def _become_child(self, tags: range, status: int, calls: int, callbacks: int, output: int) -> None:
        self._leave()
        os.close(status)
        child.main(tags, calls, callbacks, output)

    def _become_server(self, requests: int, modules: list[str]) -> None:
        self._leave()
        import_all(modules)
        serve(socket.socket(fileno=requests), self._tags)

    def _leave(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._requests.close()
        for descriptor in (self._exits, self._on_exit, *self._status_sockets.values()):
            os.close(descriptor)


def _drop_connections(keep: int) -> None:
    """A copy of the worker's socket would hide its death. The numbers stay taken, as objects hold them."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with suppress(OSError):
            mode = os.fstat(descriptor).st_mode
            if descriptor != keep and (descriptor < 3 or stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode)):
                os.dup2(null, descriptor, inheritable=descriptor < 3)
    os.close(null)
