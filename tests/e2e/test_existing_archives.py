"""`loadbay init` over a model store, against stock TorchServe on the same archive."""

import re
import socket
import subprocess

import pytest
import requests

from tests.support.archives import Archive, eventually, scaler
from tests.support.grpc_client import predictions
from tests.support.handlers import SUBCLASS, mar, reporter
from tests.support.torchserve import serve_archive

METRICS = {"metrics_mode": "prometheus", "model_metrics_auto_detect": "true"}
STREAMER = """
    import pathlib

    class Streamer(Model):
        def preprocess(self, request): return pathlib.Path(request.text)
        def inference(self, inputs): return inputs
        def postprocess(self, gate):
            yield "first\\n"
            while not gate.exists():
                time.sleep(0.01)
            yield "second\\n"
"""


@pytest.fixture(scope="module")
def servers(frontend, tmp_path_factory):
    home = tmp_path_factory.mktemp("existing")
    folder = Archive(home / "team")
    old = reporter(store := folder.folder / "model_store")
    mar(store, "triple", files={"handler.py": SUBCLASS, "m.pt": scaler(3).save}, serialized_file="m.pt")
    subprocess.run(["loadbay", "init", *store.glob("*.mar")], cwd=folder.folder, check=True)
    folder.classes(STREAMER)
    folder.write("apart.py", "from loadbay import *\nclass Apart(Model): pass")
    folder.config(
        (folder.folder / "model-config.yaml").read_text()
        + "  streamer: {class: 'mine:Streamer'}\n  apart: {class: 'apart:Apart', isolate: true}\n"
    )
    with (
        serve_archive(old, home, "reporter", properties=METRICS, wait=False) as stock,
        frontend.serve(folder.folder, home, properties=METRICS) as ours,
    ):
        assert ours.wait_until_loaded()["state"] == "ready"
        eventually(lambda: "WORKER_MODEL_LOADED" in stock.log())
        yield stock, ours


@pytest.mark.parametrize(
    "sent",
    [
        {"json": {"a": [1]}},
        {"data": b"\xff\x00"},
        {"data": "naïve".encode(), "headers": {"Content-Type": "text/plain"}},
        {"data": b"{", "headers": {"Content-Type": "application/json"}},
        {"data": {"a": "1", "b": "2"}},
        {"files": {"data": ("a.json", b"[1]", "application/json"), "more": b"2"}},
        {"data": b"x", "headers": {"X-Ask": "status"}},
        {"data": b"x", "headers": {"X-Ask": "refuse"}},
        {"data": b"x", "headers": {"X-Ask": "stream"}},
    ],
)
def test_the_answer_is_the_one_that_stock_torchserve_gives(servers, sent):
    stock, ours = servers
    before, after = stock.post("", **sent), ours.post("reporter", **sent)
    assert (after.status_code, after.headers.get("X-Own")) == (
        before.status_code,
        before.headers.get("X-Own"),
    )
    if before.ok or before.status_code == 404:
        assert after.text == before.text
        assert after.headers.get("Content-Type") == before.headers.get("Content-Type")
    else:
        assert after.content == before.content


def test_a_handler_that_raises_goes_on_serving(servers):
    replies = [servers[1].post("reporter", data=b"x", headers={"X-Ask": ask}) for ask in ["raise", "plain"]]
    assert [reply.status_code for reply in replies] == [503, 200]
    assert servers[1].post("triple", json=[1, 2]).json() == [3, 6]


def test_explanations_grpc_and_custom_metrics_reach_the_handler(frontend, servers, tmp_path):
    ours = servers[1]
    explained = requests.post(f"{ours.inference}/explanations/zoo/1.0/reporter", data=b"x", timeout=60)
    assert explained.json()["explain"] == "True"
    if frontend.is_torchserve:
        assert b"bytearray(b'x')" in predictions(ours, tmp_path)(model=b"reporter", data=b"x")
    lines = eventually(
        lambda: [
            line
            for line in requests.get(f"{ours.metrics}/metrics", timeout=60).text.splitlines()
            if line.startswith("Asked")
        ]
    )
    host = socket.gethostname()
    assert lines[0].startswith("Asked{")
    assert set(re.findall(r'(\w+)="(.*?)"', lines[0])) == {
        ("ModelName", "reporter"),
        ("Level", "Model"),
        ("Hostname", host),
    }
    assert frontend.is_torchserve or "[METRICS]" not in ours.log()


def test_a_classs_first_part_arrives_before_its_second_is_made(servers, tmp_path):
    with servers[1].post("streamer", data=str(gate := tmp_path / "gate"), stream=True) as reply:
        lines = reply.iter_lines()
        assert next(lines) == b"first"
        gate.touch()
        assert list(lines) == [b"second"]
