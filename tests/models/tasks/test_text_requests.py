"""A text request is read whole: nothing is cut or ignored unless it asks for that."""

import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, processors

from loadbay import BadRequest, Model, Request
from loadbay.models.tasks.fields import BOOKKEEPING
from loadbay.testing import Client
from tests.models.tasks.test_text import WORDS, Reordered, Tokenwise, tokenizer_json, traced
from tests.support import hf_models
from tests.support.archives import Archive, entry_of

LONG = "a b c " * 4
BODIES = {
    "classify": {"inputs": "a b"},
    "embed": {"inputs": "a b"},
    "rank": {"query": "a", "texts": ["b", "c d"]},
    "v1/embeddings": {"model": "embed", "input": "a b"},
    "v1/rerank": {"model": "rank", "query": "a", "documents": ["b", " "]},
}


class Scorer(Reordered):
    def forward(self, input_ids, token_type_ids, attention_mask):
        return super().forward(input_ids, token_type_ids, attention_mask)[:, :1]


class Sigmoid(Scorer):
    def forward(self, input_ids, token_type_ids, attention_mask):
        return super().forward(input_ids, token_type_ids, attention_mask).sigmoid()


class Unit(Reordered):
    def forward(self, input_ids, token_type_ids, attention_mask):
        return torch.nn.functional.normalize(super().forward(input_ids, token_type_ids, attention_mask))


def paired_tokenizer():
    tokenizer = Tokenizer.from_str(tokenizer_json())
    tokenizer.post_processor = processors.TemplateProcessing("$A [PAD]", "$A [PAD] $B:1", [("[PAD]", 0)])
    return tokenizer


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Every model reads 8 tokens, and gives NaN for the word `h`."""
    archive = Archive(tmp_path_factory.mktemp("texts"))
    for kind in (Reordered, Tokenwise, Scorer, Sigmoid, Unit):
        torch.manual_seed(0)
        module = kind()
        if kind is not Unit:
            module.table.weight.data[WORDS.index("h")] = math.nan
        traced(module).save(str(archive.folder / f"{kind.__name__}.pt"))
    archive.write("words/tokenizer.json", paired_tokenizer().to_str())
    archive.write("words/tokenizer_config.json", '{"model_max_length": 8}')
    archive.write("index_to_name.json", '["cat", "dog", "bird"]')
    archive.classes(
        "class Own(Model):\n    def inference(self, inputs): return [torch.ones(3) for _ in inputs]"
    )
    archive.config("""
        models:
          classify: &classify {path: Reordered.pt, task: text-classification, tokenizer: words}
          cutting: {<<: *classify, max_length: 8}
          own: {<<: *classify, class: "mine:Own"}
          embed: {path: Tokenwise.pt, task: text-embedding, tokenizer: words}
          unit: {path: Unit.pt, task: text-embedding, tokenizer: words}
          rank: {path: Scorer.pt, task: text-ranking, tokenizer: words}
          sigmoid: {path: Sigmoid.pt, task: text-ranking, tokenizer: words}
    """)
    with Client(archive.folder) as client:
        yield client


def with_text(route, text, **more):
    return {
        **BODIES[route],
        next(one for one in ("inputs", "input", "query") if one in BODIES[route]): text,
        **more,
    }


@pytest.mark.parametrize("route", BODIES)
def test_a_long_text_is_cut_only_if_asked_and_the_answer_says_so(client, route):
    refused = client.post(route, json=with_text(route, LONG))
    assert refused.status_code == 400
    assert f"has {14 if 'rank' in route else 13} tokens, but the model reads 8" in refused.text
    cut = client.post(route, json=with_text(route, LONG, truncate=True))
    assert (cut.status_code, cut.headers.get("X-Truncated")) == (200, "true")
    whole = client.post(route, json=with_text(route, "a", truncate=True))
    assert (whole.status_code, whole.headers.get("X-Truncated")) == (200, None)


def test_an_entrys_max_length_allows_a_cut_unless_the_request_declines(client):
    replies = client.batch([("cutting", LONG), ("cutting", "a b c a b c a")])
    assert [one.headers.get("X-Truncated") for one in replies] == ["true", None]
    assert replies[0].json()[0] == pytest.approx(replies[1].json()[0])
    assert client.post("cutting", json={"text": LONG, "truncate": False}).status_code == 400


def test_a_form_takes_the_same_options(client):
    sent = {"text": LONG, "truncate": "true", "truncation_direction": "Left", "top_k": "1"}
    assert client.post("classify", files=sent).json() == client.post("classify", "c a b c a b c").json()[:1]


@given(st.integers(1, 12), st.integers(1, 12), st.integers(3, 8), st.sampled_from(["left", "right"]))
def test_a_pair_is_cut_as_tokenizers_cuts_it(pair_task, first, second, limit, side):
    text, pair = (" ".join((WORDS[2:] * 2)[:count]) for count in (first, second))
    reference = paired_tokenizer()
    reference.enable_truncation(limit, direction=side)
    wanted = reference.encode(text, pair)
    found = pair_task.preprocess(
        Request({"text": text, "text_pair": pair, "max_length": limit, "truncation_direction": side})
    )
    assert (found["input_ids"][0].tolist(), found["token_type_ids"][0].tolist()) == (
        wanted.ids,
        wanted.type_ids,
    )


@pytest.fixture(scope="module")
def pair_task(assemble):
    files = {"tokenizer.json": paired_tokenizer().to_str()}
    return assemble(None, files=files, task="text-classification", tokenizer=".")[0]


def test_pairs_may_be_lists(client):
    wanted = client.post("classify", json=[{"text": "a", "text_pair": "b"}, "c"]).json()
    assert client.post("classify", json={"inputs": [["a", "b"], ["c"]]}).json() == wanted
    assert client.post("classify", b'[["a", "b"], ["c"]]').json() == wanted
    assert client.post("embed", json={"inputs": [["a", "b"]]}).status_code == 400


@pytest.mark.parametrize("route", ["embed", "v1/embeddings"])
def test_each_request_of_a_batch_is_normalised_as_it_asks(client, route):
    replies = client.batch((route, with_text(route, "a b", normalize=one)) for one in (True, False))
    unit, plain = (
        torch.tensor(one.json() if route == "embed" else one.json()["data"][0]["embedding"])
        for one in replies
    )
    assert float(plain.norm()) != pytest.approx(1, abs=0.01)
    torch.testing.assert_close(unit, plain / plain.norm())


def test_a_ranker_takes_the_options_of_text_embeddings_inference(client):
    best = client.post("rank", json=BODIES["rank"]).json()[0]
    [raw] = client.post(
        "rank", json={**BODIES["rank"], "raw_scores": True, "return_text": True, "top_n": 1}
    ).json()
    logit = pytest.approx(math.log(best["score"] / (1 - best["score"])), abs=1e-5)
    assert raw == {"index": best["index"], "score": logit, "text": BODIES["rank"]["texts"][best["index"]]}


def test_a_ranker_that_ends_in_a_sigmoid_gets_no_second_one(client):
    plain, own = (client.post(name, json=BODIES["rank"]).json() for name in ("rank", "sigmoid"))
    assert [one["score"] for one in own] == pytest.approx([one["score"] for one in plain])


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("unit", {"inputs": "a", "normalize": False}, "own graph"),
        ("sigmoid", {**BODIES["rank"], "raw_scores": True}, "ends in a sigmoid"),
        ("own", {"inputs": "a", "parameters": {"top_k": 1}}, "would ignore `top_k`"),
        ("embed", {"inputs": "a", "dimensions": 2}, "have 3"),
        ("embed", {"inputs": "a", "normalize": "no"}, "`normalize`"),
        ("embed", {"inputs": "a", "parameters": 1}, "an object"),
        ("embed", {"inputs": "a", "input_ids": [1]}, "would ignore `input_ids`"),
        ("embed", {"inputs": "a", "options": {"normalize": False}}, "would ignore `options`"),
        (
            "embed",
            {"inputs": "a", "normalize": True, "parameters": {"normalize": False}},
            "another beside it",
        ),
        ("embed", {"inputs": "a" + " " * 100_000 + "b"}, "over 100,000 characters"),
        ("classify", {"inputs": "a", "parameters": {"top_k": 0}}, "`top_k`"),
        ("classify", {"inputs": "a", "truncate": True, "truncation": False}, "not both"),
        ("classify", {"inputs": [["a b", "c"]], "max_length": 2}, "cannot be cut"),
    ],
)
def test_what_cannot_be_honoured_is_refused(client, route, body, words):
    reply = client.post(route, json=body)
    assert (reply.status_code, words in reply.text) == (400, True), reply.text


@given(
    st.sampled_from(sorted(BODIES)),
    st.booleans(),
    st.sampled_from(["seed", "pooling", "lora_id", "ids", "requestId", "user", "Meta-Data"])
    | st.text("xyZ_0"),
    st.sampled_from([None, False, True, 0, 2, 0.5, "", "a", [], [1], {}, {"a": 1}]),
)
def test_an_unknown_field_is_refused_unless_it_is_bookkeeping(client, route, is_parameter, name, value):
    added = {"parameters": {name: value}} if is_parameter else {name: value}
    reply = client.post(route, json=BODIES[route] | added)
    if reply.status_code != 400:
        assert name in BOOKKEEPING | {"requestId", "Meta-Data"}
        assert reply.json() == client.post(route, json=BODIES[route]).json()


@pytest.mark.parametrize("route", BODIES)
def test_nan_is_a_fault_of_the_model(client, route):
    reply = client.post(route, json=with_text(route, "h"))
    assert (reply.status_code, "NaN" in reply.text) == (500, True), reply.text


def test_index_to_name_is_not_implied_for_one_of_several_classifiers(client):
    assert {one["label"] for one in client.post("classify", "a").json()} == {"0", "1", "2"}
    [warning] = entry_of(client, "classify")["failures"]
    assert "another model's" in warning["message"]


def test_a_long_context_model_has_a_limit_for_the_request_and_small_calls(assemble, counted):
    module = counted(traced(Reordered()))
    files = {"tokenizer.json": tokenizer_json()}
    task, model = assemble(module, Model, files, task="text-embedding", tokenizer=".", max_length=30_000)
    assert task.warm_up(model)
    module.shapes.clear()
    model.predict([["a " * 1024] * 5 + ["a " * 3000] * 2])
    assert module.shapes == [[4, 1024], [1, 1024], [1, 3000], [1, 3000]]
    with pytest.raises(BadRequest, match="262,144 tokens"):
        model.predict([["a " * 30_000] * 9])


CAPPED = """
import resource, sys
from loadbay.testing import Client

ligature = chr(0xFDFA)  # It becomes 18 characters.
with Client(sys.argv[1]) as client:
    assert client.post("embed", "a").status_code == 200
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    for route, body in [
        ("embed", {"inputs": "." * 1_000_000}),
        ("embed", {"inputs": [ligature * 100_000] * 2}),
        ("embed", {"inputs": ["." * 3900] * 256}),
        ("long", {"inputs": ["." * 3900] * 256}),
        ("long", {"inputs": ["." * 4000] * 65}),
        ("classify", {"inputs": [["." * 500_000, "?" * 500_000]]}),
        ("classify", {"inputs": ["a"] * 256, "top_k": None}),
        ("rank", {"query": "." * 1950, "texts": ["?" * 1950] * 256}),
    ]:
        print(client.post(route, json={**body, "truncate": True}).status_code)
    assert client.post("embed", "a").status_code == 200
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 << 20
"""


@pytest.mark.long
def test_the_costliest_requests_are_answered_or_refused_under_2_gib(archive):
    """Eager attention holds every head's scores for a whole call, as an ONNX graph does."""
    for name, head, keys in [
        ("embed", "Model", {"num_attention_heads": 16}),
        ("long", "Model", {"max_position_embeddings": 4096}),
        ("classify", "ForSequenceClassification", {"num_labels": 20_000}),
        ("rank", "ForSequenceClassification", {"num_labels": 1}),
    ]:
        keys = {"max_position_embeddings": 512, "num_hidden_layers": 1, **keys}
        folder = hf_models.bert(archive.folder / name, head, **keys)
        hf_models.edit(folder / "config.json", attn_implementation="eager")
        hf_models.edit(folder / "tokenizer_config.json", model_max_length=4096)
    archive.config(
        "models: {embed: {path: embed}, long: {path: long}, classify: {path: classify},"
        " rank: {path: rank, task: text-ranking}}"
    )
    run = subprocess.run([sys.executable, "-c", CAPPED, archive.folder], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    assert run.stdout.split() == ["200", "200", "200", "400", "200", "200", "400", "200"]
