"""The rules for a request's body that all tasks share."""

from dataclasses import replace

from loadbay.answer import TRUNCATED_HEADER, Answer
from loadbay.model import BadRequest, Request

_FORM = "application/x-www-form-urlencoded"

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


def noting_a_cut(answer: Answer, request: Request) -> Answer:
    return (
        replace(answer, headers={**answer.headers, TRUNCATED_HEADER: "true"}) if request.was_cut else answer
    )
