"""What an entry's GGUF files say of the model, and what is wrong with them. It runs no native code."""

import mmap
import re
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError, listed
from loadbay.files.formats.file_faults import fault, sound_format
from loadbay.files.formats.gguf import Damaged, Header, Strings, Unreadable, part_names, read_header
from loadbay.files.formats.identify import COPY_AGAIN
from loadbay.files.huggingface.hub_file import cached_file, download_file, is_hub_file
from loadbay.files.stamps import stamp

_MOST_SLOTS = 64
_SLOT_PADDING = 256  # llama.cpp rounds each sequence's cache up to this many tokens.
_USUAL_CACHE_BYTES = 1 << 30
_ASK_FOR_A_FILE = "Give `path` a .gguf file, or the first one of a split set."


@dataclass(frozen=True)
class ModelFile:
    path: Path
    header: Header
    weight_bytes: int
    vocabulary: int
    max_length: int
    slots: int
    """How many sequences run at once. Each has room for `max_length` tokens."""
    cache_tokens: int
    cache_bytes: int


def describe(spec: ModelSpec, *, download: bool = False) -> ModelFile:
    """Raises `LoadError`, which holds only a warning for a file that is yet to be downloaded."""
    path = _find(spec, download=download)
    header, weight_bytes = _read_parts(spec, path)
    family = header.text("general.architecture")
    _check_architecture(spec, header, family)
    tokens = header.values.get("tokenizer.ggml.tokens")
    if not isinstance(tokens, Strings) or not tokens.count:
        message = f"{spec.path} holds no tokenizer."
        raise LoadError(fault(spec, Kind.ARTIFACT_FORMAT, message, "Convert the model again."))

    context = header.count(f"{family}.context_length") or 2048
    max_length = spec.max_length or min(context, spec.cache_tokens or context)
    if max_length > context:
        message = f"`max_length` is {max_length:,}, and the model's context has {context:,} tokens."
        raise LoadError(
            Failure(Kind.CONFIG_INVALID, message, model=spec.name, where=spec.where("max_length"))
        )
    slot_tokens = max_length + -max_length % _SLOT_PADDING
    slot_bytes = slot_tokens * _bytes_a_token(header, family)
    if spec.cache_tokens:
        slots = spec.cache_tokens // max_length
    else:
        slots = min(
            spec.deployment.batch_size, max(_USUAL_CACHE_BYTES, weight_bytes // 4) // (slot_bytes or 1)
        )
    slots = min(max(1, slots), _MOST_SLOTS)
    return ModelFile(
        path, header, weight_bytes, tokens.count, max_length, slots, slots * slot_tokens, slots * slot_bytes
    )


def _find(spec: ModelSpec, *, download: bool) -> Path:
    name = spec.path or ""
    if not is_hub_file(spec.folder, name):
        return spec.folder / name
    if download and not cached_file(name):
        download_file(spec)
    if path := cached_file(name):
        return path
    message = f"{name} is not in the archive or whole in the hub's cache, so the load will download it."
    hint = "It is unchecked, and not in the memory plan, until then."
    raise LoadError(
        Failure(Kind.ARTIFACT_MISSING, message, severity="warning", hint=hint, where=spec.where("path"))
    )


def _read_parts(spec: ModelSpec, path: Path) -> tuple[Header, int]:
    """The first part's header, which describes the model, and the size of all the parts."""
    if path.is_dir():
        raise LoadError(fault(spec, Kind.ARTIFACT_FORMAT, f"{spec.path} is a folder.", _ASK_FOR_A_FILE))
    first = _header(spec, path)
    count, names = first.count("split.count") or 1, part_names(path.name)
    if first.count("split.no"):
        message = f"{path.name} is not the first part of its split set."
        raise LoadError(fault(spec, Kind.ARTIFACT_FORMAT, message, _ASK_FOR_A_FILE))
    if count == 1:
        return first, first.size
    if count != len(names):
        message = f"{path.name} is the first of {count:,} parts, but its name does not lead to the others."
        hint = f"Keep the parts together, with their own names, which end as in -00001-of-{count:05}.gguf."
        raise LoadError(fault(spec, Kind.ARTIFACT_MISSING, message, hint))
    if absent := [name for name in names if not path.with_name(name).is_file()]:
        message = f"{spec.path} is one of {count:,} parts, and these are missing: {listed(absent, 5)}."
        raise LoadError(fault(spec, Kind.ARTIFACT_MISSING, message, "Copy them beside the first."))
    return first, sum(_header(spec, path.with_name(name)).size for name in names)


def _header(spec: ModelSpec, path: Path) -> Header:
    sound_format(spec, path, path.name)
    try:
        return _cached_header(path, stamp(path))
    except Damaged as error:
        message = f"{path.name} is a damaged GGUF file: {error}."
        raise LoadError(fault(spec, Kind.ARTIFACT_CORRUPT, message, COPY_AGAIN)) from None
    except Unreadable as error:
        message = f"{path.name} cannot be served: {error}."
        raise LoadError(fault(spec, Kind.ARTIFACT_FORMAT, message, _ASK_FOR_A_FILE)) from None


@lru_cache(16)
def _cached_header(path: Path, _stamp: object) -> Header:
    return read_header(path)


def _check_architecture(spec: ModelSpec, header: Header, family: str) -> None:
    if not family:
        message, hint = f"{spec.path} is a GGUF file that names no architecture.", "Convert the model again."
    elif header.text("general.type") not in ("", "model") or family == "clip":
        message = f"{spec.path} is an adapter or a projector, and not a whole language model."
        hint = "Give `path` the model's own file. Merge an adapter into it first."
    elif header.count(f"{family}.pooling_type") or header.values.get(f"{family}.attention.causal") is False:
        message = f"{spec.path} is an embedder or a ranker, and GGUF files are served only to generate text."
        hint = "Give `path` the Hugging Face folder or hub name of the model that it was converted from."
    elif not (re.fullmatch(r"[\w.-]{1,64}", family) and _library_may_know(family)):
        message = f"{spec.path} has the architecture `{family[:64]}`, which the installed llama.cpp lacks."
        hint = "Run `pip install --upgrade xllamacpp`, or serve the model's Hugging Face folder."
    else:
        return
    raise LoadError(fault(spec, Kind.ARTIFACT_FORMAT, message, hint))


@lru_cache(64)
def _library_may_know(family: str) -> bool:
    """The library lists its architectures nowhere, but cannot know a name that its binary lacks.

    A name that is there for another reason fails at the load.
    """
    package = find_spec("xllamacpp")
    libraries = list(Path(package.origin).parent.glob("*.so")) if package and package.origin else []
    for library in libraries:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if content.find(family.encode() + b"\0") >= 0:
                return True
    return not libraries


def _bytes_a_token(header: Header, family: str) -> int:
    """Keys and values have 16 bits. Sliding windows and recurrent layers make the real cache smaller."""
    heads = header.count(f"{family}.attention.head_count")
    head_width = header.count(f"{family}.embedding_length") // (heads or 1)
    widths = [header.count(f"{family}.attention.{part}_length", head_width) for part in ("key", "value")]
    cached_heads = header.count(f"{family}.attention.head_count_kv", heads)
    return 2 * header.count(f"{family}.block_count") * cached_heads * sum(widths)
