"""A new version loads beside the one that serves, and takes over only if it is sound."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.archives import WARMUP, entry_of, eventually, zeroed

ONE = [[1, 1]]
CLASSES = """
    import threading
    gate, entered = threading.Event(), threading.Event()

    class Via(Model):
        def inference(self, inputs):
            return self.uses["a"].inference(inputs)

    class Picky(Via):
        def load(self):
            if self.uses["a"].predict([[[1, 1]]])[0][0][0] > 5:
                raise ValueError("too large")

    class Folder(Model):
        def load(self):
            self.factor = int((self.path / "factor.txt").read_text())
        def inference(self, inputs):
            return [one * self.factor for one in inputs]

    class Caching(Folder):
        def load(self):
            super().load()
            with (self.path / "loads.txt").open("a") as loads:
                loads.write("x")

    class Slow(Model):
        def load(self):
            module = super().load()
            if module(torch.ones(1, 2))[0][0] != 2:
                entered.set()
                gate.wait()
            return module
"""


def serve(archive, more="", top="", a="path: a.pt"):
    archive.scaler("a.pt")
    archive.classes(CLASSES)
    archive.config(f"{top}\nmodels: {{a: {{{a}, warmup: {WARMUP}}}, {more}}}")
    return archive.client()


def factor(client, name="a"):
    reply = client.post(name, json=ONE)
    assert reply.status_code == 200, reply.text
    return reply.json()[0][0]


def warning_of(client, name="a"):
    [warning] = eventually(lambda: entry_of(client, name)["failures"])
    assert (warning["severity"], entry_of(client, name)["state"]) == ("warning", "ready")
    return warning


@pytest.mark.parametrize("top", ["", "loadbay: {memory_budget: 16}"], ids=["both fit", "one fits"])
@pytest.mark.parametrize("damage", [lambda content: content[:-200], zeroed], ids=["truncated", "zeroed"])
def test_damaged_replacement_is_refused_and_a_good_one_then_clears_the_warning(archive, top, damage):
    client = serve(archive, "via: {class: 'mine:Via', uses: a}", top)
    archive.replace("a.pt", damage(archive.scaler("new.pt", 7).read_bytes()))
    assert warning_of(client)["kind"] == "artifact_corrupt"
    assert (factor(client), factor(client, "via"), client.get("_ready").status_code) == (2, 2, 200)
    archive.replace("a.pt", 3)
    eventually(lambda: (factor(client), factor(client, "via")) == (3, 3))
    assert entry_of(client, "a")["failures"] == []


def test_replacement_of_another_shape_is_refused_at_its_warm_up(archive):
    client = serve(archive)
    archive.replace("a.pt", archive.scaler("new.pt", width=3).read_bytes())
    assert (warning_of(client)["stage"], factor(client)) == ("warmup", 2)


def test_old_version_answers_while_the_new_one_loads(archive):
    client = serve(archive, a="path: a.pt, class: 'mine:Slow', isolate: false")
    import mine

    archive.replace("a.pt", 3)
    assert mine.entered.wait(60)
    assert (factor(client), entry_of(client, "a")["state"]) == (2, "ready")
    mine.gate.set()
    eventually(lambda: factor(client) == 3)


def test_pipeline_that_refuses_a_new_peer_serves_on_with_the_old_one(archive):
    client = serve(archive, "picky: {class: 'mine:Picky', uses: a}")
    archive.replace("a.pt", 7)
    assert "too large" in warning_of(client, "picky")["cause"]
    assert (factor(client), factor(client, "picky")) == (7, 2)
    archive.replace("a.pt", 3)
    eventually(lambda: factor(client, "picky") == 3)


def test_folder_is_replaced_when_its_link_moves(archive):
    for version, text in [("v1", "2"), ("v2", "3"), ("v3", "three")]:
        archive.write(f"{version}/factor.txt", text)

    def point_at(version):
        (archive.folder / "next").symlink_to(version)
        (archive.folder / "next").replace(archive.folder / "current")

    point_at("v1")
    client = serve(archive, "f: {class: 'mine:Folder', path: current}")
    point_at("v2")
    eventually(lambda: factor(client, "f") == 3)
    point_at("v3")
    warning_of(client, "f")
    assert factor(client, "f") == 3


def test_class_that_writes_into_its_folder_is_not_reloaded_for_ever(archive):
    loads = archive.write("own/factor.txt", "2").with_name("loads.txt")
    client = serve(archive, "f: {class: 'mine:Caching', path: own, isolate: false}")
    archive.write("own/factor.txt", "3")
    eventually(lambda: factor(client, "f") == 3)
    for new in (4, 5):  # By now the watcher has gone round several times.
        archive.replace("a.pt", new)
        eventually(lambda new=new: factor(client) == new)
    assert loads.read_text() == "xxx"


def test_file_that_a_class_adds_to_its_folder_is_no_replacement(archive):
    loads = archive.write("own/factor.txt", "2").with_name("loads.txt")
    client = serve(archive, "f: {class: 'mine:Caching', path: own}")
    archive.write("own/output.json", "{}")
    for new in (4, 5):
        archive.replace("a.pt", new)
        eventually(lambda new=new: factor(client) == new)
    assert loads.read_text() == "x"


def test_next_worker_refuses_a_file_that_this_one_has_found_damaged(archive, tmp_path):
    client = serve(archive, top=f"loadbay: {{state_dir: '{tmp_path}/state'}}")
    archive.replace("a.pt", zeroed(archive.scaler("new.pt", 7).read_bytes()))
    warning_of(client)
    assert archive.client().post("a", json=ONE).json()["failures"][0]["kind"] == "artifact_corrupt"


def test_peer_keeps_its_special_methods(archive):
    archive.classes("""
        class Table(Model):
            def __getitem__(self, key): return key * 2
            def __len__(self): return 7

        class Reader(Model):
            def inference(self, inputs): return [[self.uses["t"][4], len(self.uses["t"])]]
    """)
    archive.config("models: {t: {class: 'mine:Table'}, r: {class: 'mine:Reader', uses: t}}")
    assert archive.client().post("r", json=ONE).json() == [8, 7]


def test_labels_and_tokenizer_are_replaced(archive):
    import torch
    from tokenizers import Tokenizer, models

    class FirstToken(torch.nn.Module):
        def forward(self, input_ids, attention_mask):
            return torch.nn.functional.one_hot(input_ids[:, 0], 2).float()

    def tokenizer(**vocabulary):
        return Tokenizer(models.WordLevel(vocabulary, unk_token="no")).to_str().encode()

    torch.jit.trace(FirstToken(), (torch.ones(1, 3).long(),) * 2).save(str(archive.folder / "t.pt"))
    archive.write("tokenizer.json", tokenizer(no=0, yes=1))
    archive.write("labels.json", '["off", "on"]')
    client = serve(archive, "t: {path: t.pt, task: text-classification, tokenizer: ., labels: labels.json}")

    def label():
        return client.post("t", "yes").json()[0]["label"]

    assert label() == "on"
    archive.replace("labels.json", json.dumps(["cold", "warm"]).encode())
    eventually(lambda: label() == "warm")
    archive.replace("tokenizer.json", tokenizer(no=1, yes=0))
    eventually(lambda: label() == "cold")
    archive.replace("tokenizer.json", b"{")
    assert (warning_of(client, "t")["kind"], label()) == ("artifact_corrupt", "cold")


def test_evicted_model_has_its_changed_file_verified(archive):
    archive.scaler("b.pt")
    client = serve(
        archive, "b: {path: b.pt, load: lazy}", "loadbay: {memory_budget: 16}", "path: a.pt, load: lazy"
    )
    assert (factor(client), factor(client, "b")) == (2, 2)
    archive.replace("a.pt", zeroed(archive.scaler("new.pt", 7).read_bytes()))
    assert client.post("a", json=ONE).json()["failures"][0]["kind"] == "artifact_corrupt"


def test_pipelines_warm_up_never_overlaps_a_request_to_its_peer(archive):
    archive.classes("""
        import threading
        inside, leave = threading.Event(), threading.Event()

        class Keeper(Model):
            def inference(self, inputs):
                self.batch = inputs
                if inputs[0].sum() == 10:
                    inside.set()
                    leave.wait()
                return self.batch

        class Via(Model):
            def inference(self, inputs):
                assert isinstance(self.uses["k"], Keeper)
                threading.Timer(0.3, leave.set).start()
                return self.uses["k"].inference(inputs)
    """)
    via = f"{{class: 'mine:Via', uses: k, load: lazy, warmup: {WARMUP}}}"
    archive.config(f"models: {{k: {{class: 'mine:Keeper'}}, via: {via}}}")
    client = archive.client()
    import mine

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(client.post, "k", json=[[5, 5]])
        assert mine.inside.wait(60)
        client._engine._manager.load(["via"])
        assert reply.result().json() == [[5, 5]]
    eventually(lambda: entry_of(client, "via")["state"] == "ready")


def test_old_version_is_unmapped_and_no_thread_is_left(archive):
    client = serve(archive)
    before = os.stat(archive.folder / "a.pt").st_ino  # noqa: PTH116
    archive.replace("a.pt", 3)
    eventually(lambda: factor(client) == 3)
    eventually(lambda: f" {before} " not in open("/proc/self/maps").read())  # noqa: PTH123, SIM115
    client.close()
    eventually(lambda: not [one for one in threading.enumerate() if one.name.startswith("loadbay-watcher")])


def test_a_model_with_requests_does_not_wait_for_its_turn_to_be_looked_at(archive, monkeypatch):
    monkeypatch.setattr("loadbay.engine.lifecycle.file_watcher._FILES_PER_LOOK", 0)
    archive.scaler("a.pt", 2)
    client = archive.client()
    archive.replace("a.pt", 3)
    eventually(lambda: client.post("a", json=[[1, 1]]).json() == [[3, 3]])
