"""The rules for a request's body that all tasks share."""

import re
from base64 import b64decode

from loadbay.answer import Answer, marked_truncated
from loadbay.model import BadRequest, Request

_FORM = "application/x-www-form-urlencoded"
_REQUESTS_PER_ENVELOPE = 4

BODY_FIELDS = ("data", "body")
"""The form fields that are taken as the body, in order of preference."""
ROUTING_FIELDS = ("model", "model_name")
UNTYPED = frozenset({"", "application/octet-stream", "multipart/form-data", _FORM})
"""Media types that say nothing of the content. gRPC and `curl -T` send none at all."""


def require_body(request: Request) -> bytes:
    if request.body:
        return request.body
    if any(request.files.values()) and request.files.keys().isdisjoint(BODY_FIELDS):
        raise BadRequest("Name the form field that holds the input `data`.")
    raise BadRequest("The body is empty.")


def starts_like_json(body: bytes) -> bool:
    """Whether it begins a string, a list or an object. Only the start is decoded, as it may be a video."""
    return body[:4096].decode("utf-8-sig", "replace").lstrip(" \t\r\n").startswith(('"', "{", "["))


def from_base64(text: bytes, refusal: str) -> bytes:
    """Takes either alphabet, bare or as a data URL, with or without padding and line breaks."""
    encoded = b"".join(re.sub(rb"^\s*data:[^,]{0,100},", b"", text).split())
    try:
        return b64decode(encoded + b"=" * (-len(encoded) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise BadRequest(refusal) from None


def check_share(request: Request, count: float, most: int, what: str) -> None:
    """A request may cost `most`. An envelope may cost a few times that, shared equally by its instances."""
    share = most * _REQUESTS_PER_ENVELOPE // request.instances
    if count > share:
        raise BadRequest(
            f"An instance has {int(count):,} {what}, and each of {request.instances:,} may have {share:,}. "
            "Send fewer at once."
        )


def noting_a_cut(answer: Answer, request: Request) -> Answer:
    return marked_truncated(answer) if request.was_cut else answer
