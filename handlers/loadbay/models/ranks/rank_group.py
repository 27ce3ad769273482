"""The ranks of one worker, and the sockets between them.

Each load of a model has a socket of its own to each other rank. So a late reply is never taken for another
model's, and closing the socket drops the model on that rank.
"""

import ctypes
import logging
import os
import signal
import socket
import struct
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextvars import copy_context
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import ClassVar, NoReturn, TypeVar

log = logging.getLogger("loadbay")

T = TypeVar("T")

POLL_SECONDS = 0.2
"""A loading thread waits in parts of this length, since its timeout reaches it only while it runs Python."""

_PR_SET_PDEATHSIG = 1
_CREDENTIALS = struct.Struct("3i")


@dataclass(frozen=True)
class Place:
    """One rank among those that a model is split over."""

    rank: int
    ranks: int

    def part_of(self, count: int) -> slice:
        return slice(count * self.rank // self.ranks, count * (self.rank + 1) // self.ranks)


@dataclass
class RankGroup:
    name: str = ""
    rank: int = 0
    size: int = 1
    step_timeout: float = 120
    """How long the ranks may take over anything that they do together."""
    store: object = None
    """Rank 0 keeps the process group's store open."""
    _collectives: futures.ThreadPoolExecutor = field(
        default_factory=lambda: futures.ThreadPoolExecutor(1, "loadbay-ranks")
    )
    _busy_since: float | None = None

    current: ClassVar["RankGroup"]

    @classmethod
    def from_torchrun(cls) -> "RankGroup":
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return cls()
        name = f"{os.getppid()}-{os.environ['MASTER_PORT']}"
        return cls(name, int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))

    def join(self) -> None:
        """Make this the process's group, and die with the parent: TorchServe kills only torchrun."""
        RankGroup.current = self
        if self.name:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def connect(self, rank: int) -> Connection:
        """A new socket to another rank, which may still be starting."""
        while True:
            with socket.socket(socket.AF_UNIX) as peer:
                if peer.connect_ex(self._address(rank)) == 0 and _is_same_user(peer):
                    return Connection(peer.detach())
            time.sleep(0.05)

    def accept_connections(self) -> Iterator[Connection]:
        """Each socket that rank 0 opens to this rank."""
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._address(self.rank))
            listener.listen()
            while True:
                with listener.accept()[0] as peer:
                    if _is_same_user(peer):
                        yield Connection(peer.detach())

    def run_collective(self, work: Callable[[], T]) -> T:
        """Run work that has collectives in it, one job at a time, on a thread that no timeout interrupts."""
        job = self._collectives.submit(copy_context().run, self._run_timed, work)
        while not futures.wait([job], POLL_SECONDS).done:
            # The running job is timed, whoever sent it, so waiting behind other models' steps is no fault.
            since = self._busy_since
            if since is not None and time.monotonic() - since > self.step_timeout:
                exit_all_ranks(f"the ranks did not finish a step in {self.step_timeout:g} s")
        return job.result()

    def _run_timed(self, work: Callable[[], T]) -> T:
        self._busy_since = time.monotonic()
        try:
            return work()
        finally:
            self._busy_since = None

    def _address(self, rank: int) -> str:
        return f"\0loadbay-{self.name}-{rank}"  # in Linux's abstract namespace, which leaves no file


RankGroup.current = RankGroup()


def exit_all_ranks(reason: str) -> NoReturn:
    """Exit without a reply, after which the frontend would send the next request to ranks that are ending."""
    log.error("loadbay: %s, so the worker restarts", reason)
    os._exit(1)


def exit_after_death_of(rank: int) -> NoReturn:
    """End as torchrun would end this rank, so that the crash journal blames only the one that died."""
    log.error("loadbay: rank %d has died, so the worker restarts", rank)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(1)  # Another thread may be the one that takes the signal.
    os._exit(1)


def _is_same_user(peer: socket.socket) -> bool:
    """Messages are pickled, and an abstract socket has no file mode to keep other users out."""
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return bool(user == os.geteuid())
