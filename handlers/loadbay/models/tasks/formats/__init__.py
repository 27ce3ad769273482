"""The tensor task's wire formats. Each is a module that reads a request and writes its answer."""

from collections.abc import Mapping
from typing import Any, Protocol

from loadbay.answer import Answer
from loadbay.model import BadRequest, Request
from loadbay.models.tasks.bodies import UNTYPED, require_body
from loadbay.models.tasks.formats import nested, npy, oip, safetensors

_BINARY = {
    "application/x-npy": npy,
    "application/x-safetensors": safetensors,
    "application/safetensors": safetensors,
}


class WireFormat(Protocol):
    def read(self, request: Request, sample: Any) -> Any:
        """A tensor, or a tuple or dict of them. `sample`, the warm-up input, may give their types."""

    def write(self, result: Any, request: Request, model: str) -> Answer:
        """Tensors, however nested, as the answer to `request`."""


def format_of(request: Request) -> WireFormat:
    """The format that the content type names, or else the one that the body starts like."""
    if oip.JSON_LENGTH in request.headers:
        return oip
    media_type = request.headers.media_type
    if media_type in _BINARY:
        require_body(request)
        return _BINARY[media_type]
    if media_type in UNTYPED:
        body = require_body(request)
        if body.startswith(b"\x93NUMPY"):
            return npy
        if body[4:9] == b"\0\0\0\0{":
            return safetensors
    elif not media_type.endswith(("/json", "+json")):
        raise BadRequest(
            f"This model takes tensors, not {media_type[:80]}. Set Content-Type to application/json, "
            "application/x-npy or application/x-safetensors."
        )
    data = request.json()
    if isinstance(data, list):
        return nested
    inputs = data.get("inputs") if isinstance(data, Mapping) else None
    return oip if isinstance(inputs, list) and inputs and isinstance(inputs[0], Mapping) else nested
