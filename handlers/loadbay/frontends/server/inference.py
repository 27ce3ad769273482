"""The routes of the inference port."""

from loadbay.answer import Answer, error_answer
from loadbay.api.call import Call
from loadbay.api.responses import json_response
from loadbay.frontends.server.access import Access, is_probe
from loadbay.frontends.server.bodies import read_call
from loadbay.frontends.server.http import HttpRequest
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.site import Site
from loadbay.frontends.server.ticket import Ticket

_ROUTES = "/predictions/MODEL, /v1/..., /v2/..., /_status, /_ready, /_ui, /ping and /openapi.json"


class InferenceRoutes:
    def __init__(self, site: Site, access: Access, limits: Limits) -> None:
        self._site, self._access, self._limits = site, access, limits

    async def __call__(self, request: HttpRequest) -> Answer | Ticket:
        if self._access.keys and not request.client and is_probe(request):
            return await self._answer_probe(request)
        return await self._route(request)

    async def _answer_probe(self, request: HttpRequest) -> Answer:
        """Without a key, it learns the status and nothing else."""
        result = await self._route(request)
        if isinstance(result, Ticket):  # Its URL only looks like a probe's.
            raise AssertionError("A request without a key has reached a model.")
        if not result.is_error or request.path == ["ping"]:
            return result
        return error_answer(result.status, "NotReady", "Not ready. With a key, the answer says why.")

    async def _route(self, request: HttpRequest) -> Answer | Ticket:
        site, call = self._site, read_call(request, self._limits.form_fields)
        match request.path:
            case ["predictions", _, _, "_ready", *_] if is_probe(request) and not self._is_base(request):
                return _no_route(request)
            case ["predictions", name, *rest]:
                return self._predict(call, name, *_version_and_rest(rest))
            case ["explanations", name, *rest]:
                return self._predict(_explaining(call), name, *_version_and_rest(rest))
            case ["ping"]:
                return self._ping()
            case ["invocations"]:
                return self._predict(call, request.query.get("model_name") or site.pool.served.name)
            case ["models", name, "invoke"] | [name, "predict"]:
                return self._predict(call, name)
            case ["v1", "models", action] if action.endswith((":predict", ":explain")):
                name, _, verb = action.rpartition(":")
                call.envelope = None if site.means_archive(name, call) else "kserve"
                return self._predict(_explaining(call) if verb == "explain" else call, name)
            case ["v2", "models", name, "infer"]:
                return self._predict(call, name)
            case ["v1", *_] | ["_status"] | ["_ui"] | ["_ready", *_]:
                call.route = "/".join(request.path)
                return site.submit(call)
        return _no_route(request)

    def _is_base(self, request: HttpRequest) -> bool:
        served = self._site.pool.served
        return request.path[1:3] == [served.name, served.version]

    def _predict(self, call: Call, name: str, version: str = "", rest: str = "") -> Answer | Ticket:
        call.route = self._site.route_for(call, name, version, rest)
        return self._site.submit(call)

    def _ping(self) -> Answer:
        is_ready = not self._site.reports.readiness().is_error
        return json_response({"status": "Healthy" if is_ready else "Unhealthy"}, 200 if is_ready else 503)


def _version_and_rest(segments: list[str]) -> tuple[str, str]:
    return "".join(segments[:1]), "/".join(segments[1:])


def _explaining(call: Call) -> Call:
    call.headers = {**call.headers, "explain": "True"}
    return call


def _no_route(request: HttpRequest) -> Answer:
    path = "/".join(request.path)[:200]
    return error_answer(404, "ResourceNotFoundException", f"There is no route /{path}. There are {_ROUTES}.")
