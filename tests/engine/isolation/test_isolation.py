"""Models in child processes, through the test client."""

import os
import threading
from pathlib import Path

import pytest
import torch

from loadbay.engine.lifecycle import running_calls
from loadbay.engine.scheduling.executor import Executor
from loadbay.host.processes.channel import Channel
from tests.support.archives import WARMUP, entry_of, eventually, failure_of
from tests.support.children import children

CLASSES = """
    import ctypes

    class TooLong(BadRequest):
        def __init__(self, size, limit):
            super().__init__(f"{size} is over {limit}.")

    class Risky(Model):
        def preprocess(self, request):
            if request.text == "refuse":
                raise BadRequest("Not that word.")
            if len(request.text) > 8:
                raise TooLong(len(request.text), 8)
            return request.text

        def inference(self, inputs):
            if "segfault" in inputs:
                ctypes.string_at(0)
            if "hang" in inputs:
                ctypes.PyDLL(None).sleep(600)
            return [os.getpid() for _ in inputs]

        def shout(self, word):
            return word.upper()

    class Via(Model):
        def preprocess(self, request):
            return request.text

        def inference(self, inputs):
            risky, a = self.uses["risky"], self.uses["a"]
            doubled = a.inference([torch.ones(1, 2)])[0].tolist()
            return [[risky.predict([one])[0], risky.shout(one), doubled, os.getpid()] for one in inputs]

    class Halves(Model):
        def load(self):
            if self.options.get("at") == "load":
                torch.set_default_dtype(torch.float16)

        def inference(self, inputs):
            if self.options.get("at") == "device":
                torch.set_default_device("meta")
            elif not self.options:
                torch.set_default_dtype(torch.float16)
            return [f"{torch.ones(1).dtype} {torch.ones(1).device}" for _ in inputs]

    class Aborts(Model):
        def load(self):
            os.abort()
"""


@pytest.fixture
def serve(archive):
    def client(models, a=""):
        archive.scaler("a.pt")
        archive.classes(CLASSES)
        archive.config(f"models: {{a: {{path: a.pt, {a}}}, {models}}}")
        return archive.client()

    return client


def test_crash_and_hang_cost_an_isolated_model_its_own_requests_and_it_restarts(serve, caplog):
    client = serve("risky: {class: 'mine:Risky', isolate: true, timeout: 3}")
    first = client.post("risky", "hi").json()
    assert [one.pid for one in children()] == [first]
    assert client.post("risky", "refuse").json()["message"] == "Not that word."
    long, short = client.batch([("risky", "far too long"), ("risky", "hi")])
    assert (long.status_code, long.json()["message"], short.json()) == (400, "12 is over 8.", first)

    crashed, beside = client.batch([("risky", "segfault"), ("a", [[1, 1]])])
    assert (crashed.status_code, crashed.json()["type"], beside.json()) == (500, "ModelCrashed", [[2, 2]])
    assert "Segmentation fault" in crashed.json()["message"]
    second = client.post("risky", "hi").json()
    entry = entry_of(client, "risky")
    assert (entry["state"], entry["isolated"], entry["failures"][0]["kind"]) == ("ready", True, "crashed")

    assert client.post("risky", "hang").status_code == 504
    assert "in inference" in caplog.text.partition("risky timed out here")[2]
    assert client.post("risky", "hi").json() not in (first, second)
    client.close()
    eventually(lambda: not children())


@pytest.mark.parametrize("isolated", ["risky", "via"])
def test_pipelines_call_across_processes_in_both_directions(serve, isolated):
    risky, via = (str(name == isolated).lower() for name in ("risky", "via"))
    client = serve(
        f"risky: {{class: 'mine:Risky', isolate: {risky}}},"
        f"via: {{class: 'mine:Via', uses: [risky, a], isolate: {via}}}"
    )
    of_risky, word, doubled, of_via = client.post("via", "hi").json()
    assert (word, doubled, of_risky != of_via) == ("HI", [[2, 2]], True)
    assert client.post("via", "refuse").status_code == 400
    refused = client.post("via", "far too long")
    assert (refused.status_code, refused.json()["message"]) == (400, "12 is over 8.")


def test_request_that_waits_behind_a_pipelines_hung_call_runs_in_the_next_process(serve, monkeypatch):
    client = serve(
        "risky: {class: 'mine:Risky', isolate: true, timeout: 2}, via: {class: 'mine:Via', uses: [risky, a]}"
    )
    first, has_hung = client.post("risky", "hi").json(), threading.Event()
    call, compute = Channel.call, Executor._compute

    def announce(channel, *message, **options):
        if "hang" in repr(message):
            has_hung.set()
        return call(channel, *message, **options)

    def go_second(executor, revision, jobs):
        assert revision.spec.name == "via" or has_hung.wait(60)
        return compute(executor, revision, jobs)

    monkeypatch.setattr(Channel, "call", announce)
    monkeypatch.setattr(Executor, "_compute", go_second)
    monkeypatch.setattr(running_calls, "_LOCK_POLL_SECONDS", 30)  # It gets the lock before it looks again.
    hung, behind = client.batch([("via", "hang"), ("risky", "hi")])
    assert (hung.status_code, behind.status_code, behind.json() != first) == (504, 200, True)


def test_isolated_model_maps_its_file_and_is_replaced(serve, archive):
    client = serve("", f"isolate: true, warmup: {WARMUP}")
    [child] = children()
    assert str(archive.folder / "a.pt") in Path(f"/proc/{child.pid}/maps").read_text()
    assert (
        entry_of(client, "a").items() >= {"backend": "torchscript", "warmup": "passed", "bytes": 16}.items()
    )
    archive.replace("a.pt", 3)
    eventually(lambda: client.post("a", json=[[1, 1]]).json() == [[3, 3]])
    eventually(lambda: not child.is_running())


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ("{}", "torch.float16 cpu"),
        ("{at: load}", "torch.float16 cpu"),
        ("{at: device}", "torch.float32 meta"),
    ],
)
def test_change_of_a_torch_default_moves_the_model_out_before_it_takes_effect(serve, options, answer):
    if "device" in options and not hasattr(torch, "set_default_device"):
        pytest.skip("This torch has no default device.")
    client = serve(f"h: {{class: 'mine:Halves', options: {options}}}")
    assert (client.post("h", json=[1]).text, torch.get_default_dtype()) == (answer, torch.float32)
    entry = entry_of(client, "h")
    [warning] = entry["failures"]
    assert (entry["isolated"], warning["severity"], "torch.set_default" in warning["message"]) == (
        True,
        "warning",
        True,
    )


def test_deleting_the_mark_brings_a_model_back_into_the_worker(serve):
    client = serve("h: {class: 'mine:Halves'}")
    client.post("h", json=[1])
    Path(entry_of(client, "h")["failures"][0]["hint"].split()[-1]).unlink()
    eventually(lambda: not entry_of(client, "h")["isolated"] and not children())
    assert entry_of(client, "h")["failures"] == []


def test_load_that_kills_its_child_is_an_ordinary_failure(serve):
    failure = failure_of(serve("bad: {class: 'mine:Aborts', isolate: true}").post("bad", "hi"))
    assert (failure["kind"], failure["stage"], children()) == ("crashed", "load", [])


def test_isolated_language_model_gives_the_same_text_on_every_route(archive):
    pytest.importorskip("transformers")
    from tests.support.llms import tiny

    tiny(archive.folder / "llm")
    entry = "path: llm, task: text-generation, dtype: float32, max_new_tokens: 8"
    archive.config(f"models: {{inside: {{{entry}}}, apart: {{{entry}, isolate: true}}}}")
    client = archive.client()
    text = client.post("inside", "Hi").text
    asked = {"model": "apart", "prompt": "Hi", "temperature": 0}
    assert client.post("apart", "Hi").text == text
    assert client.post("v1/completions", json=asked).json()["choices"][0]["text"] == text


@pytest.mark.parametrize(
    ("fault", "kind"), [("os.abort()", "crashed"), ("ctypes.PyDLL(None).sleep(600)", "timeout")]
)
def test_replacement_that_would_end_the_worker_leaves_the_old_version_serving(archive, fault, kind):
    archive.write("version.txt", "1")
    archive.classes(f"""
        import ctypes

        class Versioned(Model):
            def load(self):
                self.version = self.path.read_text()
                if self.version == "bad":
                    {fault}

            def inference(self, inputs):
                return [[self.version, os.getpid()] for _ in inputs]
    """)
    archive.config("models: {m: {class: 'mine:Versioned', path: version.txt, load_timeout: 10}}")
    client = archive.client()
    archive.replace("version.txt", b"bad")
    [warning] = eventually(lambda: entry_of(client, "m")["failures"])
    assert (warning["kind"], warning["severity"]) == (kind, "warning")
    assert client.post("m", json=[1]).json() == ["1", os.getpid()]
    archive.replace("version.txt", b"2")
    eventually(lambda: client.post("m", json=[1]).json() == ["2", os.getpid()])
    assert not children()


def test_repeated_poison_does_not_keep_a_model_from_other_requests(serve, monkeypatch):
    monkeypatch.setattr("loadbay.host.backoff.Backoff.is_waiting", True)
    client = serve("risky: {class: 'mine:Risky', isolate: true}")
    assert [client.post("risky", word).status_code for word in ["segfault", "hi"] * 2] == [500, 200] * 2
