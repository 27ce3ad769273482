"""A function call that rank 0 has every rank make, and the ranks' replies to it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from loadbay.failures import Failure, LoadError, diagnose, traceback_text
from loadbay.models.ranks.rank_group import RankGroup

if TYPE_CHECKING:
    import torch

log = logging.getLogger("loadbay")

END_OF_LOAD = b"loaded"
"""Rank 0 sends this in place of a pickled call once the model has loaded on every rank."""


@dataclass
class RankState:
    """What one rank holds for one model. Each called function gets it as its first argument."""

    group: RankGroup
    device: torch.device
    model: Any = None


@dataclass(frozen=True)
class Reply:
    value: Any = None
    failures: Sequence[Failure] = ()


def reply_of(rank: int, work: Callable[..., Any], *arguments: Any) -> Reply:
    """Do the work, and return its value or its failures."""
    try:
        return Reply(work(*arguments))
    except BaseException as error:  # Some libraries raise SystemExit.
        log.error("loadbay: rank %d failed%s", rank, traceback_text(error))
        return Reply(failures=diagnose(error))


def values_of(replies: Sequence[Reply]) -> list[Any]:
    """Each rank's value. Raises the failures of the first rank that has any."""
    for rank, reply in enumerate(replies):
        if reply.failures:
            prefix = f"Rank {rank}: " if len(replies) > 1 else ""
            raise LoadError(*(replace(f, rank=rank, message=prefix + f.message) for f in reply.failures))
    return [reply.value for reply in replies]
