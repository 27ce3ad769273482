"""An archive's report, page and metrics, from the workers' state files. So a busy worker delays none."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from operator import add
from typing import Any

from loadbay.answer import Answer
from loadbay.api.readiness import readiness
from loadbay.api.report import Report, merge
from loadbay.api.responses import still_loading
from loadbay.api.traffic import Activity, Batches, tallies
from loadbay.engine.status import metrics
from loadbay.engine.status.metrics import Sample
from loadbay.engine.status.status_store import live_workers, shared_activity
from loadbay.frontends.server.pool import Pool


class Reports:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._last: Report = {"failures": [], "versions": {}, "models": {}}
        self._activities: dict[str, Activity] = {}
        """By worker. Those of dead workers stay, so that no counter falls."""

    def report(self, only: Collection[str] | None = None) -> Report:
        """Here and below, `only` has the models that the client may see, or is None for all."""
        snapshots = [*self._snapshots().values()] or self._listed_snapshots()
        if snapshots:
            report = merge([_within(one, only) for one in sorted(snapshots, key=lambda one: one["pid"])])
            if only is None:
                self._last = report
        else:
            report = _between_workers(_within(self._last, only))
        known = {snapshot["pid"] for snapshot in snapshots}
        for worker in self._pool.supervisor.workers.values():
            if worker.pid not in known:
                report["workers"].append({"pid": worker.pid, "state": "loading", "models": {}})
        for name, depth in self._pool.traffic.depths().items():
            if name in report["models"]:
                report["models"][name]["queued"] = depth
        return report

    def readiness(self, name: str | None = None) -> Answer:
        report = self.report()
        return readiness(report, name) if self._pool.ready_workers else still_loading(["the worker"])

    def page(self, only: Collection[str] | None = None) -> Answer:
        from loadbay.api.page import status_page  # A server that is never asked for it never pays for it.

        traffic = self._pool.traffic
        activities = [{**one, "requests": [], "history": {}, "depths": {}} for one in self._read_activities()]
        own: Any = activities[0] if activities else _no_activity(self._pool.served.archive)
        own |= {"requests": traffic.rows(), "history": traffic.history(), "depths": dict(traffic.depths())}
        return status_page(self.report(only), [own, *activities[1:]], only)  # type: ignore[list-item]

    def metrics(self, only: Collection[str] | None = None) -> Iterator[Sample]:
        return (one for one in self._samples() if only is None or one[0].is_about(only))

    def _samples(self) -> Iterator[Sample]:
        self._read_activities()
        failures, evictions = Counter[tuple[str, str]](), Counter[str]()
        batches = defaultdict[str, Batches](Batches)
        for activity in self._activities.values():
            evictions.update(activity["evictions"])
            failures.update({(model, kind): count for model, kind, count in activity["load_failures"]})
            for model, totals in activity["batches"].items():
                batches[model] = Batches(*map(add, batches[model], totals))
        yield from metrics.gauges(self.report())
        yield from metrics.load_totals([(*key, count) for key, count in failures.items()], evictions)
        yield from metrics.request_counts(tallies(self._pool.traffic.rows()))
        yield from metrics.batch_counts(batches)
        yield from metrics.token_counts(row for one in self._activities.values() for row in one["tokens"])
        if self._pool.ready_workers:
            yield metrics.HEARTBEAT, int(time.time())

    def _snapshots(self) -> dict[str, dict[str, Any]]:
        checked, supervisor = self._pool.checked, self._pool.supervisor
        workers = live_workers(checked.state_dir) if checked else ()
        return {worker: one for worker, one in workers if one["server"] == supervisor.server_id}

    def _listed_snapshots(self) -> list[dict[str, Any]]:
        """Where the state folder cannot be written: the little that the workers tell the frontend itself."""
        return [
            {"pid": worker.pid, "failures": [], "versions": {}, "models": _entries(worker.listing.models)}
            for worker in self._pool.ready_workers
            if worker.listing
        ]

    def _read_activities(self) -> list[Activity]:
        """Those of the live workers."""
        checked = self._pool.checked
        found = {
            worker: checked and shared_activity(checked.state_dir, worker) for worker in self._snapshots()
        }
        live = {worker: activity for worker, activity in found.items() if activity}
        self._activities |= live
        return list(live.values())


def _within(snapshot: dict[str, Any], only: Collection[str] | None) -> dict[str, Any]:
    """The failures of no single model are left out, since they may name any."""
    if only is None:
        return snapshot
    models = {name: entry for name, entry in snapshot["models"].items() if name in only}
    return {**snapshot, "failures": [], "models": models}


def _entries(listed: Any) -> dict[str, Any]:
    return {name: {"state": one.state, "required": True, "failures": []} for name, one in listed.items()}


def _between_workers(last: Report) -> Report:
    models = {
        name: {"state": "loading", "required": entry["required"], "queued": 0, "failures": []}
        for name, entry in last["models"].items()
    }
    return {**last, "state": "loading", "workers": [], "models": models}


def _no_activity(archive: str) -> dict[str, Any]:
    nothing: dict[str, Any] = {key: {} for key in Activity.__annotations__}
    return nothing | {"archive": archive, "budget": None, "capacity": 0}
