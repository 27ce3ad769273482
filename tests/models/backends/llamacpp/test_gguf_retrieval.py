"""GGUF embedders and rankers, against transformers on the weights that they were converted from."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
import transformers

from tests.support import hf_models, llms
from tests.support.archives import Archive, failure_of
from tests.support.ggufs import gguf, write_bert, write_gguf

TEXTS = ["a short one.", "what does a much longer text give?", "b"]
TEMPLATE = "Does {document} answer {query}? "
YES, NO = 88, 77


def qwen_ranker(folder, file):
    """A language model that ranks by its tokens for yes and no."""
    shape = {"hidden_size": 64, "head_dim": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes = {"num_hidden_layers": 2, "intermediate_size": 64, "vocab_size": 257, "initializer_range": 0.2}
    hf_models.save(folder, transformers.Qwen3ForCausalLM, shape | sizes, llms.tokenizer())
    head = transformers.AutoModelForCausalLM.from_pretrained(folder).lm_head.weight.detach()

    def add_head(writer):
        writer.add_pooling_type(gguf.PoolingType.RANK)
        writer.add_classifier_output_labels(["yes", "no"])
        writer.add_string("tokenizer.chat_template.rerank", TEMPLATE)
        writer.add_tensor("cls.output.weight", head[[YES, NO]].numpy())

    write_gguf(folder, file, family="qwen3", change=add_head)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrieval")
    write_bert(hf_models.bert(folder / "embed"), folder / "embed.gguf")
    ranker = hf_models.bert(folder / "rank", "ForSequenceClassification", num_labels=1)
    write_bert(ranker, folder / "rank.gguf", token_types=1)
    write_bert(ranker, folder / "typed.gguf")
    qwen_ranker(folder / "qwen", folder / "qwen.gguf")
    write_gguf(llms.tiny(folder / "causal"), folder / "causal.gguf")
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with ExitStack() as clients:
        archive = Archive(folder, clients)
        archive.config("""
            models:
              embed: {path: embed.gguf}
              first: {path: embed.gguf, pooling: cls, normalize: false}
              last: {path: causal.gguf, task: text-embedding, pooling: lasttoken}
              rank: {path: rank.gguf}
              qwen: {path: qwen.gguf}
              typed: {path: typed.gguf}
              unpooled: {path: causal.gguf, task: text-embedding}
              mistaken: {path: embed.gguf, task: text-generation}
        """)
        yield archive.client()


@torch.no_grad()
def reference(folder, kind, *texts, **options):
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt", **options)
    return getattr(transformers, kind).from_pretrained(folder)(tokens["input_ids"])[0][0]


def unit(vector):
    return vector / vector.norm()


def test_vectors_are_those_of_transformers(client, folder):
    states = [reference(folder / "embed", "AutoModel", text) for text in TEXTS]
    reply = client.post("v1/embeddings", json={"model": "embed", "input": TEXTS}).json()
    found = [one["embedding"] for one in reply["data"]]
    np.testing.assert_allclose(found, [unit(one.mean(0)) for one in states], atol=0.01)
    assert reply["usage"]["prompt_tokens"] == sum(map(len, states))
    np.testing.assert_allclose(client.post("first", TEXTS[1]).json(), states[1][0], atol=0.03)
    wanted = unit(reference(folder / "causal", "AutoModel", TEXTS[1])[-1])
    np.testing.assert_allclose(client.post("last", TEXTS[1]).json(), wanted, atol=0.01)


def test_a_text_is_cut_only_if_the_request_allows_it(client, folder):
    fits, too_long = "a " * 62, "a b c " * 30
    assert client.post("embed", fits).status_code == 200
    assert client.post("last", "a" * 255).status_code == 200
    assert "has 92 tokens, but the model reads 64" in client.post("embed", too_long).text
    reply = client.post("embed", json={"text": too_long, "truncate": True})
    wanted = unit(reference(folder / "embed", "AutoModel", too_long, truncation=True).mean(0))
    np.testing.assert_allclose(reply.json(), wanted, atol=0.01)
    assert reply.headers["X-Truncated"] == "true"


def ranked(client, model):
    reply = client.post("v1/rerank", json={"model": model, "query": "why?", "documents": TEXTS}).json()
    return [one["relevance_score"] for one in sorted(reply["results"], key=lambda one: one["index"])]


def test_an_encoders_scores_are_those_of_transformers(client, folder):
    logits = [reference(folder / "rank", "AutoModelForSequenceClassification", "why?", one) for one in TEXTS]
    np.testing.assert_allclose(ranked(client, "rank"), torch.cat(logits).sigmoid(), atol=0.01)


def test_a_language_models_scores_are_its_chances_of_yes(client, folder):
    prompts = [TEMPLATE.format(query="why?", document=one) for one in TEXTS]
    logits = torch.stack([reference(folder / "qwen", "AutoModelForCausalLM", one)[-1] for one in prompts])
    np.testing.assert_allclose(ranked(client, "qwen"), logits[:, [YES, NO]].softmax(1)[:, 0], atol=0.01)
    assert client.post("qwen", json={"query": "{document}", "texts": TEXTS}).status_code == 400


@pytest.mark.parametrize("truncate", [False, True])
def test_a_pair_is_never_cut(client, truncate):
    asked = {"query": "a", "truncate": truncate}
    assert client.post("rank", json=asked | {"texts": ["b " * 60]}).status_code == 200
    assert client.post("rank", json=asked | {"texts": ["b " * 61]}).status_code == 400


@pytest.mark.parametrize(
    ("model", "words"),
    [("typed", "token types"), ("unpooled", "Set `pooling`"), ("mistaken", "task: text-embedding")],
)
def test_a_model_that_would_answer_wrongly_is_refused(client, model, words):
    failure = failure_of(client.post(model, "a"))
    assert words in failure["message"] + failure["hint"]
