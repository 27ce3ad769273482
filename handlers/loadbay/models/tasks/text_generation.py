"""Text or a chat in, generations out."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from loadbay.answer import Answer, CutText, encode
from loadbay.failures import Failure, Kind, LoadError
from loadbay.model import BadRequest, Model, Request
from loadbay.models.llm.chat_template import ChatTemplate
from loadbay.models.llm.engine import Engine
from loadbay.models.llm.generation import Generation, Prompt, TooLong
from loadbay.models.llm.generation_config import read_defaults
from loadbay.models.llm.grammar import Vocabulary
from loadbay.models.llm.imports import import_transformers
from loadbay.models.llm.prefix_cache import ANONYMOUS, cache_scope
from loadbay.models.llm.sampling import Sampling
from loadbay.models.llm.scheduler import Steps, scheduler_for
from loadbay.models.tasks.generation_options import Options, read_options
from loadbay.models.tasks.task import Task
from loadbay.models.tasks.texts import MAX_CHARACTERS, read_texts
from loadbay.models.tasks.warmup import has_default_step, run_sample, sample_file

DEFAULT_NEW_TOKENS = 512
# No real text comes near this, so what is longer is refused without the cost of tokenising it.
_CHARACTERS_PER_TOKEN = 64
_USUAL_CHARACTERS_PER_TOKEN = 8


class TextGeneration(Task):
    """An input is a `Prompt` or a text, and its output is the text that follows."""

    scheduler: Steps
    max_length: int
    vocabulary_size: int
    end_of_turn: Collection[int] = ()
    """A chat's answer also ends here, though the model's settings may name only the end of a document."""

    def adapt_to(self, module: Any) -> None:
        if not isinstance(module, Engine):
            message = "The task text-generation runs only the model that `path` names."
            hint = "Return `super().load()` from your class's `load`, or remove `task`."
            raise LoadError(Failure(Kind.CONFIG_INVALID, message, hint=hint, where=self.spec.where("task")))
        self.max_length, self.vocabulary_size = module.max_length, module.vocabulary
        self._tokenizer = import_transformers().AutoTokenizer.from_pretrained(
            module.tokenizer_folder, trust_remote_code=False
        )
        self.end_of_turn = {self._tokenizer.eos_token_id} - {None}
        end_tokens = {*module.end_tokens, *self.end_of_turn}
        self.defaults = read_defaults(self.spec, module.folder, module.vocabulary, end_tokens)
        self.chat_template = ChatTemplate(self.spec.name, self._tokenizer, module.folder)
        self.scheduler = scheduler_for(self.spec.name, module)

    def warm_up(self, model: Model) -> bool:
        self.generates = all(
            has_default_step(model, step) for step in ("preprocess", "inference", "postprocess")
        )

        # Two tokens, since reading a prompt and continuing from the cache run different code.
        sample = Prompt(self.encode("Hello")[:1], min(2, self.max_length - 1), Sampling())
        run_sample(self.spec, lambda: self.inference(model.module, [sample]))
        if from_file := sample_file(self.spec):
            run_sample(self.spec, lambda: model.predict([from_file]))
        return True

    @cached_property
    def vocabulary(self) -> Vocabulary:
        end_tokens = {*self.defaults.end_tokens, *self.end_of_turn}
        return Vocabulary(self._tokenizer, self.vocabulary_size, end_tokens)

    def preprocess(self, request: Request) -> Prompt:
        options, rest = self._options(request)
        found = read_texts(self, rest)
        if isinstance(found, list):
            raise BadRequest("Send one text. `v1/completions` takes a list of prompts.")
        tokens = self.encode(found.text)
        if asked := options.parameters:
            prompt = self.prompt(tokens, asked.max_new_tokens, asked.applied_to(self.defaults.sampling))
            if asked.return_full_text is not None:
                prompt = replace(prompt, echo=asked.return_full_text)
        else:
            prompt = self.prompt(tokens)
        return replace(prompt, cache_scope=cache_scope(request.headers, options.cache_salt))

    def inference(self, module: Any, inputs: list[Any]) -> list[str]:
        prompts = [self.prompt(self.encode(one)) if isinstance(one, str) else one for one in inputs]
        # A class sends all its clients' texts with no key, so those must not share a cache.
        generations = self.start(
            [replace(one, cache_scope=None) if one.cache_scope == ANONYMOUS else one for one in prompts]
        )
        self.scheduler.finish(generations)
        for generation in generations:
            if generation.error:
                raise generation.error
        return list(map(self.plain_text, generations))

    def answer(self, result: Any, request: Request) -> Answer:
        if isinstance(result, str) and self.answers_in_json(request):
            return encode([{"generated_text": result}])
        return encode(result)

    def answers_in_json(self, request: Request) -> bool:
        return self._options(request)[0].parameters is not None

    def _options(self, request: Request) -> tuple[Options, Request]:
        """A class's own `preprocess` may give these fields another meaning."""
        return (Options(), request) if self.has_own_preprocess else read_options(request)

    def start(self, prompts: Sequence[Prompt]) -> list[Generation]:
        generations = list(map(self._generation, prompts))
        for generation in generations:
            self.scheduler.add(generation)
        return generations

    def plain_text(self, generation: Generation) -> str:
        text = (self._decode(generation.prompt.tokens) if generation.prompt.echo else "") + generation.text
        return CutText(text) if generation.finish_reason == "length" else text

    def prompt(
        self, tokens: Sequence[int], max_tokens: int | None = None, sampling: Sampling | None = None
    ) -> Prompt:
        """Everything that can be wrong with a request is found here, before any rank works on it."""
        limit = self.max_length
        if not tokens:
            raise BadRequest("The prompt is empty.")
        if len(tokens) + (max_tokens or 1) > limit:
            wanted = f" and `max_tokens` is {max_tokens}" if max_tokens else ""
            raise TooLong(
                f"The prompt has {len(tokens)} tokens{wanted}; with its answer it may have {limit}."
            )
        self.check_tokens(tokens)
        default = self.spec.max_new_tokens or self.defaults.max_tokens(len(tokens)) or DEFAULT_NEW_TOKENS
        greedy = replace(self.defaults.sampling, temperature=0)
        max_tokens = max_tokens or min(default, limit - len(tokens))
        return Prompt(tokens, max_tokens, sampling or greedy, echo=self.spec.echo)

    def check_tokens(self, tokens: Collection[int]) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocabulary_size:
            raise BadRequest(f"A token is outside this model's {self.vocabulary_size}.")

    def check_characters(self, count: int) -> None:
        """Limits a request's prompts in total, since tokenising them holds up the model's other answers."""
        most = max(MAX_CHARACTERS, self.max_length * _USUAL_CHARACTERS_PER_TOKEN)
        if count > most:
            raise TooLong(f"The request has {count:,} characters of prompts, and may have {most:,}.")

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        limit = self.max_length
        if len(text) > limit * _CHARACTERS_PER_TOKEN:
            raise TooLong(
                f"The prompt has {len(text):,} characters; with its answer it may have {limit} tokens."
            )
        self.check_characters(len(text))
        return self._tokenize(text, special_tokens=special_tokens)

    def _generation(self, prompt: Prompt) -> Generation:
        decode = partial(self._decode, skip_special_tokens=prompt.sampling.skip_special_tokens)
        return Generation(prompt, decode, self.defaults.end_tokens)

    def _tokenize(self, text: str, *, special_tokens: bool) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False)
        return tokens

    def _decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return str(
            self._tokenizer.decode(
                list(tokens), skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
            )
        )
