"""Decides what happens next to each model: a load, a replacement, or another try."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from loadbay.checks import Findings
from loadbay.checks.model_files import Snapshot, snapshot_for_retry, take_snapshot
from loadbay.config import ModelSpec
from loadbay.engine.crash.marks import mark_of
from loadbay.engine.lifecycle.admission import Admission
from loadbay.engine.lifecycle.entries import Entries, is_same_entry
from loadbay.engine.lifecycle.file_watcher import FileWatcher
from loadbay.engine.lifecycle.harm import RestartBackoff, is_to_be_isolated
from loadbay.engine.lifecycle.load_checks import upstream_failure
from loadbay.engine.lifecycle.load_queue import LoadQueue, Postponed
from loadbay.engine.lifecycle.loader import LoadContext, Loader
from loadbay.engine.lifecycle.peers import Peers
from loadbay.engine.lifecycle.replicas import Instance
from loadbay.engine.lifecycle.retries import Retries
from loadbay.engine.lifecycle.revision import Lease, Revision
from loadbay.engine.lifecycle.running_calls import RunningCalls
from loadbay.engine.lifecycle.splits import pick, shares_of
from loadbay.engine.lifecycle.store import ModelStore, Slot
from loadbay.engine.runtime.cuda_context import spoilt_context
from loadbay.engine.runtime.reclaim import reclaim
from loadbay.engine.runtime.torch_defaults import NeedsOwnProcess
from loadbay.failures import Failure, Kind, LoadError, by_model, diagnose, errors, human_bytes, traceback_text
from loadbay.host.telemetry.failure_log import log_failures
from loadbay.host.telemetry.tags import about
from loadbay.models.backends.registry import backend_for
from loadbay.models.downloads import Downloads, with_urls
from loadbay.models.specs import read_entry

log = logging.getLogger("loadbay")

_TICK_SECONDS = 0.2
# What a load can suffer from another thread's half-done import, or its patch of torch.
_OF_OVERLAPS = (
    Kind.UNKNOWN,
    Kind.META_TENSOR,
    Kind.DEPENDENCY_MISSING,
    Kind.VERSION_MISMATCH,
    Kind.WEIGHTS_MISMATCH,
)


class ModelManager:
    def __init__(
        self,
        findings: Findings,
        context: LoadContext,
        call_timeout: float,
        on_change: Callable[[str, dict[str, Any] | None], None],
        on_fatal: Callable[[], None],
    ) -> None:
        config = findings.config
        self._journal, self.downloads = context.journal, Downloads(config.settings.cache_size)
        self.entries = Entries({} if findings.blocking else findings.followed.last_good())
        self._wanted = self.entries.wanted
        self._admission = Admission(config)
        self.store = ModelStore(
            _first_slots(findings, self.entries), findings.failures, on_change, self._admission.closed
        )
        self.calls = RunningCalls(self._journal.calls, call_timeout, self.harmed)
        self._loader = Loader(
            findings, context, self.store, self._admission, self.calls, self._instance_harmed
        )
        self._restarts, self._harms_stamp = RestartBackoff(), self._journal.marks.harms_stamp()
        self.first_loads_awaited_until = 0.0
        self._on_fatal, self.needs_restart = on_fatal, False
        """This process can no longer use its GPU."""
        self._watcher, self._retries = FileWatcher(), Retries()
        self._loaded_files: dict[str, Snapshot | None] = {}
        """The files of each model's last load, or None if that failed."""
        self._changed_in_load: set[str] = set()
        self._started_ns = time.time_ns()
        self._queue = LoadQueue(self._load, self._wants_process)
        self._stopping, self._one_harm = threading.Event(), threading.RLock()

    def start(self, *chores: Callable[[], None]) -> None:
        """Begin to watch files and to retry. `chores` run several times a second too."""
        for name in self._wanted:
            self._watch_if_faulty(name)
        for spec in self._journal.marks.maybe_marked(self._wanted.values()):
            self.store.show_harm(spec.name, self._loader.harm_warning(spec, mark := mark_of(spec)))
            is_lost = self.store[spec.name].state == "idle" and not self.entries.fallback(spec.name)
            if is_lost and (crash := self._journal.marks.crash(mark)):
                self._failed(spec, [crash], snapshot_for_retry(spec))
        every_tick = [self._journal.keep_alive, self._follow_files, self._follow_harms, self._retry, *chores]
        threading.Thread(target=self._tick, args=[every_tick], name="loadbay-watcher", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()
        self._queue.stop()
        for revision in self.store.open_revisions():
            self.store.withdraw(revision)

    def load(self, names: Iterable[str], *, first: bool = False) -> None:
        """Start to load these models, each after those that it uses."""
        members = self.entries.with_needs(names)
        # The load that a model was evicted after may not have left the queue yet.
        self._queue.put([name for name in members if self.store.want(name)], first=first, again=True)
        self._queue.put([name for name in members if self.store[name].state == "loading"], first=first)

    def follow(self, edited: Collection[str]) -> None:
        """Load these models' new entries, or note what is wrong with them."""
        for name in edited:
            self._retries.forget(name)
            self._watch_if_faulty(name)
        due = [name for name in edited if self.store[name].is_serving or self.store[name].state == "loading"]
        self._queue.put([name for name in self.entries.with_needs(due) if name in edited], again=True)
        for name in edited:
            self.update_pipelines(name, has_changed=True)

    def files_changed(self, name: str) -> None:
        log.info("loadbay: a file of %s has changed", name)
        self._retries.forget(name)
        self._queue.put([name], again=True)

    def forget(self, name: str) -> None:
        """The model has left the config, and has answered its requests."""
        self.entries.forget(name)
        self._watcher.forget(name)
        self._retries.forget(name)
        self.downloads.forget(name)
        self._loaded_files.pop(name, None)
        self.store.drop(name)
        log.info("loadbay: %s is removed", name)

    def member_for(self, name: str) -> str:
        """The model that answers one request for this name. A split's idle members load meanwhile."""
        if not self.store[name].split:
            return name
        shares = shares_of(name, self.store)
        if self.store[member := pick(shares)].state == "ready":
            return member
        if ready := {one: share for one, share in shares.items() if self.store[one].state == "ready"}:
            self.load([member])
        return pick(ready) if ready else member

    def lease(self, name: str, patience: float) -> Lease | None:
        """A lease on the model, which is loaded if it is idle. None if it cannot answer.

        Requests wait for a load only in its first `patience` seconds, so that a hung one holds up none later.
        """
        self._watcher.look_soon(name)
        if not self._loader.requests_may_run.wait(patience):
            return None
        if lease := self.store.lease(name):
            return lease
        with self.store.awaiting(name):
            while not (lease := self.store.lease(name)):
                if self.store[name].state == "idle":
                    self.load([name], first=True)
                slot = self.store[name]
                if slot.split and slot.state != "failed":  # It became a split just now.
                    return self.lease(self.member_for(name), patience)
                if slot.state == "failed":
                    self._retries.requested(name)
                    break
                until = slot.wanted_since + patience if slot.wanted_since else self.first_loads_awaited_until
                left = min(patience, until - time.monotonic())
                if not self.store.wait_for(lambda: self.store[name].state != "loading", left):
                    break
        return lease

    def harmed(self, revision: Revision, failure: Failure) -> None:
        """The model has crashed, hung or changed its process. It loads again, isolated if it may be."""
        if revision.is_withdrawn:
            return
        self.note_harm(revision, failure)
        if revision.is_isolated:
            self._restarts.ended(revision.spec.name)
        if revision.is_isolated and not revision.is_stuck:  # Its other replicas serve on.
            for pipeline in self.store.with_pipelines(revision)[1:]:  # One may have kept the lost module.
                self.store.withdraw(pipeline)
            self.update_pipelines(revision.spec.name, has_changed=False)
            self._queue.put([revision.spec.name], first=True, again=True)
        elif revision.may_be_isolated or revision.is_stuck:
            self.store.withdraw(revision)
            self.load([revision.spec.name], first=True)

    def note_harm(self, revision: Revision, failure: Failure) -> None:
        name, failure = revision.spec.name, replace(failure, model=revision.spec.name)
        if failure != self._journal.marks.harm(revision.mark) or revision.is_isolated or revision.is_stuck:
            self._journal.marks.note_harm(revision.mark, failure)
            self.store.show_harm(name, self._loader.harm_warning(revision.spec, revision.mark))
            log_failures([failure])

    def check_cuda(self, revision: Revision) -> None:
        """CUDA reports an error late, so every model that is running on a GPU just then is a suspect."""
        members = [revision, *(peer.revision for peer in revision.peers)]
        in_worker = [one for one in members if not one.is_isolated]
        if self.needs_restart or not in_worker or not (failure := spoilt_context()):
            return
        for suspect in _on_workers_gpus([*in_worker, *self.calls.revisions()]) or in_worker:
            self.note_harm(suspect, failure)
        self.needs_restart = True
        self._on_fatal()

    def _check_cuda_after_load(self, spec: ModelSpec) -> None:
        """A warm-up can spoil the context too. The next worker then loads the model in a child process."""
        if not self.needs_restart and (failure := spoilt_context()):
            self._journal.marks.note_harm(mark_of(spec), failure := replace(failure, model=spec.name))
            log_failures([failure])
            for suspect in _on_workers_gpus(self.calls.revisions()):
                self.note_harm(suspect, failure)
            self.needs_restart = True
            self._on_fatal()

    def _instance_harmed(self, instance: Instance, failure: Failure) -> None:
        with self._one_harm:  # Both a caller and the process's watcher tell of a death.
            for revision in self.store.open_revisions():
                if revision.replicas.lose(instance):
                    self.harmed(revision, failure)

    def _load(self, name: str, waited: float) -> bool:
        """On a thread of the queue. True for a failure that an overlapping load may have caused."""
        if not (spec := self._wanted.get(name)) or spec.split:
            return False
        if self._restarts.is_waiting(name):
            raise Postponed
        if (revision := self.store[name].revision) and revision.was_overwritten():
            self.store.withdraw(revision)
        if spec.load == "eager":
            self.store.want(name)
        if self.store[name].state == "idle" and not self.store[name].split:
            self.update_pipelines(name, has_changed=False)  # It is lazy, and no longer loaded.
            return False
        is_wanted = partial(self._is_still_wanted, spec)
        failures, before = self._try(spec, waited, is_wanted)
        if failures and is_wanted() and not self.store[name].is_serving:
            self._fall_back(spec, waited, is_wanted)
        if failures and is_wanted():  # Or else an edit has queued another load.
            self._failed(spec, failures, before)
        self.store.end_download(name)
        return any(failure.stage != "check" and failure.kind in _OF_OVERLAPS for failure in failures)

    def _wants_process(self, name: str) -> bool:
        spec = self._wanted.get(name)
        return bool(spec and spec.wants_process)

    def _is_still_wanted(self, spec: ModelSpec) -> bool:
        wanted = self._wanted.get(spec.name)
        return bool(wanted and is_same_entry(wanted, spec)) and not self._stopping.is_set()

    def _fall_back(self, spec: ModelSpec, waited: float, is_wanted: Callable[[], bool]) -> None:
        """Load the last good entry, or else the last good copies of its remote files."""
        fallback = self.entries.fallback(spec.name)
        if fallback and fallback.split:
            self.store.divide(fallback)
            return
        if fallback:
            self._try(fallback, waited, is_wanted)
        if (good := fallback or spec).needs_download and not self.store[spec.name].is_serving:
            with ExitStack() as held, suppress(LoadError):
                if copy := self.downloads.last_good_copy(good, held):
                    self._try(copy, waited, is_wanted, held)

    def _try(
        self, spec: ModelSpec, waited: float, is_wanted: Callable[[], bool], held: ExitStack | None = None
    ) -> tuple[list[Failure], Snapshot]:
        """The load's failures, and its files as they were when it began. `held` keeps copies in the cache."""
        before, local = Snapshot({}, {}), spec
        with about(spec.name), held or ExitStack() as downloads:
            try:
                before = snapshot_for_retry(local := self._as_it_is_now(spec, downloads, is_wanted))
                self._load_and_publish(local, waited, downloads, is_wanted)
                self.downloads.note_loaded(local)
                return [], before
            except Postponed:
                raise
            except NeedsOwnProcess:
                raise Postponed from None  # It was stopped in time, and loads in a child process next.
            except LoadError as error:
                failures = list(error.failures)
            except Exception as error:
                log.error("loadbay: %s failed at its load%s", spec.name, traceback_text(error))
                failures = diagnose(error)
        if any(failure.stage != "check" for failure in failures):
            self._check_cuda_after_load(local)
            if not self.needs_restart:  # A spoilt context cannot release its memory.
                reclaim()
        return [with_urls(failure, local) for failure in failures], before

    def _as_it_is_now(
        self, spec: ModelSpec, downloads: ExitStack, is_wanted: Callable[[], bool]
    ) -> ModelSpec:
        """With local files. Those that were missing when the entry was read may imply another task."""
        if spec.needs_download:
            on_progress = partial(self.store.show_progress, spec.name)
            return self.downloads.local_copy(spec, downloads, on_progress, is_wanted)
        has_failed = self._loaded_files.get(spec.name, True) is None
        return read_entry(spec, {}, spec.document) if has_failed and "task" not in spec.entry else spec

    def _load_and_publish(
        self, spec: ModelSpec, waited: float, downloads: ExitStack, is_wanted: Callable[[], bool]
    ) -> None:
        name, files = spec.name, take_snapshot(spec)
        is_new = (
            self._loaded_files[name] != files
            if name in self._loaded_files
            else files.has_changed_since(self._started_ns)
        )
        serving = self.store[name].revision
        if serving and not is_new and is_same_entry(serving.spec, spec) and not self._is_outdated(serving):
            self._restart_lost_replicas(name)  # Or else the load before this one has seen the change.
            return
        if serving and backend_for(serving.spec).copies_files(serving.spec):
            with suppress(LoadError):  # Its replacement may be refused, or may be the fix.
                self._restart_lost_replicas(name)
        self.store.begin_load(name)
        revision = self._loader.load(spec, self._lease_peers(spec), waited=waited)
        revision.downloads.push(downloads.pop_all())
        files, is_settled = self._files_after_load(spec, files)
        if (is_new and not is_settled) or not self.store.publish(revision, is_wanted):
            self.store.discard(revision)
            raise Postponed
        self._loaded_files[name], self.entries.good[name] = files, spec.source
        self._retries.forget(name)
        self._watcher.watch_loaded(spec, files)
        size, seconds = human_bytes(revision.facts["bytes"]), revision.facts["load_seconds"]
        log.info("loadbay: %s is ready (%s in %.2f s)", name, size, seconds)
        if self._has_old_peer(revision):
            self._queue.put([name], again=True)
        self.update_pipelines(name, has_changed=is_new)

    def _restart_lost_replicas(self, name: str) -> None:
        if not (lease := self.store.lease(name)):
            return
        with lease:
            replicas = lease.revision.replicas
            if len(replicas.running) < replicas.wanted:
                replicas.load_missing(lambda _: None, time.monotonic() + lease.revision.spec.load_timeout)
                self.store.show_replicas(name)

    def _is_outdated(self, revision: Revision) -> bool:
        harm = self._journal.marks.harm(revision.mark)
        return self._has_old_peer(revision) or revision.is_isolated != is_to_be_isolated(revision.spec, harm)

    def _has_old_peer(self, revision: Revision) -> bool:
        is_retired = any(peer.revision.is_retired for peer in revision.peers)
        return is_retired or revision.uses.shares != self._shares_for(revision.spec)

    def _shares_for(self, spec: ModelSpec) -> dict[str, dict[str, float]]:
        return {peer: shares_of(peer, self.store) for peer in spec.uses}

    def _files_after_load(self, spec: ModelSpec, before: Snapshot) -> tuple[Snapshot, bool]:
        """The files to watch, and whether the load has read one version of them.

        Files that change in two loads of a class in a row are taken to be the class's own output.
        """
        now = before if before.is_current() else take_snapshot(spec)
        if not now.is_replacement_of(before, spec):
            self._changed_in_load.discard(spec.name)
            return before, True
        if spec.runs_users_code and spec.name in self._changed_in_load:
            self._changed_in_load.remove(spec.name)
            return now, True
        self._changed_in_load.add(spec.name)
        return before, False

    def _lease_peers(self, spec: ModelSpec) -> Peers:
        if broken := [peer for peer in spec.uses if self.store[peer].state == "failed"]:
            raise LoadError(*(upstream_failure(spec, peer) for peer in broken))
        with ExitStack() as on_failure:
            shares = self._shares_for(spec)
            members = dict.fromkeys(member for each in shares.values() for member in each)
            leases = {peer: self.store.lease(peer, for_pipeline=True) for peer in members}
            held = [on_failure.enter_context(lease) for lease in leases.values() if lease]
            if missing := [peer for peer, lease in leases.items() if not lease]:
                self._refuse_if_never_together(spec)
                self.load(missing, first=True)
                raise Postponed(behind=missing[-1])
            on_failure.pop_all()
        return Peers(held, shares)

    def _refuse_if_never_together(self, spec: ModelSpec) -> None:
        members, claims = self.entries.with_needs([spec.name]), []
        for name in members:
            with suppress(LoadError, OSError):  # Its own load will say what is wrong with it.
                claims += [] if self.store[name].revision else [self._loader.claim_for(self._wanted[name])]
        loaded = [revision for name in members[:-1] if (revision := self.store[name].revision)]
        self._admission.refuse_if_never_together(self.store, claims, loaded)

    def _failed(self, spec: ModelSpec, failures: Sequence[Failure], before: Snapshot) -> None:
        """`before` is from the start of the load, so that a fix made during it counts."""
        failures = [replace(f, model=spec.name, where=f.where or spec.where()) for f in failures]
        self.store.fail(spec.name, self._retry_later(spec, failures, before))
        if self.store[spec.name].state == "failed":
            self.update_pipelines(spec.name, has_changed=False)
        if any(f.kind is Kind.UPSTREAM_FAILED for f in failures) and self._peers_can_load(spec):
            self._queue.put([spec.name], again=True)  # They have recovered meanwhile.

    def _watch_if_faulty(self, name: str) -> None:
        if (spec := self._wanted.get(name)) and not spec.split and (failures := self.store[name].failures):
            self._retry_later(spec, failures, snapshot_for_retry(spec))

    def _retry_later(self, spec: ModelSpec, failures: Sequence[Failure], before: Snapshot) -> list[Failure]:
        self._loaded_files[spec.name] = None
        is_marked = any(failure.kind in (Kind.CRASHED, Kind.TIMEOUT) for failure in failures)
        mark = self._journal.marks.crash_file(mark_of(spec)) if is_marked else None
        self._watcher.watch_failed(spec, before, mark)
        return self._retries.failed(spec.name, failures)

    def update_pipelines(self, peer: str, *, has_changed: bool) -> None:
        """A pipeline serves with its peer's old revision until it has loaded again with the new one."""
        for spec in self.entries.pipelines_on(peer):
            slot = self.store[name := spec.name]
            waits_for_peers = any(failure.kind is Kind.UPSTREAM_FAILED for failure in slot.failures)
            is_stale = bool(slot.revision and self._has_old_peer(slot.revision))
            may_recover = slot.state == "failed" and (has_changed or waits_for_peers)
            if slot.state == "idle" and spec.load == "eager":
                self.load([name])
            elif (is_stale or may_recover) and self._peers_can_load(spec):
                self._queue.put([name], again=True)

    def _peers_can_load(self, spec: ModelSpec) -> bool:
        return all(self.store[peer].state != "failed" for peer in spec.uses)

    def _tick(self, chores: Sequence[Callable[[], None]]) -> None:
        while not self._stopping.wait(_TICK_SECONDS):
            for chore in chores:
                try:
                    chore()
                except Exception as error:
                    log.error("loadbay: %s failed%s", chore.__qualname__, traceback_text(error))

    def _follow_files(self) -> None:
        for name in self._watcher.take_changed():
            self.files_changed(name)

    def _follow_harms(self) -> None:
        """Another worker may have isolated a model, or an operator may have deleted its mark."""
        before, self._harms_stamp = self._harms_stamp, self._journal.marks.harms_stamp()
        for name, slot in self.store.items() if before != self._harms_stamp else ():
            if revision := slot.revision:
                if (warning := self._loader.harm_warning(revision.spec, revision.mark)) != slot.harm:
                    self.store.show_harm(name, warning)
                if self._is_outdated(revision) and not slot.failures:
                    self._queue.put([name], again=True)

    def _retry(self) -> None:
        """A model stays `failed` while it is tried again, so that readiness does not flap."""
        if due := self._retries.take_due():
            self._queue.put(due)


def _on_workers_gpus(revisions: Iterable[Revision]) -> set[Revision]:
    return {one for one in revisions if one.device.type == "cuda" and not one.is_isolated}


def _first_slots(findings: Findings, entries: Entries) -> dict[str, Slot]:
    found, of_config = by_model(findings.failures), by_model(findings.config.failures)
    return {
        name: entries.take(
            name,
            spec,
            [*found[name], *findings.blocking],
            is_valid=not (findings.blocking or errors(of_config[name])),
        )
        for name, spec in findings.config.models.items()
    }
