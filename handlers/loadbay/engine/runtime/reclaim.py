"""Returns the memory of unloaded models to the host and the device."""

import ctypes
import gc

import torch


def reclaim(*, collect: bool = True) -> None:
    """A collection walks every entry of an edited config, which takes long with thousands of models."""
    if collect:
        gc.collect()
    # With nothing to release, an older torch would create a context to release it from.
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    if any(map(torch.cuda.memory_reserved, gpus)):
        torch.cuda.empty_cache()
    # glibc keeps small freed blocks for reuse, and the kernel goes on counting them.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
