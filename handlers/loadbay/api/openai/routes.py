"""The routes under `BASE/v1`."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from loadbay.answer import Answer
from loadbay.api.call import FORM_ADVICE, Call
from loadbay.api.catalog import Catalog, Resolve
from loadbay.api.job import Job
from loadbay.api.model_metadata import OPENAI_ROUTES
from loadbay.api.openai.errors import openai_error
from loadbay.api.openai.parameters import BadParameter, Chat, Completion, read_parameters
from loadbay.api.openai.replies import Streamed, Whole
from loadbay.api.openai.response_replies import PendingResponse
from loadbay.api.openai.response_requests import ResponseRequest
from loadbay.api.openai.retrieval import Embeddings, Rerank, Retrieval
from loadbay.api.openai.transcriptions import Transcription, form_fields
from loadbay.api.pending import Pending, Routed
from loadbay.api.responses import bad_request, error_response, json_response, no_route, not_found
from loadbay.api.scope import forbidden, may_use, visible
from loadbay.api.stream import SkipsClass
from loadbay.api.traffic import NO_MODEL
from loadbay.failures import listed
from loadbay.model import BadRequest, Request
from loadbay.models.llm.generation import TooLong
from loadbay.models.llm.prefix_cache import cache_scope

_ROUTES = ["v1/models", *(f"v1/{route}" for routes in OPENAI_ROUTES.values() for route in routes)]
_GENERATION = "text-generation"
_TASKS = tuple(OPENAI_ROUTES)


def _json_object(call: Call) -> dict[str, Any]:
    data = call.request.json()
    if not isinstance(data, dict):
        raise BadRequest("The body should be a JSON object.")
    return data


class OpenAI:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._models, self._created = catalog, catalog.models, int(time.time())

    def _names(self, call: Call, tasks: Collection[str]) -> list[str]:
        return visible(call, self._serving(tasks))

    def _serving(self, tasks: Collection[str]) -> list[str]:
        return [name for name in self._models if self._serves(name, tasks)]

    def _serves(self, name: str, tasks: Collection[str]) -> bool:
        """An unreadable entry counts as having any task, so that a request is told of its failure."""
        if name not in self._models:
            return False
        model = self._models[name]
        if model.split:
            return all(self._serves(member, tasks) for member in model.split)
        return not model.spec or model.spec.task in tasks

    def answer(self, call: Call, resolve: Resolve) -> Routed:
        match call.route.split("/", 2)[1:]:
            case ["models"]:
                cards = list(map(self._card, self._names(call, _TASKS)))
                return None, json_response({"object": "list", "data": cards})
            case ["models", name] if not may_use(call, name):
                return None, openai_error(forbidden(), "model")
            case ["models", name] if self._serves(name, _TASKS):
                return None, json_response(self._card(name))
            case ["models", name]:
                return None, self._unknown(name, call, _TASKS)
            case ["completions"]:
                return self._guarded(_GENERATION, partial(_generating, Completion), call, resolve)
            case ["chat", "completions"]:
                return self._guarded(_GENERATION, partial(_generating, Chat), call, resolve)
            case ["responses"]:
                return self._guarded(_GENERATION, _responding, call, resolve)
            case ["audio", "transcriptions"]:
                return self._guarded(Transcription.task, _transcribing, call, resolve, form_fields)
            case ["embeddings"]:
                return self._guarded(Embeddings.task, partial(_retrieving, Embeddings), call, resolve)
            case ["rerank"]:
                return self._guarded(Rerank.task, partial(_retrieving, Rerank), call, resolve)
        return NO_MODEL, openai_error(no_route(call.route, _ROUTES), code="unknown_url")

    def _guarded(
        self,
        task: str,
        start: Callable[[str, dict[str, Any], Call], Pending],
        call: Call,
        resolve: Resolve,
        read: Callable[[Call], dict[str, Any]] = _json_object,
    ) -> Routed:
        name = NO_MODEL
        try:
            data = read(call)
            named = self._named(task, data, call)
            if not may_use(call, named):
                return name, openai_error(forbidden(), "model")
            if not self._serves(named, [task]):
                return name, self._unknown(named, call, [task])
            name = resolve(named)
            return name, start(name, data, call)
        except BadRequest as error:
            return name, _describe_error(call, error)

    def _named(self, task: str, data: dict[str, Any], call: Call) -> str:
        name = data.get("model") or next(filter(None, call.names), None)
        if isinstance(name, str):
            return name
        names = self._serving([task])
        default = names[0] if len(names) == 1 else self._catalog.settings.default
        if name or not default:
            choices = listed(visible(call, names)) or "none is here"
            raise BadParameter("model", f"Name a {task} model: {choices}.")
        return default

    def _card(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "loadbay"}

    def _unknown(self, name: str, call: Call, tasks: Collection[str]) -> Answer:
        return openai_error(not_found(name, self._names(call, tasks)), "model")


def _generating(kind: type[Completion | Chat], name: str, data: dict[str, Any], call: Call) -> Pending:
    asked = read_parameters(kind, data)
    reply = Streamed if asked.stream else Whole
    scope = cache_scope(call.request.headers, asked.cache_salt)
    job = Job(name, call.request, lambda task: reply(task, asked, scope))
    return Pending(job, partial(_describe_error, call))


def _responding(name: str, data: dict[str, Any], call: Call) -> Pending:
    return PendingResponse(name, call.request, ResponseRequest.read(data), partial(_describe_error, call))


def _transcribing(name: str, data: dict[str, Any], call: Call) -> Pending:
    asked = read_parameters(Transcription, data)
    job = Job(name, asked.request(call.request.headers))
    return Pending(
        job, lambda error: _describe_error(call, asked.blamed(error)), partial(asked.rewritten, name)
    )


def _retrieving(kind: type[Retrieval], name: str, data: dict[str, Any], call: Call) -> Pending:
    asked = kind.read(data)
    request = Request(asked.body(), {**call.request.headers, "content-type": "application/json"})
    return Pending(Job(name, request), partial(_describe_error, call), partial(asked.rewritten, name))


def _describe_error(call: Call, error: Exception) -> Answer:
    if isinstance(error, BadParameter | SkipsClass):
        return openai_error(bad_request(str(error)), getattr(error, "param", "model"))
    if isinstance(error, TooLong):
        return openai_error(bad_request(str(error)), code="context_length_exceeded")
    if isinstance(error, BadRequest) and call.form_encoded:
        return openai_error(bad_request(f"{error} {FORM_ADVICE}"))
    return openai_error(error_response(error))
