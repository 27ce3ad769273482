"""Several processes for one model, through the test client."""

import os
import signal
from pathlib import Path

import pytest
import torch

import loadbay
from loadbay.engine.runtime.placement import spread
from tests.support.archives import WARMUP, entry_of, eventually, failure_of
from tests.support.children import children, is_alive
from tests.support.configs import read_config
from tests.support.handlers import function, mar

# Requests that say "meet" return only once two are running, so no one process can answer both.
HANDLER = """
    import ctypes, os, pathlib, time, torch

    def one(word, room):
        if word != "alone":
            (room / f"{word}-{os.getpid()}").touch()
            while len(list(room.iterdir())) < 2:
                time.sleep(0.01)
        if word == "crash":
            ctypes.string_at(0)
        time.sleep({"hang": 600, "meet": 0.2}.get(word, 0))
        return [os.getpid(), VERSION, torch.get_num_threads()]

    def handle(rows, context):
        return rows and [one(row["body"][0], pathlib.Path(row["body"][1])) for row in rows]
"""


def handler(archive, name="old", version=1, settings="batchSize: 4"):
    files = {"handler.py": f"{HANDLER}\n    VERSION = {version}", "own.yaml": settings}
    return mar(archive.folder, name, files=files, config_file="own.yaml")


@pytest.fixture
def together(tmp_path_factory):
    def send(client, *words):
        room = str(tmp_path_factory.mktemp("room"))
        return client.batch([("old", [word, room]) for word in words])

    return send


def pids(replies):
    return {reply.json()[0] for reply in replies}


def test_replicas_share_the_queue_and_the_threads_and_one_that_is_lost_costs_only_its_own(archive, together):
    handler(archive)
    archive.config("models: {old: {path: old.mar, replicas: 2, timeout: 3}}")
    client = archive.client()
    replies = together(client, "meet", "meet")
    assert pids(replies) == {one.pid for one in children()} and len(pids(replies)) == 2
    assert replies[0].json()[2] == max(1, torch.get_num_threads() // 2)

    for word, status in [("crash", 500), ("hang", 504)]:
        lost, survivor = together(client, word, "meet")
        assert (lost.status_code, survivor.status_code) == (status, 200)
        assert together(client, "alone")[0].status_code == 200
        eventually(lambda: entry_of(client, "old")["replicas"] == 2)
        assert survivor.json()[0] in pids(together(client, "meet", "meet"))

    os.kill(children()[0].pid, signal.SIGKILL)
    assert [reply.status_code for reply in together(client, *["alone"] * 4)] == [200] * 4


def test_a_replacement_swaps_every_replica_and_loses_no_request(archive, together):
    handler(archive, settings="minWorkers: 3")
    archive.config("models: {old: {path: old.mar}}")
    client = archive.client()
    before = [one.pid for one in children()]
    assert (entry_of(client, "old")["replicas"], len(before)) == (3, 3)
    archive.replace("old.mar", handler(archive, "new", 2, "minWorkers: 2").read_bytes())
    eventually(lambda: {reply.json()[1] for reply in together(client, *["alone"] * 6)} == {2})
    eventually(lambda: not any(map(is_alive, before)))
    assert (entry_of(client, "old")["replicas"], len(children())) == (2, 2)

    archive.replace("old.mar", b"damaged")
    eventually(lambda: entry_of(client, "old")["failures"])
    (killed := children()[0]).kill()
    eventually(lambda: len(set(children()) - {killed}) == entry_of(client, "old")["replicas"] == 2)
    assert [reply.json()[1] for reply in together(client, "meet", "meet")] == [2, 2]


def test_replicas_map_one_file_and_a_pipeline_calls_them(archive):
    archive.scaler("a.pt", 3)
    archive.classes("""
        class Via(Model):
            def preprocess(self, request): return request.json()
            def inference(self, inputs): return self.uses["a"].predict(inputs)
    """)
    archive.config(
        f"models: {{a: {{path: a.pt, replicas: 2, warmup: {WARMUP}}}, via: {{class: 'mine:Via', uses: a}}}}"
    )
    client = archive.client()
    maps = [Path(f"/proc/{one.pid}/maps").read_text() for one in children()]
    assert [str(archive.folder / "a.pt") in one for one in maps] == [True, True]
    children()[0].kill()
    eventually(lambda: entry_of(client, "a")["failures"] and entry_of(client, "a")["replicas"] == 2)
    assert [client.post("via", json=[[1, 1]]).json() for _ in range(3)] == [[[3, 3]]] * 3


def test_a_pipelines_batch_keeps_one_replica_and_its_assignments_reach_them_all(archive):
    archive.classes("""
        class Remembers(Model):
            def preprocess(self, request): self.last = request
            def postprocess(self, _): return [self.last, self.threshold, os.getpid()]

        class Via(Model):
            def load(self): self.uses["p"].threshold = 0.9
            def preprocess(self, request): return request.text
            def inference(self, inputs):
                return [self.uses["p"].postprocess(self.uses["p"].preprocess(one)) for one in inputs]
    """)
    archive.config("models: {p: {class: 'mine:Remembers', replicas: 2}, via: {class: 'mine:Via', uses: p}}")
    client = archive.client()
    answers = [client.post("via", word).json() for word in "abcd"]
    assert [answer[:2] for answer in answers] == [[word, 0.9] for word in "abcd"]
    assert len({answer[2] for answer in answers}) == 2


def test_a_language_models_replicas_give_the_same_text(archive):
    pytest.importorskip("transformers")
    from tests.support.llms import tiny

    tiny(archive.folder / "llm")
    entry = "path: llm, task: text-generation, dtype: float32, max_new_tokens: 8"
    archive.config(f"models: {{inside: {{{entry}}}, apart: {{{entry}, replicas: 2}}}}")
    client = archive.client()
    text = client.post("inside", "Hi").text
    assert [reply.text for reply in client.batch([("apart", "Hi")] * 4)] == [text] * 4
    children()[0].kill()
    eventually(lambda: entry_of(client, "apart")["failures"])
    assert [reply.text for reply in client.batch([("apart", "Hi")] * 4)] == [text] * 4


def test_the_plan_counts_each_replica_and_mapped_weights_once(archive):
    archive.scaler("a.pt", width=64)
    mar(archive.folder, "old", files={"handler.py": function("1"), "weights.bin": bytes(1 << 20)})

    def required(a, old):
        entries = f"a: {{path: a.pt, isolate: true, replicas: {a}}}, "
        entries += f"old: {{path: old.mar, options: {{minWorkers: {old}}}}}"
        archive.config(f"minWorkers: 1\nmaxWorkers: 1\nmodels: {{{entries}}}")
        return loadbay.check(archive.folder).plan.required_bytes >> 20

    assert [required(3, 1) - required(1, 1), required(1, 3) - required(1, 1)] == [2 * 16, 2 * (16 + 1)]


def test_replicas_cannot_share_the_worker(archive):
    archive.scaler("a.pt")
    archive.config("models: {a: {path: a.pt, replicas: 2, isolate: false}}")
    assert "isolate: false" in failure_of(archive.client().post("a", json=[1]))["message"]


@pytest.mark.parametrize(
    ("head", "keys", "gpus"),
    [("", "", [1, 2, 3, 0]), ("deviceIds: [1, 3]", "", [1, 3, 1, 3]), ("", "device: 'cuda:1'", [1, 1, 1, 1])],
)
def test_replicas_take_the_gpus_in_turn_from_the_workers_own(archive, monkeypatch, head, keys, gpus):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    archive.scaler("a.pt")
    archive.config(f"{head}\nmodels: {{a: {{path: a.pt, {keys}}}}}")
    spec = read_config(archive.folder, "model-config.yaml", lambda _: {}).specs["a"]
    assert [device.index for device in spread(spec, torch.device("cuda", 1), 4)] == gpus
