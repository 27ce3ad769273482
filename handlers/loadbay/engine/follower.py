"""What a rank other than 0 has in place of a `Worker`."""

import multiprocessing
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from loadbay.config import Config, ModelSpec
from loadbay.engine.crash.journal import Journal
from loadbay.engine.crash.marks import mark_of
from loadbay.models.ranks.rank_group import RankGroup
from loadbay.models.ranks.rank_worker import follow
from loadbay.engine.runtime.allocator import apply_allocator
from loadbay.engine.runtime.reclaim import reclaim
from loadbay.engine.engine import WorkerContext


def start_following(group: RankGroup, config: Config, context: WorkerContext) -> None:
    apply_allocator(config.settings, config.document)  # Rank 0 reports what is refused.
    journal = Journal(context.state_dir_for(config), context.connection, group.step_timeout, group.rank)

    @contextmanager
    def guard(spec: ModelSpec) -> Iterator[Callable[[], None]]:
        """Only a rank's own record can say how it died."""
        with journal.load(mark_of(spec), spec.load_timeout) as record, journal.watch(record):
            yield journal.beat

    threading.Thread(target=follow, args=[group, guard, reclaim], name="loadbay-rank", daemon=True).start()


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
    (group := RankGroup(name, rank, size)).join()
    torch.set_num_threads(1)
    if os.getppid() == rank_0:  # It may have ended before this rank could ask to end with it.
        follow(group, lambda _: nullcontext(lambda: None), reclaim)
