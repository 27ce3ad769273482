"""The one archive of `loadbay serve PATH` and its models, as the management API shows them."""

import asyncio
from typing import Any

from loadbay.answer import Answer
from loadbay.api.call import Call
from loadbay.api.scope import forbidden, may_use, visible
from loadbay.frontends.server.deployment.errors import (
    ApiError,
    bad_request,
    no_model,
    no_version,
    not_allowed,
)
from loadbay.frontends.server.deployment.registration import Registration
from loadbay.frontends.server.http import Refusal
from loadbay.frontends.server.http_request import HttpRequest
from loadbay.frontends.server.management import PROCESSING, ManagementRoutes, Status, check_workers, page_of
from loadbay.frontends.server.site import Site


async def manage_site(site: Site, request: HttpRequest) -> Answer:
    if not request.may_manage and request.method not in ("GET", "HEAD", "OPTIONS"):
        raise ApiError(
            403, "Forbidden", "This key may not manage. In the keys file, that takes `manage: true`."
        )
    return await ManagementRoutes(ManagedSite(site, request.allowed_models))(request)


class ManagedSite:
    """As a key sees it that may use the models `only`, or all."""

    def __init__(self, site: Site, only: frozenset[str] | None) -> None:
        self._site, self._pool, self._served = site, site.pool, site.pool.served
        self._call = Call("", allowed_models=only)

    async def list_models(self, limit: int = 100, offset: int = 0) -> dict[str, Any]:
        """The archive comes first. Each of its models names it, so that a client can tell them apart."""
        archive = self._served.name
        names = dict.fromkeys([archive, *sorted(visible(self._call, self._pool.listing.models))])
        page = page_of([(name, archive) for name in names], limit, offset)
        for model in page["models"]:
            if model["modelName"] != archive:
                model["archive"] = archive
        return page

    async def describe(
        self,
        name: str,
        version: str | None = None,
        *,
        customized: bool = False,
        headers: dict[str, str] | None = None,
    ) -> list[dict[str, Any]]:
        supervisor, report = self._pool.supervisor, self._report()
        facts = self._find(name, None if version == "all" else version, report)
        ready = {worker.pid for worker in self._pool.ready_workers}
        if facts is not report:
            ready &= {one["pid"] for one in report["workers"] if one["models"].get(name) in ("ready", "idle")}
        described = {
            "modelName": name,
            "modelVersion": facts.get("version", self._served.version),
            "modelUrl": self._served.name,
            "minWorkers": supervisor.wanted,
            "maxWorkers": supervisor.wanted,
            "batchSize": supervisor.deployment.batch_size,
            "workers": [
                {
                    "id": str(number),
                    "pid": worker.pid,
                    "status": "READY" if worker.pid in ready else "UNLOADING",
                }
                for number, worker in supervisor.workers.items()
            ],
        }
        return [described | {"customizedMetadata": facts} if customized else described]

    def has_workers(self, name: str) -> bool:
        self._find(name, None, self._report())
        return not self._site.entry_readiness(
            self._call, None if name == self._served.name else name
        ).is_error

    def require_model_api(self) -> None:
        raise not_allowed()

    async def register(self, asked: Registration) -> Status:
        raise not_allowed()

    async def unregister(self, name: str, version: str | None = None) -> Status:
        raise not_allowed()

    async def set_default(self, name: str, version: str) -> Status:
        self._find(name, version, self._report())
        return Status(f'Default version successfully updated for model "{name}" to "{version}"')

    async def scale(
        self,
        name: str,
        version: str | None,
        least: int = 1,
        most: int | None = None,
        *,
        synchronous: bool = False,
    ) -> Status:
        check_workers(least, least if most is None else most)
        self._find(name, version, self._report())
        if name != self._served.name:
            raise bad_request(f"Set its `replicas` in the config, or scale the archive, {self._served.name}.")
        if not all(may_use(self._call, one) for one in self._pool.listing.models):
            raise ApiError(403, "Forbidden", "The workers also serve models that this key may not use.")
        supervisor = self._pool.supervisor
        await supervisor.resize(least)
        if not synchronous:
            return PROCESSING
        deaths = supervisor.deaths
        while len(self._pool.ready_workers) < supervisor.wanted and supervisor.deaths == deaths:
            await asyncio.sleep(0.05)
        return Status(f"Workers scaled to {len(self._pool.ready_workers)} for model: {name}")

    def _report(self) -> dict[str, Any]:
        return self._site.reports.report(self._call.allowed_models)

    def _find(self, name: str, version: str | None, report: dict[str, Any]) -> dict[str, Any]:
        """The archive's report, or a model's part of it."""
        if name != self._served.name and not may_use(self._call, name):
            raise Refusal(forbidden())
        facts: dict[str, Any] | None = report if name == self._served.name else report["models"].get(name)
        if facts is None:
            raise no_model(name)
        if version not in (None, facts.get("version", self._served.version)):
            raise no_version(name, version)
        return facts
