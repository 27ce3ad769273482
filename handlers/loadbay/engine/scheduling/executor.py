"""Runs one model's batches and generations, on one thread."""

from __future__ import annotations

import logging
import math
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, cast

from loadbay.answer import Answer
from loadbay.api.stream import SkipsClass
from loadbay.engine.lifecycle.oom_details import naming_holders
from loadbay.engine.lifecycle.running_calls import RevisionIsStuck
from loadbay.engine.runtime.batch import outcome_of
from loadbay.engine.runtime.bursts import burst
from loadbay.engine.runtime.torch_defaults import NeedsOwnProcess
from loadbay.engine.scheduling.generating import Generating
from loadbay.engine.scheduling.runner_pool import RunnerPool
from loadbay.failures import traceback_text
from loadbay.failures.request_errors import InferenceFailure, InferenceTimeout, ModelNotFound, NeverRan
from loadbay.host.telemetry.spans import Spans, as_parent
from loadbay.host.telemetry.tags import about, current_requests
from loadbay.host.telemetry.trace import Trace, profiled
from loadbay.model import BadRequest
from loadbay.models.backends.handler.rows import Row

if TYPE_CHECKING:
    from loadbay.api.job import Job, Outcome
    from loadbay.engine.lifecycle.replicas import Replica
    from loadbay.engine.lifecycle.revision import Lease, Revision
    from loadbay.engine.lifecycle.store import ModelStore
    from loadbay.engine.scheduling.cpu_shares import CpuShares

log = logging.getLogger("loadbay")

# A module that takes one request at a time, and this long for each, is given them one at a time.
_SLOW_SECONDS = 0.002


@dataclass(frozen=True)
class QueueContext:
    """What all of a worker's queues share."""

    store: ModelStore
    lease: Callable[[str, float], Lease | None]
    """Takes a model's name, and the seconds to wait for its load."""
    batch_size: int | None
    patience: float
    """For how long requests wait for a load."""
    on_batch: Callable[[str, Sequence[float], float], None]
    """Told the model, each request's seconds in the queue, and the seconds of computing."""
    on_error: Callable[[Revision], None]
    """Called before a failure is answered, so that a frontend knows by then if the worker must restart."""
    cpus: CpuShares
    on_tokens: Callable[[str, float, int, int], None] = lambda *_: None
    """Told the model, and a request's seconds to its first token, its prompt's tokens and its new ones."""
    limits_depth: bool = True
    """Whether the queues apply `max_queue`."""
    restarted_at: float = -math.inf
    """When this worker took the place of one that died."""
    has_siblings: Callable[[], bool] = lambda: False
    runners: RunnerPool = field(default_factory=RunnerPool)


class Executor:
    def __init__(
        self,
        name: str,
        lane: int,
        context: QueueContext,
        finish: Callable[[Job, Outcome], None],
        on_stuck: Callable[[], None],
        replica: Replica | None = None,
    ) -> None:
        """`on_stuck` is called on another thread, when a call on this one has passed its timeout.

        With `replica`, no batch runs on any other.
        """
        self._replica = replica
        self._name, self._lane, self._context = name, lane, context
        self._finish, self._on_stuck = finish, on_stuck
        self._cpu_user = (name, lane)
        self._generating: list[Generating] = []

    @property
    def is_generating(self) -> bool:
        return bool(self._generating)

    def serve(self, lease: Lease, jobs: list[Job]) -> bool:
        """True if the model is better given one request at a time. A job with no outcome can run again."""
        store = self._context.store
        if Spans.current:
            _enter_batch(lease.revision, jobs)
        tags = [job.tag for job in jobs]
        outer = current_requests.set(tags)
        try:
            with as_parent(tags):
                return self._serve(lease, jobs)
        except NeedsOwnProcess:
            pass  # The model is loading again, and they run on the new revision.
        except RevisionIsStuck:  # Likewise, once this one has been withdrawn.
            store.wait_for(lambda: store[self._name].revision is not lease.revision, self._context.patience)
        except Exception as error:
            self._fail(jobs, error)
        finally:
            current_requests.reset(outer)
        return False

    def step_generations(self) -> None:
        for one in self._generating:
            with about(self._name, [job.tag for job in one.jobs]):
                try:
                    one.step(self._generations_timed_out)
                except Exception as error:
                    self._fail(one.jobs, error)
        self._generating = [one for one in self._generating if not one.close_if_done()]

    def close(self) -> None:
        for one in self._generating:
            one.close()

    def _serve(self, lease: Lease, jobs: list[Job]) -> bool:
        revision = lease.revision
        answered_by = {"X-Model": revision.spec.name, "X-Model-Revision": revision.id}
        for job in jobs:
            job.answered_by = answered_by
            job.listener.job_will_run()
        profile = Trace.current.count(len(jobs))
        if revision.loaded.generator:
            self._generating_on(lease).start(jobs)
            return False
        for job in jobs:
            if job.generate:
                self._finish(job, SkipsClass.of(self._name))
            elif job.version and job.version != revision.facts.get("version"):
                self._finish(job, ModelNotFound(f"`{self._name}` no longer has that version."))
        jobs = [job for job in jobs if job.outcome is None]
        if not jobs:
            return False
        current_requests.set([job.tag for job in jobs])  # A batch finds each request's tag by its index.
        with profiled(f"request {self._name}", when=profile):
            seconds = self._compute(revision, jobs)
        return seconds > _SLOW_SECONDS * len(jobs) and revision.loaded.takes_one_at_a_time

    def _generating_on(self, lease: Lease) -> Generating:
        own = self._context.store.lease_on(lease.revision)
        replica = lease.revision.replicas.keep_one_open(self._lane, own)
        if not replica:
            own.release()
            raise RevisionIsStuck(self._name)
        if self._generating and self._generating[-1].replica is replica:
            own.release()
        else:
            self._generating.append(Generating(own, replica, self._finish, self._context, self._cpu_user))
        return self._generating[-1]

    def _compute(self, revision: Revision, jobs: list[Job]) -> float:
        """Gives the seconds that it took."""
        context = self._context

        def deliver(index: int, outcome: Outcome) -> None:
            if isinstance(outcome, InferenceFailure):
                context.on_error(revision)
                outcome = naming_holders(outcome, revision, context.store.open_revisions)
            elif isinstance(outcome, BadRequest) and revision.device.type == "cuda":
                context.on_error(revision)  # A class may have caught a CUDA error.
            elif isinstance(outcome, NeverRan) and call.replica.is_lost:
                return
            if self._replica and isinstance(outcome, Answer) and cast(Row, jobs[index].request).goes_on:
                return
            # It may have come from mixed weights, or from a call that was cut short.
            if not (burst.ask_once(revision.was_overwritten) or call.has_timed_out):
                self._finish(jobs[index], outcome)

        def send_part(index: int, part: Answer) -> bool:
            job = jobs[index]
            if job.listener.is_streamed:
                revision.calls.renew(call)
            if job.outcome is None and not job.listener.add_part(job, part):
                self._finish(job, Answer(b""))  # Its client is told that the answer is too long.
            return job.outcome is None

        with revision.calls.running(revision, partial(self._timed_out, jobs), self._replica) as call:
            if self._replica not in (None, call.replica):
                return 0
            started, cpu_seconds = time.monotonic(), -time.thread_time()
            instance = call.replica.begin()
            threads = context.cpus.begin(self._cpu_user, revision.replicas.wanted)
            try:
                cpu_seconds += instance.run_batch([job.request for job in jobs], deliver, send_part, threads)
            finally:
                seconds = time.monotonic() - started
                context.cpus.end(self._cpu_user, cpu_seconds + time.thread_time(), seconds)
                context.on_batch(self._name, [started - job.arrived for job in jobs], seconds)
        return seconds

    def _generations_timed_out(self, error: InferenceTimeout) -> None:
        self._timed_out([job for one in self._generating for job in one.jobs], error)

    def _timed_out(self, jobs: Sequence[Job], error: InferenceTimeout) -> None:
        for job in jobs:
            self._finish(job, error)
        self._context.cpus.end(self._cpu_user, 0, 0)
        self._on_stuck()

    def _fail(self, jobs: Sequence[Job], error: Exception) -> None:
        outcome = outcome_of(self._name, error)
        if isinstance(outcome, InferenceFailure):
            log.error("loadbay: %s failed on a request%s", self._name, traceback_text(error))
        for job in jobs:
            self._finish(job, outcome)


def _enter_batch(revision: Revision, jobs: Sequence[Job]) -> None:
    """A batch may hold several traces, so each request has a span of it. They share `loadbay.batch.id`."""
    attributes: dict[str, str | int] = {
        "loadbay.model": revision.spec.name,
        "loadbay.revision": revision.id,
        "loadbay.batch.id": uuid.uuid4().hex[:16],
        "loadbay.batch.size": len(jobs),
    }
    for job in jobs:
        if job.span and not job.has_parts:  # A handler's stream may be sent again for each token.
            job.tag = job.tag._replace(span=job.span.enter("batch", attributes))
