"""Gives this process its share of the CPUs."""

import logging
import os
from contextlib import suppress

import psutil
import torch

from loadbay.checks.cpus import cpus_of_rank, threads_each
from loadbay.config import Config
from loadbay.host.processors import allowed_cpus, cores
from loadbay.models.ranks.rank_group import RankGroup

log = logging.getLogger("loadbay")


def take_cpus(config: Config, workers: int, group: RankGroup) -> None:
    rank, ranks = group.rank, group.size
    if not _user_set_threads(config):
        torch.set_num_threads(threads_each(workers * ranks))
    os.environ.setdefault("RAYON_NUM_THREADS", str(torch.get_num_threads()))  # the tokenizers' pool
    cpus = set(allowed_cpus())
    if ranks > 1 and config.settings.device != "none":
        cpus = cpus_of_rank(rank, ranks, cores(cpus))
        for thread in psutil.Process().threads():  # Affinity is per thread, and new threads inherit it.
            with suppress(OSError):
                os.sched_setaffinity(thread.id, cpus)
    log.info("loadbay: %d torch threads on %d CPUs", torch.get_num_threads(), len(cpus))


def _user_set_threads(config: Config) -> bool:
    if config.deployment.sets_threads or os.environ.get("MKL_NUM_THREADS"):
        return True
    # Under torchrun, TorchServe sets it to 1 whether or not anyone asked.
    defaults = ("", "1") if "TORCHELASTIC_RUN_ID" in os.environ else ("",)
    return os.environ.get("OMP_NUM_THREADS", "") not in defaults
