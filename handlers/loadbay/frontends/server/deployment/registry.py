"""The registered models, and every change to them. Methods give plain data, or raise `ApiError`."""

import asyncio
import logging
import shutil
import tempfile
from collections.abc import Coroutine
from pathlib import Path
from typing import IO, Any

import orjson

from loadbay.answer import Answer, joined
from loadbay.api.call import Call, Part
from loadbay.config.schema import MOST_REPLICAS
from loadbay.failures import printable, traceback_text
from loadbay.frontends.server.deployment.errors import (
    ApiError,
    bad_request,
    no_model,
    no_version,
    not_allowed,
)
from loadbay.frontends.server.deployment.fetching import fetch, is_url
from loadbay.frontends.server.deployment.hosts import Failures, SharedEngine
from loadbay.frontends.server.deployment.metrics_config import configured_metrics
from loadbay.frontends.server.deployment.model_store import check_url, lay_out, locate
from loadbay.frontends.server.deployment.model_version import ModelVersion
from loadbay.frontends.server.deployment.properties import Settings
from loadbay.frontends.server.deployment.registration import RUNTIMES, Registration, tuning_of
from loadbay.frontends.server.deployment.snapshots import write_snapshot
from loadbay.frontends.server.deployment.startup import startup_registrations
from loadbay.frontends.server.http_request import new_call_id
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.management import PROCESSING, Status, check_workers, page_of
from loadbay.frontends.server.ticket import Ticket

log = logging.getLogger("loadbay")


class Registry:
    def __init__(self, folder: Path, settings: Settings, limits: Limits, log_file: IO[bytes]) -> None:
        """`folder` is an empty one, for the engine's config and the unpacked archives."""
        self.settings, self._archives = settings, folder / "archives"
        for own in ("archives", "engine"):
            (folder / own).mkdir()
        self.metrics, rules = configured_metrics(settings)
        self._engine = SharedEngine(folder / "engine", settings, limits, log_file, rules)
        self.site = self._engine.site
        """That of the shared engine. Each version's `host.site` is the one that serves it."""
        self.startup_names: set[str] = set()
        self._models: dict[str, dict[str, ModelVersion]] = {}
        self._defaults: dict[str, str] = {}
        self._leaving: set[ModelVersion] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._saving, self._has_started = asyncio.Lock(), False

    async def start(self) -> None:
        """Registers the startup models, and does not wait for their workers."""
        await self.site.pool.start()
        for asked in startup_registrations(self.settings):
            try:
                await self._register(asked, for_workflow=False)
            except ApiError as error:
                log.error("loadbay: Failed to load model: %s", printable(f"{asked.url}: {error}"))
        self._has_started = True
        await self._save("startup")

    async def stop(self) -> None:
        await self._save("shutdown")
        hosts = [one.host for one in [*self.versions(), *self._leaving] if one.archive.is_loadbay]
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(self.site.pool.stop(), *(host.close() for host in hosts))

    def versions(self) -> list[ModelVersion]:
        return [one for versions in self._models.values() for one in versions.values()]

    def resolve(self, name: str, version: str | None = None) -> ModelVersion:
        """Submit to it before any `await`, so that it cannot be unregistered in between."""
        if name not in self._models:
            raise no_model(name)
        found = self._models[name].get(self._defaults[name] if version is None else version)
        if not found:
            raise no_version(name, version)
        return found

    async def predict(
        self, call: Call, name: str, version: str | None = None, url_path: str = ""
    ) -> Answer | Ticket:
        """Every prediction comes this way, whatever its protocol."""
        model = self.resolve(name, version)
        self.metrics.count_request(name, version)
        result = await model.submit(call, url_path, named_version=version)
        if isinstance(result, Ticket):
            self.metrics.time_request(result, name, version)
        return result

    def is_healthy(self) -> bool:
        return all(self.resolve(name).is_healthy() for name in self._models)

    def has_workers(self, name: str) -> bool:
        return self.resolve(name).workers > 0

    async def list_models(self, limit: int = 100, offset: int = 0) -> dict[str, Any]:
        urls = {name: self.resolve(name).url for name in sorted(self._models)}
        return page_of([(name, url) for name, url in urls.items() if url], limit, offset)

    async def describe(
        self,
        name: str,
        version: str | None = None,
        *,
        customized: bool = False,
        headers: dict[str, str] | None = None,
    ) -> list[dict[str, Any]]:
        """`version` may be `all`. With `customized`, the handler is asked too, and sees `headers`."""
        at_startup = name in self.startup_names
        if version == "all":
            self.resolve(name)
            return [
                one.described(loaded_at_startup=at_startup) for _, one in sorted(self._models[name].items())
            ]
        model = self.resolve(name, version)
        own = await _ask_handler(model, headers or {}) if customized else {}
        return [model.described(loaded_at_startup=at_startup) | own]

    def require_model_api(self) -> None:
        if not self.settings.flag("enable_model_api"):
            raise not_allowed()

    async def register(self, asked: Registration, *, for_workflow: bool = False) -> Status:
        """A workflow's models stay out of snapshots."""
        self.require_model_api()
        if asked.url is None and not (for_workflow and asked.handler):
            raise bad_request("Parameter url is required.")
        if asked.runtime is not None and asked.runtime not in RUNTIMES:
            raise bad_request(f"Invalid RuntimeType value: {asked.runtime}")
        if asked.s3_sse_kms:
            raise bad_request("loadbay cannot honour `s3_sse_kms`. Give a presigned URL.")
        status: Status = await self._to_the_end(self._register(asked, for_workflow))
        return status

    async def scale(
        self,
        name: str,
        version: str | None,
        least: int = 1,
        most: int | None = None,
        *,
        synchronous: bool = False,
    ) -> Status:
        most = least if most is None else most
        check_workers(least, most)
        model = self.resolve(name, version)
        resizing = self._keep(model.scale(least, most))
        await self._save()
        if not synchronous:
            return PROCESSING
        if failures := await asyncio.shield(resizing):
            raise _not_started(name, version, failures)
        return Status(
            f"Workers scaled to {least} for model: {name}" + (f", version: {version}" if version else "")
        )

    async def set_default(self, name: str, version: str) -> Status:
        self.resolve(name)
        if version not in self._models[name]:
            message = f"Model version {version} does not exist for model {name}"
            raise ApiError(404, "ModelVersionNotFoundException", message)
        self._defaults[name] = version
        await self._save()
        return Status(f'Default version successfully updated for model "{name}" to "{version}"')

    async def unregister(self, name: str, version: str | None = None) -> Status:
        """The requests that it has taken are answered first."""
        self.require_model_api()
        model = self.resolve(name, version)
        if model.version == self._defaults[name] and len(self._models[name]) > 1:
            raise ApiError(
                403, "InvalidModelVersionException", f"Cannot remove default version for model {name}"
            )
        self.startup_names.discard(name)
        await self._remove(model)
        return Status(f'Model "{name}" unregistered')

    async def _register(self, asked: Registration, for_workflow: bool) -> Status:
        model = await self._add(asked, for_workflow)
        subject, count = f'Model "{model.name}" Version: {model.version}', model.tuning.min_workers
        resizing = self._keep(model.scale(count, model.tuning.max_workers))
        log.info("loadbay: %s is registered, with %d workers", printable(subject), count)
        if count and asked.synchronous and (failures := await resizing):
            await self._remove(model)
            raise _not_started(model.name, model.version, failures)
        await self._save()
        if not count:
            advice = "Use scale workers API to add workers for the model."
            return Status(f"{subject} registered with 0 initial workers. {advice}")
        return (
            Status(f"{subject} registered with {count} initial workers") if asked.synchronous else PROCESSING
        )

    async def _add(self, asked: Registration, for_workflow: bool) -> ModelVersion:
        settings, source = self.settings, await asyncio.to_thread(self._source, asked)
        folder = Path(tempfile.mkdtemp(dir=self._archives))
        try:
            archive = await asyncio.to_thread(lay_out, source, folder, asked, settings)
            name, version = archive.name, archive.version
            if version in self._models.get(name, ()):
                message = f"Model version {version} is already registered for model {name}"
                raise ApiError(409, "ConflictStatusException", message)
            tuning = tuning_of(asked, name, version, archive.config, settings)
            if tuning.min_workers > MOST_REPLICAS:
                raise bad_request(f"A model may have {MOST_REPLICAS} workers.")
            host = self._engine.host_for(archive, tuning)
        except Exception:
            await asyncio.to_thread(_remove_files, folder, source, asked.url)
            raise
        model = ModelVersion(asked, source, archive, tuning, host, settings, for_workflow=for_workflow)
        self._models.setdefault(name, {})[version] = model
        if asked.is_default or name not in self._defaults:
            self._defaults[name] = version
        if asked.at_startup:
            self.startup_names.add(name)
        return model

    def _source(self, asked: Registration) -> Path:
        if asked.url is None:
            return Path(str(asked.handler).rpartition(":")[0]).parent
        check_url(asked.url)
        if is_url(asked.url):
            return fetch(asked.url, self.settings.model_store, self.settings.text("allowed_urls"))
        return locate(asked.url, self.settings, is_trusted=not self._has_started)

    async def _remove(self, model: ModelVersion) -> None:
        name, versions = model.name, self._models.get(model.name, {})
        if versions.get(model.version) is not model:
            return  # It was unregistered while it loaded.
        del versions[model.version]
        if not versions:
            del self._models[name], self._defaults[name]
        elif self._defaults[name] == model.version:
            self._defaults[name] = next(iter(versions))
        self._leaving.add(model)
        await self._to_the_end(self._close(model))

    async def _close(self, model: ModelVersion) -> None:
        await self._save()
        await self._keep(model.scale(0, 0))
        await model.host.close()
        self._leaving.discard(model)
        await asyncio.to_thread(_remove_files, model.archive.folder, model.source, model.url)
        log.info("loadbay: %s is unregistered", printable(f'Model "{model.name}" Version: {model.version}'))

    async def _save(self, kind: str = "snapshot") -> None:
        if not (self.settings.saves_snapshots and self._has_started):
            return
        async with self._saving:
            models: dict[str, dict[str, Any]] = {}
            for one in self.versions():
                if not one.for_workflow:
                    is_default = self._defaults[one.name] == one.version
                    models.setdefault(one.name, {})[one.version] = one.saved(is_default=is_default)
            try:
                await asyncio.to_thread(
                    write_snapshot, self.settings.logs, kind, self.settings.properties, models
                )
            except OSError as error:
                log.error("loadbay: no snapshot was saved, so a restart will not have this change: %s", error)

    async def _to_the_end(self, change: Coroutine[Any, Any, Any]) -> Any:
        """A change is never left half made because its client has gone."""
        return await asyncio.shield(self._keep(asyncio.create_task(change)))

    def _keep(self, task: "asyncio.Task[Any]") -> "asyncio.Task[Any]":
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, ApiError):
            log.error("loadbay: a change to the models failed%s", traceback_text(error))


async def whole_answer(result: Answer | Ticket) -> Answer:
    """With the parts of a stream joined."""
    if isinstance(result, Answer):
        return result
    parts = []
    try:
        event = await result.next_event()
        while isinstance(event, Part):
            parts.append(event.answer)
            event = await result.next_event()
        return joined(parts, event.answer)
    finally:
        result.cancel()


async def _ask_handler(model: ModelVersion, headers: dict[str, str]) -> dict[str, Any]:
    try:
        result = await model.submit(Call(new_call_id(), headers={**headers, "describe": "True"}))
    except ApiError as error:
        advice = "Please use scale workers API to add workers."
        message = f'Model "{model.name}" has no worker to serve describe request. {advice}'
        raise ApiError(error.status, error.type, message) from None
    answer = await whole_answer(result)
    try:
        data = orjson.loads(answer.body)
    except orjson.JSONDecodeError:
        data = None
    if answer.is_error:
        facts = data if isinstance(data, dict) else {}
        type_, message = (
            facts.get("type", "InternalServerException"),
            facts.get("message", "Prediction failed"),
        )
        raise ApiError(answer.status, str(type_), str(message))
    return {"customizedMetadata": data} if isinstance(data, dict) else {}


def _not_started(name: str, version: str | None, failures: Failures) -> ApiError:
    message = f"Failed to start workers for model {name} version: {version or 'null'}"
    return ApiError(500, "InternalServerException", message, failures)


def _remove_files(folder: Path, source: Path, url: str | None) -> None:
    """Of the store's files, only one that was fetched for this registration."""
    shutil.rmtree(folder, ignore_errors=True)
    if url and is_url(url):
        source.unlink(missing_ok=True)
