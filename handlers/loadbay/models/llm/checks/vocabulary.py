"""Whether the tokenizer loads, and belongs to the model."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, summary
from loadbay.files.huggingface.model_folder import SMALL_FILES, TOKENIZER_FILES
from loadbay.models.llm.imports import import_transformers

_SAVE = "Write it with AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."


def tokenizer_folder(spec: ModelSpec, default: Path) -> Path:
    named = spec.folder / spec.tokenizer if spec.tokenizer else default
    return named if named.is_dir() else named.parent


def check_tokenizer(spec: ModelSpec, folder: Path, embeddings: int) -> Iterator[Failure]:
    where = spec.where("tokenizer" if spec.tokenizer else "path")
    if spec.tokenizer and not (spec.folder / spec.tokenizer).exists():
        return  # preflight names it
    # Given config.json alone, transformers makes a tokenizer with an empty vocabulary.
    if not any((folder / name).exists() for name in TOKENIZER_FILES):
        message = f"{spec.tokenizer or spec.path} holds no tokenizer."
        yield Failure(Kind.ARTIFACT_MISSING, message, hint=_SAVE, where=where)
        return
    files = [(folder / name).stat() for name in sorted(SMALL_FILES) if (folder / name).exists()]
    try:
        plain, with_added = _sizes(folder, *((file.st_size, file.st_ctime_ns) for file in files))
    except PermissionError:
        raise
    except Exception as error:  # `tokenizers` raises a bare Exception
        message = f"The tokenizer in {spec.tokenizer or spec.path} does not load."
        yield Failure(Kind.ARTIFACT_CORRUPT, message, hint=_SAVE, where=where, cause=summary(error))
        return
    if with_added > embeddings:
        yield Failure(
            Kind.WEIGHTS_MISMATCH,
            f"The tokenizer has {with_added} tokens, and the model has embeddings for {embeddings}.",
            severity="error" if plain > embeddings else "warning",
            hint="Use the tokenizer that the model was trained with.",
            where=where,
        )


@lru_cache(64)
def _sizes(folder: Path, *stamps: tuple[int, int]) -> tuple[int, int]:
    tokenizer = import_transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return tokenizer.vocab_size, len(tokenizer)
