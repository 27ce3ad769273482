"""Merges the workers' snapshots into the report."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Report = dict[str, Any]

STATES = ("idle", "ready", "loading", "failed")
"""From the best to the worst."""
_CAN_ANSWER = ("ready", "idle")


def merge(snapshots: Sequence[Mapping[str, Any]]) -> Report:
    """One archive's report, which gives each model's worst state in any worker."""
    entries = defaultdict(list)
    for snapshot in snapshots:
        for name, entry in snapshot["models"].items():
            entries[name].append(entry)
    failures: list[Any] = []
    for snapshot in snapshots:
        failures += [failure for failure in snapshot["failures"] if failure not in failures]
    workers = [_worker(snapshot) for snapshot in snapshots]
    return {
        "state": _overall(state for worker in workers for state in worker["models"].values()),
        "failures": failures,
        "versions": snapshots[0]["versions"],
        "workers": workers,
        "models": {name: _model(each, len(workers)) for name, each in entries.items()},
    }


def unready(report: Mapping[str, Any], name: str | None = None) -> list[str]:
    """The required models that cannot answer. With `name`, only that model is considered."""
    required = (
        name for name, entry in report["models"].items() if entry["required"] and not entry.get("new")
    )
    asked = [name] if name else required
    return [name for name in asked if report["models"][name]["state"] not in _CAN_ANSWER]


def is_loading(report: Mapping[str, Any]) -> bool:
    return any(part["state"] == "loading" for part in (report, *report["workers"]))


def is_ready(report: Mapping[str, Any]) -> bool:
    """Whether every required model can answer.

    It is also false if every model has failed, the repository is unreachable, or the frontend has stalled.
    """
    lacks_repository = any(
        one["severity"] == "error" and one["details"].get("remote") for one in report["failures"]
    )
    is_stalled = any(one["details"].get("stalled") for one in report["failures"])
    return report["state"] != "failed" and not (lacks_repository or is_stalled or unready(report))


def _model(entries: Sequence[Mapping[str, Any]], workers: int) -> dict[str, Any]:
    """The entry with the worst state, and the warnings, isolation, replicas and evictions of every worker."""
    if workers == 1:
        return {**entries[0], "queued": 0}
    merged = {**max(entries, key=lambda entry: STATES.index(entry["state"])), "queued": 0}
    if len(entries) < workers and merged["state"] in _CAN_ANSWER:  # Some worker has yet to see an edit.
        merged |= {"state": "loading", "new": True}
    revisions = {entry["revision"] for entry in entries if "revision" in entry}
    if len(revisions) > 1:
        merged["revisions"] = sorted(revisions)
    for count in merged.keys() & {"evictions", "replicas"}:
        merged[count] = sum(entry.get(count, 0) for entry in entries)
    if "replica_pids" in merged:
        merged["replica_pids"] = [pid for entry in entries for pid in entry.get("replica_pids", ())]
    merged |= _results(merged, entries)
    if any(entry.get("isolated") for entry in entries):
        merged["isolated"] = True
    failures = merged["failures"] = list(merged["failures"])
    for entry in entries:
        known = {(one["kind"], one["message"]) for one in failures}
        warnings = (one for one in entry["failures"] if one["severity"] == "warning")
        failures += [one for one in warnings if (one["kind"], one["message"]) not in known]
    return merged


def _results(merged: Mapping[str, Any], entries: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The latest error, and the sums of the workers' counts. One worker's withdrawal of a member shows."""
    results: dict[str, Any] = {}
    if errors := [entry["last_error"] for entry in entries if "last_error" in entry]:
        results["last_error"] = max(errors, key=lambda error: error["time"])
    if "replica_range" in merged:  # `replicas` is of all workers too.
        results["replica_range"] = [limit * len(entries) for limit in merged["replica_range"]]
    for name in merged.get("members", ()):
        each = [entry["members"][name] for entry in entries if name in entry.get("members", ())]
        member = {**_sums(each, "requests", "errors"), "withdrawn": any(one["withdrawn"] for one in each)}
        results.setdefault("members", {})[name] = member
    if "shadow" in merged:
        model = merged["shadow"]["model"]
        each = [entry["shadow"] for entry in entries if entry.get("shadow", {}).get("model") == model]
        sums = _sums(each, "requests", "errors", "agreed", "dropped")
        seconds = sum(one["requests"] * (one["mean_seconds"] or 0) for one in each)
        mean = round(seconds / sums["requests"], 6) if sums["requests"] else None
        results["shadow"] = {"model": model, **sums, "mean_seconds": mean}
    return results


def _sums(counts: Sequence[Mapping[str, Any]], *keys: str) -> dict[str, int]:
    return {key: sum(one[key] for one in counts) for key in keys}


def _worker(snapshot: Mapping[str, Any]) -> dict[str, Any]:
    states = {name: entry["state"] for name, entry in snapshot["models"].items()}
    return {"pid": snapshot["pid"], "state": _overall(states.values()), "models": states}


def _overall(model_states: Iterable[str]) -> str:
    states = set(model_states)
    if "loading" in states:
        return "loading"
    if states <= {"failed"}:
        return "failed"
    return "degraded" if "failed" in states else "ready"
