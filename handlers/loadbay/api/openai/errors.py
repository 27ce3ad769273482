"""Errors in OpenAI's shape."""

from dataclasses import replace

import orjson
from pydantic.alias_generators import to_snake

from loadbay.answer import Answer

_TYPES = {429: "rate_limit_error"}


def openai_error(response: Answer, param: str | None = None, code: str | None = None) -> Answer:
    """One of our error responses, with its status, headers and `failures` kept."""
    ours = orjson.loads(response.body)
    error = {
        "message": ours["message"],
        "type": _TYPES.get(
            response.status, "invalid_request_error" if response.status < 500 else "server_error"
        ),
        "param": param,
        "code": code or to_snake(ours["type"]),
        **({"failures": ours["failures"]} if "failures" in ours else {}),
    }
    return replace(response, body=orjson.dumps({"error": error}))
