"""Turns the report and the workers' activity into what the page shows."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from itertools import chain
from operator import add
from typing import Any, NamedTuple

from loadbay.api.page.plots import Plots, plots
from loadbay.api.page.samples import Sample, route_of, sample_for
from loadbay.api.page.timeline import Bar, Load, timeline
from loadbay.api.report import Report, is_ready
from loadbay.api.traffic import INTERVAL_SECONDS, INTERVALS, Activity, Batches, Point, Tally, tallies
from loadbay.failures import human_bytes

_WORST_FIRST = ("failed", "troubled", "loading", "ready", "idle")
_NAMED_SEGMENTS = 5
_MOST_ERROR_CARDS = 20


@dataclass(frozen=True)
class Segment:
    name: str
    bytes: int
    left: float
    width: float
    """`left` and `width` are in percent."""


class LastError(NamedTuple):
    type: str
    message: str
    request_id: str
    time: datetime
    age: float

    @property
    def is_recent(self) -> bool:
        return self.age < INTERVALS * INTERVAL_SECONDS


class Model(NamedTuple):
    """One row. Texts are made here where a template would be slow, since there may be thousands."""

    name: str
    entry: Mapping[str, Any]
    state: str
    about: str
    progress: list[str]
    tally: Tally | None
    plots: Plots | None
    bars: list[Bar]
    error: LastError | None
    withdrawn: list[str]
    sample: int
    route: str

    @property
    def place(self) -> int:
        """What is wrong comes first."""
        is_troubled = self.withdrawn or (self.error and self.error.is_recent)
        return _WORST_FIRST.index("troubled" if is_troubled and self.state != "failed" else self.state)


def view(report: Report, activities: Sequence[Activity]) -> dict[str, Any]:
    now = time.time()
    rows = [row for activity in activities for row in activity["requests"]]
    by_model, history = tallies(rows), _history(activities)
    bars, load_seconds = timeline(_loads(activities))
    samples: dict[Sample, int] = {}
    models = {
        name: Model(
            name,
            entry,
            entry["state"],
            _about(entry),
            list(_progress(name, entry, report["workers"])),
            by_model.get(name),
            plots(history[name], now) if name in history else None,
            bars.get(name, []),
            _last_error(entry, now),
            [member for member, results in entry.get("members", {}).items() if results["withdrawn"]],
            samples.setdefault(sample_for(name, report["models"]), len(samples)),
            route_of(name, entry, activities[0]["archive"]),
        )
        for name, entry in report["models"].items()
    }
    weights = max((activity["weights"] for activity in activities), key=lambda held: sum(held.values()))
    own = activities[0]
    limit = own["budget"] or own["capacity"]
    return {
        "archive": own["archive"],
        "has_budget": bool(own["budget"]),
        "isolated_by_config": set(own["isolated_by_config"]),
        "report": report,
        "is_ready": is_ready(report),
        "now": datetime.fromtimestamp(now, timezone.utc),
        "minutes": INTERVALS * INTERVAL_SECONDS // 60,
        "intervals": INTERVALS,
        "states": Counter(model.state for model in models.values()),
        "models": sorted(models.values(), key=lambda model: model.place),
        "samples": list(samples),
        "total_plots": plots(chain.from_iterable(history.values()), now),
        "queues": _queues(activities),
        "problems": _problems(report, models),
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


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}/s" if per_second >= 10 else f"{per_second:.2g}/s"


def ago(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return f"{max(0, seconds):.0f} s ago"


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _about(entry: Mapping[str, Any]) -> str:
    least, most = entry.get("replica_range") or (1, 1)
    replicas = _count(entry.get("replicas", 0), "replica")
    parts = [
        entry.get("task"),
        entry.get("device"),
        entry.get("ranks", 1) > 1 and _count(entry["ranks"], "rank"),
        f"{replicas} ({least} to {most})" if least != most else entry.get("replicas", 0) > 1 and replicas,
        not entry["required"] and "optional",
        entry.get("evictions") and _count(entry["evictions"], "eviction"),
        ", ".join(entry.get("revisions", ())) or entry.get("revision"),
    ]
    return " · ".join(part for part in parts if part)


def _progress(name: str, entry: Mapping[str, Any], workers: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    alike = sum(worker["models"].get(name) == entry["state"] for worker in workers)
    if alike < len(workers):
        yield f"in {alike} of {len(workers)} workers"
    progress, is_loading = entry.get("progress", {}), entry["state"] == "loading"
    if is_loading and progress.get("shards"):
        yield f"shard {progress.get('shards_loaded', 0)} of {progress['shards']}"
    elif is_loading and "packages_collected" in progress:
        yield f"installing requirements, {progress['packages_collected']} collected"
    elif progress.get("bytes_downloaded"):
        yield f"downloaded {human_bytes(progress['bytes_downloaded'])} of {human_bytes(progress['bytes'])}"


def _last_error(entry: Mapping[str, Any], now: float) -> LastError | None:
    error = entry.get("last_error")
    if not error:
        return None
    when = datetime.fromisoformat(error["time"].replace("Z", "+00:00"))  # Python 3.10 does not read the Z.
    return LastError(error["type"], error["message"], error["request_id"], when, now - when.timestamp())


def _history(activities: Sequence[Activity]) -> dict[str, list[Point]]:
    history: dict[str, list[Point]] = defaultdict(list)
    for activity in activities:
        for name, points in activity["history"].items():
            history[name] += points
    return dict(history)


def _problems(report: Report, models: Mapping[str, Model]) -> list[tuple[str, Any]]:
    """The kind and the subject of each card, the worst first."""
    errors, withdrawals, warnings = [], {}, []
    for failure in _failures(report):
        if failure["severity"] == "error":
            errors.append(failure)
        elif failure["details"].get("withdrawn"):  # Each worker tells of it, with its own counts.
            withdrawals[failure["model"], failure["details"]["upstream"]] = failure
        else:
            warnings.append(failure)
    return [
        *(("failure", one) for one in errors),
        *(("withdrawn", one) for one in withdrawals.values()),
        *(("error", one) for one in _recent_errors(models, {member for _, member in withdrawals})),
        *(("failure", one) for one in warnings),
    ]


def _recent_errors(models: Mapping[str, Model], withdrawn: Collection[str]) -> list[tuple[str, LastError]]:
    """The latest first, without those that a failure's or a withdrawal's card explains."""
    owners: dict[LastError, Model] = {}
    for model in models.values():
        is_split = "split" in model.entry  # It repeats its member's error.
        if model.error and model.error.is_recent and not (is_split and model.error in owners):
            owners[model.error] = model
    recent = [
        (model.name, error)
        for error, model in owners.items()
        if model.state != "failed" and model.name not in withdrawn
    ]
    return sorted(recent, key=lambda one: one[1].age)[:_MOST_ERROR_CARDS]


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
