"""Simulates the placement of models on GPUs, from the free memory that nvidia-smi reports."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from loadbay.checks.shortage import gpu_shortage
from loadbay.config import Config, ModelSpec
from loadbay.failures import Failure
from loadbay.host.gpus import usable_gpus
from loadbay.models.backends.base import Estimate
from loadbay.models.backends.devices import fixed_gpu
from loadbay.models.backends.registry import backend_for


class GpuRoom:
    def __init__(self, config: Config, workers: int) -> None:
        self._config, self._workers = config, workers

    def take(self, spec: ModelSpec, wanted: Estimate, *, keep: bool = True) -> Iterator[Failure]:
        """Set the model's memory aside in every worker, or say why not. Absent GPUs are skipped."""
        copies: Counter[int] = Counter()

        def left(gpu: int) -> int:
            return self._free[gpu] - copies[gpu] * wanted.bytes

        for owned in self._owned_by_each_worker():
            seen = owned if self._config.deployment.gpus_per_worker else list(self._free)
            if (index := fixed_gpu(spec, len(seen))) is not None:
                copies.update(seen[index : index + 1] * wanted.replicas)
            elif wanted.replicas > 1:
                turns = owned if self._config.deployment.gpus_per_worker else self._pool
                start = turns.index(owned[0])
                copies.update(turns[(start + number) % len(turns)] for number in range(wanted.replicas))
            elif backend_for(spec).uses_ranks:
                copies.update(owned[: wanted.ranks])
            else:
                copies[max(owned, key=left)] += 1
        fullest = min(copies, key=left, default=None)
        if fullest is not None and left(fullest) < 0:
            yield gpu_shortage(spec, wanted, self._free[fullest], sharing=copies[fullest])
        elif keep:
            self._free.update({gpu: left(gpu) for gpu in copies})

    @cached_property
    def _free(self) -> dict[int, int]:
        gpus = usable_gpus()
        return {gpu.index: gpu.free for gpu in gpus if gpu.free is not None}

    @cached_property
    def _pool(self) -> list[int]:
        """TorchServe assigns GPUs in turn, from an unknown start. The emptiest are assumed to come first."""
        allowed = set(map(str, self._config.deployment.gpu_ids))
        places = {str(place): gpu for place, gpu in enumerate(self._free)}  # within CUDA_VISIBLE_DEVICES
        if not allowed or not allowed <= places.keys():  # One id that it cannot count makes it ignore all.
            allowed = set(places)
        pool = [gpu for place, gpu in places.items() if place in allowed]
        return sorted(pool, key=self._free.__getitem__, reverse=True)

    def _owned_by_each_worker(self) -> Iterator[list[int]]:
        pool, each = self._pool, self._config.deployment.gpus_per_worker or 1
        for worker in range(self._workers if len(pool) >= each else 0):
            yield [pool[(worker * each + place) % len(pool)] for place in range(each)]
