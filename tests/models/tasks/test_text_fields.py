"""A request's fields are read or refused, and never dropped."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, processors

from loadbay import BadRequest, Model, Request
from tests.models.tasks.test_text import WORDS, Reordered, tokenizer_json, traced


def files():
    tokenizer = Tokenizer.from_str(tokenizer_json())
    tokenizer.post_processor = processors.TemplateProcessing("$A", "$A:0 $B:1")
    return {"tokenizer.json": tokenizer.to_str()}


@pytest.fixture(scope="module")
def module():
    return Reordered()


@pytest.fixture(scope="module")
def classifier(assemble, module):
    return assemble(traced(module), files=files(), task="text-classification", tokenizer=".")[1]


@pytest.mark.parametrize(
    "body",
    [
        {"text": "a b", "text_pair": "c"},
        {"inputs": {"text": "a b", "text_pair": "c"}},
        {"text": "a b", "text_pair": "c", "request_id": "7", "prompt_name": None},
        b'{"text": "a b", "text_pair": "c"}',
        Request(files={"text": b"a b", "text_pair": b"c"}),
        Request(b"a b", files={"data": b"a b", "text_pair": b"c"}),
    ],
)
def test_a_pair_is_scored_as_a_pair(classifier, module, body):
    ids = torch.tensor([[WORDS.index(word) for word in "abc"]])
    wanted = module(ids, torch.tensor([[0, 0, 1]]), torch.ones_like(ids))[0].softmax(0).tolist()
    [answer] = classifier.predict([body])
    assert [one["score"] for one in answer] == pytest.approx(sorted(wanted, reverse=True))


def test_lists_of_pairs_equal_the_pairs_alone(classifier):
    pairs = [{"text": "a", "text_pair": "c"}, {"text": "b", "text_pair": "d e"}]
    bodies = [pairs, {"inputs": pairs}, {"text": ["a", "b"], "text_pair": ["c", "d e"]}]
    assert classifier.predict(bodies) == [classifier.predict(pairs)] * 3


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"text": "a", "hypothesis": "b"}, "would ignore `hypothesis`"),
        ({"text": "a", "inputs": "b"}, "not both"),
        ({"text": ["a", "b"], "text_pair": ["c"]}, "2 texts, but `text_pair` has 1"),
        ({"text": "a", "text_pair": 5}, "one string"),
        ({"text": "a", "text_pair": " "}, "empty"),
        (Request(files={"text": b"a", "text2": b"b"}), "would ignore `text2`"),
    ],
)
def test_a_field_that_cannot_be_used_is_named(classifier, body, message):
    with pytest.raises(BadRequest, match=message):
        classifier.predict([body])


def test_an_embedder_refuses_a_pair(assemble, module):
    _, embedder = assemble(traced(module), files=files(), task="text-embedding", tokenizer=".")
    with pytest.raises(BadRequest, match="would ignore `text_pair`"):
        embedder.predict([{"text": "a", "text_pair": "b"}])


def test_a_class_may_read_fields_of_its_own(assemble, module, classifier):
    class Logged(Model):
        def preprocess(self, request):
            self.language = request.json()["language"]
            return super().preprocess(request)

    _, model = assemble(traced(module), Logged, files(), task="text-classification", tokenizer=".")
    assert model.predict([{"text": "a", "language": "en"}]) == classifier.predict(["a"])


KEYS = st.sampled_from(["text", "inputs", "text_pair", "other"])
JSON = st.recursive(
    st.sampled_from(["a", "", 1, None]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(JSON)
def test_any_json_is_scored_or_refused(classifier, body):
    try:
        [answer] = classifier.predict([Request(body)])
    except BadRequest:
        return
    for classes in answer if isinstance(answer[0], list) else [answer]:
        assert sum(one["score"] for one in classes) == pytest.approx(1)
