"""Starts this process's fork servers when they are needed, and asks them for children."""

import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

import loadbay
from loadbay.host.gpus import has_gpus
from loadbay.host.processes import fork_server
from loadbay.host.processes.lineage import own_tags, tags_for_child

# Libraries that take seconds and hundreds of MiB to import, with the modules that do. A library reads the
# environment as it is imported, so a model that has not asked for one never gets a server that has it.
_LARGE_LIBRARIES = {
    "torchvision": ["torchvision"],
    "transformers": [
        "transformers.modeling_utils",
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.tokenization_auto",
    ],
}
_RESTART_SECONDS = 1
_PATH = list(sys.path)
# It runs this very loadbay, whichever one the interpreter would find.
_PROGRAM = """
import importlib.util, socket, sys
_, package, requests, first_tag, last_tag, has_own_packages, *path = sys.argv
sys.argv[1:], sys.path[:] = [], (sys.path[1:] if has_own_packages else []) + path
spec = importlib.util.spec_from_file_location("loadbay", package)
sys.modules["loadbay"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["loadbay"])
from loadbay.host.processes.fork_server import serve
serve(socket.socket(fileno=int(requests)), range(int(first_tag), int(last_tag)))
"""


@dataclass(frozen=True)
class Launch:
    """What a new process starts with. By default, that is what this one has now."""

    variables: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    path: Sequence[str] = field(default_factory=lambda: list(sys.path))
    folder: str = field(default_factory=os.getcwd)
    python: Path | None = None
    """The interpreter of an environment with packages of its own. They come before `path`."""
    modules: Sequence[str] = ()
    """The modules of loadbay that the process will run."""
    libraries: Sequence[str] = ()
    """Top-level modules that it will import before it does anything else."""


_Key = tuple[Path | None, tuple[str, ...]]
"""A server's interpreter, and the large libraries that it has imported."""
_PLAIN: _Key = (None, ())


@dataclass
class _Server:
    connection: socket.socket
    watcher: threading.Thread
    last_used: float = field(default_factory=time.monotonic)


class Launcher:
    def __init__(self) -> None:
        self._servers: dict[_Key, _Server] = {}
        self._children: dict[int, _Key] = {}
        self._lock = threading.RLock()

    def split_off_server(self) -> None:
        """Make a copy of this process the fork server, which spares it the time and memory of its imports.

        This process must not have started a thread, run a model or a user's code, or touched CUDA.
        """
        fork_server.import_all()
        sys.stdout.flush()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            pid = fork_server.fork(partial(fork_server.serve, theirs, own_tags()[1:]))
        self._keep(_PLAIN, Launch(), ours, partial(os.waitpid, pid, 0))

    def start_server(self, launch: Launch) -> None:
        """Start the plain fork server ahead of its first use."""
        with self._lock:
            self._connection(_PLAIN, launch)

    def new_child(self, launch: Launch, descriptors: Sequence[int]) -> int:
        """Ask for a child. Gives its number, for `tags_for_child` and `child_has_ended`."""
        libraries = sorted(_LARGE_LIBRARIES.keys() & launch.libraries)
        if libraries and has_gpus():
            libraries = []  # Their imports ask CUDA about the GPUs.
        key = (launch.python, tuple(libraries))
        with self._lock:
            number = next(number for number in count(1) if number not in self._children)
            request = (fork_server.NEW_CHILD, launch.modules, tags_for_child(number))
            _send(self._connection(key, launch), request, descriptors)
            self._children[number] = key
        return number

    def child_has_ended(self, number: int) -> None:
        with self._lock:
            if server := self._servers.get(self._children.pop(number)):
                server.last_used = time.monotonic()

    def stop_idle_servers(self, seconds: float = 0, *, keep_plain: Callable[[], bool] = bool) -> None:
        """Stop each server that has had no child for this long."""
        with self._lock:
            idle = {key for key, one in self._servers.items() if one.last_used + seconds <= time.monotonic()}
            idle -= set(self._children.values())
            if _PLAIN in idle and keep_plain():
                self._servers[_PLAIN].last_used = time.monotonic()
                idle.remove(_PLAIN)
            stopped = [self._servers.pop(key) for key in idle]
            for server in stopped:
                _send(server.connection, (fork_server.STOP, (), None))
        for server in stopped:
            server.watcher.join()

    def _connection(self, key: _Key, launch: Launch) -> socket.socket:
        if key in self._servers and _is_open(self._servers[key].connection):
            return self._servers[key].connection
        python, libraries = key
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            if libraries:
                modules = [module for library in libraries for module in _LARGE_LIBRARIES[library]]
                request = (fork_server.NEW_SERVER, modules, None)
                _send(self._connection((python, ()), launch), request, [theirs.fileno()])
                self._keep(key, launch, ours, lambda: None)
            else:
                self._keep(key, launch, ours, _new_interpreter(python, launch, theirs.fileno()).wait)
        return ours

    def _keep(self, key: _Key, launch: Launch, connection: socket.socket, reap: Callable[[], object]) -> None:
        arguments = [key, launch, connection, reap]
        watcher = threading.Thread(target=self._watch, args=arguments, name="loadbay-forks", daemon=True)
        self._servers[key] = _Server(connection, watcher)
        watcher.start()

    def _watch(
        self, key: _Key, launch: Launch, connection: socket.socket, reap: Callable[[], object]
    ) -> None:
        """A dead server is replaced while it has children, since it must end them if this process dies."""
        with suppress(OSError):
            connection.recv(1)
        with suppress(ChildProcessError):
            reap()
        with self._lock:
            connection.close()
            if key not in self._children.values():
                return
        time.sleep(_RESTART_SECONDS)
        with self._lock, suppress(OSError):
            if key in self._children.values():
                self._connection(key, launch)


def _new_interpreter(python: Path | None, launch: Launch, requests: int) -> subprocess.Popen[bytes]:
    tags = own_tags()[1:]
    arguments = [loadbay.__file__, requests, tags.start, tags.stop, python or "", *_PATH]
    return subprocess.Popen(
        [python or sys.executable, "-c", _PROGRAM, *map(str, arguments)],
        env={name: value for name, value in launch.variables.items() if name != "PYTHONPATH"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[requests],
    )


def _send(server: socket.socket, request: object, descriptors: Sequence[int] = ()) -> None:
    """If the server has died, the descriptors' other ends see them close."""
    with suppress(OSError):
        socket.send_fds(server, [pickle.dumps(request)], descriptors)


def _is_open(server: socket.socket) -> bool:
    """A server never writes, so anything to read is its end."""
    try:
        server.recv(1, socket.MSG_DONTWAIT)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


launcher = Launcher()
