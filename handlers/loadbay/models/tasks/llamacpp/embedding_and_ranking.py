"""The tasks `text-embedding` and `text-ranking` on llama.cpp, which tokenises and pools."""

from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from loadbay.model import BadRequest, Request
from loadbay.models.backends.llamacpp.connection import Connection
from loadbay.models.backends.llamacpp.model_file import gives_probability
from loadbay.models.backends.settings.tokenizing import Encoded, Tokenizer
from loadbay.models.llm.generation import TooLong
from loadbay.models.tasks.ranking import TextRanking
from loadbay.models.tasks.text import TextEmbedding, TextTask, asked_of
from loadbay.models.tasks.texts import Text
from loadbay.models.tasks.tokens import Tokens

_NOT_NORMALIZED = -1


class _OnLlama(TextTask):
    calls_forward = False

    def adapt_to(self, module: Connection) -> None:
        self._server, file = module, module.file
        self._can_batch, self._can_pad = self.spec.batch is not False, True
        plain, whole = (module.tokenize("a", adds_special=adds) for adds in (False, True))
        start = whole.index(plain[0]) if plain else 0
        self._before, self._after = whole[:start], whole[start + len(plain) :]
        tokenizer = Tokenizer(self._encode, file.max_length, 0, file.vocabulary, cuts_left=False)
        self.processing = replace(self.processing, tokenizer=tokenizer)

    def _encode(self, text: str, pair: str | None, adds_special: bool) -> Encoded:
        ids = self._server.tokenize(text, adds_special=False)
        sources = [*[None] * len(self._before), *[0] * len(ids), *[None] * len(self._after)]
        return Encoded([*self._before, *ids, *self._after], None, sources)


class LlamaEmbedding(_OnLlama, TextEmbedding):
    def _run(self, module: Connection, texts: list[Tokens]) -> list[torch.Tensor]:
        body = {"input": [one["input_ids"][0].tolist() for one in texts], "embd_normalize": _NOT_NORMALIZED}
        found = sorted(module.call("/embeddings", body), key=lambda one: one["index"])
        return [_vector(one["embedding"][0]) for one in found]


class _Pair(dict[str, torch.Tensor]):
    text: Text


class LlamaRanking(_OnLlama, TextRanking):
    """llama.cpp ranks texts, and takes no tokens. Those made here only measure each pair."""

    def preprocess(self, request: Request) -> Tokens | list[Tokens]:
        found = super().preprocess(request)
        assert isinstance(found, list)
        if request.was_cut:
            limit = self._encoder.max_length
            raise TooLong(f"A text with its query has over {limit} tokens, and llama.cpp cannot cut a pair.")
        for index, text in enumerate(asked_of(found).texts):
            found[index] = pair = _Pair(found[index])
            pair.text = text
        return found

    def _encode(self, text: str, pair: str | None, adds_special: bool) -> Encoded:
        file, server = self._server.file, self._server
        if template := file.header.text("tokenizer.chat_template.rerank"):
            if "{document}" in text:
                raise BadRequest("llama.cpp would replace `{document}` in the query with each text.")
            written = template.replace("{query}", text).replace("{document}", pair or "")
            ids = server.tokenize(written, adds_special=False)
            return Encoded(ids, None, [0] * len(ids))
        query, document = (
            server.tokenize(one or "", adds_special=False, parses_special=False) for one in (text, pair)
        )
        separator = file.token("seperator") if file.header.values.get("tokenizer.ggml.add_sep_token") else []
        ids = [*self._before, *query, *self._after, *separator, *document, *self._after]
        return Encoded(ids, None, [0] * len(ids))

    def _run(self, module: Connection, texts: list[Any]) -> list[torch.Tensor]:
        scores = []
        for query, pairs in groupby(texts, lambda pair: pair.text.text):
            body = {"query": query, "documents": [pair.text.text_pair for pair in pairs]}
            results = sorted(module.call("/rerank", body)["results"], key=lambda one: one["index"])
            scores += [_vector([one["relevance_score"]]) for one in results]
        # Undo llama.cpp's softmax, since the task applies the activation.
        return (
            [one.double().logit(1e-12) for one in scores] if gives_probability(module.file.header) else scores
        )


def _vector(values: list[float | None]) -> torch.Tensor:
    """llama.cpp writes NaN as null."""
    return torch.tensor([torch.nan if value is None else value for value in values], dtype=torch.float32)
