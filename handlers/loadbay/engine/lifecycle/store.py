"""The one place where a worker's model states live, under one lock."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from loadbay.engine.lifecycle.revision import Lease, Revision
from loadbay.engine.lifecycle.splits import Splits, leads_to
from loadbay.engine.runtime.reclaim import reclaim
from loadbay.failures import Failure, Kind, errors, traceback_text
from loadbay.host.mappings import unmapping
from loadbay.host.telemetry.failure_log import log_failures

if TYPE_CHECKING:
    from loadbay.config import ModelSpec
    from loadbay.models.backends.base import Estimate

log = logging.getLogger("loadbay")

State = Literal["idle", "loading", "ready", "failed"]
WaitReason = Literal["peer", "writer", "memory", "other_load", "restart"]
Span = tuple[float, float | None]
"""When a load began and ended, by the clock that all workers share."""


@dataclass(frozen=True)
class Slot:
    """One model's state. Unless it is a split, it has a `revision` exactly when it is `ready`."""

    spec: ModelSpec | None
    """The entry that answers its requests. None when its entry in the config could not be read."""
    state: State
    _: KW_ONLY
    warnings: tuple[Failure, ...] = ()
    """Preflight warnings that the loaded revision has not repeated."""
    revision_warnings: tuple[Failure, ...] = ()
    failures: tuple[Failure, ...] = ()
    """Why the last load failed."""
    fault_warning: Failure | None = None
    """Its last crash, hang or other fault while it served."""
    waiting_for: WaitReason | None = None
    revision: Revision | None = None
    last_estimate: Estimate | None = None
    progress: Mapping[str, int] | None = None
    evictions: int = 0
    span: Span | None = None
    wanted_since: float | None = None
    """When it went from `idle` to `loading`. Requests wait only for such a load."""
    split: Mapping[str, float] | None = None
    """For a split, whose state follows from its members'."""
    withdrawn: Mapping[str, Failure] = field(default_factory=dict)
    """The members of its split that get no requests, each with the warning that says why."""
    growth_warning: Failure | None = None
    """Why it has fewer replicas than its load asks for."""
    results: Mapping[str, Any] = field(default_factory=dict)
    """What its answers have shown: `last_error`, `members` and `shadow`."""
    is_new: bool = False
    """An edit has added it, and it has not been ready yet. Until then, readiness does not wait for it."""

    @classmethod
    def first(
        cls, spec: ModelSpec, warnings: tuple[Failure, ...], failures: tuple[Failure, ...] = ()
    ) -> Slot:
        state: State = "idle" if spec.load == "lazy" else "loading"
        return cls(spec, state, warnings=warnings, failures=failures, split=spec.split)

    @property
    def facts(self) -> Mapping[str, Any]:
        return self.revision.facts if self.revision else {}

    @property
    def can_answer(self) -> bool:
        return self.state in ("ready", "idle")

    @property
    def is_serving(self) -> bool:
        """Whether it answers without a load of its own."""
        return bool(self.revision or (self.split and self.can_answer))

    @property
    def loads_on_demand(self) -> bool:
        """Whether it is loading for a request, which waits for it."""
        spec = self.spec
        return self.state == "loading" and bool(spec and (spec.load == "lazy" or self.evictions))

    def all_failures(self) -> list[Failure]:
        serving = [*filter(None, [self.fault_warning, self.growth_warning]), *self.withdrawn.values()]
        return [*self.failures, *serving, *self.revision_warnings, *self.warnings]


class ModelStore(Mapping[str, Slot]):
    """Slots by model name. No user's code runs under its lock, and no model is closed under it.

    A model that has been removed is not listed, but keeps a slot for the requests that were sent to it.
    """

    def __init__(
        self,
        slots: Mapping[str, Slot],
        failures: Sequence[Failure],
        on_change: Callable[[str, Slot | None], None],
        on_close: Callable[[Revision], None],
    ) -> None:
        """`failures` are all that the check found. `on_change` is given a model's new slot, or None."""
        log_failures(failures)
        self.changes = 0
        self._slots, self._on_change, self._on_close = dict(slots), on_change, on_close
        self._listed = dict.fromkeys(slots)
        """It is replaced and never changed, since other threads iterate over it."""
        self._splits = Splits(self._slots)
        self._failure_counts = Counter((failure.model, failure.kind) for failure in errors(failures))
        self._open: OrderedDict[Revision, None] = OrderedDict()
        """Every revision that is not closed yet, the least recently used first."""
        self._awaited: Counter[str] = Counter()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._update_splits(slots)

    def __getitem__(self, name: str) -> Slot:
        return self._slots[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)

    def __contains__(self, name: object) -> bool:
        return name in self._listed

    def __len__(self) -> int:
        return len(self._listed)

    def failure_counts(self) -> dict[tuple[str | None, Kind], int]:
        """The errors of the check and of every load since, by model and kind."""
        with self._lock:
            return dict(self._failure_counts)

    def open_revisions(self) -> list[Revision]:
        with self._lock:
            return list(self._open)

    # Edits

    def put(self, slots: Mapping[str, Slot]) -> None:
        """Take edited entries. A model that is serving goes on until its new entry has loaded."""
        with self._lock:
            for name, slot in slots.items():
                if (old := self._slots.get(name)) and old.is_serving:
                    refusals = slot.failures
                    if slot.state == "failed":
                        refusals = tuple(map(as_refused_replacement, refusals))
                    self._slots[name] = replace(old, warnings=slot.warnings, failures=refusals)
                else:
                    is_new, evictions = (old.is_new, old.evictions) if old and name in self else (True, 0)
                    since = time.monotonic() if slot.state == "loading" else None
                    self._slots[name] = replace(slot, is_new=is_new, evictions=evictions, wanted_since=since)
                self._failure_counts.update((name, failure.kind) for failure in errors(slot.failures))
            self._listed = self._listed | dict.fromkeys(slots)
            self._update_splits(slots)
            for name in slots:
                self._update(name)
        log_failures([failure for slot in slots.values() for failure in slot.all_failures()])

    def activate_split(self, spec: ModelSpec) -> bool:
        """Make this split answer under its name. False while an old split would lead it back to itself."""
        with self._lock:
            if leads_to(spec.name, spec.split or {}, self._slots):
                return False
            old = self[spec.name]
            unused = self._reset(spec.name, replace(Slot.first(spec, old.warnings), is_new=old.is_new))
        self._close(unused)
        return True

    def splits_with(self, member: str) -> list[str]:
        with self._lock:
            return self._splits.containing(member)

    def set_withdrawn(self, name: str, split: Mapping[str, float], withdrawn: Mapping[str, Failure]) -> None:
        """Nothing happens if an edit has replaced this split meanwhile."""
        with self._lock:
            before = self[name].withdrawn
            if self[name].split is not split or withdrawn == before:
                return
            self._update(name, withdrawn=withdrawn)
        log_failures(warning for member, warning in withdrawn.items() if member not in before)
        for member in before.keys() - withdrawn.keys():
            log.info("loadbay: %s has changed, and gets requests for %s again", member, name)

    def show_results(self, name: str, **results: Any) -> None:
        """Only the report changes, so this does not count among `changes`."""
        with self._lock:
            slot = self._slots[name] = replace(self[name], results={**self[name].results, **results})
            if name in self:
                self._on_change(name, slot)

    def unlist(self, name: str) -> None:
        with self._lock:
            self._listed = {other: None for other in self._listed if other != name}
            self.changes += 1
            self._on_change(name, None)

    def drop(self, name: str) -> None:
        """Close a model that is no longer listed."""
        removed = Failure(Kind.CONFIG_INVALID, "It has been removed from the config.", model=name)
        self._close(self._reset(name, Slot(None, "failed", failures=(removed,))))

    def _reset(self, name: str, slot: Slot) -> list[Revision]:
        with self._lock:
            unused = self._retire(self[name].revision)
            self._slots[name] = slot
            self._update(name)
            return unused

    # Leases

    def lease(self, name: str, *, for_pipeline: bool = False) -> Lease | None:
        """A lease on the model, if it is ready."""
        if (revision := self[name].revision) and revision.was_overwritten():
            self.withdraw(revision)
        with self._lock:
            revision = self[name].revision
            if not revision:
                return None
            self._touch(revision)
            return self.lease_on(revision, for_pipeline=for_pipeline)

    def lease_on(self, revision: Revision, *, for_pipeline: bool = False) -> Lease:
        """The caller must already hold the revision open."""
        lease = Lease(revision, self._give_back, for_pipeline=for_pipeline)
        with self._lock:
            revision.leases.add(lease)
        return lease

    @contextmanager
    def awaiting(self, name: str) -> Iterator[None]:
        """A request waits for this model, so it is not evicted before that request has its lease."""
        with self._lock:
            self._awaited[name] += 1
        try:
            yield
        finally:
            with self._lock:
                self._awaited -= Counter([name])

    def is_awaited(self, name: str) -> bool:
        return self._awaited[name] > 0

    def wait_for(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        with self._lock:
            return self._changed.wait_for(condition, timeout)

    def wait_until_closed(self, revisions: Collection[Revision], timeout: float) -> bool:
        return self.wait_for(lambda: not any(revision in self._open for revision in revisions), timeout)

    # Loads

    def want(self, name: str, *, quietly: bool = True) -> bool:
        """Move an idle model to `loading`. With `quietly`, the report shows it only at its next change."""
        with self._lock:
            is_idle = self[name].state == "idle" and not self[name].split
            if is_idle:
                self._update(name, state="loading", wanted_since=time.monotonic(), quietly=quietly)
            return is_idle

    def begin_load(self, name: str) -> None:
        self._update(name, span=(time.time(), None), quietly=True)

    def annotate(self, name: str, **fields: Any) -> None:
        """Set fields of the slot that only the report reads. Nothing is written unless one has changed."""
        if any(getattr(self[name], key) != value for key, value in fields.items()):
            self._update(name, **fields)

    def report(self, name: str) -> None:
        """Report the model again, since its number of replicas has changed."""
        self._update(name)

    def resized(self, revision: Revision, spec: ModelSpec) -> None:
        """The revision now has the replicas of `spec`, which is its own entry but for their number."""
        with self._lock:
            if self[spec.name].revision is revision:
                revision.spec = spec
                self._update(spec.name, spec=spec, last_estimate=revision.estimate, failures=())

    def show_progress(self, name: str, progress: Mapping[str, int]) -> None:
        self._update(name, progress=progress)

    def end_download(self, name: str, *, quietly: bool = False) -> None:
        if "bytes_downloaded" in (self[name].progress or {}):
            self._update(name, progress=None, quietly=quietly)

    def publish(self, revision: Revision, is_wanted: Callable[[], bool]) -> bool:
        """Point new leases at this revision. The one before it closes after its last lease.

        False for a pipeline that is built on a revision which must go, and for an entry no longer wanted.
        """
        name = revision.spec.name
        with self._lock:
            if any(peer.revision.is_withdrawn for peer in revision.peers) or not is_wanted():
                return False
            old = self[name]
            unused = self._retire(old.revision)
            self._open[revision] = None
            self._end_load(
                name,
                state="ready",
                spec=revision.spec,
                split=None,
                warnings=tuple(one for one in old.warnings if one not in revision.warnings),
                revision_warnings=revision.warnings,
                failures=(),
                revision=revision,
                last_estimate=revision.estimate,
                fault_warning=revision.fault_warning,
            )
        log_failures([one for one in revision.warnings if one not in old.all_failures()])
        self._close(unused)
        return True

    def discard(self, revision: Revision) -> None:
        """Close a revision that will not be published."""
        with self._lock:
            self._open[revision] = None
            unused = self._retire(revision)
        self._close(unused)

    def fail(self, name: str, failures: Sequence[Failure]) -> None:
        """A model that still serves stays ready, and the failures become its warnings."""
        with self._lock:
            self._failure_counts.update((name, failure.kind) for failure in errors(failures))
            if self[name].is_serving:
                failures = [as_refused_replacement(failure) for failure in failures]
                self._end_load(name, failures=tuple(failures))
            else:
                self._end_load(name, state="failed", failures=tuple(failures), split=None)
        log_failures(failures)

    # Unloading

    def leaving(self, chosen: Collection[Revision] = ()) -> list[Revision]:
        """Gives `chosen`, and the retired revisions that will close once `chosen` and their requests end."""
        with self._lock:
            retired = (one for one in self._open if one.is_retired and _is_free(one, chosen))
            return list(dict.fromkeys([*chosen, *retired]))

    def evictable(self, chosen: Collection[Revision] = ()) -> list[Revision]:
        """The lazy models that nothing needs once `chosen` have gone, in the order of eviction."""
        with self._lock:
            spare = [
                revision
                for revision in self._open
                if revision.spec.load == "lazy" and not revision.is_retired and revision not in chosen
                if _is_free(revision, chosen) and not self._awaited[revision.spec.name]
            ]
            return sorted(spare, key=lambda one: any(not lease.for_pipeline for lease in one.leases))

    def evict(self, revisions: Iterable[Revision]) -> None:
        """Unload these, except any that a request or a pipeline has asked for since it was chosen."""
        unused = []
        with self._lock:
            for revision in revisions:
                name = revision.spec.name
                if not revision.is_retired and _is_free(revision, ()) and not self._awaited[name]:
                    unused += self._unload(revision, evictions=self[name].evictions + 1)
        self._close(unused)

    def with_pipelines(self, revision: Revision) -> list[Revision]:
        """The revision, and every pipeline that is built on it, directly or not."""
        with self._lock:
            found = [revision]
            for one in found:
                found += {lease.holder for lease in one.leases if lease.holder and lease.holder not in found}
            return found

    def withdraw(self, revision: Revision) -> None:
        """Stop serving a revision, and the pipelines built on it. They are `idle` until they load again."""
        with self._lock:
            unused = []
            for one in self.with_pipelines(revision):
                one.is_withdrawn = True
                if self[one.spec.name].revision is one:
                    unused += self._unload(one)
        self._close(unused)

    def _unload(self, revision: Revision, **changes: Any) -> list[Revision]:
        changes["growth_warning"] = None
        self._update(revision.spec.name, state="idle", revision=None, progress=None, failures=(), **changes)
        return self._retire(revision)

    def _retire(self, revision: Revision | None) -> list[Revision]:
        """Gives the revision if it has no lease, and so must be closed now."""
        if revision is None:
            return []
        revision.is_retired = True
        return [] if revision.leases else [revision]

    def _give_back(self, lease: Lease) -> None:
        revision = lease.revision
        with self._lock:
            was_last = revision.is_retired and revision.leases == {lease}
            revision.leases.discard(lease)
            revision.used_at = time.monotonic()
        if was_last:
            self._close([revision])

    def _close(self, revisions: Sequence[Revision]) -> None:
        if not revisions:
            return
        with unmapping:
            for revision in revisions:
                try:
                    revision.close()
                except Exception as error:
                    log.error("loadbay: %s failed to close%s", revision.spec.name, traceback_text(error))
            reclaim(collect=any(revision.may_leave_garbage for revision in revisions))
        with self._lock:
            for revision in revisions:
                self._on_close(revision)
                del self._open[revision]
            self._changed.notify_all()

    def _touch(self, revision: Revision) -> None:
        self._open.move_to_end(revision)
        for peer in revision.peers:
            self._touch(peer.revision)

    def _end_load(self, name: str, **changes: Any) -> None:
        span = self[name].span
        self.end_download(name, quietly=True)
        self._update(name, span=span and (span[0], time.time()), wanted_since=None, **changes)

    def _update(self, name: str, *, quietly: bool = False, **changes: Any) -> None:
        with self._lock:
            slot = self._splits.with_members_state(name, replace(self[name], **changes))
            if slot.is_new and slot.state == "ready":
                slot = replace(slot, is_new=False)
            self._slots[name] = slot
            self.changes += 1
            self._changed.notify_all()
            if not quietly and name in self:
                self._on_change(name, slot)
            for split in self._splits.containing(name):
                self._update(split, quietly=quietly)

    def _update_splits(self, names: Iterable[str]) -> None:
        for name in names:
            if self[name].split:
                self._update(name, quietly=True)


def _is_free(revision: Revision, leaving: Collection[Revision]) -> bool:
    """Whether every pipeline that holds it is on its way out, and no call may be stuck in it for good."""
    if revision.is_stuck and not revision.is_isolated:
        return False
    holders = (lease.holder for lease in revision.leases if lease.for_pipeline)
    return all(one and (one in leaving or (one.is_retired and _is_free(one, leaving))) for one in holders)


def as_refused_replacement(failure: Failure) -> Failure:
    message = f"Its replacement was refused, so the last good version still serves. {failure.message}"
    return replace(failure, severity="warning", message=message)
