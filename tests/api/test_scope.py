"""A call reaches only the models that its key may use, however it names one."""

from dataclasses import replace

import pytest

from loadbay.testing import Client, _call
from tests.support.archives import Archive
from tests.support.handlers import mar

ONE = [[1, 1]]
ALLOWED = frozenset({"mine", "alias", "old", "gone"})


@pytest.fixture(scope="module")
def send(tmp_path_factory):
    archive = Archive(tmp_path_factory.mktemp("scope"))
    archive.scaler("double.pt")
    for version in ("1.0", "2.0"):
        files = {"handler.py": "def handle(rows, context): return rows and [1]"}
        mar(archive.folder / version, "old", files=files, version=version)
    archive.config("""
        loadbay: {default: hidden}
        models:
          mine: {path: double.pt}
          hidden: {path: double.pt}
          hidden-embedder: {path: absent, task: text-embedding, required: false}
          hidden-llm: {path: ./absent, task: text-generation, required: false}
          hidden-ear: {path: ./absent, task: automatic-speech-recognition, required: false}
          alias: {split: {hidden: 1}}
          old: {path: 1.0/old.mar, load: lazy}
          hidden-old: {path: 2.0/old.mar, load: lazy}
    """)
    with Client(archive.folder) as client:
        yield lambda **parts: client._send([replace(_call(**parts), allowed_models=ALLOWED)])[0]


@pytest.mark.parametrize(
    ("status", "parts"),
    [
        (403, {"route": "hidden", "json": ONE}),
        (403, {"route": "hiden", "json": ONE}),
        (403, {"json": ONE}),
        (403, {"json": ONE, "headers": {"X-Model": "hidden"}}),
        (403, {"json": ONE, "headers": {"X-Amzn-SageMaker-Custom-Attributes": "model=hidden"}}),
        (403, {"data": {"model": "hidden"}, "files": {"data": "[[1, 1]]"}}),
        (403, {"json": {"model": "hidden", "inputs": ONE}}),
        (403, {"route": "old/2.0", "json": ONE}),
        (403, {"route": "v1/embeddings", "json": {"model": "hidden-embedder", "input": "a"}}),
        (403, {"route": "v1/embeddings", "json": {"input": "a"}}),
        (403, {"route": "v1/responses", "json": {"model": "hidden-llm", "input": "a"}}),
        (403, {"route": "v1/audio/transcriptions", "data": {"model": "hidden-ear"}, "files": {"file": "a"}}),
        (403, {"route": "v1/audio/transcriptions", "files": {"file": "a"}}),
        (403, {"route": "v1/models/hidden-embedder"}),
        (403, {"route": "_status"}),
        (404, {"route": "gone"}),
        (404, {"route": "mine/1.0"}),
        (404, {"route": "v1/models/gone"}),
        (200, {"route": "v1/models"}),
        (200, {"route": "mine", "json": ONE}),
        (200, {"route": "alias", "json": ONE}),
    ],
)
def test_no_other_model_is_reached_or_named(send, status, parts):
    reply = send(**parts)
    assert reply.status_code == status, reply.text
    assert "hidden" not in reply.text
