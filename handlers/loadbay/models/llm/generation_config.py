"""The defaults that a model's generation_config.json gives its requests. Each is honoured or refused."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, Field, TypeAdapter

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError, did_you_mean
from loadbay.files.formats.json_file import JsonFile, read_json
from loadbay.models.llm.imports import import_transformers, importing
from loadbay.models.llm.request_fields import Fraction, RepetitionPenalty, as_list
from loadbay.models.llm.sampling import LogitsProcessor, Sampling

_Count = Annotated[int, Field(ge=0)]

# The keys that loadbay applies itself, each with the values that it may have.
_TYPES: dict[str, Any] = {
    **dict.fromkeys(["max_new_tokens", "max_length", "min_new_tokens", "forced_eos_token_id"], _Count),
    **dict.fromkeys(["top_p", "min_p"], Fraction),
    "do_sample": bool,
    "temperature": Annotated[float, Field(ge=0)],
    "top_k": int,
    "repetition_penalty": RepetitionPenalty,
    "stop_strings": Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)],
    "eos_token_id": Annotated[list[int], BeforeValidator(as_list)],
}
# The field of `Sampling` that each of them sets.
_FIELDS = {
    **{key: key for key in ["temperature", "top_p", "top_k", "min_p", "repetition_penalty"]},
    "min_new_tokens": "min_tokens",
    "forced_eos_token_id": "last_token",
    "stop_strings": "stop",
}
# The keys that transformers' own classes apply, in its order.
_PROCESSORS = {
    "sequence_bias": "SequenceBiasLogitsProcessor",
    "no_repeat_ngram_size": "NoRepeatNGramLogitsProcessor",
    "bad_words_ids": "NoBadWordsLogitsProcessor",
    "min_length": "MinLengthLogitsProcessor",
    "suppress_tokens": "SuppressTokensLogitsProcessor",
}
# The other keys that change what `generate` writes, each with the value that asks for nothing.
_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(["num_beams", "num_return_sequences", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["penalty_alpha", "encoder_no_repeat_ngram_size", "token_healing"], 0),
    **dict.fromkeys(["max_time", "dola_layers", "watermarking_config", "force_words_ids", "constraints"]),
    **dict.fromkeys(["forced_bos_token_id", "exponential_decay_length_penalty"]),
    "assistant_ensemble_weight": None,
    "begin_suppress_tokens": [],
}
# Likewise, but `generate` reads them only with `do_sample`.
_UNSUPPORTED_FILTERS: dict[str, Any] = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_KEYS = [*_TYPES, *_PROCESSORS, *_UNSUPPORTED, *_UNSUPPORTED_FILTERS]


@dataclass(frozen=True)
class Defaults:
    sampling: Sampling
    end_tokens: frozenset[int]
    max_new_tokens: int | None
    max_length: int | None
    """Of a prompt and its answer together."""

    def max_tokens(self, prompt_tokens: int) -> int | None:
        """How long an answer may be, if the settings say."""
        if self.max_new_tokens:
            return self.max_new_tokens
        if self.max_length and self.max_length > prompt_tokens:
            return self.max_length - prompt_tokens
        return None


def read_defaults(
    spec: ModelSpec, folder: Path | None, vocabulary: int, end_tokens: Collection[int]
) -> Defaults:
    """`end_tokens` serve where the settings name none. Raises `LoadError` with each refused setting."""
    file = _settings_file(folder) if folder else None
    merged = (file.data if file else {}) | spec.generation_config
    given = {key: merged[key] for key in _KEYS if merged.get(key) is not None}
    if "min_new_tokens" in given:  # It takes the other's place in `generate`.
        given.pop("min_length", None)
    problems = _unsupported(given)
    values: dict[str, Any] = {"eos_token_id": sorted(end_tokens)}
    for key, value in given.items():
        try:
            if key in _TYPES:
                values[key] = TypeAdapter(_TYPES[key]).validate_python(value)
            elif key in _PROCESSORS and value:
                values[key] = _processor(key, value, vocabulary, values["eos_token_id"])
        except (ValueError, TypeError, LookupError, RuntimeError):
            problems[key] = "is not valid"
    failures = [_refusal(spec, file, key, given[key], problem) for key, problem in problems.items()]
    failures += [_unknown(spec, key) for key in spec.generation_config if key not in _KEYS]
    if failures:
        raise LoadError(*failures)

    fields = {field: values[key] for key, field in _FIELDS.items() if key in values}
    processors = [values[key] for key in _PROCESSORS if key in values]
    sampling = replace(Sampling(temperature=1, processors=processors), **fields)
    if values.get("do_sample") is False:
        sampling = replace(sampling, temperature=0)
    ends = frozenset(values["eos_token_id"])
    return Defaults(sampling, ends, values.get("max_new_tokens"), values.get("max_length"))


def _settings_file(folder: Path) -> JsonFile:
    """Older models keep these settings in config.json, where transformers looks too."""
    own = folder / "generation_config.json"
    return read_json(own if own.exists() else folder / "config.json")


def _unsupported(given: Mapping[str, Any]) -> dict[str, str]:
    neutral = _UNSUPPORTED | _UNSUPPORTED_FILTERS if given.get("do_sample") else _UNSUPPORTED
    keys = [key for key in neutral if key in given and given[key] != neutral[key]]
    return dict.fromkeys(keys, "is not supported, and the text would differ without it")


def _refusal(spec: ModelSpec, file: JsonFile | None, key: str, value: Any, problem: str) -> Failure:
    where = (
        file.where(key)
        if file and key not in spec.generation_config
        else spec.where("generation_config", key)
    )
    return Failure(
        Kind.CONFIG_INVALID,
        f"The generation setting `{key}: {value!s:.80}` {problem}.",
        hint=f"To serve the model without it, give its entry `generation_config: {{{key}: null}}`.",
        where=where,
    )


def _unknown(spec: ModelSpec, key: str) -> Failure:
    message = f"`generation_config` cannot have `{key[:80]}`.{did_you_mean(key, _KEYS)}"
    return Failure(Kind.CONFIG_INVALID, message, where=spec.where("generation_config", key))


def _processor(key: str, value: Any, vocabulary: int, end_tokens: list[int]) -> LogitsProcessor:
    with importing:
        kind = getattr(import_transformers(), _PROCESSORS[key])
    takes_end_tokens = key in ("bad_words_ids", "min_length")
    processor: LogitsProcessor = kind(value, end_tokens) if takes_end_tokens else kind(value)
    processor(torch.zeros(1, 1, dtype=torch.int64), torch.zeros(1, vocabulary))  # It checks its tokens now.
    return processor
