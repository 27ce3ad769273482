import re

from loadbay.api.page.timeline import Load, timeline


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
