"""The CPUs that TorchServe's frontend would find."""

import os
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from loadbay.host.cgroups import cpu_limits
from loadbay.host.system_files import read_or_empty

_TOPOLOGY = Path("/sys/devices/system/cpu")


@cache  # A rank is later pinned to some of them, and the answer must not change then.
def allowed_cpus() -> frozenset[int]:
    return frozenset(
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )


def cpu_count() -> int:
    return min([len(allowed_cpus()), *cpu_limits()])


def cpu_info() -> str:
    """Linux's description of each CPU. It is empty where that cannot be read."""
    return read_or_empty(Path("/proc/cpuinfo"))


def cores(cpus: Iterable[int], topology: Path = _TOPOLOGY) -> list[list[int]]:
    """These CPUs, grouped by the physical core that they are threads of."""
    by_core = defaultdict(list)
    for cpu in sorted(cpus):
        siblings = topology / f"cpu{cpu}" / "topology" / "thread_siblings_list"
        by_core[siblings.read_text() if siblings.exists() else str(cpu)].append(cpu)
    return list(by_core.values())
