"""The OpenAPI documents of `/api-description` and of OPTIONS."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple


class Operation(NamedTuple):
    method: str
    path: str
    id: str
    summary: str
    query: tuple[str, ...] = ()


_SCALING = ("min_worker", "max_worker", "synchronous")
_PAGING = ("limit", "next_page_token")
_REGISTERING = (
    *("url", "model_name", "handler", "runtime", "batch_size", "max_batch_delay"),
    *("response_timeout", "startup_timeout", "initial_workers", "synchronous"),
)
_MODEL, _VERSION = "/models/{model_name}", "/models/{model_name}/{model_version}"
_ITSELF = Operation("options", "/", "apiDescription", "This document")

OPERATIONS = {
    "inference": [
        Operation("get", "/ping", "ping", "The server's health"),
        Operation("post", "/predictions/{model_name}", "predictions", "Predict with the default version"),
        Operation("post", "/predictions/{model_name}/{model_version}", "version_predictions", "Predict"),
        Operation("post", "/explanations/{model_name}", "explanations", "Explain with the default version"),
        Operation("post", "/v1/models/{model_name}:predict", "kserve_predictions", "Predict, for KServe v1"),
        Operation("post", "/v1/models/{model_name}:explain", "kserve_explanations", "Explain, for KServe v1"),
        Operation("post", "/v2/models/{model_name}/infer", "kserve_infer", "Predict, for KServe v2"),
        Operation("post", "/invocations", "invocations", "Predict, for SageMaker", ("model_name",)),
    ],
    "management": [
        Operation("get", "/models", "listModels", "List the models", _PAGING),
        Operation("post", "/models", "registerModel", "Register a version", _REGISTERING),
        Operation("get", _MODEL, "describeModel", "Describe the default version", ("customized",)),
        Operation("put", _MODEL, "setAutoScale", "Set the default version's workers", _SCALING),
        Operation("delete", _MODEL, "unregisterModel", "Unregister the only version"),
        Operation("get", _VERSION, "version_describeModel", "Describe a version, or `all`", ("customized",)),
        Operation("put", _VERSION, "version_setAutoScale", "Set a version's workers", _SCALING),
        Operation("delete", _VERSION, "version_unregisterModel", "Unregister a version"),
        Operation("put", f"{_VERSION}/set-default", "setDefault", "Make a version the default"),
    ],
    "metrics": [Operation("get", "/metrics", "metrics", "The metrics, for Prometheus", ("name[]",))],
}


def describe_apis(apis: Iterable[str]) -> dict[str, Any]:
    return _document("TorchServe APIs", [_ITSELF, *(one for api in apis for one in OPERATIONS[api])])


def describe_model_api(name: str, api: str) -> dict[str, Any]:
    """The routes of one model, on the inference or the management port."""
    path = "/predictions/{model_name}" if api == "inference" else _MODEL
    document = _document(f"RESTful API for: {name}", [one for one in OPERATIONS[api] if one.path == path])
    for operation in document["paths"][path].values():
        del operation["parameters"][0]
    return {**document, "paths": {path.replace("{model_name}", name): document["paths"][path]}}


def _document(title: str, operations: Iterable[Operation]) -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    for one in operations:
        places = dict.fromkeys(re.findall(r"{(\w+)}", one.path), "path") | dict.fromkeys(one.query, "query")
        paths.setdefault(one.path, {})[one.method] = {
            "operationId": one.id,
            "description": one.summary,
            "parameters": [
                {"in": place, "name": name, "required": place == "path", "schema": {"type": "string"}}
                for name, place in places.items()
            ],
            "responses": {
                "200": {"description": "Success"},
                "default": {"description": "An error, with its code, type and message"},
            },
        }
    return {"openapi": "3.0.1", "info": {"title": title, "version": "0.12.0"}, "paths": paths}
