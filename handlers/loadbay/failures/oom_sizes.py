"""The sizes in an out-of-memory error, and whether they show a full device or a fragmented pool."""

from dataclasses import replace
from typing import Any

from loadbay.failures.failure import Failure, Kind
from loadbay.failures.phrases import captured, search
from loadbay.failures.wording import human_bytes

# The first phrase to give a number wins.
_SIZE_PHRASES = (
    "tried to allocate {requested_bytes}",
    "trying to allocate {requested_bytes}",
    "attempting to allocate {requested_bytes}",
    "unable to mmap {requested_bytes}",
    "unable to allocate {requested_bytes}",
    "alloc HOST memory: {requested_bytes}",
    "alloc DEVICE memory: {requested_bytes}",
    "failed to allocate {requested_bytes}",
    "memory allocation of {requested_bytes}",
    "required size {requested_bytes}",
    "alloc size {requested_bytes}",
    "requested: {requested_bytes}",
    "of which {free_bytes} is free",
    "free memory size {free_bytes}",
    "{free_bytes} free",
    "total capacity of {total_bytes}",
    "total capacty of {total_bytes}",  # sic, in torch 2.1
    "{total_bytes} total capacity",
    "max allowed: {total_bytes}",
    "total mem size: {total_bytes}",
    "device limit: {total_bytes}",
    "{allocated_bytes} already allocated",
    "{allocated_bytes} is allocated by PyTorch",
    "MPS allocated: {allocated_bytes}",
    "{reserved_bytes} reserved in total",
    "{idle_bytes} is reserved by PyTorch but unallocated",
    "{idle_bytes} cached",
    "total idle mem {idle_bytes}",
    "anon-rss: {resident_bytes}",
)
_SHOWN_SIZES = {"requested_bytes": "requested", "free_bytes": "free", "total_bytes": "total"}
_TORCH_SETTING = "Set {}=expandable_segments:True (max_split_size_mb:128 where that is unsupported)."
_MINDSPORE_SETTING = "Raise mempool_block_size in mindspore.set_context, so that the pool is one block."
# ROCm's text names the CUDA variable, so CUDA comes last.
_REMEDIES = {
    "HIP out of memory": _TORCH_SETTING.format("PYTORCH_HIP_ALLOC_CONF"),
    "NPU out of memory": _TORCH_SETTING.format("PYTORCH_NPU_ALLOC_CONF"),
    "XPU out of memory": _TORCH_SETTING.format("PYTORCH_ALLOC_CONF"),
    "mindspore": _MINDSPORE_SETTING,
    "Memory not enough": _MINDSPORE_SETTING,
    "CUDA": _TORCH_SETTING.format("PYTORCH_CUDA_ALLOC_CONF"),
}


def with_sizes(failure: Failure, text: str) -> Failure:
    """A memory failure, with the sizes that `text` gives."""
    found: dict[str, Any] = dict(failure.details)
    for phrase in _SIZE_PHRASES:
        if match := search(phrase, text):
            found = captured(match) | found
    idle = found.pop("idle_bytes", None)
    if "allocated_bytes" in found:
        if idle is not None:
            found.setdefault("reserved_bytes", found["allocated_bytes"] + idle)
        elif "reserved_bytes" in found:
            idle = found["reserved_bytes"] - found["allocated_bytes"]
    sizes = [f"{human_bytes(found[key])} {word}" for key, word in _SHOWN_SIZES.items() if key in found]
    message, hint = failure.message, failure.hint
    if failure.kind is Kind.DEVICE_MEMORY and "runtime" not in found:
        remedy = next((remedy for phrase, remedy in _REMEDIES.items() if search(phrase, text)), None)
        if (fragmented := _fragmented(found, idle)) is not None:
            found["fragmented"] = fragmented
        if fragmented:
            message, hint = "The device has enough unused memory, but its pool is fragmented.", remedy or hint
        elif fragmented is None and remedy == _MINDSPORE_SETTING:
            hint = f"{hint} If much of the pool is idle, it is fragmented. {remedy}"
    if sizes:
        message = f"{message.removesuffix('.')}: {', '.join(sizes)}."
    return replace(failure, message=message, hint=hint, details=found)


def _fragmented(found: dict[str, Any], idle: int | None) -> bool | None:
    """Whether the request would fit in the pool's unused memory. None if the sizes are not known."""
    if idle is None or "requested_bytes" not in found:
        return None
    requested, free = found["requested_bytes"], found.get("free_bytes", 0)
    return bool(idle >= requested or free < requested <= free + idle)
