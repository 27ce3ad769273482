"""Turns the report and the workers' activity into what the page shows."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from operator import add
from typing import Any

from loadbay.api.page.timeline import Load, timeline
from loadbay.api.report import Report, is_ready
from loadbay.api.traffic import Activity, Batches, Tally, tallies

_WORST_FIRST = ("failed", "loading", "ready", "idle")
_NAMED_SEGMENTS = 5


@dataclass(frozen=True)
class Segment:
    name: str
    bytes: int
    left: float
    width: float
    """`left` and `width` are in percent."""


def view(report: Report, activities: Sequence[Activity]) -> dict[str, Any]:
    models = sorted(report["models"].items(), key=lambda item: _WORST_FIRST.index(item[1]["state"]))
    rows = [row for activity in activities for row in activity["requests"]]
    by_model = tallies(rows)
    bars, load_seconds = timeline(_loads(activities))
    weights = max((activity["weights"] for activity in activities), key=lambda held: sum(held.values()))
    own = activities[0]
    limit = own["budget"] or own["capacity"]
    return {
        "archive": own["archive"],
        "has_budget": bool(own["budget"]),
        "isolated_by_config": set(own["isolated_by_config"]),
        "report": report,
        "is_ready": is_ready(report),
        "now": datetime.now(timezone.utc),
        "states": Counter(entry["state"] for _, entry in models),
        "models": [(name, entry, by_model.get(name, Tally()), bars.get(name, [])) for name, entry in models],
        "queues": _queues(activities),
        "failures": _failures(report),
        "total": tallies(("", *row[1:]) for row in rows).get("", Tally()),
        "load_seconds": load_seconds,
        "held": sum(weights.values()),
        "limit": limit,
        "segments": list(_segments(weights, limit)),
    }


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    value, unit = (seconds * 1000, "ms") if seconds < 1 else (seconds, "s")
    return f"{value:.{0 if value >= 10 else 1 if value >= 1 else 2}f} {unit}"


def _failures(report: Report) -> list[dict[str, Any]]:
    """Every failure, errors first. The archive's failures show once, though each model repeats them."""
    own = [failure for entry in report["models"].values() for failure in entry["failures"]]
    failures = [*report["failures"], *(failure for failure in own if failure["model"] is not None)]
    return sorted(failures, key=lambda one: (one["severity"] != "error", one["kind"] == "upstream_failed"))


def _queues(activities: Sequence[Activity]) -> list[tuple[str, int, Batches]]:
    """The depth and the batches of each model that has had a request, the longest mean wait first."""
    depths, totals = Counter[str](), defaultdict[str, Batches](Batches)
    for activity in activities:
        depths.update(activity["depths"])
        for name, batches in activity["batches"].items():
            totals[name] = Batches(*map(add, totals[name], batches))
    queues = [(name, depths[name], totals[name]) for name in sorted({*totals, *depths})]
    return sorted(queues, key=lambda queue: -queue[2].queue_seconds / max(1, queue[2].requests))


def _loads(activities: Sequence[Activity]) -> Iterator[Load]:
    now = time.time()
    for activity in activities:
        for name, ((began, ended), state) in activity["loads"].items():
            yield Load(began, ended or now, name, state if ended else "loading")


def _segments(weights: Mapping[str, int], limit: int) -> Iterator[Segment]:
    sizes = (+Counter(weights)).most_common()
    if len(sizes) > _NAMED_SEGMENTS + 1:
        rest = sizes[_NAMED_SEGMENTS:]
        sizes[_NAMED_SEGMENTS:] = [(f"{len(rest)} others", sum(size for _, size in rest))]
    whole, left = max(limit, sum(weights.values())), 0.0
    for name, size in sizes:
        width = 100 * size / whole
        yield Segment(name, size, left, width)
        left += width
