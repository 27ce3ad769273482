"""The requests for which one replica of a language model is generating."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, cast

from loadbay.api.stream import Plain, Stream
from loadbay.engine.runtime.batch import outcome_of
from loadbay.failures.request_errors import InferenceFailure, InferenceTimeout
from loadbay.host.thread_count import use_threads

if TYPE_CHECKING:
    from loadbay.api.job import Job, Outcome
    from loadbay.engine.lifecycle.replicas import Replica
    from loadbay.engine.lifecycle.revision import Lease
    from loadbay.engine.scheduling.executor import QueueContext
    from loadbay.models.tasks.text_generation import TextGeneration


class Generating:
    def __init__(
        self,
        lease: Lease,
        replica: Replica,
        finish: Callable[[Job, Outcome], None],
        context: QueueContext,
        cpu_user: Hashable,
    ) -> None:
        self.revision, self._lease, self.replica = lease.revision, lease, replica
        self._task = cast("TextGeneration", replica.instance.generator)
        self._name, self._finish, self._context = lease.revision.spec.name, finish, context
        self._cpu_user = cpu_user
        self._streams: dict[Job, tuple[Stream, float]] = {}
        """Each job's stream, and the time at which it began."""
        self._first_token_seconds: dict[Job, float] = {}

    @property
    def jobs(self) -> list[Job]:
        return list(self._streams)

    def start(self, jobs: Sequence[Job]) -> None:
        task = self._task
        for job in jobs:
            try:
                if job.generate:
                    stream = job.generate(task)
                else:
                    stream = Plain(task, job.request, in_parts=job.wants_tokens)
            except Exception as error:
                self._finish(job, outcome_of(self._name, error))
            else:
                job.is_generating, job.media_type = True, stream.media_type
                self._streams[job] = (stream, time.monotonic())
                job.listener.add_tokens(job, b"")

    def step(self, on_timeout: Callable[[InferenceTimeout], None]) -> None:
        """Give each generation a token, and pass on what that adds to the answers."""
        if not self._streams:
            return
        cpus, started = self._context.cpus, time.monotonic()
        with self.revision.calls.running(self.revision, on_timeout, self.replica):
            use_threads(cpus.begin(self._cpu_user))
            try:
                self._task.scheduler.step()
            finally:
                seconds = time.monotonic() - started
                cpus.end(self._cpu_user, seconds, seconds)
        for job, (stream, began) in list(self._streams.items()):
            if job not in self._first_token_seconds and stream.new_tokens:
                self._first_token_seconds[job] = time.monotonic() - job.arrived
            if job.outcome is None:
                self._pass_on(job, stream, began)
            if job.outcome is not None:  # Its client may have left, too.
                del self._streams[job]
                self._count_tokens(job, stream)
                self._context.on_batch(self._name, [began - job.arrived], time.monotonic() - began)
                if not stream.is_done or stream.error:
                    self._task.scheduler.drop(stream.generations)

    def close_if_done(self) -> bool:
        is_done = all(job.outcome is not None for job in self._streams)
        if is_done:
            self.close()
        return is_done

    def close(self) -> None:
        with self._lease:
            for job, (stream, _) in self._streams.items():
                self._count_tokens(job, stream)
            unfinished = [one for stream, _ in self._streams.values() for one in stream.generations]
            if unfinished and not (self.revision.is_withdrawn or self.replica.is_lost):
                self._task.scheduler.drop(unfinished)
            self._streams.clear()

    def _count_tokens(self, job: Job, stream: Stream) -> None:
        seconds = self._first_token_seconds.pop(job, None)
        if seconds is not None:
            self._context.on_tokens(self._name, seconds, stream.prompt_tokens, stream.new_tokens)

    def _pass_on(self, job: Job, stream: Stream, began: float) -> None:
        timeout = self.revision.spec.timeout
        if error := stream.error:
            outcome = outcome_of(self._name, error)
            if isinstance(outcome, InferenceFailure):
                self._context.on_error(self.revision)
            self._finish(job, outcome)
        elif stream.is_done:
            self._finish(job, stream.ending())
        elif timeout and time.monotonic() - began > timeout:
            self._finish(
                job, InferenceTimeout(f"{self._name} did not finish in its `timeout` of {timeout:g} s.")
            )
        elif part := stream.unsent():
            job.listener.add_tokens(job, part)
