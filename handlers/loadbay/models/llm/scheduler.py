"""Decides which generations are in each step of a model, within the size of its key-value cache.

transformers' own continuous batching (5.27) gave the same tokens at about the same speed: on SmolLM2-135M, a
step took 12% longer for one sequence and 7% less for eight. But it runs the model and samples in its own
loop, outside the steps that keep the ranks together when one fails, and it shares only whole pages.
"""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from itertools import count
from weakref import WeakValueDictionary

from loadbay.failures import LoadError, traceback_text
from loadbay.host.thread_count import inherit_thread_count
from loadbay.model import BadRequest
from loadbay.models.llm.engine import Engine
from loadbay.models.llm.generation import Generation
from loadbay.models.llm.prefix_cache import Kept, Prefixes, shared_length

log = logging.getLogger("loadbay")

_WORTH_WAITING = 32  # tokens

_schedulers: WeakValueDictionary[Engine, Scheduler] = WeakValueDictionary()
_schedulers_lock = threading.Lock()


def scheduler_for(name: str, engine: Engine) -> Scheduler:
    """The engine's only scheduler, however many models use it. Two would mix their sequences in its cache."""
    with _schedulers_lock:
        return _schedulers.setdefault(engine, Scheduler(name, engine))


@dataclass
class _Running:
    generation: Generation
    cached: int = 0
    has_begun: bool = False
    """Whether its room in the cache has been reserved."""
    suspect: bool = False
    """It was in a step that failed, so it runs alone until it has given another token."""

    @property
    def unread(self) -> int:
        return len(self.generation.tokens) - self.cached

    @property
    def scope(self) -> bytes | None:
        return self.generation.prompt.cache_scope


class Steps(ABC):
    """Moves a model's generations on. Any thread may call any method."""

    @property
    @abstractmethod
    def busy(self) -> bool: ...

    @abstractmethod
    def add(self, generation: Generation) -> None: ...

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def drop(self, generations: Collection[Generation]) -> None: ...

    def finish(self, generations: Collection[Generation]) -> None:
        """Step until these generations are done. If the caller is interrupted, they are dropped."""
        try:
            while self.busy and not all(generation.done for generation in generations):
                self.step()
        except BaseException:
            self.drop(generations)
            raise


class Scheduler(Steps):
    """A generation starts once the cache has room for its greatest length, so none is ever preempted.

    Finished sequences stay in the room that is left, so that a prompt which begins alike is not read again.
    A prompt is only ever compared with those of its own `cache_scope`.

    Any thread may call any method. Steps run on the scheduler's own thread, so a caller that is interrupted,
    as a warm-up is at its timeout, cannot leave other callers' generations half updated.
    """

    def __init__(self, name: str, engine: Engine) -> None:
        self._name, self._engine = name, engine
        self._thread = ThreadPoolExecutor(1, "loadbay-steps")
        self._lock = threading.Lock()
        """Guards `_waiting` and `_current_step`. Only the scheduler's thread changes `_running`."""
        self._waiting: deque[Generation] = deque()
        self._current_step: Future[None] | None = None
        self._running: dict[int, _Running] = {}
        self._keys = count()
        self._prefixes = Prefixes()

    @property
    def kept_tokens(self) -> int:
        """How many tokens of finished sequences the cache holds."""
        return sum(len(one.tokens) for one in list(self._prefixes.kept.values()))

    @property
    def busy(self) -> bool:
        with self._lock:
            return bool(self._waiting or self._running)

    def add(self, generation: Generation) -> None:
        with self._lock:
            self._waiting.append(generation)

    def drop(self, generations: Collection[Generation]) -> None:
        """Stop these generations and give up their room, after any step that is under way."""
        self._thread.submit(self._drop, generations).result()

    def step(self) -> None:
        """Give each running generation a token, or read a part of its prompt.

        If another thread has already started a step, wait for that one instead.
        """
        with self._lock:
            if self._current_step is None or self._current_step.done():
                self._current_step = self._thread.submit(copy_context().run, self._step)
            step = self._current_step
        step.result()

    def _step(self) -> None:
        inherit_thread_count()
        self._admit()
        for key, one in list(self._running.items()):
            if not one.has_begun and not self._is_being_read(one):
                try:
                    self._begin(key, one)
                except Exception as error:
                    self._fail_or_retry([one], error)
        if tokens := self._next_tokens():
            self._run(tokens)
        self._retire([key for key, one in self._running.items() if one.generation.done])

    def _run(self, tokens: dict[int, list[int]]) -> None:
        try:
            logits = self._engine.step(tokens)
        except Exception as error:
            self._fail_or_retry([self._running[key] for key in tokens], error)
        else:
            for (key, read), row in zip(tokens.items(), logits, strict=True):
                one = self._running[key]
                one.cached += len(read)
                try:
                    if not one.unread:
                        one.generation.extend(row)
                        one.suspect = False
                except Exception as error:
                    self._fail_or_retry([one], error)

    def _drop(self, generations: Collection[Generation]) -> None:
        with self._lock:
            self._waiting = deque(one for one in self._waiting if one not in generations)
        self._retire([key for key, one in self._running.items() if one.generation in generations])

    def _admit(self) -> None:
        room = self._room_beside(self._running.values())
        with self._lock:
            while self._waiting and len(self._running) < self._engine.max_sequences:
                room -= self._waiting[0].max_length
                if room < 0:
                    return
                self._running[next(self._keys)] = _Running(self._waiting.popleft())

    def _room_beside(self, running: Iterable[_Running]) -> int:
        return self._engine.cache_tokens - sum(one.generation.max_length for one in running)

    def _is_being_read(self, one: _Running) -> bool:
        """Whether another generation is about to read much of this prompt, which is worth waiting for."""
        return self._engine.shares_prefixes and any(
            shared_length(other.generation.tokens, one.generation.tokens) >= other.cached + _WORTH_WAITING
            for other in self._running_within(one.scope).values()
            if other.has_begun and other.unread >= _WORTH_WAITING
        )

    def _running_within(self, scope: bytes | None) -> dict[int, _Running]:
        return {key: one for key, one in self._running.items() if scope is not None and one.scope == scope}

    def _begin(self, key: int, one: _Running) -> None:
        """Reserve the generation's room, and start it from the longest prefix that the cache has."""
        if self._engine.shares_prefixes:
            source, shared = (None, 0) if one.suspect else self._longest_prefix(one)
            room = self._room_beside([one, *(other for other in self._running.values() if other.has_begun)])
            evicted = self._prefixes.evict(room, source, shared)
            if source in evicted:  # The generation takes its place, so that the two are never both held.
                evicted.remove(source)
                with self._lock:
                    self._running[source], key = self._running.pop(key), source
            self._free(evicted)
            self._engine.reserve(key, one.generation.max_length, source, shared)
            one.cached = one.generation.cached_tokens = shared
        one.has_begun = True

    def _longest_prefix(self, new: _Running) -> tuple[int | None, int]:
        """A sequence's key, and how many tokens it shares. The last token is always read, for its logits."""
        wanted, kept = new.generation.tokens[:-1], self._prefixes.within(new.scope)
        lengths = {key: shared_length(one.tokens, wanted) for key, one in kept.items()}
        for key, one in self._running_within(new.scope).items():
            lengths[key] = min(one.cached, shared_length(one.generation.tokens, wanted))
        source = max(reversed(lengths), key=lengths.__getitem__, default=None)
        return (source, lengths[source]) if source is not None and lengths[source] else (None, 0)

    def _next_tokens(self) -> dict[int, list[int]]:
        """Shortest first, so that a long prompt is read in parts beside the others' next tokens."""
        begun = [key for key, one in self._running.items() if one.has_begun]
        suspects = [key for key in begun if self._running[key].suspect]
        tokens, room = {}, self._engine.max_step_tokens
        for key in suspects[:1] or sorted(begun, key=lambda key: self._running[key].unread):
            one = self._running[key]
            if read := one.generation.tokens[one.cached : one.cached + room]:
                tokens[key], room = read, room - len(read)
        return tokens

    def _fail_or_retry(self, failed: list[_Running], error: Exception) -> None:
        """A generation that failed alone gets the error. Several are each tried again, alone."""
        if not isinstance(error, BadRequest):
            log.error("loadbay: %s failed on a request%s", self._name, traceback_text(error))
        if len(failed) == 1:
            failed[0].generation.error = error
        for one in failed:
            one.cached, one.has_begun, one.suspect = 0, False, True

    def _retire(self, keys: list[int]) -> None:
        """Keep what these generations have read, for later prompts."""
        freed = []
        for key in keys:
            one = self._running[key]
            if self._engine.shares_prefixes and one.cached and not one.generation.error:
                freed += self._keep(key, one)
            else:
                freed.append(key)
        self._free(freed)
        for key in keys:
            del self._running[key]

    def _keep(self, key: int, one: _Running) -> list[int]:
        """Returns the keys that are no longer needed."""
        if one.scope is None:
            return [key]
        capacity = one.generation.max_length
        if capacity > 2 * one.cached:  # Worth a copy, to give back the room of an answer that ended early.
            capacity = one.cached
            try:
                self._engine.reserve(key, capacity, key, one.cached)
            except (LoadError, RuntimeError):  # The answer is whole, and only the prefix is lost.
                return [key]
        return self._prefixes.add(key, Kept(one.generation.tokens[: one.cached], capacity, one.scope))

    def _free(self, keys: list[int]) -> None:
        if keys:
            self._engine.free(keys)
