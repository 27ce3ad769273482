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
    elif spec and revision:
        pids = [replica.instance.pid for replica in revision.replicas.running]
        entry.update(task=spec.task, isolated=revision.is_isolated, replicas=len(pids), replica_pids=pids)
    elif spec:
        entry.update(task=spec.task, isolated=is_to_be_isolated(spec, slot.fault_warning), replicas=0)
    if spec and spec.load == "lazy":
        entry["evictions"] = slot.evictions
    if slot.progress:
        entry["progress"] = dict(slot.progress)
    if slot.waiting_for:
        entry["waiting_for"] = slot.waiting_for
    return {**entry, **slot.facts, "failures": [failure.to_dict() for failure in slot.all_failures()]}
