"""Errors in OpenAI's shape."""

from dataclasses import replace

import orjson
from pydantic.alias_generators import to_snake

from loadbay.answer import Answer


def openai_error(response: Answer, param: str | None = None, code: str | None = None) -> Answer:
    """Rewrite one of loadbay's error responses, keeping its status, headers and `failures`."""
    ours = orjson.loads(response.body)
    kind = "invalid_request_error" if response.status < 500 else "server_error"
    error = {
        "message": ours["message"],
        "type": "rate_limit_error" if response.status == 429 else kind,
        "param": param,
        "code": code or to_snake(ours["type"]),
        **({"failures": ours["failures"]} if "failures" in ours else {}),
    }
    return replace(response, body=orjson.dumps({"error": error}))
