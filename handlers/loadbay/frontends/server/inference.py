"""The routes of the inference port."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

import orjson

from loadbay.answer import Answer, error_answer
from loadbay.api.call import OPEN_INFERENCE, Call
from loadbay.api.model_metadata import OPENAI_ROUTES, task_of
from loadbay.api.openapi import openapi
from loadbay.api.responses import json_response
from loadbay.api.scope import may_use
from loadbay.frontends.server.access import Access, is_probe
from loadbay.frontends.server.bodies import read_call
from loadbay.frontends.server.http import Application, Refusal, Send
from loadbay.frontends.server.http_request import HttpRequest
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.site import Site, server_metadata
from loadbay.frontends.server.ticket import Ticket

_ROUTES = "/predictions/MODEL, /v1/..., /v2/..., /_status, /_ready, /_ui, /ping and /openapi.json"


class InferenceRoutes:
    def __init__(self, site: Site, access: Access, limits: Limits) -> None:
        self._site, self._access, self._limits = site, access, limits
        self._started = int(time.time())

    async def __call__(self, request: HttpRequest) -> Answer | Ticket:
        if request.path == ["openapi.json"]:
            return await self._openapi(request)
        if not is_probe(request):
            return self._route(request)
        answer = self._probe(request)
        if answer.is_error and self._access.keys and not request.client and request.path != ["ping"]:
            return error_answer(answer.status, "NotReady", "Not ready. With a key, the answer says why.")
        return answer

    def _probe(self, request: HttpRequest) -> Answer:
        """These need no key, so nothing here submits a call."""
        site, call = self._site, Call("", headers=request.sent_headers, allowed_models=request.allowed_models)
        match request.path:
            case ["ping"]:
                return self._ping(call)
            case ["v2", "health", "live"]:
                return json_response({"live": True})
            case ["v2", "health", "ready"]:
                return site.entry_readiness(call)
            case ["v2", "models", name, "ready"]:
                return _named(name, site.readiness(call, name))
            case ["v2", "models", name, "versions", version, "ready"]:
                return _named(name, site.readiness(call, name, version))
            case ["_ready", *model]:
                return site.entry_readiness(call, *model)
            case ["predictions", name, version, "_ready", *model] if site.is_base(name, version):
                return site.entry_readiness(call, *model)
        return _no_route(request)

    def _route(self, request: HttpRequest) -> Answer | Ticket:
        site, call = self._site, read_call(request, self._limits.form_fields)
        match request.path:
            case ["predictions", name, *rest]:
                return self._predict(call, name, *_version_and_rest(rest))
            case ["explanations", name, *rest]:
                return self._predict(_explaining(call), name, *_version_and_rest(rest))
            case ["ping"]:
                return self._ping(call)
            case ["invocations"]:
                return self._predict(call, request.query.get("model_name") or site.pool.served.name)
            case ["models", name, "invoke"] | [name, "predict"]:
                return self._predict(call, name)
            case ["v1", "models", action] if action.endswith((":predict", ":explain")):
                name, _, verb = action.rpartition(":")
                call.envelope = None if site.means_archive(name, call) else "kserve"
                return self._predict(_explaining(call) if verb == "explain" else call, name)
            case ["v1", "models", name] if site.is_known(call, name):
                return self._v1_model(call, name)
            case ["v2", *_]:
                return self._v2(request, call)
            case ["v1", *_] | ["_status"] | ["_ui"] | ["_ready", *_]:
                call.route = "/".join(request.path)
                return site.submit(call)
            case [""] if request.method in ("GET", "HEAD"):  # KServe v1's liveness
                return json_response({"status": "alive"})
        return _no_route(request)

    async def _openapi(self, request: HttpRequest) -> Answer:
        """On a thread, since many models would hold up the other requests."""
        _require_get(request)
        served, models = self._site.pool.served, self._site.reports.report()["models"]
        describe = partial(openapi, needs_key=bool(self._access.keys), only=request.allowed_models)
        return json_response(await asyncio.to_thread(describe, models, served.name, served.version))

    def _v2(self, request: HttpRequest, call: Call) -> Answer | Ticket:
        match request.path[1:]:
            case []:
                _require_get(request)
                return json_response(server_metadata())
            case ["health", "live" | "ready"]:
                _require_get(request)
            case ["models", name, "versions", version, *action]:
                return self._v2_model(request, call, name, version, action)
            case ["models", name, *action]:
                return self._v2_model(request, call, name, "", action)
        return _no_route(request)

    def _v2_model(
        self, request: HttpRequest, call: Call, name: str, version: str, action: list[str]
    ) -> Answer | Ticket:
        match action:
            case ["infer" | "explain" as verb]:
                call.envelope = OPEN_INFERENCE
                return self._site.predict(_explaining(call) if verb == "explain" else call, name, version)
            case ["ready"]:
                _require_get(request)
            case []:
                _require_get(request)
                return json_response(self._site.metadata(call, name, version))
        return _no_route(request)

    def _v1_model(self, call: Call, name: str) -> Answer:
        """KServe asks here whether a model is ready, and OpenAI's client asks for the model's card."""
        readiness = self._site.readiness(call, name)
        task = task_of(name, self._site.reports.report()["models"]) if may_use(call, name) else None
        if task not in OPENAI_ROUTES:
            return _named(name, readiness)
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "loadbay"}
        return json_response({**card, "name": name, "ready": not readiness.is_error})

    def _predict(self, call: Call, name: str, version: str = "", rest: str = "") -> Answer | Ticket:
        call.route = self._site.route_for(call, name, version, rest)
        return self._site.submit(call, version)

    def _ping(self, call: Call) -> Answer:
        is_ready = not self._site.entry_readiness(call).is_error
        return json_response({"status": "Healthy" if is_ready else "Unhealthy"}, 200 if is_ready else 503)


class InferenceApplication(Application):
    """Gives each error under /v2 the protocol's `error`, whether a guard, the pool or a model made it."""

    async def _send_whole(self, request: HttpRequest, answer: Answer, send: Send) -> None:
        if answer.is_error and request.path[0] == "v2":
            headers = {
                name: value for name, value in answer.headers.items() if name.lower() != "content-type"
            }
            answer = Answer(_with_error(answer.body), status=answer.status, headers=headers)
        await super()._send_whole(request, answer, send)


def _with_error(body: bytes) -> bytes:
    """A class or an existing handler may write an error in any form."""
    text = body[:4000].decode(errors="replace")
    with suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):
        data = orjson.loads(body)
        if isinstance(data, dict):
            given = [data.get("error"), data.get("message"), text]
            return orjson.dumps({**data, "error": next(one for one in given if isinstance(one, str))})
    return orjson.dumps({"error": text})


def _named(name: str, readiness: Answer) -> Answer:
    fields = {**orjson.loads(readiness.body), "name": name[:200], "ready": not readiness.is_error}
    return replace(readiness, body=orjson.dumps(fields))


def _version_and_rest(segments: list[str]) -> tuple[str, str]:
    return "".join(segments[:1]), "/".join(segments[1:])


def _explaining(call: Call) -> Call:
    call.headers = {**call.headers, "explain": "True"}
    return call


def _require_get(request: HttpRequest) -> None:
    if request.method not in ("GET", "HEAD"):
        message = "This route takes only GET."
        raise Refusal(error_answer(405, "MethodNotAllowedException", message, {"Allow": "GET, HEAD"}))


def _no_route(request: HttpRequest) -> Answer:
    path = "/".join(request.path)[:200]
    return error_answer(404, "ResourceNotFoundException", f"There is no route /{path}. There are {_ROUTES}.")
