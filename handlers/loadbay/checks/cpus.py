"""How the host's CPUs are divided among an archive's workers and ranks."""

import os
from collections.abc import Iterator, Sequence

from loadbay.config import Config
from loadbay.failures import Failure, Kind, counted
from loadbay.host.processors import allowed_cpus, cores, cpu_count


def threads_each(processes: int) -> int:
    """A process gets one thread for each of its physical cores, since a second slows matrix work."""
    usable = min(cpu_count(), len(cores(allowed_cpus())))
    return max(1, usable // processes)


def cpus_of_rank(rank: int, ranks: int, by_core: Sequence[Sequence[int]]) -> set[int]:
    """The rank's range of whole cores, or else of CPUs. With fewer CPUs than ranks, each gets them all."""
    units = by_core if len(by_core) >= ranks else [[cpu] for core in by_core for cpu in core]
    if len(units) >= ranks:
        units = units[rank * len(units) // ranks : (rank + 1) * len(units) // ranks]
    return {cpu for unit in units for cpu in unit}


def check_cpus(config: Config) -> Iterator[Failure]:
    workers = config.deployment.workers
    processes, cpus = workers.count * workers.ranks, cpu_count()
    if workers.ranks == 1 or processes <= cpus:
        return
    allowed = allowed_cpus()
    if len(allowed) == 1 and (os.cpu_count() or 1) > 1:
        message = f"All {processes} ranks are pinned to CPU {min(allowed)}, of this host's {os.cpu_count()}."
        hint = "Widen `taskset` or the container's cpuset, and unset OMP_PROC_BIND and KMP_AFFINITY."
    else:
        message = f"{processes} ranks would share {counted(cpus, 'CPU')}."
        hint = "Lower `nproc-per-node` or the number of workers, or give the server more CPUs."
    yield Failure(
        Kind.PARALLELISM,
        f"{message} Ranks spin while they wait for each other, so every step will be slow.",
        severity="warning",
        hint=hint,
        where=config.document.where("torchrun"),
        details={"ranks": processes, "cpus": cpus},
    )
