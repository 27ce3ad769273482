"""Gives llama.cpp's server tokens and sampling settings, and follows the text that it streams back."""

import threading
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Tokenizer, models

from loadbay.model import BadRequest
from loadbay.models.backends.llamacpp.connection import Endpoint
from loadbay.models.backends.llamacpp.model_file import ModelFile
from loadbay.models.llm.generation import Generation, GenerationFromText, Prompt
from loadbay.models.llm.imports import import_transformers, importing
from loadbay.models.llm.prefix_cache import shared_length
from loadbay.models.llm.sampling import Sampling
from loadbay.models.llm.text_engine import TextEngine

_CONTROL_TOKEN = 3
_RANDOM_SEED = 2**32 - 1
_INTERRUPT_POLL_SECONDS = 0.2
# Each setting of generation_config.json, with its name under `general.sampling` in a header.
_FILE_SETTINGS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
# The fields of `Sampling` that llama.cpp would not apply as the torch path does.
_REFUSED = {
    "frequency_penalty": "it would count the prompt's tokens too. Use `repetition_penalty`",
    "presence_penalty": "it would count the prompt's tokens too. Use `repetition_penalty`",
    "min_tokens": "it has no such setting",
    "ignore_eos": "it would forbid the end tokens, and not pass over them",
}


@dataclass
class _Slot:
    """One of the server's sequences. It keeps its last prompt, for the next one of the same scope."""

    number: int
    generation: GenerationFromText | None = None
    scope: bytes | None = None
    prompt: list[int] = field(default_factory=list)


class LlamaCppEngine(TextEngine):
    """It chooses each generation's slot itself, since the server would share prompts among all clients."""

    def __init__(self, name: str, file: ModelFile, endpoint: Endpoint, cpu_features: list[str]) -> None:
        self._name, self.file, self._endpoint = name, file, endpoint
        self.vocabulary, self.max_length = file.vocabulary, file.max_length
        values = file.header.values
        self.end_tokens = frozenset(self._tokens_named("eos", "eot", "eom"))
        self.settings = {key: values.get(f"general.sampling.{own}") for key, own in _FILE_SETTINGS.items()}
        kinds = values.get("tokenizer.ggml.token_type", ())
        self._special_tokens = {token for token, kind in enumerate(kinds) if kind == _CONTROL_TOKEN}
        self.template_tokenizer = self._template_tokenizer()
        self.facts = {
            "max_length": file.max_length,
            "max_sequences": file.slots,
            "cache_tokens": file.cache_tokens,
            "cpu_features": cpu_features,
        }
        self._changed = threading.Condition()
        """Guards all that follows."""
        self._slots = [_Slot(number) for number in range(file.slots)]
        """The least recently used first."""
        self._waiting: deque[GenerationFromText] = deque()
        self._has_news = False

    def encode(self, text: str, *, special_tokens: bool) -> list[int]:
        body = {"content": text, "add_special": special_tokens, "parse_special": True}
        return list(self._endpoint.call("/tokenize", body)["tokens"])

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool) -> str:
        kept = [token for token in tokens if not (skip_special_tokens and token in self._special_tokens)]
        return str(self._endpoint.call("/detokenize", {"tokens": kept})["content"])

    def check(self, sampling: Sampling) -> None:
        for key, reason in _REFUSED.items():
            if getattr(sampling, key):
                raise BadRequest(f"{self._name} runs on llama.cpp, which cannot honour `{key}`: {reason}.")
        if sampling.grammar and sampling.grammar.trigger:
            raise BadRequest(
                f"{self._name} runs on llama.cpp, which cannot keep an optional call `strict`. "
                'Remove `strict`, or set `tool_choice` to "required" or a function.'
            )

    def start(self, prompt: Prompt, end_tokens: Collection[int]) -> Generation:
        generation = GenerationFromText(prompt, end_tokens)
        with self._changed:
            self._waiting.append(generation)
            self._fill_slots()
        return generation

    def step(self) -> None:
        with self._changed:
            while not self._has_news and any(slot.generation for slot in self._slots):
                self._changed.wait(_INTERRUPT_POLL_SECONDS)
            self._has_news = False

    def drop(self, generations: Collection[Generation]) -> None:
        """One that has a slot keeps it until its next event, so that the server sees requests in order."""
        with self._changed:
            self._waiting = deque(one for one in self._waiting if one not in generations)
            for slot in self._slots:
                if slot.generation and slot.generation in generations:
                    slot.generation.is_dropped = True

    def _fill_slots(self) -> None:
        while self._waiting and (free := [slot for slot in self._slots if not slot.generation]):
            generation = self._waiting.popleft()
            slot = max(free, key=lambda one: _worth_reusing(one, generation.prompt))
            self._slots.remove(slot)
            self._slots.append(slot)
            name = f"loadbay-{self._name}-slot"
            # The thread needs the lock to give the slot back, so this order is safe if it cannot start.
            threading.Thread(target=self._run, args=[slot, generation], name=name, daemon=True).start()
            slot.generation = generation

    def _run(self, slot: _Slot, generation: GenerationFromText) -> None:
        try:
            self._follow(slot, generation)
        except Exception as error:
            generation.error, slot.scope = error, None
        finally:
            with self._changed:
                slot.generation, self._has_news = None, True
                self._changed.notify_all()
                self._fill_slots()

    def _follow(self, slot: _Slot, generation: GenerationFromText) -> None:
        prompt = generation.prompt
        may_reuse = prompt.cache_scope is not None and slot.scope == prompt.cache_scope
        body = self._request(prompt) | {"id_slot": slot.number, "cache_prompt": may_reuse}
        slot.scope = None
        with closing(self._endpoint.events("/completion", body)) as events:
            for event in events:
                if progress := event.get("prompt_progress"):
                    generation.cached_tokens = progress["cache"]
                elif event["stop"]:
                    generation.end(event["tokens_predicted"], at_end_token=event["stop_type"] == "eos")
                elif event["tokens"]:
                    slot.scope, slot.prompt = prompt.cache_scope, list(prompt.tokens)
                    token, text = event["tokens"][-1], event["content"]
                    is_special = not (text or prompt.sampling.skip_special_tokens)
                    if is_special:  # The server leaves its text out.
                        text = self.decode([token], skip_special_tokens=False)
                    generation.add(text, token, event["tokens_predicted"], is_special=is_special)
                if generation.done or generation.is_dropped:
                    return
                with self._changed:
                    self._has_news = True
                    self._changed.notify_all()

    def _request(self, prompt: Prompt) -> dict[str, Any]:
        sampling = prompt.sampling
        return {
            "prompt": list(prompt.tokens),
            "n_predict": prompt.max_tokens,
            "stream": True,
            "return_progress": True,
            "samplers": ["penalties", "top_k", "temperature", "top_p", "min_p"],  # in transformers' order
            "mirostat": 0,
            "temperature": sampling.temperature,
            "top_k": min(max(0, sampling.top_k), self.vocabulary) if sampling.temperature else 1,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repeat_penalty": sampling.repetition_penalty,
            "repeat_last_n": self.max_length,
            "seed": _RANDOM_SEED if sampling.seed is None else sampling.seed % _RANDOM_SEED,
            "logit_bias": list(sampling.logit_bias.items()),
            **({"grammar": sampling.grammar.source} if sampling.grammar else {}),
        }

    def _tokens_named(self, *names: str) -> list[int]:
        found = (self.file.header.count(f"tokenizer.ggml.{name}_token_id", -1) for name in names)
        return [token for token in found if 0 <= token < self.vocabulary]

    def _template_tokenizer(self) -> Any:
        header = self.file.header
        template: Any = header.text("tokenizer.chat_template") or None
        if template and (for_tools := header.text("tokenizer.chat_template.tool_use")):
            template = {"default": template, "tool_use": for_tools}
        marks = {
            f"{name}_token": self.decode(self._tokens_named(name), skip_special_tokens=False) or None
            for name in ("bos", "eos")
        }
        with importing:
            return import_transformers().PreTrainedTokenizerFast(
                tokenizer_object=Tokenizer(models.BPE()), chat_template=template, **marks
            )


def _worth_reusing(slot: _Slot, prompt: Prompt) -> int:
    """How many tokens the slot would save. It is not given up for a small part of what it holds."""
    if prompt.cache_scope is None or slot.scope != prompt.cache_scope:
        return 0
    shared = shared_length(slot.prompt, list(prompt.tokens))
    return shared if 2 * shared >= len(slot.prompt) else 0
