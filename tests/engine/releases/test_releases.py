"""Withdrawal, sticky keys, shadows and last errors, through the test client."""

import json
import subprocess
import sys
from collections import Counter
from datetime import datetime

import pytest

from loadbay import check
from loadbay.answer import Answer
from loadbay.api.report import merge
from loadbay.engine.releases.agreement import agree
from tests.support.archives import entry_of, eventually
from tests.support.repositories import ONES, factor, messages

CLASSES = """
    class Times(Model):
        def preprocess(self, request):
            if self.options.get("refuses"):
                raise BadRequest("Not for me.")
            return request.json()

        def inference(self, inputs):
            while os.path.exists(self.options.get("hold", "")):
                time.sleep(0.01)
            if self.options.get("fails"):
                raise KeyError("no such feature")
            return [torch.as_tensor(one) * self.options.get("by", 3) for one in inputs]

    class Via(Model):
        def inference(self, inputs):
            return self.uses["both"].inference(inputs)
"""


@pytest.fixture
def times(repository):
    repository.classes(CLASSES)
    return lambda **options: {"class": "mine:Times", "options": options}


def counts(client, name="both", requests=100):
    return Counter(factor(client, name) for _ in range(requests))


def test_a_failing_member_is_withdrawn_until_it_or_the_split_changes(archive, repository, times, caplog):
    entries = {"a": times(by=2), "bad": times(fails=True), "via": {"class": "mine:Via", "uses": "both"}}
    repository.models(**entries, both={"split": {"a": 1, "bad": 1}})
    client = archive.client()
    assert 0 < counts(client, requests=200)[500] <= 20
    assert counts(client).keys() == {2}
    eventually(lambda: counts(client, "via", 30).keys() == {2})
    entry = entry_of(client, "both")
    assert entry["state"] == "ready"
    assert entry["members"]["bad"]["withdrawn"] and not entry["members"]["a"]["withdrawn"]
    assert entry["members"]["bad"]["errors"] == entry["members"]["bad"]["requests"] > 0
    assert "no such feature" in messages(client, "both")
    assert "`bad` is withdrawn" in caplog.text

    repository.models(**entries, both={"split": {"a": 2, "bad": 1}})
    eventually(lambda: 500 in counts(client, requests=5))
    eventually(lambda: counts(client) and entry_of(client, "both")["members"]["bad"]["withdrawn"])
    repository.models(**entries | {"bad": times()}, both={"split": {"a": 2, "bad": 1}})
    eventually(lambda: counts(client).keys() == {2, 3})
    assert not messages(client, "both")


def test_refusals_do_not_count_and_the_last_member_stays(archive, repository, times):
    entries = {"a": times(by=2), "picky": times(refuses=True), "bad": times(fails=True)}
    repository.models(**entries, both={"split": {"a": 1, "picky": 1}}, alias={"split": {"bad": 1, "a": 0}})
    client = archive.client()
    assert counts(client, requests=200)[400] > 60
    assert entry_of(client, "both")["members"]["picky"] == {"requests": 0, "errors": 0, "withdrawn": False}
    assert "last_error" not in entry_of(client, "picky")
    assert counts(client, "alias", 40) == {500: 40}

    client.post("alias", json=ONES, headers={"X-Request-ID": "mine-7"})
    error = entry_of(client, "bad")["last_error"]
    assert error == entry_of(client, "alias")["last_error"]
    assert (error["type"], error["request_id"]) == ("InferenceFailure", "mine-7")
    assert "no such feature" in error["message"]
    assert datetime.strptime(error["time"], "%Y-%m-%dT%H:%M:%S.%f%z").utcoffset().seconds == 0


def test_a_sticky_key_draws_the_same_member_in_any_process_even_if_it_is_idle(archive, repository):
    members = {"a": repository.times(2), "b": repository.times(3, load="lazy")}
    repository.models(**members, both={"split": {"a": 1, "b": 1}})
    client = archive.client()
    drawn = [
        client.post("both", json=ONES, headers={"x-sticky-key": str(n)}).headers["X-Model"] for n in range(30)
    ]
    script = (
        "from loadbay.engine.lifecycle.splits import pick_by_key\n"
        "print(*(pick_by_key({'b': 5, 'a': 5}, str(n)) for n in range(30)))"
    )
    assert drawn == subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(drawn) == {"a", "b"}


def test_a_shadow_is_compared_and_never_touches_the_real_answer(archive, repository, times, tmp_path):
    hold = tmp_path / "hold"
    shadows = {
        "close": times(by=2.000001),
        "far": times(),
        "bad": times(fails=True),
        "slow": times(hold=str(hold)),
    }
    entries = {f"with-{name}": {"split": {"a": 1}, "shadow": name} for name in shadows}
    repository.models(a=times(by=2), **shadows, **entries, plain=times(by=3) | {"shadow": "far"})
    client = archive.client()

    def figures(name, requests):
        eventually(lambda: entry_of(client, name)["shadow"]["requests"] == requests)
        return [entry_of(client, name)["shadow"][key] for key in ("errors", "agreed", "dropped")]

    for name, expected in {"close": [0, 5, 0], "far": [0, 0, 0], "bad": [5, 0, 0]}.items():
        assert counts(client, f"with-{name}", 5) == {2: 5}
        assert figures(f"with-{name}", 5) == expected
    assert counts(client, "plain", 5) == {3: 5}
    assert figures("plain", 5) == [0, 5, 0]
    assert entry_of(client, "with-bad")["members"]["a"] == {"requests": 5, "errors": 0, "withdrawn": False}
    assert "last_error" not in entry_of(client, "with-bad")

    hold.touch()
    assert counts(client, "with-slow", 30) == {2: 30}
    hold.unlink()
    assert figures("with-slow", 8) == [0, 0, 22]
    assert entry_of(client, "with-slow")["shadow"]["mean_seconds"] > 0


@pytest.mark.parametrize(
    ("one", "other", "agreed"),
    [
        ({"a": [0.5, 2], "b": "x"}, {"b": "x", "a": [0.50001, 2.0]}, True),
        ([0.5], [0.51], False),
        ([100_000], [100_001], False),
        ([True], [1], False),
        ([1], [1, 1], False),
        ({"id": 1}, {"id": 2}, False),
        ({"object": "list", "model": "a", "data": [1]}, {"object": "list", "model": "b", "data": [1]}, True),
    ],
)
def test_answers_agree_but_for_rounding(one, other, agreed):
    assert agree(Answer(json.dumps(one).encode()), Answer(json.dumps(other).encode())) is agreed


def test_the_workers_results_are_merged():
    def worker(number):
        shadow = {"model": "c", "requests": number, "errors": 0, "agreed": 1, "dropped": 2}
        entry = {
            "state": "ready",
            "failures": [],
            "last_error": {"time": f"2026-01-0{4 - number}"},
            "members": {"a": {"requests": 5, "errors": number, "withdrawn": number == 3}},
            "shadow": shadow | {"mean_seconds": number},
        }
        return {"pid": number, "versions": {}, "failures": [], "models": {"m": entry}}

    entry = merge([worker(1), worker(3)])["models"]["m"]
    assert entry["last_error"] == {"time": "2026-01-03"}
    assert entry["members"] == {"a": {"requests": 10, "errors": 4, "withdrawn": True}}
    assert (entry["shadow"]["requests"], entry["shadow"]["mean_seconds"]) == (4, 2.5)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"shadow": "aa"}, "Did you mean `a`?"),
        ({"shadow": "m"}, "the model itself"),
        ({"idle_timeout": 0}, "greater than 0"),
        ({"replicas": {"min": 3, "max": 2}}, "more than the `max`"),
        ({"replicas": {"min": 0, "max": 2}}, "`idle_timeout` unloads"),
        ({"replicas": {"max": 2, "mins": 1}}, "Did you mean `min`?"),
        ({"replicas": {"min": 2}}, "`replicas.max` is missing"),
        ({"replicas": {"max": 2}, "isolate": False}, "process of its own"),
    ],
)
def test_a_faulty_key_is_named(archive, repository, keys, message):
    repository.models(a=repository.times(2), m=repository.times(2, **keys))
    (failure,) = check(archive.folder).failures
    assert failure.model == "m" and message in failure.message
