"""NVIDIA's GPUs, from nvidia-smi: asking CUDA would take memory on each."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

VISIBLE = "CUDA_VISIBLE_DEVICES"

_QUERY = ["nvidia-smi", "--query-gpu=index,uuid,memory.free,compute_cap", "--format=csv,noheader,nounits"]
# ROCm, Jetson, WSL, and a container that was given the driver without its tools.
_OTHER_DRIVERS = ("/dev/kfd", "/dev/nvhost-gpu", "/dev/dxg", "/dev/nvidiactl")


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    free: int | None = field(compare=False)
    """None where the driver does not say, as under MIG."""
    capability: float

    def has_name(self, name: str) -> bool:
        return name == str(self.index) or (name.startswith("GPU-") and self.uuid.startswith(name))


def listed_gpus() -> list[Gpu]:
    """All of the host's GPUs. Device files cannot list them, since WSL2 has none."""
    try:
        table = subprocess.run(_QUERY, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [
        Gpu(int(index), uuid, int(free) << 20 if free.isdigit() else None, float(capability))
        for index, uuid, free, capability in re.findall(r"^(\d+), (\S+), (.+), (\d+\.\d+)$", table, re.M)
    ]


def usable_gpus(device_ids: Sequence[object] = ()) -> list[Gpu]:
    """The GPUs in CUDA_VISIBLE_DEVICES, which TorchServe sets for each worker, or else in `deviceIds`."""
    gpus, visible = listed_gpus(), os.environ.get(VISIBLE)
    if (visible is None and not device_ids) or "MIG-" in (visible or ""):
        return gpus
    names = list(map(str, device_ids)) if visible is None else visible.replace(" ", "").split(",")
    found = (next((gpu for gpu in gpus if gpu.has_name(name)), None) for name in names)
    # CUDA stops at the first entry that names no GPU.
    return list(dict.fromkeys(filter(None, found if visible is None else takewhile(bool, found))))


def frontend_names() -> list[str]:
    """The entries of CUDA_VISIBLE_DEVICES, as TorchServe's frontend splits it."""
    visible = os.environ.get(VISIBLE, "").rstrip(",")
    return visible.split(",") if visible else []


def frontend_gpu_count() -> int:
    """How many GPUs TorchServe hands out. It counts the variable's entries, even `-1`, and checks none."""
    return len(frontend_names()) or _listed_count(shutil.which("nvidia-smi"))


def has_gpus() -> bool:
    """Whether TorchServe would assign a GPU, and one is visible."""
    is_hidden = os.environ.get(VISIBLE, "0").partition(",")[0] in ("", "-1")
    return not is_hidden and frontend_gpu_count() > 0 and visible_count() != 0


def visible_count() -> int | None:
    """How many GPUs are visible. None where there may be some that nvidia-smi cannot count."""
    program, visible = shutil.which("nvidia-smi"), os.environ.get(VISIBLE)
    if "MIG-" in (visible or "") or (not program and any(map(os.path.exists, _OTHER_DRIVERS))):
        return None
    return _count(program, visible)


@cache
def _count(program: str | None, visible: str | None) -> int:
    """Cached, since every model's check asks. The arguments are only the cache's key."""
    return len(usable_gpus())


@cache
def _listed_count(program: str | None) -> int:
    return len(listed_gpus()) if program else 0


def torch_has_cuda() -> bool:
    """Whether torch was built for CUDA or ROCm. It reads torch's version.py, and does not import torch."""
    if module := sys.modules.get("torch.version"):
        build = vars(module)
    elif (package := find_spec("torch")) and package.origin:
        build = runpy.run_path(str(Path(package.origin).with_name("version.py")))
    else:
        return False
    return bool(build.get("cuda") or build.get("hip"))
