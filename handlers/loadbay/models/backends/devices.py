"""Whether a model is meant for a GPU, and whether that GPU exists. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from loadbay.failures import Failure, Kind
from loadbay.host.gpus import has_gpus, torch_has_cuda, visible_count
from loadbay.models.backends.registry import backend_for

if TYPE_CHECKING:
    from loadbay.config import ModelSpec


def asks_for_gpu(spec: ModelSpec) -> bool:
    """The config asks for a GPU, whether or not the backend can use one."""
    wanted = spec.wanted_device
    return wanted.startswith("cuda") or (wanted == "auto" and spec.deployment.device_type == "gpu")


def takes_any_gpu(spec: ModelSpec) -> bool:
    """The config leaves the choice to the server."""
    return spec.wanted_device == "auto" and spec.deployment.device_type != "cpu"


def demands_gpu(spec: ModelSpec) -> bool:
    """The config asks for a GPU, so the model must not fall back to the CPU."""
    return asks_for_gpu(spec) and backend_for(spec).uses_gpus(spec)


def accepts_gpu(spec: ModelSpec) -> bool:
    """The model runs on the GPU that the server assigns, if any."""
    return takes_any_gpu(spec) and backend_for(spec).uses_gpus(spec)


def on_gpu(spec: ModelSpec) -> bool:
    """Whether the model will run on a GPU. Without `deviceType`, a worker gets one if the host has any."""
    return demands_gpu(spec) or (has_gpus() and torch_has_cuda() and accepts_gpu(spec))


def named_gpu(spec: ModelSpec) -> int | None:
    """The N of `cuda:N`."""
    kind, _, index = spec.wanted_device.partition(":")
    return int(index) if kind == "cuda" and index else None


def fixed_gpu(spec: ModelSpec, visible: int) -> int | None:
    """The GPU that the config names, or else the one that the model's file needs, if the worker sees it."""
    if (index := named_gpu(spec)) is not None:
        return index
    index = backend_for(spec).required_gpu(spec)
    return index if index is not None and index < visible else None


def check_gpu(spec: ModelSpec) -> Iterator[Failure]:
    if not demands_gpu(spec):
        if has_gpus() and not torch_has_cuda() and accepts_gpu(spec):
            message = "This host has a GPU, but torch was built without CUDA, so the model runs on the CPU."
            hint = "Install a CUDA build of torch, or say so with `device: cpu`."
            yield Failure(Kind.DEVICE_UNAVAILABLE, message, severity="warning", hint=hint, model=spec.name)
    elif (count := visible_count()) is not None:  # Otherwise only torch can say, at the load.
        yield from absent_gpu(spec, count)


def absent_gpu(spec: ModelSpec, visible: int) -> Iterator[Failure]:
    """Check that the model's GPU is among the `visible` ones, and that torch can use it."""
    count = min(visible, spec.deployment.gpus_per_worker or visible)
    if not count:
        problem, fix = "no GPU is visible", "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    elif not torch_has_cuda():
        problem, fix = "torch was built without CUDA", "Install a CUDA build of torch"
    elif (named_gpu(spec) or 0) >= count:
        seen = "only cuda:0" if count == 1 else f"cuda:0 to cuda:{count - 1}"
        problem, fix = f"the worker sees {seen}", "Name a GPU that it sees"
    else:
        return
    is_auto = spec.wanted_device == "auto"
    yield Failure(
        Kind.DEVICE_UNAVAILABLE,
        f"It is to run on {'a GPU' if is_auto else spec.wanted_device}, but {problem}.",
        hint=f"{fix}, or set `device: cpu`.",
        model=spec.name,
        where=spec.document.where("deviceType") if is_auto else spec.device_where,
        details={"device": spec.wanted_device, "visible_gpus": count},
    )


def refuse_neuron_core(spec: ModelSpec) -> Failure:
    """The failure for a model with `device: neuron:N` whose backend cannot use a NeuronCore."""
    return Failure(
        Kind.CONFIG_INVALID,
        f"`device` is {spec.wanted_device}, but {spec.path} is not compiled for Neuron.",
        hint="Compile it, or give it `device: cpu`.",
        model=spec.name,
        where=spec.device_where,
        details={"runtime": "neuron"},
    )
