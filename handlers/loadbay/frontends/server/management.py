"""The routes of the management port, in the form of TorchServe's."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol
from urllib.parse import parse_qsl

import orjson

from loadbay.answer import Answer
from loadbay.config.schema import MOST_REPLICAS
from loadbay.frontends.server.deployment.api_description import describe_model_api
from loadbay.frontends.server.deployment.errors import bad_request, indented, no_resource, not_allowed
from loadbay.frontends.server.deployment.registration import Registration
from loadbay.frontends.server.http_request import HttpRequest

_PAGE = 100


class Status(NamedTuple):
    """The outcome of a change."""

    message: str
    code: int = 200


PROCESSING = Status("Processing worker updates...", 202)


class Managed(Protocol):
    """A deployment's `Registry`, or the one archive of `loadbay serve PATH`. Methods raise `ApiError`."""

    async def list_models(self, limit: int = _PAGE, offset: int = 0) -> dict[str, Any]: ...

    async def describe(
        self,
        name: str,
        version: str | None = None,
        *,
        customized: bool = False,
        headers: dict[str, str] | None = None,
    ) -> list[dict[str, Any]]: ...

    def has_workers(self, name: str) -> bool: ...

    def require_model_api(self) -> None: ...

    async def register(self, asked: Registration) -> Status: ...

    async def scale(
        self,
        name: str,
        version: str | None,
        least: int = 1,
        most: int | None = None,
        *,
        synchronous: bool = False,
    ) -> Status: ...

    async def set_default(self, name: str, version: str) -> Status: ...

    async def unregister(self, name: str, version: str | None = None) -> Status: ...


class ManagementRoutes:
    def __init__(self, models: Managed) -> None:
        self._models = models

    async def __call__(self, request: HttpRequest) -> Answer:
        models, query = self._models, first_values(request)
        match request.method, request.path:
            case "GET", ["models"]:
                limit, offset = number_in(query, "limit"), number_in(query, "next_page_token")
                return indented(await models.list_models(_PAGE if limit is None else limit, offset or 0))
            case "POST", ["models"]:
                models.require_model_api()
                is_json = request.headers.media_type == "application/json"
                return _said(await models.register(_registration(json_values(request) if is_json else query)))
            case "PUT", ["models", name, version, "set-default"]:
                return _said(await models.set_default(name, version))
            case _, ["models", name]:
                return await self._model(request, query, name, None)
            case _, ["models", name, version]:
                return await self._model(request, query, name, version)
            case "GET", ["v1", "models", name]:
                name = name.partition(":")[0]
                return indented({"name": name, "ready": models.has_workers(name)})
            case _, ["models"] | ["v1", "models", _] | ["models", _, _, "set-default"]:
                raise not_allowed()
        raise no_resource()

    async def _model(
        self, request: HttpRequest, query: Mapping[str, str], name: str, version: str | None
    ) -> Answer:
        models = self._models
        match request.method:
            case "GET":
                customized, headers = _is_true(query, "customized"), request.sent_headers
                return indented(await models.describe(name, version, customized=customized, headers=headers))
            case "PUT":
                least, most = number_in(query, "min_worker"), number_in(query, "max_worker")
                version, waits = version or query.get("model_version"), _is_true(query, "synchronous")
                return _said(
                    await models.scale(name, version, 1 if least is None else least, most, synchronous=waits)
                )
            case "DELETE":
                return _said(await models.unregister(name, version))
            case "OPTIONS":
                await models.describe(name, version)
                return indented(describe_model_api(name, "management"))
        raise not_allowed()


def page_of(models: Sequence[tuple[str, str]], limit: int, offset: int) -> dict[str, Any]:
    """`models` are names with their URLs."""
    start = max(0, offset)
    end = start + (limit if 0 <= limit <= _PAGE else _PAGE)
    listed = [{"modelName": name, "modelUrl": url} for name, url in models[start:end]]
    return {"nextPageToken": str(end), "models": listed} if end <= len(models) else {"models": listed}


def check_workers(least: int, most: int) -> None:
    if most < least:
        raise bad_request("max_worker cannot be less than min_worker.")
    if not 0 <= least <= MOST_REPLICAS:
        raise bad_request(f"`min_worker` is a number from 0 to {MOST_REPLICAS}.")


def first_values(request: HttpRequest) -> dict[str, str]:
    """Of a parameter that comes twice, TorchServe reads the first."""
    return dict(reversed(parse_qsl(request.query_string.decode("latin-1"), keep_blank_values=True)))


def number_in(values: Mapping[str, str], key: str) -> int | None:
    """As under TorchServe, one that cannot be read counts as not given."""
    text = values.get(key, "")
    return int(text) if re.fullmatch(r"[-+]?[0-9]{1,10}", text) and abs(int(text)) < 1 << 31 else None


def _is_true(values: Mapping[str, str], key: str, default: str = "false") -> bool:
    return values.get(key, default).lower() == "true"


def json_values(request: HttpRequest) -> dict[str, str]:
    try:
        data = orjson.loads(request.body)
    except orjson.JSONDecodeError:
        data = None
    if not isinstance(data, dict):
        raise bad_request("The body is declared as JSON, and is not a JSON object.")
    return {key: str(value) for key, value in data.items() if value is not None}


def _registration(values: Mapping[str, str]) -> Registration:
    return Registration(
        url=values.get("url"),
        model_name=values.get("model_name"),
        handler=values.get("handler"),
        runtime=values.get("runtime"),
        batch_size=number_in(values, "batch_size"),
        max_batch_delay=number_in(values, "max_batch_delay"),
        initial_workers=number_in(values, "initial_workers"),
        response_timeout=number_in(values, "response_timeout"),
        startup_timeout=number_in(values, "startup_timeout"),
        synchronous=_is_true(values, "synchronous", "true"),
        s3_sse_kms=_is_true(values, "s3_sse_kms"),
    )


def _said(status: Status) -> Answer:
    return indented({"status": status.message}, status.code)
