"""A worker follows the edits of its repository, and of its own config."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from loadbay import check
from tests.support.archives import entry_of, eventually
from tests.support.repositories import Repository, factor, messages, wait_for_factor
from tests.support.traffic import traffic

CLASSES = """
    class Counter(Model):
        calls = 0

        def inference(self, inputs):
            self.calls += 1
            return [torch.as_tensor(one) * self.calls for one in inputs]

    class Gated(Model):
        def inference(self, inputs):
            open(self.options["gate"] + ".entered", "w").close()
            while not os.path.exists(self.options["gate"]):
                time.sleep(0.01)
            return [torch.as_tensor(one) * 7 for one in inputs]

    class Slow(Gated):
        def load(self):
            self.inference([])

    class Via(Model):
        def inference(self, inputs):
            return self.uses["a"].inference(inputs)
"""


def test_edits_add_swap_and_remove_models_and_leave_the_others_loaded(archive, repository):
    repository.classes(CLASSES)
    stays = {"class": "mine:Counter"}
    repository.models(stays=stays, a=repository.times(2))
    client = archive.client()
    assert (factor(client, "stays"), factor(client, "a"), factor(client, "b")) == (1, 2, 404)
    with traffic(partial(factor, client, "a")) as (answers,):
        repository.models(b=repository.times(5), stays=stays, a=repository.times(3))
        wait_for_factor(client, "b", 5)
        eventually(lambda: answers[-1] == 3)
    assert set(answers) <= {2, 3}
    repository.models(stays=stays, b=repository.times(5))
    wait_for_factor(client, "a", 404)
    assert factor(client, "stays") == 2
    assert set(client.get("_status").json()["models"]) == {"stays", "b"}


def test_a_removed_model_answers_the_request_that_it_holds(archive, repository, tmp_path):
    repository.classes(CLASSES)
    gate = tmp_path / "gate"
    repository.models(a=repository.times(2), slow={"class": "mine:Gated", "options": {"gate": str(gate)}})
    client = archive.client()
    with ThreadPoolExecutor() as pool:
        held = pool.submit(factor, client, "slow")
        eventually((tmp_path / "gate.entered").exists)
        repository.models(a=repository.times(2))
        eventually(lambda: "slow" not in client._engine._manager.store)
        gate.touch()
        assert held.result() == 7


def test_a_removed_model_stays_while_a_pipeline_needs_it(archive, repository):
    repository.classes(CLASSES)
    via = {"class": "mine:Via", "uses": "a"}
    repository.models(a=repository.times(2), via=via)
    client = archive.client()
    repository.models(via=via)
    eventually(lambda: "stays while via needs it" in messages(client, "a"))
    assert factor(client, "via") == 2
    repository.models(b=repository.times(3))
    wait_for_factor(client, "a", 404)


def test_a_pipeline_follows_its_peers_new_entry(archive, repository):
    repository.classes(CLASSES)
    via = {"class": "mine:Via", "uses": "a"}
    repository.models(a=repository.times(2), via=via)
    client = archive.client()
    before = entry_of(client, "via")["revision"]
    repository.models(a=repository.times(3), via=via)
    wait_for_factor(client, "via", 3)
    assert entry_of(client, "via")["revision"] != before


@pytest.mark.parametrize(
    "text",
    ["models: [", "", "# nothing yet\n", "models:\n", "models:\n  a:\n    path: times2.pt\n  b", None],
    ids=["unparsable", "empty", "comment", "no-entries", "cut", "vanished"],
)
def test_an_unusable_config_changes_nothing_and_is_reported(archive, repository, text):
    entries = {"a": repository.times(2), "b": repository.times(3)}
    repository.models(**entries)
    client = archive.client()
    if text is None:
        (repository.folder / "model-config.yaml").unlink()
    else:
        repository.config(text)
    eventually(lambda: "last good state still serves" in messages(client))
    assert (factor(client, "a"), factor(client, "b"), client.get("_ready").status_code) == (2, 3, 200)
    repository.models(**entries)
    eventually(lambda: not messages(client))


def test_a_config_that_is_open_for_writing_is_not_read(archive, repository):
    repository.models(a=repository.times(2), b=repository.times(3))
    client = archive.client()
    with (repository.folder / "model-config.yaml").open("w") as file:
        print("models:\n  a: {path: times3.pt}", file=file, flush=True)
        eventually(lambda: "still writing" in messages(client))
        assert (factor(client, "a"), factor(client, "b")) == (2, 3)
        print("  b: {path: times3.pt}", file=file)
    wait_for_factor(client, "a", 3)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"pth": "times3.pt"}, "Unknown key"),
        ({"path": "absent.pt"}, "absent.pt"),
        ({"path": "cut.pt"}, "cut.pt"),
    ],
)
def test_a_bad_entry_affects_that_entry_alone_and_after_a_restart_too(archive, repository, entry, cause):
    repository.truncated("cut.pt")
    repository.models(a=repository.times(2))
    with archive.client() as client:
        repository.models(a=entry, new=entry, b=repository.times(3))
        wait_for_factor(client, "b", 3)
        eventually(lambda: cause in messages(client, "a") and cause in messages(client, "new"))
        assert (factor(client, "a"), factor(client, "new"), client.get("_ready").status_code) == (2, 503, 200)
    client = archive.client()
    assert (factor(client, "a"), factor(client, "b")) == (2, 3)
    assert cause in messages(client, "a")
    repository.models(a=repository.times(3))
    wait_for_factor(client, "a", 3)
    eventually(lambda: not messages(client, "a"))


def test_a_file_that_arrives_after_its_entry_is_loaded(archive, repository):
    repository.models(a=repository.times(2))
    client = archive.client()
    repository.models(a={"path": "late.pt"}, b={"path": "late.pt"})
    wait_for_factor(client, "b", 503)
    repository.replace("late.pt", 9)
    wait_for_factor(client, "a", 9)
    wait_for_factor(client, "b", 9)


def test_a_config_maps_symlink_swap_is_followed(archive, repository, tmp_path):
    def publish(version):
        files = Repository(repository.folder / f"..{version}")
        files.models(a={"path": str(repository.folder / repository.times(version)["path"])})
        (repository.folder / "..data_tmp").symlink_to(files.folder.name)
        (repository.folder / "..data_tmp").replace(repository.folder / "..data")

    publish(2)
    (repository.folder / "model-config.yaml").symlink_to("..data/model-config.yaml")
    client = archive.client()
    publish(3)
    shutil.rmtree(repository.folder / "..2")
    wait_for_factor(client, "a", 3)


def test_after_a_restart_a_broken_repository_gives_way_to_its_last_good_state(archive, repository):
    repository.models(a=repository.times(2), alias={"split": {"a": 1}})
    archive.client().close()
    repository.config("models: [")
    client = archive.client()
    assert (factor(client, "alias"), client.get("_ready").status_code) == (2, 200)
    assert "last good state" in messages(client)
    assert not check(archive.folder).ok


def test_a_repository_that_was_never_read_is_not_ready_until_it_appears(archive, repository):
    client = archive.client()
    assert (client.get("_ready").status_code, factor(client, "a")) == (503, 503)
    repository.models(a=repository.times(2))
    wait_for_factor(client, "a", 2)
    assert client.get("_ready").status_code == 200


def test_the_archives_own_config_is_followed_and_keys_that_need_a_new_worker_are_named(archive):
    own = Repository(archive.folder)
    own.models(a=own.times(2), b=own.times(3))
    client = archive.client()
    settings = "batchSize: 8\nloadbay: {memory_budget: 1GiB, default: b}\n"
    archive.config(settings + "models: {a: {path: times3.pt}, b: {path: times3.pt}}\n")
    wait_for_factor(client, "a", 3)
    assert "`batchSize`, `loadbay.memory_budget` needs a new worker" in messages(client)
    assert factor(client, "") == 3


def test_an_archive_and_its_repository_each_have_their_own_module_of_one_name(
    archive, repository, monkeypatch
):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    source = "class Times(Model):\n  def inference(self, inputs):\n    return [[[{}]] for _ in inputs]"
    archive.classes(source.format(2))
    repository.classes(source.format(3))
    repository.models(theirs={"class": "mine:Times"})
    archive.config(f"loadbay: {{repository: {repository.folder}}}\nmodels: {{own: {{class: 'mine:Times'}}}}")
    client = archive.client()
    assert (factor(client, "own"), factor(client, "theirs")) == (2, 3)
    repository.classes(source.format(4))
    wait_for_factor(client, "theirs", 4)
    assert factor(client, "own") == 2


def test_check_follows_the_repository(archive, repository):
    repository.models(a=repository.times(2), b={"path": "absent.pt"})
    (failure,) = check(archive.folder).failures
    assert (failure.model, failure.where) == ("b", "repository/model-config.yaml:5")


def test_an_entry_that_is_rolled_back_while_it_loads_never_answers(archive, repository, tmp_path, caplog):
    repository.classes(CLASSES)
    repository.models(a=repository.times(2))
    client, gate = archive.client(), tmp_path / "gate"
    repository.models(a={"class": "mine:Slow", "options": {"gate": str(gate)}})
    eventually((tmp_path / "gate.entered").exists)
    repository.models(a=repository.times(2), b=repository.times(3, load="lazy"))
    eventually(lambda: "b" in client.get("_status").json()["models"])
    with caplog.at_level("INFO"), traffic(partial(factor, client, "a")) as (answers,):
        gate.touch()
        wait_for_factor(client, "b", 3)
        client._engine._manager._queue.stop()
    assert set(answers) == {2}
    assert "a is ready" not in caplog.text


def test_a_removed_class_leaves_no_thread(archive, repository):
    repository.classes(CLASSES)
    repository.models(a=repository.times(2), gone={"class": "mine:Counter"})
    client, before = archive.client(), set(threading.enumerate())
    assert factor(client, "gone") == 1
    (runner,) = (one for one in set(threading.enumerate()) - before if one.name == "loadbay-runner")
    repository.models(a=repository.times(2))
    eventually(lambda: not runner.is_alive())


def test_an_edit_with_a_mistyped_setting_is_not_told_to_restart(archive):
    own = Repository(archive.folder)
    own.models(a=own.times(2))
    client = archive.client()
    archive.config("loadbay: {memory_budgt: 1GiB}\nmodels: {a: {path: times2.pt}}\n")
    assert "Did you mean `memory_budget`?" in eventually(lambda: messages(client))
    assert "new worker" not in messages(client)
