"""Hands each job to its model's queue."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from loadbay.api.job import Job, Outcome
from loadbay.engine.lifecycle.manager import ModelManager
from loadbay.engine.scheduling.cpu_shares import CpuShares
from loadbay.engine.scheduling.executor import QueueContext
from loadbay.engine.scheduling.model_queue import ModelQueue
from loadbay.engine.scheduling.runner_pool import RunnerPool
from loadbay.engine.scheduling.supervisor import supervise


class Dispatcher:
    def __init__(
        self,
        manager: ModelManager,
        batch_size: int | None,
        patience: float,
        on_batch: Callable[[str, Sequence[float], float], None],
    ) -> None:
        self._manager, self._runners = manager, RunnerPool()
        cpus = CpuShares(torch.get_num_threads())
        self._context = QueueContext(
            manager, self._runners, cpus, batch_size, patience, on_batch, manager.check_cuda
        )
        self._queues: dict[str, ModelQueue] = {}
        self._stopping = threading.Event()

    def start(self) -> None:
        arguments = [self._manager, self._stopping]
        threading.Thread(target=supervise, args=arguments, name="loadbay-timeouts", daemon=True).start()

    def submit(self, jobs: Sequence[Job]) -> None:
        """Those for one model can form one batch."""
        by_model: dict[str, list[Job]] = defaultdict(list)
        for job in jobs:
            by_model[job.model].append(job)
        models = self._manager.store
        # Loaded models go first, so that they have answered before the rest take their room.
        for name in sorted(by_model, key=lambda name: models[name].state != "ready"):
            self._queue_of(name).submit(by_model[name])

    def cancel(self, job: Job, outcome: Outcome) -> None:
        self._queue_of(job.model).finish(job, outcome)

    def depths(self) -> dict[str, int]:
        return {name: queue.depth for name, queue in list(self._queues.items()) if queue.depth}

    def removed(self, name: str) -> None:
        if queue := self._queues.get(name):
            queue.release_runners()

    def close(self) -> None:
        self._stopping.set()
        for queue in self._queues.values():
            queue.close()
        self._runners.stop()

    def _queue_of(self, name: str) -> ModelQueue:
        return self._queues.get(name) or self._queues.setdefault(name, ModelQueue(name, self._context))
