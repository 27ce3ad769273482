"""Which files count as a model's own, for weights that come without a config."""

import json

import pytest

from loadbay.checks.model_files import all_files
from loadbay.failures import LoadError
from loadbay.models.backends.settings import read_settings
from tests.models.tasks.test_text import tokenizer_json
from tests.support.configs import inspect, read_config

EMBED = "task: text-embedding"


def spec_of(archive, entry, others=""):
    archive.config(f"models: {{m: {{{entry}}}, {others}}}")
    return read_config(archive.folder, "model-config.yaml", dict).specs["m"]


def sentence_folder(archive, *after, folder="bge"):
    kinds = ["Transformer", "Pooling", *after]
    modules = [
        {"path": f"{at}_{kind}" if at else "", "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    archive.write(f"{folder}/modules.json", json.dumps(modules))
    archive.write(f"{folder}/1_Pooling/config.json", '\ufeff{"pooling_mode": "cls"}\r\n')
    for place in (folder, f"{folder}/onnx", "words"):
        archive.write(f"{place}/tokenizer.json", tokenizer_json())


@pytest.mark.parametrize(
    ("entry", "pooling"),
    [
        ("path: bge/onnx/model.onnx, tokenizer: bge", "cls"),
        ("path: bge/onnx/model.onnx, tokenizer: words", "cls"),
        ("path: bge/model.pt, tokenizer: words", "cls"),
        ("path: model.pt, tokenizer: bge/tokenizer.json", "cls"),
        ("path: model.pt, tokenizer: bge/onnx", "cls"),
        ("path: model.pt, tokenizer: words", "mean"),
        ("path: model.pt, tokenizer: bge, pooling: max", "max"),
        ("path: model.pt, tokenizer: bge, folder_settings: false", "mean"),
    ],
)
def test_settings_come_from_the_folders_that_the_entry_names(archive, entry, pooling):
    sentence_folder(archive)
    assert read_settings(spec_of(archive, f"{EMBED}, {entry}")).sentence.pooling == (pooling,)


def test_the_files_of_settings_count_among_the_models_own(archive):
    sentence_folder(archive)
    files = all_files(spec_of(archive, f"{EMBED}, path: bge/onnx/model.onnx, tokenizer: words"))
    assert {archive.folder / "bge" / name for name in ("modules.json", "1_Pooling/config.json")} <= set(files)


def test_a_config_json_beside_several_models_is_only_for_the_one_that_names_it(archive):
    archive.write("config.json", '{"id2label": {"0": "a"}, "problem_type": "regression"}')
    entry, other = "path: m.pt, task: image-classification", "other: {path: other.pt}"
    assert read_settings(spec_of(archive, entry)).activation == "none"
    assert read_settings(spec_of(archive, entry, other)).activation is None
    assert read_settings(spec_of(archive, f"{entry}, labels: config.json", other)).activation == "none"


def test_a_model_that_only_lends_its_tokenizer_gives_no_labels(archive):
    sentence_folder(archive, "LSTM")
    archive.write("bge/config.json", '{"architectures": ["BertModel"], "id2label": {"0": "LABEL_0"}}')
    settings = read_settings(spec_of(archive, "path: m.pt, task: text-classification, tokenizer: bge"))
    assert (settings.labels, settings.activation) == (None, None)


def test_check_refuses_a_layer_that_a_trace_would_go_without(archive):
    sentence_folder(archive, "LSTM")
    archive.scaler("m.pt")
    spec_of(archive, f"{EMBED}, path: m.pt, tokenizer: bge")
    [failure] = [one for one in inspect(archive.folder).failures if one.severity == "error"]
    assert ("LSTM" in failure.message, "folder_settings: false" in failure.hint) == (True, True)


def test_image_keys_replace_a_processor_only_as_a_whole(archive):
    archive.write("vit/preprocessor_config.json", "{}")
    entry = "path: vit/m.pt, task: image-classification, size: 32"
    with pytest.raises(LoadError, match="sets `size`"):
        read_settings(spec_of(archive, entry))
    assert read_settings(spec_of(archive, f"{entry}, mean: 0, std: 1")).image_processor is None
