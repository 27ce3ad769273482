"""A model's tokenizer with its saved settings, from a tokenizer.json or as transformers has loaded it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError, summary
from loadbay.files.formats.sidecar import read_sidecar
from loadbay.files.formats.tokenizer import find_tokenizer
from loadbay.models.backends.settings import Settings
from loadbay.models.backends.settings.sentence import Chat, unserved

_USUAL_LENGTH = 512
_SAMPLE_PAIR = ("sample-question", "sample-answer")

Render = Callable[[str, str, str | None], str]
"""Writes a prompt, a text and perhaps its pair into a chat template."""


class Encoded(NamedTuple):
    ids: list[int]
    type_ids: list[int] | None
    """None if the model takes none."""
    sources: Sequence[int | None]
    """For each token: 0 if it is of the text, 1 if of its pair, and None if it was added."""


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[str, str | None, bool], Encoded]
    """A text and its pair, with or without special tokens. It never cuts them, and keeps no state."""
    max_length: int
    pad_id: int
    size: int
    cuts_left: bool
    render: Render | None = None
    keeps_ending: bool = False
    """Whether a cut spares what the template writes after the texts."""


def from_file(spec: ModelSpec, settings: Settings) -> Tokenizer:
    """From the tokenizer.json that the entry names."""
    import tokenizers  # An archive without text models may lack it.

    files, where = find_tokenizer(spec), spec.where("tokenizer")
    content = read_sidecar(files.path, where)
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(content.decode("utf-8-sig").encode())
    except ValueError as error:
        message = f"{files.path.name} is not a tokenizer.json that `tokenizers` can read."
        hint = "Save the tokenizer again, or upgrade `tokenizers` to the version that wrote it."
        failure = Failure(Kind.ARTIFACT_CORRUPT, message, hint=hint, where=where, cause=str(error))
        raise LoadError(failure) from None
    truncation = tokenizer.truncation or {}
    limit = settings.max_length(spec, files.max_length) or truncation.get("max_length") or _USUAL_LENGTH
    _require_room(spec, limit, tokenizer.num_special_tokens_to_add(spec.task == "text-ranking"))
    named_pad = tokenizer.token_to_id(files.pad_token) if files.pad_token else None
    pad_id = _first_id(settings.pad_id, (tokenizer.padding or {}).get("pad_id"), named_pad)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if files.splits_special_tokens:
        tokenizer.encode_special_tokens = True
    if settings.sentence.lower_case:
        _lower_case_first(tokenizer)

    def encode(text: str, pair: str | None, adds_special: bool) -> Encoded:
        found = tokenizer.encode(text, pair, add_special_tokens=adds_special)
        return Encoded(found.ids, found.type_ids if files.gives_types else None, found.sequence_ids)

    cuts_left = (files.truncation_side or truncation.get("direction")) == "left"
    return Tokenizer(encode, limit, pad_id, tokenizer.get_vocab_size(), cuts_left)


def from_transformers(spec: ModelSpec, settings: Settings, tokenizer: Any) -> Tokenizer:
    limit = settings.max_length(spec, tokenizer.model_max_length) or _USUAL_LENGTH
    _require_room(spec, limit, tokenizer.num_special_tokens_to_add(pair=spec.task == "text-ranking"))
    if settings.sentence.lower_case and tokenizer.is_fast:
        _lower_case_first(tokenizer.backend_tokenizer)

    def encode(text: str, pair: str | None, adds_special: bool) -> Encoded:
        if settings.sentence.lower_case and not tokenizer.is_fast:
            text, pair = text.lower(), pair and pair.lower()
        found = tokenizer(
            [text],  # Outside a list, an empty pair would be dropped.
            None if pair is None else [pair],
            add_special_tokens=adds_special,
            truncation=False,
            return_special_tokens_mask=not tokenizer.is_fast,
            verbose=False,
        )
        if tokenizer.is_fast:
            sources = found.sequence_ids()
        else:
            sources = _sources(found["special_tokens_mask"][0], len(tokenizer.tokenize(text)))
        return Encoded(found["input_ids"][0], found.get("token_type_ids", [None])[0], sources)

    # A classifier on a decoder finds a text's last token by the config's padding.
    pad_id, chat = _first_id(settings.pad_id, tokenizer.pad_token_id), settings.sentence.chat
    render = _template(spec, tokenizer, chat) if chat else None
    cuts_left, keeps_ending = tokenizer.truncation_side == "left", bool(chat and chat.keeps_ending)
    return Tokenizer(encode, limit, pad_id, tokenizer.vocab_size, cuts_left, render, keeps_ending)


def _first_id(*ids: int | None) -> int:
    return next((one for one in ids if one is not None and one >= 0), 0)


def _require_room(spec: ModelSpec, limit: int, special_tokens: int) -> None:
    if limit <= special_tokens:
        message = f"A `max_length` of {limit} leaves no room beside the special tokens."
        raise LoadError(Failure(Kind.CONFIG_INVALID, message, where=spec.where("max_length")))


def _lower_case_first(tokenizer: Any) -> None:
    from tokenizers import normalizers

    steps = [normalizers.Lowercase(), tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([one for one in steps if one is not None])


def _sources(added: list[int], first_length: int) -> list[int | None]:
    """For a tokenizer written in Python, which tells only which tokens it added."""
    own = iter([0] * first_length)
    return [None if is_added else next(own, 1) for is_added in added]


def _template(spec: ModelSpec, tokenizer: Any, chat: Chat) -> Render:
    """A template that was written for conversations may drop a query or a document without a word."""
    source = str(tokenizer.chat_template)
    reads_parts = any(sign in source for sign in ("content[", ".type", "'type'", '"type"'))
    in_parts = chat.format == "structured" or (chat.format == "auto" and reads_parts)
    render = partial(_render, tokenizer, chat, in_parts)
    text, pair = _SAMPLE_PAIR[0], _SAMPLE_PAIR[1] if spec.task == "text-ranking" else None
    try:
        written = render("", text, pair)
    except Exception as error:  # A template may raise anything.
        raise unserved(f"The chat template fails on a sample ({summary(error)})") from None
    if text not in written or (pair and pair not in written):
        raise unserved("The chat template leaves out the query or the document")
    return render


def _render(tokenizer: Any, chat: Chat, in_parts: bool, prompt: str, text: str, pair: str | None) -> str:
    contents = {"system": prompt} if prompt else {}
    contents |= {"user": text} if pair is None else {"query": text, "document": pair}
    messages = [
        {"role": role, "content": [{"type": "text", "text": content}] if in_parts else content}
        for role, content in contents.items()
    ]
    return str(tokenizer.apply_chat_template(messages, tokenize=False, **chat.variables))
