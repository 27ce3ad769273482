"""What a client's key allows, its request ids, and the access log, over HTTP and gRPC."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import pytest
import requests
from grpc import StatusCode
from tritonclient.grpc import service_pb2, service_pb2_grpc

from loadbay.frontends.server import log_files
from loadbay.frontends.server.access_log import open_access_log
from loadbay.frontends.server.http_request import request_of
from loadbay.frontends.server.rpc.predictions import MESSAGES, SERVICE
from tests.support.archives import Archive, eventually
from tests.support.grpc_client import floats
from tests.support.own_server import serve_own
from tests.support.protocol_zoo import CLASSES

KEYS = """\
web: {key: key-of-web, models: [double, count, named, either]}
lead: {key: key-of-lead, models: [double], manage: true}
reader: {key: key-of-reader}
ops: {key: key-of-ops, manage: true}
slow: {key: key-of-slow, rate: 2/h}
streamer: {key: key-of-streamer, rate: 2/h}
"""
NAMED = """
    class Named(Model):
        def preprocess(self, request):
            return request.text

        def postprocess(self, text):
            return Response(text, headers={"X-REQUEST-ID": "of-the-class"})
"""
CONFIG = """
loadbay: {default: payroll}
models:
  double: {path: double.pt, warmup: {shape: [1, 2]}}
  count: {class: 'mine:Count'}
  named: {class: 'mine:Named'}
  either: {split: {double: 1}}
  payroll: {class: 'mine:Gate', options: {entered: ENTERED}, max_queue: 1}
  payslips: {path: broken.pt, required: false}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("keys")
    archive = Archive(home / "zoo")
    archive.scaler("double.pt")
    archive.truncated("broken.pt")
    archive.classes(CLASSES + NAMED)
    archive.config(CONFIG.replace("ENTERED", str(home / "entered")))
    (home / "keys.yaml").write_text(KEYS)
    with serve_own(archive.folder, home, "--keys", home / "keys.yaml", key="key-of-default") as server:
        server.home, [server.access_log] = home, [one / "access.log" for one in home.glob(".server-*")]
        yield server


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(server.address("gRPC")) as channel:
        yield channel


def ask(server, client, line, port="inference", headers=None, **more):
    method, path = line.split()
    headers = {"Authorization": f"Bearer key-of-{client}", **(headers or {})}
    return requests.request(method, getattr(server, port) + path, headers=headers, timeout=30, **more)


def infer(channel, client, model, *metadata):
    """The finished call, whether or not it has failed."""
    request = service_pb2.ModelInferRequest(model_name=model, inputs=[floats(1, 2)])
    call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer.future(
        request, 30, [("authorization", f"Bearer key-of-{client}"), *metadata]
    )
    call.exception()
    return call


def ids_of(call):
    return [
        value
        for name, value in [*call.initial_metadata(), *call.trailing_metadata()]
        if name == "x-request-id"
    ]


def logged(server, request_id):
    def lines():
        text = server.access_log.read_text() if server.access_log.exists() else ""
        whole = text.rpartition("\n")[0].splitlines()
        return [line for line in map(json.loads, whole) if line["request_id"] == request_id]

    [line] = eventually(lines, 10)
    return line


def outcome(line):
    return tuple(line[key] for key in ("client", "method", "path", "model", "status", "bytes"))


@pytest.mark.parametrize(
    "line",
    [
        "POST /predictions/NAME",
        "POST /predictions/NAME/1.0",
        "POST /predictions/zoo/1.0/NAME",
        "POST /explanations/NAME",
        "POST /invocations?model_name=NAME",
        "POST /v1/models/NAME:predict",
        "POST /v2/models/NAME/infer",
        "GET /v1/models/NAME",
        "GET /v2/models/NAME",
        "GET /v2/models/NAME/versions/7",
        "GET /v2/models/NAME/ready",
        "GET /_ready/NAME",
        "POST /_ready/NAME",
        "GET /predictions/zoo/1.0/_ready/NAME",
    ],
)
def test_a_model_outside_the_scope_gets_403_whether_or_not_it_exists(server, line):
    replies = [ask(server, "web", line.replace("NAME", name), json={}) for name in ("payroll", "absent")]
    assert [reply.status_code for reply in replies] == [403, 403]
    assert replies[0].text.replace("payroll", "absent") == replies[1].text
    assert "pay" not in replies[1].text


def test_a_model_is_refused_however_it_is_named(server):
    for sent in ({}, {"headers": {"X-Model": "payroll"}}, {"json": {"model": "payslips"}}):
        reply = ask(server, "web", "POST /predictions/zoo", **sent)
        assert reply.status_code == 403 and "pay" not in reply.text
    assert ask(server, "web", "GET /v2/models/zoo").status_code == 403
    assert ask(server, "web", "GET /models/payroll", "management").status_code == 403
    assert ask(server, "web", "POST /predictions/either", json=[[1, 2]]).json() == [[2, 4]]


@pytest.mark.parametrize(
    ("port", "line"),
    [
        ("inference", "GET /_status"),
        ("inference", "GET /predictions/zoo/1.0/_status"),
        ("inference", "GET /_ui"),
        ("inference", "GET /openapi.json"),
        ("inference", "POST /v2/models/_status/infer"),
        ("management", "GET /models"),
        ("management", "GET /models/zoo?customized=true"),
        ("metrics", "GET /metrics"),
    ],
)
def test_a_key_sees_only_its_own_models(server, port, line):
    assert "payroll" in ask(server, "reader", line, port).text
    text = ask(server, "web", line, port).text
    assert "double" in text and "payroll" not in text and "payslips" not in text


def test_a_key_never_meets_another_models_queue(server):
    gate = server.home / "gate"
    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(ask, server, "reader", "POST /predictions/payroll", data=str(gate))
        try:
            eventually((server.home / "entered").exists)
            assert ask(server, "reader", "POST /predictions/payroll", data=str(gate)).status_code == 429
            for sent in ({}, {"headers": {"X-Model": "payroll"}}, {"json": {"model": "payroll"}}):
                assert ask(server, "web", "POST /predictions/zoo", **sent).status_code == 403
        finally:
            gate.touch()
    assert held.result().text == "passed"


def test_only_a_manager_of_all_models_may_scale(server):
    clients = ["reader", "web", "lead", "ops", "default"]
    replies = [ask(server, one, "PUT /models/zoo?min_worker=1", "management") for one in clients]
    assert [reply.status_code for reply in replies] == [403, 403, 403, 202, 202]
    replies = [ask(server, one, "PUT /models/double/1.0/set-default", "management") for one in clients[:3]]
    assert [reply.status_code for reply in replies] == [403, 403, 200]


def test_grpc_keeps_to_the_scope(server, channel):
    calls = [infer(channel, "web", model) for model in ("double", "payroll", "absent", "zoo")]
    assert [call.code() for call in calls] == [StatusCode.OK, *[StatusCode.PERMISSION_DENIED] * 3]
    assert "payroll" not in infer(channel, "web", "_status").details()
    stub, key = service_pb2_grpc.GRPCInferenceServiceStub(channel), [("authorization", "Bearer key-of-web")]
    assert not stub.ModelReady(service_pb2.ModelReadyRequest(name="payroll"), 30, key).ready
    described = stub.ModelMetadata.future(service_pb2.ModelMetadataRequest(name="payroll"), 30, key)
    assert described.code() == StatusCode.PERMISSION_DENIED


def test_a_client_has_one_rate_for_every_port_and_probes_are_free(server, channel):
    assert ask(server, "slow", "GET /_status").ok
    assert infer(channel, "slow", "double").code() == StatusCode.OK
    reply, call = ask(server, "slow", "GET /_status"), infer(channel, "slow", "double")
    assert (reply.status_code, reply.json()["type"]) == (429, "RateLimited")
    assert call.code() == StatusCode.RESOURCE_EXHAUSTED
    for seconds in (reply.headers["Retry-After"], dict(call.trailing_metadata())["retry-after"]):
        assert 1700 < int(seconds) <= 1800
    assert ask(server, "slow", "GET /ping").ok and ask(server, "web", "GET /_status").ok
    counted = 'client="slow",status="429"} 2.0'
    assert counted in ask(server, "reader", "GET /metrics", "metrics").text
    assert 'client="slow"' not in ask(server, "web", "GET /metrics", "metrics").text


def test_each_message_of_a_stream_counts_towards_the_rate(server, channel):
    sent = MESSAGES["Request"](model_name="named", input={"data": b"x"}).SerializeToString()
    key = [("authorization", "Bearer key-of-streamer")]
    call = channel.stream_stream(f"{SERVICE}/StreamPredictions2")(iter([sent] * 3), 30, key)
    size = len(next(call)) + len(next(call))
    with pytest.raises(grpc.RpcError):
        next(call)
    [request_id] = ids_of(call)
    assert outcome(logged(server, request_id))[-2:] == (429, size)


def test_an_edit_applies_without_a_restart(server):
    file = server.home / "keys.yaml"
    file.write_text(KEYS + "late: {key: key-of-late}\n")
    eventually(lambda: ask(server, "late", "GET /_status").ok, 10)
    file.write_text(KEYS)
    eventually(lambda: ask(server, "late", "GET /_status").status_code == 401, 10)


@pytest.mark.parametrize(
    ("client", "port", "line", "model", "status"),
    [
        ("web", "inference", "POST /predictions/named", "named", 200),
        ("web", "inference", "POST /predictions/count", "count", 200),
        ("web", "inference", "POST /v2/models/payroll/infer", None, 403),
        ("web", "inference", "GET /nowhere", None, 404),
        (None, "inference", "POST /predictions/named", None, 401),
        ("web", "management", "GET /models", None, 200),
        ("web", "metrics", "GET /metrics", None, 200),
    ],
)
def test_an_answer_has_one_id_and_one_line_in_the_access_log(server, client, port, line, model, status):
    own = f'"{port}" {line} {client}\\'
    reply = ask(server, client, f"{line}?token=private", port, {"X-Request-ID": own}, data="3")
    assert reply.raw.headers.getlist("X-Request-ID") == [own]
    found = logged(server, own)
    assert outcome(found) == (client, *line.split(), model, status, len(reply.content))
    assert (
        abs(datetime.strptime(found["time"][:19] + "Z", "%Y-%m-%dT%H:%M:%S%z").timestamp() - time.time())
        < 600
    )
    assert found["seconds"] > 0
    everything = (
        server.access_log.read_text() + server.log() + ask(server, "ops", "GET /metrics", "metrics").text
    )
    assert "key-of-" not in everything and "private" not in server.access_log.read_text()


@pytest.mark.parametrize("sent", ["", "é", "a" * 129])
def test_an_unusable_id_is_replaced(server, sent):
    given = ask(server, "web", "GET /ping", headers={"X-Request-ID": sent}).headers["X-Request-ID"]
    assert len(given) == 36 and logged(server, given)["path"] == "/ping"


def test_a_stream_that_fails_is_logged_with_its_error(server):
    with pytest.raises(requests.RequestException):
        ask(server, "web", "POST /predictions/count", headers={"X-Request-ID": "cut"}, data="-2")
    assert outcome(logged(server, "cut"))[-3:] == ("count", 500, 4)


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"not http\r\n\r\n", 400),
        (b"GET /ping HTTP/1.1\r\nA: " + b"a" * 70_000, 431),
        (b"GET /ping HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nno chunk\r\n", 400),
    ],
    ids=["not HTTP", "long head", "bad chunk"],
)
def test_a_request_that_reaches_no_route_has_an_id_and_a_line(server, sent, status):
    with socket.create_connection(("127.0.0.1", urlsplit(server.inference).port), timeout=30) as connected:
        connected.sendall(sent)
        head = connected.recv(1 << 16).decode().partition("\r\n\r\n")[0].split("\r\n")
    [request_id] = [line.partition(": ")[2] for line in head if line.startswith("x-request-id")]
    assert logged(server, request_id)["status"] == status == int(head[0].split()[1])


def test_a_grpc_call_has_one_id_and_one_line(server, channel):
    path = "/inference.GRPCInferenceService/ModelInfer"
    call = infer(channel, "web", "double", ("x-request-id", "by-grpc"))
    assert ids_of(call) == ["by-grpc"]
    assert outcome(logged(server, "by-grpc")) == (
        "web",
        "gRPC",
        path,
        "double",
        200,
        call.result().ByteSize(),
    )
    [refused] = ids_of(infer(channel, "no-one", "double"))
    assert outcome(logged(server, refused)) == (None, "gRPC", path, None, 401, 0)
    unknown = channel.unary_unary("/no/Method").future(b"", 30)
    assert unknown.code() == StatusCode.UNIMPLEMENTED
    assert logged(server, *ids_of(unknown))["status"] == 501


def test_the_access_log_is_rotated(tmp_path, monkeypatch):
    monkeypatch.setattr(log_files, "_FILE_BYTES", 10)
    for number in range(8):
        with open_access_log(tmp_path) as access_log:
            access_log.record(request_of({"method": "GET", "path": f"/{number}"}), 200, 0)
    kept = {file.name: json.loads(file.read_text())["path"] for file in tmp_path.iterdir()}
    assert kept == {f"access.log.{age}": f"/{8 - age}" for age in range(1, 6)}


def test_the_access_log_may_go_to_the_standard_output(capfd):
    with open_access_log(Path("-")) as access_log:
        for number in range(100):
            access_log.record(request_of({"method": "GET", "path": f"/{number}\n"}), 200, 0)
    paths = [json.loads(line)["path"] for line in capfd.readouterr().out.splitlines()]
    assert paths == [f"/{number}\n" for number in range(100)]
