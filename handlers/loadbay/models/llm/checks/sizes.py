"""The memory that the fullest rank needs for its weights and its key-value cache."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from math import ceil

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind
from loadbay.models.llm.checks.architecture import Architecture, without_numbers
from loadbay.models.llm.load_plan import Split
from loadbay.models.llm.rope import scaled_context

_LEAST_CACHE_BYTES = 1 << 30
_USUAL_CONTEXT = 2048  # for a model whose positions have no limit, such as BLOOM


@dataclass(frozen=True)
class Sizes:
    dtype: str
    ranks: int
    max_length: int
    cache_tokens: int
    weight_bytes: int
    cache_bytes: int


def sizes_per_rank(spec: ModelSpec, architecture: Architecture, dtype: str, split: Split | None) -> Sizes:
    width, ranks = 4 if dtype == "float32" else 2, spec.deployment.ranks if split else 1
    kv_heads, attention_part = architecture.kv_heads, 1 / ranks
    if split and split.by == "heads":
        kv_heads = ceil(kv_heads / ranks)
        attention_part = kv_heads / architecture.kv_heads
    split_tensors = split.tensors if split else ()
    weight_bytes = width * _weights_per_rank(architecture, split_tensors, ranks, attention_part)

    head_size = architecture.number("head_dim") or architecture.number("hidden_size") // architecture.heads
    token_bytes = max(1, 2 * architecture.number("num_hidden_layers") * kv_heads * head_size * width)
    max_length = spec.max_length or architecture.context or _USUAL_CONTEXT
    fitting = max(_LEAST_CACHE_BYTES, weight_bytes // 4) // token_bytes
    full_batch = spec.deployment.batch_size * max_length
    if spec.cache_tokens and not spec.max_length:
        max_length = min(max_length, spec.cache_tokens)
    tokens = spec.cache_tokens or max(max_length, min(full_batch, fitting))
    return Sizes(dtype, ranks, max_length, tokens, weight_bytes, tokens * token_bytes)


def check_lengths(spec: ModelSpec, architecture: Architecture, sizes: Sizes) -> Iterator[Failure]:
    context = scaled_context(architecture.config, architecture.context)
    if 0 < context < sizes.max_length:
        message = f"A sequence may reach {sizes.max_length} tokens, but the model has {context} positions."
        hint = "Lower `max_length`."
        yield Failure(Kind.CONFIG_INVALID, message, hint=hint, where=spec.where("max_length"))
    if sizes.cache_tokens < sizes.max_length:
        message = f"A cache of {sizes.cache_tokens} tokens cannot hold one sequence of {sizes.max_length}."
        hint = "Raise `cache_tokens`, or lower `max_length`."
        yield Failure(Kind.CONFIG_INVALID, message, hint=hint, where=spec.where("cache_tokens"))


def _weights_per_rank(
    architecture: Architecture, split: Collection[str], ranks: int, attention_part: float
) -> int:
    """A count of elements. Only layers' matrices are counted as split."""
    total = 0
    for name, tensor in {id(t): (n, t) for n, t in reversed(list(architecture.tensors.items()))}.values():
        is_split = tensor.dim() > 1 and re.search(r"\.\d+\.", name) and without_numbers(name) in split
        part = 1 if not is_split else attention_part if re.search("attn|attention", name) else 1 / ranks
        total += ceil(tensor.numel() * part)
    head = architecture.model.get_output_embeddings()
    if ranks > 1 and head is not None and head.weight is architecture.model.get_input_embeddings().weight:
        total += ceil(head.weight.numel() / ranks)  # a split head can no longer be the embedding itself
    return total
