"""An ONNX model's string inputs and outputs, in each form that can hold texts."""

import numpy as np
import pytest
import tritonclient.http as triton

from loadbay import Request
from loadbay.api.envelopes import Tensors
from loadbay.config import ModelSpec
from loadbay.models.tasks.formats.oip import JSON_LENGTH
from loadbay.testing import Client
from tests.support import onnx_graphs

TEXTS = [["café"], [""]]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strings")
    graphs = {
        "lone": "(string[n, 1] words) => (string[n, 1] same) { same = Identity(words) }",
        "mixed": "(string[n, 1] words, float[n] x) => (string[n, 1] same, float[n] minus)"
        "{ same = Identity(words)  minus = Neg(x) }",
    }
    for name, text in graphs.items():
        onnx_graphs.save(onnx_graphs.graph(text), folder / f"{name}.onnx")
    with Client(folder) as client:
        yield client


def test_texts_come_as_nested_lists(client):
    assert client.post("lone", json=TEXTS).json() == TEXTS
    for body in ({"x": [1, 2], "words": TEXTS}, [TEXTS, [1, 2]]):
        assert client.post("mixed", json=body).json() == {"same": TEXTS, "minus": [-1, -2]}


@pytest.mark.parametrize("as_bytes", [False, True])
def test_texts_come_from_tritons_client(client, as_bytes):
    words = triton.InferInput("words", [2, 1], "BYTES").set_data_from_numpy(np.array(TEXTS, object), as_bytes)
    x = triton.InferInput("x", [2], "FP32").set_data_from_numpy(np.float32([1, 2]), as_bytes)
    for name, inputs in [("lone", [words]), ("mixed", [x, words])]:
        body, length = triton.InferenceServerClient.generate_request_body(inputs)
        reply = client.post(name, body, headers={JSON_LENGTH: str(length)} if length else {})
        assert reply.status_code == 200, reply.text
        result = triton.InferenceServerClient.parse_response_body(
            reply.content, header_length=int(reply.headers.get(JSON_LENGTH, len(reply.content)))
        )
        assert result.as_numpy("same").tolist() == TEXTS
    assert result.as_numpy("minus").tolist() == [-1, -2]


def test_texts_come_in_base64_over_grpc(client):
    words = {"name": "words", "shape": [2, 1], "datatype": "BYTES", "data": ["Y2Fmw6k=", ""]}
    [request] = Tensors(Request(), {"inputs": [words]}, None).requests(ModelSpec().placed("lone", None, None))
    assert client.post("lone", request.body).json()["outputs"][0]["data"] == ["café", ""]


@pytest.mark.parametrize(
    "body",
    [
        [[1]],
        [["a", "b"]],
        [["a"], [None]],
        {"inputs": [{"name": "words", "shape": [1, 1], "datatype": "FP32", "data": [1]}]},
    ],
)
def test_anything_else_for_a_string_input_is_refused(client, body):
    assert client.post("lone", json=body).status_code == 400
