"""Sends a copy of each answered request to its model's `shadow`, and compares the answers."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from loadbay.answer import Answer
from loadbay.api.call import Call, Done, OnEvent, Part
from loadbay.engine.lifecycle.splits import leads_to
from loadbay.engine.lifecycle.store import ModelStore
from loadbay.engine.releases.agreement import agree
from loadbay.engine.releases.results import Draw
from loadbay.engine.scheduling.runner_pool import Runner
from loadbay.failures import traceback_text

log = logging.getLogger("loadbay")

_MOST_IN_HAND = 8
"""Copies that one shadow has yet to answer. Each holds a request's body and its real answer."""


@dataclass
class _Tally:
    model: str
    requests: int = 0
    errors: int = 0
    agreed: int = 0
    dropped: int = 0
    seconds: float = 0


class Shadows:
    """A copy is sent once the real answer has gone, and all work on it is done on a thread of its own."""

    def __init__(
        self, store: ModelStore, send: Callable[[Call, str, OnEvent], bool], is_busy: Callable[[str], bool]
    ) -> None:
        """`send` gives a copy to a model, or returns False. `is_busy` says if requests wait for one."""
        self._store, self._send, self._is_busy = store, send, is_busy
        self._tallies: dict[str, _Tally] = {}
        self._in_hand: Counter[str] = Counter()
        self._unreported: set[str] = set()
        self._runner: Runner | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def follow(self, call: Call, draw: Draw, real: Answer | None) -> None:
        """`real` is None for an answer that was streamed, which no shadow can be compared with."""
        for name in draw.names:
            spec = self._store[name].spec
            if spec and spec.shadow and not self._may_reach(spec.shadow, draw.model):
                self._offer(name, spec.shadow, call, draw.model, real)

    def report(self) -> None:
        with self._lock:
            unreported, self._unreported = self._unreported, set()
            tallies = {name: dict(vars(self._tallies[name])) for name in unreported}
        for name, tally in tallies.items():
            seconds = tally.pop("seconds")
            tally["mean_seconds"] = round(seconds / tally["requests"], 6) if tally["requests"] else None
            self._store.show_results(name, shadow=tally)

    def model_changed(self, model: str) -> None:
        """A shadow's figures describe one revision of it."""
        with self._lock:
            for name, tally in self._tallies.items():
                if tally.model == model:
                    self._tallies[name] = _Tally(model)
                    self._unreported.add(name)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._runner:
                self._runner.stop()

    def _may_reach(self, shadow: str, model: str) -> bool:
        """Through a split, a copy could come back to the real model, and run there twice."""
        return shadow in self._store and leads_to(model, {shadow: 1}, self._store)

    def _offer(self, name: str, shadow: str, call: Call, model: str, real: Answer | None) -> None:
        with self._lock:
            if name not in self._tallies or self._tallies[name].model != shadow:
                self._tallies[name] = _Tally(shadow)
            tally = self._tallies[name]
            if not real or self._in_hand[shadow] >= _MOST_IN_HAND or self._is_closed or self._is_busy(model):
                tally.dropped += 1
                self._unreported.add(name)
                return
            self._in_hand[shadow] += 1
            self._runner = self._runner or Runner().start()
        self._runner.run(partial(self._copy, name, tally, call, real))

    def _copy(self, name: str, tally: _Tally, call: Call, real: Answer) -> None:
        started = time.monotonic()

        def on_event(event: Part | Done) -> None:
            if isinstance(event, Done) and self._runner:
                seconds = time.monotonic() - started
                self._runner.run(partial(self._count, name, tally, real, event.answer, seconds))

        try:
            is_sent = tally.model in self._store and self._send(call, tally.model, on_event)
        except Exception as error:
            log.error("loadbay: a request could not be sent to %s%s", tally.model, traceback_text(error))
            is_sent = False
        if not is_sent:
            self._count(name, tally, real, None, 0)

    def _count(self, name: str, tally: _Tally, real: Answer, answer: Answer | None, seconds: float) -> None:
        has_agreed = answer and agree(real, answer)
        with self._lock:
            self._in_hand[tally.model] -= 1
            self._unreported.add(name)
            if not answer or answer.status == 429:
                tally.dropped += 1
                return
            tally.requests += 1
            tally.seconds += seconds
            if answer.is_error:  # A 400 too, since the real model took the same request.
                tally.errors += 1
            elif has_agreed:
                tally.agreed += 1
