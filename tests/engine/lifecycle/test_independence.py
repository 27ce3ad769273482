"""One load's hang, or trouble with `state_dir`, stops no other load."""

import json
import shutil
import time

import pytest

from loadbay.engine.crash.marks import Marks, mark_of
from loadbay.engine.lifecycle import ledger, load_queue
from loadbay.engine.status.status_store import local_reports
from loadbay.failures import Failure
from loadbay.host.memory import Room
from tests.support.archives import Archive, entry_of, eventually
from tests.support.configs import read_config

ONE = [[1, 1]]
CLASSES = """
    import threading
    gate, inside = threading.Event(), threading.Event()

    class Hung(Model):
        def load(self):
            inside.set()
            gate.wait()
            inside.clear()
        def inference(self, inputs):
            return inputs

    class Disturbed(Model):
        def load(self):
            if inside.is_set():
                raise RuntimeError("Another load has patched torch.")
"""


@pytest.fixture
def state_dir(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def hung(archive, state_dir, monkeypatch):
    """Serves these models beside one whose load has begun, and ends when the test opens `mine.gate`."""
    monkeypatch.setattr(load_queue, "SLOW_SECONDS", 0.3)

    def serve(more, entry=""):
        archive.scaler("a.pt")
        archive.classes(CLASSES)
        models = f"hung: {{class: 'mine:Hung', load: lazy, {entry}}}, {more}"
        archive.config(f"loadbay: {{state_dir: '{state_dir}'}}\nmodels: {{{models}}}")
        client = archive.client()
        client._engine._manager.load(["hung"])
        eventually(lambda: entry_of(client, "hung")["state"] == "loading")
        return client

    yield serve
    __import__("mine").gate.set()


def test_hung_load_stops_no_other_in_its_archive_or_another(hung, tmp_path, state_dir):
    client = hung("a: {path: a.pt, load: lazy}")
    assert client.post("a", json=ONE).json() == [[2, 2]]
    (other := Archive(tmp_path / "other")).scaler("b.pt", 3)
    other.config(f"loadbay: {{state_dir: '{state_dir}'}}\nmodels: {{hung: {{path: b.pt}}}}")
    with other.client() as second:
        assert second.post("hung", json=ONE).json() == [[3, 3]]
    assert entry_of(client, "hung")["state"] == "loading"


def test_load_that_fails_beside_another_is_tried_again_alone(hung):
    client = hung("d: {class: 'mine:Disturbed', load: lazy}")
    assert client.post("d", json=ONE).status_code == 503
    __import__("mine").gate.set()
    eventually(lambda: entry_of(client, "d")["state"] == "ready")


def test_memory_is_reserved_for_a_load_that_has_not_taken_it_yet(archive, hung, monkeypatch):
    archive.write("big.bin", bytes(600))
    monkeypatch.setattr(ledger, "free_memory", lambda: Room(1000, "on this host"))
    client = hung(
        "second: {class: 'mine:Hung', path: big.bin, load: lazy, load_timeout: 0.5}", "path: big.bin"
    )
    [failure] = client.post("second", json=ONE).json()["failures"]
    assert (failure["kind"], failure["details"]["free_bytes"]) == ("host_memory", 400)


def test_postponed_load_says_why_until_it_starts(archive, hung, monkeypatch):
    archive.write("big.bin", bytes(600))
    monkeypatch.setattr(ledger, "free_memory", lambda: Room(1000, "on this host"))
    waiting = (
        "via: {class: 'mine:Hung', uses: [hung], load: lazy}, "
        "big: {class: 'mine:Hung', path: big.bin, load: lazy}"
    )
    client = hung(waiting, "path: big.bin")
    client._engine.load(["via", "big"])

    def reasons():
        return {
            name: entry.get("waiting_for") for name, entry in client.get("_status").json()["models"].items()
        }

    eventually(lambda: reasons() == {"hung": None, "via": "peer", "big": "memory"})
    written = client._engine.status.files.stamps()
    time.sleep(0.7)  # for several more tries
    assert client._engine.status.files.stamps() == written
    __import__("mine").gate.set()
    eventually(lambda: entry_of(client, "big")["state"] == entry_of(client, "via")["state"] == "ready")
    assert not any(reasons().values())


def test_load_says_that_it_waits_for_another_worker(archive, hung):
    hung("a: {path: a.pt, load: lazy}")
    second = archive.client()
    second._engine.load(["hung"])
    eventually(lambda: entry_of(second, "hung").get("waiting_for") == "other_load")


def with_state_dir(archive, state_dir):
    archive.scaler("a.pt")
    models = (
        "gone: {path: gone.pt}, bad: {class: 'absent:A'}, a: {path: a.pt}, lazy: {path: a.pt, load: lazy}"
    )
    archive.config(f"loadbay: {{state_dir: '{state_dir}'}}\nmodels: {{{models}}}")
    return archive.client()


@pytest.mark.parametrize("name", ["file/state", "loop/state", "x" * 300])
def test_models_load_when_the_state_dir_cannot_be_entered(archive, tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    client = with_state_dir(archive, tmp_path / name)
    assert [client.post(model, json=ONE).status_code for model in ("bad", "a", "lazy")] == [503, 200, 200]


def test_deleted_state_dir_is_made_again(archive, state_dir):
    client = with_state_dir(archive, state_dir)
    shutil.rmtree(state_dir)
    eventually(lambda: list(local_reports(state_dir).values()) == [client.get("_status").json()])
    eventually(lambda: list(state_dir.glob("loading/*.live")))


@pytest.mark.parametrize("record", ["[]", "null", "", '{"mark": 3}', "\x00\xff"])
def test_damaged_journal_record_is_cleared_away(archive, state_dir, record):
    (state_dir / "loading").mkdir(parents=True)
    (damaged := state_dir / "loading" / "0123.json").write_text(record)
    assert with_state_dir(archive, state_dir).post("a", json=ONE).status_code == 200
    assert not damaged.exists()


def test_marked_lazy_model_is_failed_from_the_start_until_its_mark_is_deleted(archive, state_dir):
    with_state_dir(archive, state_dir).close()
    mark = mark_of(read_config(archive.folder, "model-config.yaml", lambda _: {}).specs["lazy"])
    Marks(state_dir).blame(mark, Failure("crashed", "It died.", stage="load", hint="Export it again."))
    client = archive.client()
    assert (entry_of(client, "lazy")["state"], client.get("_ready/lazy").status_code) == ("failed", 503)
    Marks(state_dir).crash_file(mark).unlink()
    eventually(lambda: client.get("_ready/lazy").status_code == 200)


def test_readiness_is_short_with_many_failed_models(archive):
    archive.config(json.dumps({"models": {f"m{n}": {"path": f"m{n}.pt"} for n in range(300)}}))
    reply = archive.client().get("_ready")
    assert (reply.status_code, len(reply.json()["failures"])) == (503, 20)
