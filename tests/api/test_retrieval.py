"""`v1/embeddings` and `v1/rerank` give what the models' own routes give, in OpenAI's and Cohere's forms."""

from base64 import b64decode

import numpy as np
import pytest

from loadbay.testing import Client
from tests.support import hf_models
from tests.support.archives import Archive

TEXTS = ["abc", "de", "fghi"]
RERANK = {"query": "ab", "documents": TEXTS}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    archive = Archive(tmp_path_factory.mktemp("retrieval"))
    hf_models.bert(archive.folder / "embed")
    hf_models.bert(archive.folder / "rank", "ForSequenceClassification", num_labels=1)
    archive.scaler("other.pt")
    archive.classes("class Words(Model):\n    def postprocess(self, output): return 'no vectors'")
    archive.config("""
        models:
          embed: {path: embed, task: text-embedding}
          alias: {split: {embed: 1}}
          words: {path: embed, task: text-embedding, class: "mine:Words"}
          rank: {path: rank, task: text-ranking}
          other: {path: other.pt}
    """)
    with Client(archive.folder) as client:
        yield client


def tokens(*pair):
    return len(hf_models.tokenizer()(*pair)["input_ids"])


@pytest.mark.parametrize("encoding", ["float", "base64"])
def test_embeddings_are_the_models_own(client, encoding):
    asked = {"model": "alias", "input": TEXTS, "encoding_format": encoding, "user": "x", "dimensions": None}
    reply = client.post("v1/embeddings", json=asked).json()
    vectors = [one["embedding"] for one in reply["data"]]
    vectors = [np.frombuffer(b64decode(one), "<f4") for one in vectors] if encoding == "base64" else vectors
    np.testing.assert_allclose(vectors, client.post("embed", json=TEXTS).json(), rtol=1e-6)
    assert (reply["model"], [one["index"] for one in reply["data"]]) == ("embed", [0, 1, 2])
    assert reply["usage"]["prompt_tokens"] == sum(map(tokens, TEXTS))


def test_each_request_of_a_batch_has_its_own_count_and_its_own_error(client):
    replies = client.batch(
        ("v1/embeddings", {"model": "embed", "input": one}) for one in ("abc", " ", ["de"])
    )
    assert [one.status_code for one in replies] == [200, 400, 200]
    assert [one.json()["usage"]["total_tokens"] for one in replies[::2]] == [tokens("abc"), tokens("de")]


def test_rerank_gives_the_best_first(client):
    own = client.post("rank", json={"query": "ab", "texts": TEXTS}).json()
    asked = {
        "query": "ab",
        "documents": [{"text": TEXTS[0]}, *TEXTS[1:]],
        "top_n": 2,
        "return_documents": True,
    }
    reply = client.post("v1/rerank", json=asked).json()
    assert reply["results"] == [
        {
            "index": one["index"],
            "relevance_score": pytest.approx(one["score"]),
            "document": {"text": TEXTS[one["index"]]},
        }
        for one in own[:2]
    ]
    assert reply["usage"]["total_tokens"] == sum(tokens("ab", text) for text in TEXTS)


def test_models_lists_those_of_these_tasks(client):
    assert [one["id"] for one in client.get("v1/models").json()["data"]] == [
        "embed",
        "alias",
        "words",
        "rank",
    ]


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("embeddings", {"model": "embed", "input": [[1, 2]]}, 400, "check_embedding_ctx_length=False"),
        ("embeddings", {"model": "embed", "input": [1, 2]}, 400, "check_embedding_ctx_length=False"),
        ("embeddings", {"model": "embed", "input": ["a"] * 257}, 400, "chunk_size=256"),
        ("embeddings", {"model": "embed", "input": []}, 400, "`input`"),
        ("embeddings", {"model": "embed", "input": "a", "dimensions": 3}, 400, "`dimensions`"),
        ("embeddings", {"model": "embed", "input": "a", "truncate_prompt_tokens": 3}, 400, "not support"),
        ("embeddings", {"input": "a"}, 400, "Name a text-embedding model: embed, alias, words"),
        ("embeddings", {"model": "rank", "input": "a"}, 404, "embed"),
        ("embeddings", {"model": "words", "input": "a"}, 500, "form of the task"),
        ("rerank", RERANK | {"top_n": 0}, 400, "`top_n`"),
        ("rerank", RERANK | {"documents": [{"text": "a", "title": "b"}]}, 400, "`documents`"),
        ("chat/completions", {"model": "embed", "messages": []}, 404, "no model"),
    ],
)
def test_what_cannot_be_answered_is_named(client, route, body, status, words):
    reply = client.post(f"v1/{route}", json=body)
    assert reply.status_code == status
    assert words in reply.json()["error"]["message"]
