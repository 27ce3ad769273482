"""One call in the frontend, from its arrival until its client has had the last event."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from loadbay.api.call import Call, Done, Part
from loadbay.frontends.server.messages import Acknowledge

if TYPE_CHECKING:
    from loadbay.frontends.server.pool import Pool
    from loadbay.frontends.server.worker_process import WorkerProcess


class Ticket:
    def __init__(self, call: Call, model: str, pool: Pool, patience: float) -> None:
        """`patience` is for how many seconds it may wait to run."""
        self.call, self.model, self._pool, self.patience = call, model, pool, patience
        self.size = len(call.body) + sum(len(one.content) for one in call.fields.values())
        self.arrived = self.read_at = time.monotonic()
        self.asked_as: tuple[str, str | None] | None = None
        self.worker: WorkerProcess | None = None
        self.slot = self.sends = self.unsent_bytes = 0
        self.on_answered: Callable[[float, float], None] | None = None
        """If a model has answered it, this is told when it arrived and when it began to run."""
        self._events: deque[Part | Done] = deque()
        self._waiter: asyncio.Future[None] | None = None

    @property
    def has_run(self) -> bool:
        return bool(self.worker and self.worker.running[self.slot])

    def put(self, event: Part | Done) -> None:
        if not self._events:
            self.read_at = time.monotonic()
        self.unsent_bytes += len(event.answer.body)
        self._events.append(event)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def next_event(self) -> Part | Done:
        """Ask once the part before has been sent. Empty parts are passed over."""
        while True:
            while not self._events:
                self._waiter = asyncio.get_running_loop().create_future()
                await self._waiter
            event = self._events.popleft()
            if isinstance(event, Done):
                return event
            if size := len(event.answer.body):
                self.read_at, self.unsent_bytes = time.monotonic(), self.unsent_bytes - size
                if self.worker:
                    self.worker.send(Acknowledge(self.call.id, size))
                return event

    def cancel(self) -> None:
        """Its client has left. It does nothing once the call has ended."""
        self._pool.cancel(self)
