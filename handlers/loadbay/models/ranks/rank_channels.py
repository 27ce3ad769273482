"""Rank 0's end of one model's sockets to the other ranks."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import torch

from loadbay.config import ModelSpec
from loadbay.host.telemetry.progress import report_progress
from loadbay.models.ranks.rank_calls import END_OF_LOAD, RankState, Reply, reply_of, values_of
from loadbay.models.ranks.rank_group import POLL_SECONDS, RankGroup, exit_after_death_of


class RankChannels:
    """Calls a function on the first `ranks` ranks, as `function(state, *arguments)`."""

    def __init__(self, group: RankGroup, ranks: int, device: torch.device) -> None:
        if ranks > 1 and device.type == "cuda":
            device = torch.device("cuda", group.rank)
        self.ranks, self.state = ranks, RankState(group, device)
        self._group = group
        self._connections: dict[int, Connection] = {}

    def open(self, spec: ModelSpec) -> None:
        """Tell each rank that a load of this model begins."""
        for rank in range(1, self.ranks):
            with _waiting_for(rank):
                self._connections[rank] = self._group.connect(rank)
        self._send(pickle.dumps((spec, self.state.device.type)))

    def end_load(self) -> None:
        self._send(END_OF_LOAD)
        self._wait_for_replies(Reply())

    def close(self) -> None:
        """Drop the model on every rank, after any step that is under way."""
        for connection in self._connections.values():
            self._group.run_collective(connection.close)
        self.state.model = None

    def call_independently(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """For work with no collective in it. Other models run meanwhile, and the caller may give it up."""
        self._send(pickle.dumps((function, arguments)))
        return self._wait_for_replies(Reply(function(self.state, *arguments)))

    def call_together(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Every rank finishes this call before any starts another such call, for any model."""
        if not self._connections:
            return values_of([reply_of(0, function, self.state, *arguments)])

        def call() -> list[Reply]:
            self._send(pickle.dumps((function, arguments)))
            return [reply_of(0, function, self.state, *arguments), *map(self._receive, self._connections)]

        return values_of(self._group.run_collective(call))

    def _wait_for_replies(self, own: Reply) -> list[Any]:
        replies = [own]
        for rank, connection in self._connections.items():
            with _waiting_for(rank):
                while not connection.poll(POLL_SECONDS):
                    pass
            replies.append(self._receive(rank))
            if replies[-1].failures:
                break
        return values_of(replies)

    def _send(self, message: bytes) -> None:
        for rank, connection in self._connections.items():
            try:
                connection.send_bytes(message)
            except ConnectionError:
                exit_after_death_of(rank)

    def _receive(self, rank: int) -> Reply:
        try:
            reply: Reply = self._connections[rank].recv()
        except (EOFError, ConnectionError):
            exit_after_death_of(rank)
        return reply


@contextmanager
def _waiting_for(rank: int) -> Iterator[None]:
    report_progress(waiting_for_rank=rank)
    yield
    report_progress(waiting_for_rank=None)
