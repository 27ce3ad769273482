"""The queue of a handler that keeps state between calls, so that a request must reach one certain replica.

That is so under `sequenceBatching`, and under `continuousBatching`, where a request is sent again in each
batch until the handler says that it is finished.
"""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import cast

from loadbay.api.job import Job, Outcome
from loadbay.engine.lifecycle.replicas import Replica
from loadbay.engine.lifecycle.revision import Lease, Revision
from loadbay.engine.runtime.interruption import Interrupted
from loadbay.engine.scheduling.executor import Executor, QueueContext
from loadbay.engine.scheduling.runner_pool import Runner
from loadbay.engine.scheduling.sequences import Sequence, SequenceLost, Sequences
from loadbay.failures.request_errors import ModelCrashed, RequestError
from loadbay.host.telemetry.tags import about
from loadbay.model import BadRequest
from loadbay.models.backends.handler.rows import Row


def keeps_state(revision: Revision) -> bool:
    return "sequences" in revision.facts or "continuous_batching" in revision.facts


class PinnedQueue:
    def __init__(
        self,
        name: str,
        context: QueueContext,
        finish: Callable[[Job, Outcome], None],
        give_back: Callable[[list[Job]], None],
    ) -> None:
        """`give_back` takes the jobs that any replica could run, when theirs has gone."""
        self._name, self._context, self._finish, self._give_back = name, context, finish, give_back
        self._sequences = Sequences(name, context.restarted_at, context.has_siblings)
        self._waiting: dict[Job, Sequence | None] = {}
        self._running: dict[Job, Sequence] = {}
        self._driven: set[Replica] = set()
        self._changed = threading.Condition()

    def add(self, revision: Revision, jobs: Iterable[Job]) -> list[tuple[Job, Outcome]]:
        """Gives the jobs that are refused. The caller holds a lease on the revision."""
        limits = revision.facts.get("sequences")
        refused: list[tuple[Job, Outcome]] = []
        with self._changed:
            running, wanted = revision.replicas.running, set[Replica]()
            for job in jobs:
                row, sequence = _row(job), None
                try:
                    if not running:
                        raise ModelCrashed(f"{self._name} has just lost its last replica.")
                    if limits and not row.wants_description:
                        sequence = self._sequences.admit(job, row, running, limits)
                except (BadRequest, RequestError) as error:
                    refused.append((job, error.with_traceback(None)))
                    continue
                row.is_pinned, self._waiting[job] = True, sequence
                wanted.update([sequence.replica] if sequence else running)
            for replica in wanted - self._driven:
                self._driven.add(replica)
                lease, runner = self._context.store.lease_on(revision), self._context.runners.take()
                revision.replicas.keep_open(replica, lease)
                runner.run(partial(self._drive, lease, replica, runner))
            self._changed.notify_all()
        return refused

    def _drive(self, lease: Lease, replica: Replica, runner: Runner) -> None:
        """Runs batches on one replica until it has no more."""
        executor = Executor(self._name, id(replica), self._context, self._answer, lambda: None, replica)
        streams: dict[Job, Sequence | None] = {}
        with lease, about(self._name):
            while batch := self._next_batch(lease.revision, replica, streams):
                for job in batch:
                    _row(job).goes_on = False
                with suppress(Interrupted):  # Its jobs have timed out, and its process has been killed.
                    executor.serve(lease, list(batch))
                streams = self._after_batch(streams | batch)
        self._context.runners.give_back(runner)

    def _next_batch(
        self, revision: Revision, replica: Replica, streams: dict[Job, Sequence | None]
    ) -> dict[Job, Sequence | None]:
        size, delay = revision.facts["batch_size"], revision.facts.get("max_batch_delay", 0) / 1000
        # TorchServe leaves room beside the streams of sequences, for the requests that may cancel them.
        room = (2 * size if streams and "sequences" in revision.facts else size) - len(streams)
        deadline = time.monotonic() + (0 if streams else delay)
        batch: dict[Job, Sequence | None] = {}
        with self._changed:
            while not revision.is_retired and replica in revision.replicas.running:
                is_complete = self._take(replica, batch, min(room, size))
                if is_complete or not batch or not self._changed.wait(deadline - time.monotonic()):
                    break
            if any(_row(job).wants_description for job in batch):
                return batch
            if batch or streams:
                return streams | batch
            self._driven.remove(replica)
            left = {job: one for job, one in self._waiting.items() if not one or one.replica is replica}
            for job in left:
                del self._waiting[job]
        self._abandon(left)
        return {}

    def _take(self, replica: Replica, batch: dict[Job, Sequence | None], room: int) -> bool:
        """Add the first waiting job of each sequence. True if the batch can take no more."""
        for job, sequence in list(self._waiting.items()):
            if job.outcome is not None:
                del self._waiting[job]
            elif len(batch) >= room or (batch and _row(job).wants_description):
                return True
            elif not sequence or (sequence.replica is replica and sequence not in batch.values()):
                batch[job] = self._waiting.pop(job)
                job.listener.job_will_run()
                if sequence:
                    sequence.waiting.remove(job)
                    sequence.running.append(job)
                    self._running[job] = sequence
                if _row(job).wants_description:
                    return True
        return len(batch) >= room

    def _answer(self, job: Job, outcome: Outcome) -> None:
        """The sequence is brought up to date first, since its client may send its next request at once."""
        with self._changed:
            if sequence := self._running.get(job):
                sequence.used_at = time.monotonic()
            self._sequences.note_ends(_row(job))
        self._finish(job, outcome)

    def _after_batch(self, jobs: dict[Job, Sequence | None]) -> dict[Job, Sequence | None]:
        """Gives those that are to be sent again."""
        unanswered = {job: one for job, one in jobs.items() if job.outcome is None}
        streams = {job: one for job, one in unanswered.items() if _row(job).goes_on}
        with self._changed:
            for job, sequence in jobs.items():
                if sequence and job not in streams:
                    sequence.running.remove(job)
                    del self._running[job]
                if job in streams:
                    self._sequences.note_ends(_row(job))
        self._abandon({job: one for job, one in unanswered.items() if job not in streams})
        return streams

    def _abandon(self, jobs: dict[Job, Sequence | None]) -> None:
        """Their replica has gone."""
        for job, sequence in jobs.items():
            if sequence:
                self._finish(job, SequenceLost.of(self._name))
            elif job.has_parts:
                self._finish(job, ModelCrashed(f"The replica of {self._name} that was answering has gone."))
        if others := [job for job in jobs if job.outcome is None]:
            self._give_back(others)


def _row(job: Job) -> Row:
    return cast(Row, job.request)
