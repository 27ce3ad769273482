"""The engine on rank 0, which has each rank load and run its part of the model."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from loadbay.failures import Failure, Kind, LoadError
from loadbay.host.telemetry.tags import about
from loadbay.host.telemetry.trace import Trace
from loadbay.models.llm.engine import Engine
from loadbay.models.llm.load_plan import LoadPlan
from loadbay.models.llm.model_shard import ModelShard
from loadbay.models.llm.splitting import SplitByHeads
from loadbay.models.llm.traced_runner import Untraceable
from loadbay.models.ranks.all_reduce import Reduction, transport
from loadbay.models.ranks.rank_calls import RankState
from loadbay.models.ranks.rank_channels import RankChannels
from loadbay.models.ranks.rank_group import Place

log = logging.getLogger("loadbay")


class RankEngine(Engine):
    max_step_tokens = 512
    _is_optimized = False

    def __init__(self, plan: LoadPlan, channels: RankChannels, by_heads: SplitByHeads) -> None:
        """Load the model over open channels. If this raises, the caller closes them."""
        own, *others = channels.call_independently(_load, plan, channels.ranks, by_heads)
        for rank, reductions in enumerate(others, 1):
            if reductions != own:
                message = f"Rank {rank} would not make the same all-reduces as rank 0."
                raise LoadError(Failure(Kind.PARALLELISM, message, rank=rank, hint="Serve it on one rank."))
        channels.end_load()

        shard: ModelShard = channels.state.model
        self._plan, self._channels = plan, channels
        self.folder, self.end_tokens = plan.folder, _end_tokens(plan)
        self.tokenizer_folder = plan.tokenizer_folder
        if plan.needs_whole_prompts:
            self.max_step_tokens = plan.max_length
        self.max_length, self.cache_tokens = plan.max_length, plan.cache_tokens
        self.vocabulary, self.weight_bytes = shard.vocabulary, shard.weight_bytes
        self.max_sequences, self.shares_prefixes = shard.max_sequences, shard.shares_prefixes

    def reserve(self, key: int, capacity: int, source: int | None = None, shared: int = 0) -> None:
        self._call_or_free([key], _reserve, key, capacity, source, shared)

    def step(self, tokens: Mapping[int, Sequence[int]]) -> torch.Tensor:
        lists = {key: list(new) for key, new in tokens.items()}
        logits: torch.Tensor = self._call_or_free(lists, _step, lists, Trace.current.is_profiling)
        return logits

    def free(self, keys: Collection[int]) -> None:
        if not self._is_closed:
            self._channels.call_together(_free, list(keys))

    def optimize(self) -> None:
        """For one rank only, since a trace would leave out the all-reduces."""
        try:
            self._channels.state.model.optimize()
            self._is_optimized = True
        except Untraceable as error:
            name = self._plan.name
            log.warning("loadbay: %s runs without `optimize`, since it cannot be traced: %s", name, error)

    def held(self) -> list[int]:
        return self._channels.call_together(_cached_tokens)

    def facts(self) -> dict[str, Any]:
        ranks, device = self._channels.ranks, self._channels.state.device
        return {
            "ranks": ranks,
            "communication": transport(device, self._plan.torch_dtype) if ranks > 1 else None,
            "split_by": self._plan.split.by if self._plan.split and ranks > 1 else None,
            "dtype": self._plan.dtype,
            "cache_tokens": self.cache_tokens,
            "max_sequences": self.max_sequences,
            "optimized": self._is_optimized,
        }

    def close(self) -> None:
        self._channels.close()

    def _call_or_free(self, keys: Collection[int], function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns rank 0's result. If any rank fails, these sequences are dropped on all."""
        if self._is_closed:
            raise RuntimeError(f"{self._plan.name} has been unloaded.")
        try:
            with about(self._plan.name):
                return self._channels.call_together(function, *arguments)[0]
        except LoadError as error:
            self.free(keys)
            raise LoadError(*map(_as_step_failure, error.failures)) from None

    @property
    def _is_closed(self) -> bool:
        return self._channels.state.model is None


# Every rank runs the next five functions.


def _load(state: RankState, plan: LoadPlan, ranks: int, by_heads: SplitByHeads) -> list[Reduction]:
    state.model = shard = ModelShard(plan, state.device, Place(state.group.rank, ranks), by_heads)
    return shard.reductions


def _reserve(state: RankState, key: int, capacity: int, source: int | None, shared: int) -> None:
    state.model.reserve(key, capacity, source, shared)


def _step(state: RankState, tokens: Mapping[int, Sequence[int]], profile: bool) -> torch.Tensor | None:
    logits: torch.Tensor = state.model.step(tokens, profile)
    return logits if state.group.rank == 0 else None  # Rank 0 alone samples.


def _free(state: RankState, keys: Collection[int]) -> None:
    state.model.free(keys)


def _cached_tokens(state: RankState) -> int:
    return int(state.model.cached_tokens())


def _as_step_failure(failure: Failure) -> Failure:
    """Reword an error that nothing recognised, since its usual message speaks of a load."""
    if failure.kind is not Kind.UNKNOWN:
        return failure
    return replace(failure, message=f"Rank {failure.rank} raised {failure.cause}")


def _end_tokens(plan: LoadPlan) -> frozenset[int]:
    named = getattr(plan.config.get_text_config(), "eos_token_id", None)
    return frozenset(() if named is None else named if isinstance(named, list) else [named])
