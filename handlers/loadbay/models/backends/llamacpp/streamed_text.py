"""An answer whose tokens llama.cpp chooses. Only its text comes back, and is checked here."""

from collections.abc import Collection

from loadbay.model import BadRequest
from loadbay.models.llm.generation import Generation, Prompt
from loadbay.models.llm.grammar import LAYOUT, Vocabulary


class ByteVocabulary(Vocabulary):
    """llama.cpp goes on freely if it cannot compile a grammar, so its answers are checked byte by byte."""

    _options = LAYOUT  # llama.cpp has an older llguidance, which cannot limit escapes.

    def __init__(self) -> None:
        try:
            from llguidance import LLTokenizer
        except ImportError:
            raise BadRequest("This needs llguidance on the server. Install loadbay's extra `gguf`.") from None
        self._tokenizer = LLTokenizer("byte")

    def bytes_of(self, token: int) -> bytes:
        raise BadRequest("llama.cpp does not report the log probability of every token.")


class LlamaGeneration(Generation):
    def __init__(self, prompt: Prompt, end_tokens: Collection[int]) -> None:
        super().__init__(prompt, lambda _: "", end_tokens)
        self.is_dropped = False
        self._new_tokens, self._special_text = 0, ""

    @property
    def new_tokens(self) -> int:
        return self._new_tokens

    def add(self, text: str, token: int, new_tokens: int, *, is_special: bool = False) -> None:
        """`token` is the last of those that spell `text`, and `new_tokens` counts all so far."""
        self._new_tokens = new_tokens
        self._write(self._special_text)
        # A special token waits for the next, since llama.cpp may know it as an end token.
        self._special_text = text if is_special else ""
        if token not in self._end_tokens and not is_special:
            self._write(text)
        ended = token in self._end_tokens or self._sampler.is_complete
        if ended or self._detokenizer.stopped:
            self._finish(ended=ended)

    def end(self, new_tokens: int, *, at_end_token: bool) -> None:
        if new_tokens > self._new_tokens:  # The last ones spell only a part of a character.
            self._detokenizer.write(self._special_text + "\ufffd")
        elif not at_end_token:
            self._detokenizer.write(self._special_text)
        self._new_tokens = new_tokens
        self._finish(ended=at_end_token)

    def _write(self, text: str) -> None:
        if not text or self._detokenizer.stopped:
            return
        try:
            self._sampler.follow(text.encode())
        except BadRequest as error:
            message = f"llama.cpp could not keep the answer to its schema. {error}"
            raise BadRequest(message) from None
        self._detokenizer.write(text)
