import re
import time

import pytest

from loadbay.api.page.plots import plots
from loadbay.api.page.samples import route_of, sample_for
from loadbay.api.page.timeline import Load, timeline
from loadbay.api.traffic import INTERVAL_SECONDS, INTERVALS, Traffic, interval_at
from loadbay.config.pipeline_tasks import PIPELINE_TASKS


def test_ui_false_turns_only_the_page_off(archive):
    archive.scaler("a.pt")
    archive.config("loadbay: {ui: false}\nmodels: {a: {path: a.pt}}")
    client = archive.client()
    assert (client.get("_ui").status_code, client.get("_status").status_code) == (404, 200)


def test_page_of_an_unreadable_config_gives_its_failure(archive):
    archive.config("models: [a, b]")
    page = archive.client().get("_ui")
    assert (page.status_code, page.text.count("<article")) == (200, 1)
    assert "config_invalid" in page.text


def test_failure_that_stops_every_model_is_shown_once(archive):
    archive.scaler("a.pt")
    archive.config("loadbay: {requires: {torch: '<1'}}\nmodels: {a: {path: a.pt}, b: {path: a.pt}}")
    assert archive.client().get("_ui").text.count("version_mismatch") == 1


def test_memory_counts_a_file_that_two_models_map_once(archive):
    archive.scaler("a.pt", width=32)
    archive.config("models: {a: {path: a.pt}, b: {path: a.pt}}")
    assert re.search(r"4\.0 KiB <small>of [\d.]+ \w+ available", archive.client().get("_ui").text)


def test_timeline_keeps_overlaps_and_leaves_out_idle_time():
    loads = [Load(100, 104, "a", "ready"), Load(102, 106, "b", "failed"), Load(9000, 9004, "c", "ready")]
    bars, seconds = timeline(loads)
    places = {name: (bar.left, bar.width) for name, [bar] in bars.items()}
    assert (places, seconds) == ({"a": (0, 40), "b": (20, 40), "c": (60, 40)}, 10)


def test_history_keeps_the_last_intervals_alone():
    traffic, now = Traffic(), time.time()
    for _ in range(3 * INTERVALS):
        traffic.keep_history(now := now + INTERVAL_SECONDS)
        for status, seconds in [(200, 0.25), (200, 0.75), (400, 9), (500, 9)]:
            traffic.count("a", status, seconds)
    last = interval_at(now)
    assert traffic.history() == {"a": [(one, 4, 1, 2, 1.0) for one in range(last - INTERVALS, last + 1)]}


def test_plots_sum_the_workers_and_forget_what_is_old():
    points = [(100, 30, 0, 30, 3.0), (100, 30, 15, 10, 5.0), (81, 30, 0, 30, 3.0), (80, 999, 0, 0, 0.0)]
    found = plots(points, 100 * INTERVAL_SECONDS)
    assert found[:3] == ("M0 0v-10M19 0v-20", "M19 0v-5", "M0 0v-10M19 0v-20")
    assert (found.rate, found.mean_seconds, found.peak_rate) == (1, 0.2, 4)
    assert plots(points, 120 * INTERVAL_SECONDS) is None


@pytest.mark.parametrize(
    ("name", "entry", "archive", "route"),
    [
        ("a b/c", {}, "zoo/1.0", "a%20b%2Fc"),
        ("zoo", {}, "zoo/1.0", "zoo/1.0/zoo"),
        ("my-net-2.0-rc", {"task": "handler", "version": "2.0-rc"}, "deployment/1.0", "my-net/2.0-rc"),
        ("my-net-2.0", {"task": "handler", "version": "2.0"}, "zoo/1.0", "my-net-2.0"),
    ],
)
def test_a_commands_route_reaches_that_model(name, entry, archive, route):
    assert route_of(name, entry, archive) == route


def test_every_pipeline_task_has_a_sample():
    for task in PIPELINE_TASKS:
        assert "input.json" not in sample_for("a", {"a": {"task": task}}).arguments
