"""Runs ranks as threads of this process, so that a check can try a split without starting any."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from loadbay.models.ranks.all_reduce import simulate

T = TypeVar("T")


def run_as_ranks(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Each job's result. Their all-reduces sum over the jobs. Raises if any fails, or falls out of step."""
    barrier = threading.Barrier(len(jobs))
    offered: dict[int, torch.Tensor] = {}

    def run(rank: int) -> T:
        def reduce(tensor: torch.Tensor) -> None:
            offered[rank] = tensor.flatten()
            barrier.wait()
            total = torch.stack([offered[one] for one in range(len(jobs))]).sum(0)
            barrier.wait()
            tensor.copy_(total.view_as(tensor))

        simulate(reduce)
        try:
            result = jobs[rank]()
            reduce(torch.zeros(0))  # This fails if another rank has an all-reduce left.
        except BaseException:
            barrier.abort()
            raise
        return result

    with ThreadPoolExecutor(len(jobs), "loadbay-simulated-rank") as threads:
        return list(threads.map(run, range(len(jobs))))
