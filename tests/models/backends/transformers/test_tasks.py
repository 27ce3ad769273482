"""The text and image tasks on Hugging Face folders, against plain transformers."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.support import hf_models as tiny
from tests.support.archives import entry_of, eventually, failure_of

TEXTS = ["Call me Ishmael.", "Bah.", "It was the best of times. " * 9]  # The last is over 64 tokens.


def serve(archive, keys=""):
    archive.config(f"models: {{m: {{path: m, {keys}}}}}")
    return archive.client()


def test_a_cross_encoder_ranks_the_best_text_first(archive):
    folder = tiny.bert(archive.folder / "m", "ForSequenceClassification", num_labels=1)
    pipeline = transformers.pipeline("text-classification", str(folder), device="cpu")
    scores = [pipeline({"text": "Who?", "text_pair": text}, truncation=True)["score"] for text in TEXTS]
    client = serve(archive, "task: text-ranking, max_length: 64")

    answer = client.post("m", json={"query": "Who?", "texts": TEXTS}).json()

    assert [one["index"] for one in answer] == sorted(range(3), key=scores.__getitem__, reverse=True)
    assert [one["score"] for one in answer] == pytest.approx(sorted(scores, reverse=True), abs=1e-4)
    for bad in ({"query": "Who?"}, {"query": "Who?", "texts": []}, {"query": 1, "texts": TEXTS}, "Who?"):
        assert client.post("m", json=bad).status_code == 400


def sentence_model(archive, pooling, *after):
    folder = tiny.bert(archive.folder / "m")
    kinds = ["Transformer", "Pooling", *after]
    modules = [
        {"path": f"{at}_{kind}" if at else "", "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    archive.write("m/modules.json", json.dumps(modules))
    flags = {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
    archive.write("m/1_Pooling/config.json", json.dumps(flags))
    return folder


def states(folder, text, max_length=64):
    tokens = tiny.tokenizer()(text, truncation=True, max_length=max_length, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(folder)(**tokens).last_hidden_state[0].detach()


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ("cls_token", lambda rows: rows[0]),
        ("max_tokens", lambda rows: rows.amax(0)),
        ("lasttoken", lambda rows: rows[-1]),
    ],
)
def test_a_sentence_model_keeps_its_pooling_and_is_not_normalised_unasked(archive, pooling, pool):
    folder = sentence_model(archive, pooling)
    for text, vector in zip(
        TEXTS, serve(archive, "max_length: 64").post("m", json=TEXTS).json(), strict=True
    ):
        assert vector == pytest.approx(pool(states(folder, text)).tolist(), abs=1e-3)


def test_a_sentence_model_keeps_its_length_prompts_and_layers(archive):
    folder = sentence_model(archive, "mean_tokens", "Dense", "Normalize")
    archive.write("m/sentence_bert_config.json", '{"max_seq_length": 12}')
    archive.write("m/config_sentence_transformers.json", '{"prompts": {"query": "q "}}')
    archive.write("m/2_Dense/config.json", '{"in_features": 16, "out_features": 4, "bias": false}')
    weight = torch.linspace(-0.2, 0.2, 64).reshape(4, 16).cos()
    save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")

    answer = (
        serve(archive).post("m", json={"text": TEXTS[0], "prompt_name": "query", "truncate": True}).json()
    )

    wanted = (weight @ states(folder, f"q {TEXTS[0]}", 12).mean(0)).tanh()
    assert answer == pytest.approx((wanted / wanted.norm()).tolist(), abs=1e-4)


def test_a_sentence_layer_that_is_not_known_is_refused(archive):
    sentence_model(archive, "mean_tokens", "LSTM")
    assert "LSTM" in failure_of(serve(archive).post("m", "a"))["message"]


def test_a_16_bit_load_leaves_torchs_default_type_alone(archive, monkeypatch):
    folder, changes = tiny.bert(archive.folder / "m"), []
    wanted = torch.nn.functional.normalize(states(folder, "a").mean(0), dim=0)
    monkeypatch.setattr(torch._C, "_set_default_dtype", changes.append)
    client = serve(archive, "dtype: bfloat16")

    assert torch.tensor(client.post("m", "a").json()) @ wanted > 0.99
    assert changes == []
    entry = entry_of(client, "m")
    assert not entry["isolated"]
    assert entry["bytes"] < 0.6 * (folder / "model.safetensors").stat().st_size


def test_weights_are_mapped_and_follow_their_file(archive, tmp_path):
    weights = tiny.bert(archive.folder / "m") / "model.safetensors"
    other = tiny.bert(tmp_path / "other", initializer_range=0.1)
    client = serve(archive, "normalize: false")
    assert client.post("m", "a").status_code == 200
    assert str(weights) in Path("/proc/self/maps").read_text()

    weights.write_bytes((other / weights.name).read_bytes())

    wanted = pytest.approx(states(other, "a").mean(0).tolist(), abs=1e-4)
    eventually(lambda: client.post("m", "a").json() == wanted)


def test_remote_code_runs_only_where_the_entry_asks(archive, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tiny.bert(archive.folder / "m")
    tiny.edit(folder / "config.json", auto_map={"AutoModel": "own.Ones"}, architectures=["Ones"])
    code = f"""
        import pathlib, torch, transformers
        pathlib.Path({str(tmp_path / "ran")!r}).touch()

        class Ones(transformers.BertModel):
            def forward(self, input_ids, **others):
                return (torch.ones(*input_ids.shape, 4),)
    """
    archive.write("m/own.py", code)

    assert "trust_remote_code" in failure_of(serve(archive, "task: text-embedding").post("m", "a"))["hint"]
    client = serve(archive, "task: text-embedding, trust_remote_code: false")
    assert (len(client.post("m", "a").json()), entry_of(client, "m")["failures"]) == (16, [])
    assert not (tmp_path / "ran").exists()
    assert serve(archive, "task: text-embedding, trust_remote_code: true").post("m", "a").json() == [0.5] * 4


def test_a_class_gets_the_model_of_a_folder_that_has_no_pipeline(archive):
    tiny.bert(archive.folder / "m", "ForQuestionAnswering")
    archive.classes("""
        class Named(Model):
            def preprocess(self, request):
                return request.text

            def inference(self, inputs):
                return [type(self.module).__name__ for _ in inputs]
    """)
    client = serve(archive, "backend: transformers, class: 'mine:Named'")
    assert client.post("m", "a").text == "BertForQuestionAnswering"
