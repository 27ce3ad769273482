"""What `loadbay check` says of a Hugging Face folder, or of a hub name, before any weight is read."""

import sys

import pytest
from safetensors.torch import load_file, save_file

from tests.support import hf_models as tiny
from tests.support.configs import inspect


def failures(archive, entry):
    archive.config(f"minWorkers: 1\nmaxWorkers: 1\nmodels: {{m: {{{entry}}}}}")
    return list(inspect(archive.folder).failures)


def configured(**changes):
    return lambda folder: tiny.edit(folder / "config.json", **changes)


def without(pattern):
    return lambda folder: [path.unlink() for path in list(folder.glob(pattern))]


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-40])


def without_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["classifier.bias"]
    save_file(tensors, folder / "fewer")
    (folder / "fewer").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "kind", "words"),
    [
        (without_a_tensor, "weights_mismatch", "classifier.bias"),
        (configured(intermediate_size=32), "weights_mismatch", "config.json makes it"),
        (configured(num_hidden_layers=1), "weights_mismatch", "leaves out"),
        (configured(model_type="bert9"), "version_mismatch", "bert9"),
        (configured(quantization_config={"bits": 4}), "artifact_format", "quantised"),
        (
            lambda folder: tiny.edit(
                folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["a.B", None]}
            ),
            "config_invalid",
            "tokenizer_config.json names code",
        ),
        (cut("model.safetensors"), "artifact_corrupt", "model.safetensors"),
        (cut("config.json"), "artifact_corrupt", "config.json"),
        (cut("tokenizer.json"), "artifact_corrupt", "tokenizer"),
        (without("*.safetensors"), "artifact_missing", "model.safetensors"),
        (without("tokenizer*"), "artifact_missing", "no tokenizer"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "artifact_format", "adapter"),
    ],
)
def test_a_damaged_folder_is_named(archive, damage, kind, words):
    damage(tiny.bert(archive.folder / "m", "ForSequenceClassification"))
    [failure] = failures(archive, "path: m")
    assert (failure.kind, failure.model) == (kind, "m")
    assert words in failure.message


@pytest.mark.parametrize(
    ("head", "keys", "kind", "words"),
    [
        ("ForMaskedLM", "task: text-classification", "weights_mismatch", "classifier.weight"),
        ("Model", "task: fill-mask", "weights_mismatch", "cls.predictions"),
        ("ForSequenceClassification", "task: token-classification", "weights_mismatch", "those of a Bert"),
        ("Model", "task: object-detection", "config_invalid", "no bert model"),
        ("ForQuestionAnswering", "", "config_invalid", "does not tell which task"),
        ("Model", "max_length: 65", "config_invalid", "64 positions"),
        ("ForMaskedLM", "optimize: true", "config_invalid", "cannot tune the pipeline"),
        ("ForMaskedLM", "options: {topk: 1}", "config_invalid", "`top_k`"),
    ],
)
def test_an_entry_that_does_not_fit_its_model_is_refused(archive, head, keys, kind, words):
    tiny.bert(archive.folder / "m", head)
    [failure] = failures(archive, f"path: m, {keys}")
    assert failure.kind == kind
    assert words in failure.message


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "tokenizer.json"])
def test_a_byte_order_mark_is_named(archive, name):
    path = tiny.bert(archive.folder / "m") / name
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    [failure] = failures(archive, "path: m")
    assert f"{name} starts with a byte order mark" in failure.message


def test_an_encoder_needs_no_pooler_to_embed(archive):
    tiny.bert(archive.folder / "m", "ForMaskedLM")
    assert failures(archive, "path: m, task: text-embedding") == []


def test_the_extra_is_named_where_transformers_is_missing(archive, monkeypatch):
    tiny.bert(archive.folder / "m")
    monkeypatch.setitem(sys.modules, "transformers", None)
    [failure] = failures(archive, "path: m")
    assert failure.kind == "dependency_missing"
    assert "loadbay[hf]" in failure.hint


def test_a_hub_model_that_is_not_cached_is_only_a_warning(archive, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    [failure] = failures(archive, "path: dslim/bert-base-NER, task: token-classification")
    assert (failure.severity, failure.kind) == ("warning", "artifact_missing")
    [failure] = failures(archive, "path: dslim/bert-base-NER")
    assert (failure.severity, "set `task`" in failure.hint) == ("error", True)
