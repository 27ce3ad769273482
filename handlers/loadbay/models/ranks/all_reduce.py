"""Keeps the ranks' all-reduces in step, even when one rank fails.

A shared-memory all-reduce has no timeout, and pairs calls by their order alone. So a model's calls are
recorded at its load, when nothing is sent, and a rank that fails in mid-step makes the rest with zeros.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

AllReduce = Callable[[torch.Tensor], object]

_thread = threading.local()
_over_shared_memory: dict[torch.dtype, AllReduce] = {}


class Reduction(NamedTuple):
    """One recorded all-reduce."""

    width: int
    dtype: torch.dtype
    per_token: bool
    """Whether it has a row for each token, or one for each sequence."""


def all_reduce(tensor: torch.Tensor) -> None:
    """Sum the tensor over the ranks, in place. Call it inside `recording` or `replaying`."""
    _thread.reduce(tensor)


def use_shared_memory(function: AllReduce, dtypes: Iterable[torch.dtype]) -> None:
    """Have CPU tensors of these types reduced by `function`, and not by gloo."""
    _over_shared_memory.update(dict.fromkeys(dtypes, function))


def simulate(function: AllReduce) -> None:
    """Have this thread's all-reduces made by `function`, and not between processes."""
    _thread.simulated = function


def transport(device: torch.device, dtype: torch.dtype) -> str:
    if device.type == "cuda":
        return "nccl"
    return "shm" if dtype in _over_shared_memory else "gloo"


@contextmanager
def recording(tokens: int) -> Iterator[list[Reduction]]:
    """List this thread's all-reduces in a step of one sequence, and send nothing."""
    recorded: list[Reduction] = []

    def record(tensor: torch.Tensor) -> None:
        width = tensor.shape[-1]
        recorded.append(Reduction(width, tensor.dtype, tensor.numel() == tokens * width))

    _thread.reduce = record
    yield recorded


@contextmanager
def replaying(recorded: list[Reduction], tokens: int, sequences: int, device: torch.device) -> Iterator[None]:
    """Make exactly the recorded all-reduces, however the block ends."""
    due = [((tokens if one.per_token else sequences) * one.width, one.dtype) for one in reversed(recorded)]

    def reduce(tensor: torch.Tensor) -> None:
        if not due or due[-1] != (tensor.numel(), tensor.dtype):
            raise RuntimeError("The model made an all-reduce that it did not make when it was loaded.")
        if simulated := getattr(_thread, "simulated", None):
            simulated(tensor)
        elif transport(device, tensor.dtype) == "shm":
            _over_shared_memory[tensor.dtype](tensor)
        else:
            dist.all_reduce(tensor)
        due.pop()

    _thread.reduce = reduce
    try:
        yield
        if due:
            raise RuntimeError("The model left out an all-reduce that it made when it was loaded.")
    finally:
        while due:
            reduce(torch.zeros(due[-1][0], dtype=due[-1][1], device=device))
