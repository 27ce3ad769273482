"""One model's part of the report."""

from typing import Any

from loadbay.checks.model_id import model_id, revision_id
from loadbay.engine.lifecycle.isolation_policy import is_to_be_isolated
from loadbay.engine.lifecycle.store import Slot


def model_entry(slot: Slot) -> dict[str, Any]:
    spec, revision = slot.spec, slot.revision
    entry: dict[str, Any] = {"state": slot.state, "required": spec is None or spec.required}
    if slot.is_new:
        entry["new"] = True
    if spec and slot.split:
        entry.update(task="split", split=dict(slot.split), isolated=False)
        entry["revision"] = revision_id(model_id(spec))
        counts = slot.results.get("members", {})
        entry["members"] = {
            name: {"requests": 0, "errors": 0, **counts.get(name, {}), "withdrawn": name in slot.withdrawn}
            for name in slot.split
        }
    elif spec and revision:
        pids = [replica.instance.pid for replica in revision.replicas.running]
        entry.update(task=spec.task, isolated=revision.is_isolated, replicas=len(pids), replica_pids=pids)
    elif spec:
        entry.update(task=spec.task, isolated=is_to_be_isolated(spec, slot.fault_warning), replicas=0)
    if spec and spec.replica_range:
        entry["replica_range"] = [spec.replica_range.min, spec.replica_range.max]
    if spec and spec.shadow:
        unused = {"model": spec.shadow, "requests": 0, "errors": 0, "agreed": 0, "dropped": 0}
        shown = slot.results.get("shadow", {})
        entry["shadow"] = shown if shown.get("model") == spec.shadow else {**unused, "mean_seconds": None}
    if "last_error" in slot.results:
        entry["last_error"] = slot.results["last_error"]
    if spec and (spec.load == "lazy" or spec.idle_timeout):
        entry["evictions"] = slot.evictions
    if slot.progress:
        entry["progress"] = dict(slot.progress)
    if slot.waiting_for:
        entry["waiting_for"] = slot.waiting_for
    return {**entry, **slot.facts, "failures": [failure.to_dict() for failure in slot.all_failures()]}
