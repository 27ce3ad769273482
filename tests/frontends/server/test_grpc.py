"""The gRPC port, with Triton's client and with stubs from TorchServe's own .proto files."""

import json
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import grpc
import numpy as np
import psutil
import pytest
import requests
import torch
import tritonclient.grpc as triton
from grpc import StatusCode
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype

from tests.support.archives import eventually
from tests.support.grpc_client import GrpcClient, floats, infer, read_bytes, texts, tritons_stub
from tests.support.own_server import serve_own
from tests.support.protocol_zoo import build, png


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("grpc")


@pytest.fixture(scope="module")
def server(home):
    zoo = build(home / "zoo", head="loadbay: {grpc_streams: true}")
    with serve_own(zoo, home, "--max-size", "1") as server:
        server.grpc = server.address("gRPC")
        yield server


@pytest.fixture(scope="module")
def client(server):
    with triton.InferenceServerClient(server.grpc) as client:
        yield client


@pytest.fixture(scope="module")
def stub(server):
    with grpc.insecure_channel(server.grpc) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


@pytest.fixture(scope="module")
def torchserves(server, home):
    return GrpcClient(server, home / "protos")


def tensor(name, array):
    return triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
        array
    )


def request(model, *inputs, **more):
    return service_pb2.ModelInferRequest(model_name=model, inputs=inputs, **more)


def error_of(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **options)
    return raised.value.code(), raised.value.details()


def test_health_and_metadata_are_those_of_http(server, client):
    assert client.is_server_live() and client.is_server_ready()
    assert [name for name in ("double", "zoo", "broken", "nope") if client.is_model_ready(name)] == [
        "double",
        "zoo",
    ]
    assert client.get_server_metadata(as_json=True) == requests.get(f"{server.inference}/v2").json()
    found = client.get_model_metadata("pair")
    described = [
        {"name": one.name, "datatype": one.datatype, "shape": list(one.shape)} for one in found.inputs
    ]
    assert described == requests.get(f"{server.inference}/v2/models/pair").json()["inputs"]
    with tritons_stub(server) as renamed:
        assert renamed.ModelMetadata(service_pb2.ModelMetadataRequest(name="pair")) == found


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int16", "int32", "int64", "f2", "f4", "f8"])
def test_raw_contents_of_each_type_come_back_as_they_went(client, dtype):
    array = np.array([[1, 0, 100], [3, 2, 1]], dtype)
    result = client.infer("same", [tensor("x", array)], request_id="7")
    assert (result.as_numpy("output_0").dtype, result.as_numpy("output_0").tolist()) == (
        array.dtype,
        array.tolist(),
    )
    assert (result.get_response().id, result.get_response().model_name) == ("7", "same")


def test_bfloat16_is_raw(stub):
    raw = torch.tensor([1.5, -3], dtype=torch.bfloat16).view(torch.uint8).numpy().tobytes()
    reply = stub.ModelInfer(
        request("same", {"name": "x", "datatype": "BF16", "shape": [2]}, raw_input_contents=[raw])
    )
    assert (reply.outputs[0].datatype, reply.raw_output_contents) == ("BF16", [raw])


@pytest.mark.parametrize(
    ("datatype", "field", "values"),
    [
        ("BOOL", "bool_contents", [True, False]),
        ("INT8", "int_contents", [-128, 127]),
        ("UINT8", "uint_contents", [0, 255]),
        ("INT64", "int64_contents", [2**63 - 1, -1]),
        ("FP32", "fp32_contents", [float(np.float32(0.1)), 2]),
        ("FP32", "fp32_contents", [float("inf"), 2]),
        ("FP64", "fp64_contents", [0.1, 1e300]),
    ],
)
def test_typed_contents_are_answered_in_kind(stub, datatype, field, values):
    given = {"name": "x", "datatype": datatype, "shape": [2], "contents": {field: values}}
    [output] = stub.ModelInfer(request("same", given)).outputs
    assert (output.datatype, list(getattr(output.contents, field))) == (datatype, values)


def test_bytes_carry_texts_and_files(server, client, stub):
    def outputs(model, name, *values):
        return client.infer(model, [tensor(name, np.array(values, object))]).as_numpy("output").tolist()

    assert outputs("mood", "text", b"good") == [server.post("mood", json="good").content]
    assert outputs("colour", "data", png("red")) == [server.post("colour", data=png("red")).content]
    for values, wanted in [([b"hi"], [b"HI"]), ([b"hi", b"\xff\x01"], [b"HI", b"\x01\xff"])]:
        assert outputs("shout", "data", *values) == wanted
        reply, call = stub.ModelInfer.with_call(request("shout", texts("data", *values)))
        assert reply.outputs[0].contents.bytes_contents == wanted
        assert dict(call.trailing_metadata())["x-model"] == "shout"


def test_a_handler_gets_typed_contents_as_json(stub):
    name, [answer] = read_bytes(stub.ModelInfer(request("old", floats(1, 2))))
    assert (name, "'data': [1.0, 2.0]" in answer["got"]) == ("output", True)


def test_torchserves_package_keeps_its_form(server):
    reply = infer(server, "double", floats(1, 2))
    assert (reply.id, reply.model_name, reply.outputs[0].contents.fp32_contents) == ("7", "double", [2, 4])
    assert read_bytes(infer(server, "shout", texts("data", b"hi"))) == ("output", ["HI"])
    assert error_of(infer, server, "nope", floats(1, 2))[0] == StatusCode.NOT_FOUND


@pytest.mark.parametrize(
    ("sent", "code", "words"),
    [
        (request("nope", floats(1, 2)), StatusCode.NOT_FOUND, "no model `nope`"),
        (request("v1/models", floats(1, 2)), StatusCode.NOT_FOUND, "no model"),
        (request("double", floats(1, 2), model_version="2"), StatusCode.NOT_FOUND, "double/2"),
        (request("broken", floats(1, 2)), StatusCode.UNAVAILABLE, "ModelLoadFailure"),
        (request("double"), StatusCode.INVALID_ARGUMENT, "from 1 to"),
        (request("double", floats(1, 2, 3)), StatusCode.INVALID_ARGUMENT, "rejected"),
        (
            request("double", floats(1, 2) | {"datatype": "INT32"}),
            StatusCode.INVALID_ARGUMENT,
            "int_contents",
        ),
        (request("double", floats(1), raw_input_contents=[b""]), StatusCode.INVALID_ARGUMENT, "one item"),
        (
            request("double", floats(1, 2), parameters={"a": {"bool_param": False}}),
            StatusCode.INVALID_ARGUMENT,
            "`a`",
        ),
        (request("shout", texts("data", b"refuse")), StatusCode.INVALID_ARGUMENT, "Not that."),
        (request("shout", texts("data", b"refuse at length")), StatusCode.INVALID_ARGUMENT, "\N{SNOWMAN}"),
        (request("count", texts("data", b"-1")), StatusCode.INTERNAL, "InferenceFailure"),
        (request("shout", texts("data", bytes(2 << 20))), StatusCode.RESOURCE_EXHAUSTED, ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_is_a_status(stub, sent, code, words):
    found, details = error_of(stub.ModelInfer, sent)
    assert (found, words in details) == (code, True), details


def test_a_message_of_another_kind_is_refused(server):
    with grpc.insecure_channel(server.grpc) as channel:
        call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        assert error_of(call, b"\xff\xff")[0] == StatusCode.INVALID_ARGUMENT


def test_predictions_name_a_model_by_a_field_or_by_its_own_name(server, torchserves, home):
    assert b'"Healthy"' in torchserves.ping()
    assert json.loads(torchserves.predict(model=b"double", data=b"[[1, 2]]")) == [[2, 4]]
    assert json.loads(GrpcClient(server, home / "protos", "old").predict(data=b"x")) == {"got": "x"}
    assert torchserves.predict(model=b"count", data=b"3") == b"0;1;2;"
    code, details = error_of(torchserves.predict, model=b"broken", data=b"1")
    assert (code, json.loads(details)["failures"][0]["kind"]) == (StatusCode.UNAVAILABLE, "artifact_corrupt")


def test_a_stream_has_a_message_for_each_part(torchserves):
    parts = [b"0;", b"1;", b"2;"]
    assert list(torchserves.stream(model=b"count", data=b"3")) == parts
    assert list(torchserves.stream(model=b"count", data=b"3", stream=b"false")) == [b"0;1;2;"]
    assert list(torchserves.sequence(stays_open=False, model=b"count", data=b"3")) == parts
    assert json.loads(next(torchserves.stream(model=b"echo", data=b"x", stream=b"true")))["files"] == ["data"]
    failing = torchserves.stream(model=b"count", data=b"-1")
    assert (next(failing), error_of(next, failing)[0]) == (b"0;", StatusCode.INTERNAL)


def test_a_call_that_waits_past_its_deadline_never_runs(server, torchserves, home):
    def queued():
        return server.get("_status").json()["models"]["gate"]["queued"]

    with ThreadPoolExecutor() as pool:
        held = pool.submit(torchserves.predict, model=b"gate", data=bytes(home / "open"))
        eventually((home / "entered").exists)
        late = error_of(torchserves.predict, seconds=0.3, model=b"gate", data=bytes(home))
        eventually(lambda: queued() == 1)
        server.post("double", json=[[1, 2]])  # The worker has then read the cancellation too.
        (home / "open").touch()
        assert (late[0], held.result()) == (StatusCode.DEADLINE_EXCEEDED, b"passed")
    assert torchserves.predict(model=b"gate", data=b"/") == b"passed"
    assert (home / "entered").read_text().split() == [str(home / "open"), "/"]


def test_the_frontend_has_no_torch_and_has_printed_nothing_of_grpcs(server):
    libraries = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert ("cygrpc" in libraries, "libtorch" in libraries, "numpy" in libraries) == (True, False, False)
    assert "the frontend failed" not in server.log() and "grpc." not in server.log()


def test_a_port_that_is_taken_is_refused(server, home):
    port = server.grpc.rpartition(":")[2]
    flags = ["--port", "0", "--grpc-port", port, "--logs", str(home / "second")]
    result = subprocess.run(
        ["loadbay", "serve", home / "zoo", *flags], capture_output=True, text=True, timeout=30
    )
    assert (result.returncode, f"Port {port} cannot be used" in result.stderr) == (1, True)
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        other.bind(("127.0.0.1", int(port)))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_keys_and_tls_a_new_worker_and_the_stop(tmp_path):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    zoo, bearer = build(tmp_path / "zoo", "echo", "gate"), [("authorization", "Bearer secret")]
    with (
        serve_own(zoo, tmp_path, "--tls-cert", certificate, "--tls-key", key, key="secret") as server,
        grpc.secure_channel(
            server.address("gRPC"), grpc.ssl_channel_credentials(certificate.read_bytes())
        ) as channel,
    ):
        stub, echo = service_pb2_grpc.GRPCInferenceServiceStub(channel), request("echo", texts("data", b"x"))
        assert stub.ModelReady(service_pb2.ModelReadyRequest(name="echo")).ready
        for call, sent in [(stub.ModelInfer, echo), (stub.ModelMetadata, service_pb2.ModelMetadataRequest())]:
            for metadata in [], [("authorization", "Bearer wrong")]:
                assert error_of(call, sent, metadata=metadata)[0] == StatusCode.UNAUTHENTICATED
        [seen] = read_bytes(stub.ModelInfer(echo, metadata=bearer))[1]
        assert seen["headers"]["authorization"] == "Client default"

        printed = server.output()
        psutil.Process(server.process.pid).children()[0].kill()
        eventually(lambda: "starts again" in server.log())
        sent = request("gate", texts("data", bytes(tmp_path / "open")))
        held = stub.ModelInfer.future(sent, metadata=bearer)
        eventually((tmp_path / "entered").exists)
        assert server.output() == printed

        path = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/StreamPredictions2"
        requests_ = SimpleQueue()
        requests_.put(b"\n\x04echo")
        silent = channel.stream_stream(path)(iter(requests_.get, None), metadata=bearer)
        next(silent)
        server.process.terminate()
        assert error_of(next, silent)[0] == StatusCode.UNAVAILABLE
        requests_.put(None)
        (tmp_path / "open").touch()
        assert held.result().outputs[0].contents.bytes_contents == [b"passed"]
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.output() + server.log()
