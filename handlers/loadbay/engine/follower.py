"""What a rank other than 0 has in place of an `Engine`."""

import multiprocessing
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from loadbay.config import Config, ModelSpec
from loadbay.engine.crash.marks import mark_of
from loadbay.engine.options import EngineOptions
from loadbay.engine.process import set_up_process
from loadbay.engine.runtime.allocator import apply_allocator
from loadbay.engine.runtime.reclaim import reclaim
from loadbay.host.processes.launcher import launcher
from loadbay.models.ranks.rank_group import RankGroup
from loadbay.models.ranks.rank_worker import follow


def start_following(config: Config, options: EngineOptions) -> None:
    journal = set_up_process(config, options)
    launcher.stop_idle_servers()
    apply_allocator(config.settings, config.document)  # Rank 0 reports what is refused.

    @contextmanager
    def guard(spec: ModelSpec) -> Iterator[Callable[[], None]]:
        """Only a rank's own record can say how it died."""
        with journal.load(mark_of(spec), spec.load_timeout) as record, journal.watch(record):
            yield journal.beat

    threading.Thread(
        target=follow, args=[options.ranks, guard, reclaim], name="loadbay-rank", daemon=True
    ).start()


def start_ranks(size: int) -> None:
    """Without torchrun: become rank 0, and start the other ranks. They end when the calling thread does."""
    group = RankGroup(uuid.uuid4().hex, 0, size)
    RankGroup.current = group
    if size > 1:
        torch.set_num_threads(1)  # as under torchrun, since ranks spin while they wait for each other
    for rank in range(1, size):
        arguments = (group.name, rank, size, os.getpid())
        multiprocessing.get_context("spawn").Process(target=_follow, args=arguments, daemon=True).start()


def _follow(name: str, rank: int, size: int, rank_0: int) -> None:
    group = RankGroup(name, rank, size)
    group.join()
    torch.set_num_threads(1)
    if os.getppid() == rank_0:  # It may have ended before this rank could ask to end with it.
        follow(group, lambda _: nullcontext(lambda: None), reclaim)
