"""What is served, by the names that URLs and gRPC calls give."""

from loadbay.answer import Answer
from loadbay.api.call import Call
from loadbay.api.responses import json_response, no_route
from loadbay.frontends.server.pool import Pool
from loadbay.frontends.server.reports import Reports
from loadbay.frontends.server.ticket import Ticket


class Site:
    """One archive. A name is its own, or one of its models'."""

    def __init__(self, pool: Pool) -> None:
        self.pool, self.reports = pool, Reports(pool)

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

    def submit(self, call: Call) -> Answer | Ticket:
        """Questions about the server are answered here."""
        if not call.route.startswith("_"):
            return self.pool.submit(call)
        match call.route.split("/", 1):
            case ["_status"]:
                return json_response(self.reports.report())
            case ["_ready", *name]:
                return self.reports.readiness(*name)
            case ["_ui"] if self.pool.listing.has_page:
                return self.reports.page()
            case ["_ui"]:
                return no_route(call.route, ["_status", "_ready", *self.pool.listing.models])
        return self.pool.submit(call)
