"""Gathers a deployment's gauges, and in the log mode writes its metrics to TorchServe's two files."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import lru_cache
from pathlib import Path

from loadbay.frontends.server.access_log import AccessLog
from loadbay.frontends.server.deployment.registry import Registry
from loadbay.frontends.server.deployment.system_metrics import system_gauges
from loadbay.frontends.server.log_files import append
from loadbay.frontends.server.messages import Listing
from loadbay.frontends.server.prometheus import MetricsRoutes
from loadbay.frontends.server.site import Site

_TICK_SECONDS = 0.2
_FIRST_WORKER_ID = 9000


class DeploymentMetrics:
    def __init__(self, registry: Registry, access_log: AccessLog) -> None:
        self._registry, self._settings, self._metrics = registry, registry.settings, registry.metrics
        self._of_models = registry.site.pool.custom_metrics
        self._folder = Path(os.environ.get("METRICS_LOCATION") or self._settings.logs).absolute()
        self._listings: dict[Site, Listing] = {}
        self._load_times: dict[tuple[str, str], float] = {}
        self.routes = MetricsRoutes(self._sites, self._metrics.scraped, self._of_models, access_log)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(self._keep_up())]
        if not self._settings.flag("disable_system_metrics"):
            tasks.append(asyncio.create_task(self._watch_system()))
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await self._flush()

    def _sites(self) -> Iterable[Site]:
        return dict.fromkeys([self._registry.site, *(one.host.site for one in self._registry.versions())])

    async def _watch_system(self) -> None:
        while True:
            for name, value, labels in await asyncio.to_thread(system_gauges):
                self._metrics.record(name, value, labels)
            await asyncio.sleep(max(1, self._settings.number("metric_time_interval")))

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._note_loads()
            await self._flush()

    def _note_loads(self) -> None:
        """A report is read only after its workers have listed a change, until it shows that change."""
        before, self._listings = self._listings, {site: site.pool.listing for site in self._sites()}
        for site, listing in list(self._listings.items()):
            if before.get(site) is listing:
                continue
            models = site.reports.report()["models"]
            if any(models.get(name, {}).get("state") != one.state for name, one in listing.models.items()):
                del self._listings[site]
            for one in self._registry.versions():
                if one.host.site is site:
                    entries = [models.get(one.host.entry, {})] if one.host.entry else models.values()
                    self._note_load(one.name, one.version, sum(e.get("load_seconds") or 0 for e in entries))

    def _note_load(self, name: str, version: str, seconds: float) -> None:
        if seconds and self._load_times.get((name, version)) != seconds:
            self._load_times[name, version] = seconds
            worker = f"W-{_FIRST_WORKER_ID}-{name}_{version}"
            self._metrics.record("WorkerLoadTime", round(seconds * 1e3, 3), (worker, "Host"))

    async def _flush(self) -> None:
        own, self._metrics.unlogged = self._metrics.unlogged, []
        of_models, self._of_models.lines = self._of_models.lines, []
        if own:
            lines = ((at, series.log_line(value, at)) for series, value, at in own)
            await asyncio.to_thread(_append, self._folder / "ts_metrics.log", lines)
        if of_models:
            await asyncio.to_thread(_append, self._folder / "model_metrics.log", of_models)


def _append(file: Path, lines: Iterable[tuple[float, str]]) -> None:
    text = "".join(f"{_date(int(at))},{int(at % 1 * 1000):03} - {line}\n" for at, line in lines)
    append(file, text.encode())


@lru_cache(8)
def _date(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(second))
