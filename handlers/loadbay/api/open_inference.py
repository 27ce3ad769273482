"""The envelope of the own server's `infer`: the Open Inference Protocol with its binary tensors."""

from collections.abc import Mapping, Sequence
from itertools import islice
from math import prod
from typing import Any

import orjson

from loadbay.answer import Answer
from loadbay.api.call import Call
from loadbay.api.envelopes import MAX_INSTANCES, Tensors, are_tensors, id_of, json_object
from loadbay.api.responses import bad_request
from loadbay.config import ModelSpec
from loadbay.failures import listed
from loadbay.model import BadRequest, Request
from loadbay.models.tasks.formats.nested import MAX_DIMENSIONS, MAX_TENSORS
from loadbay.models.tasks.oip_bytes import (
    BYTES,
    JSON_LENGTH,
    bytes_of_each,
    elements_in,
    flattened,
    json_length,
    pack,
    parameters_of,
)

_FORM = 'Send {"inputs": [...]}, where each input has a `name`, a `shape`, a `datatype` and its `data`.'


def open_inference(call: Call, version: str) -> "OpenInference | None":
    """Under the archive's name, this route also takes a model's plain requests, as TorchServe's does."""
    request = call.request
    length = json_length(request.headers, request.body)
    head = Request(request.body[:length]) if JSON_LENGTH in request.headers else request
    data = json_object(head)
    if are_tensors(data.get("inputs")):
        labels = {"id": id_of(data) or call.id, "model_version": version}
        return OpenInference(request, data, labels, memoryview(request.body)[length:])
    if call.protocol == "http" and not call.route:
        return None
    head.json()  # It says where the JSON is broken.
    raise BadRequest(_FORM)


class OpenInference(Tensors):
    def __init__(
        self, request: Request, data: dict[str, Any], labels: Mapping[str, Any], binary: memoryview
    ) -> None:
        inputs = data["inputs"]
        if len(inputs) > MAX_TENSORS:
            raise BadRequest(f"A request holds at most {MAX_TENSORS} tensors, not {len(inputs)}.")
        parts = zip(inputs, bytes_of_each(inputs, binary), strict=True)
        self._bytes = {id(tensor): part for tensor, part in parts if part is not None}
        super().__init__(request, data, labels)

    def requests(self, spec: ModelSpec | None) -> list[Request]:
        inputs = self.rest["inputs"]
        if not inputs:
            raise BadRequest(_FORM)
        takes_only_bytes = spec and spec.task != "tensor" and not spec.class_
        if takes_only_bytes and any(one["datatype"] != BYTES for one in inputs):
            raise BadRequest("This model takes texts or files as `BYTES`. Its metadata names its input.")
        return super().requests(spec)

    def _as_one_request(self, inputs: list[dict[str, Any]]) -> Request:
        parts = [self._bytes[id(one)] for one in inputs if id(one) in self._bytes]
        if not parts:
            return super()._as_one_request(inputs)
        head = orjson.dumps(self.rest)
        return Request(b"".join([head, *parts]), {**self._headers, JSON_LENGTH: str(len(head))})

    def _elements(self, tensor: Mapping[str, Any]) -> list[bytes]:
        name, shape = str(tensor.get("name"))[:80], tensor.get("shape")
        is_short_list = isinstance(shape, list) and len(shape) <= MAX_DIMENSIONS
        if not (
            shape is not None and is_short_list and all(type(size) is int and size > 0 for size in shape)
        ):
            raise BadRequest(f"The `shape` of `{name}` should be a list of sizes, such as [1].")
        if prod(shape) > MAX_INSTANCES:
            raise BadRequest(f"A `BYTES` input has at most {MAX_INSTANCES:,} elements.")
        if id(tensor) not in self._bytes:
            elements = super()._elements({"data": flattened(tensor.get("data"), len(shape))})
        elif tensor.get("data"):
            raise BadRequest(f"`{name}` has both `data` and a `binary_data_size`.")
        else:
            elements = list(islice(elements_in(self._bytes[id(tensor)]), MAX_INSTANCES + 1))
        if len(elements) != prod(shape):
            raise BadRequest(f"`{name}` has the shape {shape}, but another number of elements.")
        return elements

    def _as_bytes_output(self, answers: Sequence[Answer]) -> Answer:
        given = self.rest.get("outputs")
        asked = [one for one in given if isinstance(one, dict)] if isinstance(given, list) else []
        if others := [str(one.get("name"))[:80] for one in asked if one.get("name") != "output"]:
            return bad_request(f"The model's outputs are output, not {listed(others)}.")
        wants_bytes = parameters_of(asked[0]).get("binary_data") if asked else None
        if wants_bytes is None:
            wants_bytes = parameters_of(self.rest).get("binary_data_output")
        if not wants_bytes:
            return super()._as_bytes_output(answers)
        binary = pack(BYTES, [one.body for one in answers])
        output = {"name": "output", "datatype": BYTES, "shape": [len(answers)]}
        size = {"binary_data_size": len(binary)}
        head = orjson.dumps({**self._labels, "outputs": [{**output, "parameters": size}]})
        return Answer(head + binary, "application/octet-stream", headers={JSON_LENGTH: str(len(head))})
