"""Gives each generation one of the server's slots, and follows the text that the server streams back."""

import threading
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from loadbay.models.backends.llamacpp.connection import Connection
from loadbay.models.backends.llamacpp.streamed_text import LlamaGeneration
from loadbay.models.llm.generation import Generation, Prompt
from loadbay.models.llm.grammar import Grammar
from loadbay.models.llm.prefix_cache import shared_length
from loadbay.models.llm.scheduler import Steps

_RANDOM_SEED = 2**32 - 1
# Waking for each token would take a core from llama.cpp, whose other threads would then wait for it.
_GATHER_SECONDS = 0.03


@dataclass
class _Slot:
    """One of the server's sequences. It keeps its last prompt, for the next one of the same scope."""

    number: int
    generation: LlamaGeneration | None = None
    scope: bytes | None = None
    prompt: Sequence[int] = ()


class Slots(Steps):
    """Left to choose a slot itself, the server would share cached prompts among all clients."""

    def __init__(self, name: str, server: Connection) -> None:
        self._name, self._server, self._file = name, server, server.file
        self._changed = threading.Condition()
        """Guards all that follows."""
        self._slots = [_Slot(number) for number in range(self._file.slots)]
        """The least recently used first."""
        self._waiting: deque[LlamaGeneration] = deque()
        self._has_news = False

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def add(self, generation: Generation) -> None:
        assert isinstance(generation, LlamaGeneration)
        with self._changed:
            self._waiting.append(generation)
            self._fill_slots()

    def step(self) -> None:
        """Wait until a generation has moved on."""
        with self._changed:
            while self.busy and not self._has_news:
                self._changed.wait(_GATHER_SECONDS)
            self._has_news = False

    def drop(self, generations: Collection[Generation]) -> None:
        """One that has a slot keeps it until its next event, so that the server sees requests in order."""
        with self._changed:
            self._waiting = deque(one for one in self._waiting if one not in generations)
            for one in self._running:
                one.is_dropped |= one in generations
            self._fill_slots()

    @property
    def _running(self) -> list[LlamaGeneration]:
        with self._changed:
            return [slot.generation for slot in self._slots if slot.generation]

    def _fill_slots(self) -> None:
        """A generation starts once the cache has room for its greatest length."""
        while self._waiting and (free := [slot for slot in self._slots if not slot.generation]):
            if sum(one.max_length for one in [*self._running, self._waiting[0]]) > self._file.cache_tokens:
                return
            generation = self._waiting.popleft()
            slot = max(free, key=lambda one: _worth_reusing(one, generation.prompt))
            self._slots.remove(slot)
            self._slots.append(slot)
            name = f"loadbay-{self._name}-slot"
            # The thread needs the lock to give the slot back, so this order is safe if it cannot start.
            threading.Thread(target=self._run, args=[slot, generation], name=name, daemon=True).start()
            slot.generation = generation

    def _run(self, slot: _Slot, generation: LlamaGeneration) -> None:
        try:
            self._follow(slot, generation)
        except Exception as error:
            generation.error, slot.scope = error, None
        finally:
            with self._changed:
                slot.generation, self._has_news = None, True
                self._changed.notify_all()
                self._fill_slots()

    def _follow(self, slot: _Slot, generation: LlamaGeneration) -> None:
        prompt = generation.prompt
        may_reuse = prompt.cache_scope is not None and slot.scope == prompt.cache_scope
        body = self._request(prompt) | {"id_slot": slot.number, "cache_prompt": may_reuse}
        slot.scope = None
        with closing(self._server.events("/completion", body)) as events:
            for event in events:
                is_first = not generation.new_tokens
                if progress := event.get("prompt_progress"):
                    generation.cached_tokens = progress["cache"]
                elif event["stop"]:
                    generation.end(event["tokens_predicted"], at_end_token=event["stop_type"] == "eos")
                elif event["tokens"]:
                    slot.scope, slot.prompt = prompt.cache_scope, prompt.tokens
                    token, text = event["tokens"][-1], event["content"]
                    is_special = not (text or prompt.sampling.skip_special_tokens)
                    if is_special:  # The server leaves its text out.
                        text = self._server.detokenize([token])
                    generation.add(text, token, event["tokens_predicted"], is_special=is_special)
                if generation.done or generation.is_dropped:
                    return
                with self._changed:
                    self._has_news = True
                    if is_first:
                        self._changed.notify_all()

    def _request(self, prompt: Prompt) -> dict[str, Any]:
        sampling = prompt.sampling
        return {
            "prompt": prompt.tokens,
            "n_predict": prompt.max_tokens,
            "stream": True,
            "return_progress": True,
            "samplers": ["penalties", "top_k", "temperature", "top_p", "min_p"],  # in transformers' order
            "mirostat": 0,
            "temperature": sampling.temperature,
            "top_k": min(max(0, sampling.top_k), self._file.vocabulary) if sampling.temperature else 1,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repeat_penalty": sampling.repetition_penalty,
            "repeat_last_n": self._file.max_length,
            "seed": _RANDOM_SEED if sampling.seed is None else sampling.seed % _RANDOM_SEED,
            "logit_bias": list(sampling.logit_bias.items()),
            **({"grammar": _whole_answer(sampling.grammar)} if sampling.grammar else {}),
        }


def _whole_answer(grammar: Grammar) -> str:
    """llama.cpp's own triggers do not work with llguidance, so the free text becomes part of the grammar."""
    if not grammar.trigger:
        return grammar.source
    rules = [
        grammar.source.replace("\nstart:", "\ncall:", 1),
        "start: (opening call)* TEXT",
        f'opening[lazy]: TEXT "{grammar.trigger.decode()}"',
        r"TEXT: /(.|\n)*/",
    ]
    return "\n".join(rules)


def _worth_reusing(slot: _Slot, prompt: Prompt) -> int:
    """How many tokens the slot would save. It is not given up for a small part of what it holds."""
    if prompt.cache_scope is None or slot.scope != prompt.cache_scope:
        return 0
    shared = shared_length(slot.prompt, prompt.tokens)
    return shared if 2 * shared >= len(slot.prompt) else 0
