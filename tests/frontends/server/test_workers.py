"""The own server's processes and queues. Ranks with a language model are in tests/e2e."""

import json
import os
import re
import signal
import socket
import time
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from loadbay.cli.archiver import pack
from loadbay.frontends.server.custom_metrics import CustomMetrics
from loadbay.frontends.server.limits import Limits
from tests.support.archives import Archive, entry_of, eventually, failure_of
from tests.support.own_server import serve_own
from tests.support.prometheus import value

# A request's first line is the path of a gate. The model writes its pid beside it, and waits for the gate.
CLASSES = """
    import ctypes, enum, logging, pathlib
    from loadbay import Response

    class Pid(Model):
        def preprocess(self, request): return request.text.partition("\\n")[0]
        def inference(self, inputs): return [self.one(pathlib.Path(gate)) for gate in inputs]
        def postprocess(self, output): return output
        def one(self, gate): return str(os.getpid())

    class Gated(Pid):
        def one(self, gate):
            gate.with_suffix(".pid").write_text(str(os.getpid()))
            if self.options.get("gil"):
                ctypes.PyDLL(None).system(f"until test -e {gate}; do sleep 0.05; done".encode())
            while not gate.exists():
                time.sleep(0.01)
            return str(os.getpid())

    class Bulky(Gated):
        def postprocess(self, output):
            text = enum.Enum("Local", {"JSON": "application/json"}, type=str, module="nowhere")
            return Response([output] * 1000, media_type=text.JSON)

    class Streamer(Gated):
        def one(self, gate): return gate
        def postprocess(self, gate):
            yield f"{os.getpid()}\\n"
            yield super().one(gate)

    class Endless(Streamer):
        def postprocess(self, gate):
            try:
                while True:
                    yield "x" * self.options["size"]
                    time.sleep(0.001)
            finally:
                gate.touch()

    class Measured(Pid):
        def one(self, gate):
            for kind in ("COUNTER", "GAUGE", "HISTOGRAM"):
                logging.info(f'[METRICS]My{kind.title()}.ms:{gate}|#Say:"hi"|#type:{kind}|#hostname:h,1')
            return "ok"

    class Bomb(Model):
        def load(self): os.kill(os.getpid(), 9)
"""
MODELS = """
    models:
      pid: {class: "mine:Pid"}
      gated: {class: "mine:Gated", isolate: false}
      short: {class: "mine:Gated", max_queue: 2}
      gil: {class: "mine:Gated", options: {gil: true}, isolate: false}
      bulky: {class: "mine:Bulky"}
      streamer: {class: "mine:Streamer"}
      endless: {class: "mine:Endless", options: {size: 1}}
      flood: {class: "mine:Endless", options: {size: 1048576}}
      measured: {class: "mine:Measured"}
      lazy: {class: "mine:Pid", load: lazy}
      bomb: {class: "mine:Bomb", load: lazy, required: false}
"""


def folder_of(home, more=""):
    archive = Archive(home / "zoo")
    archive.classes(CLASSES)
    archive.config(MODELS + more)
    return archive.folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("one")
    with serve_own(folder_of(home), home) as running:
        yield running


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two workers, from a .mar."""
    home = tmp_path_factory.mktemp("two")
    folder = folder_of(home, "    minWorkers: 2\n    clientTimeoutInMills: 3000\n")
    with serve_own(pack(folder, home / "store", "packed", version="2.5"), home) as running:
        time.sleep(1)  # The frontend hears of a worker's loaded models a moment after the report has them.
        yield running


class Held:
    """A request that has been sent, and whose answer has not been read."""

    def __init__(self, server, model, gate, padding):
        url, self.gate = urlsplit(server.base), gate
        self.connection = HTTPConnection(url.netloc, timeout=60)
        body = f"{gate}\n".encode() + b" " * padding
        self.connection.request("POST", f"{url.path}/{model}", body, {"Content-Type": "text/plain"})

    def pid(self):
        """That of the process which runs it, once one does."""
        return int(eventually(lambda: self.has_run() and self.gate.with_suffix(".pid").read_text()))

    def has_run(self):
        return self.gate.with_suffix(".pid").exists()

    def answer(self):
        self.gate.touch()
        reply = self.connection.getresponse()
        return reply.status, json.loads(reply.read())

    def close(self):
        self.connection.close()


@pytest.fixture
def send(tmp_path):
    sent = []

    def send(server, model, padding=0):
        sent.append(Held(server, model, tmp_path / str(len(sent)), padding))
        return sent[-1]

    yield send
    for one in sent:
        one.close()
        one.gate.touch()


def ask(server, model, text="x"):
    return server.post(model, data=text, headers={"Content-Type": "text/plain"})


def wait_for_depth(server, model, depth):
    eventually(lambda: value(server, "queue_depth", model=model) == depth)


def ping(server):
    return requests.get(f"{server.inference}/ping", timeout=30).status_code


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_probes_report_page_and_metrics_answer_while_a_model_holds_the_gil(server, send):
    held = send(server, "gil")
    pid = held.pid()
    assert ping(server) == server.get("_ready").status_code == 200
    assert (entry_of(server, "gil")["state"], entry_of(server, "gil")["queued"]) == ("ready", 1)
    assert "streamer" in server.get("_ui").text
    assert value(server, "workers", Hostname=socket.gethostname()) == 1
    assert held.answer() == (200, pid)


def test_the_frontend_imports_no_torch(server):
    worker = ask(server, "pid").json()
    assert server.get("_ui").ok and value(server, "ready") == 1
    assert "libtorch" in Path(f"/proc/{worker}/maps").read_text()
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


@pytest.mark.parametrize(
    ("model", "depth", "padding"),
    [("short", 2, 0), ("gated", Limits.queue_requests, 0), ("gated", 8, Limits.queue_bytes // 8 - 1000)],
    ids=["max_queue", "requests", "bytes"],
)
def test_a_full_queue_gives_429_for_its_model_alone(server, send, model, depth, padding):
    wait_for_depth(server, model, 0)
    send(server, model, padding).pid()
    for _ in range(depth - 1):
        send(server, model, padding)
    wait_for_depth(server, model, depth)
    status, error = send(server, model, padding).answer()
    assert (status, error["type"], model in error["message"]) == (429, "ModelBusy", True)
    assert ask(server, "pid").ok


@pytest.mark.parametrize(("model", "padding"), [("gated", 0), ("gil", 0), ("gil", 4 << 20)])
def test_a_waiting_request_whose_client_leaves_never_runs(server, send, model, padding):
    wait_for_depth(server, model, 0)
    pid = (running := send(server, model)).pid()
    if padding:  # It fills the socket to the worker, so the next one waits in the frontend.
        send(server, "pid", padding)
        wait_for_depth(server, "pid", 1)
    leaving = send(server, model)
    wait_for_depth(server, model, 2)
    leaving.close()
    wait_for_depth(server, model, 1)
    if model == "gated":
        assert ask(server, "pid").ok  # So the worker has read all that came before.
    assert running.answer() == send(server, model).answer() == (200, pid)
    assert not leaving.has_run()


def test_a_stream_stops_when_its_client_leaves(server, send):
    stream = send(server, "endless")
    with closing(stream.connection.getresponse()) as reply:
        assert reply.read(3) == b"xxx"
    assert not stream.gate.exists()
    stream.close()
    eventually(stream.gate.exists)


def test_a_client_that_does_not_read_slows_only_its_own_stream(server, send):
    with closing((stalled := send(server, "flood")).connection.getresponse()):
        with closing(send(server, "endless").connection.getresponse()) as other:
            assert other.read(200) == b"x" * 200
        assert ask(server, "pid").ok and not stalled.gate.exists()
        # The class makes one stream at a time, so the stalled one must give way.
        with closing(send(server, "flood").connection.getresponse()) as second:
            assert len(second.read(2 * Limits.response_bytes)) == 2 * Limits.response_bytes
        assert stalled.gate.exists()


def test_a_model_answers_on_while_the_frontend_reads_nothing(server, send):
    held = [send(server, "bulky") for _ in range(100)]
    wait_for_depth(server, "bulky", len(held))
    server.process.send_signal(signal.SIGSTOP)
    try:
        for one in held:
            one.gate.touch()
        pids = [one.pid() for one in held]
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert [one.answer() for one in held] == [(200, [str(pid)] * 1000) for pid in pids]


def test_a_death_fails_what_was_running_and_the_next_worker_answers_what_waited(server, send):
    wait_for_depth(server, "gated", 0)
    pid = (running := send(server, "gated")).pid()
    waiting = send(server, "gated")
    wait_for_depth(server, "gated", 2)
    os.kill(pid, signal.SIGKILL)
    status, error = running.answer()
    assert ping(server) == 503
    assert (status, error["type"]) == (500, "ModelCrashed")
    assert (error["failures"][0]["kind"], error["failures"][0]["model"]) == ("crashed", "gated")
    assert "SIGKILL" in error["message"]
    status, successor = waiting.answer()
    assert status == 200 and successor != pid
    eventually(lambda: ping(server) == 200)


def test_a_load_that_kills_its_worker_is_marked_and_restarts_back_off(server):
    if not server.restarts():
        os.kill(ask(server, "pid").json(), signal.SIGKILL)
        eventually(server.restarts)
    assert failure_of(ask(server, "bomb"))["kind"] == "crashed"
    assert len(list(server.state_dir.glob("crashed/*.json"))) == 1
    assert failure_of(ask(server, "bomb"))["kind"] == "crashed" and ask(server, "pid").ok
    assert server.restarts() == 2

    def times(words):
        stamps = re.findall(rf"^(\S+ \S+) .*{words}", server.log(), re.MULTILINE)
        return [datetime.strptime(stamp, "%Y-%m-%d %H:%M:%S,%f").timestamp() for stamp in stamps]

    assert re.findall(r"starts again in (\S+) s", server.log()) == ["0", "0.25"]
    assert times("has the pid")[2] - times("starts again")[1] > 0.2


def test_a_classs_metrics_are_on_the_metrics_port_and_not_in_the_log(server):
    def scraped():
        families = text_string_to_metric_families(requests.get(f"{server.metrics}/metrics", timeout=30).text)
        samples = [one for family in families for one in family.samples if one.labels.get("Say") == '"hi"']
        return {one.name + one.labels.get("le", ""): one.value for one in samples}

    for count, number in enumerate(["3", "0.5"], 1):
        assert ask(server, "measured", number).ok
        eventually(lambda count=count: scraped().get("MyHistogram_count") == count)
    wanted = {"MyCounter": 3.5, "MyGauge": 0.5, "MyHistogram_sum": 3.5, "MyHistogram_bucket0.25": 0}
    wanted |= {"MyHistogram_bucket0.5": 1, "MyHistogram_bucket5.0": 2, "MyHistogram_bucket+Inf": 2}
    assert scraped().items() >= wanted.items()
    assert "[METRICS]" not in server.log()
    text = requests.get(f"{server.metrics}/metrics", timeout=30).text
    assert "# TYPE ts_inference_requests_total counter\n" in text
    for name in ("inference_requests_total", "inference_latency_microseconds", "queue_latency_microseconds"):
        assert re.search(rf'ts_{name}{{hostname="[^"]+",model_name="\w+",model_version="(1.0|default)"', text)


@given(st.text("a_1.é "), st.text("1.-e"), st.text('a:,|1_"é'), st.sampled_from(["COUNTER", "HISTOGRAM", ""]))
def test_any_metric_line_gives_valid_series_or_none(name, number, labels, kind):
    metrics = CustomMetrics()
    is_taken = metrics.add_line(f"[METRICS]m{name}.ms:1{number}|#{labels}|#type:{kind}")
    assert is_taken == bool(metrics.values)
    for _, sample, named, _ in metrics.samples():
        assert all(re.fullmatch(r"[a-zA-Z_][a-zA-Z_0-9]*", one) for one in [sample, *named])


def test_a_mar_is_served_under_its_own_name_and_version(pair):
    assert pair.base.endswith("/predictions/packed/2.5")
    assert [worker["state"] for worker in pair.wait()["workers"]] == ["ready"] * 2


def test_a_request_goes_to_the_least_busy_worker_that_has_its_model(pair, send):
    [(_, has_lazy)] = {one.answer() for one in [send(pair, "lazy") for _ in range(4)]}
    held = {one.pid(): one for one in [send(pair, "gated") for _ in range(2)]}
    [other] = held.keys() - {has_lazy}
    assert held[other].answer() == (200, other)
    assert {ask(pair, "pid").json() for _ in range(5)} == {other}
    assert {ask(pair, "lazy").json() for _ in range(5)} == {has_lazy}


def test_both_workers_stream_at_once(pair, send):
    wait_for_depth(pair, "gated", 0)
    with ExitStack() as stack:
        streams = [send(pair, "streamer") for _ in range(2)]
        replies = [stack.enter_context(closing(one.connection.getresponse())) for one in streams]
        pids = [int(reply.readline()) for reply in replies]
        assert len(set(pids)) == 2
        for one in streams:
            one.gate.touch()
        assert [int(reply.read()) for reply in replies] == pids


def test_a_waiting_request_is_dropped_when_its_deadline_passes(pair, send):
    running = [send(pair, "gated") for _ in range(2)]
    pids = [one.pid() for one in running]
    status, error = (late := send(pair, "gated")).answer()
    assert (status, error["type"]) == (504, "InferenceTimeout")
    assert [one.answer() for one in running] == [(200, pid) for pid in pids]
    assert [one.answer()[0] for one in [send(pair, "gated") for _ in range(2)]] == [200, 200]
    assert not late.has_run()


def test_sigterm_finishes_the_requests_in_hand(pair, send):
    """The last test of `pair`."""
    pid, family = (held := send(pair, "gated")).pid(), pair.processes()
    pair.process.terminate()
    eventually(lambda: "stopping" in pair.log())
    assert held.answer() == (200, pid)
    assert pair.process.wait(30) == 0
    eventually(lambda: all(map(is_gone, family)))


@pytest.mark.parametrize("ranks", [1, 2])
def test_nothing_outlives_a_killed_frontend(tmp_path, send, ranks):
    more = '      apart: {class: "mine:Gated", options: {gil: true}, isolate: true}\n'
    if ranks > 1:
        more += f"    parallelType: tp\n    torchrun: {{nproc-per-node: {ranks}}}\n"
    with serve_own(folder_of(tmp_path, more), tmp_path) as server:
        busy = {send(server, model).pid() for model in ("apart", "gil")}
        family = server.processes()
        assert len(busy) == 2 and busy < {one.pid for one in family}
        assert len(psutil.Process(server.process.pid).children()) == ranks
        server.process.kill()
        eventually(lambda: all(map(is_gone, family)), 30)
