"""A process from a fork server, as the one that started it sees it."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import psutil

from loadbay.failures import Failure, Kind, LoadError
from loadbay.host.processes import child
from loadbay.host.processes.channel import Channel, wait_readable
from loadbay.host.processes.fork_server import NUMBER
from loadbay.host.processes.launcher import Launch, launcher
from loadbay.host.processes.lineage import kill_tagged, tags_for_child
from loadbay.host.processes.output import Output
from loadbay.host.telemetry.tags import RequestTag, about, current_requests

T = TypeVar("T")

_ORPHAN_POLL_SECONDS = 0.05
NO_PROCESS = Failure(
    Kind.CRASHED,
    "No process could be started for it.",
    stage="load",
    hint="Check the limits on processes, open files and memory, and that `python -c 'import torch'` works.",
    retryable=True,
)


class Process:
    """Close it, or use it as a context manager. That kills it, with all that it has started."""

    def __init__(self, name: str, deadline: float | None = None, *, is_logged: bool = True) -> None:
        self.name, self._is_logged = name, is_logged
        self.deadline = deadline
        """A time of `time.monotonic`. Past it, `start` and `call` raise `TimeoutError`."""
        self.callbacks: dict[str, Callable[..., Any]] = {}
        """What the process may call with `ask_parent`."""
        self.on_exit: Callable[[], None] = lambda: None
        self.pid = 0
        self.cpu_seconds = 0.0
        """The main thread's CPU time, in the calls that have returned."""
        self._status: int | None = None
        self._requests: Sequence[RequestTag] = ()
        """Those that the call in progress is for."""
        self._has_ended = threading.Event()
        self._resources = ExitStack()

    def start(self, launch: Launch) -> None:
        # The fork server may have died with the first request unread.
        if not self._fork(launch) and not self._fork(launch):
            raise LoadError(NO_PROCESS)
        self.callbacks["output"] = self.output.text
        self._in_thread("callbacks", self._callbacks.serve, self._call_back)
        self.call(child.set_up, self.name, launch.variables, launch.folder, launch.path, bool(launch.python))

    def call(self, function: Callable[..., T] | str, *arguments: Any) -> T:
        """Run an importable function in the process. Raises what it raised, or `EOFError` for a death.

        A function that this process should not import can be given as `module:name`.
        """
        result: T
        if requests := current_requests.get():
            self._work_for(requests)
        try:
            result, cpu_seconds = self._calls.call(function, *arguments, deadline=self.deadline)
        finally:
            if requests:
                self._work_for(())
        self.cpu_seconds += cpu_seconds
        return result

    def ending(self) -> tuple[int | None, str]:
        """For a process that has hung up: its exit status if that is known, and the end of its output."""
        if not self._has_ended.wait(1):
            self.kill()
            self._has_ended.wait(1)
        return self._status, self.output.text()

    def stack(self) -> str:
        """faulthandler writes it, even while native code holds the GIL."""
        if not self._is_running:
            return ""
        self.output.forget()
        self._signal(signal.SIGUSR1)
        deadline = time.monotonic() + 0.2
        while "most recent call first" not in self.output.text() and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.01)
        return self.output.text().rstrip()

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def close(self) -> None:
        self.on_exit = lambda: None
        self._resources.close()
        self.callbacks.clear()

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _is_running(self) -> bool:
        return bool(self.pid) and not self._has_ended.is_set()

    def _signal(self, number: signal.Signals) -> None:
        if self._is_running:
            with suppress(OSError):
                os.kill(self.pid, number)

    def _fork(self, launch: Launch) -> bool:
        with ExitStack() as ours:
            with ExitStack() as theirs:
                pairs = [socket.socketpair() for _ in range(3)]
                status, calls, callbacks = (ours.enter_context(pair[0]) for pair in pairs)
                descriptors = [theirs.enter_context(pair[1]).fileno() for pair in pairs]
                output, their_output = os.pipe()
                theirs.callback(os.close, their_output)
                self.output = Output(self.name, output, is_logged=self._is_logged)
                self._in_thread("output", self.output.relay)
                number = launcher.new_child(launch, [*descriptors, their_output])
            ours.callback(launcher.child_has_ended, number)
            wait_readable(status, self.deadline)
            pid = _read_number(status)
            if pid is None:
                return False
            self.pid, self._calls, self._callbacks = pid, Channel(calls), Channel(callbacks)
            ours.callback(self._calls.close)
            ours.callback(self._callbacks.close)
            self._in_thread("exit", self._wait_for_exit, status, tags_for_child(number))
            ours.callback(self._has_ended.wait)
            ours.callback(self.kill)
            self._resources = ours.pop_all()
        return True

    def _wait_for_exit(self, status: socket.socket, tags: range) -> None:
        self._status = _read_number(status)
        with suppress(psutil.Error):
            if self._status is None:  # Its fork server has died, and it goes on.
                orphan = psutil.Process(self.pid)
                while orphan.is_running() and orphan.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(_ORPHAN_POLL_SECONDS)
        with suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)
        kill_tagged(tags)
        requests = self._requests  # Their call ends with the next line.
        self._calls.hang_up()
        self._callbacks.hang_up()
        self._has_ended.set()
        with about(self.name, requests):
            self.on_exit()

    def _work_for(self, requests: Sequence[RequestTag]) -> None:
        self._requests = requests
        self.output.attribute_to(requests)

    def _call_back(self, name: str, *arguments: Any) -> Any:
        with about(self.name, self._requests):
            return self.callbacks[name](*arguments)

    def _in_thread(self, job: str, target: Callable[..., None], *arguments: Any) -> None:
        threading.Thread(
            target=target, args=arguments, name=f"loadbay-{self.name}-{job}", daemon=True
        ).start()


def _read_number(status: socket.socket) -> int | None:
    with suppress(OSError):
        if data := status.recv(NUMBER.size):
            return int(NUMBER.unpack(data)[0])
    return None
