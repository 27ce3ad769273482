"""Open Inference Protocol v2: JSON, and after it any tensors that are sent as bytes."""

import sys
from collections.abc import Collection, Mapping
from io import BytesIO
from math import prod
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from loadbay.answer import Answer, encode
from loadbay.failures import listed
from loadbay.model import BadRequest, Request
from loadbay.models.tasks.fields import known_fields
from loadbay.models.tasks.formats.nested import MAX_DIMENSIONS, MAX_TENSORS, to_json, to_strings, to_tensor
from loadbay.models.tasks.formats.output_names import named_outputs
from loadbay.models.tasks.oip_bytes import BYTES, json_length
from loadbay.models.tasks.oip_bytes import JSON_LENGTH as JSON_LENGTH
from loadbay.models.tasks.trees import leaves

_DTYPES = {
    "BOOL": torch.bool,
    "UINT8": torch.uint8,
    **{f"UINT{bits}": getattr(torch, f"uint{bits}") for bits in (16, 32, 64) if hasattr(torch, "uint16")},
    "INT8": torch.int8,
    "INT16": torch.int16,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "FP16": torch.float16,
    "BF16": torch.bfloat16,
    "FP32": torch.float32,
    "FP64": torch.float64,
}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}
_LENGTH_BYTES = 4


class _Object(BaseModel):
    model_config = ConfigDict(extra="allow", protected_namespaces=(), defer_build=True)

    @model_validator(mode="after")
    def _refuse_unknown_fields(self) -> "_Object":
        if self.model_extra:
            known_fields(self.model_extra, list(type(self).model_fields))
        return self


class _Parameters(_Object):
    content_type: Literal["np", "str"] | None = None
    """MLServer's clients add it."""


class _InputParameters(_Parameters):
    binary_data_size: int | None = None


class _OutputParameters(_Parameters):
    binary_data: bool | None = None


class _RequestParameters(_Parameters):
    binary_data_output: bool = False


class _Output(_Object):
    name: str = Field(max_length=256)
    parameters: _OutputParameters | None = None


class _Input(_Object):
    name: str = Field(max_length=256)
    shape: list[Annotated[int, Field(ge=1)]] = Field(max_length=MAX_DIMENSIONS, fail_fast=True)
    datatype: str = Field(max_length=16)
    data: Any = None
    parameters: _InputParameters | None = None


class _Envelope(_Object):
    id: str | int | None = None
    model_name: str | None = None
    """The archive's, which TorchServe's frontend and KServe's client repeat here."""
    inputs: list[_Input] = Field(max_length=MAX_TENSORS, fail_fast=True)
    outputs: Annotated[list[_Output], Field(max_length=MAX_TENSORS, fail_fast=True)] | None = None
    parameters: _RequestParameters | None = None


def check_fields(data: Mapping[str, Any], outputs: Collection[str]) -> None:
    """For a request whose inputs are read elsewhere: refuse what would be ignored."""
    # Its inputs may leave out their names and shapes.
    inputs = [{"name": "", **one, "shape": []} for one in data["inputs"]]
    _refuse_other_outputs(_envelope(Request({**data, "inputs": inputs})), outputs)


def read(request: Request, sample: Any) -> dict[str, Any]:
    """A `BYTES` input becomes a NumPy array of texts, for a model whose sample has such an array."""
    inputs = _envelope(request).inputs
    has_bytes = JSON_LENGTH in request.headers
    binary = BytesIO(request.body[json_length(request.headers, request.body) :] if has_bytes else b"")
    takes_texts = any(isinstance(leaf, np.ndarray) for _, leaf in leaves(sample))
    tensors = {one.name: _tensor(one, binary, takes_texts) for one in inputs}
    if binary.read(1):
        raise BadRequest("The body has more bytes than the inputs' `binary_data_size` add up to.")
    if len(tensors) < len(inputs):
        raise BadRequest("Two inputs have the same name.")
    return tensors


def write(result: Any, request: Request, model: str) -> Answer:
    envelope = _envelope(request)
    tensors = named_outputs(result)
    wanted = {one.name: one.parameters for one in envelope.outputs or []} or dict.fromkeys(tensors)
    _refuse_other_outputs(envelope, tensors)
    outputs, binary = [], []
    for name, parameters in wanted.items():
        tensor = tensors[name]
        are_texts = isinstance(tensor, np.ndarray)
        datatype = BYTES if are_texts else _DATATYPES[tensor.dtype]
        output = {"name": name, "shape": list(tensor.shape), "datatype": datatype}
        if are_texts:  # Clients read these from JSON, even where they asked for bytes.
            outputs.append({**output, "data": tensor.ravel().tolist()})
        elif _wants_bytes(parameters, envelope):
            binary.append(_to_bytes(tensor))
            outputs.append({**output, "parameters": {"binary_data_size": len(binary[-1])}})
        else:
            outputs.append({**output, "data": to_json(tensor.reshape(-1))})
    echoed = {} if envelope.id is None else {"id": envelope.id}
    head = encode({"model_name": model, **echoed, "outputs": outputs})
    if not binary:
        return head
    return Answer(
        b"".join([head.body, *binary]), "application/octet-stream", headers={JSON_LENGTH: str(len(head.body))}
    )


def described(arrays: Mapping[str, Any], *, ones_vary: bool) -> list[dict[str, Any]]:
    """The tensors as metadata, where -1 is a size that may vary. Empty if the protocol lacks a type."""
    found = []
    for name, array in arrays.items():
        datatype = BYTES if isinstance(array, np.ndarray) else _DATATYPES.get(array.dtype)
        if not datatype:
            return []
        shape = [-1 if ones_vary and size == 1 else int(size) for size in array.shape]
        found.append({"name": name, "datatype": datatype, "shape": shape})
    return found


def _refuse_other_outputs(envelope: _Envelope, names: Collection[str]) -> None:
    if unknown := [one.name for one in envelope.outputs or [] if one.name not in names]:
        raise BadRequest(f"The model's outputs are {listed(names)}, not {listed(unknown)}.")


def _wants_bytes(output: _OutputParameters | None, envelope: _Envelope) -> bool:
    if output and output.binary_data is not None:
        return output.binary_data
    return bool(envelope.parameters and envelope.parameters.binary_data_output)


def _to_bytes(tensor: torch.Tensor) -> bytes:
    # A copy, since a view of one element or none may keep a stride that cannot be read as bytes.
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes()


def _envelope(request: Request) -> _Envelope:
    head = request
    if JSON_LENGTH in request.headers:
        head = Request(request.body[: json_length(request.headers, request.body)])
    try:
        return _Envelope.model_validate(head.json())
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"]))
        raise BadRequest(f"Invalid Open Inference Protocol request: `{place}`: {first['msg']}.") from None


def _tensor(given: _Input, binary: BytesIO, takes_texts: bool) -> Any:
    dtype = _DTYPES.get(given.datatype.upper())
    if dtype is None and not (takes_texts and given.datatype.upper() == BYTES):
        raise BadRequest(f"`{given.name}` has the datatype {given.datatype}. Use one of {listed(_DTYPES)}.")
    data = given.data
    size = given.parameters.binary_data_size if given.parameters else None
    if size is not None:
        if data:
            raise BadRequest(f"`{given.name}` has both `data` and a `binary_data_size`.")
        if dtype:
            return _from_bytes(given, dtype, size, binary)
        data = _texts_from_bytes(given, size, binary)
    if data is None:
        raise BadRequest(f"`{given.name}` has neither `data` nor a `binary_data_size`.")
    tensor = to_tensor(data, dtype) if dtype else to_strings(data)
    if prod(tensor.shape) != prod(given.shape) or (tensor.ndim > 1 and list(tensor.shape) != given.shape):
        raise BadRequest(f"`{given.name}` has the shape {given.shape}, but its data {list(tensor.shape)}.")
    return tensor.reshape(given.shape)


def _texts_from_bytes(given: _Input, size: int, binary: BytesIO) -> list[str]:
    """Each text follows its length."""
    data, texts, end = binary.read(min(max(0, size), sys.maxsize)), [], 0
    while end < len(data):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(data[end:start], "little")
        try:
            texts.append(data[start:end].decode())
        except UnicodeError:
            raise BadRequest(f"An element of `{given.name}` is not UTF-8 text.") from None
    if not end == len(data) == size:
        raise BadRequest(f"The elements of `{given.name}` do not add up to its {size} bytes.")
    return texts


def _from_bytes(given: _Input, dtype: torch.dtype, size: int, binary: BytesIO) -> torch.Tensor:
    needed = prod(given.shape) * torch.empty(0, dtype=dtype, device="cpu").element_size()
    if size != needed:
        raise BadRequest(f"`{given.name}` has the shape {given.shape}, which is not {size} bytes.")
    data = bytearray(binary.read(min(size, sys.maxsize)))
    if len(data) < size:
        raise BadRequest(f"The body ends before the {size} bytes of `{given.name}` do.")
    raw = torch.frombuffer(data, dtype=torch.uint8)
    return (raw.bool() if dtype is torch.bool else raw.view(dtype)).reshape(given.shape)
