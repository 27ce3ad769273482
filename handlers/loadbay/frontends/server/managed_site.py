"""The one archive of `loadbay serve PATH` and its models, as the management API shows them."""

import asyncio
from typing import Any

from loadbay.frontends.server.deployment.errors import bad_request, no_model, no_version, not_allowed
from loadbay.frontends.server.deployment.registration import Registration
from loadbay.frontends.server.management import PROCESSING, Status, check_workers, page_of
from loadbay.frontends.server.site import Site


class ManagedSite:
    def __init__(self, site: Site) -> None:
        self._site, self._pool, self._served = site, site.pool, site.pool.served

    async def list_models(self, limit: int = 100, offset: int = 0) -> dict[str, Any]:
        """The archive comes first. Each of its models names it, so that a client can tell them apart."""
        archive = self._served.name
        names = dict.fromkeys([archive, *sorted(self._pool.listing.models)])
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
        supervisor, report = self._pool.supervisor, self._site.reports.report()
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
        self._find(name, None, self._site.reports.report())
        return not self._site.reports.readiness(None if name == self._served.name else name).is_error

    def require_model_api(self) -> None:
        raise not_allowed()

    async def register(self, asked: Registration) -> Status:
        raise not_allowed()

    async def unregister(self, name: str, version: str | None = None) -> Status:
        raise not_allowed()

    async def set_default(self, name: str, version: str) -> Status:
        self._find(name, version, self._site.reports.report())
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
        self._find(name, version, self._site.reports.report())
        if name != self._served.name:
            raise bad_request(f"Set its `replicas` in the config, or scale the archive, {self._served.name}.")
        supervisor = self._pool.supervisor
        await supervisor.resize(least)
        if not synchronous:
            return PROCESSING
        deaths = supervisor.deaths
        while len(self._pool.ready_workers) < supervisor.wanted and supervisor.deaths == deaths:
            await asyncio.sleep(0.05)
        return Status(f"Workers scaled to {len(self._pool.ready_workers)} for model: {name}")

    def _find(self, name: str, version: str | None, report: dict[str, Any]) -> dict[str, Any]:
        """The archive's report, or a model's part of it."""
        facts: dict[str, Any] | None = report if name == self._served.name else report["models"].get(name)
        if facts is None:
            raise no_model(name)
        if version not in (None, facts.get("version", self._served.version)):
            raise no_version(name, version)
        return facts
