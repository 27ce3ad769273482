"""Keeps an answer to a JSON Schema, by ruling out at each step the tokens that would break it."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import orjson
import torch

from loadbay.model import BadRequest
from loadbay.models.llm.grammar_trial import compiles_cheaply
from loadbay.models.llm.schemas import Schema, enforceable, unsupported

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# A schema is compiled between two steps, so the model's other answers wait for it.
MAX_SCHEMA_BYTES = 32 * 1024
# With free white space, a model can write blanks until `max_tokens`.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Otherwise llguidance first writes out all the text that a pattern such as `(a{1000}){1000}` forces.
_OPTIONS = '%llguidance {"no_forcing": true}'
# Without \u, a name has one spelling. Otherwise "\u0061" passes for a new property, and replaces "a".
_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
# For all of a request's choices together. A state takes 1 to 2 kB.
_LEXER_STATES = 250_000
# The CPU time that a request's grammar may take at once, and what each token gives back.
_MOST_SECONDS = 2
_SECONDS_A_TOKEN = 0.02


class Vocabulary:
    """The bytes of each of a model's tokens. Reading them takes about a second."""

    _options: Mapping[str, Any] = LAYOUT | _ESCAPES

    def __init__(self, tokenizer: Any, size: int, end_tokens: Collection[int]) -> None:
        try:
            from llguidance.hf import from_tokenizer

            ends = sorted(end_tokens)
            self._tokenizer = from_tokenizer(tokenizer, max(size, len(tokenizer)), ends or None)
        except ImportError:
            raise BadRequest("This needs llguidance on the server. Install loadbay's extra `llm`.") from None
        except ValueError as error:
            raise BadRequest(f"This model's tokenizer does not support that: {error}") from None

    def bytes_of(self, token: int) -> bytes:
        return self._tokenizer.decode_bytes([token])

    def json_grammar(self, schema: Schema, choices: int) -> Grammar:
        _check_size([schema])
        return self._compiled(["start: " + _json_rule(schema, self._options)], choices, "")

    def call_grammar(self, schemas: Mapping[str, Schema], choices: int, trigger: str = "") -> Grammar:
        """`{"name": ..., "arguments": ...}`, for any of these functions."""
        _check_size(schemas.values())
        calls = [
            f"{orjson.dumps(call_opening(name)).decode()} arguments_{index}"
            for index, name in enumerate(schemas)
        ]
        rules = [
            f"arguments_{index}: {_json_rule(one, self._options)}"
            for index, one in enumerate(schemas.values())
        ]
        space = r"/[ \n]/? " if trigger else ""
        return self._compiled([f'start: {space}({" | ".join(calls)}) "}}"', *rules], choices, trigger)

    def _compiled(self, rules: list[str], choices: int, trigger: str) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        source = "\n".join([_OPTIONS, *rules])
        text, budget = LLMatcher.grammar_from_lark(source), Budget()
        if not compiles_cheaply(text):
            raise unsupported("it takes too much to compile. Use fewer properties, patterns or references.")
        limits = LLParserLimits(max_lexer_states=_LEXER_STATES // choices, verbose_errors=False)
        with budget.spending():
            matcher = LLMatcher(self._tokenizer, text, log_level=0, limits=limits)
            matcher.compute_bitmask()  # Some schemas show only here that nothing fits them.
        _check(matcher)
        return Grammar(self._tokenizer, matcher, trigger.encode(), budget, source)


def call_opening(name: str) -> str:
    return f'{{"name": "{name}", "arguments": '


def _check_size(schemas: Iterable[Schema]) -> None:
    try:
        size = sum(len(orjson.dumps(schema)) for schema in schemas)
    except orjson.JSONEncodeError:
        raise unsupported("it is nested too deeply.") from None
    if size > MAX_SCHEMA_BYTES:
        raise BadRequest(f"The schema has {size:,} bytes, and may have {MAX_SCHEMA_BYTES:,}.")


def _json_rule(schema: Schema, options: Mapping[str, Any]) -> str:
    try:
        return "%json " + orjson.dumps({**enforceable(schema), "x-guidance": options}).decode()
    except (orjson.JSONEncodeError, RecursionError):
        raise unsupported("it is nested too deeply.") from None


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise unsupported(matcher.get_error().partition("\n")[0].rpartition("JSON schema: ")[2])


class Budget:
    """The CPU time that is left for one request's grammar, which the model's other answers wait for."""

    def __init__(self) -> None:
        self._seconds: float = _MOST_SECONDS

    def earn(self) -> None:
        self._seconds = min(self._seconds + _SECONDS_A_TOKEN, _MOST_SECONDS)

    @contextmanager
    def spending(self) -> Iterator[None]:
        if self._seconds < 0:
            raise unsupported("it takes too long to enforce. Simplify its patterns, or lower `n`.")
        began = time.thread_time()
        yield
        self._seconds -= time.thread_time() - began


@dataclass(frozen=True)
class Grammar:
    tokenizer: LLTokenizer
    start: LLMatcher
    trigger: bytes
    """With one, the answer is free text, and the grammar holds after each time that this is written."""
    budget: Budget
    source: str
    """In llguidance's Lark syntax, with the rule `start`."""

    def new_matcher(self) -> LLMatcher:
        with self.budget.spending():
            return self.start.deep_copy()


class Constraint:
    """One generation's place in a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._matcher = None if grammar.trigger else grammar.new_matcher()
        self._free_text = b""
        self.is_complete = False

    def masked(self, logits: torch.Tensor) -> torch.Tensor:
        if self._matcher is None:
            return logits
        with self._grammar.budget.spending():
            allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        _check(self._matcher)
        return logits.masked_fill(allowed[: len(logits)] == 0, -torch.inf)

    def advance(self, token: int) -> None:
        if self._matcher is None:
            self._look_for_trigger(token)
            return
        with self._grammar.budget.spending():
            self._matcher.consume_token(token)
        self._grammar.budget.earn()
        _check(self._matcher)
        if self._matcher.is_stopped():
            self._matcher, self.is_complete = None, not self._grammar.trigger

    def _look_for_trigger(self, token: int) -> None:
        tokenizer, trigger = self._grammar.tokenizer, self._grammar.trigger
        self._free_text = self._free_text[-len(trigger) :] + tokenizer.decode_bytes([token])
        _, found, after = self._free_text.partition(trigger)
        if found:
            self._free_text, matcher = b"", self._grammar.new_matcher()
            if matcher.consume_tokens(tokenizer.tokenize_bytes(after)):
                self._matcher = matcher
