"""Turns pydantic's errors into failures with a line and a suggestion."""

import re
import reprlib
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from loadbay.config.document import Document
from loadbay.config.schema import ReplicaRange, TensorSample, Trace
from loadbay.config.urls import is_url, shown
from loadbay.failures import Failure, Kind, LoadError, did_you_mean

Schema = TypeVar("Schema", bound=BaseModel)

_UNION_BRANCH = re.compile(r"<\w+>|constrained-\w+|\w+\[.*\]")
_PATTERNS = {
    "class": "should be written `module:ClassName`",
    "device": "should be `auto`, `cpu`, `cuda`, `cuda:N`, `neuron:N` or `none`",
}
_NESTED: dict[object, type[BaseModel]] = {"trace": Trace, "replicas": ReplicaRange}
_MAPPINGS = {"allocator": "`{expandable_segments: true}`", "trace": "`{dir: /var/tmp/traces}`"}


class _ShortRepr(reprlib.Repr):
    def repr_str(self, x: str, level: int) -> str:
        """A long text keeps its end, and a URL's end may be its signature."""
        return super().repr_str(shown(x) if is_url(x) else x, level)


def validate(schema: type[Schema], data: Any, document: Document, *keys: str) -> Schema:
    """The mapping at `keys` as a typed value, or a `LoadError` with all that is wrong in it."""
    if isinstance(data, dict):
        data = {key: value for key, value in data.items() if value is not None or key not in _keys(schema)}
    try:
        return schema.model_validate({} if data is None else data)
    except ValidationError as error:
        failures = {}
        for problem in error.errors(include_url=False):
            place = tuple(step for step in problem["loc"] if not _UNION_BRANCH.fullmatch(str(step)))
            nested = _NESTED.get(place[0] if place else "", TensorSample)
            known = _keys(schema if len(place) == 1 else nested)
            message = _describe(problem, ".".join(map(str, place or keys)), known)
            failures[place] = Failure(Kind.CONFIG_INVALID, message, where=document.where(*keys, *place))
        raise LoadError(*failures.values()) from None


def _keys(schema: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in schema.model_fields.items()]


def _describe(problem: ErrorDetails, key: str, known: Sequence[str]) -> str:
    value = problem["input"]
    found = _ShortRepr().repr(value)
    match problem["type"]:
        case "extra_forbidden" | "invalid_key":
            return f"Unknown key `{key}`.{did_you_mean(str(problem['loc'][-1]), known)}"
        case "missing":
            return f"`{key}` is missing."
        case "model_type" | "dict_type" if key in _MAPPINGS:
            return f"`{key}` should be a mapping such as {_MAPPINGS[key]}, not {found}."
        case "model_type" | "dict_type":
            return f"`{key}` should be a mapping of keys to values, not {found}."
        case "string_pattern_mismatch" | "string_type" if key in _PATTERNS:
            return f"`{key}` {_PATTERNS[key]}, not {found}."
        case "literal_error":
            expected = problem["ctx"]["expected"]
            suggestion = did_you_mean(found.strip("'"), re.findall(r"'(.+?)'", expected))
            return f"`{key}` should be {expected}, not {found}.{suggestion}"
        case "greater_than" if key == "replicas.min":
            return f"`{key}` should be at least 1, not {found}. `idle_timeout` unloads a model altogether."
        case "value_error":
            return f"`{key}`: {problem['ctx']['error']}"
    reason = problem["msg"].removeprefix("Input ")
    return f"`{key}` {reason[0].lower()}{reason[1:]}; found {found}."
