"""A batch of JSON tensors is decoded, run and written at once. No client can tell."""

import json
from random import Random

import pytest
import torch

from loadbay.models.tasks.tensor import TensorTask


class Double(torch.nn.Module):
    def forward(self, x):
        return x * 2


class Named(torch.nn.Module):
    def forward(self, x):
        return {"half": x.to(torch.bfloat16), "positive": x > 0, "none": x[..., :0]}


class Total(torch.nn.Module):
    def forward(self, x):
        return x.sum()


class Picky(torch.nn.Module):
    def forward(self, x):
        if bool((x == 7).any()):
            raise ValueError("seven")
        return x.add_(1) @ torch.ones(2, 1)


MODELS = {
    "double": (Double, ""),
    "whole": (Double, ", warmup: {shape: [1, 2], dtype: int8}"),
    "flat": (Double, ", warmup: {shape: [2]}"),
    "named": (Named, ""),
    "total": (Total, ""),
    "picky": (Picky, ""),
}
ODD_VALUES = [7, 0.5, 300, 1e39, True, None, "1", [], {}]
ODD_BODIES = [
    "",
    "[]",
    "[[]]",
    "3",
    "[1, 2]",
    "[[1, 2, 3]]",
    "[[[1, 2]]]",
    '{"x": [[1, 2]]}',
    "\ufeff[[1, 2]]",
    "[[",
]


def random_request(random, model):
    def value():
        return random.choice(ODD_VALUES) if random.random() < 0.02 else random.randint(-9, 9)

    rows = [value() if model == "flat" else [value(), value()] for _ in range(random.randint(1, 3))]
    body = random.choice(ODD_BODIES) if random.random() < 0.1 else json.dumps(rows)
    media_type = random.choice(["application/json"] * 30 + ["application/octet-stream", "text/csv"])
    return {"route": model, "data": body, "headers": {"Content-Type": media_type}}


@pytest.fixture
def client(archive):
    for name, (module, _) in MODELS.items():
        torch.jit.script(module()).save(archive.folder / f"{name}.pt")
    entries = (f"{name}: {{path: {name}.pt, batch: true{keys}}}" for name, (_, keys) in MODELS.items())
    archive.config(f"models: {{{', '.join(entries)}}}")
    return archive.client()


def without_id(reply):
    headers = {name: value for name, value in reply.headers.items() if name.lower() != "x-request-id"}
    return reply.status_code, headers, reply.content


def test_batch_answers_as_its_requests_do_one_by_one(client, monkeypatch):
    joined, answer_joined = [], TensorTask.answer_joined

    def noted(task, *args):
        joined.append(task.spec.name)
        return answer_joined(task, *args)

    monkeypatch.setattr(TensorTask, "answer_joined", noted)
    statuses = set()
    for seed in range(120):
        random, model = Random(seed), list(MODELS)[seed % len(MODELS)]
        requests = [random_request(random, model) for _ in range(random.randint(2, 5))]
        replies = client.batch(requests)
        alone = [client.post(**one) for one in requests]
        assert list(map(without_id, replies)) == list(map(without_id, alone)), seed
        statuses |= {reply.status_code for reply in replies}
    assert statuses == {200, 400, 500}
    assert all(3 <= joined.count(model) < 20 for model in MODELS)
