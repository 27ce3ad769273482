"""Applies `loadbay.allocator`."""

import os
from dataclasses import replace
from importlib import import_module

import torch

from loadbay.config.allocator import MINDSPORE_KEY
from loadbay.config.document import Document
from loadbay.config.schema import Settings
from loadbay.failures import Failure, Kind, LoadError, diagnose, summary
from loadbay.host.gpus import torch_has_cuda
from loadbay.host.private import using_private

# Importing BaseHandler starts CUDA's allocator, which reads its variables once. So we call its setter.
_SETTERS = ("_accelerator_setAllocatorSettings", "_cuda_cudaCachingAllocator_set_allocator_settings")
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_NPU_VARIABLE = "PYTORCH_NPU_ALLOC_CONF"


def apply_allocator(settings: Settings, document: Document) -> list[Failure]:
    """Call it before any model loads. Returns what an allocator refused."""
    values, where = dict(settings.allocator), document.where("loadbay", "allocator")
    try:
        if block_size := values.pop(MINDSPORE_KEY, None):
            import_module("mindspore").set_context(mempool_block_size=block_size)
        if values:
            _configure_torch(",".join(f"{key}:{value}" for key, value in values.items()))
    except (ImportError, LoadError) as error:
        return [replace(failure, where=where) for failure in diagnose(error)]
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        message, hint = "The allocator refused these settings.", "Correct them, or remove `allocator`."
        cause = summary(error)
        return [Failure(Kind.CONFIG_INVALID, message, stage="load", hint=hint, where=where, cause=cause)]
    return []


def _configure_torch(ours: str) -> None:
    # A call resets the settings that it leaves out, so the environment's are repeated. The last value wins.
    inherited = next(filter(None, map(os.environ.get, _VARIABLES)), None)
    setter = next((name for name in _SETTERS if hasattr(torch._C, name)), None)
    if setter or torch_has_cuda():  # An older torch for CPUs has no setter, and no allocator to set.
        setter = setter or _SETTERS[0]
        with using_private("torch", f"torch._C.{setter}"):
            getattr(torch._C, setter)(",".join(filter(None, [inherited, ours])))
    # torch_npu has an allocator of its own, which starts when a class imports it.
    os.environ[_NPU_VARIABLE] = ",".join(filter(None, [os.environ.get(_NPU_VARIABLE), ours]))
