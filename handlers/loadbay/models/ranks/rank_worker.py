"""The loop of a follower: a rank other than 0. It sees no request, and makes the calls that rank 0 sends."""

import pickle
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from contextlib import AbstractContextManager, suppress
from contextvars import copy_context
from multiprocessing.connection import Connection

import torch

from loadbay.config import ModelSpec
from loadbay.host.telemetry.progress import on_progress
from loadbay.host.telemetry.tags import subject
from loadbay.host.telemetry.trace import stage
from loadbay.models.ranks.rank_calls import END_OF_LOAD, RankState, Reply, reply_of
from loadbay.models.ranks.rank_group import RankGroup

Guard = Callable[[ModelSpec], AbstractContextManager[Callable[[], None]]]
"""Records that a model is loading, and gives a heartbeat to call meanwhile. Loads may overlap."""

_HEARTBEAT_SECONDS = 0.1
_GRACE_SECONDS = 1

# Unpickling a call imports its libraries, and some of those cannot be imported by two threads at once.
_unpickling = threading.Lock()


def follow(group: RankGroup, guard: Guard, reclaim: Callable[[], None]) -> None:
    """Serve rank 0 for as long as the process lives, with a thread for each model."""

    def serve(connection: Connection) -> None:
        with connection, suppress(EOFError, OSError):  # Rank 0 closes it to drop the model.
            _ModelWorker(group, connection).run(guard)
        reclaim()

    for connection in group.accept_connections():
        threading.Thread(target=serve, args=[connection], name="loadbay-follower", daemon=True).start()


class _ModelWorker:
    """One model on this rank. Its methods raise `EOFError` once rank 0 has dropped the model."""

    def __init__(self, group: RankGroup, connection: Connection) -> None:
        self._rank, self._connection = group.rank, connection
        self._spec, kind = connection.recv()
        device = torch.device(kind, group.rank) if kind == "cuda" else torch.device(kind)
        self._state = RankState(group, device)
        self._deadline = time.monotonic() + self._spec.load_timeout + _GRACE_SECONDS

    def run(self, guard: Guard) -> None:
        subject.set(self._spec.name)
        with stage("load"), guard(self._spec) as heartbeat:
            while (message := self._next_message(heartbeat)) != END_OF_LOAD:
                self._connection.send(self._call_in_background(message, heartbeat))
        self._connection.send(Reply())
        while True:
            function, arguments = self._connection.recv()
            self._connection.send(reply_of(self._rank, function, self._state, *arguments))

    def _next_message(self, heartbeat: Callable[[], None]) -> bytes:
        while not self._connection.poll(_HEARTBEAT_SECONDS):
            heartbeat()
            self._stop_if_late()
        return self._connection.recv_bytes()

    def _call_in_background(self, message: bytes, heartbeat: Callable[[], None]) -> Reply:
        """On a thread that is left behind if rank 0 gives up, so that a load that hangs costs no restart."""
        reply: futures.Future[Reply] = futures.Future()

        def work() -> None:
            on_progress.set(self._stop_if_dropped)
            reply.set_result(reply_of(self._rank, self._call, message))

        name = f"loadbay-{self._spec.name}"
        threading.Thread(target=copy_context().run, args=[work], name=name, daemon=True).start()
        while not futures.wait([reply], _HEARTBEAT_SECONDS).done:
            heartbeat()
            self._stop_if_late()
            if self._connection.poll():  # Rank 0 sends nothing during a call, so it has closed the socket.
                raise EOFError
        return reply.result()

    def _call(self, message: bytes) -> object:
        with _unpickling:
            function, arguments = pickle.loads(message)
        return function(self._state, *arguments)

    def _stop_if_late(self) -> None:
        if time.monotonic() > self._deadline:  # Rank 0 has timed out, and is too stuck to close the socket.
            raise EOFError

    def _stop_if_dropped(self, progress: Mapping[str, int | None]) -> None:
        if self._connection.closed:
            raise EOFError("Rank 0 has given up this load.")
