"""Hands each request to its model's queue, and tells of those that have an answer."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

import torch

from loadbay.engine.lifecycle.manager import ModelManager
from loadbay.engine.scheduling.cpu_shares import CpuShares
from loadbay.api.job import Job, Outcome
from loadbay.engine.scheduling.model_queue import ModelQueue, QueueContext
from loadbay.engine.scheduling.runner_pool import RunnerPool
from loadbay.engine.scheduling.supervisor import supervise

log = logging.getLogger("loadbay")


class Dispatcher:
    """One thread submits and waits."""

    def __init__(
        self,
        manager: ModelManager,
        batch_size: int | None,
        patience: float,
        on_batch: Callable[[str, Sequence[float], float], None],
    ) -> None:
        self._manager, self._runners = manager, RunnerPool()
        self._progress: SimpleQueue[Job] = SimpleQueue()
        cpus = CpuShares(torch.get_num_threads())
        self._context = QueueContext(
            manager,
            self._runners,
            cpus,
            batch_size,
            patience,
            self._progress.put,
            on_batch,
            manager.check_cuda,
        )
        self._queues: dict[str, ModelQueue] = {}
        self._stopping = threading.Event()
        threading.Thread(
            target=supervise, args=[manager, self._stopping], name="loadbay-timeouts", daemon=True
        ).start()

    def submit(self, jobs: Sequence[Job]) -> None:
        """Those for one model can form one batch. A job that is refused has its outcome at once."""
        by_model: dict[str, list[Job]] = defaultdict(list)
        for job in jobs:
            by_model[job.model].append(job)
        models = self._manager.store
        # Loaded models go first, so that they have answered before the rest take their room.
        for name in sorted(by_model, key=lambda name: models[name].state != "ready"):
            if name not in self._queues:
                self._queues[name] = ModelQueue(name, self._context)
            self._queues[name].submit(by_model[name])

    def cancel(self, job: Job, outcome: Outcome) -> None:
        """A job that has not started will not, and a generation stops."""
        self._queues[job.model].finish(job, outcome)

    def wait(self, seconds: float) -> None:
        """Until some job has a new part or its outcome."""
        with suppress(Empty):
            self._progress.get(timeout=max(0, seconds))
            self.forget_progress()

    def forget_progress(self) -> None:
        while not self._progress.empty():
            self._progress.get()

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
