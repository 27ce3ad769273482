"""The answer to `_ready`."""

from loadbay.answer import Answer
from loadbay.api.report import Report, is_ready, unready
from loadbay.api.responses import json_response, load_failure, not_found, still_loading

# Probes read little. `_status` has every failure.
_MOST_FAILURES = 20


def readiness(report: Report, name: str | None = None) -> Answer:
    models = report["models"]
    if name and models and name not in models:
        return not_found(name, models)
    waiting = unready(report, name) if models else []
    if models and (not waiting if name else is_ready(report)):
        return json_response({"ready": True})
    failed = [name for name in waiting or models if models[name]["state"] == "failed"]
    if waiting and not failed:
        return still_loading(waiting)
    own = [failure for name in failed for failure in models[name]["failures"] if failure["model"]]
    failures = sorted([*own, *report["failures"]], key=lambda failure: failure["severity"] != "error")
    return load_failure(failures[:_MOST_FAILURES])
