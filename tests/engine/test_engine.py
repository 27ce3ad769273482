"""The engine's own interface, as a frontend uses it."""

import gc
import subprocess
import sys
import weakref
from queue import SimpleQueue

import pytest

from loadbay.api.call import Call, Done, Part
from loadbay.engine.engine import Engine
from loadbay.engine.options import EngineOptions
from tests.support.archives import eventually
from tests.support.configs import inspect

CLASSES = """
    import threading
    gate, made = threading.Event(), []

    class Counts(Model):
        def postprocess(self, output):
            for number in range(int(output)):
                made.append(number)
                yield b"0123456789"

    class Waits(Model):
        def inference(self, inputs):
            made.extend(map(int, inputs))
            gate.wait(60)
            return inputs
"""


@pytest.fixture
def engine(archive, tmp_path):
    archive.classes(CLASSES)
    archive.config("models: {counts: {class: 'mine:Counts'}, waits: {class: 'mine:Waits'}}")
    options = EngineOptions(state_dir=tmp_path / "state", max_response_bytes=300, batch_size=1)
    engine = Engine(inspect(archive.folder), options)
    engine.start()
    engine.wait_for_loads(60)
    yield engine
    sys.modules["mine"].gate.set()
    engine.close()


def test_a_stream_runs_no_further_ahead_than_its_limit(engine):
    events = SimpleQueue()
    engine.submit([Call("1", "counts", body=b"40", may_stream=True)], events.put)
    assert {type(events.get(timeout=60)) for _ in range(30)} == {Part}
    eventually(lambda: len(sys.modules["mine"].made) == 31)
    assert events.empty()
    engine.acknowledge("1", 300)
    assert [type(events.get(timeout=60)) for _ in range(11)] == [Part] * 10 + [Done]


def test_an_answered_request_is_freed_without_a_garbage_collection(engine):
    events, call = SimpleQueue(), Call("1", "counts", body=b"1")
    request = weakref.ref(call.request)
    gc.disable()
    try:
        engine.submit([call], events.put)
        assert events.get(timeout=60).answer.status == 200
        del call
        eventually(lambda: request() is None)
    finally:
        gc.enable()


def test_a_cancelled_call_that_waits_never_runs_and_is_counted(engine):
    events, mine = SimpleQueue(), sys.modules["mine"]
    engine.submit([Call(name, "waits", body=name.encode()) for name in "123"], events.put)
    eventually(lambda: mine.made)
    engine.cancel("2")
    mine.gate.set()
    answers = [events.get(timeout=60) for _ in range(3)]
    assert [(done.id, done.answer.status) for done in answers] == [("2", 499), ("1", 200), ("3", 200)]
    assert mine.made == [1, 3]
    counts = {
        series.labels: n for series, n in engine.metrics() if series.metric.name.endswith("requests_total")
    }
    assert counts == {("waits", "200"): 2, ("waits", "499"): 1}


def test_the_client_serves_a_model_without_torchserve(archive):
    archive.scaler("double.pt")
    program = f"""
import sys
sys.modules["ts"] = None
from loadbay.testing import Client
with Client({str(archive.folder)!r}) as client:
    print(client.post("double", json=[[1, 2]]).text, client.post("double", json="x").status_code)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == [
        "[[2.0,4.0]]",
        "400",
    ]
