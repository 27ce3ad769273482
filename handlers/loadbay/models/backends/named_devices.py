"""Devices that TorchScript code names. `map_location` moves weights, but leaves these as they are."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from loadbay.failures import Failure, Kind, LoadError, listed
from loadbay.files.formats.file_faults import fault
from loadbay.host.gpus import has_gpus, torch_has_cuda, visible_count
from loadbay.models.backends.devices import demands_gpu, named_gpu, on_gpu, takes_any_gpu

if TYPE_CHECKING:
    from loadbay.config import ModelSpec

_ACCELERATOR = re.compile(rb'torch\.device\("((?:cuda|mps|xpu|hpu|npu|xla)(?::\d{1,3})?)"\)|torch\.(cuda)\(')
# As an operator's argument. A comparison, such as `torch.eq(device, torch.device("cpu"))`, places nothing.
_ON_CPU = re.compile(rb'(?:device=|torch\.to\([^\n]{1,200}, )torch\.device\("cpu"\)')
_EXPORT_AGAIN = "Export it again: trace it on the device that serves it, or script it with `device=x.device`."


def devices_in(sources: list[bytes], saved_on: Iterable[str]) -> list[str]:
    """The devices that the code names. The CPU counts only in a file that has no other device."""
    found = (one for source in sources for one in _ACCELERATOR.findall(source))
    if accelerators := sorted({(named or called).decode() for named, called in found}):
        return accelerators
    return ["cpu"] if set(saved_on) <= {"cpu"} and any(map(_ON_CPU.search, sources)) else []


def only_gpu(named: list[str]) -> int | None:
    """The N of `cuda:N`, if the code names that GPU and no other."""
    indexes = [int(device[5:]) for device in named if device.startswith("cuda:")]
    return indexes[0] if len(indexes) == 1 else None


def warn_of_devices(spec: ModelSpec, named: list[str]) -> Iterator[Failure]:
    """This only warns, since it takes the loaded module to tell whether `forward` reaches that code."""
    if named and (outcome := _outcome(spec, named)):
        message = f"The code in {spec.path} names the device {listed(named, 3)}, {outcome}."
        yield replace(fault(spec, Kind.DEVICE_UNAVAILABLE, message, _EXPORT_AGAIN), severity="warning")


def _outcome(spec: ModelSpec, named: list[str]) -> str | None:
    """What follows from the names, if that is not what the config leads one to expect."""
    if named == ["cpu"]:
        if demands_gpu(spec):
            return "so on a GPU it fails wherever those tensors meet its weights"
        could_use_gpu = takes_any_gpu(spec) and has_gpus() and torch_has_cuda()
        return "as a trace made on the CPU does, so it runs on the CPU" if could_use_gpu else None
    index, chosen = only_gpu(named), named_gpu(spec)
    if not on_gpu(spec) or not all(device.startswith("cuda") for device in named):
        return "where the model does not run"
    if index is None or index == chosen:
        return None
    count = visible_count()
    if chosen is not None or (count is not None and index >= count):
        return "where the model does not run"
    return None if count == 1 else "so every worker runs it there"


def refuse_absent_device(spec: ModelSpec, module: Any) -> None:
    """Raises if every call of `forward` would make a tensor on a device that this host lacks."""
    graph = getattr(getattr(module, "forward", None), "inlined_graph", None)
    for node in graph.nodes() if graph else ():  # not those under an `if`
        if not any("Tensor" in output.type().annotation_str for output in node.outputs()):
            continue
        constants = (one.toIValue() for one in node.inputs() if one.type().kind() == "DeviceObjType")
        for device in ["cuda"] if node.kind() == "aten::cuda" else map(str, filter(None, constants)):
            if not _exists(device):
                message = f"The code of its `forward` names the device {device}, which this host lacks."
                raise LoadError(fault(spec, Kind.DEVICE_UNAVAILABLE, message, _EXPORT_AGAIN, device=device))


def _exists(device: str) -> bool:
    import torch

    kind, _, index = device.partition(":")
    if kind == "cuda":
        return int(index or 0) < torch.cuda.device_count()
    return kind not in ("mps", "xpu") or (hasattr(torch, kind) and getattr(torch, kind).is_available())
