"""Marks the model that is to blame for a crash, a hang or a broken CUDA context, and has it loaded again."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from loadbay.config import ModelSpec
from loadbay.engine.crash.marks import Marks, mark_of
from loadbay.engine.lifecycle.dependencies import Dependencies
from loadbay.engine.lifecycle.isolation_policy import fault_warning, is_to_be_isolated
from loadbay.engine.lifecycle.load_queue import LoadQueue
from loadbay.engine.lifecycle.replicas import Instance
from loadbay.engine.lifecycle.revision import Revision
from loadbay.engine.lifecycle.store import ModelStore
from loadbay.engine.runtime.cuda_context import cuda_context_failure
from loadbay.failures import Failure
from loadbay.files.watching.polling import Watch
from loadbay.host.backoff import Backoff


class Blame:
    def __init__(
        self,
        store: ModelStore,
        marks: Marks,
        queue: LoadQueue,
        dependencies: Dependencies,
        running: Callable[[], Iterable[Revision]],
        on_fatal: Callable[[], None],
    ) -> None:
        """`running` gives the revisions that are in a call just now."""
        self._store, self._marks, self._queue, self._dependencies = store, marks, queue, dependencies
        self._running, self._on_fatal = running, on_fatal
        self.is_cuda_broken = False
        self._restarts: dict[str, Backoff] = defaultdict(
            lambda: Backoff(0.5, 8, immediate_retries=1, healthy_seconds=60)
        )
        self._marks_watch = Watch(marks.faults_stamp(), lambda _: marks.faults_stamp())
        self._lock = threading.RLock()

    def revision_failed(self, revision: Revision, failure: Failure) -> None:
        """The model has crashed, hung or changed its process. It loads again, isolated if it may be."""
        name = revision.spec.name
        if revision.is_withdrawn:
            return
        self._mark(revision, failure)
        if revision.is_isolated:
            self._restarts[name].failed()
        if revision.is_isolated and not revision.is_stuck:  # Its other replicas serve on.
            for pipeline in self._store.with_pipelines(revision)[1:]:  # One may have kept the lost module.
                self._store.withdraw(pipeline)
            self._dependencies.update_pipelines(name, has_changed=False)
            self._queue.put([name], first=True, again=True)
        elif revision.may_be_isolated or revision.is_stuck:
            self._store.withdraw(revision)
            self._dependencies.load([name], first=True)

    def replica_failed(self, instance: Instance, failure: Failure) -> None:
        with self._lock:  # Both a caller and the process's watcher tell of a death.
            for revision in self._store.open_revisions():
                if revision.replicas.lose(instance):
                    self.revision_failed(revision, failure)

    def check_cuda(self, revision: Revision) -> None:
        """CUDA reports an error late, so every model that is running on a GPU just then is a suspect."""
        members = [revision, *(peer.revision for peer in revision.peers)]
        in_worker = [one for one in members if not one.is_isolated]
        if in_worker and not self.is_cuda_broken and (failure := cuda_context_failure()):
            self._give_up_cuda(_on_workers_gpus([*in_worker, *self._running()]) or in_worker, failure)

    def check_cuda_after_load(self, spec: ModelSpec) -> None:
        """A warm-up can break the context too. The next worker then loads the model in a child process."""
        if not self.is_cuda_broken and (failure := cuda_context_failure()):
            failure = replace(failure, model=spec.name)
            self._marks.note_fault(mark_of(spec), failure)
            self._give_up_cuda(_on_workers_gpus(self._running()), failure)

    def delays_restart(self, name: str) -> bool:
        """Not while a request waits, or one client's poison would keep the model from all the others."""
        return name in self._restarts and self._restarts[name].is_waiting and not self._store.is_awaited(name)

    def is_in_wrong_process(self, revision: Revision) -> bool:
        return revision.is_isolated != is_to_be_isolated(revision.spec, self._marks.fault(revision.mark))

    def show_fault(self, spec: ModelSpec, mark: str) -> None:
        self._store.annotate(spec.name, fault_warning=fault_warning(spec, self._marks, mark))

    def follow_marks(self) -> None:
        """Another worker may have isolated a model, or an operator may have deleted its mark."""
        if not self._marks_watch.poll():
            return
        for name, slot in self._store.items():
            if revision := slot.revision:
                self.show_fault(revision.spec, revision.mark)
                if self.is_in_wrong_process(revision) and not slot.failures:
                    self._queue.put([name], again=True)

    def _mark(self, revision: Revision, failure: Failure) -> None:
        failure = replace(failure, model=revision.spec.name)
        if failure != self._marks.fault(revision.mark) or revision.is_isolated or revision.is_stuck:
            self._marks.note_fault(revision.mark, failure)
            self.show_fault(revision.spec, revision.mark)
            self._store.report(revision.spec.name)  # It may have lost a replica.

    def _give_up_cuda(self, suspects: Iterable[Revision], failure: Failure) -> None:
        for suspect in suspects:
            self._mark(suspect, failure)
        self.is_cuda_broken = True
        self._on_fatal()


def _on_workers_gpus(revisions: Iterable[Revision]) -> set[Revision]:
    return {one for one in revisions if one.device.type == "cuda" and not one.is_isolated}
