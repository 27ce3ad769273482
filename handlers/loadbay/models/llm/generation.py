"""One prompt, and the answer that is being generated for it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from loadbay.model import BadRequest
from loadbay.models.llm.detokenizer import Detokenizer
from loadbay.models.llm.sampling import Sampler, Sampling

# As in OpenAI's answers, since JSON has no infinity.
_LEAST_LOGPROB = -9999


class TooLong(BadRequest):
    """The prompt and the answer that it asks for do not fit the model."""


@dataclass(frozen=True)
class Prompt:
    """A request that is known to fit the model."""

    tokens: Sequence[int]
    max_tokens: int
    sampling: Sampling
    cache_scope: bytes | None = None
    """Only prompts with the same scope reuse each other's keys and values, and one without reuses none."""
    echo: bool = False
    """A plain answer starts with the prompt."""


@dataclass(frozen=True)
class Logprob:
    """From the model's own logits, before any of the request's settings."""

    token: int
    value: float
    likeliest: Mapping[int, float]

    @classmethod
    def of(cls, token: int, logits: torch.Tensor, count: int) -> "Logprob":
        values = logits.log_softmax(0).clamp(min=_LEAST_LOGPROB)
        top = values.topk(min(count, len(values)))
        likeliest = dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))
        return cls(token, float(values[token]), likeliest)


class Generation:
    def __init__(
        self, prompt: Prompt, decode: Callable[[Sequence[int]], str], end_tokens: Collection[int]
    ) -> None:
        self.prompt = prompt
        self.tokens = list(prompt.tokens)
        self.cached_tokens = 0
        """How many of the prompt's tokens were not read again, since another sequence began with them."""
        self.finish_reason: Literal["stop", "length"] | None = None
        self.error: BaseException | None = None
        self.logprobs: list[Logprob] = []
        sampling = prompt.sampling
        self._end_tokens = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else end_tokens)}
        self._sampler = Sampler(sampling, prompt.tokens, self._end_tokens)
        keeps_stop = sampling.include_stop_str_in_output
        self._detokenizer = Detokenizer(decode, prompt.tokens, sampling.stop, keeps_stop=keeps_stop)

    @property
    def text(self) -> str:
        """It only grows. Another thread may be stepping, so read `done` before this, and not after."""
        return self._detokenizer.text

    @property
    def new_tokens(self) -> int:
        return len(self.tokens) - len(self.prompt.tokens)

    @property
    def max_length(self) -> int:
        return len(self.prompt.tokens) + self.prompt.max_tokens

    @property
    def done(self) -> bool:
        return bool(self.finish_reason or self.error)

    def extend(self, logits: torch.Tensor) -> None:
        token = self._sampler.choose(logits)
        ended = token in self._end_tokens or self._sampler.is_complete
        forced = self.prompt.sampling.last_token
        if forced is not None and not ended and len(self.tokens) + 1 == self.max_length:
            token = forced
        self.tokens.append(token)
        if token not in self._end_tokens:
            if (count := self.prompt.sampling.logprobs) is not None:
                self.logprobs.append(Logprob.of(token, logits, count))
            self._detokenizer.add(token)
        if ended or self._detokenizer.stopped or len(self.tokens) == self.max_length:
            self._finish(ended=ended)

    def _finish(self, *, ended: bool) -> None:
        self._detokenizer.close()
        self._check_grammar(ended=ended)
        self.finish_reason = "stop" if ended or self._detokenizer.stopped else "length"

    def _check_grammar(self, *, ended: bool) -> None:
        """An answer that ends with `stop` fits its schema."""
        grammar = self.prompt.sampling.grammar
        if not grammar or grammar.trigger:
            return
        if self._detokenizer.stopped:
            raise BadRequest("A `stop` string cut the answer, which then does not fit its schema.")
        if ended and not self._sampler.is_complete:
            raise BadRequest("The model wrote an end token inside the answer, which does not fit its schema.")
