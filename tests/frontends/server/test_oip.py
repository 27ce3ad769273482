"""The Open Inference Protocol over HTTP, with Triton's client."""

import json
from base64 import b64encode

import numpy as np
import pytest
import requests
import tritonclient.http as triton
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, serialize_byte_tensor

from loadbay.model import BadRequest
from loadbay.models.tasks.oip_bytes import JSON_LENGTH, pack, unpack
from tests.support.own_server import serve_own
from tests.support.protocol_zoo import build, png

KEY = {"Authorization": "Bearer secret"}  # Triton's `infer` needs a copy, since it adds to its headers.
BYTES_OUTPUT = [{"name": "output", "datatype": "BYTES", "shape": [-1]}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("oip")
    with serve_own(build(home / "zoo"), home, key="secret") as server:
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.inference.removeprefix("http://")) as client:
        yield client


def tensor(name, array, binary=True):
    given = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array, binary)


def elements(*values):
    return np.array(values, object)


def texts(*values, name="data", **changes):
    return {
        "inputs": [{"name": name, "datatype": "BYTES", "shape": [len(values)], "data": values, **changes}]
    }


def post(server, path, headers=None, **options):
    return requests.post(f"{server.inference}/v2/models/{path}", headers=KEY | (headers or {}), **options)


def test_health_and_readiness_need_no_key(client):
    assert client.is_server_live() and client.is_server_ready()
    ready = [("double", ""), ("double", "1.0"), ("old", "1.0"), ("either", ""), ("zoo", ""), ("zoo", "1.0")]
    unready = [("broken", ""), ("nope", ""), ("double", "2"), ("old", "2"), ("zoo", "2"), ("_status", "")]
    assert [one for one in ready + unready if client.is_model_ready(*one)] == ready
    assert not client.is_model_ready("zoo", headers={"X-Model": "broken"})


@pytest.mark.parametrize(
    "path",
    [
        *("v2/models/broken/ready", "v2/models/doubel/ready", "v2/models/gate/versions/9/ready"),
        *("v2/models/gate/infer/ready", "v2/models/_status/ready", "v2/health/infer", "_ready/broken"),
        *("predictions/old/1.0/_ready", "predictions/zoo/1.0/_ready/doubel", "predictions/zoo/9/_ready"),
    ],
)
def test_a_probe_without_a_key_learns_only_a_status(server, path):
    reply = requests.get(f"{server.inference}/{path}", data="a body", timeout=10)
    assert reply.status_code in (404, 503)
    assert set(reply.json().values()) == {
        reply.status_code,
        "NotReady",
        "Not ready. With a key, the answer says why.",
    }


def test_metadata_names_the_inputs_and_outputs(client):
    assert client.get_server_metadata(KEY)["extensions"] == ["binary_tensor_data"]
    assert client.get_model_metadata("pair", headers=KEY) == {
        "name": "pair",
        "versions": ["1.0"],
        "platform": "torchscript",
        "inputs": [
            {"name": "values", "datatype": "FP32", "shape": [-1, 3]},
            {"name": "times", "datatype": "INT64", "shape": [-1]},
        ],
        "outputs": [
            {"name": "scaled", "datatype": "FP32", "shape": [-1, 3]},
            {"name": "next", "datatype": "INT64", "shape": [-1]},
        ],
    }
    for model, name in {"mood": "text", "colour": "data", "shout": "data"}.items():
        found = client.get_model_metadata(model, "1.0", KEY)
        assert found["inputs"] == [{"name": name, "datatype": "BYTES", "shape": [-1]}]
        assert found["outputs"] == BYTES_OUTPUT
    for model, headers in [("either", KEY), ("zoo", KEY | {"X-Model": "double"})]:
        found = client.get_model_metadata(model, headers=headers)
        assert found["outputs"] == [{"name": "output_0", "datatype": "FP32", "shape": [-1, 2]}]
    assert client.get_model_metadata("same", headers=KEY)["inputs"] == []


def test_an_onnx_model_has_its_files_names(archive):
    from tests.support import onnx_graphs

    onnx_graphs.save(onnx_graphs.linear(), archive.folder / "linear.onnx")
    archive.config("models: {linear: {path: linear.onnx}}")
    assert archive.client().get("_status").json()["models"]["linear"]["signature"] == {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 64]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, 64]}],
    }


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize(("model", "version"), [("pair", ""), ("pair", "1.0"), ("zoo", ""), ("zoo", "1.0")])
def test_tensors_go_in_and_out(client, model, version, binary):
    inputs = [tensor("times", np.int64([2, 3]), binary), tensor("values", np.ones((2, 3), "f"), binary)]
    outputs = [triton.InferRequestedOutput("scaled", binary)]
    headers = KEY | ({"X-Model": "pair"} if model == "zoo" else {})
    result = client.infer(model, inputs, version, outputs, request_id="7", headers=headers)
    assert result.as_numpy("scaled").tolist() == [[2] * 3, [3] * 3]
    assert (result.as_numpy("next"), result.get_response()["id"]) == (None, "7")


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("model", ["mood", "zoo"])
def test_each_text_gets_the_answer_of_a_plain_request(server, client, model, binary):
    given = tensor("text", elements(["good"], ["bad bad"]), binary)
    result = client.infer(model, [given], headers=KEY | {"X-Model": "mood"})
    plain = [server.post("mood", json=one, headers=KEY).json() for one in ("good", "bad bad")]
    assert [json.loads(one) for one in result.as_numpy("output")] == plain
    assert plain[0] != plain[1]


def test_images_go_as_bytes_or_in_base64(server, client):
    plain = server.post("colour", data=png("blue"), headers=KEY).json()
    for sent in tensor("data", elements(png("blue"))), tensor("x", elements(b64encode(png("blue"))), False):
        assert json.loads(client.infer("colour", [sent], headers={**KEY}).as_numpy("output")[0]) == plain


def test_a_class_takes_and_gives_any_bytes(server, client):
    result = client.infer("shout", [tensor("data", elements(b"hi", b"\xff\x00\x01"))], headers={**KEY})
    assert result.as_numpy("output").tolist() == [b"HI", b"\x01\x00\xff"]
    nested = post(server, "shout/infer", json=texts(["a"], ["b"], shape=[2, 1])).json()
    assert nested["outputs"][0]["data"] == ["A", "B"]


def test_a_handler_and_a_class_under_the_archives_name_read_the_json_themselves(server):
    sent = texts("hi")
    reply = post(server, "zoo/infer", {"X-Model": "echo"}, json=sent)
    assert json.loads(reply.json()["body"]) == json.loads(json.dumps(sent))
    for action in ("infer", "explain"):
        assert "'data': ['hi']" in post(server, f"old/{action}", json=sent).json()["got"]
    assert post(server, "zoo/infer", {"X-Model": "double"}, json=[[1, 2]]).json() == [[2, 4]]


FLOATS = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]}


@pytest.mark.parametrize(
    ("path", "sent", "status", "words"),
    [
        ("nope/infer", {}, 404, "no model `nope`"),
        ("_status/infer", {}, 404, "no model `_status`"),
        ("double/versions/2/infer", FLOATS, 404, "double/2"),
        ("broken/infer", FLOATS, 503, "broken"),
        ("double/explain", FLOATS, 400, "no explanations"),
        ("double/ready", {}, 405, "only GET"),
        ("echo/infer", {"inputs": []}, 400, "each input has"),
        ("mood/infer", FLOATS, 400, "as `BYTES`"),
        ("mood/infer", texts("a", shape=[2]), 400, "another number"),
        ("mood/infer", texts("a", shape=[9999]), 400, "at most 1,024"),
        ("mood/infer", texts("a", shape=None), 400, "list of sizes"),
        ("mood/infer", texts("a") | {"parameters": {"top_k": 1}}, 400, "ignore `top_k`"),
        ("echo/infer", FLOATS | {"outputs": [{"name": "y"}]}, 400, "output, not y"),
        ("shout/infer", texts("refuse"), 422, "Not that."),
    ],
)
def test_an_error_has_the_protocols_field(server, path, sent, status, words):
    reply = post(server, path, json=sent)
    assert (reply.status_code, words in reply.json()["error"]) == (status, True), reply.text
    assert status == 422 or reply.json()["message"] == reply.json()["error"]


@pytest.mark.parametrize(
    ("size", "binary"), [(5, b"\2\0\0\0a"), (9, b"\1\0\0\0a"), (4, b"\0\0\0\0a"), ("5", b"")]
)
def test_bytes_that_do_not_add_up_are_refused(server, size, binary):
    head = json.dumps(texts(shape=[1], parameters={"binary_data_size": size})).encode()
    assert post(server, "shout/infer", {JSON_LENGTH: str(len(head))}, data=head + binary).status_code == 400


def test_tritons_client_raises_with_the_message(client):
    for model, headers, words in [("double", {}, "Send a valid key"), ("broken", KEY, "broken: ")]:
        with pytest.raises(InferenceServerException) as raised:
            client.get_model_metadata(model, headers=headers)
        assert raised.value.message().startswith(words)


def test_kserve_v1_tells_whether_a_model_is_ready(server):
    def ask(name):
        reply = requests.get(f"{server.inference}/v1/models/{name}", headers=KEY)
        return reply.status_code, reply.json().get("ready")

    assert list(map(ask, ["double", "zoo", "broken", "nope"])) == [
        (200, True),
        (200, True),
        (503, False),
        (404, None),
    ]


@given(st.lists(st.binary(max_size=9), min_size=1, max_size=5), st.binary(max_size=12))
def test_bytes_are_packed_as_triton_packs_them(values, noise):
    packed = pack("BYTES", values)
    assert packed == serialize_byte_tensor(elements(*values)).item()
    assert unpack("BYTES", packed) == values
    try:
        assert pack("BYTES", unpack("BYTES", noise)) == noise
    except BadRequest:
        assert noise


@pytest.mark.long
def test_a_language_model_answers_in_every_protocol(archive, tmp_path):
    import openai
    import tritonclient.grpc

    from tests.support import llms
    from tests.support.grpc_client import GrpcClient

    llms.tiny(archive.folder / "chat")
    archive.config("models: {chat: {path: chat, task: text-generation, max_new_tokens: 40}}")
    with serve_own(archive.folder, tmp_path) as server:
        server.grpc = server.address("gRPC")
        plain, prompt = server.post("chat", json="Hello").content, elements(b"Hello")
        with triton.InferenceServerClient(server.inference.removeprefix("http://")) as client:
            assert client.infer("chat", [tensor("data", prompt)]).as_numpy("output").tolist() == [plain]
        with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
            given = tritonclient.grpc.InferInput("text", [1], "BYTES").set_data_from_numpy(prompt)
            assert client.infer("chat", [given]).as_numpy("output").tolist() == [plain]
        parts = list(GrpcClient(server, tmp_path, "chat").stream(data=b"Hello"))
        assert (b"".join(parts), len(parts) > 1) == (plain, True)
        card = openai.OpenAI(base_url=f"{server.inference}/v1", api_key="none").models.retrieve("chat")
        assert (card.id, card.ready) == ("chat", True)
        assert "/v1/chat/completions" in requests.get(f"{server.inference}/openapi.json").json()["paths"]
