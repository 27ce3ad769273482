"""Real clients, against one TorchServe that has token authorisation on."""

import json
import socket
from contextlib import closing

import grpc
import numpy as np
import openai
import psutil
import pytest
import requests
import torch
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype
from typer.testing import CliRunner

from loadbay.cli import app
from tests.support.archives import Archive
from tests.support.grpc_client import predictions
from tests.support.llms import tiny
from tests.support.reference import greedy
from tests.support.torchserve import serve

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    archive = Archive(tmp_path_factory.mktemp("clients") / "zoo")
    archive.scaler("scorer.pt")
    pair = torch.jit.trace(lambda a, b: (a + 1, b.t()), (torch.ones(1), torch.ones(2, 2)))
    pair.save(str(archive.folder / "pair.pt"))
    tiny(archive.folder / "chat")
    archive.config("""
        minWorkers: 1
        maxWorkers: 1
        parallelType: tp
        torchrun: {nproc-per-node: 1}
        models:
          scorer: {path: scorer.pt}
          pair: {path: pair.pt}
          chat: {path: chat, task: text-generation, dtype: float32}
    """)
    return archive


@pytest.fixture(scope="module")
def server(archive):
    """Started where each variable that could move a port names another of this host's loopback addresses."""
    with socket.create_server(("127.0.0.2", 0)) as free:
        elsewhere = f"http://127.0.0.2:{free.getsockname()[1]}"
    env = {
        "TS_CONFIG_FILE": str(archive.write("../other.properties", f"inference_address={elsewhere}")),
        **dict.fromkeys(["ENABLE_ENVVARS_CONFIG", "TS_ENABLE_ENVVARS_CONFIG"], "true"),
        **{f"TS_{api}_ADDRESS": elsewhere for api in ("INFERENCE", "MANAGEMENT", "METRICS")},
        **{f"TS_GRPC_{api}_ADDRESS": "127.0.0.2" for api in ("INFERENCE", "MANAGEMENT")},
    }
    with serve(archive.folder, archive.folder.parent, env=env, token_auth=True) as server:
        assert server.wait_until_loaded()["state"] == "ready"
        yield server


@pytest.fixture
def oip(server):
    with closing(triton.InferenceServerClient(server.inference.removeprefix("http://"))) as client:
        yield client


def tensor(name, array, binary=True):
    given = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array, binary_data=binary)


def status(*words, **env):
    return CliRunner().invoke(app, ["status", *map(str, words)], env=env)


def test_nothing_listens_beyond_loopback_whatever_the_environment_says(server):
    sockets = [one for process in server.processes() for one in process.net_connections()]
    listening = [one.laddr for one in sockets if one.status == psutil.CONN_LISTEN]
    assert {address.port for address in listening} >= set(server.ports[:5])
    assert {address.ip.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}


def test_requests_needs_the_key_on_every_route(server):
    key = server.authorization()
    assert server.post("scorer", json=[[1, 2]], headers=key).json() == [[2, 4]]
    assert server.post("scorer", files={"data": b"[[1, 2]]"}, headers=key).json() == [[2, 4]]
    for route in ("_status", "_ready", "v1/models"):
        assert server.get(route, headers=key).status_code == 200
        for headers in ({}, server.authorization("management")):
            refused = server.get(route, headers=headers)
            assert (refused.status_code, refused.json()["type"]) == (400, "InvalidKeyException")
    assert requests.get(f"{server.metrics}/metrics", timeout=60).status_code == 200
    assert server.key() not in server.log()


def test_openai_takes_the_inference_key(server, archive):
    client = openai.OpenAI(base_url=f"{server.base}/v1", api_key=server.key(), max_retries=0)
    asked = {"model": "chat", "messages": CHAT, "temperature": 0, "max_tokens": 6}
    wanted = greedy(archive.folder / "chat", "user: Hi<|end|>assistant: ", 6)

    assert client.chat.completions.create(**asked).choices[0].message.content == wanted
    chunks = client.chat.completions.create(**asked, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted
    with pytest.raises(openai.BadRequestError, match="Token Authorization failed"):
        client.with_options(api_key="wrong").models.list()


def test_grpc_takes_the_key_as_metadata(server, tmp_path):
    predict = predictions(server, tmp_path)
    key = [("authorization", f"Bearer {server.key()}")]
    assert json.loads(predict(key, model=b"scorer", data=b"[[1, 2]]")) == [[2, 4]]
    with pytest.raises(grpc.RpcError) as refused:
        predict(model=b"scorer", data=b"[[1, 2]]")
    assert refused.value.code() == grpc.StatusCode.PERMISSION_DENIED


@pytest.mark.parametrize("binary", [(True, True), (True, False), (False, True), (False, False)])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_tritons_client_sends_and_gets_each_tensor_as_json_or_bytes(server, oip, binary, dtype):
    a, b = np.array([5], dtype), np.arange(6, dtype=dtype).reshape(2, 3)
    inputs = [tensor("a", a, binary[0]), tensor("b", b, binary[1])]
    headers = {**server.authorization(), "X-Model": "pair"}
    chosen = [triton.InferRequestedOutput(f"output_{n}", form) for n, form in enumerate(binary)]
    for outputs, forms in ((chosen, binary), (None, (True, True))):
        result = oip.infer("zoo", inputs, outputs=outputs, headers=headers)
        np.testing.assert_array_equal(result.as_numpy("output_0"), a + 1, strict=True)
        np.testing.assert_array_equal(result.as_numpy("output_1"), b.T, strict=True)
        assert tuple("data" not in one for one in result.get_response()["outputs"]) == forms


def test_tritons_client_gets_our_errors_and_no_other_route(server, oip):
    given, key = [tensor("x", np.float32([[1, 2]]))], server.authorization()
    scorer = {**key, "X-Model": "scorer"}
    assert not oip.is_model_ready("zoo", headers=key)
    assert not oip.is_server_live(headers=key)
    for call, error in (
        (lambda: oip.infer("zoo", given), r"(?s)\[400\].*InvalidKeyException"),
        (lambda: oip.infer("zoo", given, headers={**key, "X-Model": "x"}), r"(?s)\[404\].*no model `x`"),
        (lambda: oip.infer("zoo", given, model_version="1.0", headers=scorer), r"\[404\]"),
        (lambda: oip.infer("zoo", given, headers=scorer, request_compression_algorithm="gzip"), r"\[400\]"),
        (lambda: oip.get_model_metadata("zoo", headers=key), r"\[404\]"),
    ):
        with pytest.raises(InferenceServerException, match=error):
            call()


def test_status_takes_the_key_or_its_file_and_prints_neither(server, monkeypatch):
    monkeypatch.setattr("loadbay.cli.status.Ports.starting_at", lambda _: server.ports)
    runs = [
        status(server.base, "--key", server.key()),
        status(server.base, "--key", server.key_file, "--json"),
        status(server.base, LOADBAY_KEY=server.key()),
        status(LOADBAY_KEY=str(server.key_file)),
        status("--local", LOADBAY_STATE_DIR=str(server.state_dir)),
    ]
    assert [(run.exit_code, "scorer" in run.output) for run in runs] == [(0, True)] * len(runs)
    refusals = {
        "needs a key": status(server.base, "--wait"),
        "wrong or has expired": status(server.base, "--key", server.key("management")),
        "takes the management key too": status("--key", server.key()),
    }
    for reason, run in refusals.items():
        assert (run.exit_code, reason in run.output) == (1, True), run.output
    printed = "".join(run.output for run in (*runs, *refusals.values()))
    assert [api for api in ("inference", "management", "API") if server.key(api) in printed] == []


def test_a_renewed_key_is_read_from_the_file(server):
    old = server.key()
    renewal = f"{server.management}/token?type=inference"
    assert requests.get(renewal, headers=server.authorization("API"), timeout=60).ok
    assert [status(server.base, "--key", key).exit_code for key in (old, server.key_file)] == [1, 0]
