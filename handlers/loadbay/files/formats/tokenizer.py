"""Finds a model's tokenizer.json and its settings, without importing `tokenizers`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.sidecar import read_sidecar

# transformers writes 1e30 for a tokenizer whose limit it does not know.
_NO_LIMIT = 10**9


@dataclass(frozen=True)
class TokenizerFiles:
    path: Path
    max_length: int | None
    pad_token: str | None
    truncation_side: str | None
    gives_types: bool
    splits_special_tokens: bool


def find_tokenizer(spec: ModelSpec) -> TokenizerFiles:
    """The file that `tokenizer` names, with what the tokenizer_config.json beside it says."""
    where = spec.where("tokenizer")
    named = spec.folder / (spec.tokenizer or "")
    path = named / "tokenizer.json" if named.is_dir() else named
    if not path.is_file():
        message = f"{spec.tokenizer} {'holds no tokenizer.json' if named.is_dir() else 'does not exist'}."
        hint = "Write one with AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER), and pack it."
        raise LoadError(Failure(Kind.ARTIFACT_MISSING, message, hint=hint, where=where))
    settings = _settings(path.with_name("tokenizer_config.json"), where)
    length, pad = settings.get("model_max_length"), settings.get("pad_token")
    pad = pad.get("content") if isinstance(pad, dict) else pad
    return TokenizerFiles(
        path,
        int(length) if isinstance(length, int | float) and 0 < length < _NO_LIMIT else None,
        pad if isinstance(pad, str) else None,
        settings.get("truncation_side"),
        "token_type_ids" in str(settings.get("model_input_names", "token_type_ids")),
        bool(settings.get("split_special_tokens")),
    )


def _settings(path: Path, where: str | None) -> dict[str, Any]:
    try:
        settings = json.loads(read_sidecar(path, where)) if path.exists() else {}
        if isinstance(settings, dict):
            return settings
        raise ValueError("it is not an object")
    except (ValueError, RecursionError) as error:
        message = f"{path.name} is not valid: {error}."
        hint = "Save the tokenizer again."
        raise LoadError(Failure(Kind.ARTIFACT_CORRUPT, message, hint=hint, where=where)) from None
