"""Whether a shadow's answer is the real one, but for rounding."""

import math
from typing import Any

import orjson

from loadbay.answer import Answer

_RELATIVE, _ABSOLUTE = 1e-3, 1e-5
# OpenAI's routes and the Open Inference Protocol put these at the top of every answer.
_LABELS = frozenset({"id", "created", "model", "model_name", "model_version"})
_LABELLED_BY = frozenset({"object", "outputs", "usage"})


def agree(real: Answer, shadow: Answer) -> bool:
    if real.status != shadow.status:
        return False
    if real.body == shadow.body:
        return True
    try:
        return _is_close(_content(real), _content(shadow))
    except (orjson.JSONDecodeError, RecursionError):
        return False


def _content(answer: Answer) -> Any:
    content = orjson.loads(answer.body)
    if (
        isinstance(content, dict)
        and content.keys() & _LABELLED_BY
        and content.keys() & {"model", "model_name"}
    ):
        return {key: value for key, value in content.items() if key not in _LABELS}
    return content


def _is_close(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_close(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_close, one, other))
    if {type(one), type(other)} in ({float}, {float, int}):
        return math.isclose(one, other, rel_tol=_RELATIVE, abs_tol=_ABSOLUTE)
    return type(one) is type(other) and one == other
