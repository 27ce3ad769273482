"""What each worker shares beyond its models' states, for the page and for the depths of the queues."""

from collections import Counter
from collections.abc import Sequence
from typing import TypedDict

from loadbay.engine.lifecycle.store import ModelStore, Span, State
from loadbay.api.report import Report
from loadbay.engine.status.status_store import StatusStore
from loadbay.api.traffic import Row, Traffic


class Activity(TypedDict):
    requests: list[Row]
    batches: dict[str, Sequence[float]]
    """The fields of each model's `Batches`."""
    depths: dict[str, int]
    loads: dict[str, tuple[Span, State]]
    weights: dict[str, int]
    """What each loaded model takes of `memory_budget`."""


def activity_of(store: ModelStore, traffic: Traffic) -> Activity:
    on_host = {name: slot.revision.estimate for name, slot in store.items() if slot.revision}
    # Pages that two models map count once.
    distinct = {size.pages or name: name for name, size in on_host.items() if size.device == "cpu"}
    return {
        "requests": traffic.rows(),
        "batches": {name: tuple(totals) for name, totals in traffic.batches().items()},
        "depths": dict(traffic.depths()),
        "loads": {name: (slot.span, slot.state) for name, slot in store.items() if slot.span},
        "weights": {name: on_host[name].weight_bytes for name in distinct.values()},
    }


def queue_depths(status: StatusStore, traffic: Traffic) -> Counter[str]:
    """Summed over the workers. A peer's share is as it last wrote it, about a second ago at most."""
    depths = Counter(traffic.depths())
    for activity in status.shared_by_peers():
        depths.update(activity["depths"])
    return depths


def live_report(status: StatusStore, traffic: Traffic) -> Report:
    """The report, with each model's `queued` filled in."""
    report = status.report()
    for name, depth in queue_depths(status, traffic).items():
        if name in report["models"]:
            report["models"][name]["queued"] = depth
    return report
