"""Whether this machine has the devices and tools that the model's settings call for."""

import os
import shutil
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError, human_bytes, listed
from loadbay.host.gpus import usable_gpus, visible_count
from loadbay.host.private import using_private
from loadbay.models.backends.deepspeed.ds_config import DsConfig
from loadbay.models.backends.devices import absent_gpu

SHARED_MEMORY = Path("/dev/shm")
SHM_OP = "deepspeed_shm_comm"
RANK_SHARED_BYTES = 67 << 20  # `allreduce_workspace` in DeepSpeed's csrc/cpu/comm/shm.cpp
_NO_OTHER_OP = "Inference needs no other op: leave DS_BUILD_OPS unset, and ignore async_io and sparse_attn."


def check_cpu(spec: ModelSpec, settings: DsConfig, ranks: int) -> Iterator[Failure]:
    """`ranks` is how many the model is split over."""
    if settings.dtype == "float16":
        yield from _check_float16(spec.where("dtype") if spec.dtype else settings.where("dtype"))
    if ranks == 1:
        return
    where, slower = spec.document.where("torchrun"), "so the ranks will use gloo, at about half the speed"
    if lacking := _missing_tools():
        message = f"DeepSpeed's shared-memory all-reduce cannot be built without {listed(lacking)}, {slower}."
        hint = f"Install what is missing, to build the op {SHM_OP}. {_NO_OTHER_OP}"
        yield Failure(Kind.DEPENDENCY_MISSING, message, severity="warning", hint=hint, where=where)
    yield from _check_shared_memory(ranks, slower, where)


def check_gpus(spec: ModelSpec, settings: DsConfig, ranks: int) -> Iterator[Failure]:
    """A worker needs a GPU for each of its ranks, even if the model is split over fewer `ranks`."""
    document, needed, ids = spec.document, spec.deployment.ranks, spec.deployment.gpu_ids
    if (visible := visible_count()) is None:  # Only torch can say, at the load.
        return
    gpus = usable_gpus(ids)
    if len(gpus) < needed:
        found = f"{len(gpus) or 'none'} can be used here{' of `deviceIds`' if ids and gpus else ''}"
        noun = "GPUs" if needed > 1 else "GPU"
        message = f"The worker needs {needed} {noun}, one for each rank, and {found}."
        hint = "Check `nvidia-smi`, or set `device: cpu`."
        if gpus:
            hint = "Lower `nproc-per-node`, or give it more."
        asked = document.where("deviceType") if spec.wanted_device == "auto" else spec.device_where
        where = document.where("deviceIds") if ids and gpus else asked
        yield Failure(Kind.DEVICE_UNAVAILABLE, message, hint=hint, where=where)
    if not gpus:
        return
    yield from absent_gpu(spec, visible)
    least = min(gpu.capability for gpu in gpus)
    if settings.dtype == "bfloat16" and least < 8:
        message = f"bfloat16 needs a GPU of compute capability 8.0, and one here has {least}."
        where = spec.where("dtype") if spec.dtype else settings.where("dtype")
        yield Failure(Kind.DEVICE_UNAVAILABLE, message, hint="Set `dtype` to float16.", where=where)
    if ranks > 1:
        yield from _check_shared_memory(ranks, "so NCCL may fail to start", document.where("torchrun"))


def _check_float16(where: str | None) -> Iterator[Failure]:
    """Whether this CPU runs float16, by the same test as DeepSpeed's."""
    import torch

    try:
        with using_private("torch", "torch.ops.mkldnn._is_mkldnn_fp16_supported"):
            supported = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported()
    except LoadError as error:
        yield from error.failures
        return
    if not supported:
        message, hint = "DeepSpeed cannot run float16 on this CPU.", "Set `dtype` to float32 or bfloat16."
        yield Failure(Kind.DEVICE_UNAVAILABLE, message, hint=hint, where=where)


def _missing_tools() -> list[str]:
    """The missing tools that a build of the op needs. None are needed if DeepSpeed came with it built."""
    package = find_spec("deepspeed")
    if package and package.origin and any(Path(package.origin).parent.glob(f"ops/**/{SHM_OP}_op*.so")):
        return []
    path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    compiler = (os.environ.get("CXX", "").split() or ["c++"])[0]
    found = {"a C++ compiler": shutil.which(compiler, path=path), "ninja": shutil.which("ninja", path=path)}
    return [name for name, program in found.items() if not program]


def _check_shared_memory(ranks: int, outcome: str, where: str | None) -> Iterator[Failure]:
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    wanted = ranks * RANK_SHARED_BYTES
    if free < wanted:
        yield Failure(
            Kind.HOST_MEMORY,
            f"The ranks want {human_bytes(wanted)} in /dev/shm, which has {human_bytes(free)}, {outcome}.",
            severity="warning",
            hint="Give Docker `--shm-size=1g`, or in Kubernetes mount an emptyDir of medium Memory there.",
            where=where,
            details={"requested_bytes": wanted, "free_bytes": free},
        )
