"""Queues and timeouts, through the test client."""

import ctypes
import threading
import time
from functools import partial

import pytest
import torch

from loadbay.engine.lifecycle import blame
from loadbay.engine.lifecycle.revision import Lease
from loadbay.engine.options import EngineOptions
from loadbay.engine.scheduling import overdue_calls
from loadbay.engine.scheduling.cpu_shares import CpuShares
from loadbay.failures import Failure, Kind
from tests.support.archives import entry_of, eventually

CLASSES = """
    import threading
    gate, meeting = threading.Event(), threading.Barrier(2)

    class Hangs(Model):
        def inference(self, inputs):
            while any(one.sum() < 0 for one in inputs) and not gate.is_set():
                time.sleep(0.01)
            return inputs

    class HangsLate(Model):
        def postprocess(self, output):
            while output.sum() < 0 and not gate.is_set():
                time.sleep(0.01)
            return output

    class Via(Model):
        def inference(self, inputs):
            return [output for peer in self.uses.values() for output in peer.inference(inputs)]

    class Dawdles(Via):
        def inference(self, inputs):
            time.sleep(1.5 * any(one.sum() < 0 for one in inputs))
            return super().inference(inputs)

    class Blocks(Model):
        def load(self):
            pass
        def inference(self, inputs):
            gate.wait()
            return inputs

    class Meets(Model):
        def inference(self, inputs):
            meeting.wait(60)
            return inputs

    class Total(Model):
        total, read = 0, 0
        def preprocess(self, request):
            self.read += 1
            return request.json()
        def inference(self, inputs):
            if None in inputs:
                raise ValueError
            self.total += sum(inputs)
            return torch.tensor([[self.total, self.read]] * len(inputs))

    class Interrupts(Model):
        def inference(self, inputs):
            raise KeyboardInterrupt

    class Halves(Model):
        def inference(self, inputs):
            torch.set_default_dtype(torch.float16)
            return [str(torch.ones(1).dtype)]
"""


@pytest.fixture
def serve(archive):
    def client(models, top=""):
        archive.scaler("a.pt")
        archive.classes(CLASSES)
        archive.config(f"{top}\nmodels: {{a: {{path: a.pt}}, {models}}}")
        return archive.client()

    yield client
    __import__("mine").gate.set()


def statuses(replies):
    return [reply.status_code for reply in replies]


def test_models_of_one_batch_run_side_by_side(serve):
    client = serve("x: {class: 'mine:Meets'}, y: {class: 'mine:Meets'}")
    assert statuses(client.batch([("x", [1]), ("y", [1])])) == [200, 200]


def test_max_queue_refuses_that_models_excess_alone(serve):
    client = serve("few: {class: 'mine:Hangs', max_queue: 2}")
    replies = client.batch([("few", [1])] * 3 + [("a", [[1, 1]])] * 3)
    assert statuses(replies) == [200, 200, 429, 200, 200, 200]
    assert (replies[2].json()["type"], replies[2].headers["Retry-After"]) == ("ModelBusy", "1")
    assert (client.post("few", json=[1]).status_code, entry_of(client, "few")["queued"]) == (200, 0)


def test_call_that_passes_its_timeout_gets_504_and_its_stack_is_logged(serve, caplog):
    client = serve("h: {class: 'mine:Hangs', timeout: 1, isolate: false}")
    hung, beside = client.batch([("h", [-1]), ("a", [[1, 1]])])
    assert (hung.status_code, hung.json()["type"], beside.json()) == (504, "InferenceTimeout", [[2, 2]])
    assert "mine.py" in caplog.text.partition("h timed out here")[2]
    assert client.post("h", json=[1]).json() == [1]
    entry = entry_of(client, "h")
    [warning] = entry["failures"]
    assert (entry["isolated"], warning["kind"], warning["stage"]) == (False, "timeout", "inference")


def test_batch_is_answered_before_the_response_timeout_with_what_is_done(serve):
    client = serve("h: {class: 'mine:HangsLate', timeout: 600}", "responseTimeout: 3")
    assert statuses(client.batch([("h", [1]), ("h", [-1]), ("h", [1]), ("a", [[1, 1]])])) == [
        200,
        504,
        504,
        200,
    ]


def test_hang_in_a_peer_is_the_peers_fault_and_both_recover(serve):
    client = serve("h: {class: 'mine:Hangs', timeout: 1, isolate: false}, via: {class: 'mine:Via', uses: h}")
    assert client.post("via", json=[-1]).json()["failures"][0]["model"] == "h"
    eventually(lambda: client.post("via", json=[1]).json() == [1])
    assert [len(entry_of(client, name)["failures"]) for name in ("h", "via")] == [1, 0]


def test_peer_that_hangs_late_in_a_pipelines_call_still_has_its_own_timeout(serve):
    client = serve(
        "h: {class: 'mine:Hangs', timeout: 1, isolate: false},"
        "via: {class: 'mine:Dawdles', uses: h, timeout: 2, isolate: false}",
        "responseTimeout: 12",
    )
    assert client.post("via", json=[-1]).status_code == 504
    eventually(lambda: client.post("h", json=[1]).json() == [1])
    assert [failure["kind"] for failure in entry_of(client, "h")["failures"]] == ["timeout"]


def test_no_load_waits_for_the_memory_of_a_call_that_never_returns(serve, archive):
    for name in "bcd":
        archive.scaler(f"{name}.pt")
    size = (archive.folder / "b.pt").stat().st_size
    (archive.folder / "stuck.bin").write_bytes(bytes(size))
    client = serve(
        "b: {path: b.pt, load: lazy}, c: {path: c.pt, load: lazy}, d: {path: d.pt, load: lazy},"
        "h: {class: 'mine:Blocks', path: stuck.bin, timeout: 0.5, isolate: false}",
        f"responseTimeout: 20\nloadbay: {{memory_budget: {2 * size + 40}}}",
    )
    assert client.post("h", json=[1]).status_code == 504
    assert statuses(client.post(name, json=[[1, 1]]) for name in "bcdb") == [200] * 4


def test_call_that_returns_just_as_it_times_out_is_not_interrupted_afterwards(serve, monkeypatch):
    client = serve("h: {class: 'mine:Hangs', timeout: 0.5, isolate: false}")
    interrupted, has_left = [], threading.Event()
    release = Lease.release

    def stack_once_it_has_returned(thread):
        monkeypatch.setattr(Lease, "release", lambda lease: (release(lease), has_left.set()))
        __import__("mine").gate.set()
        has_left.wait(60)
        return ""

    monkeypatch.setattr(overdue_calls, "stack_of", stack_once_it_has_returned)
    monkeypatch.setattr(ctypes.pythonapi, "PyThreadState_SetAsyncExc", lambda *call: interrupted.append(call))
    assert statuses([client.post("h", json=[-1]), client.post("h", json=[1])]) == [504, 200]
    assert not [error for _, error in interrupted if error]


def test_broken_context_is_known_before_the_request_that_broke_it_is_answered(serve, monkeypatch):
    def broken_context():
        time.sleep(0.2)  # as when it waits for the GPU
        return Failure(Kind.DEVICE_UNAVAILABLE, "Broken.")

    restarts = []
    monkeypatch.setattr(blame, "cuda_context_failure", broken_context)
    monkeypatch.setattr(
        "loadbay.testing.EngineOptions", partial(EngineOptions, on_fatal=lambda: restarts.append(True))
    )
    assert serve("k: {class: 'mine:Interrupts'}").post("k", json=[1]).status_code == 500
    assert restarts == [True]


def test_warm_up_that_breaks_the_context_restarts_the_worker(serve, monkeypatch):
    restarts = []
    monkeypatch.setattr(blame, "cuda_context_failure", lambda: Failure(Kind.DEVICE_UNAVAILABLE, "Broken."))
    monkeypatch.setattr(
        "loadbay.testing.EngineOptions", partial(EngineOptions, on_fatal=lambda: restarts.append(True))
    )
    client = serve("wide: {path: a.pt, load: lazy, warmup: {shape: [1, 3]}}")
    assert (client.post("a", json=[[1, 1]]).status_code, restarts) == (200, [])
    assert (client.post("wide", json=[[1, 1]]).status_code, restarts) == (503, [True])


def test_step_that_succeeded_is_not_run_again(serve):
    client = serve("t: {class: 'mine:Total'}")
    assert client.batch([("t", 1), ("t", 10)])[-1].json() == [11, 2]
    good, bad = client.batch([("t", 100), ("t", b"null")])
    assert (good.json(), bad.status_code) == ([111, 4], 500)


def test_keyboard_interrupt_fails_its_request_alone(serve):
    replies = serve("k: {class: 'mine:Interrupts'}").batch([("k", [1]), ("a", [[1, 1]])])
    assert (statuses(replies), replies[0].json()["message"]) == ([500, 200], "k: KeyboardInterrupt")


def test_default_dtype_is_put_back_where_the_model_may_not_be_isolated(serve):
    client = serve("h: {class: 'mine:Halves', isolate: false}")
    assert client.post("h", json=[1]).text == "torch.float16"
    [warning] = eventually(lambda: entry_of(client, "h")["failures"])  # The answer may leave first.
    assert ("set_default_dtype" in warning["message"], torch.get_default_dtype()) == (True, torch.float32)


def test_explanation_is_refused_and_not_answered_with_a_prediction(serve):
    assert serve("").post("a", json=[[1, 1]], headers={"explain": "True"}).status_code == 400


def test_cpu_threads_are_divided_among_models_that_compute_and_not_those_that_wait():
    cpus = CpuShares(8)
    for name, cpu_seconds in [("sleeps", 0.002), ("computes", 1)]:
        cpus.begin(name)
        cpus.end(name, cpu_seconds, 1)
    cpus.begin("sleeps")
    assert [cpus.begin(name) for name in ("computes", "second", "third")] == [8, 4, 2]
