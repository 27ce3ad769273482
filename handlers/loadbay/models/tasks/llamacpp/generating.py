"""The task `text-generation` on llama.cpp, which tokenises, batches and samples."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer, models

from loadbay.model import BadRequest
from loadbay.models.backends.llamacpp.connection import Connection
from loadbay.models.backends.llamacpp.slots import Slots
from loadbay.models.backends.llamacpp.streamed_text import ByteVocabulary, LlamaGeneration
from loadbay.models.llm.chat_template import ChatTemplate
from loadbay.models.llm.generation import Generation, Prompt
from loadbay.models.llm.generation_config import read_defaults
from loadbay.models.llm.grammar import Vocabulary
from loadbay.models.llm.imports import import_transformers, importing
from loadbay.models.llm.sampling import Sampling
from loadbay.models.tasks.text_generation import TextGeneration

_CONTROL_TOKEN = 3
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


class LlamaTextGeneration(TextGeneration):
    def adapt_to(self, module: Connection) -> None:
        self._server, file, values = module, module.file, module.file.header.values
        self.max_length, self.vocabulary_size = file.max_length, file.vocabulary
        kinds = values.get("tokenizer.ggml.token_type", ())
        self._special_tokens = {token for token, kind in enumerate(kinds) if kind == _CONTROL_TOKEN}
        settings = {key: values.get(f"general.sampling.{own}") for key, own in _FILE_SETTINGS.items()}
        spec = self.spec.model_copy(update={"generation_config": settings | self.spec.generation_config})
        end_tokens = [*file.token("eos"), *file.token("eot"), *file.token("eom")]
        self.defaults = read_defaults(spec, None, file.vocabulary, end_tokens)
        self.chat_template = ChatTemplate(spec.name, self._template_tokenizer(), None)
        self.scheduler = Slots(spec.name, module)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return ByteVocabulary()

    def prompt(
        self, tokens: Sequence[int], max_tokens: int | None = None, sampling: Sampling | None = None
    ) -> Prompt:
        for key, reason in _REFUSED.items():
            if getattr(sampling, key, None):
                raise BadRequest(
                    f"{self.spec.name} runs on llama.cpp, which cannot honour `{key}`: {reason}."
                )
        trigger = sampling and sampling.grammar and sampling.grammar.trigger.decode()
        # A grammar's free text cannot hold a special token, so the model could never begin a call.
        if trigger and self._special_tokens.intersection(self._tokenize(trigger, special_tokens=False)):
            raise BadRequest(
                f"llama.cpp cannot keep {self.spec.name}'s optional calls `strict`. "
                'Remove `strict`, or set `tool_choice` to "required" or a function.'
            )
        return super().prompt(tokens, max_tokens, sampling)

    def _generation(self, prompt: Prompt) -> Generation:
        return LlamaGeneration(prompt, self.defaults.end_tokens)

    def _tokenize(self, text: str, *, special_tokens: bool) -> list[int]:
        return self._server.tokenize(text, adds_special=special_tokens)

    def _decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        skipped = self._special_tokens if skip_special_tokens else ()
        return self._server.detokenize([token for token in tokens if token not in skipped])

    def _template_tokenizer(self) -> Any:
        """It can render chats and parse answers, but has no vocabulary."""
        file = self._server.file
        template: Any = file.header.text("tokenizer.chat_template") or None
        if template and (for_tools := file.header.text("tokenizer.chat_template.tool_use")):
            template = {"default": template, "tool_use": for_tools}
        marks = {
            f"{name}_token": self._server.detokenize(file.token(name)) or None for name in ("bos", "eos")
        }
        with importing:
            return import_transformers().PreTrainedTokenizerFast(
                tokenizer_object=Tokenizer(models.BPE()), chat_template=template, **marks
            )
