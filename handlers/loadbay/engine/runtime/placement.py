"""Chooses the device that a model loads on."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from loadbay.config import ModelSpec
from loadbay.failures import LoadError
from loadbay.host.gpus import has_gpus, torch_has_cuda
from loadbay.model import Model
from loadbay.models.backends.devices import absent_gpu, accepts_gpu, demands_gpu, fixed_gpu
from loadbay.models.backends.registry import backend_for

CPU = torch.device("cpu")


def assigned_device(gpu_id: int | None) -> torch.device:
    """The frontend's choice. `gpu_id` counts all GPUs; a parallel worker sees only its own."""
    # It assigns one even where CUDA_VISIBLE_DEVICES hides them all, or names one that is not there.
    if gpu_id is None or not torch_has_cuda() or not (torch.cuda.is_available() or has_gpus()):
        return CPU
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", gpu_id if gpu_id < torch.cuda.device_count() else 0)


def first_gpu_id() -> int | None:
    """The `gpu_id` of a worker that no frontend has started."""
    return 0 if torch.cuda.is_available() else None


def place(spec: ModelSpec, assigned: torch.device, peers: Iterable[Model] = ()) -> torch.device:
    """Raises `LoadError` if the device is absent. Under `none`, and on Neuron, torch's device is the CPU."""
    if not demands_gpu(spec) and not (assigned.type == "cuda" and accepts_gpu(spec)):
        return CPU
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if failures := [replace(failure, stage="load") for failure in absent_gpu(spec, visible)]:
        raise LoadError(*failures)
    if (index := fixed_gpu(spec, visible)) is not None:
        return torch.device("cuda", index)
    each = spec.deployment.gpus_per_worker
    if assigned.type == "cuda" and not each:
        return assigned
    owned = [torch.device("cuda", index) for index in range(min(visible, each or visible))]
    if len(owned) == 1 or (spec.deployment.ranks > 1 and backend_for(spec).uses_ranks):
        return owned[0]
    # Prefer the GPU of a model that it uses, so that the two can pass tensors.
    return next((peer.device for peer in peers if peer.device in owned), None) or max(owned, key=usable_bytes)


def spread(spec: ModelSpec, first: torch.device, replicas: int) -> list[torch.device]:
    """A device for each replica. Unless the model names its GPU, they take them in turn, as workers do."""
    visible = torch.cuda.device_count() if first.type == "cuda" else 0
    if not visible or fixed_gpu(spec, visible) is not None:
        return [first] * replicas
    gpus = list(range(min(visible, spec.deployment.gpus_per_worker or visible)))
    listed = spec.deployment.gpu_ids
    if first.index in listed and not spec.deployment.gpus_per_worker:
        gpus = [gpu for gpu in gpus if gpu in listed]
    start = gpus.index(first.index)
    return [torch.device("cuda", gpus[(start + number) % len(gpus)]) for number in range(replicas)]


def usable_bytes(gpu: torch.device) -> int:
    """What the device has free, and what this process's pool holds idle on it."""
    idle = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return torch.cuda.mem_get_info(gpu)[0] + idle


def pinned(device: torch.device) -> AbstractContextManager[Any]:
    """Makes a bare `.cuda()` on this thread mean the model's GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
