"""One worker as the frontend sees it: a process for each rank, and the socket to rank 0."""

import asyncio
import mmap
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import IO, Any, cast

from loadbay.frontends.server.messages import RUNNING_BYTES, Cancel, Listing, Run, Start, frame, take_frames

# With the frontend's own path, so that no module in the served folder hides one of loadbay's imports.
_PROGRAM = """
import sys
_, descriptor, running, *sys.path[:] = sys.argv
del sys.argv[1:]
from loadbay.host.start_up import without_collections
with without_collections():
    from loadbay.frontends.server.worker_main import main
main(int(descriptor), int(running))
"""
_EXIT_SECONDS = 4
# With larger frames, the frontend and the worker take turns where they could both be at work.
_FRAME_MESSAGES = 4


class WorkerProcess(asyncio.Protocol):
    def __init__(self, start: Start, on_message: Callable[["WorkerProcess", Any], None]) -> None:
        self.start, self._on_message = start, on_message
        self.listing: Listing | None = None
        """It is set while the worker takes calls."""
        self.is_retiring, self.calls, self.edits_applied = False, 0, 0
        self._loop = asyncio.get_running_loop()
        self._first_exit: asyncio.Future[int] = self._loop.create_future()
        self._has_hung_up = asyncio.Event()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._sockets: list[socket.socket] = []
        self._transport: asyncio.WriteTransport | None = None
        self._received = bytearray()
        self._outbox: list[Any] = []
        self._is_paused = False

    @property
    def pid(self) -> int:
        return self._processes[0].pid if self._processes else 0

    @property
    def is_alive(self) -> bool:
        return not self._first_exit.done()

    def spawn(self, variables: Mapping[str, str], log: IO[bytes]) -> None:
        with ExitStack() as inherited:
            memory = os.memfd_create("loadbay-running")
            inherited.callback(os.close, memory)
            os.ftruncate(memory, RUNNING_BYTES)
            self.running = memoryview(mmap.mmap(memory, RUNNING_BYTES)).cast("d")
            for rank in range(self.start.ranks):
                ours, theirs = socket.socketpair()
                self._sockets.append(ours)
                descriptors = [inherited.enter_context(theirs).fileno(), memory]
                path = [os.path.abspath(entry) for entry in sys.path if entry]  # noqa: PTH100
                process = subprocess.Popen(
                    [sys.executable, "-u", "-c", _PROGRAM, *map(str, descriptors), *path],
                    cwd=self.start.served.folder,
                    env={**variables, **_rank_variables(rank, self.start.ranks)},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=descriptors,
                    start_new_session=True,  # Ctrl-C is for the frontend, which first finishes its requests.
                )
                self._processes.append(process)
                threading.Thread(target=self._watch, args=[process], daemon=True).start()
                gpu = rank if self.start.gpu is not None and self.start.ranks > 1 else self.start.gpu
                ours.sendall(frame([self.start._replace(rank=rank, gpu=gpu)]))

    async def run(self) -> int:
        """Until a rank has exited, and all that rank 0 wrote has been read. Gives that rank's status."""
        await self._loop.create_unix_connection(lambda: self, sock=self._sockets[0].dup())
        status = await asyncio.shield(self._first_exit)
        self.listing = None
        self._signal(signal.SIGTERM)  # The crash journal blames no rank that ends so.
        await self._wait_for_exit()
        while select.select(self._sockets[:1], [], [], 0)[0] and not self._has_hung_up.is_set():
            await asyncio.sleep(0.001)
        return status

    async def close(self) -> None:
        """A dead worker's monitor takes a closed socket for a stop on purpose, so it must finish first."""
        self.listing = None
        if self._first_exit.done():
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._has_hung_up.wait(), _EXIT_SECONDS)
        if self._transport:
            self._transport.abort()
        for connection in self._sockets:
            connection.close()
        await self._wait_for_exit()

    def send(self, message: Any) -> None:
        """Messages of one turn of the event loop share a frame."""
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append(message)
        if len(self._outbox) >= _FRAME_MESSAGES:
            self._flush()

    def cancel(self, call_id: str) -> None:
        """A call that has not left yet never does, so a worker that reads nothing costs no memory here."""
        kept = [one for one in self._outbox if not (isinstance(one, Run) and one.call.id == call_id)]
        if len(kept) == len(self._outbox):
            self.send(Cancel(call_id))
        else:
            self._outbox = kept

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self._loop.call_soon(self._flush)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.WriteTransport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        for message in take_frames(self._received):
            self._on_message(self, message)

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = None
        self._has_hung_up.set()

    def _flush(self) -> None:
        if self._is_paused or not self._outbox:
            return
        messages, self._outbox = self._outbox, []
        if self._transport and not self._transport.is_closing():
            self._transport.write(frame(messages))

    def _watch(self, process: subprocess.Popen[bytes]) -> None:
        def note(status: int) -> None:
            if not self._first_exit.done():
                self._first_exit.set_result(status)

        status = process.wait()
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(note, status)

    def _signal(self, number: signal.Signals) -> None:
        for process in self._processes:
            process.send_signal(number)

    async def _wait_for_exit(self) -> None:
        deadline = self._loop.time() + _EXIT_SECONDS
        while any(process.returncode is None for process in self._processes):
            if self._loop.time() > deadline:
                self._signal(signal.SIGKILL)
            await asyncio.sleep(0.01)


def _rank_variables(rank: int, ranks: int) -> dict[str, str]:
    """Those of torchrun's that libraries read."""
    if ranks == 1:
        return {}
    return dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) | dict.fromkeys(
        ["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks)
    )
