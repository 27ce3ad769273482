from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from loadbay.cli import app
from tests.support import hf_models as tiny
from tests.support.archives import failure_of

CONFIG = Path("model-config.yaml")


@pytest.fixture
def init(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(app, ["init", *words])


def test_folders_and_hub_names_get_their_tasks(init):
    tiny.bert(Path("masks"), "ForMaskedLM")
    result = init("masks", "dslim/bert-base-NER", "sentence-transformers/all-MiniLM-L6-v2")
    assert "Run `loadbay serve .`" in result.output
    assert yaml.safe_load(CONFIG.read_text())["models"] == {
        "masks": {"path": "masks", "task": "fill-mask"},
        "bert-base-NER": {"path": "dslim/bert-base-NER", "task": "token-classification"},
        "all-MiniLM-L6-v2": {"path": "sentence-transformers/all-MiniLM-L6-v2", "task": "text-embedding"},
    }


def test_a_model_whose_task_is_not_known_is_named(init):
    tiny.bert(Path("answers"), "ForQuestionAnswering")
    assert "answers is a Hugging Face model whose task is not known" in init("answers").output


@pytest.mark.parametrize("name", ["absent.pt", "absent/model"])
def test_a_name_that_is_no_file_and_not_on_the_hub_writes_nothing(init, monkeypatch, name):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    result = init(name)
    assert (result.exit_code, CONFIG.exists()) == (2, False)
    assert f"{name} does not exist" in result.output


def test_a_hub_name_may_have_a_revision(archive):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    entries = (f"{key}: {{path: {name}@{key}, task: text-embedding}}" for key in ("main", "no-such-tag"))
    archive.config(f"models: {{{', '.join(entries)}}}")
    client = archive.client()
    assert len(client.post("main", json="Hello").json()) == 384
    assert failure_of(client.post("no-such-tag", json="Hello"))["kind"] == "download_failed"
