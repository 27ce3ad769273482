"""Texts as token ids, and token ids as a module's arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from loadbay.config import ModelSpec
from loadbay.failures import listed
from loadbay.model import BadRequest
from loadbay.models.backends.processing import Processing
from loadbay.models.backends.settings.tokenizing import Render
from loadbay.models.llm.generation import TooLong
from loadbay.models.tasks.signature import parameters
from loadbay.models.tasks.text_options import TextOptions
from loadbay.models.tasks.texts import Text

Tokens = dict[str, torch.Tensor]
"""`FIELDS`, each [texts, length], as transformers' tokenizers give them."""

FIELDS = ("input_ids", "attention_mask", "token_type_ids")
MAX_TOKENS = 1 << 18

# A tokenizer needs hundreds of bytes for each character, so it is not given what is sure to be cut.
_CHARACTERS_PER_TOKEN = 16
_LEAST_CHARACTERS = 100_000


class Encoder:
    def __init__(self, spec: ModelSpec, device: torch.device, processing: Processing) -> None:
        assert processing.tokenizer
        self._tokenizer, self._device = processing.tokenizer, device
        self._sentence, self._entry_allows_cut = processing.settings.sentence, spec.max_length is not None
        self.max_length = self._tokenizer.max_length
        self.gives_types = (
            not processing.is_built_from_settings
            or self._tokenizer.encode("a", None, True).type_ids is not None
        )

    def encode(self, texts: Sequence[Text], options: TextOptions) -> tuple[list[Tokens], bool]:
        """Each text's tokens, and whether any was cut."""
        found, is_cut, total, most = [], False, 0, max(MAX_TOKENS, self.max_length)
        for index, text in enumerate(texts):
            name = "The text" if len(texts) == 1 else f"The text at index {index}"
            ids, type_ids, was_cut = self._encode(text, options, name)
            total += len(ids)
            if total > most:
                raise BadRequest(f"A request holds at most {most:,} tokens. Send fewer texts in each.")
            found.append(self._tokens(ids, type_ids))
            is_cut |= was_cut
        return found, is_cut

    def _encode(self, one: Text, options: TextOptions, name: str) -> tuple[list[int], list[int] | None, bool]:
        limit = min(options.max_length or self.max_length, self.max_length)
        direction = options.truncation_direction
        cuts_left = direction == "left" if direction else self._tokenizer.cuts_left
        most = max(_LEAST_CHARACTERS, _CHARACTERS_PER_TOKEN * limit)
        read = slice(-most, None) if cuts_left else slice(most)
        is_partly_read = max(len(one.text), len(one.text_pair or "")) > most
        prompt = self._prompt(one.prompt_name)
        text, pair = one.text[read], one.text_pair and one.text_pair[read]

        if render := self._tokenizer.render:
            encoded = self._tokenizer.encode(render(prompt, text, pair), None, False)
        else:
            encoded = self._tokenizer.encode(prompt + text, pair, True)
        if len(encoded.ids) <= limit:
            if is_partly_read:
                raise TooLong(f"{name} has over {most:,} characters, which is the most for this model.")
            if not encoded.ids:
                raise BadRequest(f"{name} holds nothing that the model's tokenizer knows.")
            return encoded.ids, encoded.type_ids, False

        if not (self._entry_allows_cut if options.allows_cut is None else options.allows_cut):
            length = f"{'over ' if is_partly_read else ''}{len(encoded.ids)} tokens"
            subject = name if pair is None else f"{name} with its pair"
            raise TooLong(
                f"{subject} has {length}, but the model reads {limit}. "
                "To cut it, send `truncate: true`, or set `max_length` in the model's entry."
            )
        if render:
            ids = encoded.ids[-limit:] if cuts_left else encoded.ids[:limit]
            ending = self._ending(render, prompt, pair is not None)[-limit:]
            return ids[: limit - len(ending)] + ending, None, True
        kept = _kept(encoded.sources, limit, cuts_left, options.truncation)
        type_ids = encoded.type_ids
        return [encoded.ids[at] for at in kept], type_ids and [type_ids[at] for at in kept], True

    def _prompt(self, name: str | None) -> str:
        prompts = self._sentence.prompts
        if name is not None and name not in prompts:
            raise BadRequest(f"The model has no prompt `{name[:80]}`. It has {listed(prompts) or 'none'}.")
        return self._sentence.default_prompt if name is None else prompts[name]

    def _ending(self, render: Render, prompt: str, has_pair: bool) -> list[int]:
        """What the template writes after the texts: the tokens that two renderings both end with."""
        if not self._tokenizer.keeps_ending:
            return []
        one, other = (
            self._tokenizer.encode(render(prompt, text, text if has_pair else None), None, False).ids
            for text in ("7", "6 5 4")
        )
        count = next((at for at in range(min(len(one), len(other))) if one[-1 - at] != other[-1 - at]), 0)
        return one[len(one) - count :]

    def random(self, length: int, seed: int) -> Tokens:
        """Arbitrary ids. Real words could all be unknown to the tokenizer, and so all alike."""
        size = (min(length, self.max_length),)
        generator = torch.Generator().manual_seed(seed)
        ids = torch.randint(self._tokenizer.size, size, generator=generator, device="cpu")
        return self._tokens(ids.tolist(), None)

    def padded(self, texts: list[Tokens], at_least: int) -> Tokens:
        """One batch, padded on the right, where no token's position moves."""
        width = max(at_least, *map(length_of, texts))
        fill = {"input_ids": self._tokenizer.pad_id}
        return {
            field: torch.cat(
                [pad(one[field], (0, width - length_of(one)), value=fill.get(field, 0)) for one in texts]
            ).to(self._device)
            for field in texts[0]
        }

    def _tokens(self, ids: list[int], type_ids: list[int] | None) -> Tokens:
        rows = torch.tensor([[ids], [[1] * len(ids)], [type_ids or [0] * len(ids)]], device=self._device)
        return dict(zip(FIELDS if self.gives_types else FIELDS[:2], rows, strict=False))


def _kept(sources: Sequence[int | None], limit: int, cuts_left: bool, strategy: object) -> list[int]:
    """The positions that a cut to `limit` leaves, as in `tokenizers`."""
    added, first, second = (
        [at for at, one in enumerate(sources) if one == source] for source in (None, 0, 1)
    )
    room = limit - len(added)
    if strategy == "only_first":
        of_first = room - len(second)
    elif strategy == "only_second":
        of_first = len(first)
    elif len(first) > len(second):  # The longer loses tokens first, and keeps the odd one.
        of_first = room - min(len(second), room // 2)
    else:
        of_first = min(len(first), room // 2)
    counts = (of_first, room - of_first)
    if of_first < 1 or counts[1] < min(1, len(second)):
        raise BadRequest(f"A text cannot be cut to {limit} tokens in the way that was asked.")
    for own, count in zip((first, second), counts, strict=True):
        added += own[len(own) - count :] if cuts_left else own[:count]
    return sorted(added)


def length_of(tokens: Tokens) -> int:
    return tokens["input_ids"].shape[-1]


def arguments(module: Any, batch: Tokens) -> Any:
    """The fields that `forward` takes: by name where it uses the usual names, and else by position."""
    known = parameters(module)
    if not known:
        return tuple(batch[field] for field in FIELDS[:2])
    if known[0].is_dict:
        return (batch,)
    by_position = {
        one.name: batch[field]
        for one, field in zip(known, FIELDS, strict=False)
        if one.required or field == "input_ids" or (field == "attention_mask" and "mask" in one.name)
    }
    return by_position | {one.name: batch[one.name] for one in known if one.name in batch}
