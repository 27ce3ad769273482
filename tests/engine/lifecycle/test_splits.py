"""A split divides requests among its members, and each answer names the one that gave it."""

import shutil
from collections import Counter
from functools import partial

import pytest

from loadbay import check
from loadbay.testing import Client
from tests.support.archives import entry_of, eventually
from tests.support.repositories import ONES, factor, messages, wait_for_factor
from tests.support.traffic import traffic

CLASSES = """
    class Gated(Model):
        def load(self):
            while not os.path.exists(self.options["gate"]):
                time.sleep(0.01)

        def inference(self, inputs):
            return [torch.as_tensor(one) * 7 for one in inputs]

    class Twice(Model):
        def inference(self, inputs):
            return self.uses["both"].inference(self.uses["both"].inference(inputs))
"""


@pytest.fixture(autouse=True)
def seeded():
    from loadbay.engine.lifecycle import splits

    splits._random.seed(0)


def counts(client, name, requests=60):
    return Counter(factor(client, name) for _ in range(requests))


def test_requests_are_divided_by_weight_and_answers_name_their_member(archive, repository):
    members = {"a": repository.times(2), "b": repository.times(3), "off": repository.times(4)}
    repository.models(**members, both={"split": {"a": "90%", "b": 10, "off": 0}})
    client = archive.client()
    replies = client.batch([("both", ONES)] * 1000)
    seen = Counter(
        (one.json()[0][0], one.headers["X-Model"], one.headers["X-Model-Revision"]) for one in replies
    )
    a, b = (2, "a", entry_of(client, "a")["revision"]), (3, "b", entry_of(client, "b")["revision"])
    assert set(seen) == {a, b}
    assert 70 < seen[b] < 130
    assert "10% to b" in client.get("_ui").text


def test_a_failed_or_loading_member_gets_nothing_while_another_can_answer(archive, repository, tmp_path):
    repository.classes(CLASSES)
    entries = {"a": repository.times(2), "bad": {"path": "absent.pt"}}
    repository.models(**entries, both={"split": {"a": 1, "bad": 9}}, none={"split": {"bad": 1}})
    client = archive.client()
    assert counts(client, "both").keys() == {2}
    assert (factor(client, "none"), entry_of(client, "none")["state"]) == (503, "failed")
    slow = {"class": "mine:Gated", "options": {"gate": str(tmp_path / "gate")}}
    repository.models(**entries, slow=slow, both={"split": {"a": 1, "slow": 1}})
    eventually(lambda: "slow" in entry_of(client, "both")["split"])
    assert counts(client, "both").keys() == {2}
    (tmp_path / "gate").touch()
    eventually(lambda: counts(client, "both").keys() == {2, 7})


def test_a_model_becomes_a_canary_is_promoted_and_becomes_a_model_again(archive, repository):
    old, new = repository.times(2), repository.times(3)
    repository.models(scorer=old)
    client = archive.client()
    with traffic(partial(factor, client, "scorer")) as (answers,):
        repository.models(old=old, v2=new, scorer={"split": {"old": 90, "v2": 10}})
        eventually(lambda: 3 in answers)
        repository.models(v2=new, scorer={"split": {"v2": 1}})
        eventually(lambda: set(answers[-200:]) == {3})
        repository.models(scorer=repository.times(4))
        eventually(lambda: answers[-1] == 4)
    assert set(answers) == {2, 3, 4}
    eventually(lambda: set(client.get("_status").json()["models"]) == {"scorer"})


def test_an_alias_moved_to_a_model_that_fails_stays_where_it_was(archive, repository):
    repository.models(old=repository.times(2), scorer={"split": {"old": 1}})
    client = archive.client()
    repository.models(v2={"path": "v2.pt"}, scorer={"split": {"v2": 1}})
    eventually(lambda: "v2" in messages(client, "scorer"))
    assert counts(client, "scorer").keys() == {2}
    repository.replace("v2.pt", 3)
    wait_for_factor(client, "scorer", 3)
    wait_for_factor(client, "old", 404)
    assert not messages(client, "scorer")


def test_lazy_members_load_when_they_are_asked(archive, repository):
    lazy = {"a": repository.times(2, load="lazy"), "b": repository.times(3, load="lazy")}
    repository.models(**lazy, inner={"split": {"a": 1, "b": 1}}, outer={"split": {"inner": 1}})
    client = archive.client()
    assert factor(client, "outer") in (2, 3)
    eventually(lambda: counts(client, "outer").keys() == {2, 3})


def test_a_pipeline_uses_one_member_for_a_whole_request_and_follows_the_weights(archive, repository):
    repository.classes(CLASSES)
    entries = {
        "a": repository.times(2),
        "b": repository.times(3),
        "twice": {"class": "mine:Twice", "uses": "both"},
    }
    repository.models(**entries, both={"split": {"a": 1, "b": 1}})
    client = archive.client()
    eventually(lambda: counts(client, "twice").keys() == {4, 9})
    repository.models(**entries, both={"split": {"b": 1}})
    eventually(lambda: counts(client, "twice").keys() == {9})


def test_a_revision_depends_on_the_files_and_the_entry_and_not_on_their_place(repository, tmp_path):
    repository.models(a=repository.times(2), other=repository.times(3), lazy=repository.times(2, batch=False))
    shutil.copytree(repository.folder, tmp_path / "elsewhere", copy_function=shutil.copyfile)
    revisions = []
    for folder in (repository.folder, tmp_path / "elsewhere"):
        with Client(folder) as client:
            revisions.append([entry["revision"] for entry in client.get("_status").json()["models"].values()])
    assert revisions[0] == revisions[1]
    assert len(set(revisions[0])) == 3


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"split": {"aa": 1}}, "Did you mean `a`?"),
        ({"split": {"a": 0}}, "weight above 0"),
        ({"split": {}}, "weight above 0"),
        ({"split": {"a": -1}}, "0"),
        ({"split": {"a": True}}, "not a weight"),
        ({"split": {"both": 1}}, "cycle"),
        ({"split": {"a": 1}, "timeout": 3}, "no effect on a split"),
    ],
)
def test_a_faulty_split_is_named(archive, repository, entry, message):
    repository.models(a=repository.times(2), both=entry)
    (failure,) = check(archive.folder).failures
    assert (failure.model, failure.kind) == ("both", "config_invalid")
    assert message in failure.message
