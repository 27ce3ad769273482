"""The routes and bad input, under both frontends."""

import io
import json
import struct
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import requests
import torch

from tests.support.archives import WARMUP, Archive, failure_of
from tests.support.grpc_client import predictions

ONE = [[1, 1]]
LIMIT = 1 << 20


@pytest.fixture(scope="module")
def server(frontend, tmp_path_factory):
    home = tmp_path_factory.mktemp("routes")
    archive = Archive(home / "archive")
    archive.scaler("double.pt", 2)
    archive.scaler("triple.pt", 3)
    archive.truncated("broken.pt")
    brightest = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    torch.jit.script(brightest).save(str(archive.folder / "colour.pt"))
    archive.classes("""
        class Odd(Model):
            def preprocess(self, request): return request.json()
            def postprocess(self, size): return b"x" * size if size else object()
    """)
    archive.config(f"""
        minWorkers: 1
        maxWorkers: 1
        batchSize: 16
        maxBatchDelay: 100
        loadbay: {{default: double}}
        models:
          double: {{path: double.pt, warmup: {WARMUP}, batch: true}}
          triple: {{path: triple.pt}}
          colour: {{path: colour.pt, task: image-classification}}
          odd: {{class: "mine:Odd"}}
          broken: {{path: broken.pt, required: false}}
    """)
    with frontend.serve(archive.folder, home, properties={"max_response_size": LIMIT}) as running:
        pid = running.wait_until_loaded()["workers"][0]["pid"]
        yield running
        assert [worker["pid"] for worker in running.wait()["workers"]] == [pid]


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def png_claiming(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    rows = zlib.compress(bytes((width // 8 + 1) * height))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def typed(content_type, data):
    return {"data": data, "headers": {"Content-Type": content_type}}


HUGE_NPY = npy(np.zeros((1, 2), "float32")).replace(b"(1, 2), }" + b" " * 12, b"(1000000000000, 2), }")
BAD = [
    ("double", {"json": [[1, 2, 3]]}, 400),
    ("double", typed("application/x-npy", npy(np.array([["a", "b"]]))), 400),
    ("double", typed("application/x-npy", npy(np.array([{}]))), 400),
    ("double", typed("application/x-npy", HUGE_NPY), 400),
    ("double", typed("video/mp4", b"\x00\x01"), 400),
    ("double", typed("application/json", b""), 400),
    ("double", typed("application/json", b"[[1,"), 400),
    ("double", typed("application/json", b"[" * 100_000), 400),
    ("double", typed("text/plain", b"\xff\xfe"), 400),
    ("double", {"files": {"data": ("a", "[" * 987 + "1" + "]" * 987, "application/json")}}, 400),
    ("colour", typed("image/png", png_claiming(20_000, 20_000)), 400),
    ("dubbl%C3%A9", {"json": ONE}, 404),
    ("", {"data": {"model": "a\r\nb"}, "files": {"data": b"[1]"}}, 404),
    ("odd", {"json": 0}, 500),
    ("odd", {"json": LIMIT + 1}, 500),
    ("broken", {"json": ONE}, 503),
]


def test_each_bad_request_fails_alone_in_a_batch_of_good_ones(server):
    good = [("double", {"json": [[n, 1]]}, 200) for n in range(len(BAD))]
    mixed = [call for pair in zip(BAD, good, strict=True) for call in pair]
    with ThreadPoolExecutor(len(mixed)) as pool:
        replies = list(pool.map(lambda call: server.post(call[0], **call[1]), mixed))
    assert [reply.status_code for reply in replies] == [status for _, _, status in mixed]
    assert [reply.json() for reply in replies[1::2]] == [[[2 * n, 2]] for n in range(len(BAD))]
    assert all(
        reply.json()["message"] and reply.json()["code"] == reply.status_code for reply in replies[::2]
    )


def test_responses_at_the_size_limit_may_share_a_batch(server):
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda size: server.post("odd", json=size), [LIMIT] * 3))
    assert [len(reply.content) for reply in replies] == [LIMIT] * 3


@pytest.mark.parametrize("body", ["[[1, 1]]", '{"a": "b=c"}', "x=[[1,1]]"])
@pytest.mark.only_under("torchserve")
def test_curl_without_a_content_type_is_told_which_header_to_add(server, body):
    done = subprocess.run(
        ["curl", "-s", "-d", body, f"{server.base}/double"], capture_output=True, check=True
    )
    assert "-H 'Content-Type: application/json'" in json.loads(done.stdout)["message"]


@pytest.mark.parametrize("path", ["predictions/zoo", "invocations", "v2/models/zoo/infer"])
@pytest.mark.parametrize(
    ("headers", "factor"),
    [({}, 2), ({"X-Model": "triple"}, 3), ({"X-Amzn-SageMaker-Custom-Attributes": "model=triple"}, 3)],
)
def test_routes_without_a_model_in_the_url(server, path, headers, factor):
    reply = requests.post(f"{server.inference}/{path}", json=ONE, headers=headers, timeout=30)
    assert reply.json() == [[factor, factor]]


def test_form_names_its_model_in_a_field(server):
    parts = {"data": ("x.json", json.dumps(ONE), "application/json")}
    assert server.post("", data={"model": "triple"}, files=parts).json() == [[3, 3]]


@pytest.mark.parametrize("names", [("data", "data2"), ("data", "data"), ("file", "file")])
def test_form_with_two_inputs_is_refused(server, names):
    reply = server.post("triple", files=[(name, json.dumps(ONE)) for name in names])
    assert (reply.status_code, "would ignore" in reply.text) == (400, True)


def test_failed_model_is_reported_on_both_ports(server):
    assert failure_of(server.post("broken", json=ONE))["kind"] == "artifact_corrupt"
    assert [server.get(route).status_code for route in ("_ready", "_ready/broken")] == [200, 503]
    [described] = requests.get(f"{server.management}/models/zoo?customized=true", timeout=30).json()
    assert described["customizedMetadata"]["models"]["broken"]["state"] == "failed"


@pytest.mark.only_under("torchserve")
def test_grpc_answers_and_its_lone_failure_is_an_error(server, tmp_path):
    predict = predictions(server, tmp_path)
    assert json.loads(predict(model=b"triple", data=b"[[1, 1]]")) == [[3, 3]]
    with pytest.raises(grpc.RpcError) as raised:
        predict(model=b"broken", data=b"[[1, 1]]")
    assert raised.value.code() == grpc.StatusCode.UNAVAILABLE
    assert "artifact_corrupt" in raised.value.details()
    with pytest.raises(grpc.RpcError, match="BadRequest"):
        predict(data=b"nonsense")
