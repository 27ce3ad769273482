import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest

from loadbay.checks import plan
from loadbay.engine.lifecycle import ledger, loader
from loadbay.engine.status.status_store import local_reports
from loadbay.host.memory import Room
from tests.support.archives import eventually, failure_of

ONE = [[1, 1]]
BYTES = 16
CHAIN = """
    class Chain(Model):
        def inference(self, inputs):
            for peer in self.uses.values():
                inputs = peer.inference(inputs)
            return inputs
"""


def zoo(archive, room, more="", count=4):
    """Lazy models m1, m2, ... that multiply by their number, under a budget for `room` of them."""
    archive.classes(CHAIN)
    for n in range(1, count + 1):
        archive.scaler(f"m{n}.pt", n)
    models = "".join(f"m{n}: {{path: m{n}.pt, load: lazy}}, " for n in range(1, count + 1))
    budget = f"loadbay: {{memory_budget: {room * BYTES}}}\n" if room else ""
    archive.config(f"{budget}models: {{{models}{more}}}")
    return archive.client()


def ask(client, *names):
    return [client.post(name, json=ONE).json()[0][0] for name in names]


def held(client):
    return {
        name for name, entry in client.get("_status").json()["models"].items() if entry["state"] == "ready"
    }


def test_least_recently_used_model_goes_and_is_unmapped(archive):
    client = zoo(archive, 2)
    assert ask(client, "m1", "m2", "m1", "m3") == [1, 2, 1, 3]
    assert held(client) == {"m1", "m3"}
    report = client.get("_status").json()
    assert report["models"]["m2"].items() >= {"state": "idle", "evictions": 1, "failures": []}.items()
    assert list(local_reports(client._engine.options.state_dir).values()) == [report]
    maps = Path("/proc/self/maps").read_text()
    assert [str(archive.folder / f"m{n}.pt") in maps for n in (1, 2, 3)] == [True, False, True]
    assert ask(client, "m2") == [2]


def test_without_a_budget_the_hosts_memory_is_the_limit(archive, monkeypatch):
    monkeypatch.setattr(ledger, "free_memory", lambda: Room(2 * BYTES, "on this host"))
    monkeypatch.setattr(ledger, "in_memory", lambda device: False)
    client = zoo(archive, None)
    assert ask(client, "m1", "m2", "m3") == [1, 2, 3]
    assert held(client) == {"m2", "m3"}


def test_eager_models_and_their_peers_stay(archive):
    archive.scaler("e.pt", 9)
    client = zoo(archive, 3, "e: {path: e.pt}, p: {class: 'mine:Chain', uses: m2}")
    assert ask(client, "m1", "m3", "m4") == [1, 3, 4]
    assert held(client) == {"e", "p", "m2", "m4"}


def test_lazy_pipeline_goes_before_its_peers(archive):
    client = zoo(archive, 2, "p: {class: 'mine:Chain', uses: [m2, m3], load: lazy}")
    assert ask(client, "m1", "m4", "p", "m3", "m1") == [1, 4, 6, 3, 1]
    assert held(client) == {"m3", "m1"}
    assert ask(client, "p") == [6]


def test_what_can_never_fit_fails_alone(archive):
    archive.scaler("wide.pt", width=4)
    more = "wide: {path: wide.pt, load: lazy}, p: {class: 'mine:Chain', uses: [m1, m2, m3], load: lazy}"
    client = zoo(archive, 2, more)
    ask(client, "m4")
    assert failure_of(client.post("wide", json=[[1] * 4]))["kind"] == "host_memory"
    assert held(client) == {"m4"}
    assert failure_of(client.post("p", json=ONE))["kind"] == "host_memory"
    assert ask(client, "m1", "m2", "m3") == [1, 2, 3]


def test_class_without_a_path_counts_as_measured(archive):
    archive.classes("class Own(Model):\n    def load(self): return torch.nn.Linear(2, 2, bias=False)", "own")
    client = zoo(archive, 1, "own: {class: 'own:Own', load: lazy}")
    ask(client, "own", "m1")
    assert held(client) == {"m1"}
    ask(client, "own")
    assert held(client) == {"own"}


def test_batch_that_names_more_models_than_fit_answers_all(archive):
    client = zoo(archive, 1)
    ask(client, "m4")
    answers = client.batch([(f"m{n}", ONE) for n in (1, 2, 4, 3, 1)])
    assert [answer.content for answer in answers] == [b"[[%d.0,%d.0]]" % (n, n) for n in (1, 2, 4, 3, 1)]
    assert client.get("_status").json()["models"]["m4"]["evictions"] == 1


def test_plan_does_not_warn_of_lazy_models_that_take_turns(archive):
    made = plan.make_plan(zoo(archive, 2)._engine.config)
    assert made.failures == ()
    assert made.required_bytes - made.runtime_bytes == min(4, 2 * made.workers.count) * BYTES


@pytest.mark.parametrize("put", [shutil.copyfile, shutil.copy2, os.replace])
@pytest.mark.parametrize("first", ["m2", "p", "outer"])
def test_replaced_file_is_loaded_again_also_through_pipelines(archive, put, first):
    client = zoo(archive, 2, "p: {class: 'mine:Chain', uses: m2}, outer: {class: 'mine:Chain', uses: p}")
    assert ask(client, "outer") == [2]
    put(archive.scaler("new.pt", 7), archive.folder / "m2.pt")
    assert ask(client, first) in ([[2], [7]] if put is os.replace else [[7]])
    eventually(lambda: ask(client, "m2", "p", "outer") == [7, 7, 7])


@pytest.mark.parametrize("mode", ["wb", "r+b"])
def test_half_written_file_gives_no_answer_until_it_is_whole(archive, mode):
    served, new = archive.scaler("a/w.pt", 2, width=64), archive.scaler("b/w.pt", 3, width=64).read_bytes()
    client, ones = zoo(archive, None, "w: {path: a/w.pt}"), [[1] * 64]
    with served.open(mode, buffering=0) as file:
        file.write(new[: len(new) // 2])
        assert failure_of(client.post("w", json=ones))["kind"] == "artifact_corrupt"
        file.write(new[len(new) // 2 :])
    assert eventually(lambda: client.post("w", json=ones).json() == [[3] * 64])


def test_answer_is_dropped_if_the_file_changed_during_the_call(archive):
    archive.scaler("new.pt", 7)
    source = """
        class Swap(Model):
            def inference(self, inputs):
                outputs, new = super().inference(inputs), self.path.with_name("new.pt")
                if new.exists():
                    self.path.write_bytes(new.read_bytes())
                    new.unlink()
                return outputs
    """
    archive.classes(source, "swap")
    assert ask(zoo(archive, None, "s: {class: 'swap:Swap', path: m2.pt}"), "s") == [7]


def test_deleted_file_goes_on_serving(archive):
    client = zoo(archive, 1)
    ask(client, "m2")
    (archive.folder / "m2.pt").unlink()
    assert ask(client, "m2") == [2]


def test_language_models_that_fit_one_at_a_time_both_finish_their_generations(archive):
    pytest.importorskip("transformers")
    from tests.support.llms import tiny

    size = (tiny(archive.folder / "llm") / "model.safetensors").stat().st_size
    entry = "{path: llm, task: text-generation, dtype: float32, max_new_tokens: 8, load: lazy}"
    archive.config(f"loadbay: {{memory_budget: {size * 3 // 2}}}\nmodels: {{a: {entry}, b: {entry}}}")
    client = archive.client()
    alone = client.post("a", "Hi").content
    engine = client._engine._manager.store["a"].revision.loaded.model.module
    closed, close = [], engine.close
    engine.close = lambda: closed.append(close())
    answers = client.batch([("a", "Hi"), ("b", "Hi")])
    assert [(answer.status_code, answer.content) for answer in answers] == [(200, alone)] * 2
    assert (held(client), len(closed)) == ({"b"}, 1)


def test_load_for_a_request_shows_in_the_report_only_once_it_is_slow(archive):
    source = """
        class Slow(Model):
            def load(self):
                (self.path / "begun").touch()
                while not (self.path / "gate").exists():
                    time.sleep(0.01)
                return torch.nn.Identity()
    """
    archive.classes(source, "slow")
    folder = archive.write("signals/empty", "").parent
    for quiet_seconds, shown in [(60, "idle"), (0, "loading")]:
        client = zoo(archive, None, "slow: {class: 'slow:Slow', path: signals, load: lazy}")
        board = client._engine.status.files
        with patch.object(loader, "QUIET_SECONDS", quiet_seconds), ThreadPoolExecutor() as pool:
            reply = pool.submit(client.post, "slow", json=ONE)
            eventually((folder / "begun").exists)
            eventually(lambda shown=shown, board=board: board.report()["models"]["slow"]["state"] == shown)
            (folder / "gate").touch()
            assert reply.result().status_code == 200
        for name in ("begun", "gate"):
            (folder / name).unlink()


def test_a_model_that_has_loaded_but_is_not_published_yet_can_still_make_room(archive, monkeypatch):
    client = zoo(archive, 1)
    manager = client._engine._manager
    publish, admit, was_asked = manager.store.publish, manager._loader._admission.admit, threading.Event()
    is_publishing = threading.Event()

    def late_publish(*arguments):
        is_publishing.set()
        was_asked.wait(30)
        return publish(*arguments)

    def noted_admit(store, claim, reserved):
        try:
            return admit(store, claim, reserved)
        finally:
            if claim.spec.name == "m2":
                was_asked.set()

    monkeypatch.setattr(manager.store, "publish", late_publish)
    monkeypatch.setattr(manager._loader._admission, "admit", noted_admit)
    manager.load(["m1"])
    is_publishing.wait(30)
    assert client.post("m2", json=ONE).status_code == 200


def test_evicting_torchscript_needs_no_garbage_collection(archive):
    client = zoo(archive, 1)
    ask(client, "m1")
    with patch("gc.collect") as collect:
        assert ask(client, "m2") == [2]
    collect.assert_not_called()
    assert str(archive.folder / "m1.pt") not in Path("/proc/self/maps").read_text()


def test_a_class_that_refers_to_itself_is_unmapped_by_its_eviction(archive):
    archive.classes("""
        class Loop(Model):
            def preprocess(self, request):
                self.itself = self
                return super().preprocess(request)
    """)
    for n in (1, 2):
        archive.scaler(f"m{n}.pt", n)
    models = ", ".join(f"m{n}: {{path: m{n}.pt, load: lazy, class: 'mine:Loop'}}" for n in (1, 2))
    room = max(file.stat().st_size for file in archive.folder.glob("*.pt"))  # a class's estimate
    archive.config(f"loadbay: {{memory_budget: {room}}}\nmodels: {{{models}}}")
    client, file = archive.client(), str(archive.folder / "m1.pt")
    ask(client, "m1")
    assert file in Path("/proc/self/maps").read_text()
    ask(client, "m2")
    assert file not in Path("/proc/self/maps").read_text()
