"""The lifecycle measures, describes and closes a module through its backend."""

from tests.models.backends.test_toy import answer, report
from tests.support import toy
from tests.support.archives import eventually


def test_toy_is_measured_and_described_by_its_backend(archive, toys):
    toys("net.toy", 2, 3, 5)
    archive.config("models: {net: {path: net.toy}}")
    assert report(archive.client(), "net").items() >= {"bytes": 3, "factors": [2, 3, 5]}.items()


def test_toy_is_closed_once_when_replaced_and_when_evicted(archive, toys):
    toys("a.toy", 2)
    toys("b.toy", 3, 1)
    models = "a: {path: a.toy, load: lazy}, b: {path: b.toy, load: lazy}"
    archive.config(f"loadbay: {{memory_budget: 2}}\nmodels: {{{models}}}")
    client = archive.client()
    assert (answer(client, "a"), toy.closed) == (2, [])
    toys("a.toy", 7)
    eventually(lambda: answer(client, "a") == 7 and toy.closed)
    assert toy.closed == [[2]]
    assert answer(client, "b") == 3
    eventually(lambda: len(toy.closed) > 1)
    assert toy.closed == [[2], [7]]
