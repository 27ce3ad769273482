"""An archive of release 0.1.0 under both frontends: its routes, errors, report and metrics."""

import json

import pytest
import requests

import loadbay
from loadbay.engine.crash.marks import Marks, mark_of
from loadbay.failures import Failure, Kind
from tests.release import fields, stored
from tests.release.command import loadbay_command
from tests.support.archives import WARMUP, Archive, eventually, failure_of
from tests.support.configs import read_config
from tests.support.prometheus import PROMETHEUS, scrape
from tests.support.torchserve import TIMEOUT

ROW, DOUBLED, TRIPLED = [[1, 2]], [[2, 4]], [[3, 6]]
METRIC_LABELS = {
    "loadbay_ready": set(),
    "loadbay_workers": set(),
    "loadbay_heartbeat_timestamp_seconds": set(),
    "loadbay_model_state": {"model", "state"},
    "loadbay_model_bytes": {"model"},
    "loadbay_model_load_seconds": {"model"},
    "loadbay_load_failures_total": {"model", "kind"},
    "loadbay_evictions_total": {"model"},
    "loadbay_requests_total": {"model", "status"},
    "loadbay_request_seconds_bucket": {"model", "le"},
    "loadbay_request_seconds_sum": {"model"},
    "loadbay_request_seconds_count": {"model"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    archive = Archive(tmp_path_factory.mktemp("released"))
    archive.scaler("double.pt", factor=2)
    archive.scaler("more/triple.pt", factor=3)
    archive.classes("""
        class Raises(Model):
            def inference(self, inputs):
                raise ValueError("no answer")
    """)
    archive.config(f"""
        minWorkers: 1
        maxWorkers: 1
        loadbay: {{version: 1, default: double}}
        models:
          double: {{path: double.pt, warmup: {WARMUP}}}
          triple: {{path: more/triple.pt}}
          lazy: {{path: double.pt, load: lazy}}
          raises: {{class: "mine:Raises"}}
          marked: {{path: double.pt, required: false}}
    """)
    return archive.folder


@pytest.fixture(scope="module")
def server(frontend, folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("server")
    marked = read_config(folder, "model-config.yaml", lambda _: {}).specs["marked"]
    Marks(home / "state").blame(mark_of(marked), Failure(Kind.CRASHED, "It killed a worker.", stage="load"))
    packed = stored.write_archive(folder, tmp_path_factory.mktemp("store") / "zoo.mar")
    env = {"LOADBAY_STATE_DIR": str(home / "state")}
    with frontend.serve_archive(packed, home, properties=PROMETHEUS, env=env) as server:
        server.wait_until_loaded()
        yield server


@pytest.mark.parametrize("name", ["zoo.mar", "zoo.tar.gz"])
def test_an_archive_passes_the_check(folder, tmp_path, name):
    result = loadbay.check(stored.write_archive(folder, tmp_path / name))
    assert result.ok, result.failures
    assert result["plan"]["models"].keys() >= {"double", "triple"}


@pytest.mark.long_under("torchserve")
def test_a_tar_is_served(frontend, folder, tmp_path):
    with frontend.serve_archive(stored.write_archive(folder, tmp_path / "zoo.tar.gz"), tmp_path) as server:
        server.wait_until_loaded()
        assert server.post("triple", json=ROW).json() == TRIPLED


def test_each_way_to_name_a_model(server):
    def post(path="predictions/zoo", **options):
        return requests.post(f"{server.inference}/{path}", timeout=TIMEOUT, **options).json()

    assert post(json=ROW) == DOUBLED
    assert post("predictions/zoo/1.0/triple", json=ROW) == TRIPLED
    assert post(json=ROW, headers={"X-Model": "triple"}) == TRIPLED
    assert post("invocations", json=ROW, headers={"X-Amzn-SageMaker-Custom-Attributes": "model=triple"}) == (
        TRIPLED
    )
    for field in ("data", "body"):
        assert post(data={"model": "triple"}, files={field: json.dumps(ROW)}) == TRIPLED
    tensor = {"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [1, 2]}
    assert post("v2/models/zoo/infer", json={"inputs": [tensor]})["outputs"][0]["data"] == [2, 4]


def test_other_routes(server):
    assert server.get("_ready").json()["ready"] is True
    assert server.get("_ready/double").json()["ready"] is True
    assert server.get("_ready/marked").status_code == 503
    assert server.get("_ui").headers["Content-Type"].startswith("text/html")
    assert server.get("v1/models").json()["object"] == "list"
    for route in ("v1/completions", "v1/chat/completions"):
        error = server.post(route, json={"model": "absent"}).json()["error"]
        assert error.keys() >= {"message", "type", "param", "code"}
        assert error["param"] == "model"


@pytest.mark.parametrize(
    ("model", "body", "code", "error_type"),
    [
        ("double", "no tensor", 400, "BadRequest"),
        ("absent", ROW, 404, "ModelNotFound"),
        ("raises", ROW, 500, "InferenceFailure"),
        ("marked", ROW, 503, "ModelLoadFailure"),
    ],
)
def test_errors(server, model, body, code, error_type):
    reply = server.post(model, json=body)
    assert (reply.status_code, reply.json()["code"], reply.json()["type"]) == (code, code, error_type)
    assert reply.json()["message"]


def test_the_error_of_a_model_that_is_loading(archive):
    archive.classes("""
        class Waits(Model):
            def load(self):
                while not os.path.getsize(self.options["gate"]):
                    time.sleep(0.01)
    """)
    gate = archive.write("gate.txt", "")
    archive.config(
        """
        responseTimeout: 1
        models: {waits: {class: "mine:Waits", load: lazy, options: {gate: GATE}}}
    """.replace("GATE", str(gate))
    )
    reply = archive.client().post("waits", json=ROW)
    gate.write_text("open")
    assert (reply.status_code, reply.json()["type"]) == (503, "ModelLoading")
    assert int(reply.headers["Retry-After"]) > 0


def test_a_mark_in_the_state_dir_of_the_environment(server):
    failure = failure_of(server.post("marked", json=ROW))
    assert failure.keys() >= fields.FAILURE
    assert (failure["kind"], failure["message"]) == ("crashed", "It killed a worker.")


def test_the_report_wherever_it_is_given(server):
    described = requests.get(f"{server.management}/models/zoo?customized=true", timeout=TIMEOUT).json()
    local = loadbay_command("status", "--local", "--json", LOADBAY_STATE_DIR=str(server.state_dir))
    for report in (
        server.get("_status").json(),
        described[0]["customizedMetadata"],
        json.loads(loadbay_command("status", server.base, "--wait", "--json")),
        json.loads(local),
    ):
        assert (report["state"], report["failures"]) == ("degraded", [])
        assert report["versions"].keys() >= {"loadbay", "torch", "torchserve", "numpy", "tokenizers"}
        assert report["workers"][0].keys() >= {"pid", "state", "models"}
        double, triple, lazy, marked = map(report["models"].get, ["double", "triple", "lazy", "marked"])
        assert double.keys() >= {"device", "bytes", "estimated_bytes", "private_bytes", "load_seconds"}
        assert (double["state"], double["task"], double["backend"]) == ("ready", "tensor", "torchscript")
        assert (double["required"], double["failures"]) == (True, [])
        assert (double["warmup"], triple["warmup"]) == ("passed", "unverified")
        assert (lazy["state"], lazy["evictions"]) == ("idle", 0)
        assert (marked["state"], marked["failures"][0]["kind"]) == ("failed", "crashed")


def test_metrics(server):
    assert server.post("double", json=ROW).json() == DOUBLED
    eventually(lambda: {sample.name for sample in scrape(server)} >= METRIC_LABELS.keys())
    for sample in scrape(server):
        if sample.name in METRIC_LABELS:
            assert sample.labels.keys() >= {"archive", "Hostname", *METRIC_LABELS[sample.name]}, sample
