"""Changes the number of a revision's replicas while it serves."""

import threading
import time
from dataclasses import replace

from loadbay.checks.plan import PROCESS_BYTES
from loadbay.engine.lifecycle.admission import Admission, Claim
from loadbay.engine.lifecycle.dependencies import Dependencies
from loadbay.engine.lifecycle.revision import Revision
from loadbay.engine.lifecycle.store import ModelStore
from loadbay.engine.lifecycle.waits import Postponed
from loadbay.host.telemetry.failure_log import log_failures


class Resizer:
    """Its caller holds a lease on the revision."""

    def __init__(
        self, store: ModelStore, admission: Admission, dependencies: Dependencies, stopping: threading.Event
    ) -> None:
        self._store, self._admission, self._dependencies = store, admission, dependencies
        self._stopping = stopping

    def most_that_fit(self, revision: Revision, wanted: int) -> int:
        """Up to `wanted`. One model's load never evicts another, and a shortage becomes a warning."""
        spec, count, warning = revision.spec, revision.replicas.wanted, None
        while count < wanted:
            if shortages := self._admission.shortages(_claim_for(revision, count + 1)):
                message = f"Requests wait, but there is no room for more than {count} of its replicas."
                where = spec.where("replicas")
                warning = replace(
                    shortages[0], severity="warning", message=message, model=spec.name, where=where
                )
                break
            count += 1
        shown = self._store[spec.name].growth_warning
        if (shown and shown.message) != (warning and warning.message):  # Its numbers change all the time.
            self._store.annotate(spec.name, growth_warning=warning)
            log_failures(filter(None, [warning]))
        return count

    def grow(self, revision: Revision, count: int) -> None:
        """Raises `LoadError` or `Postponed`, and then leaves the revision as it was."""
        spec, replicas = revision.spec, revision.replicas
        claim = _claim_for(revision, count)
        try:
            leaving = self._admission.admit(self._store, claim, {})
            if not self._store.wait_until_closed(leaving, spec.load_timeout):
                raise Postponed("memory")
            replicas.load_missing(lambda _: None, time.monotonic() + spec.load_timeout, count)
            replicas.wanted = count
        finally:
            replicas.retire_surplus()
            replicas.close_surplus(self._stopping)
            self._count_memory(revision)
            self._admission.settle(claim)

    def shrink(self, revision: Revision, count: int) -> None:
        """Returns once the surplus replicas have finished their calls, and have gone."""
        name, replicas = revision.spec.name, revision.replicas
        replicas.wanted = count
        replicas.retire_surplus()
        self._store.report(name)
        pipelines = self._store.with_pipelines(revision)[1:]  # One may have kept a surplus replica's module.
        for pipeline in pipelines:
            self._store.withdraw(pipeline)
        self._dependencies.update_pipelines(name, has_changed=False)
        self._store.wait_until_closed(pipelines, revision.spec.load_timeout)
        replicas.close_surplus(self._stopping)
        self._count_memory(revision)

    def _count_memory(self, revision: Revision) -> None:
        size, count = revision.estimate, revision.replicas.wanted
        process_bytes = size.process_bytes + PROCESS_BYTES * (count - size.replicas)
        self._admission.resized(revision, replace(size, replicas=count, process_bytes=process_bytes))
        revision.holds = revision.replicas.holds


def _claim_for(revision: Revision, count: int) -> Claim:
    more = count - revision.replicas.wanted
    size = replace(revision.estimate, replicas=more, process_bytes=PROCESS_BYTES * more)
    return Claim(revision.spec, size, revision.device, [revision], is_isolated=True, adds_replicas=True)
