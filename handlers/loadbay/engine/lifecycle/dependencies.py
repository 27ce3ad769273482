"""Loads models after those that they use, and keeps each pipeline on its peers' current revisions."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack

from loadbay.config import ModelSpec
from loadbay.engine.lifecycle.entries import Entries
from loadbay.engine.lifecycle.load_checks import upstream_failure
from loadbay.engine.lifecycle.load_queue import LoadQueue
from loadbay.engine.lifecycle.peers import Peers
from loadbay.engine.lifecycle.revision import Revision
from loadbay.engine.lifecycle.splits import shares_of
from loadbay.engine.lifecycle.store import ModelStore
from loadbay.engine.lifecycle.waits import Postponed
from loadbay.failures import Kind, LoadError


class Dependencies:
    def __init__(self, store: ModelStore, entries: Entries, queue: LoadQueue) -> None:
        self._store, self._entries, self._queue = store, entries, queue

    def load(self, names: Iterable[str], *, first: bool = False) -> None:
        members = self._entries.with_needs(names)
        # The load that a model was evicted after may not have left the queue yet.
        self._queue.put([name for name in members if self._store.want(name)], first=first, again=True)
        self._queue.put([name for name in members if self._store[name].state == "loading"], first=first)

    def lease_peers(self, spec: ModelSpec, check_room: Callable[[list[ModelSpec]], None]) -> Peers:
        """Raises `Postponed` while a peer has yet to load, unless `check_room` refuses the whole group."""
        if broken := self.failed_peers(spec):
            raise LoadError(*(upstream_failure(spec, peer) for peer in broken))
        with ExitStack() as on_failure:
            shares = self._shares_for(spec)
            members = dict.fromkeys(member for each in shares.values() for member in each)
            leases = {peer: self._store.lease(peer, for_pipeline=True) for peer in members}
            held = [on_failure.enter_context(lease) for lease in leases.values() if lease]
            if missing := [peer for peer, lease in leases.items() if not lease]:
                check_room([self._entries.wanted[name] for name in self._entries.with_needs([spec.name])])
                self.load(missing, first=True)
                raise Postponed("peer", behind=missing[-1])
            on_failure.pop_all()
        return Peers(held, shares)

    def update_pipelines(self, peer: str, *, has_changed: bool) -> None:
        """A pipeline serves with its peer's old revision until it has loaded again with the new one."""
        for spec in self._entries.pipelines_on(peer):
            slot = self._store[spec.name]
            waits_for_peers = any(failure.kind is Kind.UPSTREAM_FAILED for failure in slot.failures)
            is_stale = slot.revision and self.has_old_peer(slot.revision)
            may_recover = slot.state == "failed" and (has_changed or waits_for_peers)
            if slot.state == "idle" and spec.load == "eager":
                self.load([spec.name])
            elif (is_stale or may_recover) and not self.failed_peers(spec):
                self._queue.put([spec.name], again=True)

    def has_old_peer(self, revision: Revision) -> bool:
        is_retired = any(peer.revision.is_retired for peer in revision.peers)
        return is_retired or revision.peer_shares != self._shares_for(revision.spec)

    def failed_peers(self, spec: ModelSpec) -> list[str]:
        return [peer for peer in spec.uses if self._store[peer].state == "failed"]

    def _shares_for(self, spec: ModelSpec) -> dict[str, dict[str, float]]:
        return {peer: shares_of(peer, self._store) for peer in spec.uses}
