"""`/openapi.json`: the own server's routes for the models in a report, as OpenAPI 3.1."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import Any
from urllib.parse import quote

from loadbay.api.model_metadata import OPENAI_ROUTES, Entries, signature_of, takes_bytes, task_of
from loadbay.models.tasks.oip_bytes import BYTES, STRUCT_CODES
from loadbay.models.tasks.task import Signature

Schema = dict[str, Any]

_JSON = "application/json"
_MOST_EXAMPLE_VALUES = 64
_TEXT: Schema = {"type": "string"}
_ID: Schema = {"type": ["string", "integer"]}
_FLAG: Schema = {"type": "boolean"}
_TEXTS: Schema = {"type": "array", "items": _TEXT, "minItems": 1}
_TEXT_OR_TEXTS: Schema = {"anyOf": [_TEXT, _TEXTS]}
_FILE: Schema = {"type": "string", "format": "binary"}
_SIZES: Schema = {"type": "array", "items": {"type": "integer"}}


def _object(required: Mapping[str, Schema], **optional: Schema) -> Schema:
    return {"type": "object", "required": list(required), "properties": {**required, **optional}}


def _list(items: Schema, **more: Any) -> Schema:
    return {"type": "array", "items": items, **more}


def _ref(name: str, section: str = "schemas") -> Schema:
    return {"$ref": f"#/components/{section}/{name}"}


def _content(by_media_type: Mapping[str, Schema]) -> Schema:
    return {"content": {media_type: {"schema": schema} for media_type, schema in by_media_type.items()}}


def _body(by_media_type: Mapping[str, Schema]) -> Schema:
    return {"required": True, **_content(by_media_type)}


_FORM = {"multipart/form-data": _object({"data": _FILE})}
_DESCRIBED = {"name": _TEXT, "datatype": {"enum": [*STRUCT_CODES, "BF16", BYTES]}, "shape": _SIZES}
_REQUEST_OPTIONS = {
    "id": _ID,
    "outputs": _list(_object({"name": _TEXT}, parameters=_object({}, binary_data=_FLAG))),
    "parameters": _object({}, binary_data_output=_FLAG),
}
_SAMPLING: Mapping[str, Schema] = {
    "max_tokens": {"type": "integer", "minimum": 1},
    "temperature": {"type": "number", "minimum": 0, "maximum": 2},
    "top_p": {"type": "number", "minimum": 0, "maximum": 1},
    "seed": {"type": "integer"},
    "stop": _TEXT_OR_TEXTS,
    "stream": _FLAG,
}
_MESSAGE = _object(
    {"role": {"enum": ["system", "developer", "user", "assistant", "tool"]}},
    content={"type": ["string", "array", "null"]},
)
_OPENAI_BODIES = {
    "completions": _object({"prompt": {"type": ["string", "array"]}}, **_SAMPLING),
    "chat/completions": _object({"messages": _list(_MESSAGE, minItems=1)}, **_SAMPLING),
    "responses": _object(
        {"input": {"type": ["string", "array"]}},
        instructions=_TEXT,
        max_output_tokens=_SAMPLING["max_tokens"],
        tools=_list(_object({"type": {"const": "function"}, "name": _TEXT}, parameters={"type": "object"})),
        text=_object({}, format=_object({"type": {"enum": ["text", "json_object", "json_schema"]}})),
        **{name: _SAMPLING[name] for name in ("temperature", "top_p", "stream")},
    ),
    "audio/transcriptions": _object(
        {"file": _FILE}, language=_TEXT, response_format={"enum": ["json", "text"]}
    ),
    "embeddings": _object({"input": _TEXT_OR_TEXTS}, encoding_format={"enum": ["float", "base64"]}),
    "rerank": _object({"query": _TEXT, "documents": _TEXTS}, top_n={"type": "integer", "minimum": 1}),
}
_COMPONENTS: Mapping[str, Schema] = {
    "schemas": {
        "Tensor": _object(_DESCRIBED, data={"type": "array"}, parameters={"type": "object"}),
        "Error": {
            "anyOf": [
                _object(
                    {"code": {"type": "integer"}, "type": _TEXT, "message": _TEXT},
                    error=_TEXT,
                    failures=_list({"type": "object"}),
                ),
                _object({"error": {"type": ["object", "string"]}}),
            ]
        },
    },
    "requestBodies": {
        "Anything": _body({_JSON: {}, "text/plain": _TEXT, "application/octet-stream": _FILE, **_FORM}),
        "Texts": _body(
            {_JSON: {"anyOf": [_TEXT, _TEXTS, _object({"text": _TEXT_OR_TEXTS})]}, "text/plain": _TEXT}
        ),
        "Tensors": _body({_JSON: _object({"inputs": _list(_ref("Tensor"), minItems=1)}, **_REQUEST_OPTIONS)}),
    },
    "responses": {
        "Prediction": {"description": "The model's answer.", **_content({"*/*": {}})},
        "Outputs": {
            "description": "The outputs. Any that were asked for as bytes follow the JSON.",
            **_content(
                {
                    _JSON: _object({"model_name": _TEXT, "outputs": _list(_ref("Tensor"))}, id=_ID),
                    "application/octet-stream": _FILE,
                }
            ),
        },
        "Object": {"description": "The answer.", **_content({_JSON: {"type": "object"}})},
        "Error": {
            "description": "What went wrong. A class or an existing handler may choose another form.",
            **_content({_JSON: _ref("Error"), "*/*": {}}),
        },
    },
}
_PROBES = {
    "/ping": "Whether the server is ready",
    "/_ready": "Whether every required model can answer",
    "/v2/health/live": "Whether the frontend runs",
    "/v2/health/ready": "Whether every required model can answer",
}
_QUESTIONS = {
    "/_status": "The report",
    "/v2": "The server's metadata",
    "/v1/models": "OpenAI's list of models",
}


def openapi(
    models: Entries, title: str, version: str, *, needs_key: bool, only: Collection[str] | None = None
) -> Schema:
    """With `only`, of those models alone. A split among them still gets its members' signature."""
    names = [name for name in models if only is None or name in only]
    paths: Schema = {path: {"get": _probe(summary)} for path, summary in _PROBES.items()}
    paths |= {path: {"get": _operation(summary, "Object")} for path, summary in _QUESTIONS.items()}
    by_task = defaultdict(list)
    for name in names:
        task = task_of(name, models)
        by_task[task].append(name)
        paths |= _paths_of(name, task, signature_of(name, models))
    if names:
        paths |= _paths_of_any(names)
    for task, routes in OPENAI_ROUTES.items():
        paths |= {f"/v1/{route}": _openai_path(route, by_task[task]) for route in routes if by_task[task]}
    document: Schema = {"openapi": "3.1.0", "info": {"title": title, "version": version}, "paths": paths}
    schemas = {**_COMPONENTS["schemas"], **({"ModelName": {"enum": names}} if names else {})}
    document["components"] = {**_COMPONENTS, "schemas": schemas}
    if needs_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return document


def _operation(summary: str, response: str, **more: Any) -> Schema:
    responses = {"200": _ref(response, "responses"), "default": _ref("Error", "responses")}
    return {"summary": summary, "responses": responses, **more}


def _probe(summary: str) -> Schema:
    return _operation(summary, "Object", security=[])


def _paths_of(name: str, task: str | None, signature: Signature) -> Schema:
    about = {"tags": [name], "description": f"Task: {task or 'not known'}."}
    plain = _operation("Predict", "Prediction", requestBody=_plain_body(signature), **about)
    infer = _operation(
        "Infer (Open Inference Protocol)", "Outputs", requestBody=_infer_body(signature), **about
    )
    return {
        f"/predictions/{quote(name)}": {"post": plain},
        f"/v2/models/{quote(name)}/infer": {"post": infer},
    }


def _paths_of_any(names: Sequence[str]) -> Schema:
    """The routes that have one form for every model."""
    instances = _body({_JSON: _object({"instances": _list({}, minItems=1)})})
    items = {
        "/_ready/{model}": {"get": _probe("Whether a model can answer")},
        "/v2/models/{model}/ready": {"get": _probe("Whether a model can answer")},
        "/v2/models/{model}": {"get": _operation("A model's inputs and outputs", "Object")},
        "/v1/models/{model}": {"get": _operation("KServe's readiness, and OpenAI's model", "Object")},
        "/v1/models/{model}:predict": {
            "post": _operation("Predict (KServe v1)", "Prediction", requestBody=instances)
        },
    }
    model = {
        "name": "model",
        "in": "path",
        "required": True,
        "schema": _ref("ModelName"),
        "example": names[0],
    }
    return {path: {**item, "parameters": [model]} for path, item in items.items()}


def _openai_path(route: str, names: Sequence[str]) -> Schema:
    body = _OPENAI_BODIES[route]
    body = {**body, "properties": {"model": {"enum": names}, **body["properties"]}}
    summary = f"OpenAI's {route}. These are its main parameters."
    media_type = "multipart/form-data" if _FILE in body["properties"].values() else _JSON
    return {"post": _operation(summary, "Prediction", requestBody=_body({media_type: body}), tags=["OpenAI"])}


def _plain_body(signature: Signature) -> Schema:
    inputs = signature["inputs"]
    if not inputs or takes_bytes(signature):
        return _ref("Texts" if inputs and inputs[0]["name"] == "text" else "Anything", "requestBodies")
    if len(inputs) > 1:
        return _body({_JSON: _object({one["name"]: _nested_lists(one) for one in inputs})})
    return _body({_JSON: _nested_lists(inputs[0]), "application/x-npy": _FILE})


def _infer_body(signature: Signature) -> Schema:
    inputs = signature["inputs"]
    if not inputs:
        return _ref("Tensors", "requestBodies")
    tensors = _list({"anyOf": list(map(_tensor, inputs))}, minItems=len(inputs))
    schema = _object({"inputs": tensors}, **_REQUEST_OPTIONS)
    examples = list(map(_example, inputs))
    return _body({_JSON: {**schema, "examples": [{"inputs": examples}]} if all(examples) else schema})


def _value(datatype: str) -> Schema:
    if datatype == BYTES:
        return _TEXT
    return _FLAG if datatype == "BOOL" else {"type": "integer" if "INT" in datatype else "number"}


def _nested_lists(tensor: Mapping[str, Any]) -> Schema:
    """The sizes are the warm-up's. They are no limits, since the module may take others."""
    schema = _value(tensor["datatype"])
    for _ in tensor["shape"]:
        schema = _list(schema, minItems=1)
    return {**schema, "description": f"{tensor['datatype']} {tensor['shape']}"}


def _tensor(tensor: Mapping[str, Any]) -> Schema:
    rank = len(tensor["shape"])
    return _object(
        {
            "name": {"const": tensor["name"]},
            "datatype": {"const": tensor["datatype"]},
            "shape": _list({"type": "integer", "minimum": 1}, minItems=rank, maxItems=rank),
            "data": _list(_value(tensor["datatype"]), minItems=1),
        }
    )


def _example(tensor: Mapping[str, Any]) -> Schema | None:
    shape = [max(1, size) for size in tensor["shape"]]
    if prod(shape) > _MOST_EXAMPLE_VALUES or (tensor["datatype"], tensor["name"]) == (BYTES, "data"):
        return None
    value = {BYTES: "A text.", "BOOL": True}.get(tensor["datatype"], 1)
    return {**tensor, "shape": shape, "data": [value] * prod(shape)}
