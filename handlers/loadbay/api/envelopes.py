"""The envelopes of `service_envelope`, and of the Open Inference Protocol over gRPC.

TorchServe's envelopes wrap the whole handler, so one bad request fails its batch, and a route with no body
fails too. These classes open each request separately. A request with no envelope is left as it is.
"""

import json
from abc import ABC, abstractmethod
from base64 import b64decode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import orjson

from loadbay.answer import TRUNCATED_HEADER, Answer, marked_truncated
from loadbay.api.answer_values import as_json, as_text, is_json
from loadbay.api.call import Call
from loadbay.config import ModelSpec
from loadbay.model import BadRequest, Request
from loadbay.models.tasks.bodies import BODY_FIELDS, UNTYPED
from loadbay.models.tasks.fields import known_fields
from loadbay.models.tasks.formats.oip import check_fields
from loadbay.models.tasks.oip_bytes import JSON_LENGTH

MAX_INSTANCES = 1024
_BODY_HEADERS = ("content-type", "content-length", JSON_LENGTH.lower())
_NO_CONTENTS = (
    "An input has no data. TorchServe's frontend drops `raw_input_contents`, and FP16 and BF16 inputs. "
    "Put the values in each input's `contents`."
)


class Envelope(ABC):
    """One request's envelope. It raises `BadRequest` for what it cannot read."""

    model: str | None
    """The model that it names."""
    rest: dict[str, Any]
    """Its JSON, without that name."""

    def __init__(self, request: Request) -> None:
        self._headers = {name: value for name, value in request.headers.items() if name not in _BODY_HEADERS}

    @abstractmethod
    def requests(self, spec: ModelSpec | None) -> list[Request]:
        """The requests in the envelope, in the form that this model takes."""

    @abstractmethod
    def close(self, answers: Sequence[Answer]) -> Answer:
        """Join the answers to `requests` into one. None of them is an error."""

    def answer(self, answers: Sequence[Answer]) -> Answer:
        """The joined answer, marked as truncated if any instance was cut."""
        closed = self.close(answers)
        if any(TRUNCATED_HEADER in one.headers for one in answers):
            return marked_truncated(closed)
        return closed

    def _form(self, fields: Mapping[str, bytes]) -> Request:
        names = [*BODY_FIELDS, *(fields if len(fields) == 1 else ())]
        return Request(next((fields[name] for name in names if name in fields), b""), self._headers, fields)


def find_envelope(call: Call, name: str | None, version: str) -> Envelope | None:
    """`name` is the server's `service_envelope`, and `version` the archive's."""
    request = call.request
    data = json_object(request)
    if call.protocol == "oip" and data:
        return Tensors(request, data, None)
    if name in ("json", "kserve") and "instances" in data:
        return Instances(request, data)
    if name == "kservev2" and are_tensors(data.get("inputs")):
        return Tensors(request, data, {"id": id_of(data) or call.id, "model_version": version})
    return None


def model_in_json(request: Request) -> tuple[str, dict[str, Any]]:
    """The `model` that a JSON object names, if it does, and the object without it."""
    body = request.body
    if request.charset == "utf-8" and b'"model"' not in body and b"\\u006" not in body:
        return "", {}  # Most bodies need no parsing to tell. Each letter's escape starts with \u006.
    data = json_object(request)
    name = data.pop("model", None)
    return name.strip() if isinstance(name, str) else "", data


class Instances(Envelope):
    """`{"instances": [...]}` in and `{"predictions": [...]}` out, for Vertex AI and KServe v1."""

    def __init__(self, request: Request, data: dict[str, Any]) -> None:
        super().__init__(request)
        self._parameters = parameters = data.get("parameters") or {}
        if not isinstance(parameters, dict) or not isinstance(parameters.get("model", ""), str):
            raise BadRequest('`parameters` must be an object, such as {"model": "NAME"}.')
        self.model = parameters.pop("model", None)
        self.rest, self._adds_dimension = data, False

    def requests(self, spec: ModelSpec | None) -> list[Request]:
        known_fields(self.rest, ["instances", "parameters"])
        if self._parameters:
            raise BadRequest(
                "`parameters` takes only `model`. Put a model's own parameters in each instance."
            )
        # An instance is one example, and a module takes a batch of them.
        self._adds_dimension = bool(spec and spec.task == "tensor" and not spec.class_)
        return [self._request(one) for one in _bounded_list(self.rest["instances"], "`instances`")]

    def close(self, answers: Sequence[Answer]) -> Answer:
        predictions = [
            _without_dimension(orjson.loads(one.body))
            if self._adds_dimension and is_json(one)
            else as_json(one)
            for one in answers
        ]
        return Answer(orjson.dumps({"predictions": predictions}))

    def _request(self, instance: Any) -> Request:
        if isinstance(instance, dict) and len(instance) == 1 and next(iter(instance)) in BODY_FIELDS:
            [instance] = instance.values()
        if _is_base64(instance):
            return Request(_decoded(instance["b64"]), self._headers)
        if isinstance(instance, dict) and any(map(_is_base64, instance.values())):
            return self._form({name: _as_field(value) for name, value in instance.items()})
        if self._adds_dimension:
            is_named = isinstance(instance, dict)
            instance = {name: [value] for name, value in instance.items()} if is_named else [instance]
        return Request(instance, self._headers)


class Tensors(Envelope):
    """The Open Inference Protocol. `BYTES` inputs carry texts, files and the name of the `model`."""

    def __init__(self, request: Request, data: dict[str, Any], labels: Mapping[str, Any] | None) -> None:
        """`labels` are added to the answer. There are none over gRPC, where `BYTES` arrive in base64."""
        super().__init__(request)
        self._labels, self._over_grpc = labels or {}, labels is None
        named = [
            one for one in data["inputs"] if (one.get("name"), one.get("datatype")) == ("model", "BYTES")
        ]
        self.model = self._elements(named[0])[0].decode(errors="replace") if named else None
        self.rest = {**data, "inputs": [one for one in data["inputs"] if one not in named]}
        if len(named) > 1:
            raise BadRequest("Two inputs are named `model`.")

    def requests(self, spec: ModelSpec | None) -> list[Request]:
        inputs = self.rest["inputs"]
        self._labels = {"model_name": spec.name if spec else "", **self._labels}
        if self._over_grpc and not (inputs and all(one.get("data") for one in inputs)):
            raise BadRequest(_NO_CONTENTS)
        is_for_module = spec and spec.task == "tensor" and not spec.class_
        are_tensors = is_for_module and not any(one.get("name") in BODY_FIELDS for one in inputs)
        if not inputs or are_tensors or any(one.get("datatype") != "BYTES" for one in inputs):
            return [self._as_one_request(inputs)]
        check_fields(self.rest, outputs=["output"])
        columns = {str(one.get("name")): self._elements(one) for one in inputs}
        if len(columns) < len(inputs) or len(set(map(len, columns.values()))) > 1:
            raise BadRequest("`BYTES` inputs need different names, and the same number of elements.")
        rows = zip(*columns.values(), strict=True)
        return [self._form(dict(zip(columns, row, strict=True))) for row in rows]

    def close(self, answers: Sequence[Answer]) -> Answer:
        if len(answers) == 1 and JSON_LENGTH in answers[0].headers:
            return answers[0]
        data = json_object(Request(answers[0].body)) if len(answers) == 1 else {}
        if not are_tensors(data.get("outputs")):
            return self._as_bytes_output(answers)
        return Answer(orjson.dumps({**self._labels, **data}))

    def _as_one_request(self, inputs: list[dict[str, Any]]) -> Request:
        # Bytes keep the infinities, which JSON would turn into null.
        in_bytes = {"parameters": {"binary_data_output": True}} if self._over_grpc else {}
        inputs = [_with_texts(one) for one in inputs] if self._over_grpc else inputs
        return Request({**self.rest, **in_bytes, "inputs": inputs}, self._headers)

    def _as_bytes_output(self, answers: Sequence[Answer]) -> Answer:
        element = as_json if self._over_grpc else as_text
        output = bytes_tensor("output", [element(one) for one in answers])
        return Answer(orjson.dumps({**self._labels, "outputs": [output]}))

    def _elements(self, tensor: Mapping[str, Any]) -> list[bytes]:
        elements = _bounded_list(tensor.get("data"), "The `data` of a `BYTES` input")
        return [_decoded(one) if self._over_grpc else _as_field(one) for one in elements]


def _with_texts(tensor: dict[str, Any]) -> dict[str, Any]:
    """A `BYTES` input that came over gRPC, as it would be in JSON."""
    if tensor.get("datatype") != "BYTES":
        return tensor
    return {**tensor, "data": [Request(_decoded(one)).text for one in tensor["data"]]}


def bytes_tensor(name: str, elements: Sequence[Any]) -> dict[str, Any]:
    return {"name": name, "datatype": "BYTES", "shape": [len(elements)], "data": elements}


def json_object(request: Request) -> dict[str, Any]:
    """The body's JSON object. Any other body gives an empty one, and its model reads or refuses it."""
    if request.headers.media_type in UNTYPED or request.headers.media_type.endswith(("/json", "+json")):
        with suppress(BadRequest):
            # Parse a copy: a task assumes that a request which is already parsed was read by a class.
            data = Request(request.body, request.headers, request.files).json()
            if isinstance(data, dict):
                return data
    return {}


def are_tensors(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(one, dict) and "datatype" in one for one in value)
    )


def _bounded_list(value: Any, what: str) -> list[Any]:
    if not isinstance(value, list) or not 0 < len(value) <= MAX_INSTANCES:
        raise BadRequest(f"{what} must be a list of 1 to {MAX_INSTANCES:,} items.")
    return value


def id_of(data: Mapping[str, Any]) -> str | int | None:
    given = data.get("id")
    return given if isinstance(given, str | int) else None


def _is_base64(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == ["b64"]


def _decoded(text: Any) -> bytes:
    try:
        return b64decode("".join(text.split()), validate=True)
    except (AttributeError, ValueError):
        raise BadRequest("A `b64` value is not base64.") from None


def _as_field(value: Any) -> bytes:
    if _is_base64(value):
        return _decoded(value["b64"])
    return value.encode() if isinstance(value, str) else json.dumps(value).encode()


def _without_dimension(output: Any) -> Any:
    """One example's part of a module's outputs. An output with any other first dimension stays whole."""
    if isinstance(output, dict):
        return {name: _without_dimension(value) for name, value in output.items()}
    if not isinstance(output, list):
        return output
    if len(output) == 1:
        return output[0]
    is_tuple = all(isinstance(one, list) and len(one) == 1 for one in output)
    return [one[0] for one in output] if is_tuple else output
