"""What TorchServe's frontend makes of this host's GPUs. A worker cannot tell, so only commands check it."""

import os
import re
from collections.abc import Iterator
from importlib.util import find_spec

from loadbay.config import Config
from loadbay.failures import Failure, Kind, listed
from loadbay.host.gpus import VISIBLE, frontend_gpu_count, frontend_names, listed_gpus, usable_gpus
from loadbay.host.properties import default_properties
from loadbay.models.backends.devices import accepts_gpu, demands_gpu


def check_frontend_gpus(config: Config) -> Iterator[Failure]:
    setting = f"{VISIBLE} is `{os.environ.get(VISIBLE, '')[:100]}`"
    if not all(re.fullmatch(r"[+-]?[0-9]{1,9}", name) for name in frontend_names()):
        message = f"{setting}. TorchServe takes only numbers there, and exits as it starts."
        hint = (
            "Write the numbers that `nvidia-smi -L` gives, with no spaces. For a MIG instance, unset it, "
            "and give a container that instance alone."
        )
        yield Failure(Kind.DEVICE_UNAVAILABLE, message, hint=hint)
        return
    count, ids = frontend_gpu_count(), list(map(str, config.document.top_level("deviceIds", [])))
    if not count or str(config.document.top_level("deviceType", "")).lower() == "cpu":
        return
    pool = list(map(str, range(count)))
    if not set(ids) <= set(pool):
        message = f"TorchServe ignores all of `deviceIds`, since it counts only GPUs 0 to {count - 1} here."
        hint = f"Name only those. They are counted within {VISIBLE}, if that is set."
        where = config.document.where("deviceIds")
        yield Failure(Kind.DEVICE_UNAVAILABLE, message, severity="warning", hint=hint, where=where)
    elif ids:
        pool = ids
    if config.deployment.gpus_per_worker and VISIBLE in os.environ:
        yield from _overwritten(config, pool, setting)


def _overwritten(config: Config, pool: list[str], setting: str) -> Iterator[Failure]:
    """The frontend sets the variable anew for a parallel worker, from numbers that start at 0."""
    allowed = usable_gpus()
    others = [str(gpu.index) for gpu in listed_gpus() if str(gpu.index) in pool and gpu not in allowed]
    if others and any(accepts_gpu(spec) or demands_gpu(spec) for spec in config.specs.values()):
        message = (
            f"{setting}, but TorchServe overwrites it for a worker with `parallelType`, "
            f"which would then use GPU {listed(others)}."
        )
        fix = f"`deviceIds: {[gpu.index for gpu in allowed]}`" if allowed else "`deviceType: cpu`"
        where = config.document.where("parallelType")
        yield Failure(Kind.DEVICE_UNAVAILABLE, message, hint=f"Unset it, and set {fix}.", where=where)


def system_metrics_would_fail() -> bool:
    """Wherever it counts a GPU, TorchServe's collector imports packages that TorchServe does not declare."""
    return frontend_gpu_count() > 0 and not (find_spec("nvgpu") and find_spec("pynvml"))


def check_system_metrics() -> Iterator[Failure]:
    key = "disable_system_metrics"
    disabled = os.environ.get(f"TS_{key.upper()}") or default_properties().get(key, "")
    if disabled.lower() != "true" and system_metrics_would_fail():
        message = (
            "Without nvgpu, TorchServe's system metrics log a traceback each minute on a host with a GPU."
        )
        hint = f"Set `{key}=true` in config.properties, as `loadbay serve` does on this host."
        yield Failure(Kind.DEPENDENCY_MISSING, message, severity="warning", hint=hint)
