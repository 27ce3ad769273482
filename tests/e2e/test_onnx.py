"""ONNX models under both frontends, against plain ONNX Runtime."""

import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer

from tests.support.archives import Archive, entry_of, eventually
from tests.support.onnx_graphs import graph, linear, run, save

pytestmark = pytest.mark.long_under("torchserve")

TEXTS = ["Call me Ishmael.", "It was the best of times, it was the worst of times.", "Bah! Humbug!"]


def shift(by):
    text = "(float[1] x) => (float[1] y) { all = Add(x, w)  y = ReduceMax(all) }"
    return graph(text, w=np.full(1 << 16, by, "float32"))


@pytest.fixture(scope="module")
def folder(frontend, tmp_path_factory):
    """One for each frontend, since a test writes over its files."""
    hub, folder = pytest.importorskip("huggingface_hub"), tmp_path_factory.mktemp("onnx")
    for name in ("onnx/model.onnx", "tokenizer.json"):
        shutil.copy(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", name), folder)
    save(linear(), folder / "parts/net.onnx", "net.data")
    save(shift(1), folder / "shift.onnx", "shift.data")
    Archive(folder).config(f"""
        models:
          embed: {{path: model.onnx, task: text-embedding, tokenizer: tokenizer.json}}
          raw: {{path: model.onnx}}
          apart: {{path: parts/net.onnx, isolate: true}}
          shift: {{path: {folder / "shift.onnx"}}}
    """)
    return folder


@pytest.fixture(scope="module")
def server(frontend, folder, tmp_path_factory):
    with frontend.serve(folder, tmp_path_factory.mktemp("server")) as server:
        server.wait_until_loaded()
        yield server


def test_minilm_answers_as_onnx_runtime_does(server, folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    for text, vector in zip(TEXTS, server.post("embed", json=TEXTS).json(), strict=True):
        ids = np.array([tokenizer.encode(text).ids])
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        [states] = run(folder / "model.onnx", feed)
        answer = server.post("raw", json={name: array.tolist() for name, array in feed.items()})
        np.testing.assert_allclose(answer.json(), states, atol=1e-5)
        mean = states[0].mean(0)
        np.testing.assert_allclose(vector, mean / np.linalg.norm(mean), atol=1e-6)


def test_an_isolated_model_answers_and_refuses(server):
    assert entry_of(server, "apart")["isolated"]
    assert server.post("apart", json=[[1] * 64]).json() == [[3] * 64]
    assert server.post("apart", json=[[1] * 63]).status_code == 400


def test_a_write_over_external_data_replaces_the_model_and_a_short_one_does_not(server, folder, tmp_path):
    (folder / "shift.data").write_bytes(bytes(10))
    eventually(lambda: entry_of(server, "shift")["failures"])
    assert server.post("shift", json=[1]).json() == [2]
    save(shift(5), tmp_path / "shift.onnx", "shift.data")
    shutil.copyfile(tmp_path / "shift.data", folder / "shift.data")
    eventually(lambda: server.post("shift", json=[1]).json() == [6])
