"""A queue for each model under `continuousBatching`, through real TorchServe."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
import requests

from tests.support.archives import Archive, entry_of, eventually
from tests.support.grpc_client import predictions
from tests.support.torchserve import serve

ONE = [[1, 1]]
CLASSES = """
    import pathlib, subprocess

    def wait_for(gate):
        while not pathlib.Path(gate).exists():
            time.sleep(0.01)

    class Gated(Model):
        '''A request names the file that it waits for. It is refused if that file says so.'''

        def preprocess(self, request):
            wait_for(request.text)
            if pathlib.Path(request.text).read_text():
                raise BadRequest("Refused late.")
            return request.text

        def inference(self, inputs):
            return [len(inputs) for _ in inputs]

    class Starter(Model):
        def inference(self, inputs):
            return [subprocess.Popen(["sleep", "600"], start_new_session=True).pid for _ in inputs]

    class GatedLoad(Model):
        def load(self):
            wait_for(self.options["gate"])
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("queues")


@pytest.fixture(scope="module")
def server(home):
    (archive := Archive(home / "archive")).classes(CLASSES)
    archive.scaler("fast.pt")
    archive.config(f"""
        minWorkers: 1
        maxWorkers: 1
        continuousBatching: true
        batchSize: 64
        maxBatchDelay: 1
        models:
          fast: {{path: fast.pt}}
          lazy: {{path: fast.pt, load: lazy}}
          slow: {{class: "mine:Gated", max_queue: 3}}
          unlimited: {{class: "mine:Gated"}}
          starter: {{class: "mine:Starter", load: lazy}}
          cold: {{class: "mine:GatedLoad", load: lazy, options: {{gate: {home / "load"}}}}}
    """)
    with serve(archive.folder, home, properties={"enable_model_api": "true"}) as running:
        running.wait_until_loaded()
        yield running


@pytest.fixture
def gate(tmp_path):
    """Opens when it is written, and at the latest when the test ends."""
    yield (path := tmp_path / "gate")
    path.touch()


@pytest.fixture
def pool():
    threads = ThreadPoolExecutor(8)
    yield threads
    threads.shutdown(wait=False)


def send_slow(server, gate):
    return server.post("slow", data=str(gate), headers={"Content-Type": "text/plain"})


def test_nothing_waits_for_a_slow_model_and_its_excess_alone_gets_429(server, gate, pool):
    slow = []
    for depth in (1, 2, 3):
        slow.append(pool.submit(send_slow, server, gate))
        eventually(lambda depth=depth: entry_of(server, "slow")["queued"] == depth)
    assert [server.post(name, json=ONE).json() for name in ("fast", "lazy")] == [[[2, 2]]] * 2
    assert server.get("_ready").status_code == 200
    busy = send_slow(server, gate)
    assert (busy.status_code, busy.json()["type"], "Retry-After" in busy.headers) == (429, "ModelBusy", True)
    gate.touch()
    assert [reply.result().json() for reply in slow] == [1, 2, 2]


def test_impatient_clients_of_a_slow_model_leave_slots_for_the_others(server, gate):
    def send(_):
        try:
            return server.post("unlimited", data=bytes(gate), timeout=0.3).status_code
        except requests.Timeout:
            return None

    with ThreadPoolExecutor(20) as clients:
        assert set(clients.map(send, range(200))) <= {None, 429}
    busy = server.post("unlimited", data=bytes(gate))
    assert (busy.status_code, "max_queue" in busy.json()["message"]) == (429, True)
    assert entry_of(server, "unlimited")["queued"] == 48
    assert (server.post("fast", json=ONE).json(), server.get("_ready").status_code) == ([[2, 2]], 200)
    gate.touch()
    eventually(lambda: not entry_of(server, "unlimited")["queued"])


def test_held_request_keeps_its_own_status(server, gate, pool):
    reply = pool.submit(send_slow, server, gate)
    eventually(lambda: entry_of(server, "slow")["queued"])
    gate.with_name("draft").write_text("no")
    gate.with_name("draft").rename(gate)
    assert (reply.result().status_code, reply.result().json()["message"]) == (400, "Refused late.")


def test_request_waits_for_its_lazy_load_and_no_other_does(server, home, pool):
    cold = pool.submit(server.post, "cold", json=[7])
    eventually(lambda: entry_of(server, "cold")["state"] == "loading")
    assert server.post("fast", json=ONE).json() == [[2, 2]]
    (home / "load").touch()
    assert cold.result().json() == [7]


def test_a_grpc_error_waits_a_moment_for_the_others_and_then_fails_them_too(server, gate, pool, tmp_path):
    predict = predictions(server, tmp_path)
    slow = pool.submit(predict, model=b"slow", data=bytes(gate))
    eventually(lambda: entry_of(server, "slow")["queued"])
    assert json.loads(predict(model=b"fast", data=b"[[1, 1]]")) == [[2, 2]]
    errors = [pool.submit(predict, model=b"secret", data=b"1").exception(), slow.exception()]
    assert [(one.code(), "secret" in one.details()) for one in errors] == [
        (grpc.StatusCode.UNAVAILABLE, False)
    ] * 2

    gate.touch()
    brief = pool.submit(predict, model=b"slow", data=bytes(second := tmp_path / "second"))
    eventually(lambda: entry_of(server, "slow")["queued"])
    threading.Timer(0.1, second.touch).start()
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        predict(model=b"absent", data=b"1")
    assert json.loads(brief.result()) == 1


def test_a_daemon_that_a_class_started_ends_with_a_worker_that_is_killed(server):
    daemon = psutil.Process(server.post("starter", json=[1]).json())
    [worker] = server.get("_status").json()["workers"]
    psutil.Process(worker["pid"]).kill()
    assert all(one.status() == psutil.STATUS_ZOMBIE for one in psutil.wait_procs([daemon], 10)[1])
    server.wait(lambda report: report["workers"][0]["pid"] != worker["pid"])


def test_explanations_route_is_an_error_and_not_the_prediction(server):
    reply = requests.post(
        f"{server.inference}/explanations/zoo", json=ONE, headers={"X-Model": "fast"}, timeout=60
    )
    assert (reply.status_code, "explanations" in reply.json()["message"]) == (400, True)


def test_worker_that_gains_a_sibling_stops_holding_requests_and_warns(server, gate, pool):
    url = f"{server.management}/models/zoo?min_worker=2&max_worker=2&synchronous=true"
    requests.put(url, timeout=120).raise_for_status()
    report = server.wait_until_loaded()
    assert (len(report["workers"]), "continuousBatching" in report["failures"][0]["message"]) == (2, True)
    slow = pool.submit(send_slow, server, gate)
    # A held request would never be sent again now, since the idle worker's thread keeps the frontend's lock.
    threading.Timer(1, gate.touch).start()
    assert slow.result().json() == 1
