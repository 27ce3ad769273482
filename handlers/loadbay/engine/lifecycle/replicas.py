"""The loaded copies of one revision. A model in the worker has one, and an isolated one may have several."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, Protocol

from loadbay.engine.lifecycle.peers import PeerModels

if TYPE_CHECKING:
    import torch

    from loadbay.config import ModelSpec
    from loadbay.engine.runtime.batch import Deliver, SendPart
    from loadbay.failures import Failure, Stage
    from loadbay.model import Model, Request
    from loadbay.models.tasks.text_generation import TextGeneration


_SURPLUS_POLL_SECONDS = 0.1


class Instance(Protocol):
    """A loaded model, in the worker or in a child process."""

    spec: ModelSpec
    device: torch.device
    model: Model
    peers: Mapping[str, Model]
    bytes: int
    holds: Mapping[torch.device, int]
    """The bytes of its tensors on each device."""
    warnings: Sequence[Failure]
    pid: int
    takes_one_at_a_time: bool

    @property
    def generator(self) -> TextGeneration | None: ...

    def run_batch(
        self, requests: Sequence[Request], deliver: Deliver, send_part: SendPart, threads: int
    ) -> float:
        """Gives the CPU seconds that it took in other processes."""

    def facts(self) -> dict[str, Any]: ...
    def move_to_copy(self, path: str) -> None: ...
    def close(self) -> None: ...


OnStage = Callable[["Stage"], None]
LoadReplica = Callable[[int, OnStage, float], Instance]
"""Takes the replica's number, a listener for its stages, and the time by which it must be ready."""


class Replica:
    def __init__(self, instance: Instance) -> None:
        self.instance = instance
        self.is_lost = False
        """Its process has died, or a call has timed out inside it and may never return."""
        self.is_surplus = False
        """The model has shrunk, so it finishes its calls and takes no more."""
        # A language model's scheduler serves several threads at once.
        is_shared = instance.generator and not instance.spec.class_
        self.call_lock = None if is_shared else threading.RLock()

    def begin(self) -> Instance:
        """Begin a call on this replica. A pipeline chooses anew among the members of its splits."""
        if isinstance(self.instance.peers, PeerModels):
            self.instance.peers.choose()
        return self.instance


class Replicas:
    """Each call takes a free replica, and they take turns."""

    def __init__(self, wanted: int, load: LoadReplica, held: ExitStack | None = None) -> None:
        """`held` is closed after the replicas."""
        self.wanted, self._load, self._held = wanted, load, held or ExitStack()
        self._by_number: dict[int, Replica] = {}
        """It is replaced and never changed, since other threads iterate over it."""
        self._kept_open: dict[object, Replica] = {}
        self._turn = 0
        self._changed = threading.Condition()

    @property
    def running(self) -> list[Replica]:
        return [one for one in self._by_number.values() if not (one.is_lost or one.is_surplus)]

    @property
    def first(self) -> Instance:
        """A running replica, or else a lost one."""
        return (self.running or list(self._by_number.values()))[0].instance

    @property
    def holds(self) -> Counter[torch.device]:
        return sum((Counter(replica.instance.holds) for replica in self.running), Counter())

    def load_missing(self, on_stage: OnStage, deadline: float, count: int | None = None) -> None:
        """The first loads alone, so that the others find its downloads and its tuning in the cache."""
        others = [number for number in range(count or self.wanted) if not self._is_running(number)]
        if others and not self.running:
            self._add(others.pop(0), on_stage, deadline)
        if others:
            with ThreadPoolExecutor(len(others), "loadbay-replica") as threads:
                loads = [threads.submit(copy_context().run, self._add, n, on_stage, deadline) for n in others]
            for load in loads:
                load.result()

    def retire_surplus(self) -> None:
        """The replicas beyond `wanted` take no more calls."""
        with self._changed:
            for number, replica in self._by_number.items():
                replica.is_surplus = number >= self.wanted

    def close_surplus(self, stopping: threading.Event) -> None:
        """Each is closed once it has finished its calls, or at once if the worker is stopping."""
        for number, replica in self._by_number.items():
            if replica.is_surplus:
                with self._changed:
                    while not (replica.is_lost or stopping.is_set() or self._take_unused(replica)):
                        self._changed.wait(_SURPLUS_POLL_SECONDS)
                    self._by_number = {n: one for n, one in self._by_number.items() if n != number}
                replica.instance.close()

    def keep_open(self, replica: Replica, holder: object) -> None:
        """For work that spans several calls. Should it become surplus, it stays open until `let_close`."""
        self._kept_open[holder] = replica

    def keep_one_open(self, turn: int, holder: object) -> Replica | None:
        """None if no replica is running."""
        with self._changed:
            if running := self.running:
                self.keep_open(running[turn % len(running)], holder)
            return self._kept_open.get(holder)

    def let_close(self, holder: object) -> None:
        self._kept_open.pop(holder, None)

    def take(self, seconds: float, wanted: Replica | None = None) -> Replica | None:
        """Any replica, or `wanted` unless that is lost. None if it is still busy, or all are lost."""
        with self._changed:
            replica = self._take_free(wanted)
            if not replica and seconds and self.running:
                self._changed.wait(seconds)
                replica = self._take_free(wanted)
            return replica

    def give_back(self, replica: Replica) -> None:
        if replica.call_lock:
            with self._changed:
                replica.call_lock.release()
                self._changed.notify_all()

    def lose(self, instance: Instance) -> bool:
        """Mark the replica as lost. False if it is none of these, or was lost already."""
        lost = [replica for replica in self.running if replica.instance is instance]
        for replica in lost:
            replica.is_lost = True
        return bool(lost)

    def move_to_copy(self, path: str) -> None:
        for replica in self.running:
            replica.instance.move_to_copy(path)

    def close(self) -> None:
        replicas, self._by_number = self._by_number, {}
        with self._held as closing:
            for replica in replicas.values():
                closing.callback(_close, replica)
        del self._load  # It holds the model's peers.

    def _take_unused(self, replica: Replica) -> bool:
        return replica not in list(self._kept_open.values()) and _try_lock(replica)

    def _is_running(self, number: int) -> bool:
        return number in self._by_number and not self._by_number[number].is_lost

    def _add(self, number: int, on_stage: OnStage, deadline: float) -> None:
        if lost := self._by_number.get(number):
            lost.instance.close()
        replica = Replica(self._load(number, on_stage, deadline))
        with self._changed:
            self._by_number = {**self._by_number, number: replica}
            self._changed.notify_all()

    def _take_free(self, wanted: Replica | None) -> Replica | None:
        if wanted and not wanted.is_lost and wanted in self._by_number.values():
            return wanted if _try_lock(wanted) else None
        running = self.running
        for _ in running:
            self._turn = (self._turn + 1) % len(running)
            if _try_lock(running[self._turn]):
                return running[self._turn]
        return None


def _try_lock(replica: Replica) -> bool:
    return not replica.call_lock or replica.call_lock.acquire(blocking=False)


def load_replicas(
    wanted: int, load: LoadReplica, on_stage: OnStage, deadline: float, held: ExitStack | None = None
) -> Replicas:
    """Load every replica. If one fails, the others are closed."""
    with ExitStack() as on_failure:
        replicas = Replicas(wanted, load, held)
        on_failure.callback(replicas.close)
        replicas.load_missing(on_stage, deadline)
        on_failure.pop_all()
    return replicas


def _close(replica: Replica) -> None:
    """A call that has just ended may still refer to the replica, but must not keep its model in memory."""
    instance = replica.instance
    del replica.instance
    instance.close()
