"""Each text and image task against transformers' pipeline or sentence-transformers.

Every saved setting is served from safetensors, and from an ONNX graph and a trace that name the same folder.
"""

import shutil
import warnings

import numpy as np
import pytest
import torch
import transformers as tf
import yaml
from PIL import Image

from demo.photographs import CAT
from loadbay.testing import Client
from tests.support import hf_models as tiny

st = pytest.importorskip("sentence_transformers")
layers = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
pytest.importorskip("onnxruntime")

FORMATS = ["safetensors", "onnx", "trace"]
TEXTS = ["Call me Ishmael.", "Bah.", "It was the best of times. " * 9]  # The last is over 64 tokens.
LABELS = dict(enumerate(["no", "maybe", "yes"]))
PROMPTS = {"prompts": {"query": "q. ", "document": "d. "}, "default_prompt_name": "query"}
TEMPLATE = (
    "{% for one in messages %}{{ one.role[0] }} {{ one.content }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}so ?{% endif %}"
)
TEMPLATE_OF_PARTS = (
    "[CLS] {% for one in messages %}{{ one.content[0].text }} {{ one.role[0] }} . {% endfor %}"
)


class Outputs(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def export(folder, auto):
    """Writes FOLDER.onnx and FOLDER.pt beside the folder."""
    model = auto.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)
    model.config.use_cache = False
    if model.main_input_name == "pixel_values":
        sample, sizes = {"pixel_values": torch.zeros(2, 3, 32, 32)}, {0: "images"}
    else:
        sample = tf.AutoTokenizer.from_pretrained(folder)(TEXTS[:2], padding=True, return_tensors="pt")
        sizes = {0: "texts", 1: "tokens"}
    names = [
        one for one in ("pixel_values", "input_ids", "attention_mask", "token_type_ids") if one in sample
    ]
    module, inputs = Outputs(model, names).eval(), tuple(sample[name] for name in names)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.trace(module, inputs, check_trace=False).save(f"{folder}.pt")
        axes = dict.fromkeys(names, sizes)
        torch.onnx.export(
            module, inputs, f"{folder}.onnx", input_names=names, dynamic_axes=axes, dynamo=False
        )


def embedder(pooling, *after, base="encoder", transformer=(), **whole):
    def save(root, folder):
        first = layers.Transformer(str(root / base), **dict(transformer))
        modules = [first, layers.Pooling(16, pooling), *(make() for make in after)]
        st.SentenceTransformer(modules=modules, device="cpu", **whole).save(
            str(folder), create_model_card=False
        )

    return base, save


def ranker(base="scorer", **keys):
    def save(root, folder):
        st.CrossEncoder(str(root / base), device="cpu", **keys).save(str(folder), create_model_card=False)

    return base, save


def copied(base, file="config.json", **changes):
    def save(root, folder):
        tiny.edit(shutil.copytree(root / base, folder) / file, **changes)

    return base, save


def templated(template):
    return {"processor_kwargs": {"chat_template": template}}


def causal_ranker(root, folder):
    arguments = {"chat_template": {"add_generation_prompt": True}}
    first = layers.Transformer(
        str(root / "language"),
        transformer_task="text-generation",
        processing_kwargs=arguments,
        **templated(TEMPLATE),
    )
    modules = [first, st.cross_encoder.modules.LogitScore(true_token_id=31, false_token_id=20)]
    st.CrossEncoder(modules=modules, device="cpu", **PROMPTS).save(str(folder), create_model_card=False)


def causal_embedder(root, folder):
    embedder("lasttoken", layers.Normalize, base="decoder", **PROMPTS)[1](root, folder)
    tiny.edit(folder / "config.json", architectures=["Qwen3ForCausalLM"])


EMBEDDERS = {
    "cls": embedder("cls", layers.Normalize),
    "joined": embedder(["max", "weightedmean", "mean_sqrt_len_tokens"], similarity_fn_name="euclidean"),
    "dense": embedder("mean", lambda: layers.Dense(16, 6), layers.Normalize, truncate_dim=4, **PROMPTS),
    "short": embedder(
        "mean", transformer={"max_seq_length": 12, "processor_kwargs": {"truncation_side": "left"}}
    ),
    "chat": embedder("lasttoken", transformer=templated(TEMPLATE), **PROMPTS),
    "causal": ("decoder", causal_embedder),
}
RANKERS = {
    "prompted": ranker(**PROMPTS),
    "flat": ranker(**templated(TEMPLATE), **PROMPTS),
    "parts": ranker(**templated(TEMPLATE_OF_PARTS), activation_fn=torch.nn.Tanh()),
    "logits": copied("scorer", sbert_ce_default_activation_function="torch.nn.modules.linear.Identity"),
    "yes-or-no": ("language", causal_ranker),
}
CLASSIFIERS = {
    "one-label": copied("classifier"),
    "many-labels": copied("classifier", problem_type="multi_label_classification"),
    "regression": copied("classifier", problem_type="regression"),
}
IMAGE_CLASSIFIERS = {
    "squashed": copied("vit", id2label={0: "cat", 1: "dog"}),
    "tags": copied("vit", problem_type="multi_label_classification"),
    "bicubic": copied("vit", "preprocessor_config.json", resample=3, image_mean=[0.1, 0.2, 0.9]),
}
TASKS = {
    "text-embedding": EMBEDDERS,
    "text-ranking": RANKERS,
    "text-classification": CLASSIFIERS,
    "image-classification": IMAGE_CLASSIFIERS,
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("references")
    export(tiny.bert(root / "encoder", num_hidden_layers=1), tf.AutoModel)
    for name, keys in {"scorer": {"num_labels": 1}, "classifier": {"id2label": LABELS}}.items():
        folder = tiny.bert(root / name, "ForSequenceClassification", num_hidden_layers=1, **keys)
        export(folder, tf.AutoModelForSequenceClassification)
    export(tiny.qwen(root / "decoder", "Model"), tf.AutoModel)
    export(tiny.qwen(root / "language", "ForCausalLM"), tf.AutoModelForCausalLM)
    export(tiny.vit(root / "vit", "ForImageClassification"), tf.AutoModelForImageClassification)
    return root


@pytest.fixture(scope="module")
def client(root):
    entries = {}
    for task, cases in TASKS.items():
        for name, (base, save) in cases.items():
            save(root, root / name)
            entries[f"{name}.safetensors"] = {"path": name}  # Its task is inferred.
            for form, suffix in {"onnx": "onnx", "trace": "pt"}.items():
                if task == "image-classification":
                    shutil.copy(root / f"{base}.{suffix}", root / name)
                    keys = {"path": f"{name}/{base}.{suffix}"}
                else:
                    keys = {"path": f"{base}.{suffix}", "tokenizer": name}
                entries[f"{name}.{form}"] = {"task": task, **keys}
    entries = {name: {**entry, "load": "lazy"} for name, entry in entries.items()}
    (root / "model-config.yaml").write_text(yaml.safe_dump({"models": entries}))
    with Client(root) as client:
        yield client


def answers(client, name, *body, **sent):
    for form in FORMATS:
        reply = client.post(f"{name}.{form}", *body, **sent)
        assert reply.status_code == 200, (form, reply.text)
        yield form, reply.json()


def assert_close(found, wanted, form):
    np.testing.assert_allclose(found, wanted, atol=2e-4, err_msg=form)


def assert_same_classes(found, wanted, form):
    assert [one["label"] for one in found] == [one["label"] for one in wanted], form
    assert_close([one["score"] for one in found], [one["score"] for one in wanted], form)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings_are_those_of_sentence_transformers(root, client, name):
    model = st.SentenceTransformer(str(root / name), device="cpu")
    for sent, asked in [
        ({}, {}),
        (
            {"prompt_name": "document", "normalize": True},
            {"prompt_name": "document", "normalize_embeddings": True},
        ),
    ]:
        wanted = model.encode(TEXTS, batch_size=1, **asked)
        for form, found in answers(client, name, json={"inputs": TEXTS, "truncate": True, **sent}):
            assert_close(found, wanted, form)
    vectors = model.encode(TEXTS[:2], batch_size=1)
    compared = {"inputs": {"source_sentence": TEXTS[0], "sentences": TEXTS[:2]}, "truncate": True}
    for form, found in answers(client, name, json=compared):
        assert_close(found, model.similarity(vectors[:1], vectors)[0], form)


@pytest.mark.parametrize("name", RANKERS)
def test_a_rankers_scores_are_those_of_cross_encoder(root, client, name):
    texts = [*TEXTS, ""]
    wanted = st.CrossEncoder(str(root / name), device="cpu").predict(
        [("Who?", one) for one in texts], batch_size=1
    )
    for form, found in answers(client, name, json={"query": "Who?", "texts": texts, "truncate": True}):
        assert sorted(one["index"] for one in found) == [0, 1, 2, 3]
        assert_close([one["score"] for one in found], wanted[[one["index"] for one in found]], form)
        assert_close([one["score"] for one in found], sorted(wanted, reverse=True), form)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_texts_and_pairs_are_classified_as_the_pipeline_does(root, client, name):
    pipeline = tf.pipeline("text-classification", str(root / name), device="cpu")
    pairs = [{"text": TEXTS[0], "text_pair": TEXTS[2]}, {"text": TEXTS[0], "text_pair": TEXTS[0]}]
    for inputs, parameters in [
        ([*TEXTS, *pairs], {"top_k": None, "truncation": True}),
        ([*TEXTS, *pairs], {"top_k": 2, "truncation": True, "max_length": 16, "function_to_apply": "none"}),
        (pairs, {"top_k": 1, "truncation": "only_second", "max_length": 24, "function_to_apply": "sigmoid"}),
    ]:
        wanted = pipeline(inputs, **parameters)
        for form, found in answers(client, name, json={"inputs": inputs, "parameters": parameters}):
            for one, other in zip(found, wanted, strict=True):
                assert_same_classes(one, other, form)


@pytest.mark.parametrize("name", IMAGE_CLASSIFIERS)
def test_an_image_is_classified_as_the_pipeline_does(root, client, name):
    wanted = tf.pipeline("image-classification", str(root / name), device="cpu")(Image.open(CAT))
    for form, found in answers(client, name, CAT.read_bytes()):
        assert_same_classes(found, wanted, form)


def test_hugging_faces_client_works(root, client, monkeypatch):
    from huggingface_hub import InferenceClient

    def post(_, request, **__):
        reply = client.post(request.url.rpartition("/")[2], json=request.json, headers=request.headers)
        assert reply.status_code == 200, reply.text
        return reply.content

    def at(name):
        return InferenceClient(f"http://localhost/{name}", token="none")

    monkeypatch.setattr(InferenceClient, "_inner_post", post)
    pipeline = tf.pipeline("text-classification", str(root / "one-label"), device="cpu")
    assert_same_classes(at("one-label.onnx").text_classification("Bah."), pipeline("Bah.", top_k=None), "all")
    assert_same_classes(
        at("one-label.onnx").text_classification("Bah.", top_k=2), pipeline("Bah.", top_k=2), "2"
    )
    vector = at("cls.onnx").feature_extraction(
        TEXTS[2], normalize=False, truncate=True, truncation_direction="left"
    )
    assert vector.shape == (16,)
    assert np.linalg.norm(vector) > 2
    assert at("cls.onnx").sentence_similarity("Bah.", TEXTS[:2])[1] == pytest.approx(1, abs=1e-5)
