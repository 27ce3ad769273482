"""The host's Neuron devices, read from /dev, sysfs or `neuron-ls`. Starting the runtime would claim cores.

Nothing here is opened for writing: in the driver's sysfs, a write clears a counter or resets a device.
"""

import json
import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from loadbay.host.system_files import read_or_empty

ROOT = Path("/")

_LIST_SECONDS = 5
_PAIRED = ("trn2", "trn3")
"""By default, two of their physical cores make one logical core."""


@dataclass(frozen=True)
class Inventory:
    devices: int
    cores: int | None
    """Logical cores, as the runtime hands them out. None when the host does not say."""
    family: str | None = None
    """`inf1`, `inf2`, `trn1` and so on."""


def inventory() -> Inventory:
    folders = _device_folders()
    # `core_count` is readable only by root, and `arch_type` is the same on inf2 and trn2.
    counts = [len(_numbered(folder, "neuron_core")) for folder in folders]
    if not counts:
        return Inventory(0, 0)
    family = read_or_empty(folders[0] / "info/architecture/instance_type").lower() or None
    if not all(counts):
        return Inventory(len(folders), _listed_cores(), family)
    paired = family in _PAIRED and os.environ.get("NEURON_LOGICAL_NC_CONFIG", "").strip() != "1"
    return Inventory(len(folders), sum(counts) // (2 if paired else 1), family)


def host_core_numbers() -> set[int]:
    """The cores of the devices here, numbered as on the whole host. A container is given them so."""
    host = inventory()
    each = (host.cores or 0) // max(1, host.devices)
    devices = (int(folder.name.removeprefix("neuron")) for folder in _device_folders())
    return {device * each + core for device in devices for core in range(each)}


def memory_figures() -> dict[str, int]:
    """The kernel's free and cached memory, and what the driver has handed out. Any may be absent."""
    lines = re.findall(r"^(MemFree|Cached): +(\d+) kB", read_or_empty(ROOT / "proc/meminfo"), re.MULTILINE)
    names = {"MemFree": "mem_free_bytes", "Cached": "cached_bytes"}
    figures = {names[name]: int(kib) << 10 for name, kib in lines}
    cores = [folder / core for folder in _device_folders() for core in _numbered(folder, "neuron_core")]
    for pool in ("host", "device"):
        # `total` is what is in use now; `present` is only the size of the last change.
        totals = [read_or_empty(core / f"stats/memory_usage/{pool}_mem/total") for core in cores]
        if used := [int(total) for total in totals if total.isdecimal()]:
            figures[f"neuron_{pool}_bytes"] = sum(used)
    return figures


def _device_folders() -> list[Path]:
    """A container has only its own devices in /dev, under the host's numbers, but may see all in sysfs."""
    return [ROOT / "sys/devices/virtual/neuron_device" / name for name in _numbered(ROOT / "dev", "neuron")]


def _numbered(folder: Path, prefix: str) -> list[str]:
    try:
        return sorted(entry.name for entry in folder.iterdir() if re.fullmatch(rf"{prefix}\d+", entry.name))
    except OSError:
        return []


@cache  # The first check fills the cache, so that a worker starts no process once its runtime is up.
def _listed_cores() -> int | None:
    with suppress(OSError, subprocess.SubprocessError, ValueError, KeyError, TypeError):
        command = ["neuron-ls", "--json-output"]
        listing = subprocess.run(command, capture_output=True, check=True, timeout=_LIST_SECONDS).stdout
        return sum(int(device["nc_count"]) for device in json.loads(listing)) or None
    return None
