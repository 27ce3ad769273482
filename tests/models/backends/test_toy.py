"""A backend that is one module and one registration works in every part of loadbay."""

import loadbay
from loadbay.failures import Kind
from tests.support.archives import eventually, failure_of


def answer(client, name):
    reply = client.post(name, json=[[1]])
    assert reply.status_code == 200, reply.text
    return reply.json()[0][0]


def report(client, name):
    return client.get("_status").json()["models"][name]


def test_toy_is_checked_and_planned(archive, toys):
    toys("good.toy", 2, 3, 5)
    toys("empty.toy")
    archive.scaler("net.pt")
    models = "good: {path: good.toy}, empty: {path: empty.toy}, net: {path: net.pt, backend: toy}"
    archive.config(f"models: {{{models}}}")
    result = loadbay.check(archive.folder)
    kinds = {failure.model: failure.kind for failure in result.failures if failure.model}
    assert kinds == {"empty": Kind.ARTIFACT_CORRUPT, "net": Kind.ARTIFACT_FORMAT}
    assert result["plan"]["models"]["good"] == {"bytes": 3, "device": "cpu", "shared": False}


def test_toy_is_served_beside_other_models_and_fails_alone(archive, toys):
    toys("good.toy", 2, 3)
    toys("empty.toy")
    archive.scaler("net.pt", 4, width=1)
    archive.config("models: {good: {path: good.toy}, empty: {path: empty.toy}, net: {path: net.pt}}")
    client = archive.client()
    assert (answer(client, "good"), answer(client, "net")) == (6, 4)
    assert report(client, "good").items() >= {"backend": "toy", "device": "cpu"}.items()
    assert failure_of(client.post("empty", json=[[1]]))["message"] == "empty.toy has no factors."


def test_toy_is_replaced(archive, toys):
    toys("net.toy", 2)
    archive.config("models: {net: {path: net.toy}}")
    client = archive.client()
    assert answer(client, "net") == 2
    toys("net.toy", 7)
    eventually(lambda: answer(client, "net") == 7)


def test_toy_is_evicted(archive, toys):
    toys("a.toy", 2, 1)
    toys("b.toy", 3, 1)
    models = "a: {path: a.toy, load: lazy}, b: {path: b.toy, load: lazy}"
    archive.config(f"loadbay: {{memory_budget: 3}}\nmodels: {{{models}}}")
    client = archive.client()
    assert (answer(client, "a"), answer(client, "b")) == (2, 3)
    assert report(client, "a").items() >= {"state": "idle", "evictions": 1}.items()
    assert answer(client, "a") == 2
