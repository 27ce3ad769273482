import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

from loadbay import BadRequest, Request
from loadbay.failures import LoadError

WORDS = ["[PAD]", "[UNK]", *"abcdefgh"]
TEXTS = ["a b c", "d", "e f g", "h a b c d"]


def tokenizer_json():
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer.to_str()


FILES = {"tokenizer.json": tokenizer_json()}


class Tokenwise(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(len(WORDS), 3)

    def forward(self, input_ids):
        return {"last_hidden_state": self.table(input_ids)}


class Masked(Tokenwise):
    def forward(self, ids, mask):
        return ((self.table(ids) * mask[..., None]).sum(1),)


class Reordered(Tokenwise):
    def forward(self, input_ids, token_type_ids, attention_mask):
        return (self.table(input_ids + token_type_ids) * attention_mask[..., None]).sum(1)


class Unmasked(Tokenwise):
    def forward(self, ids, mask):
        return self.table(ids).sum(1)


class OneRow(Tokenwise):
    def forward(self, ids, mask):
        return self.table(ids).reshape(1, -1, 3).sum(1)


class OneLength(Tokenwise):
    def forward(self, ids, mask):
        return (self.table(ids) * mask.reshape(-1, 8, 1)).sum(1)


def traced(module):
    count = module.forward.__code__.co_argcount - 1
    return torch.jit.trace(module, (torch.ones(1, 8, dtype=torch.long),) * count, strict=False)


def rows(module, text):
    return module.table.weight[[WORDS.index(word) for word in text.split()]].detach()


@pytest.fixture(scope="module")
def embedder(assemble):
    return assemble(traced(Tokenwise()), files=FILES, task="text-embedding", tokenizer=".")[1]


@pytest.mark.parametrize(
    ("kind", "calls"), [(Masked, 1), (Reordered, 1), (Unmasked, 3), (OneRow, 4), (OneLength, 1)]
)
def test_a_batch_takes_the_fewest_calls_that_change_no_result(assemble, counted, kind, calls):
    eager = kind()
    module = counted(traced(eager))
    task, model = assemble(module, files=FILES, task="text-classification", tokenizer=".", max_length=8)
    assert task.warm_up(model)
    module.shapes.clear()
    for text, result in zip(TEXTS, model.predict(TEXTS), strict=True):
        wanted = {str(at): score for at, score in enumerate(rows(eager, text).sum(0).softmax(0).tolist())}
        assert {one["label"]: one["score"] for one in result} == pytest.approx(wanted, abs=1e-6)
    assert len(module.shapes) == calls


@pytest.mark.parametrize("pooling", ["mean", "cls"])
@pytest.mark.parametrize("normalize", [True, False])
def test_embeddings_are_pooled_over_real_tokens(assemble, pooling, normalize):
    eager = Tokenwise()
    keys = {"pooling": pooling, "normalize": normalize, "tokenizer": "tokenizer.json"}
    task, model = assemble(traced(eager), files=FILES, task="text-embedding", **keys)
    assert task.warm_up(model)
    many, last = model.predict([TEXTS[:3], TEXTS[3]])
    for text, found in zip(TEXTS, [*many, last], strict=True):
        wanted = rows(eager, text).mean(0) if pooling == "mean" else rows(eager, text)[0]
        assert found == pytest.approx((wanted / wanted.norm() if normalize else wanted).tolist(), abs=1e-6)


def test_every_way_to_send_a_text_gives_the_same_result(embedder):
    bodies = [
        b"a b",
        b'"a b"',
        {"text": "a b"},
        {"inputs": "a b"},
        Request(files={"text": b"a b", "id": b"7"}),
    ]
    assert embedder.predict(bodies) == embedder.predict(["a b"]) * len(bodies)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "empty"),
        (" ", "empty"),
        (b"\xff\xfe\xfa", "not UTF-8"),
        ({"txt": "a"}, "send a string"),
        (["a", 1], "send a string"),
        (["a"] * 257, "256 texts"),
        (["a" * 600_000] * 2, "1,000,000 characters"),
        (["\ud800"], "surrogate"),
        (Request(b"a", {"content-type": "image/png"}), "not image/png"),
    ],
)
def test_bad_text_is_refused_with_its_reason(embedder, body, message):
    with pytest.raises(BadRequest, match=message):
        embedder.predict([body])


@pytest.mark.parametrize(("saved", "key", "length"), [(6, 4, 4), (6, None, 6), (1e30, None, 512)])
def test_long_texts_are_cut_to_the_first_limit_given(assemble, saved, key, length):
    files = {**FILES, "tokenizer_config.json": f'{{"model_max_length": {saved}}}'}
    task, _ = assemble(None, files=files, task="text-embedding", tokenizer=".", max_length=key)
    assert task.preprocess(Request({"text": "a " * 600, "truncate": True}))["input_ids"].shape == (1, length)


@pytest.mark.parametrize(
    ("files", "kind"), [({}, "artifact_missing"), ({"tokenizer.json": "{"}, "artifact_corrupt")]
)
def test_a_bad_tokenizer_is_a_failure_at_its_line(assemble, files, kind):
    with pytest.raises(LoadError) as caught:
        assemble(None, files=files, task="text-embedding", tokenizer=".")
    assert (caught.value.failures[0].kind, caught.value.failures[0].where) == (kind, "model-config.yaml:5")
