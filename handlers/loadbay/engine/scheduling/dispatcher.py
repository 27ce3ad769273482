"""Hands each job to its model's queue."""

from collections import defaultdict
from collections.abc import Sequence

from loadbay.api.job import Job, Outcome
from loadbay.engine.scheduling.executor import QueueContext
from loadbay.engine.scheduling.model_queue import ModelQueue


class Dispatcher:
    def __init__(self, context: QueueContext) -> None:
        self._context = context
        self._queues: dict[str, ModelQueue] = {}

    def submit(self, jobs: Sequence[Job]) -> None:
        """The jobs for one model can form one batch."""
        by_model: dict[str, list[Job]] = defaultdict(list)
        for job in jobs:
            by_model[job.model].append(job)
        models = self._context.store
        # Loaded models go first, so that they have answered before the rest take their room.
        for name in sorted(by_model, key=lambda name: models[name].state != "ready"):
            self._queue_of(name).submit(by_model[name])

    def cancel(self, job: Job, outcome: Outcome) -> None:
        self._queue_of(job.model).finish(job, outcome)

    def depths(self) -> dict[str, int]:
        return {name: queue.depth for name, queue in list(self._queues.items()) if queue.depth}

    def wake(self, name: str) -> None:
        """Give the model's waiting jobs to any replicas that it has gained."""
        self._queue_of(name).submit([])

    def removed(self, name: str) -> None:
        if queue := self._queues.get(name):
            queue.stop_runners(only_idle=True)

    def close(self) -> None:
        for queue in self._queues.values():
            queue.stop_runners()
        self._context.runners.stop()

    def _queue_of(self, name: str) -> ModelQueue:
        return self._queues.get(name) or self._queues.setdefault(name, ModelQueue(name, self._context))
