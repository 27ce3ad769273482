"""`ModelInfer`'s messages to and from the protocol's HTTP form, which is what a worker reads and writes.

Typed contents become JSON, and raw contents become binary tensors. A call with no `envelope` has the form
that TorchServe's frontend gives: `BYTES` come in base64, and each element of a `BYTES` output is JSON.
"""

import math
import struct
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from loadbay.answer import Answer
from loadbay.api.answer_values import as_json
from loadbay.api.call import OPEN_INFERENCE, Call
from loadbay.frontends.server.http_request import new_call_id
from loadbay.model import BadRequest
from loadbay.models.tasks.oip_bytes import (
    BYTES,
    JSON_LENGTH,
    STRUCT_CODES,
    bytes_of_each,
    elements_in,
    flattened,
    json_length,
    pack,
    unpack,
)

CONTENTS = {
    1: "repeated bool bool_contents",
    2: "repeated int32 int_contents",
    3: "repeated int64 int64_contents",
    4: "repeated uint32 uint_contents",
    5: "repeated uint64 uint64_contents",
    6: "repeated float fp32_contents",
    7: "repeated double fp64_contents",
    8: "repeated bytes bytes_contents",
}
_FIELD_OF = {
    **{one: f"{one.lower()}_contents" for one in ("BOOL", "INT64", "UINT64", "FP32", "FP64", BYTES)},
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
}
_MOST_TENSORS, _MOST_DIMENSIONS, _MOST_PARAMETERS = 4096, 32, 64
# These choose between JSON and bytes over HTTP. Some clients leave them in a gRPC message.
_HTTP_PARAMETERS = ("binary_data", "binary_data_size", "binary_data_output")


class _Output(NamedTuple):
    name: str
    datatype: str
    shape: list[int]
    data: bytes


def call_of(request: Any, headers: Mapping[str, str], most_bytes: int, *, as_torchserve: bool) -> Call:
    _check_sizes(request, most_bytes)
    inputs = [_named(one, datatype=one.datatype, shape=list(one.shape)) for one in request.inputs]
    data: dict[str, Any] = {"id": request.id, "inputs": inputs, **_parameters(request)}
    if request.outputs:
        data["outputs"] = list(map(_named, request.outputs))
    values = list(request.raw_input_contents) or list(map(_typed_values, request.inputs))
    has_bytes = any(isinstance(one, bytes) for one in values)
    as_torchserve = as_torchserve and not has_bytes and "parameters" not in data
    parts = []
    for tensor, given in zip(inputs, values, strict=True):
        if tensor["datatype"] == BYTES and isinstance(given, list):
            given = [b64encode(one).decode() for one in given] if as_torchserve else _texts_or_bytes(given)
        if isinstance(given, bytes):
            tensor.setdefault("parameters", {})["binary_data_size"] = len(given)
            parts.append(given)
        else:
            tensor["data"] = given
    if not as_torchserve:  # Bytes keep the infinities, which JSON would turn into null.
        data.setdefault("parameters", {})["binary_data_output"] = True
    head = orjson.dumps(data)
    headers = {**headers, JSON_LENGTH: str(len(head))} if parts else headers
    envelope = None if as_torchserve else OPEN_INFERENCE
    return Call(new_call_id(), "", headers, b"".join([head, *parts]), protocol="oip", envelope=envelope)


def fill_response(response: Any, answer: Answer, call: Call, *, as_raw: bool) -> None:
    """FP16 and BF16 have no typed contents. TorchServe's form widens them, and the protocol's goes raw."""
    as_torchserve = call.envelope is None
    outputs = _outputs(answer, as_torchserve)
    if not as_torchserve and any(one.datatype not in _FIELD_OF for one in outputs):
        as_raw = True
    for name, datatype, shape, data in outputs:
        written = datatype if as_raw or datatype in _FIELD_OF else "FP32"
        tensor = response.outputs.add(name=name, datatype=written, shape=shape)
        if as_raw:
            response.raw_output_contents.append(data)
        else:
            getattr(tensor.contents, _FIELD_OF[written]).extend(unpack(datatype, data))


def _check_sizes(request: Any, most_bytes: int) -> None:
    """A message is far smaller than the Python objects that it would become."""
    inputs, raw = request.inputs, request.raw_input_contents
    if not 0 < len(inputs) <= _MOST_TENSORS or len(request.outputs) > _MOST_TENSORS:
        raise BadRequest(
            f"A request has from 1 to {_MOST_TENSORS} inputs, and names at most as many outputs."
        )
    if any(len(one.shape) > _MOST_DIMENSIONS for one in inputs):
        raise BadRequest(f"A tensor has at most {_MOST_DIMENSIONS} dimensions.")
    count = sum(len(values) for one in inputs for _, values in one.contents.ListFields())
    if raw and (count or len(raw) != len(inputs)):
        raise BadRequest(
            "`raw_input_contents` needs one item for each input, and no input may have `contents`."
        )
    if count > most_bytes // 4:
        raise BadRequest(
            f"`contents` may hold {most_bytes // 4:,} values. Send more as `raw_input_contents`."
        )


def _named(tensor: Any, **fields: Any) -> dict[str, Any]:
    return {"name": tensor.name, **fields, **_parameters(tensor)}


def _parameters(owner: Any) -> dict[str, Any]:
    if len(owner.parameters) > _MOST_PARAMETERS:
        raise BadRequest(f"`parameters` has at most {_MOST_PARAMETERS} items.")
    given = {
        name: next((value for _, value in parameter.ListFields()), None)
        for name, parameter in owner.parameters.items()
        if name not in _HTTP_PARAMETERS
    }
    return {"parameters": given} if given else {}


def _typed_values(tensor: Any) -> list[Any] | bytes:
    """As bytes where JSON cannot hold them."""
    name, field = tensor.name[:80], _FIELD_OF.get(tensor.datatype)
    if not field:
        raise BadRequest(f"`{name}` is {tensor.datatype[:16]}, which only `raw_input_contents` could hold.")
    if [one.name for one, _ in tensor.contents.ListFields()] != [field]:
        raise BadRequest(f"`{name}` is {tensor.datatype}, so its values belong in `{field}`.")
    values = list(getattr(tensor.contents, field))
    is_finite = not tensor.datatype.startswith("FP") or math.isfinite(sum(values))
    return values if is_finite else pack(tensor.datatype, values)


def _texts_or_bytes(elements: list[bytes]) -> list[str] | bytes:
    with suppress(UnicodeError):
        return [one.decode() for one in elements]
    return pack(BYTES, elements)


def _outputs(answer: Answer, as_torchserve: bool) -> list[_Output]:
    """An existing handler may answer anything. What is not tensors becomes the `BYTES` output `output`."""
    with suppress(BadRequest, ValueError, LookupError, TypeError, AttributeError):
        length = json_length(answer.headers, answer.body)
        tensors = orjson.loads(answer.body[:length])["outputs"]
        parts = bytes_of_each(tensors, memoryview(answer.body)[length:])
        if tensors:
            return [_output(one, part, as_torchserve) for one, part in zip(tensors, parts, strict=True)]
    whole = orjson.dumps(as_json(answer)) if as_torchserve else answer.body
    return [_Output("output", BYTES, [1], pack(BYTES, [whole]))]


def _output(tensor: Mapping[str, Any], part: memoryview | None, as_torchserve: bool) -> _Output:
    """Raises `ValueError` or the like, unless it is a valid tensor."""
    name, datatype, shape = str(tensor["name"]), tensor["datatype"], list(tensor["shape"])
    if part is not None:
        data = bytes(part)
    else:
        values = flattened(tensor["data"], len(shape))
        data = pack(
            datatype, [_element(one, as_torchserve) for one in values] if datatype == BYTES else values
        )
    if datatype == BYTES:
        count = float(sum(1 for _ in elements_in(data)))
    else:
        count = len(data) / struct.calcsize(STRUCT_CODES["FP16" if datatype == "BF16" else datatype])
    if not all(type(size) is int and 0 <= size < 1 << 63 for size in shape) or count != math.prod(shape):
        raise ValueError("The values do not fill the shape.")
    return _Output(name, datatype, shape, data)


def _element(value: Any, as_torchserve: bool) -> bytes:
    return value.encode() if isinstance(value, str) and not as_torchserve else orjson.dumps(value)
