"""Where a registered version runs: as an entry of the one engine, or in a pool of its own."""

import asyncio
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Protocol

import yaml

from loadbay.answer import Answer
from loadbay.api.call import Call
from loadbay.checks.manifest import read_manifest
from loadbay.config import CONFIG_NAME
from loadbay.failures import Failure, Kind
from loadbay.frontends.server.custom_metrics import MetricRules
from loadbay.frontends.server.deployment.model_store import Archive
from loadbay.frontends.server.deployment.properties import Settings
from loadbay.frontends.server.deployment.registration import Tuning
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.messages import SLOTS, Served
from loadbay.frontends.server.pool import Pool
from loadbay.frontends.server.site import Site
from loadbay.frontends.server.ticket import Ticket
from loadbay.host.state_dir import write_whole

Failures = list[Mapping[str, Any]]

POLL_SECONDS = 0.02
_DAY = 86_400
# Beyond one for each model, whose load may have killed it.
_SPARE_DEATHS = 2


class Host(Protocol):
    site: Site
    entry: str | None
    """Its name in the shared engine."""

    async def resize(self, count: int) -> Failures:
        """Returns once that many workers can answer, or with the reasons why they cannot."""

    def submit(self, call: Call, url_path: str, patience: float | None) -> Answer | Ticket:
        """`patience` is for how many seconds it may wait to run."""

    def depth(self) -> int:
        """Its requests that wait or run."""

    def pids(self) -> list[int]:
        """Of the workers that can answer."""

    def has_failed(self) -> bool: ...

    async def close(self) -> None: ...


class DeploymentPool(Pool):
    def depth(self, model: str | None = None) -> int:
        return self._depths[model] if model else len(self._tickets)


class SharedEngine:
    """One worker, whose config has an entry for each version of an existing archive that has workers."""

    def __init__(
        self, folder: Path, settings: Settings, limits: Limits, log_file: IO[bytes], rules: MetricRules
    ) -> None:
        self._folder, self._limits, self._log_file = folder, limits, log_file
        self._entries: dict[str, Mapping[str, Any]] = {}
        self._names: set[str] = set()
        self.gpus = settings.gpus
        metrics_config = settings.path("metrics_config")
        self._served = Served(
            folder,
            "deployment",
            properties=settings.properties,
            metrics_config=str(metrics_config) if metrics_config else None,
            envelope=settings.text("service_envelope") or None,
            metric_rules=rules,
            stock_errors=True,
        )
        self._write()
        self.pool = DeploymentPool(self._served, limits, log_file)
        self.site = Site(self.pool)

    def host_for(self, archive: Archive, tuning: Tuning) -> Host:
        if archive.is_loadbay:
            served = replace(
                self._served,
                folder=archive.folder,
                name=archive.name,
                version=archive.version,
                config_name=read_manifest(archive.folder).config_name,
                stock_errors=False,
            )
            pool = DeploymentPool(served, self._limits, self._log_file)
            pool.custom_metrics = self.pool.custom_metrics
            return OwnPool(pool)
        stem = re.sub(r"[^\w.-]", "_", f"{archive.name}-{archive.version}", flags=re.ASCII)
        name = stem = stem.lstrip("_.-")[:80] or "model"
        number = 1
        while name.lower() in self._names:
            number += 1
            name = f"{stem}-{number}"
        self._names.add(name.lower())
        return Entry(self, name, archive, tuning)

    def release(self, name: str) -> None:
        self._names.discard(name.lower())

    async def set_entry(self, name: str, keys: Mapping[str, Any] | None) -> None:
        if keys == self._entries.get(name):
            return
        if keys:
            self._entries[name] = keys
        else:
            del self._entries[name]
        self._write()
        await self.pool.apply_edits()

    def _write(self) -> None:
        # As under TorchServe, a request waits as long as its client does. Entries have their own timeouts.
        config = {"responseTimeout": _DAY, "models": self._entries}
        write_whole(self._folder / CONFIG_NAME, yaml.safe_dump(config, sort_keys=False).encode())


class Entry:
    def __init__(self, engine: SharedEngine, name: str, archive: Archive, tuning: Tuning) -> None:
        self.site, self._engine, self._pool = engine.site, engine, engine.pool
        self.entry: str | None = name
        self._name, self._version = name, archive.version
        self._keys = {
            "path": str(archive.folder),
            "model_name": archive.name,
            "batch_size": max(1, tuning.batch_size),
            "max_batch_delay": max(0, tuning.max_batch_delay),
            "timeout": min(max(1, tuning.response_timeout), _DAY),
            "load_timeout": min(max(0.001, tuning.startup_timeout), _DAY),  # With 0, no load is in time.
            "max_queue": SLOTS,  # The registry bounds the queue, by the number of workers.
        }
        listed = archive.gpu_ids(engine.gpus)
        # Replicas take either every GPU in turn, or one. They must not take one that the list leaves out.
        if 0 < len(set(listed)) < engine.gpus and archive.config.top_level("deviceType", "").lower() != "cpu":
            self._keys["device"] = f"cuda:{listed[0]}"

    async def resize(self, count: int) -> Failures:
        deaths = self._pool.supervisor.deaths
        setting = asyncio.ensure_future(
            self._engine.set_entry(self._name, {**self._keys, "replicas": count} if count else None)
        )
        try:
            while self._pool.supervisor.deaths <= deaths + _SPARE_DEATHS:
                if setting.done():
                    setting.result()
                    if (failures := self._outcome(count)) is not None:
                        return failures
                    await asyncio.sleep(POLL_SECONDS)
                else:
                    await asyncio.wait([setting], timeout=1)
            return _keeps_dying()
        finally:
            setting.cancel()

    def _outcome(self, count: int) -> Failures | None:
        if not count:
            return []
        listed = self._pool.listing.models.get(self._name)
        if not listed or listed.state == "loading":  # This costs less than reading the report.
            return None
        report = self.site.reports.report()
        facts = report["models"].get(self._name, {})
        errors = [one for one in facts.get("failures", ()) if one["severity"] == "error"]
        if facts.get("state") == "failed":
            return list(facts["failures"])
        if facts.get("state") != "ready":
            return None
        if "replica_pids" not in facts or len(facts["replica_pids"]) == count:
            return []
        return errors or None

    def submit(self, call: Call, url_path: str, patience: float | None) -> Answer | Ticket:
        call.route = f"{self._name}/{self._version}/{url_path}" if url_path else self._name
        return self._pool.submit(call, client_timeout=patience)

    def depth(self) -> int:
        return self._pool.depth(self._name)

    def pids(self) -> list[int]:
        return list(self.site.reports.report()["models"].get(self._name, {}).get("replica_pids", ()))

    def has_failed(self) -> bool:
        listed = self._pool.listing.models.get(self._name)
        return bool(listed and listed.state == "failed")

    async def close(self) -> None:
        await self.resize(0)
        self._engine.release(self._name)


class OwnPool:
    """For an archive that loadbay packed, which is an engine itself."""

    def __init__(self, pool: DeploymentPool) -> None:
        self.site, self._pool, self._has_started = Site(pool), pool, False
        self.entry: str | None = None

    async def resize(self, count: int) -> Failures:
        pool, supervisor = self._pool, self._pool.supervisor
        if not self._has_started:
            self._has_started = True
            await pool.start()
            await supervisor.resize(0)  # Before any has run, so that each is told the right count.
        pool.refusal, deaths = None, supervisor.deaths
        await supervisor.resize(count)
        while len(pool.ready_workers) < count:
            if pool.refusal:
                return [failure.to_dict() for failure in pool.refusal.failures]
            if supervisor.deaths > deaths + count * (len(pool.listing.models) + _SPARE_DEATHS):
                return _keeps_dying()
            await asyncio.sleep(POLL_SECONDS)
        return []

    def submit(self, call: Call, url_path: str, patience: float | None) -> Answer | Ticket:
        """Its pool reads `clientTimeoutInMills` itself."""
        call.route = url_path
        if call.headers.get("describe") == "True":
            call.route = "_status"
        return self.site.submit(call)

    def depth(self) -> int:
        return self._pool.depth()

    def pids(self) -> list[int]:
        return [worker.pid for worker in self._pool.ready_workers]

    def has_failed(self) -> bool:
        return bool(self._pool.supervisor.deaths) and not self._pool.ready_workers

    async def close(self) -> None:
        if self._has_started:
            await self._pool.stop()


def _keeps_dying() -> Failures:
    return [Failure(Kind.CRASHED, "The worker keeps dying.", hint="The server's log says why.").to_dict()]
