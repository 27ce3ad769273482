"""The routes of a deployment's inference port."""

from urllib.parse import parse_qsl

from loadbay.answer import Answer
from loadbay.api.call import Call, Field
from loadbay.frontends.server.bodies import read_call
from loadbay.frontends.server.deployment.api_description import describe_model_api
from loadbay.frontends.server.deployment.errors import bad_request, indented, no_resource
from loadbay.frontends.server.deployment.registry import Registry
from loadbay.frontends.server.http_request import HttpRequest
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.site import server_metadata
from loadbay.frontends.server.ticket import Ticket


class PredictionRoutes:
    def __init__(self, registry: Registry, limits: Limits) -> None:
        self._registry, self._limits = registry, limits
        self._speaks_v2 = registry.settings.flag("ts_open_inference_protocol")

    async def __call__(self, request: HttpRequest) -> Answer | Ticket:
        match request.path:
            case ["predictions" | "explanations" as route, name, *rest]:
                call = self._call(request, explain=route == "explanations")
                return await self._predict(request, call, name, rest[0] if rest else None, "/".join(rest[1:]))
            case ["ping", *_]:
                is_healthy = self._registry.is_healthy()
                return indented(
                    {"status": "Healthy" if is_healthy else "Unhealthy"}, 200 if is_healthy else 500
                )
            case ["invocations"]:
                call = self._call_with_query(request)
                return await self._predict(request, call, self._invoked(request, call))
            case ["models", name, "invoke"] | [name, "predict"]:
                return await self._predict(request, self._call_with_query(request), name)
            case [name, version, "predict"]:
                return await self._predict(request, self._call_with_query(request), name, version)
            case ["v1", "models", action] if ":predict" in action or ":explain" in action:
                call = self._call(request, explain=":predict" not in action)
                return await self._predict(request, call, action.partition(":")[0])
            case ["v2", "models", name, "infer" | "explain" as verb]:
                return await self._predict(request, self._call(request, explain=verb == "explain"), name)
            case ["v2"] if self._speaks_v2:
                return indented(server_metadata())
            case ["v2", "health", "live" | "ready" as question] if self._speaks_v2:
                return indented({question: True})
            case ["_status"] | ["_ui"] | ["_ready", *_]:
                return self._registry.site.submit(Call(request.id, "/".join(request.path)))
        raise no_resource()

    async def _predict(
        self, request: HttpRequest, call: Call, name: str, version: str | None = None, url_path: str = ""
    ) -> Answer | Ticket:
        if request.method == "OPTIONS":
            return indented(describe_model_api(self._registry.resolve(name, version).name, "inference"))
        return await self._registry.predict(call, name, version, url_path)

    def _call(self, request: HttpRequest, *, explain: bool = False) -> Call:
        call = read_call(request, self._limits.form_fields, guesses_type=False)
        if explain:
            call.headers = {**call.headers, "explain": "True"}
        return call

    def _call_with_query(self, request: HttpRequest) -> Call:
        """On the older routes, the query's values join the row, and `explain` is not set."""
        call = self._call(request)
        call.headers = {name: value for name, value in call.headers.items() if name != "explain"}
        query = parse_qsl(request.query_string.decode("latin-1"), keep_blank_values=True)
        call.fields = {**{name: Field(value.encode()) for name, value in query}, **call.fields}
        return call

    def _invoked(self, request: HttpRequest, call: Call) -> str:
        if named := request.query.get("model_name"):
            return named
        if len(self._registry.startup_names) == 1:
            return next(iter(self._registry.startup_names))
        if "model_name" not in call.fields:
            raise bad_request("Parameter model_name is required.")
        return call.fields["model_name"].content.decode(errors="replace")
