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
from loadbay.models.backends.settings import usable_positions

POOLINGS = {"mean": 1, "cls": 2, "lasttoken": 3, "rank": 4}
"""llama.cpp's numbers for them."""
_MOST_SLOTS = 64
_USUAL_TEXT_TOKENS = 2048  # An embedder reads a text in one step, whose memory grows with this.
_SLOT_PADDING = 256  # llama.cpp rounds each sequence's cache up to this many tokens.
_USUAL_CACHE_BYTES = 1 << 30
_USE_ORIGINAL = "Give `path` the Hugging Face folder or hub name of the model that it was converted from."
_ASK_FOR_A_FILE = "Give `path` a .gguf file, or the first one of a split set."


@dataclass(frozen=True)
class ModelFile:
    path: Path
    header: Header
    weight_bytes: int
    vocabulary: int
    max_length: int
    slots: int
    """The most sequences that run at once."""
    cache_tokens: int
    cache_bytes: int

    @property
    def slots_share_cache(self) -> bool:
        """Otherwise each has room of its own for `max_length` tokens, which is quicker."""
        return self.cache_tokens < self.slots * _padded(self.max_length)

    def token(self, name: str) -> list[int]:
        """The id of a token such as `eos`, if the model has it."""
        found = self.header.count(f"tokenizer.ggml.{name}_token_id", self.vocabulary)
        return [found] if found < self.vocabulary else []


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
    _check_task(spec, header)

    # llama.cpp keeps room for an answer's token after any causal model's input.
    spare = 0 if spec.task == "text-generation" or _is_encoder(header) else 1
    max_length = _max_length(spec, header, spare)
    slots, slot_tokens = min(spec.deployment.batch_size, _MOST_SLOTS), _padded(max_length + spare)
    token_bytes = 0 if _is_encoder(header) else _bytes_a_token(header, family)
    affordable = max(_USUAL_CACHE_BYTES, weight_bytes // 4) // (token_bytes or 1)
    if spec.task != "text-generation":  # The server admits texts whether or not they fit together.
        slots = max(1, min(slots, affordable // slot_tokens))
    cache_tokens = _padded(max(slot_tokens, min(spec.cache_tokens or affordable, slots * slot_tokens)))
    return ModelFile(
        path, header, weight_bytes, tokens.count, max_length, slots, cache_tokens, cache_tokens * token_bytes
    )


def _max_length(spec: ModelSpec, header: Header, spare: int) -> int:
    stated = header.count(f"{header.text('general.architecture')}.context_length")
    context = (usable_positions(stated) or _USUAL_TEXT_TOKENS) - spare
    if spec.max_length and spec.max_length > context:
        message = f"`max_length` is {spec.max_length:,}, and the model's context has {context:,} tokens."
        where = spec.where("max_length")
        raise LoadError(Failure(Kind.CONFIG_INVALID, message, model=spec.name, where=where))
    usual = spec.cache_tokens if spec.task == "text-generation" else _USUAL_TEXT_TOKENS
    return spec.max_length or min(context, usual or context)


def _is_encoder(header: Header) -> bool:
    return header.values.get(f"{header.text('general.architecture')}.attention.causal") is False


def task_of(header: Header) -> str:
    family = header.text("general.architecture")
    pooling = header.count(f"{family}.pooling_type")
    if (
        pooling == POOLINGS["rank"]
        or "cls.output.weight" in header.tensor_names
        or ("cls.weight" in header.tensor_names and not pooling)
    ):
        return "text-ranking"
    return "text-embedding" if pooling or _is_encoder(header) else "text-generation"


def gives_probability(header: Header) -> bool:
    """Of a ranker: whether llama.cpp takes the softmax of its two classes."""
    return header.text("general.architecture") in ("qwen3", "qwen3vl")


def _padded(tokens: int) -> int:
    return tokens + -tokens % _SLOT_PADDING


def _check_task(spec: ModelSpec, header: Header) -> None:
    family, own = header.text("general.architecture"), task_of(header)
    labels = header.values.get(f"{family}.classifier.output_labels")
    has_pooling = "pooling" in spec.model_fields_set or header.count(f"{family}.pooling_type")
    if spec.task == "text-embedding" and own != "text-ranking" and not has_pooling:
        message = f"{spec.path} does not say how its tokens' vectors become one."
        hint = "Set `pooling` to mean, cls or lasttoken, as the model's own page says."
    elif spec.task != own and (spec.task, own) != ("text-embedding", "text-generation"):
        message, hint = f"{spec.path} is a model for {own}, and not {spec.task}.", f"Set `task: {own}`."
    elif own == "text-ranking" and header.count("tokenizer.ggml.token_type_count") > 1:
        message = f"{spec.path} tells the query from the text by their token types, which llama.cpp ignores."
        hint = _USE_ORIGINAL
    elif (
        own == "text-ranking"
        and isinstance(labels, Strings)
        and labels.count > 1
        and not gives_probability(header)
    ):
        message, hint = (
            f"{spec.path} has {labels.count} classes, and llama.cpp gives only the first.",
            _USE_ORIGINAL,
        )
    else:
        return
    raise LoadError(fault(spec, Kind.CONFIG_INVALID, message, hint))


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
        return cached_header(path)
    except Damaged as error:
        message = f"{path.name} is a damaged GGUF file: {error}."
        raise LoadError(fault(spec, Kind.ARTIFACT_CORRUPT, message, COPY_AGAIN)) from None
    except Unreadable as error:
        message = f"{path.name} cannot be served: {error}."
        raise LoadError(fault(spec, Kind.ARTIFACT_FORMAT, message, _ASK_FOR_A_FILE)) from None


def cached_header(path: Path) -> Header:
    return _header_at(path, stamp(path))


@lru_cache(16)
def _header_at(path: Path, _stamp: object) -> Header:
    return read_header(path)


def _check_architecture(spec: ModelSpec, header: Header, family: str) -> None:
    if not family:
        message, hint = f"{spec.path} is a GGUF file that names no architecture.", "Convert the model again."
    elif header.text("general.type") not in ("", "model") or family == "clip":
        message = f"{spec.path} is an adapter or a projector, and not a whole language model."
        hint = "Give `path` the model's own file. Merge an adapter into it first."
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
