"""Answers for the Open Inference Protocol over gRPC. One that the frontend cannot read ends the worker."""

import json
from contextlib import suppress
from http import HTTPStatus
from io import BytesIO
from typing import Annotated, Any

import numpy as np
import orjson
from pydantic import BaseModel, Field

from loadbay.answer import Answer
from loadbay.api.answer_values import as_json
from loadbay.api.call import Call
from loadbay.api.envelopes import bytes_tensor
from loadbay.model import BadRequest
from loadbay.models.tasks.oip_bytes import JSON_LENGTH

_NUMPY_TYPES = {
    "BOOL": "bool",
    **{f"{kind}{bits}": f"{kind.lower()}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "float32",
}


class _Output(BaseModel, defer_build=True):
    name: str
    datatype: str
    shape: list[Annotated[int, Field(ge=0, lt=1 << 63)]]
    data: list[Any] = []
    parameters: dict[str, Any] | None = None


class _Outputs(BaseModel, defer_build=True):
    outputs: list[_Output]


def for_grpc(answer: Answer, *, request_id: str, model: str, version: str) -> Answer:
    """An error becomes the `BYTES` output `error`, and any other answer that holds no tensors `output`."""
    labels = {"id": request_id, "model_name": model, "model_version": version}
    is_error = answer.status >= HTTPStatus.BAD_REQUEST
    if not is_error:
        with suppress(ValueError, LookupError, TypeError, OverflowError):
            return Answer(orjson.dumps({**labels, "outputs": _tensors(answer)}), status=answer.status)
    output = bytes_tensor("error" if is_error else "output", [as_json(answer)])
    return Answer(orjson.dumps({**labels, "outputs": [output]}), status=answer.status)


def id_of(call: Call) -> str:
    with suppress(BadRequest):
        return str(call.request.json()["id"])
    return ""


def _tensors(answer: Answer) -> list[dict[str, Any]]:
    length = int(answer.headers.get(JSON_LENGTH, len(answer.body)))
    outputs = _Outputs.model_validate(orjson.loads(answer.body[:length])).outputs
    binary = BytesIO(answer.body[length:])
    return [_tensor(one, binary) for one in outputs]


def _tensor(output: _Output, binary: BytesIO) -> dict[str, Any]:
    written = output.model_dump(include={"name", "datatype", "shape"})
    if output.datatype == "BYTES":
        return {**written, "data": output.data}
    values = _values(output, binary).reshape(output.shape).ravel()
    if output.datatype in ("FP16", "BF16"):  # The frontend would drop their values.
        written["datatype"], values = "FP32", values.astype("float32")
    if np.isfinite(values).all():
        return {**written, "data": orjson.Fragment(orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY))}
    return {**written, "data": orjson.Fragment(json.dumps(values.tolist()))}  # It reads NaN, but not null.


def _values(output: _Output, binary: BytesIO) -> Any:
    if (size := (output.parameters or {}).get("binary_data_size")) is None:
        return np.array(output.data, _NUMPY_TYPES[output.datatype])
    if output.datatype == "BF16":
        return (np.frombuffer(binary.read(size), "uint16").astype("uint32") << 16).view("float32")
    return np.frombuffer(binary.read(size), _NUMPY_TYPES[output.datatype])
