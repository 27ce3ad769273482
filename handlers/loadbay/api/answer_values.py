"""An answer as one value inside another answer's JSON."""

from base64 import b64encode
from contextlib import suppress
from typing import Any

import orjson

from loadbay.answer import Answer


def is_json(answer: Answer) -> bool:
    return answer.media_type.partition(";")[0].endswith(("/json", "+json"))


def as_json(answer: Answer) -> Any:
    """Itself, a string, or `{"b64": ...}`."""
    if is_json(answer) or not answer.media_type:  # An existing handler may give no type.
        with suppress(orjson.JSONDecodeError):
            orjson.loads(answer.body)
            return orjson.Fragment(answer.body)
    if (text := _text(answer)) is not None:
        return text
    return {"b64": b64encode(answer.body).decode()}


def as_text(answer: Answer) -> str:
    """In base64, unless it is text."""
    text = _text(answer)
    return b64encode(answer.body).decode() if text is None else text


def _text(answer: Answer) -> str | None:
    with suppress(UnicodeError):
        if not answer.media_type or answer.media_type.startswith("text/") or "json" in answer.media_type:
            return answer.body.decode()
    return None
