"""Finds the memory for a load, by evicting lazy models if it must."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from loadbay.checks.gpu_room import GpuRoom
from loadbay.checks.shortage import gpu_shortage
from loadbay.config import Config, ModelSpec
from loadbay.engine.lifecycle.ledger import Ledger
from loadbay.engine.lifecycle.revision import Revision
from loadbay.engine.lifecycle.store import ModelStore
from loadbay.engine.runtime.placement import usable_bytes
from loadbay.failures import Failure, LoadError, errors
from loadbay.models.backends.base import Estimate


class NoRoomYet(LoadError):
    """The model will fit once other loads have ended, or waiting requests have been answered."""


@dataclass(frozen=True, eq=False)
class Claim:
    """The memory that one load asks for."""

    spec: ModelSpec
    size: Estimate
    device: torch.device
    peers: Sequence[Revision] = ()
    is_isolated: bool = False
    adds_replicas: bool = False
    """It is for a revision that serves, which must not make way for it."""

    def reservation(self) -> dict[str, int]:
        """What other loads must leave for it. Mapped weights take only page cache."""
        if self.size.device == "cuda":
            return {str(self.device): self.size.bytes, "cpu": self.size.process_bytes}
        private = 0 if self.size.shared else self.size.bytes * self.size.copies
        return {"cpu": self.size.process_bytes + private}


class Admission:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._ledger = Ledger()
        """Every open revision, and every claim."""
        self._claims: set[Claim] = set()
        self._revisions: set[Revision] = set()
        self._ledger_lock = threading.Lock()
        self._one_at_a_time = threading.Lock()

    def admit(self, store: ModelStore, claim: Claim, reserved: Mapping[str, int]) -> list[Revision]:
        """Grant the claim, or raise `LoadError`. Gives the revisions that must close before it loads.

        The model's own old revision, with its pipelines, goes only if nothing else makes enough room.
        """
        with self._one_at_a_time:
            leaving: list[Revision] = []
            if self._shortages(claim, reserved):
                leaving = self._make_room(store, claim, reserved)
            with self._ledger_lock:
                self._ledger.add(claim.size)
                self._claims.add(claim)
        return leaving

    def shortages(self, claim: Claim) -> list[Failure]:
        """Why it does not fit now, with nothing evicted."""
        return self._shortages(claim, {})

    def settle(self, claim: Claim, revision: Revision | None = None) -> None:
        """The load has ended, and `revision` is its result, if it has one."""
        with self._ledger_lock:
            if claim in self._claims:
                self._claims.remove(claim)
                self._ledger.remove(claim.size)
            if revision:
                self._revisions.add(revision)
                self._ledger.add(revision.estimate)

    def resized(self, revision: Revision, size: Estimate) -> None:
        with self._ledger_lock:
            self._ledger.remove(revision.estimate)
            revision.estimate = size
            self._ledger.add(size)

    def closed(self, revision: Revision) -> None:
        with self._ledger_lock:
            self._revisions.remove(revision)
            self._ledger.remove(revision.estimate)

    def refuse_if_never_together(
        self, store: ModelStore, claims: Sequence[Claim], kept: Iterable[Revision]
    ) -> None:
        """Raises `LoadError` if these claims can never all be held at once, beside `kept`."""
        staying = _staying(store, kept)
        for count, claim in enumerate(claims):
            if refusals := self._shortages(claim, {}, also=claims[:count], only=staying):
                raise LoadError(*refusals)

    def _make_room(self, store: ModelStore, claim: Claim, reserved: Mapping[str, int]) -> list[Revision]:
        def fits(leaving: Collection[Revision]) -> bool:
            return not self._shortages(claim, reserved, leaving)

        chosen = _least_recently_used(store, claim, [], fits)
        if chosen is None:
            old = None if claim.adds_replicas else store[claim.spec.name].revision
            replaced = store.with_pipelines(old) if old else []
            if refusals := self._shortages(claim, {}, only=_staying(store, claim.peers, replaced)):
                raise LoadError(*refusals)
            if old and self._shortages(claim, {}, only=_staying(store, [*claim.peers, old])):
                chosen = _least_recently_used(store, claim, replaced, fits)
            if old is None or chosen is None:
                raise NoRoomYet(*self._shortages(claim, reserved))
            store.withdraw(old)
        store.evict(chosen)
        if not all(revision.is_retired for revision in chosen):
            raise NoRoomYet(*self._shortages(claim, reserved))
        return chosen

    def _shortages(
        self,
        claim: Claim,
        reserved: Mapping[str, int],
        leaving: Collection[Revision] = (),
        also: Sequence[Claim] = (),
        only: set[Revision] | None = None,
    ) -> list[Failure]:
        """Why it would not fit once `leaving` have closed, and `also` have loaded.

        With `only`, every other revision and claim is taken to have gone, also one that is not published yet.
        """
        spec, wanted, device = claim.spec, claim.size, claim.device
        if not wanted.bytes and not wanted.process_bytes:
            return []
        place = str(device) if wanted.device == "cuda" else "cpu"
        taken = reserved.get(place, 0) + sum(other.reservation().get(place, 0) for other in also)
        with self._ledger_lock:
            leaving = leaving if only is None else self._revisions - only
            gone = [one.estimate for one in leaving if one in self._revisions]
            gone += [] if only is None else [other.size for other in self._claims]
            ledger = self._ledger.without(gone) if gone or also else self._ledger
        if wanted.device == "cuda":
            return errors(self._gpu_shortages(claim, sum(_on_gpu(device, one) for one in leaving) - taken))
        for other in also:
            ledger.add(other.size)
        return errors(ledger.shortages(spec, wanted, self._config, taken))

    def _gpu_shortages(self, claim: Claim, freed: int) -> Iterator[Failure]:
        spec, wanted = claim.spec, claim.size
        if wanted.copies > 1:
            smaller = replace(wanted, bytes=max(0, wanted.bytes - freed))
            refusals = GpuRoom(self._config, workers=1).take(spec, smaller)
            yield from (replace(failure, stage="load") for failure in refusals)
            return
        free = usable_bytes(claim.device) + freed  # torch knows of its idle blocks
        if wanted.bytes > free:
            yield replace(gpu_shortage(spec, wanted, max(0, free)), stage="load")


def clear_gpu(store: ModelStore, gpu: torch.device) -> None:
    """Evict every lazy model that can leave this GPU, for a load whose size is unknown."""
    chosen: list[Revision] = []
    while more := [revision for revision in store.evictable(chosen) if _frees(gpu, revision)]:
        chosen += more
    store.evict(chosen)


def _least_recently_used(
    store: ModelStore, claim: Claim, leaving: list[Revision], fits: Callable[[Collection[Revision]], bool]
) -> list[Revision] | None:
    """Adds the least recently used models to `leaving` until the claim fits. None if it never does."""
    gpu = claim.device if claim.size.device == "cuda" else None
    leaving = store.leaving(leaving)
    while not fits(leaving):
        others = (one for one in store.evictable(set(leaving)) if one.spec.name != claim.spec.name)
        revision = next((one for one in others if _frees(gpu, one)), None)
        if not revision:
            return None
        leaving = store.leaving([*leaving, revision])
    return leaving


def _staying(
    store: ModelStore, kept: Iterable[Revision], replaced: Collection[Revision] = ()
) -> set[Revision]:
    """The revisions that can never go: `kept`, eager models, and all that those use."""
    every = store.open_revisions()
    staying = [
        *kept,
        *(one for one in every if one.spec.load == "eager" and not one.is_retired and one not in replaced),
    ]
    for revision in staying:
        staying += [peer.revision for peer in revision.peers]
    return set(staying)


def _frees(gpu: torch.device | None, revision: Revision) -> bool:
    """Whether the revision or one of its peers holds memory on this GPU, or without one on the host."""
    size = revision.estimate
    holds_host_memory = (size.device == "cpu" and size.bytes > 0) or size.process_bytes > 0
    holds = _on_gpu(gpu, revision) > 0 if gpu else holds_host_memory
    return holds or any(_frees(gpu, peer.revision) for peer in revision.peers)


def _on_gpu(gpu: torch.device, revision: Revision) -> int:
    return revision.holds.get(gpu, 0) + (revision.estimate.cache_bytes if revision.device == gpu else 0)
