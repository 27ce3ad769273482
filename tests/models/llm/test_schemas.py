"""Which texts a schema's grammar allows, against the jsonschema package."""

import json

import jsonschema
import pytest
import torch

from loadbay.model import BadRequest
from loadbay.models.llm import grammar
from loadbay.models.llm.grammar import Constraint, Vocabulary
from tests.support.llms import tokenizer

TOKENIZER = tokenizer()
VOCABULARY = Vocabulary(TOKENIZER, 257, [256])
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
TREE = {"type": "array", "items": {"$ref": "#"}}


def allows(schema, text):
    constraint = Constraint(VOCABULARY.json_grammar(schema, 1))
    for token in [*TOKENIZER.encode(text), 256]:
        if constraint.is_complete:
            return token == 256
        if constraint.masked(torch.zeros(257))[token] < 0:
            return False
        constraint.advance(token)
    return True


@pytest.mark.parametrize(
    ("schema", "fits", "breaks"),
    [
        ({"const": 2**53 - 1}, "9007199254740991", "9007199254740992"),
        ({"type": "integer", "maximum": 2**53 + 3}, "9007199254740991", "9007199254740996"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, str(10**18), str(2**63)),
        ({"properties": {"a": {"type": "null"}}}, '{"a": null, "b": 1}', r'{"a": null, "\u0061": 1}'),
        ({"patternProperties": {"^a$": {}}, "minProperties": 1}, '{"a": 1}', "{}"),
        ({"format": "date"}, '"2000-02-29"', '"1900-02-29"'),
        ({"format": "date"}, '"0001-12-31"', '"0000-01-01"'),
        ({"pattern": "^[^[a&&b]$"}, '"c"', '"b"'),
        (DRAFT_4 | {"minimum": 1, "enum": [1, 2], "exclusiveMinimum": True}, "2", "1"),
        (DRAFT_4 | {"items": [{}], "allOf": [{}], "additionalItems": False}, "[1]", "[1, 2]"),
        (TREE, "[[], [[]]]", "[[1]]"),
        ({"items": {"$ref": "#/own/a~1b"}, "own": {"a/b": {"type": "null"}}}, "[null]", "[1]"),
    ],
)
@pytest.mark.filterwarnings("ignore:Possible:FutureWarning")
def test_a_grammar_allows_what_fits_and_not_what_breaks(schema, fits, breaks):
    validator = jsonschema.validators.validator_for(schema)(schema, format_checker=jsonschema.FormatChecker())
    assert [validator.is_valid(json.loads(text)) for text in (fits, breaks)] == [True, False]
    assert [allows(schema, text) for text in (fits, breaks)] == [True, False]


@pytest.mark.parametrize(
    ("name", "fits", "breaks"),
    [
        ("date-time", "2024-02-29T23:59:59Z", "2023-02-29T23:59:59Z"),
        ("time", "10:00:59Z", "10:00:60Z"),
        ("hostname", "example.org", "a." * 127 + "a"),
    ],
)
def test_formats_are_exact(name, fits, breaks):
    assert [allows({"format": name}, f'"{text}"') for text in (fits, breaks)] == [True, False]


def test_the_choices_of_a_request_share_one_budget(monkeypatch):
    clock = iter(range(1000))
    monkeypatch.setattr(grammar.time, "thread_time", lambda: next(clock) * 0.3)
    compiled = VOCABULARY.json_grammar(TREE, 8)
    with pytest.raises(BadRequest, match="takes too long"):
        [Constraint(compiled) for _ in range(8)]
