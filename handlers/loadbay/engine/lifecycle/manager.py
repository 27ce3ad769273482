"""Decides what happens next to each model: a load, a replacement, or another try."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import islice

from loadbay.checks import Findings
from loadbay.checks.model_files import Snapshot, snapshot_for_retry, take_snapshot
from loadbay.config import ModelSpec
from loadbay.config.schema import MOST_REPLICAS
from loadbay.engine.crash.marks import mark_of
from loadbay.engine.lifecycle.admission import Admission, NoRoomYet
from loadbay.engine.lifecycle.blame import Blame
from loadbay.engine.lifecycle.dependencies import Dependencies
from loadbay.engine.lifecycle.entries import Entries, is_same_entry
from loadbay.engine.lifecycle.file_watcher import FileWatcher
from loadbay.engine.lifecycle.load_queue import LoadQueue
from loadbay.engine.lifecycle.loader import LoadContext, Loader
from loadbay.engine.lifecycle.resizing import Resizer
from loadbay.engine.lifecycle.retries import Retries
from loadbay.engine.lifecycle.revision import Lease, Revision
from loadbay.engine.lifecycle.running_calls import RunningCalls
from loadbay.engine.lifecycle.splits import pick, shares_of
from loadbay.engine.lifecycle.store import ModelStore, Slot
from loadbay.engine.lifecycle.waits import Postponed, Waits
from loadbay.engine.runtime.reclaim import reclaim
from loadbay.engine.runtime.torch_defaults import NeedsOwnProcess
from loadbay.failures import Failure, Kind, LoadError, diagnose, human_bytes, traceback_text
from loadbay.files.watching.polling import Poller
from loadbay.host.telemetry.tags import about
from loadbay.models.backends.registry import backend_for
from loadbay.models.downloads import Downloads, with_urls
from loadbay.models.specs import read_entry

log = logging.getLogger("loadbay")

_TICK_SECONDS = 0.2
_REMOTE_SECONDS, _REMOTE_MODELS_PER_LOOK = 2, 10
# What a load can suffer from another thread's half-done import, or its patch of torch.
_KINDS_FROM_OVERLAP = (
    Kind.UNKNOWN,
    Kind.META_TENSOR,
    Kind.DEPENDENCY_MISSING,
    Kind.VERSION_MISMATCH,
    Kind.WEIGHTS_MISMATCH,
)


class ModelManager:
    """The engine hands its `store`, `blame` and `calls` to the parts that need them."""

    def __init__(
        self,
        findings: Findings,
        entries: Entries,
        context: LoadContext,
        call_timeout: float,
        on_change: Callable[[str, Slot | None], None],
        on_fatal: Callable[[], None],
    ) -> None:
        self._entries, self._marks = entries, context.journal.marks
        admission = Admission(findings.config)
        store = ModelStore(entries.first_slots(findings), findings.failures, on_change, admission.closed)
        self.store, self._waits = store, Waits(store)
        self._queue = LoadQueue(self._load, entries.wants_process, self._waits)
        self._dependencies = Dependencies(store, entries, self._queue)
        self.blame: Blame = Blame(
            store, self._marks, self._queue, self._dependencies, lambda: self.calls.revisions(), on_fatal
        )
        self.calls: RunningCalls = RunningCalls(
            context.journal.calls, call_timeout, self.blame.revision_failed
        )
        self._loader = Loader(
            findings, context, store, admission, self.calls, self._waits, self.blame.replica_failed
        )
        self._watcher, self._retries = FileWatcher(), Retries()
        self._downloads = Downloads(findings.config.settings.cache_size)
        self._remote_round: Iterator[ModelSpec] = iter(())
        self._loaded_files: dict[str, Snapshot | None] = {}
        """The files of each model's last load, or None if that failed."""
        self._changed_in_load: set[str] = set()
        self._started_ns = time.time_ns()
        self._stopping = threading.Event()
        self._resizer = Resizer(store, admission, self._dependencies, self._stopping)
        self._replica_counts: dict[str, int] = {}
        """Those that `resize` has put in place of the entries' own."""
        self._revision_ids: dict[str, str] = {}
        """The last that each model has had. It outlasts an eviction or a crash."""
        self.on_new_version: Callable[[str], None] = lambda _: None
        """Told of a model or a split that may now answer differently."""
        self.first_loads_awaited_until = 0.0

    def start(self, poller: Poller, *chores: Callable[[], None]) -> None:
        """Begin to load, to watch files and to retry. `chores` run several times a second too."""
        for name in self._entries.wanted:
            self._watch_if_faulty(name)
        for spec in self._marks.maybe_marked(self._entries.wanted.values()):
            mark = mark_of(spec)
            self.blame.show_fault(spec, mark)
            is_lost = self.store[spec.name].state == "idle" and not self._entries.fallback(spec.name)
            if is_lost and (crash := self._marks.crash(mark)):
                self._failed(spec, [crash], snapshot_for_retry(spec))
        self._queue.start()
        own = [self._queue_due_loads, self.blame.follow_marks, self._waits.report]
        poller.every(_TICK_SECONDS, "watcher", *own, *chores)
        poller.every(_REMOTE_SECONDS, "remote-files", self._look_at_remote_files)

    def stop(self) -> None:
        self._stopping.set()
        self._queue.stop()
        for revision in self.store.open_revisions():
            self.store.withdraw(revision)

    def load(self, names: Iterable[str]) -> None:
        """Start to load these models, each after those that it uses."""
        self._dependencies.load(names)

    def resize(self, name: str, count: int) -> None:
        """Begin to give an isolated model this many replicas. It holds until its entry is edited."""
        if not 1 <= count <= MOST_REPLICAS:
            raise ValueError(f"A model has from 1 to {MOST_REPLICAS} replicas, not {count}.")
        self._replica_counts[name] = count
        if self.store[name].revision:
            self._queue.put([name], again=True)

    def size_of(self, name: str) -> int:
        """The replicas that the model has, or is about to have."""
        revision = self.store[name].revision
        return self._replica_counts.get(name) or (revision.replicas.wanted if revision else 1)

    def forget_size(self, name: str) -> None:
        self._replica_counts.pop(name, None)

    def most_that_fit(self, name: str, count: int, wanted: int) -> int:
        """It stays at `count` while the model has yet to reach that many."""
        revision = self.store[name].revision
        if not (revision and revision.is_isolated and revision.replicas.wanted == count):
            return count
        return self._resizer.most_that_fit(revision, wanted)

    def follow(self, edited: Collection[str]) -> None:
        """Load these models' new entries, or note what is wrong with them."""
        for name in edited:
            count, spec = self._replica_counts.pop(name, None), self._entries.wanted.get(name)
            if count and spec and (limits := spec.replica_range):
                self._replica_counts[name] = min(limits.max, max(limits.min, count))
            if not self.store[name].is_serving:  # A withdrawn member gets no request that would load it.
                self.on_new_version(name)
            self._retries.forget(name)
            self._watch_if_faulty(name)
        due = [name for name in edited if self.store[name].is_serving or self.store[name].state == "loading"]
        self._queue.put([name for name in self._entries.with_needs(due) if name in edited], again=True)
        for name in edited:
            self._dependencies.update_pipelines(name, has_changed=True)

    def activate_split(self, spec: ModelSpec) -> bool:
        is_active = self.store.activate_split(spec)
        if is_active:
            self.on_new_version(spec.name)
            self._dependencies.update_pipelines(spec.name, has_changed=True)
        return is_active

    def forget(self, name: str) -> None:
        """The model has left the config, and has answered its requests."""
        self._entries.forget(name)
        self._watcher.forget(name)
        self._retries.forget(name)
        self._downloads.forget(name)
        self._loaded_files.pop(name, None)
        self._replica_counts.pop(name, None)
        self._revision_ids.pop(name, None)
        self.store.drop(name)
        log.info("loadbay: %s is removed", name)

    def shares_changed(self, split: str) -> None:
        """A member was withdrawn or has returned, which the pipelines on the split must follow."""
        self._dependencies.update_pipelines(split, has_changed=False)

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
                    self._dependencies.load([name], first=True)
                slot = self.store[name]
                if slot.split and slot.state != "failed":  # It became a split just now.
                    return self.lease(pick(shares_of(name, self.store)), patience)
                if slot.state == "failed":
                    self._retries.requested(name)
                    break
                until = slot.wanted_since + patience if slot.wanted_since else self.first_loads_awaited_until
                left = min(patience, until - time.monotonic())
                if not self.store.wait_for(lambda: self.store[name].state != "loading", left):
                    break
        return lease

    def _load(self, name: str, waited: float) -> bool:
        """On a thread of the queue. True for a failure that an overlapping load may have caused."""
        spec = self._entries.wanted.get(name)
        if not spec or spec.split:
            return False
        if self.blame.delays_restart(name):
            raise Postponed("restart")
        if (revision := self.store[name].revision) and revision.was_overwritten():
            self.store.withdraw(revision)
        if spec.load == "eager":
            self.store.want(name)
        if self.store[name].state == "idle" and not self.store[name].split:
            self._dependencies.update_pipelines(name, has_changed=False)  # It is lazy, and no longer loaded.
            return False
        is_wanted = partial(self._is_still_wanted, spec)
        failures, before = self._try(spec, waited, is_wanted)
        if failures and is_wanted() and not self.store[name].is_serving:
            self._fall_back(spec, waited, is_wanted)
        if failures and is_wanted():  # Or else an edit has queued another load.
            self._failed(spec, failures, before)
        self.store.end_download(name)
        return any(failure.stage != "check" and failure.kind in _KINDS_FROM_OVERLAP for failure in failures)

    def _is_still_wanted(self, spec: ModelSpec) -> bool:
        wanted = self._entries.wanted.get(spec.name)
        return bool(wanted and is_same_entry(wanted, spec)) and not self._stopping.is_set()

    def _fall_back(self, spec: ModelSpec, waited: float, is_wanted: Callable[[], bool]) -> None:
        """Load the last good entry, or else the last good copies of its remote files."""
        fallback = self._entries.fallback(spec.name)
        if fallback and fallback.split:
            self.store.activate_split(fallback)
            return
        if fallback:
            self._try(fallback, waited, is_wanted)
        good = fallback or spec
        if good.needs_download and not self.store[spec.name].is_serving:
            with ExitStack() as held, suppress(LoadError):
                if copy := self._downloads.last_good_copy(good, held):
                    self._try(copy, waited, is_wanted, held)

    def _try(
        self, spec: ModelSpec, waited: float, is_wanted: Callable[[], bool], held: ExitStack | None = None
    ) -> tuple[list[Failure], Snapshot]:
        """Gives the failures, and the files as they were at the start. `held` keeps copies in the cache."""
        before, local = Snapshot({}, {}), spec
        with about(spec.name), held or ExitStack() as downloads:
            try:
                local = self._with_local_files(spec, downloads, is_wanted)
                before = snapshot_for_retry(local)
                self._load_and_publish(local, waited, downloads, is_wanted)
                self._downloads.note_loaded(local)
                return [], before
            except Postponed:
                raise
            except NeedsOwnProcess:
                raise Postponed("restart") from None  # It loads in a child process next.
            except LoadError as error:
                failures = list(error.failures)
            except Exception as error:
                log.error("loadbay: %s failed at its load%s", spec.name, traceback_text(error))
                failures = diagnose(error)
        if any(failure.stage != "check" for failure in failures):
            self.blame.check_cuda_after_load(local)
            if not self.blame.is_cuda_broken:  # A broken context cannot release its memory.
                reclaim()
        return [with_urls(failure, local) for failure in failures], before

    def _with_local_files(
        self, spec: ModelSpec, downloads: ExitStack, is_wanted: Callable[[], bool]
    ) -> ModelSpec:
        """Downloads remote files. A file that was missing when the entry was read may imply another task."""
        if spec.needs_download:
            on_progress = partial(self.store.show_progress, spec.name)
            return self._downloads.local_copy(spec, downloads, on_progress, is_wanted)
        has_failed = self._loaded_files.get(spec.name, True) is None
        return read_entry(spec, {}, spec.document) if has_failed and "task" not in spec.entry else spec

    def _load_and_publish(
        self, spec: ModelSpec, waited: float, downloads: ExitStack, is_wanted: Callable[[], bool]
    ) -> None:
        name, files = spec.name, take_snapshot(spec)
        if name in self._loaded_files:
            is_new = self._loaded_files[name] != files
        else:
            is_new = files.has_changed_since(self._started_ns)
        serving = self.store[name].revision
        if serving and not is_new and is_same_entry(serving.spec, spec) and not self._is_outdated(serving):
            self._restart_lost_replicas(name)  # Or else the load before this one has seen the change.
            self._resize(spec, waited)
            return
        if serving and backend_for(serving.spec).copies_files(serving.spec):
            with suppress(LoadError):  # Its replacement may be refused, or may be the fix.
                self._restart_lost_replicas(name)
        self.store.begin_load(name)
        peers = self._dependencies.lease_peers(spec, self._loader.refuse_if_never_together)
        revision = self._loader.load(spec, peers, waited=waited)
        revision.downloads.push(downloads.pop_all())
        files, is_settled = self._files_after_load(spec, files)
        if (is_new and not is_settled) or not self.store.publish(revision, is_wanted):
            self.store.discard(revision)
            raise Postponed("peer" if is_settled else "writer")
        self._loaded_files[name], self._entries.good[name] = files, spec.source
        self._retries.forget(name)
        self._watcher.watch(spec, files, failed=False)
        if self._revision_ids.get(name, revision.id) != revision.id:
            self.on_new_version(name)
        self._revision_ids[name] = revision.id
        size, seconds = human_bytes(revision.facts["bytes"]), revision.facts["load_seconds"]
        log.info("loadbay: %s is ready (%s in %.2f s)", name, size, seconds)
        if self._dependencies.has_old_peer(revision) or name in self._replica_counts:
            self._queue.put([name], again=True)
        self._dependencies.update_pipelines(name, has_changed=is_new)

    def _restart_lost_replicas(self, name: str) -> None:
        lease = self.store.lease(name)
        if not lease:
            return
        self._waits.end(name)
        with lease:
            replicas = lease.revision.replicas
            if len(replicas.running) < replicas.wanted:
                replicas.load_missing(lambda _: None, time.monotonic() + lease.revision.spec.load_timeout)
                self.store.report(name)

    def _resize(self, spec: ModelSpec, waited: float) -> None:
        """A refusal is only reported. Treated as a failed load, it would have the next try load anew."""
        name, lease = spec.name, self.store.lease(spec.name)
        if not lease:
            return
        with lease:
            revision, count = lease.revision, 1
            if revision.is_isolated:
                asked = self._replica_counts.get(name) or spec.least_replicas
                count = asked or backend_for(spec).default_replicas(spec)
            try:
                if count > revision.replicas.wanted:
                    self._resizer.grow(revision, count)
                elif count < revision.replicas.wanted:
                    self._resizer.shrink(revision, count)
            except LoadError as error:
                if isinstance(error, NoRoomYet) and (waited < spec.load_timeout or not error.failures):
                    raise Postponed("memory") from None
                failures = [replace(one, model=name, where=spec.where("replicas")) for one in error.failures]
                self.store.fail(name, self._retries.failed(name, failures))
                return
            self._entries.good[name] = spec.source
            self._retries.forget(name)
            self.store.resized(revision, spec)

    def _is_outdated(self, revision: Revision) -> bool:
        return self._dependencies.has_old_peer(revision) or self.blame.is_in_wrong_process(revision)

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

    def _failed(self, spec: ModelSpec, failures: Sequence[Failure], before: Snapshot) -> None:
        """`before` is from the start of the load, so that a fix made during it counts."""
        failures = [replace(f, model=spec.name, where=f.where or spec.where()) for f in failures]
        self.store.fail(spec.name, self._retry_later(spec, failures, before))
        if self.store[spec.name].state == "failed":
            self._dependencies.update_pipelines(spec.name, has_changed=False)
        if any(f.kind is Kind.UPSTREAM_FAILED for f in failures) and not self._dependencies.failed_peers(
            spec
        ):
            self._queue.put([spec.name], again=True)  # They have recovered meanwhile.

    def _watch_if_faulty(self, name: str) -> None:
        spec, failures = self._entries.wanted.get(name), self.store[name].failures
        if spec and not spec.split and failures:
            self._retry_later(spec, failures, snapshot_for_retry(spec))

    def _retry_later(self, spec: ModelSpec, failures: Sequence[Failure], before: Snapshot) -> list[Failure]:
        self._loaded_files[spec.name] = None
        is_marked = any(failure.kind in (Kind.CRASHED, Kind.TIMEOUT) for failure in failures)
        mark = self._marks.crash_file(mark_of(spec)) if is_marked else None
        self._watcher.watch(spec, before, failed=True, mark=mark)
        return self._retries.failed(spec.name, failures)

    def _queue_due_loads(self) -> None:
        for name in self._watcher.take_changed():
            self._files_changed(name)
        if due := self._retries.take_due():  # They stay `failed` meanwhile, so that readiness does not flap.
            self._queue.put(due)

    def _look_at_remote_files(self) -> None:
        """A few models at a time, so that the server is asked as often for any number of them."""
        if not self._downloads.has_fetched:
            return
        specs = list(islice(self._remote_round, _REMOTE_MODELS_PER_LOOK))
        if not specs:
            remote = [one for one in list(self._entries.wanted.values()) if one.needs_download]
            self._remote_round = (one for one in remote if self.store[one.name].state != "idle")
            specs = list(islice(self._remote_round, _REMOTE_MODELS_PER_LOOK))
        for spec in filter(self._downloads.has_changed, specs):
            self._files_changed(spec.name)

    def _files_changed(self, name: str) -> None:
        log.info("loadbay: a file of %s has changed", name)
        if self.store[name].state == "idle":
            self.on_new_version(name)
        self._retries.forget(name)
        self._queue.put([name], again=True)
