"""TorchServe's gauges of the host."""

import re
import subprocess
from collections.abc import Iterator

import psutil

_MB, _GB = 1 << 20, 1 << 30
_CPU_SAMPLE_SECONDS = 0.1
_GPU_QUERY = [
    "nvidia-smi",
    "--query-gpu=index,memory.used,memory.total,utilization.gpu",
    "--format=csv,noheader,nounits",
]

Gauge = tuple[str, float, tuple[str, ...]]
"""Its name, its value, and its labels' values."""


def system_gauges() -> list[Gauge]:
    """This blocks for a moment."""
    memory, disk = psutil.virtual_memory(), psutil.disk_usage("/")
    values = {
        "CPUUtilization": psutil.cpu_percent(_CPU_SAMPLE_SECONDS),
        "MemoryUsed": memory.used / _MB,
        "MemoryAvailable": memory.available / _MB,
        "MemoryUtilization": memory.percent,
        "DiskUsage": disk.used / _GB,
        "DiskAvailable": disk.free / _GB,
        "DiskUtilization": disk.percent,
    }
    try:
        table = subprocess.run(_GPU_QUERY, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        table = ""
    return [*((name, value, ("Host",)) for name, value in values.items()), *gpu_gauges(table)]


def gpu_gauges(table: str) -> Iterator[Gauge]:
    """nvidia-smi gives `[N/A]` for what the driver does not say, as under MIG."""
    for index, used, total, busy in re.findall(r"^(\d+), (.+), (.+), (.+)$", table, re.MULTILINE):
        labels = ("Host", index)
        if used.isdecimal() and total.isdecimal() and int(total):
            yield "GPUMemoryUsed", float(used), labels
            yield "GPUMemoryUtilization", 100 * int(used) / int(total), labels
        if busy.isdecimal():
            yield "GPUUtilization", float(busy), labels
