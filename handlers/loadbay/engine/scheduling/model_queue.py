"""One model's waiting jobs, and the threads that take batches of them."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from loadbay.api.job import Job, Outcome
from loadbay.config import ModelSpec
from loadbay.engine.lifecycle.revision import Revision
from loadbay.engine.runtime.interruption import Interrupted
from loadbay.engine.scheduling.executor import Executor, QueueContext
from loadbay.engine.scheduling.pinned_queue import PinnedQueue, keeps_state
from loadbay.engine.scheduling.runner_pool import Runner
from loadbay.failures.request_errors import ModelBusy, ModelLoadFailure, ModelLoading
from loadbay.host.telemetry.tags import about
from loadbay.models.backends.handler.rows import Row

# How often a job is run before it gives up on a model that changes under it.
_MOST_RUNS = 2


@dataclass(eq=False)
class _Lane:
    """Takes batches from the queue on a thread. A model has one for each replica."""

    number: int
    runner: Runner | None = None
    is_draining: bool = False
    has_batch: bool = False
    takes_one: bool = False
    """The model runs requests singly, so a batch would only delay its first answers."""

    def stop_runner(self) -> None:
        if runner := self.runner:
            self.runner = None
            runner.stop()


def _runs_alone(job: Job) -> bool:
    return isinstance(job.request, Row) and job.request.wants_description


class ModelQueue:
    def __init__(self, name: str, context: QueueContext) -> None:
        self._name, self._context = name, context
        self.depth = 0
        """The jobs that wait or run."""
        self._waiting: deque[Job] = deque()
        self._lanes = [_Lane(0)]
        self._pinned = PinnedQueue(name, context, self.finish, self._take_back)
        self._lock = threading.Lock()
        self._arrival = threading.Condition(self._lock)
        self._is_filling = False
        """A lane is waiting for its batch to fill, and gets every job that arrives."""

    @property
    def _spec(self) -> ModelSpec | None:
        return self._context.store[self._name].spec

    def submit(self, jobs: Iterable[Job]) -> None:
        most = self._context.limits_depth and self._spec and self._spec.max_queue
        refused = []
        with self._lock:
            for job in jobs:
                if most and self.depth >= most:
                    refused.append(job)
                else:
                    self.depth += 1
                    self._waiting.append(job)
            self._start()
        for job in refused:
            job.outcome = ModelBusy(f"{self._name} already has the {most} requests of its `max_queue`.")
            job.listener.job_has_ended()

    def finish(self, job: Job, outcome: Outcome) -> None:
        """A job's first outcome stands."""
        with self._lock:
            if job.outcome is None:
                job.outcome = outcome
                self.depth -= 1
        job.listener.job_has_ended()

    def stop_runners(self, *, only_idle: bool = False) -> None:
        """With `only_idle`, a runner that is still at work goes back to the pool by itself."""
        with self._lock:
            for lane in self._lanes:
                if not (only_idle and lane.is_draining):
                    lane.stop_runner()

    def _open_lanes(self) -> list[_Lane]:
        revision = self._context.store[self._name].revision
        count = revision.replicas.wanted if revision else 1
        self._lanes += map(_Lane, range(len(self._lanes), count))
        return self._lanes[:count]

    def _start(self) -> None:
        if self._is_filling:
            self._arrival.notify()
            return
        idle = [lane for lane in self._open_lanes() if not lane.is_draining]
        for lane in idle[: len(self._waiting)]:
            lane.runner = lane.runner or self._context.runners.take()
            lane.is_draining = True
            lane.runner.run(partial(self._drain, lane, lane.runner))

    def _drain(self, lane: _Lane, runner: Runner) -> None:
        executor = Executor(self._name, lane.number, self._context, self.finish, partial(self._restart, lane))
        try:
            with about(self._name):
                while self._has_work(lane, runner, executor):
                    if self._waiting:
                        self._serve_waiting(lane, executor)
                    executor.step_generations()
        except Interrupted:
            pass  # Another runner has taken over.
        finally:
            executor.close()

    def _has_work(self, lane: _Lane, runner: Runner, executor: Executor) -> bool:
        with self._lock:
            if lane.runner is not runner:
                return False
            lane.has_batch = False
            if executor.is_generating or (
                self._waiting and not self._is_filling and lane in self._open_lanes()
            ):
                return True
            lane.is_draining = False
            # A user's code may keep things that only one thread may use.
            if not (self._spec and self._spec.runs_users_code and not self._spec.wants_process):
                lane.runner = None
                self._context.runners.give_back(runner)
            self._start()
            return False

    def _restart(self, lane: _Lane) -> None:
        """Give the lane a new runner after a timeout, since the old one may never return."""
        with self._lock:
            lane.stop_runner()
            lane.is_draining = lane.has_batch = False
            self._start()

    def _serve_waiting(self, lane: _Lane, executor: Executor) -> None:
        context = self._context
        # Generations on an old revision go on meanwhile, since its replacement may need their memory.
        lease = context.lease(self._name, 0 if executor.is_generating else context.patience)
        if not lease:
            self._refuse_waiting(unless_loading=executor.is_generating)
            return
        with lease:
            if keeps_state(lease.revision):
                self._pin_waiting(lease.revision)
                return
            most = lease.revision.facts.get("batch_size") or (1 if lane.takes_one else context.batch_size)
            delay = lease.revision.facts.get("max_batch_delay")
            jobs = self._fill_batch(lane, most or 1, delay / 1000) if delay else self._take_batch(lane, most)
            if not jobs:
                return
            lane.takes_one = executor.serve(lease, jobs)
            self._run_again([job for job in jobs if job.outcome is None and not job.is_generating])

    def _pin_waiting(self, revision: Revision) -> None:
        store = self._context.store
        if revision.is_stuck:  # It is about to be withdrawn.
            store.wait_for(lambda: store[self._name].revision is not revision, self._context.patience)
            return
        with self._lock:  # So that a sequence's requests keep their order.
            refused = self._pinned.add(revision, self._take(None))
        for job, error in refused:
            self.finish(job, error)

    def _take_back(self, jobs: Sequence[Job]) -> None:
        self._run_again(jobs)
        with self._lock:
            self._start()

    def _refuse_waiting(self, *, unless_loading: bool) -> None:
        slot = self._context.store[self._name]
        if slot.state == "failed":
            error: Outcome = ModelLoadFailure(self._name, slot.all_failures())
        elif unless_loading:
            return
        else:
            error = ModelLoading(self._name)
        with self._lock:
            refused = self._take(None)
        for job in refused:
            self.finish(job, error)

    def _take(self, most: int | None) -> list[Job]:
        jobs: list[Job] = []
        while self._waiting and len(jobs) != most:
            job = self._waiting.popleft()
            if job.outcome is None:
                jobs.append(job)
        return jobs

    def _take_batch(self, lane: _Lane, most: int | None) -> list[Job]:
        """Take the next batch, leaving a share of the jobs for each other replica that is free."""
        with self._lock:
            free = [other for other in self._open_lanes() if other is not lane and not other.has_batch]
            share = math.ceil(len(self._waiting) / (len(free) + 1))
            jobs = self._take(min(share, most or share))
            lane.has_batch = True
            self._start()
        return jobs

    def _fill_batch(self, lane: _Lane, size: int, seconds: float) -> list[Job]:
        """As under TorchServe, one free replica at a time waits for its batch to fill."""
        jobs: list[Job] = []
        deadline = time.monotonic() + seconds
        with self._lock:
            if self._is_filling or not self._waiting:
                return jobs
            self._is_filling = lane.has_batch = True
            while len(jobs) < size and not (jobs and _runs_alone(jobs[0])):
                if not self._waiting and not self._arrival.wait_for(
                    lambda: self._waiting, deadline - time.monotonic()
                ):
                    break
                if jobs and _runs_alone(self._waiting[0]):
                    break
                job = self._waiting.popleft()
                if job.outcome is None:
                    job.listener.job_will_run()  # It no longer counts as waiting.
                    jobs.append(job)
            self._is_filling = False
            self._start()
        return [job for job in jobs if job.outcome is None]

    def _run_again(self, jobs: Sequence[Job]) -> None:
        for job in reversed(jobs):
            job.runs += 1
            if job.runs < _MOST_RUNS and not job.has_parts:
                self._waiting.appendleft(job)
            else:
                self.finish(job, ModelLoading(self._name))
