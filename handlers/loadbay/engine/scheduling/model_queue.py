"""One model's waiting requests, and the batches that are made of them."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from loadbay.answer import Answer
from loadbay.config.pipeline_tasks import PIPELINE_TASKS
from loadbay.failures import Failure, traceback_text
from loadbay.failures.request_errors import (
    InferenceFailure,
    InferenceTimeout,
    ModelBusy,
    ModelLoadFailure,
    ModelLoading,
    ModelNotFound,
    NeverRan,
)
from loadbay.host.thread_count import use_threads
from loadbay.engine.lifecycle.load_sequence import Loaded
from loadbay.engine.lifecycle.oom_details import with_holders
from loadbay.engine.lifecycle.running_calls import Interrupted, RevisionIsStuck
from loadbay.model import BadRequest
from loadbay.engine.runtime.torch_defaults import NeedsOwnProcess
from loadbay.engine.runtime.batch import outcome_of, run_batch
from loadbay.engine.scheduling.generating import Generating
from loadbay.engine.isolation.isolated import Isolated
from loadbay.models.tasks.warmup import keeps
from loadbay.host.telemetry.tags import about
from loadbay.host.telemetry.trace import Trace, profiled

if TYPE_CHECKING:
    from loadbay.config import ModelSpec
    from loadbay.engine.lifecycle.manager import ModelManager
    from loadbay.engine.lifecycle.revision import Lease, Revision
    from loadbay.engine.scheduling.cpu_shares import CpuShares
    from loadbay.api.job import Job, Outcome
    from loadbay.engine.scheduling.runner_pool import Runner, RunnerPool

log = logging.getLogger("loadbay")

# How often a request is run before it gives up on a model that changes under it.
_MOST_RUNS = 2
# A module that takes one request at a time, and this long for each, is given them one at a time.
_SLOW_SECONDS = 0.002
_PART_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class QueueContext:
    """What all of a worker's queues share."""

    manager: ModelManager
    runners: RunnerPool
    cpus: CpuShares
    batch_size: int | None
    patience: float
    """For how long requests wait for a load."""
    on_progress: Callable[[Job], None]
    """Told of a job that has a new part, or its outcome."""
    on_batch: Callable[[str, Sequence[float], float], None]
    """Told the model, each request's seconds in the queue, and the seconds of computing."""
    on_error: Callable[[Revision], None]
    """Called before a failure is answered, so that the round which answers it can restart the worker."""


@dataclass(eq=False)
class _Lane:
    """Takes batches from the queue on a thread. A model has one for each replica."""

    number: int
    runner: Runner | None = None
    is_draining: bool = False
    has_batch: bool = False

    def stop_runner(self) -> None:
        if runner := self.runner:
            self.runner = None
            runner.stop()


class ModelQueue:
    def __init__(self, name: str, context: QueueContext) -> None:
        self._name, self._context = name, context
        self.depth = 0
        """The requests that wait or run."""
        self._waiting: deque[Job] = deque()
        self._batch_size = context.batch_size
        self._lanes = [_Lane(0)]
        self._lock = threading.Lock()

    @property
    def _spec(self) -> ModelSpec | None:
        return self._context.manager.store[self._name].spec

    def submit(self, jobs: Iterable[Job]) -> None:
        most = self._spec and self._spec.max_queue
        with self._lock:
            for job in jobs:
                if most and self.depth >= most:
                    job.outcome = ModelBusy(
                        f"{self._name} already has the {most} requests of its `max_queue`."
                    )
                else:
                    self.depth += 1
                    self._waiting.append(job)
            self._start()

    def finish(self, job: Job, outcome: Outcome) -> None:
        """A job's first outcome stands."""
        with self._lock:
            if job.outcome is not None:
                return
            job.outcome = outcome
            self.depth -= 1
        self._context.on_progress(job)

    def close(self) -> None:
        with self._lock:
            for lane in self._lanes:
                lane.stop_runner()

    def release_runners(self) -> None:
        """For a model that has been removed. A runner that is still at work goes back by itself."""
        with self._lock:
            for lane in self._lanes:
                if not lane.is_draining:
                    lane.stop_runner()

    def _open_lanes(self) -> list[_Lane]:
        revision = self._context.manager.store[self._name].revision
        count = revision.replicas.wanted if revision else 1
        self._lanes += map(_Lane, range(len(self._lanes), count))
        return self._lanes[:count]

    def _start(self) -> None:
        idle = [lane for lane in self._open_lanes() if not lane.is_draining]
        for lane in idle[: len(self._waiting)]:
            lane.runner = lane.runner or self._context.runners.take()
            lane.is_draining = True
            lane.runner.run(partial(self._drain, lane, lane.runner))

    def _drain(self, lane: _Lane, runner: Runner) -> None:
        generating: list[Generating] = []
        try:
            with about(self._name):
                while self._has_work(lane, runner, generating):
                    if self._waiting:
                        self._serve_waiting(lane, generating)
                    for one in generating:
                        self._step(lane, one, generating)
                    generating[:] = [one for one in generating if not one.close_if_done()]
        except Interrupted:
            pass  # Another runner has taken over.
        finally:
            for one in generating:
                one.close()

    def _has_work(self, lane: _Lane, runner: Runner, generating: Sequence[Generating]) -> bool:
        with self._lock:
            if lane.runner is not runner:
                return False
            lane.has_batch = False
            if generating or (self._waiting and lane in self._open_lanes()):
                return True
            lane.is_draining = False
            # A user's code may keep things that only one thread may use.
            if not (self._spec and self._spec.runs_users_code and not self._spec.wants_process):
                lane.runner = None
                self._context.runners.give_back(runner)
            self._start()
            return False

    def _take(self, most: int | None) -> list[Job]:
        jobs: list[Job] = []
        while self._waiting and len(jobs) != most:
            if (job := self._waiting.popleft()).outcome is None:
                jobs.append(job)
        return jobs

    def _take_batch(self, lane: _Lane, most: int | None) -> list[Job]:
        """It leaves a share for each other replica that is free."""
        with self._lock:
            free = [other for other in self._open_lanes() if other is not lane and not other.has_batch]
            share = math.ceil(len(self._waiting) / (len(free) + 1))
            jobs = self._take(min(share, most or share))
            lane.has_batch = True
            self._start()
        return jobs

    def _serve_waiting(self, lane: _Lane, generating: list[Generating]) -> None:
        manager = self._context.manager
        # Generations on an old revision go on meanwhile, since its replacement may need their memory.
        lease = manager.lease(self._name, 0 if generating else self._context.patience)
        if not lease:
            slot = manager.store[self._name]
            with self._lock:
                refused = self._take(None) if slot.state == "failed" or not generating else []
            for job in refused:
                failed = ModelLoadFailure(self._name, slot.all_failures())
                self.finish(job, failed if slot.state == "failed" else ModelLoading(self._name))
            return
        with lease:
            jobs = self._take_batch(lane, lease.revision.facts.get("batch_size", self._batch_size))
            try:
                self._serve(lane, lease, jobs, generating)
            except NeedsOwnProcess:
                pass  # The model is loading again, and they run on the new revision.
            except RevisionIsStuck:  # Likewise, once the supervisor has withdrawn this one.
                store = manager.store
                store.wait_for(
                    lambda: store[self._name].revision is not lease.revision, self._context.patience
                )
            except Exception as error:
                self._fail(jobs, error)
            self._run_again([job for job in jobs if job.outcome is None and not job.is_generating])

    def _serve(self, lane: _Lane, lease: Lease, jobs: list[Job], generating: list[Generating]) -> None:
        revision = lease.revision
        answered_by = {"X-Model": revision.spec.name, "X-Model-Revision": revision.id}
        for job in jobs:
            job.answered_by = answered_by
        profile = Trace.current.count(len(jobs))
        if revision.loaded.generator:
            self._generating_in(lane, lease, generating).start(jobs)
            return
        for job in jobs:
            if job.generate:
                self.finish(job, Generating.refusal(self._name))
            elif job.version and job.version != revision.facts.get("version"):
                self.finish(job, ModelNotFound(f"`{self._name}` no longer has that version."))
        if jobs := [job for job in jobs if job.outcome is None]:
            with profiled(f"request {self._name}", when=profile):
                self._compute(lane, revision, jobs)

    def _generating_in(self, lane: _Lane, lease: Lease, generating: list[Generating]) -> Generating:
        running = lease.revision.replicas.running
        if not running:
            raise RevisionIsStuck(self._name)
        replica = running[lane.number % len(running)]
        if not generating or generating[-1].replica is not replica:
            own = self._context.manager.store.share(lease)
            generating.append(Generating(own, replica, self.finish, self._context, lane))
        return generating[-1]

    def _compute(self, lane: _Lane, revision: Revision, jobs: list[Job]) -> None:
        context, requests = self._context, [job.request for job in jobs]

        def deliver(index: int, outcome: Outcome) -> None:
            if isinstance(outcome, InferenceFailure):
                context.on_error(revision)
                outcome = self._with_holders(outcome, revision)
            elif isinstance(outcome, BadRequest) and revision.device.type == "cuda":
                context.on_error(revision)  # A class may have caught a CUDA error.
            elif isinstance(outcome, NeverRan) and call.replica.is_lost:
                return
            # It may have come from mixed weights, or from a call that was cut short.
            if not (revision.was_overwritten() or call.has_timed_out):
                self.finish(jobs[index], outcome)

        def send_part(index: int, part: Answer) -> bool:
            if (job := jobs[index]).is_streamed:
                revision.calls.renew(call)
            return self._add_part(job, part)

        with revision.calls.running(revision, partial(self._timed_out, lane, jobs, [])) as call:
            started, cpu_seconds = time.monotonic(), -time.thread_time()
            loaded, threads = call.replica.begin(), context.cpus.begin(lane, revision.replicas.wanted)
            try:
                if isinstance(loaded, Isolated):
                    cpu_seconds += loaded.run_batch(requests, deliver, send_part, threads)
                elif isinstance(loaded, Loaded):
                    use_threads(threads)
                    run_batch(loaded, requests, deliver, send_part)
            finally:
                seconds = time.monotonic() - started
                context.cpus.end(lane, cpu_seconds + time.thread_time(), seconds)
                context.on_batch(self._name, [started - job.arrived for job in jobs], seconds)
        is_slow = seconds > _SLOW_SECONDS * len(jobs)
        self._batch_size = 1 if is_slow and _takes_one_at_a_time(revision) else context.batch_size

    def _add_part(self, job: Job, part: Answer) -> bool:
        """False once the job has ended. A model that is faster than the frontend waits for it."""
        while (
            job.is_streamed
            and job.outcome is None
            and job.unsent_bytes > max(0, job.most_bytes - len(part.body))
        ):
            time.sleep(_PART_POLL_SECONDS)
        if job.outcome is None:
            job.add_part(part)
            if job.unsent_bytes > job.most_bytes:
                self.finish(job, Answer(b""))  # Its client is told that the answer is too long.
            elif job.is_streamed:
                self._context.on_progress(job)
        return job.outcome is None

    def _step(self, lane: _Lane, one: Generating, generating: Sequence[Generating]) -> None:
        try:
            one.step(partial(self._timed_out, lane, [], generating))
        except Exception as error:
            self._fail(one.jobs, error)

    def _timed_out(
        self, lane: _Lane, jobs: Sequence[Job], generating: Sequence[Generating], error: InferenceTimeout
    ) -> None:
        """On the supervisor's thread. The runner may never return, so another takes its lane over."""
        for job in [*jobs, *(job for one in generating for job in one.jobs)]:
            self.finish(job, error)
        self._context.cpus.end(lane, 0, 0)
        with self._lock:
            lane.stop_runner()
            lane.is_draining = lane.has_batch = False
            self._start()

    def _run_again(self, jobs: Sequence[Job]) -> None:
        for job in reversed(jobs):
            job.runs += 1
            if job.runs < _MOST_RUNS and not job.added_bytes:
                self._waiting.appendleft(job)
            else:
                self.finish(job, ModelLoading(self._name))

    def _fail(self, jobs: Sequence[Job], error: Exception) -> None:
        if isinstance(outcome := outcome_of(self._name, error), InferenceFailure):
            log.error("loadbay: %s failed on a request%s", self._name, traceback_text(error))
        for job in jobs:
            self.finish(job, outcome)

    def _with_holders(self, error: InferenceFailure, revision: Revision) -> InferenceFailure:
        held = self._context.manager.store.open_revisions() if error.failures else ()
        failures: list[Failure] = [
            replace(with_holders(one, revision.device, held)) for one in error.failures
        ]
        message = " ".join(failure.message for failure in failures)
        if not failures:
            return error
        named = InferenceFailure(f"{self._name}: {message}", failures)
        named.status = error.status
        return named


def _takes_one_at_a_time(revision: Revision) -> bool:
    """Then a batch would only keep its first requests waiting for its last."""
    spec, loaded = revision.spec, revision.loaded
    if spec.task not in PIPELINE_TASKS and (spec.task != "tensor" or spec.batch):
        return False
    return keeps(loaded.model, "inference") if isinstance(loaded, Loaded) else not spec.class_
