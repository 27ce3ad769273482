"""One request's settings, and the choice of each token by them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from loadbay.models.llm.grammar import Constraint, Grammar

# Below this, dividing by the temperature overflows.
_GREEDY = 1e-5

LogitsProcessor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""As in transformers: a batch of tokens and its logits in, new logits out."""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    seed: int | None = None
    frequency_penalty: float = 0
    presence_penalty: float = 0
    repetition_penalty: float = 1
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    processors: Sequence[LogitsProcessor] = ()
    grammar: Grammar | None = None
    min_tokens: int = 0
    last_token: int | None = None
    """What an answer ends with if it reaches its limit."""
    stop: Sequence[str] = ()
    include_stop_str_in_output: bool = False
    stop_token_ids: Collection[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    """Record each token's log probability, with those of this many of the likeliest."""


class Sampler:
    """Has its own random generator, so a seed gives the same text whatever else is in the batch."""

    def __init__(
        self, sampling: Sampling, prompt: Sequence[int] = (), end_tokens: Collection[int] = ()
    ) -> None:
        self._sampling, self._prompt, self._end_tokens = sampling, prompt, end_tokens
        self._chosen: list[int] = []
        self._constraint = Constraint(sampling.grammar) if sampling.grammar else None
        self._generator = torch.Generator()
        if sampling.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(sampling.seed % 2**64)

    @property
    def is_complete(self) -> bool:
        """The answer fits its grammar, and nothing may follow."""
        return bool(self._constraint and self._constraint.is_complete)

    def choose(self, logits: torch.Tensor) -> int:
        if not logits.max().isfinite():
            raise FloatingPointError(
                "The model's logits are not finite. In float16, try bfloat16 or float32."
            )
        if self._constraint:
            logits = self._constraint.masked(logits)
        # Where the settings rule out every token that the grammar allows, the grammar wins.
        adjusted = self._adjusted(logits)
        if adjusted is not logits and adjusted.max().isfinite():
            logits = adjusted
        token = int(logits.argmax()) if self._sampling.temperature < _GREEDY else self._draw(logits)
        self._chosen.append(token)
        self.follow([token])
        return token

    def follow(self, tokens: Iterable[int]) -> None:
        """Move on in the grammar. Raises `BadRequest` if the tokens break it."""
        if self._constraint:
            for token in tokens:
                self._constraint.advance(token)

    def _adjusted(self, logits: torch.Tensor) -> torch.Tensor:
        sampling = self._sampling
        logits = _plus(logits, sampling.logit_bias)
        if sampling.processors or sampling.repetition_penalty != 1:
            tokens = torch.tensor([*self._prompt, *self._chosen], dtype=torch.int64)
            for processor in sampling.processors:
                logits = processor(tokens[None], logits[None])[0]
            seen, penalty = logits[tokens], sampling.repetition_penalty
            logits = logits.scatter(0, tokens, torch.where(seen < 0, seen * penalty, seen / penalty))
        frequency, presence = sampling.frequency_penalty, sampling.presence_penalty
        if frequency or presence:
            counts = Counter(self._chosen).items()
            logits = _plus(logits, {token: -frequency * count - presence for token, count in counts})
        if len(self._chosen) < sampling.min_tokens:
            logits = _plus(logits, {token: -torch.inf for token in self._end_tokens if token < len(logits)})
        return logits

    def _draw(self, logits: torch.Tensor) -> int:
        """The filters apply in transformers' order."""
        sampling = self._sampling
        if 0 < sampling.top_k < len(logits):
            logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[-1], -torch.inf)
        probabilities = (logits / sampling.temperature).softmax(0)
        if sampling.top_p < 1:
            ranked, tokens = probabilities.sort(descending=True)
            kept = 1 + int((ranked.cumsum(0) < sampling.top_p).sum())
            return int(tokens[self._pick(ranked[:kept])])
        return self._pick(probabilities)

    def _pick(self, probabilities: torch.Tensor) -> int:
        """Draws one random number, where `multinomial` would draw one for every token of the vocabulary."""
        if min_p := self._sampling.min_p:
            probabilities = probabilities.masked_fill(probabilities < min_p * probabilities.max(), 0)
        bounds = probabilities.cumsum(0, dtype=torch.float64)
        point = torch.rand((), dtype=torch.float64, generator=self._generator) * bounds[-1]
        return int(torch.searchsorted(bounds, point, right=True).clamp(max=len(probabilities) - 1))


def _plus(logits: torch.Tensor, amounts: Mapping[int, float]) -> torch.Tensor:
    if not amounts:
        return logits
    added = torch.tensor(list(amounts.values()), dtype=logits.dtype)
    return logits.index_add(0, torch.tensor(list(amounts)), added)
