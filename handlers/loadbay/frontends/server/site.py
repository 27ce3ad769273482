"""What is served, by the names that URLs and gRPC calls give."""

from functools import cache
from importlib import metadata
from typing import Any

from loadbay.answer import Answer, error_answer
from loadbay.api.call import Call
from loadbay.api.model_metadata import signature_of
from loadbay.api.readiness import readiness
from loadbay.api.responses import json_response, no_route, not_found, still_loading
from loadbay.api.scope import forbidden, may_use, visible
from loadbay.frontends.server.frontend_metrics import FrontendMetrics
from loadbay.frontends.server.http import Refusal
from loadbay.frontends.server.pool import Pool
from loadbay.frontends.server.reports import Reports
from loadbay.frontends.server.ticket import Ticket


@cache
def server_metadata() -> dict[str, Any]:
    return {"name": "loadbay", "version": metadata.version("loadbay"), "extensions": ["binary_tensor_data"]}


class Site:
    """One archive. A name is its own, or one of its models'."""

    def __init__(self, pool: Pool, metrics: FrontendMetrics | None = None) -> None:
        self.pool, self.reports, self._metrics = pool, Reports(pool), metrics

    def is_base(self, name: str, version: str | None = None) -> bool:
        return name == self.pool.served.name and version in (None, self.pool.served.version)

    def is_known(self, call: Call, name: str) -> bool:
        return self.is_base(name) or (name in self.pool.listing.models and may_use(call, name))

    def means_archive(self, name: str, call: Call) -> bool:
        """A model that has the archive's name answers to it unless the call would reach another."""
        listing = self.pool.listing
        if name != self.pool.served.name:
            return False
        return name not in listing.models or bool(listing.default or self.pool.named_model(call))

    def route_for(self, call: Call, name: str, version: str = "", rest: str = "") -> str:
        """The route under BASE, for `/predictions/NAME/VERSION/REST`."""
        own_version, listed = self.pool.served.version, self.pool.listing.models.get(name)
        is_base = version == own_version and (rest or self.means_archive(name, call))
        if name == self.pool.served.name and (is_base or (not version and self.means_archive(name, call))):
            return rest
        if version == own_version and not rest and not (listed and listed.is_handler):
            return name
        return "/".join(filter(None, [name, version, rest]))

    def predict(self, call: Call, name: str, version: str = "") -> Answer | Ticket:
        """For a protocol that has a field for the name, which must not reach any other route."""
        is_route = (name.startswith("_") or name == "v1") and not self.is_base(name)
        if is_route or "/" in name + version:
            return not_found("/".join(filter(None, [name, version])), visible(call, self.pool.listing.models))
        call.route = self.route_for(call, name, version)
        return self._counted(call, version)

    def readiness(self, call: Call, name: str, version: str = "") -> Answer:
        """Of a model, or of the archive if the call names none. Only the call's headers are read."""
        try:
            return self.entry_readiness(call, self._entry_for(call, name, version))
        except Refusal as refusal:
            return refusal.answer

    def entry_readiness(self, call: Call, entry: str | None = None) -> Answer:
        """Of one entry of the config, or of all that the call's key may use."""
        if entry and not may_use(call, entry):
            return forbidden()
        if not self.pool.ready_workers:
            return still_loading(["the worker"])
        return readiness(self.reports.report(call.allowed_models), entry)

    def metadata(self, call: Call, name: str, version: str = "") -> dict[str, Any]:
        """In the Open Inference Protocol's form. Raises `Refusal` for a model that cannot answer."""
        entry, models = self._entry_for(call, name, version), self.reports.report()["models"]
        entry = entry or (next(iter(models)) if len(models) == 1 else self.pool.listing.default)
        state = self.entry_readiness(call, entry)
        if state.is_error and (entry or not models):
            raise Refusal(state)
        facts = models.get(entry, {})
        return {
            "name": name,
            "versions": [facts.get("version", self.pool.served.version)],
            "platform": facts.get("backend", ""),
            **signature_of(entry or "", models),
        }

    def _entry_for(self, call: Call, name: str, version: str) -> str | None:
        """None for the archive as a whole. An existing archive's version may be another entry's."""
        route = self.route_for(call, name, version) or call.names.header or call.names.attribute
        entry, _, version = route.partition("/")
        if entry and not may_use(call, entry):
            raise Refusal(forbidden())
        if not version:
            return entry or None
        models = self.reports.report(call.allowed_models)["models"]
        own = models.get(entry)
        if own and own.get("task") == "handler" and "version" not in own:
            return entry  # Only its load can tell its version.
        for other, facts in [(entry, own or {}), *models.items()]:
            if own and facts.get("version") == version and facts.get("archive") == own.get("archive"):
                return str(other)
        raise Refusal(
            error_answer(
                404, "ModelNotFound", f"There is no model `{entry[:200]}` of version `{version[:200]}`."
            )
        )

    def submit(self, call: Call, version: str = "") -> Answer | Ticket:
        """Questions about the server are answered here."""
        if not call.route.startswith("_"):
            return self._counted(call, version)
        match call.route.split("/", 1):
            case ["_status"]:
                return json_response(self.reports.report(call.allowed_models))
            case ["_ready", *name]:
                return self.entry_readiness(call, *name)
            case ["_ui"] if self.pool.listing.has_page:
                return self.reports.page(call.allowed_models)
            case ["_ui"]:
                return no_route(call.route, ["_status", "_ready", *visible(call, self.pool.listing.models)])
        return self._counted(call, version)

    def _counted(self, call: Call, version: str) -> Answer | Ticket:
        """TorchServe's request metrics name the archive, and its version if the client did."""
        routed = call.route.partition("/")[0]
        if routed not in ("", "v1") and not may_use(call, routed):
            return forbidden()
        ticket, served = self.pool.submit(call), self.pool.served
        if self._metrics:
            named = version if version == served.version else None
            self._metrics.count_request(served.name, named)
            self._metrics.time_request(ticket, served.name, named)
        return ticket
