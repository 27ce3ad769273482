import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from loadbay.host.telemetry import trace, trace_file
from tests.support.archives import WARMUP, eventually


@pytest.fixture
def traced(archive):
    archive.scaler("double.pt")

    def start(settings):
        archive.config(f"loadbay: {settings}\nmodels:\n  double: {{path: double.pt, warmup: {WARMUP}}}\n")
        return archive.client()

    yield start
    trace.Trace.current = trace.Trace()


def events_in(folder):
    [file] = folder.rglob("*.pt.trace.json")
    return [one for one in json.loads(file.read_bytes())["traceEvents"] if one["ph"] == "X"]


def test_the_trace_holds_each_stage_of_a_load_and_only_the_first_requests(traced, archive):
    client = traced("{trace: {dir: traces, requests: 2}}")
    for _ in range(4):
        client.get("_status")
        assert client.post("double", json=[[1, 2]]).json() == [[2, 4]]

    events = sorted(events_in(archive.folder / "traces"), key=lambda one: one["ts"])
    ours = [one["name"] for one in events if one["name"] == "check" or one["name"].endswith(" double")]
    stages = ["check", "lock wait double", "check double", "load double", "warm-up double", "request double"]
    assert (list(dict.fromkeys(ours)), ours.count("request double")) == (stages, 2)
    assert sum(one["name"] == "aten::linear" for one in events) == 2


@pytest.mark.parametrize(("value", "files"), [("TRUE", 1), ("false", 0)])
def test_torchserves_own_switch_is_honoured(traced, tmp_path, monkeypatch, value, files):
    monkeypatch.setattr(trace, "_TORCHSERVE_FOLDER", tmp_path / "profiler")
    monkeypatch.setenv("ENABLE_TORCH_PROFILER", value)
    assert traced("{}").post("double", json=[[1, 2]]).json() == [[2, 4]]
    written = list(tmp_path.glob("profiler/*/*.json"))
    assert len(written) == files
    eventually(lambda: all("request double" in one.read_text() for one in written))  # It follows the answer.


def test_a_trace_that_cannot_be_written_costs_no_answer(traced, caplog):
    assert traced("{trace: {dir: double.pt}}").post("double", json=[[1, 2]]).json() == [[2, 4]]
    assert caplog.text.count("no more is written to the trace") == 1


def test_a_trace_stops_whole_at_its_limit(traced, archive, monkeypatch):
    monkeypatch.setattr(trace_file, "MAX_BYTES", 20_000)
    client = traced("{trace: {dir: traces, requests: 20}}")
    assert all(client.post("double", json=[[1, 2]]).status_code == 200 for _ in range(20))
    assert 0 < sum(one["name"] == "request double" for one in events_in(archive.folder / "traces")) < 20


@pytest.mark.parametrize("traces", [1, 2])
def test_overlapping_work_shares_one_profiler_and_keeps_every_span(tmp_path, traces):
    file = trace_file.TraceFile(tmp_path / "one.pt.trace.json", "threads")
    owners = [trace.Trace(file) for _ in range(traces)]
    all_inside = threading.Barrier(4, timeout=120)

    def work(number):
        with owners[number % traces].profile(f"request {number}"):
            all_inside.wait()
            torch.ones(2).neg()
            all_inside.wait()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    with owners[0].profile("request 4"):
        torch.ones(2).neg()

    names = [one["name"] for one in events_in(tmp_path)]
    assert sorted(name for name in names if name.startswith("request")) == [f"request {n}" for n in range(5)]
    assert names.count("aten::neg") == 2


def test_threads_together_profile_exactly_the_limit():
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(trace.Trace(requests=50).count, [1] * 200)) == 50


def test_a_tilde_is_the_home_folder(traced, archive, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    client = traced("{trace: {dir: ~/traces}, state_dir: ~/state}")
    assert client.post("double", json=[[1, 2]]).json() == [[2, 4]]
    assert events_in(tmp_path / "me/traces")
    assert (tmp_path / "me/state").is_dir()
    assert not (archive.folder / "~").exists()
