"""A deployment's metrics, gRPC services and workflows."""

import json
import re
import subprocess
import zipfile
from contextlib import suppress
from textwrap import dedent

import grpc
import pytest
import requests
from grpc import StatusCode
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2

from loadbay.frontends.server.custom_metrics import CustomMetrics, Declared, MetricRules
from loadbay.frontends.server.deployment.properties import Flags, resolve
from loadbay.frontends.server.deployment.system_metrics import gpu_gauges
from loadbay.frontends.server.deployment.workflow_spec import InvalidWorkflow, parse_spec
from tests.support.archives import eventually
from tests.support.deployments import OPEN, deploy, write_mar
from tests.support.grpc_client import PACKAGE, GrpcClient, floats, tritons_stub

ECHO = """
    from ts.handler_utils.utils import send_intermediate_predict_response
    from ts.utils.util import PredictionException

    def handle(rows, context):
        if not rows:
            return None
        if isinstance(message := rows[0].get("body"), dict):
            return [{"id": "7", "model_name": "echo", "model_version": "1.0", "outputs": message["inputs"]}]
        text = bytes(rows[0].get("data") or rows[0].get("body") or b"").decode()
        context.metrics.add_counter("Echoes", 1, dimensions=[])
        if text == "raise":
            raise ValueError(text)
        if text == "refuse":
            raise PredictionException("No.", 422)
        if text == "status":
            context.set_response_status(404, "Nothing", 0)
        if text == "stream":
            send_intermediate_predict_response(["part"], context.request_ids, "", 200, context)
        if text == "sequence":
            text = context.get_request_header(0, "ts_request_sequence_id")
        return [f"{text} {context.manifest['model']['modelVersion']}"]
"""
FUNCTIONS = """
    import time

    def upper(rows, context):
        return rows and [bytes(rows[0]["body"]).upper()]

    def moody(rows, context):
        if not rows:
            return None
        if rows[0]["body"] == b"SLOW":
            time.sleep(2.5)
        if rows[0]["body"] == b"ONCE" and not hasattr(moody, "has_failed"):
            moody.has_failed = True
            raise ValueError
        if rows[0]["body"] == b"NEVER":
            raise ValueError
        return [{"length": len(rows[0]["body"]), "who": context.get_request_header(0, "Who")}]

    def join(rows, context):
        return rows and [{name: bytes(value).decode() for name, value in sorted(rows[0].items())}]
"""
DIAMOND = """
    models:
      timeout-ms: 1000
      echo: {url: echo.mar, timeout-ms: 20000, max-batch-delay: 1}
    dag:
      upper: [echo, moody]
      echo: [join]
      moody: [join]
"""
SCRAPED = {"metrics_mode": "prometheus", "model_metrics_auto_detect": "true", "disable_system_metrics": None}


def write_war(path, spec, files=None):
    workflow = {"workflowName": path.stem, "specFile": "spec.yaml", "handler": "functions.py"}
    manifest = {"archiverVersion": "1.0", "createdOn": "today", "workflow": workflow}
    own = {"WAR-INF/MANIFEST.json": json.dumps(manifest), "functions.py": dedent(FUNCTIONS)}
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in {**own, "spec.yaml": dedent(spec), **(files or {})}.items():
            archive.writestr(name, text)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    write_mar(store / "echo.mar", ECHO)
    write_mar(store / "echo2.mar", ECHO, name="echo", version="2.0")
    write_war(store / "diamond.war", DIAMOND)
    return store


def start(kind, store, folder):
    properties = {**SCRAPED, "workflow_store": store, "ts_open_inference_protocol": "true"}
    return deploy(kind, store, folder, *OPEN, "--ncs", "--models", "echo.mar", properties=properties)


@pytest.fixture(scope="module")
def server(store, tmp_path_factory):
    with start("loadbay", store, tmp_path_factory.mktemp("home")) as server:
        assert server.infer("predictions/echo", data=b"x").text == "x 1.0"
        yield server


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    return GrpcClient(None, tmp_path_factory.mktemp("protos"))._messages


class Stubs:
    """A call gives its reply, or its error's status and details."""

    def __init__(self, server, messages, channel=grpc.insecure_channel):
        self._server, self._messages, self._channel = server, messages, channel

    def manage(self, method, key=None, **fields):
        request = self._messages[f"{PACKAGE}.management.{method}Request"](**fields).SerializeToString()
        read = self._messages[f"{PACKAGE}.management.ManagementResponse"].FromString
        path = f"/{PACKAGE}.management.ManagementAPIsService/{method}"
        return self._call(self._server.grpc_management, path, [request], key, lambda one: read(one).msg)

    def predict(self, text, model="echo", version="", method="Predictions", key=None):
        request = self._request(text, model, model_version=version)
        return self._infer(method, [request], key, lambda one: one.prediction.decode())

    def sequence(self, *asked):
        sent = [self._request(text, model, sequence_id=sequence) for text, model, sequence in asked]
        return self._infer("StreamPredictions2", sent, None, lambda one: one)

    def _request(self, text, model, **more):
        request = self._messages[f"{PACKAGE}.inference.PredictionsRequest"]
        return request(model_name=model, input={"data": text.encode()}, **more).SerializeToString()

    def _infer(self, method, sent, key, view):
        read = self._messages[f"{PACKAGE}.inference.PredictionResponse"].FromString
        path = f"/{PACKAGE}.inference.InferenceAPIsService/{method}"
        return self._call(self._server.grpc, path, sent, key, lambda one: view(read(one)))

    def _call(self, address, path, sent, key, read):
        metadata = [("authorization", f"Bearer {key}")] if key else []
        with self._channel(address) as channel:
            try:
                replies = [read(one) for one in channel.stream_stream(path)(iter(sent), 60, metadata)]
            except grpc.RpcError as error:
                return error.code(), error.details()
        return replies if "/Stream" in path else replies[0]


def scrape(server, **query):
    """By name and labels. Without the TYPE lines, by which this parser would rename counters."""
    text = requests.get(f"{server.metrics}/metrics", params=query, timeout=30).text
    families = text_string_to_metric_families(re.sub(r"(?m)^#.*\n", "", text))
    return {
        (
            one.name,
            *(f"{key}={text}" for key, text in one.labels.items() if key.lower() != "hostname"),
        ): one.value
        for family in families
        for one in family.samples
    }


def names(server):
    return {name for name, *_ in scrape(server)}


def models(server):
    return [one["modelName"] for one in server.manage("GET", "models").json()["models"]]


def test_requests_are_counted_by_model_and_by_the_version_that_was_named(server):
    before = scrape(server)
    for route in ("echo", "echo/1.0", "echo/1.0", "echo/9", "made-up"):
        server.infer(f"predictions/{route}", data=b"x")
    server.infer("predictions/echo", data=b"raise")
    after = scrape(server)
    grown = {series: value - before.get(series, 0) for series, value in after.items()}
    named = ("model_name=echo", "model_version=1.0")
    assert grown[("ts_inference_requests_total", *named)] == 2
    assert grown["ts_inference_requests_total", "model_name=echo", "model_version=default"] == 2
    assert (
        0
        < grown[("ts_queue_latency_microseconds", *named)]
        < grown[("ts_inference_latency_microseconds", *named)]
    )
    assert [grown[f"Requests{kind}XX", "Level=Host"] for kind in "245"] == [4, 2, 1]  # with the first scrape
    assert "made-up" not in str(after) and "version=9" not in str(after)


def test_the_gauges_and_a_handlers_metrics_are_beside_loadbays_own(server):
    wanted = {
        ("WorkerLoadTime", "Level=Host", "WorkerName=W-9000-echo_1.0"),
        *((name, "Level=Host") for name in ("QueueTime", "WorkerThreadTime", "MemoryUsed", "DiskAvailable")),
        ("PredictionTime", "Level=Model", "ModelName=echo"),
    }
    eventually(lambda: wanted <= scrape(server).keys())
    assert {"Echoes", "loadbay_requests_total"} <= names(server)
    chosen = scrape(server, **{"name[]": ["Echoes", "QueueTime"]})
    assert {name for name, *_ in chosen} == {"Echoes", "QueueTime"}


def test_a_declared_metric_has_the_declared_kind_and_labels():
    rules = MetricRules({"Seen": Declared("counter", "Count", ["Who", "Hostname"])}, takes_undeclared=False)
    metrics = CustomMetrics()
    for line in ["Seen.ms:2|#Other:" + "x" * 999] * 2 + ["Unknown.ms:1|#", "Seen.ms:1|#A:1,B:2"]:
        metrics.add_line(f"[METRICS]{line}|#type:GAUGE|#hostname:h,1", rules)
    [(series, _, labels, value)] = metrics.samples()
    assert (series.kind, labels["Who"], value) == ("counter", "x" * 256, 4)


def test_a_clients_text_cannot_start_a_line_of_the_metrics_log():
    metrics = CustomMetrics()
    assert metrics.add_line(
        "[METRICS]Seen.ms:2|#Who:a\rb\u2028|#hostname:h,1,id", MetricRules(is_logged=True)
    )
    [(_, line)] = metrics.lines
    assert line.startswith(r"Seen.ms:2.0|#Who:a\rb\u2028|#hostname:") and ",requestID:id," in line


def test_gpu_gauges_leave_out_what_the_driver_does_not_say():
    assert list(gpu_gauges("0, 100, 400, 7\n1, [N/A], [N/A], [N/A]\n")) == [
        ("GPUMemoryUsed", 100, ("Host", "0")),
        ("GPUMemoryUtilization", 25, ("Host", "0")),
        ("GPUUtilization", 7, ("Host", "0")),
    ]


def test_a_faulty_metrics_config_stops_the_start(tmp_path):
    (tmp_path / "m.yaml").write_text("model_metrics: {gauge: [{name: a-b, unit: ms}]}")
    (tmp_path / "c").write_text(f"metrics_config={tmp_path / 'm.yaml'}")
    [failure] = resolve(Flags(str(tmp_path / "c"), str(tmp_path)), {}).problems()
    assert "model_metrics.gauge.0.name" in failure.message


def grpc_story(server, messages):
    stubs = Stubs(server, messages)
    return {
        "registered": stubs.manage("RegisterModel", url="echo2.mar", initial_workers=1, synchronous=True),
        "versions": [stubs.predict("x"), stubs.predict("x", version="2.0")],
        "scaled": stubs.manage("ScaleWorker", model_name="echo", model_version="2.0", synchronous=True),
        "default": stubs.manage("SetDefault", model_name="echo", model_version="2.0"),
        "listed": json.loads(stubs.manage("ListModels", limit=1)),
        "described": json.loads(stubs.manage("DescribeModel", model_name="echo"))[0]["modelVersion"],
        "streamed": stubs.predict("stream", method="StreamPredictions"),
        "restored": stubs.manage("SetDefault", model_name="echo", model_version="1.0"),
        "unregistered": stubs.manage("UnregisterModel", model_name="echo", model_version="2.0"),
        "own status": stubs.predict("status"),
        "raised": stubs.predict("raise"),
        "refused": stubs.predict("refuse"),
        "no model": stubs.predict("x", "absent"),
        "no version": stubs.predict("x", version="2.0"),
        "not described": stubs.manage("DescribeModel", model_name="absent"),
        "no url": stubs.manage("RegisterModel"),
        "too few": stubs.manage("ScaleWorker", model_name="echo", min_worker=2, max_worker=1),
    }


def test_grpc_manages_and_calls_models_with_torchserves_statuses(server, messages):
    story = grpc_story(server, messages)
    assert story["versions"] == ["x 1.0", "x 2.0"] and story["streamed"] == ["part", "stream 2.0"]
    assert story["listed"]["models"] == [{"modelName": "echo", "modelUrl": "echo2.mar"}]
    assert (story["described"], story["own status"]) == ("2.0", "status 1.0")
    assert {name: one[0] for name, one in story.items() if isinstance(one, tuple)} == {
        "raised": StatusCode.UNAVAILABLE,
        "refused": StatusCode.FAILED_PRECONDITION,
        "no model": StatusCode.INTERNAL,
        "no version": StatusCode.INTERNAL,
        "not described": StatusCode.NOT_FOUND,
        "no url": StatusCode.INVALID_ARGUMENT,
        "too few": StatusCode.INVALID_ARGUMENT,
    }


def test_a_two_way_stream_carries_its_sequence_and_outlives_an_error(server, messages):
    asked = [("x", "absent", "s"), ("x", "echo", ""), ("sequence", "echo", "s")]
    replies = Stubs(server, messages).sequence(*asked)
    assert [(one.status.code, one.status.message, one.prediction) for one in replies] == [
        (13, "Model not found: absent", b""),
        (13, "Parameter sequenceId is required.", b""),
        (0, "", b"s 1.0"),
    ]


def test_the_open_inference_protocol_reaches_a_registered_model(server):
    with tritons_stub(server) as stub:
        assert stub.ModelReady(service_pb2.ModelReadyRequest(name="echo"), 30).ready
        assert stub.ModelMetadata(service_pb2.ModelMetadataRequest(name="echo"), 30).versions == ["1.0"]
        reply = stub.ModelInfer(service_pb2.ModelInferRequest(model_name="echo", inputs=[floats(1, 2)]), 30)
    assert (reply.model_version, reply.outputs[0].contents.fp32_contents) == ("1.0", [1, 2])


def workflow_story(server):
    def seen(answer):
        return answer.status_code, {k: v for k, v in answer.json().items() if k != "cause"}

    def run(text):
        return seen(server.infer("wfpredict/diamond", data=text, headers={"Who": "me"}))

    return {
        "registered": seen(server.manage("POST", "workflows?url=diamond.war")),
        "again": seen(server.manage("POST", "workflows?url=diamond.war")),
        "absent": seen(server.manage("POST", "workflows?url=absent.war")),
        "listed": seen(server.manage("GET", "workflows")),
        "described": server.manage("GET", "workflows/diamond").json(),
        "models": models(server),
        **{text: run(text.encode()) for text in ("hi", "once", "never", "slow")},
        "unregistered": seen(server.manage("DELETE", "workflows/diamond")),
        "gone": run(b"hi"),
        "left": models(server),
    }


def test_a_diamond_runs_with_retries_and_timeouts(server):
    story = workflow_story(server)
    status, answer = story["hi"]
    assert (status, answer["echo"], json.loads(answer["moody"])) == (
        200,
        "HI 1.0",
        {"length": 2, "who": "me"},
    )
    statuses = [story[step][0] for step in ("again", "absent", "once", "never", "slow", "gone")]
    assert statuses == [409, 404, 200, 500, 500, 404]
    assert story["never"][1]["message"] == story["slow"][1]["message"] == "Error executing moody"
    assert story["described"][0]["workflowDag"] == "{upper=[echo, moody], echo=[join], moody=[join]}"
    assert "diamond__echo" in story["models"] and story["left"] == ["echo"]


def test_several_last_nodes_give_an_object(server, store):
    write_war(store / "fork.war", "dag: {upper: [moody, join]}")
    assert server.manage("POST", "workflows", json={"url": "fork.war", "workflow_name": "f"}).ok
    answer = server.infer("wfpredict/f", data=b"a").json()
    assert server.manage("DELETE", "workflows/f").ok
    assert answer == {"moody": {"length": 1, "who": None}, "join": {"body": "A"}}


@pytest.mark.parametrize(
    ("spec", "files", "status", "words"),
    [
        ("dag: {a: [b], b: [c], c: [b]}", {}, 400, "has a cycle"),
        ("dag: {a: [c], b: [c]}", {}, 400, "only one start node"),
        ("dag: {a: b}", {}, 400, "`dag.a` should be a list"),
        ("dag: [", {}, 400, "spec.yaml"),
        ("{models: {timeout-ms: soon}, dag: {a: []}}", {}, 400, "`models.timeout-ms`"),
        ("dag: {a: []}", {"../outside.txt": "x"}, 400, "leads out of the archive"),
        ("{models: {m: {url: absent.mar}}, dag: {upper: [m]}}", {}, 500, "bad__m failed to register"),
    ],
)
def test_a_faulty_workflow_says_why_and_leaves_nothing(server, store, spec, files, status, words):
    write_war(store / "bad.war", spec, files)
    answer = server.manage("POST", "workflows?url=bad.war")
    assert answer.status_code == status and words in answer.text
    assert server.manage("GET", "workflows").json() == {"workflows": []}
    assert server.manage("GET", "models/bad__upper").status_code == 404


def test_a_workflow_is_fetched_only_from_an_allowed_url(server, store):
    answer = server.manage("POST", "workflows", params={"url": (store / "diamond.war").as_uri()})
    assert answer.status_code == 404 and "allowed_urls" in answer.text


NODES = st.sampled_from(["a", "b", "c", "d", "", None, 1])


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(NODES, st.lists(NODES, max_size=3) | NODES, max_size=4))
def test_any_graph_is_refused_or_has_parents_first(dag):
    with suppress(InvalidWorkflow):
        parents = parse_spec({"dag": dag}, "w", "h.py").parents
        order = list(parents)
        assert all(order.index(one) < order.index(node) for node in order for one in parents[node])


def test_a_guarded_server_needs_tls_and_keys_and_logs_its_metrics(store, messages, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    properties = {"enable_grpc_ssl": "true", "private_key_file": key, "certificate_file": certificate}
    env, trust = (
        {"METRICS_LOCATION": str(tmp_path / "m")},
        grpc.ssl_channel_credentials(certificate.read_bytes()),
    )
    with deploy("loadbay", store, tmp_path, "--models", "echo.mar", properties=properties, env=env) as server:
        stubs = Stubs(server, messages, lambda address: grpc.secure_channel(address, trust))
        inference, management = server.key("inference"), server.key("management")
        assert stubs.predict("x", key=inference) == "x 1.0"
        assert Stubs(server, messages).predict("x", key=inference)[0] == StatusCode.UNAVAILABLE
        assert "echo.mar" in stubs.manage("ListModels", management, limit=9)
        refused = [
            stubs.predict("x"),
            stubs.predict("x", key=management),
            stubs.manage("ListModels", inference),
        ]
        refused.append(stubs.manage("RegisterModel", management, url="echo2.mar"))
        assert [status for status, _ in refused] == [StatusCode.PERMISSION_DENIED] * 4
        headers = {"Authorization": f"Bearer {management}"}
        assert server.manage("POST", "workflows?url=diamond.war", headers=headers).status_code == 405
        assert all(name.startswith("loadbay_") for name in names(server))
        eventually((tmp_path / "m/model_metrics.log").exists)
    own, of_models = ((tmp_path / f"m/{name}_metrics.log").read_text() for name in ("ts", "model"))
    start = r"(?m)^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d,\d{3} - "
    counted = r"ts_inference_requests_total.Count:1.0\|#model_name:echo,model_version:default"
    timed = r"PredictionTime.ms:[\d.]+\|#ModelName:echo,Level:Model"
    assert re.search(start + counted + r"\|#hostname:[^,]+,timestamp:\d+$", own)
    assert re.search(start + timed + r"\|#hostname:[^,]+,requestID:[^,]+,timestamp:\d+$", of_models)
    assert "MemoryUsed" not in own and "Echoes" not in of_models


@pytest.mark.long
def test_series_grpc_and_a_diamond_are_as_under_torchserve(store, messages, tmp_path):
    def story(kind):
        with start(kind, store, tmp_path) as server:
            for route, body in [("echo", b"x"), ("echo/1.0", b"x"), ("absent", b"x"), ("echo", b"raise")]:
                server.infer(f"predictions/{route}", data=body)
            eventually(lambda: {"MemoryUsed", "WorkerLoadTime", "PredictionTime"} <= names(server))
            # TorchServe names a worker after its port, which is a free one here.
            found = (one for one in scrape(server) if not one[0].startswith("loadbay_"))
            series = {frozenset(re.sub(r"W-\d+-", "W-", part) for part in one) for one in found}
            return series, grpc_story(server, messages), workflow_story(server)

    for ours, theirs in zip(story("loadbay"), story("torchserve"), strict=True):
        assert ours == theirs
