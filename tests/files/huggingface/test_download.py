"""Which files come from the hub, and that a part of them never passes for all."""

import json
import logging
import shutil

import pytest

from loadbay.config import CONFIG_NAME
from loadbay.failures import LoadError
from loadbay.failures.wording import traceback_text
from loadbay.files.huggingface.download import cached_folder, described_at, download_model
from loadbay.files.huggingface.hub import is_hub_name
from tests.support.configs import read_config
from tests.support.sites import Hub, site

SHARDS = [f"model.safetensors-0000{number}-of-00002.safetensors" for number in (1, 2)]
WANTED = {
    "config.json": {"architectures": ["Qwen3ForCausalLM"]},
    "modules.json": [{"path": ""}, {"path": "1_Pooling"}, {"path": "dense [x]"}, {"path": "3_Normalize"}],
    "model.safetensors.index.json": {"weight_map": dict(zip("ab", SHARDS, strict=True))},
    **{name: name for name in SHARDS},
    **{
        name: name
        for name in ("1_Pooling/config.json", "dense [x]/config.json", "dense [x]/pytorch_model.bin")
    },
    **{name: name for name in ("config_sentence_transformers.json", "sentence_bert_config.json")},
    **{name: name for name in ("generation_config.json", "preprocessor_config.json", "tokenizer.json")},
    **{name: name for name in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja")},
}
UNWANTED = [
    *("pytorch_model.bin", "model-00001-of-00001.safetensors", "consolidated.safetensors", "tf_model.h5"),
    *(
        "onnx/model.onnx",
        "onnx/config.json",
        "checkpoint-5/model.safetensors",
        "trainer_state.json",
        "own.py",
    ),
]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with site(Hub) as server:
        files = WANTED | {name: name for name in UNWANTED}
        server.files = {name: json.dumps(content).encode() for name, content in files.items()}
        constants = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


def entry(archive, more="task: text-embedding"):
    archive.config(f"models: {{m: {{path: acme/embed, {more}}}}}")
    return read_config(archive.folder, CONFIG_NAME, lambda _: {}).specs["m"]


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def failing(name):
    return lambda request: 503 if (request.command, request.name) == ("GET", f"cdn/{name}") else None


def failure_of(call, spec):
    with pytest.raises(LoadError) as raised:
        call(spec)
    assert "secret" not in traceback_text(raised.value) and raised.value.__cause__ is None
    return raised.value.failures[0]


def test_the_settings_come_with_the_shards_that_the_index_names(archive, hub):
    assert download_model(spec := entry(archive))
    assert files_in(cached_folder(spec)) == set(WANTED)
    hub.requests.clear()
    assert not download_model(spec) and not hub.requests
    assert download_model(spec := entry(archive, "task: text-embedding, trust_remote_code: true"))
    assert files_in(cached_folder(spec)) == {*WANTED, "own.py"}


def test_a_config_may_name_its_weights(archive, hub):
    hub.files["config.json"] = b'{"transformers_weights": "consolidated.safetensors"}'
    download_model(spec := entry(archive))
    assert [path.name for path in cached_folder(spec).glob("*.safetensors")] == ["consolidated.safetensors"]


@pytest.mark.parametrize("name", ["generation_config.json", SHARDS[1], "1_Pooling/config.json"])
def test_a_download_that_failed_is_finished_by_the_next_at_the_same_commit(archive, hub, caplog, name):
    caplog.set_level(logging.INFO)
    hub.fault, spec = failing(name), entry(archive)
    for _ in range(2):
        failure = failure_of(download_model, spec)
        assert (failure.kind, failure.retryable, "503" in failure.cause) == ("download_failed", True, True)
    assert "will download" in failure_of(cached_folder, spec).message
    assert "/cdn/" in caplog.text and "secret" not in caplog.text + str(failure)
    hub.fault = lambda request: 500 if "main" in request.name else None
    assert download_model(spec)
    assert files_in(cached_folder(spec)) == set(WANTED)


def test_offline_a_cache_that_is_known_to_lack_a_file_is_refused(archive, hub, monkeypatch):
    download_model(spec := entry(archive))
    (cached_folder(spec) / "generation_config.json").unlink()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "lacks generation_config.json" in failure_of(download_model, spec).message


def test_a_cache_without_a_listing_is_taken_as_it_is_only_offline(archive, hub, monkeypatch, tmp_path):
    repository = tmp_path / "hub/models--acme--embed"
    (snapshot := repository / "snapshots" / hub.commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(hub.commit)
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        (snapshot / name).write_text("{}")
    hub.fault, spec = lambda _: 403, entry(archive)
    assert "HF_HUB_OFFLINE=1" in failure_of(download_model, spec).hint
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert not download_model(spec) and cached_folder(spec) == snapshot


def test_a_task_is_not_inferred_from_some_of_the_files_that_tell_it(archive, hub):
    hub.fault = failing("modules.json")
    assert not described_at(archive.folder, "acme/embed").exists()
    hub.fault = lambda _: None
    assert (described_at(archive.folder, "acme/embed") / "modules.json").exists()


def test_a_local_name_does_not_move_to_the_hub_when_its_folder_goes(archive):
    archive.write("acme/embed/config.json", "{}")
    assert not is_hub_name(archive.folder, "acme/embed")
    shutil.rmtree(archive.folder / "acme")
    assert not is_hub_name(archive.folder, "acme/embed")
    assert is_hub_name(archive.folder, "other/embed")
