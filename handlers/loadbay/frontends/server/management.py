"""The routes of the management port, in the form of TorchServe's."""

import asyncio
from typing import Any

from loadbay.answer import Answer, error_answer
from loadbay.api.responses import json_response
from loadbay.frontends.server.http import HttpRequest
from loadbay.frontends.server.site import Site
from loadbay.model import BadRequest

_MOST_WORKERS = 256


class ManagementRoutes:
    def __init__(self, site: Site) -> None:
        self._site, self._pool = site, site.pool

    async def __call__(self, request: HttpRequest) -> Answer:
        served = self._pool.served
        match request.method, request.path:
            case "GET", ["models"]:
                return json_response({"models": [{"modelName": served.name, "modelUrl": served.name}]})
            case method, ["models", served.name, *version] if version in ([], ["all"], [served.version]):
                if method == "GET":
                    return json_response([self._described(request.query.get("customized") == "true")])
                if method == "PUT":
                    return await self._scale(request)
                return error_answer(405, "MethodNotAllowedException", "Requested method is not allowed.")
        return error_answer(404, "ResourceNotFoundException", "Requested resource is not found.")

    def _described(self, with_report: bool) -> dict[str, Any]:
        served, supervisor = self._pool.served, self._pool.supervisor
        workers = [
            {"id": str(number), "pid": worker.pid, "status": "READY" if worker.listing else "UNLOADING"}
            for number, worker in supervisor.workers.items()
        ]
        return {
            "modelName": served.name,
            "modelVersion": served.version,
            "minWorkers": supervisor.wanted,
            "maxWorkers": supervisor.wanted,
            "batchSize": supervisor.deployment.batch_size,
            "workers": workers,
            **({"customizedMetadata": self._site.reports.report()} if with_report else {}),
        }

    async def _scale(self, request: HttpRequest) -> Answer:
        count = request.query.get("min_worker", "1")
        if not (count.isdecimal() and len(count) < 9 and int(count) <= _MOST_WORKERS):
            raise BadRequest(f"`min_worker` is a number from 0 to {_MOST_WORKERS}.")
        supervisor = self._pool.supervisor
        await supervisor.resize(int(count))
        if request.query.get("synchronous") != "true":
            return json_response({"status": "Processing worker updates..."}, 202)
        deaths = supervisor.deaths
        while len(self._pool.ready_workers) < supervisor.wanted and supervisor.deaths == deaths:
            await asyncio.sleep(0.05)
        status = f"Workers scaled to {len(self._pool.ready_workers)} for model: {self._pool.served.name}"
        return json_response({"status": status})
