"""What one worker tells of itself and of its peers."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence

from loadbay.api.report import Report
from loadbay.api.traffic import NO_MODEL, Activity, Traffic, tallies
from loadbay.checks import Findings
from loadbay.engine.lifecycle.ledger import Ledger
from loadbay.engine.lifecycle.store import ModelStore
from loadbay.engine.status import metrics
from loadbay.engine.status.metrics import Sample
from loadbay.engine.status.model_entry import model_entry
from loadbay.engine.status.status_store import StatusStore
from loadbay.failures import Failure

_SHARE_SECONDS = 1
_MOST_OF_A_CORE = 0.05  # With thousands of models, sharing is slow, so it happens less often.


class Status:
    def __init__(self, findings: Findings, store: ModelStore, files: StatusStore, traffic: Traffic) -> None:
        self.files, self.traffic, self._store = files, traffic, store
        self._budget = findings.config.settings.memory_budget
        editable = findings.editable
        lasting = [one for one in findings.failures if not (one.model or one in editable)]
        self._failures: dict[str, Sequence[Failure]] = {"check": lasting, "config": editable}
        self._shared: tuple[int, Traffic] | None = None
        self._share_at = 0.0
        entries = {name: model_entry(slot) for name, slot in store.items()}
        files.post({"failures": self._failures_as_dicts(), "models": entries})

    @property
    def changes(self) -> int:
        """It grows whenever a model's state changes."""
        return self._store.changes

    def show(self, source: str, failures: Sequence[Failure]) -> None:
        """Report these failures of no single model, in place of the last ones from the same source."""
        self._failures = self._failures | {source: failures}
        self.files.set_failures(self._failures_as_dicts())

    def own_report(self) -> Report:
        return self.files.own_report()

    def report(self) -> Report:
        report = self.files.report()
        for name, depth in self.queue_depths().items():
            if name in report["models"]:
                report["models"][name]["queued"] = depth
        return report

    def queue_depths(self) -> Counter[str]:
        """Summed over the workers. A peer's share is as it last wrote it, about a second ago at most."""
        depths = Counter(self.traffic.depths())
        for activity in self.files.shared_by_peers():
            depths.update(activity["depths"])
        return depths

    def activities(self) -> list[Activity]:
        return [self._activity(), *self.files.shared_by_peers()]

    def metrics(self) -> Iterator[Sample]:
        """Gauges describe the whole archive, and counters this worker since it began."""
        yield from metrics.gauges(self.report())
        yield from self.load_totals()
        yield from metrics.request_counts(tallies(self.traffic.rows()))
        yield from metrics.batch_counts(self.traffic.batches())
        yield from metrics.token_counts(self.traffic.tokens())

    def load_totals(self) -> Iterator[Sample]:
        return metrics.load_totals(self._load_failures(), self._evictions())

    def keep_up(self) -> None:
        """Write the state files again if they are lost, and the activity if it has changed."""
        self.files.restore()
        self.traffic.keep_history(time.time())
        if time.monotonic() < self._share_at:
            return
        started, changes, traffic = time.thread_time(), self.changes, self.traffic.copy()
        if not self._shared or changes != self._shared[0] or traffic.differs_from(self._shared[1]):
            self.files.share(self._activity())
            self._shared = changes, traffic
        spent = time.thread_time() - started
        self._share_at = time.monotonic() + max(_SHARE_SECONDS, spent / _MOST_OF_A_CORE)

    def leave(self) -> None:
        self.files.leave()

    def _failures_as_dicts(self) -> list[dict[str, object]]:
        distinct: list[Failure] = []
        for failures in self._failures.values():
            distinct += [one for one in failures if one not in distinct]
        return [one.to_dict() for one in distinct]

    def _load_failures(self) -> list[tuple[str, str, int]]:
        counts = self._store.failure_counts().items()
        return [(name or NO_MODEL, kind.value, count) for (name, kind), count in counts]

    def _evictions(self) -> dict[str, int]:
        slots = self._store.items()
        return {name: slot.evictions for name, slot in slots if slot.spec and slot.spec.load == "lazy"}

    def _activity(self) -> Activity:
        slots, traffic = dict(self._store.items()), self.traffic
        sizes = {name: slot.revision.estimate for name, slot in slots.items() if slot.revision}
        # Pages that two models map count once.
        distinct = {size.pages or name: name for name, size in sizes.items() if size.device == "cpu"}
        return {
            "archive": self.files.archive,
            "requests": traffic.rows(),
            "history": traffic.history(),
            "tokens": traffic.tokens(),
            "batches": {name: tuple(totals) for name, totals in traffic.batches().items()},
            "depths": dict(traffic.depths()),
            "loads": {name: (slot.span, slot.state) for name, slot in slots.items() if slot.span},
            "load_failures": self._load_failures(),
            "evictions": self._evictions(),
            "weights": {name: sizes[name].weight_bytes for name in distinct.values()},
            "budget": self._budget,
            "capacity": Ledger(one.estimate for one in self._store.open_revisions()).capacity(),
            "isolated_by_config": [
                name for name, one in slots.items() if one.spec and one.spec.wants_process
            ],
        }
