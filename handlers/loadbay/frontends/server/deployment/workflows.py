"""The registered workflows, and their routes. Each node is a model of the registry."""

import asyncio
import logging
import os
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loadbay.answer import Answer
from loadbay.failures import LoadError, printable
from loadbay.files.formats.unpacker import Unpacker
from loadbay.frontends.server.bodies import read_call
from loadbay.frontends.server.deployment.errors import ApiError, bad_request, indented, not_allowed
from loadbay.frontends.server.deployment.fetching import fetch, file_name, is_url, require_allowed
from loadbay.frontends.server.deployment.registration import Registration
from loadbay.frontends.server.deployment.registry import Registry
from loadbay.frontends.server.deployment.workflow_run import run_workflow
from loadbay.frontends.server.deployment.workflow_spec import InvalidWorkflow, WorkflowSpec, read_workflow
from loadbay.frontends.server.http import Routes
from loadbay.frontends.server.http_request import HttpRequest
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.management import first_values, json_values, number_in, page_of
from loadbay.frontends.server.ticket import Ticket

log = logging.getLogger("loadbay")

_NOT_FOUND = "WorkflowNotFoundException"


@dataclass(frozen=True)
class _Workflow:
    spec: WorkflowSpec
    url: str
    files: ExitStack
    """Closing it removes what was fetched and unpacked."""


class Workflows:
    def __init__(self, registry: Registry, folder: Path, limits: Limits) -> None:
        """Archives are unpacked in `folder`."""
        self._registry, self._settings = registry, registry.settings
        self._folder, self._limits = folder, limits
        self._workflows: dict[str, _Workflow] = {}
        self._changing: set[str] = set()

    def before_inference(self, others: Routes) -> Routes:
        async def routes(request: HttpRequest) -> Answer | Ticket:
            if len(request.path) < 2 or request.path[0].lower() != "wfpredict":
                return await others(request)
            call = read_call(request, self._limits.form_fields, guesses_type=False)
            call.headers = {**call.headers, "x-request-id": request.request_id}  # Each node has its own call.
            return await run_workflow(self._find(request.path[1]).spec, call, self._registry)

        return routes

    def before_management(self, others: Routes) -> Routes:
        async def routes(request: HttpRequest) -> Answer | Ticket:
            if request.path[0] != "workflows" or len(request.path) > 3:
                return await others(request)
            return indented(await self._manage(request))

        return routes

    def close(self) -> None:
        for workflow in self._workflows.values():
            workflow.files.close()

    async def _manage(self, request: HttpRequest) -> Any:
        match request.method, request.path[1:]:
            case "GET", []:
                return self._listed(first_values(request))
            case "POST", []:
                self._registry.require_model_api()
                is_json = request.headers.media_type == "application/json"
                return {"status": await self._register((json_values if is_json else first_values)(request))}
            case "GET", [name, *_]:
                return [_described(self._find(name))]
            case "DELETE", [name, *_]:
                self._registry.require_model_api()
                return {"status": await self._unregister(name)}
        raise not_allowed()

    def _find(self, name: str) -> _Workflow:
        if name not in self._workflows:
            raise ApiError(404, _NOT_FOUND, f"Workflow not found: {name}")
        return self._workflows[name]

    def _listed(self, query: dict[str, str]) -> dict[str, Any]:
        limit, offset = number_in(query, "limit"), number_in(query, "next_page_token")
        urls = sorted((name, one.url) for name, one in self._workflows.items())
        page = page_of(urls, -1 if limit is None else limit, offset or 0)
        page["workflows"] = [
            {"workflowName": one["modelName"], "workflowUrl": one["modelUrl"]} for one in page.pop("models")
        ]
        return page

    async def _register(self, values: dict[str, str]) -> str:
        if "url" not in values:
            raise bad_request("Parameter url is required.")
        with ExitStack() as files:
            url, name = values["url"], values.get("workflow_name")
            folder, spec = await asyncio.to_thread(self._open, url, name, files)
            self._require_free(spec)
            self._changing.add(spec.name)
            try:
                await self._register_nodes(spec, folder, values)
            finally:
                self._changing.remove(spec.name)
            self._workflows[spec.name] = _Workflow(spec, url, files.pop_all())
        return f"Workflow {spec.name} has been registered and scaled successfully."

    def _open(self, url: str, name: str | None, files: ExitStack) -> tuple[Path, WorkflowSpec]:
        """It blocks."""
        store, allowed = self._settings.workflow_store, self._settings.text("allowed_urls")
        if ".." in url:
            raise ApiError(404, _NOT_FOUND, f"Relative path is not allowed in url: {url}")
        if is_url(url):
            require_allowed(url, allowed, _NOT_FOUND)
            files.callback(fetch(url, store, allowed).unlink, missing_ok=True)
        if not os.path.isfile(store / file_name(url)):  # noqa: PTH113 (pathlib raises for a long name)
            raise ApiError(404, _NOT_FOUND, f"Workflow not found in workflow store: {url}")
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        files.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            Unpacker(store / file_name(url), folder, is_inner=True).unpack(weights=True)
            return folder, read_workflow(folder, name)
        except LoadError as error:
            failures = [failure.to_dict() for failure in error.failures]
            raise ApiError(400, "InvalidWorkflowException", "The archive cannot be read.", failures) from None
        except InvalidWorkflow as error:
            message = f"Invalid workflow specification. {error}"
            raise ApiError(400, "InvalidWorkflowException", message) from None

    def _require_free(self, spec: WorkflowSpec) -> None:
        if spec.name in self._workflows or spec.name in self._changing:
            raise ApiError(409, "ConflictStatusException", f"Workflow {spec.name} is already registered.")
        taken = {one.name for one in self._registry.versions()} & set(map(spec.model_of, spec.nodes))
        if taken:
            raise ApiError(409, "ConflictStatusException", f"Model {min(taken)} is already registered.")

    async def _register_nodes(self, spec: WorkflowSpec, folder: Path, values: dict[str, str]) -> None:
        """All, or none."""
        asked = [
            Registration(
                url=settings.url,
                model_name=spec.model_of(node),
                handler=None if settings.url else f"{folder / spec.handler}:{node}",
                batch_size=settings.batch_size,
                max_batch_delay=settings.max_batch_delay,
                initial_workers=settings.max_workers,
                response_timeout=number_in(values, "response_timeout"),
                startup_timeout=number_in(values, "startup_timeout"),
                s3_sse_kms=values.get("s3_sse_kms", "").lower() == "true",
            )
            for node, settings in spec.nodes.items()
        ]
        registering = (self._registry.register(one, for_workflow=True) for one in asked)
        outcomes = await asyncio.gather(*registering, return_exceptions=True)
        by_name = dict(zip(map(spec.model_of, spec.nodes), outcomes, strict=True))
        errors = {name: one for name, one in by_name.items() if isinstance(one, BaseException)}
        if not errors:
            return
        await asyncio.gather(*map(self._unregister_node, by_name.keys() - errors.keys()))
        reasons = (f"Workflow Node {name} failed to register. Details: {one}" for name, one in errors.items())
        message = f"Workflow {spec.name} has failed to register. Failures: [{', '.join(reasons)}]"
        failures = [
            failure for one in errors.values() if isinstance(one, ApiError) for failure in one.failures
        ]
        raise ApiError(500, "WorkflowException", message, failures)

    async def _unregister(self, name: str) -> str:
        workflow = self._find(name)
        del self._workflows[name]
        self._changing.add(name)
        try:
            await asyncio.gather(
                *map(self._unregister_node, map(workflow.spec.model_of, workflow.spec.nodes))
            )
            await asyncio.to_thread(workflow.files.close)
        finally:
            self._changing.remove(name)
        return f'Workflow "{name}" unregistered'

    async def _unregister_node(self, model: str) -> None:
        try:
            await self._registry.unregister(model)
        except ApiError as error:  # A client has changed this model by itself.
            log.warning("loadbay: a workflow's model was not unregistered: %s", printable(str(error)))


def _described(workflow: _Workflow) -> dict[str, Any]:
    defaults = workflow.spec.defaults
    return {
        "workflowName": workflow.spec.name,
        "workflowUrl": workflow.url,
        "minWorkers": defaults.min_workers,
        "maxWorkers": defaults.max_workers,
        "batchSize": defaults.batch_size,
        "maxBatchDelay": defaults.max_batch_delay,
        "workflowDag": workflow.spec.dag_text,
    }
