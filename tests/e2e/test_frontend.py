"""Every kind of call that TorchServe's frontend passes on, under each envelope. None may cost the worker."""

import json
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import grpc
import numpy as np
import pytest
import requests
import torch
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException
from typer.testing import CliRunner

from loadbay.cli import app
from loadbay.cli.archiver import pack
from loadbay.frontends.torchserve.deployment import derive_timeouts
from loadbay.host.properties import parse_properties
from tests.support.archives import Archive, entry_of, eventually
from tests.support.configs import read_config
from tests.support.grpc_client import GrpcClient, floats, infer, read_bytes, texts, tritons_stub
from tests.support.torchserve import serve

LIMIT = 50_000
CLASSES = """
    import pathlib
    from loadbay import Response

    ERRORS = {"no": BadRequest("Refused late."), "fault": ValueError("Late.")}

    class Echo(Model):
        def preprocess(self, request):
            if request.body == b"bad":
                raise BadRequest("Refused.")
            return request.body

        def postprocess(self, body):
            odd = {
                b"binary": b"\\xff\\x00",
                b"json": {"label": "cat"},
                b"outputs": {"outputs": [{"name": "y", "datatype": "INT32", "shape": [1], "data": [None]}]},
                b"quotes": '"' * 40_000,
                b"refusal": Response(b"\\xff", 422),
            }
            return odd.get(body) or body.decode().upper()

    class Parts(Model):
        '''Gives its second part once the file that the request names exists.'''

        def preprocess(self, request):
            return pathlib.Path(request.text)

        def postprocess(self, gate):
            yield "one "
            while not gate.exists():
                time.sleep(0.01)
            if (ending := gate.read_text()) == "status":
                yield Response("Out of words.", 500)
            elif ending == "size":
                yield "a" * 60_000
            elif ending:
                raise ERRORS[ending]
            yield "two"
"""
STREAMER = """
    import pathlib, time
    from ts.handler_utils.utils import send_intermediate_predict_response
    from ts.utils.util import PredictionException

    def handle(data, context):
        if data:
            send_intermediate_predict_response(["one "], context.request_ids, "", 200, context)
            gate = pathlib.Path(context.get_request_header(0, "X-Gate"))
            while not gate.exists():
                time.sleep(0.01)
            if gate.read_text() == "no":
                raise PredictionException("Refused late.", 422)
            raise ValueError("Late.")
"""
HANDLER = """
    def handle(data, context):
        return data and [row["data"] if isinstance(row, dict) else row for row in data]
"""
TIMEOUTS = {
    "enable_model_api": "true",
    "default_response_timeout": 2,
    "default_startup_timeout": 300,
    "models": '{\\\n  "listed": {"1.0": {\\\n    "responseTimeout": 7, "startupTimeout": 0}}\\\n}',
}
MODES = {
    "json": "batchSize: 8\nmaxBatchDelay: 20",
    "kserve": "batchSize: 8\nmaxBatchDelay: 1\ncontinuousBatching: true\nclientTimeoutInMills: 4000",
    "kservev2": "batchSize: 8\nmaxBatchDelay: 20",
}


@pytest.fixture(scope="module", params=MODES)
def envelope(request):
    return request.param


@pytest.fixture(scope="module")
def server(envelope, tmp_path_factory):
    archive = Archive((home := tmp_path_factory.mktemp("frontend")) / "zoo")
    archive.scaler("double.pt")
    archive.truncated("broken.pt")
    inverse = torch.jit.trace(lambda x: (1 / x, (1 / x).bfloat16(), x > 0, x.long()), torch.ones(1, 2))
    inverse.save(str(archive.folder / "inverse.pt"))
    archive.classes(CLASSES)
    archive.write("existing.py", HANDLER)
    archive.write("streamer.py", STREAMER)
    archive.config(
        MODES[envelope]
        + """
minWorkers: 1
maxWorkers: 1
loadbay: {default: double, grpc_streams: true}
models:
  double: {path: double.pt}
  inverse: {path: inverse.pt}
  broken: {path: broken.pt, required: false}
  echo: {class: "mine:Echo"}
  parts: {class: "mine:Parts"}
  existing: {handler: existing.py}
  streamer: {handler: streamer.py}
"""
    )
    properties = {
        "service_envelope": envelope,
        "ts_open_inference_protocol": "true",
        "max_response_size": LIMIT,
    }
    with serve(archive.folder, home, properties=properties | TIMEOUTS) as running:
        running.store = next(home.glob(".torchserve-*/store"))
        running.pid = running.wait_until_loaded()["workers"][0]["pid"]
        yield running


@pytest.fixture(autouse=True)
def same_worker_answers_afterwards(server):
    yield
    if server.pid:
        assert [worker["pid"] for worker in server.get("_status", timeout=30).json()["workers"]] == [
            server.pid
        ]


@pytest.fixture(scope="module")
def client(server, tmp_path_factory):
    return GrpcClient(server, tmp_path_factory.mktemp("protos"))


@pytest.fixture
def gate(tmp_path):
    yield (path := tmp_path / "gate")
    path.touch()


def end_with(gate, ending):
    gate.with_name("draft").write_text(ending)
    gate.with_name("draft").rename(gate)


def enveloped(envelope, instances):
    if envelope != "kservev2":
        return {"instances": instances}
    datatype = "BYTES" if isinstance(instances[0], str) else "FP32"
    return {
        "id": "7",
        "inputs": [{"name": "x", "datatype": datatype, "shape": np.shape(instances), "data": instances}],
    }


def opened(envelope, reply):
    assert reply.status_code == 200, reply.text
    if envelope != "kservev2":
        return reply.json()["predictions"]
    assert (reply.json()["id"], reply.json()["model_version"]) == ("7", "1.0")
    [output] = reply.json()["outputs"]
    return np.reshape(output["data"], output["shape"]).tolist()


def test_each_prediction_route_answers_in_the_envelope(server, envelope):
    routes = ["predictions/zoo", "predictions/zoo/1.0", "predictions/zoo/1.0/double", "invocations"]
    routes += ["invocations?model_name=zoo", "models/zoo/invoke", "zoo/predict", "zoo/1.0/predict"]
    for route in (*routes, "v1/models/zoo:predict", "v2/models/zoo/infer"):
        url = f"{server.inference}/{route}"
        reply = requests.post(url, json=enveloped(envelope, [[1, 2], [3, 4]]), timeout=30)
        assert opened(envelope, reply) == [[2, 4], [6, 8]], route
        statuses = [
            requests.request(method, url, timeout=30).status_code for method in ("GET", "PUT", "OPTIONS")
        ]
        assert statuses == [400, 400, 200], route
    for route in ("explanations/zoo", "v1/models/zoo:explain", "v2/models/zoo/explain"):
        reply = requests.post(f"{server.inference}/{route}", json=enveloped(envelope, [[1, 2]]), timeout=30)
        assert (reply.status_code, "explanations" in reply.text) == (400, True), route


def test_classes_and_existing_handlers_get_what_the_envelope_holds(server, envelope):
    assert opened(envelope, server.post("echo", json=enveloped(envelope, ["a", "b"]))) == ["A", "B"]
    assert opened(envelope, server.post("existing", json=enveloped(envelope, ["a"]))) == ["a"]
    if envelope != "kservev2":
        forms = [
            {"b64": (coded := b64encode(b"a").decode())},
            {"data": {"b64": coded}},
            {"data": "json"},
            "binary",
        ]
        reply = server.post("", json={"instances": forms, "parameters": {"model": "echo"}})
        assert opened(envelope, reply) == ["A", "A", {"label": "cat"}, {"b64": "/wA="}]
        reply = server.post("inverse", json={"instances": [[1, 2], [4, -1]]})
        assert opened(envelope, reply)[1] == [[0.25, -1], [0.25, -1], [True, False], [4, -1]]


def test_a_bad_request_in_an_envelope_fails_alone(server, envelope):
    bad = [
        ("double", body) for body in ({"instances": []}, {"instances": 3}, {"inputs": [{"datatype": 1}]}, "x")
    ]
    bad += [
        ("double", {"instances": [[1, 2]], "parameters": {"k": 1}}),
        ("double", {"instances": [{"b64": "?"}]}),
    ]
    bad += [("double", enveloped(envelope, [[1, 2, 3]])), ("echo", enveloped(envelope, ["a", "bad"]))]
    good = ("double", enveloped(envelope, [[1, 2]]))
    with ThreadPoolExecutor(8) as pool:
        calls = [call for one in bad for call in (one, good)]
        replies = list(pool.map(lambda call: server.post(call[0], json=call[1]), calls))
    assert [reply.status_code for reply in replies[::2]] == [400] * len(bad)
    assert [opened(envelope, reply) for reply in replies[1::2]] == [[[2, 4]]] * len(bad)


def test_an_envelope_too_deep_to_open_gets_400(server, envelope):
    deep = "[" * 1000 + '"' + "a" * 50_000 + '"' + "]" * 1000
    body = '{"instances": [{"a": {"b64": ""}, "b": %s}]}'
    if envelope == "kservev2":
        body = '{"inputs": [{"datatype": "BYTES", "data": [%s]}]}'
    reply = server.post("echo", data=body % deep, headers={"Content-Type": "application/json"})
    assert (reply.status_code, "too deeply" in reply.text) == (400, True), reply.text


def test_own_routes_and_plain_requests_answer_under_an_envelope(server, envelope, client):
    assert [server.get(route).status_code for route in ("_ready", "_ui", "v1/models")] == [200] * 3
    assert server.post("double", json=[[1, 2]]).json() == [[2, 4]]
    assert b"Healthy" in client.ping()
    if "continuousBatching" not in MODES[envelope]:
        over_http = requests.get(f"{server.management}/models/zoo?customized=true", timeout=30).text
        for described in (over_http, client.describe()):
            assert json.loads(described)[0]["customizedMetadata"]["state"] == "degraded"


def test_stream_predictions_answers_whole_unless_it_asks_for_parts(client, gate):
    gate.touch()
    assert list(client.stream(data=b"[[1, 2]]")) == [b"[[2.0,4.0]]"]
    assert list(client.stream(model=b"parts", data=bytes(gate))) == [b"one two"]
    assert client.predict(model=b"parts", data=bytes(gate)) == b"one two"
    for body, code in ((b"bad", "INVALID_ARGUMENT"), (b"refusal", "FAILED_PRECONDITION")):
        with pytest.raises(grpc.RpcError, match=code):
            list(client.stream(model=b"echo", data=body))


def test_stream_predictions_streams_where_the_frontend_can(envelope, client, gate):
    parts = client.stream(model=b"parts", data=bytes(gate), stream=b"true")
    if "continuousBatching" in MODES[envelope]:
        gate.touch()
        assert list(parts) == [b"one two"]
    else:
        assert next(parts) == b"one "
        gate.touch()
        assert b"".join(parts) == b"two"


@pytest.mark.parametrize(
    ("model", "ending"),
    [
        *(("parts", one) for one in ("no", "fault", "status", "size")),
        ("streamer", "no"),
        ("streamer", "fault"),
    ],
)
def test_a_stream_that_fails_midway_breaks_its_connection(server, envelope, gate, model, ending):
    body = {"data": bytes(gate)} if model == "parts" else {"json": enveloped(envelope, ["a"])}
    reply = server.post(model, **body, headers={"X-Gate": str(gate)}, stream=True, timeout=30)
    parts = reply.iter_content(None)
    assert (reply.status_code, next(parts)) == (200, b"one ")
    end_with(gate, ending)
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        next(parts)


def test_a_grpc_stream_that_fails_midway_ends_with_the_error(envelope, client, gate):
    parts = client.stream(model=b"parts", data=bytes(gate), stream=b"true")
    if "continuousBatching" not in MODES[envelope]:
        assert next(parts) == b"one "
    end_with(gate, "no")
    with pytest.raises(grpc.RpcError, match="Refused late"):
        next(parts)


def test_a_grpc_error_beside_other_requests_is_never_a_prediction(server, client):
    def over_grpc(body):
        try:
            return client.predict(model=b"echo", data=body)
        except grpc.RpcError as error:
            return error.code().name, "Refused" in error.details()

    def over_http(body):
        reply = server.post("echo", data=body)
        return reply.content if reply.ok else (reply.status_code, "Refused" in reply.text)

    calls = [(over_grpc, b"bad"), (over_grpc, b"a"), (over_http, b"a")] * 4
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda call: call[0](call[1]), calls))
    assert set(results[0::3]) <= {("INVALID_ARGUMENT", True), ("UNAVAILABLE", False)}
    assert set(results[1::3]) <= {b"A", ("UNAVAILABLE", False)}
    assert set(results[2::3]) <= {b"A", (503, False)}


def test_clients_that_leave_before_a_late_error_cost_nothing(server, client, gate):
    def leave(call):
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            call()
        time.sleep(0.1)  # for the frontend to hear of it
        end_with(gate, "no")
        eventually(lambda: not entry_of(server, "parts")["queued"])
        gate.unlink()

    leave(lambda: list(client.stream(0.3, model=b"parts", data=bytes(gate), stream=b"true")))
    leave(lambda: client.predict((), 0.3, model=b"parts", data=bytes(gate)))
    leave(lambda: infer(server, "parts", texts("data", bytes(gate)), seconds=0.3))


def test_model_infer_answers_tensors(server):
    reply = infer(server, None, floats(1, 2))
    assert (reply.id, reply.model_name, reply.model_version) == ("7", "double", "1.0")
    assert (reply.outputs[0].shape, reply.outputs[0].contents.fp32_contents) == ([1, 2], [2, 4])
    exact, halved, signs, whole = (one.contents for one in infer(server, "inverse", floats(0, -4)).outputs)
    assert exact.fp32_contents == halved.fp32_contents == [np.inf, -0.25]
    assert (signs.bool_contents, whole.int64_contents) == ([False, False], [0, -4])


def test_model_infer_answers_the_rest_as_json_in_bytes(server, envelope):
    assert read_bytes(infer(server, "echo", texts("data", b"a", b"json", b"binary"))) == (
        "output",
        ["A", {"label": "cat"}, {"b64": "/wA="}],
    )
    assert "outputs" in read_bytes(infer(server, "echo", texts("data", b"outputs")))[1][0]
    raw = {"name": "x", "datatype": "FP32", "shape": [1, 2]}
    for reply, code, words in (
        (infer(server, "absent", floats(1, 2)), 404, "no model"),
        (infer(server, "broken", floats(1, 2)), 503, "broken"),
        (infer(server, None, floats(1, 2, 3)), 400, ""),
        (infer(server, None), 400, "no data"),
        (infer(server, None, raw, raw_input_contents=[bytes(8)]), 400, "raw_input_contents"),
        (infer(server, "echo", texts("data", b"quotes")), 500, "max_response_size"),
    ):
        name, [error] = read_bytes(reply)
        assert (reply.id, name, error["code"], words in error["message"]) == ("7", "error", code, True), error


def test_the_protocols_other_methods_are_the_frontends_own(server):
    with tritons_stub(server) as stub:
        assert stub.ServerLive(service_pb2.ServerLiveRequest()).live
        assert stub.ServerReady(service_pb2.ServerReadyRequest()).ready
        assert stub.ModelReady(service_pb2.ModelReadyRequest(name="zoo")).ready
        assert stub.ModelMetadata(service_pb2.ModelMetadataRequest(name="zoo")).versions == ["1.0"]
        with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
            stub.ServerMetadata(service_pb2.ServerMetadataRequest())
    with (
        closing(triton.InferenceServerClient(server.grpc)) as unchanged,
        pytest.raises(InferenceServerException, match="Method not found"),
    ):
        unchanged.is_server_live()


def test_every_kind_of_call_can_share_a_batch(server, client):
    calls = [
        lambda: b"".join(client.stream(data=b"[[1, 2]]")) == b"[[2.0,4.0]]",
        lambda: client.predict(model=b"echo", data=b"a") == b"A",
        lambda: read_bytes(infer(server, "absent", floats(1)))[0] == "error",
        lambda: server.post("double", json=[[1, 2]]).json() == [[2, 4]],
    ]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda call: call(), calls * 4)) == [True] * 16


def test_stream_predictions_2_is_refused_by_the_frontend_and_left_unanswered(server, client):
    def errors_have_a_status():
        try:
            client.predict(model=b"absent", data=b"1")
        except grpc.RpcError:
            return True

    for stays_open, body in ((False, b"a"), (False, b"bad"), (True, b"a")):
        with pytest.raises(grpc.RpcError, match="UNKNOWN"):
            list(client.sequence(stays_open=stays_open, model=b"echo", data=body))
        assert client.predict(model=b"echo", data=b"a") == b"A"
    # Under `continuousBatching` they have a place in each batch, until `clientTimeoutInMills`.
    eventually(errors_have_a_status)


@contextmanager
def registered(server, archive, name, workers=0):
    packed = pack(archive.folder, server.store, name)
    query = {"url": packed.name, "initial_workers": workers, "synchronous": "true"}
    requests.post(f"{server.management}/models", params=query, timeout=120).raise_for_status()
    try:
        yield requests.get(f"{server.management}/models/{name}", timeout=30).json()[0]
    finally:
        requests.delete(f"{server.management}/models/{name}", timeout=120).raise_for_status()
        packed.unlink(missing_ok=True)


def count_to(x):
    for _ in range(int(x)):
        x = x + 1
    return x


def test_both_timeouts_are_the_frontends(server, envelope, tmp_path):
    if envelope != "json":
        pytest.skip("One server is enough.")
    properties = parse_properties("".join(f"{key}={value}\n" for key, value in TIMEOUTS.items()))
    for number, (name, config, wanted) in enumerate(
        [
            ("bare", None, (2, 300)),
            ("listed", None, (7, 300)),
            ("listed", "batchSize: 2", (120, 120)),
            ("own", "responseTimeout: 9\nstartupTimeout: -1", (9, 120)),
        ]
    ):
        torch.jit.script(count_to).save(str((archive := Archive(tmp_path / str(number))).folder / "slow.pt"))
        file = config and archive.config(config).name
        ours = derive_timeouts(
            properties, read_config(archive.folder, file, lambda _: {}).document, name, "1.0"
        )
        with registered(server, archive, name, workers=int(name == "bare")) as theirs:
            assert (
                (ours.response, ours.startup)
                == (theirs["responseTimeout"], theirs["startupTimeout"])
                == wanted
            )
            if name == "bare":  # Or else the frontend would end the worker, and answer 500.
                assert (
                    requests.post(f"{server.inference}/predictions/bare", json=[1e9], timeout=60).status_code
                    == 504
                )


def test_a_frontend_that_repeats_a_describe_call_fails_the_local_probe(server, envelope):
    """The last test, since nothing reaches the worker after it."""
    if "continuousBatching" not in MODES[envelope]:
        pytest.skip("Only `continuousBatching` repeats it.")

    def probe():
        return CliRunner().invoke(
            app, ["status", "--local"], env={"LOADBAY_STATE_DIR": str(server.state_dir)}
        )

    assert probe().exit_code == 0
    server.pid = None
    assert requests.get(f"{server.management}/models/zoo?customized=true", timeout=30).ok
    eventually(lambda: probe().exit_code == 1)
    assert "customized" in probe().output
