"""Real HAProxy before three real TorchServes and 300 lazy models. `-s` prints the manual's figures."""

import json
import socket
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, cycle
from urllib.parse import urlsplit

import openai
import psutil
import pytest
import requests
import torch
import yaml

from loadbay.cli.archiver import pack
from loadbay.cli.ports import Ports
from tests.deploy.proxy import CONFIG, DNSMASQ, HAPROXY, KEY, proxy
from tests.support import llms
from tests.support.archives import Archive, eventually, scaler
from tests.support.torchserve import serve_archive
from tests.support.traffic import traffic

pytestmark = pytest.mark.skipif(not (HAPROXY and DNSMASQ), reason=".ci/run installs HAProxy and dnsmasq.")

FACTORS = {f"model-{number}": number for number in range(1, 301)}
SOME = list(FACTORS)[:60]
# As pods do, the replicas have one port and several addresses.
ADDRESSES = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
GATED = """
    class Gated(Model):
        '''Streams one part, and another once the file that the request names exists.'''

        def preprocess(self, request):
            return request.text

        def inference(self, inputs):
            return inputs

        def postprocess(self, gate):
            yield "first\\n"
            while not os.path.exists(gate):
                time.sleep(0.01)
            yield "last\\n"

    class Eager(Gated):
        def load(self):
            while os.path.exists(os.environ["HOLD_LOADS"]):
                time.sleep(0.01)

    class Held(Gated):
        def postprocess(self, gate):
            open(gate + ".held", "w").close()
            return "".join(super().postprocess(gate))
"""
OLD_HANDLER = """
    def handle(rows, context):
        return rows and [context.get_all_request_header(index) for index in range(len(rows))]
"""


def build(folder):
    archive, module = Archive(folder), scaler(1)
    for name, factor in FACTORS.items():
        module.weight.data = torch.eye(2) * factor
        module.save(str(folder / f"{name}.pt"))
    archive.classes(GATED)
    archive.write("old/old_handler.py", OLD_HANDLER)
    archive.classes("class Broken(Model):\n    def load(self): raise ValueError('broken')", "broken")
    llms.tiny(folder / "chat")
    models = {name: {"path": f"{name}.pt"} for name in FACTORS} | {
        "gated": {"class": "mine:Gated"},
        "held": {"class": "mine:Held"},
        "broken": {"class": "broken:Broken"},
        "old": {"handler": "old/old_handler.py"},
        "chat": {"path": "chat", "task": "text-generation"},
    }
    frontend = {"minWorkers": 1, "maxWorkers": 1, "continuousBatching": True, "batchSize": 64}
    lazy = {name: entry | {"load": "lazy"} for name, entry in models.items()}
    eager = {"eager": {"class": "mine:Eager"}}
    archive.config(yaml.safe_dump(frontend | {"maxBatchDelay": 1, "models": lazy | eager}))
    return folder


class Replicas:
    def __init__(self, home, stack):
        self._home, self._stack, self._servers = home, stack, {}
        self._archive = pack(build(home / "models"), home / "store", "models", "zip-store")
        self.port, self.hold_loads = Ports().available().inference, home / "hold"

    def start(self, address):
        env = {"TS_INFERENCE_ADDRESS": f"http://{address}:{self.port}", "HOLD_LOADS": str(self.hold_loads)}
        properties = {"enable_envvars_config": "true", "enable_model_api": "true"}
        options = {"properties": properties, "env": env, "wait": False}
        server = self._stack.enter_context(serve_archive(self._archive, self._home, "models", **options))
        server.base = f"http://{address}:{self.port}/predictions/models/1.0"
        self._servers[address] = server
        return server

    @contextmanager
    def with_new_default(self, address, folder):
        """That replica serves `folder` as version 2.0, until the block ends."""
        packed = pack(folder, self._home / "next", "models", version="2.0")
        packed = packed.rename(self._archive.with_name("models-2.0.mar"))
        url = f"{self._servers[address].management}/models"
        query = {"url": packed.name, "initial_workers": 1, "synchronous": "true"}
        requests.post(url, params=query, timeout=120).raise_for_status()
        try:
            requests.put(f"{url}/models/2.0/set-default", timeout=60).raise_for_status()
            yield
        finally:
            requests.put(f"{url}/models/1.0/set-default", timeout=60).raise_for_status()
            requests.delete(f"{url}/models/2.0", timeout=120).raise_for_status()

    def report(self, address):
        return self._servers[address].wait_until_loaded()

    def loaded(self, address):
        models = self.report(address)["models"]
        return {name for name in FACTORS if models[name]["state"] == "ready"}

    def _listens(self, address):
        with socket.socket() as probe:
            return probe.connect_ex((address, self.port)) == 0

    def kill(self, address):
        """The JVM goes first, and so cannot answer for its worker."""
        for process in self._servers[address].processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        eventually(lambda: not self._listens(address))


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    with ExitStack() as stack:
        started = Replicas(tmp_path_factory.mktemp("replicas"), stack)
        for address in ADDRESSES:
            started.start(address)
        for address in ADDRESSES:
            started.report(address)
        yield started


@pytest.fixture(scope="module")
def front(replicas, tmp_path_factory):
    with proxy(tmp_path_factory.mktemp("proxy"), replicas.port) as started:
        started.list_in_dns(ADDRESSES)
        eventually(lambda: len(slots(started)) == 3)
        yield started


def slots(front):
    """The proxy's names for the replicas that are up."""
    names = [f"replica{number}" for number in range(1, 5)]
    return [name for name in names if front.get(f"/_status?replica={name}").ok]


def address_of(slot, front, replicas):
    [worker] = front.get(f"/_status?replica={slot}").json()["workers"]
    return next(one for one in ADDRESSES if replicas.report(one)["workers"][0]["pid"] == worker["pid"])


def predict(front, name):
    """The replica that answered, and rightly."""
    reply = front.post(f"/predictions/{name}", json=[[1, 2]])
    assert reply.json() == [[FACTORS[name], 2 * FACTORS[name]]], front.log()
    return reply.headers["X-Replica"]


def predict_all(front, names=SOME):
    with ThreadPoolExecutor(6) as pool:
        return dict(zip(names, pool.map(lambda name: predict(front, name), names), strict=True))


def moved(front, owners):
    return {name for name, owner in predict_all(front).items() if owner != owners[name]}


def share_of(slot, owners):
    return {name for name in SOME if owners[name] == slot}


@pytest.fixture(scope="module")
def owners(front):
    return predict_all(front, FACTORS)


def test_each_replica_loads_only_its_share(replicas, owners):
    shares = [replicas.loaded(address) for address in ADDRESSES]
    print("Models loaded by each replica:", *map(len, shares))
    assert sum(map(len, shares)) == len(set.union(*shares)) == len(FACTORS)
    assert max(map(len, shares)) <= 0.45 * len(FACTORS)


def test_every_url_of_a_model_reaches_the_same_replica(front, owners):
    tensors = {"inputs": [{"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [1, 2]}]}
    for name in SOME[:8]:
        inferred = front.post(f"/v2/models/{name}/infer", json=tensors)
        assert inferred.json()["outputs"][0]["data"] == [FACTORS[name], 2 * FACTORS[name]]
        replies = [
            inferred,
            front.post(f"/predictions/{name}/?trace=1", json=[[1, 2]]),
            front.post(f"/predictions/models/1.0/{name}", json=[[1, 2]]),
            front.post("/predictions/models/1.0/", json=[[1, 2]], headers={"X-Model": name}),
            front.get(f"/v2/models/{name}/ready"),
            front.get(f"/_ready/{name}"),
        ]
        assert {(one.status_code, one.headers["X-Replica"]) for one in replies} == {(200, owners[name])}
        assert front.post(f"/explanations/{name}", json=[[1, 2]]).headers["X-Replica"] == owners[name]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/rerank", "/predictions/models/1.0/v1/other"])
def test_the_name_in_a_json_body_is_hashed_wherever_it_stands(front, owners, path):
    long = [{"role": "user", "model": "another", "content": 'a "model": "word" é ' * 30_000}]
    for name in SOME[:5]:
        text = json.dumps({"messages": [], "model": name}).encode()
        replies = [
            front.post(path, json={"model": name}, headers={"X-Model": "another"}),
            front.post(path, json={"messages": long, "model": name}),
            front.post(path, json={"model": name, "messages": long * 2}),
            front.post(path, data=iter([text[:9], text[9:]]), headers={"Content-Type": "application/json"}),
            front.post(path, json={}, headers={"X-Model": name}),
            front.post(path, json={"messages": long * 2, "model": name}, headers={"X-Model": name}),
        ]
        assert [one.headers["X-Replica"] for one in replies] == [owners[name]] * len(replies)


def test_a_body_that_is_not_json_gets_the_workers_own_error(front):
    reply = front.post("/v1/completions", data=b'{"model": ', headers={"Content-Type": "application/json"})
    assert (reply.status_code, "JSON" in reply.json()["error"]["message"]) == (400, True)


def test_openais_client_streams_from_the_one_replica_that_loads_its_model(front, replicas):
    client = openai.OpenAI(base_url=f"{front.url}/v1", api_key=KEY, max_retries=20)
    asked = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
    whole = client.chat.completions.create(**asked, max_tokens=8).choices[0].message.content
    parts = client.chat.completions.create(**asked, max_tokens=8, stream=True)
    assert "".join(part.choices[0].delta.content or "" for part in parts) == whole != ""
    assert [model.id for model in client.models.list()] == ["chat"]
    states = [replicas.report(address)["models"]["chat"]["state"] for address in ADDRESSES]
    assert sorted(states) == ["idle", "idle", "ready"]


def test_a_part_arrives_before_the_next_is_made(front, tmp_path):
    lines = front.post("/predictions/gated", data=bytes(tmp_path / "gate"), stream=True).iter_lines(None)
    assert next(lines) == b"first"
    (tmp_path / "gate").touch()
    assert list(lines) == [b"last"]


def test_an_old_handler_is_asked_to_explain_and_never_sees_the_key(front):
    for route, explains in (("predictions", "False"), ("explanations", "True")):
        seen = front.post(f"/{route}/old", data=b"x")
        assert (seen.json()["explain"], KEY in seen.text) == (explains, False)


@pytest.mark.parametrize("path", ["/predictions/model-1", "/v1/models", "/_status", "/_ui", "/models"])
@pytest.mark.parametrize("sent", [None, "", "Bearer", "Bearer ", f"Bearer {KEY[:-1]}", f"Bearer {KEY}x", KEY])
def test_nothing_opens_without_the_key(front, path, sent):
    reply = front.get(path, headers={"Authorization": sent})
    assert (reply.status_code, "X-Replica" in reply.headers) == (401, False)
    assert KEY not in front.log()


def test_a_password_opens_the_page_and_runs_no_model(front):
    assert front.get("/_ui", headers={"Authorization": None}).headers["WWW-Authenticate"].startswith("Basic")
    assert "model-300" in front.get("/_ui", auth=("anyone", KEY)).text
    assert front.get("/_ui", auth=(KEY, "wrong")).status_code == 401
    assert front.post("/predictions/model-1", json=[[1, 2]], auth=("anyone", KEY)).status_code == 401


def test_a_browser_opens_each_replicas_page_with_the_key(front, browser):
    browser.get(front.url.replace("//", f"//anyone:{requests.utils.quote(KEY, safe='')}@") + "/_ui")
    for slot in slots(front):
        browser.get(f"{front.url}/_ui?replica={slot}")
        assert browser.find_elements("css selector", "[data-model=model-300]")


def test_no_replica_stands_in_for_the_one_asked_for(front):
    assert (
        len({front.get(f"/_status?replica={slot}").json()["workers"][0]["pid"] for slot in slots(front)}) == 3
    )
    for name in ("replica9", "other"):
        assert front.get(f"/_status?replica={name}").json()["type"] == "NoReplica"


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/models"),
        ("GET", "/models/models?customized=true"),
        ("DELETE", "/models/models/1.0"),
        ("GET", "/token?type=inference"),
        ("GET", "/metrics"),
        ("GET", "/api-description"),
        ("POST", "/predictions/model-1/2.0"),
        ("POST", "/v2/models/model-1/versions/2/infer"),
    ],
)
def test_management_and_versions_stop_at_the_proxy(front, method, path):
    reply = front.request(method, path)
    assert (reply.status_code, reply.json()["type"]) == (404, "NoRoute")


def test_a_replica_with_a_failed_model_keeps_its_share_and_joins_a_new_proxy(front, replicas, tmp_path):
    failed = front.post("/predictions/broken", json=[])
    assert failed.json()["type"] == "ModelLoadFailure"
    assert front.get(f"/_ready?replica={failed.headers['X-Replica']}").status_code == 503
    with proxy(tmp_path, replicas.port) as second:
        second.list_in_dns(ADDRESSES)
        eventually(lambda: len(slots(second)) == 3)
        assert " is DOWN" not in second.log()
    assert len(slots(front)) == 3


def test_set_default_moves_every_url_that_names_no_version(front, replicas, owners, archive):
    archive.scaler("model-1.pt", factor=-1)
    with replicas.with_new_default(address_of(owners["model-1"], front, replicas), archive.folder):
        paths = ["/predictions/model-1", "/v2/models/model-1/infer"]
        paths += [f"/predictions/models/{version}/model-1" for version in ("2.0", "1.0")]
        assert [front.post(path, json=[[1, 2]]).json() for path in paths] == [[[-1, -2]]] * 3 + [[[1, 2]]]
        assert list(front.get(f"/_status?replica={owners['model-1']}").json()["models"]) == ["model-1"]


def test_a_client_cannot_choose_the_route_by_its_header(front):
    reply = front.post("/predictions/model-2", json=[[1, 2]], headers={"URL_Path": "model-3"})
    assert reply.json() == [[2, 4]]


def test_idle_connections_with_no_key_keep_no_request_waiting(front):
    address = urlsplit(front.url)
    with ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection((address.hostname, address.port)))
            for _ in range(700)
        ]
        predict(front, "model-1")
        with pytest.raises(BlockingIOError):  # It was answered before the first of them had timed out.
            idle[0].recv(1, socket.MSG_DONTWAIT)


def test_a_share_moves_when_a_replica_leaves_dns_and_joins_again(front, replicas, owners, tmp_path):
    slot = front.get("/_ready/gated").headers["X-Replica"]
    lines = front.post("/predictions/gated", data=bytes(tmp_path / "gate"), stream=True).iter_lines(None)
    front.list_in_dns(set(ADDRESSES) - {address_of(slot, front, replicas)})
    eventually(lambda: slot not in slots(front))
    (tmp_path / "gate").touch()
    assert list(lines) == [b"first", b"last"]  # A stopping pod finishes what it holds.
    assert moved(front, owners) == share_of(slot, owners) != set()

    front.list_in_dns(ADDRESSES)
    eventually(lambda: len(slots(front)) == 3)
    assert not moved(front, owners)


def test_a_kill_fails_only_the_requests_that_the_replica_held(front, replicas, owners, tmp_path):
    slot = front.get("/_ready/held").headers["X-Replica"]
    address, dead = address_of(slot, front, replicas), threading.Event()

    def client(names):
        def send():
            name, was_dead = next(names), dead.is_set()
            reply = front.post(f"/predictions/{name}", json=[[1, 2]])
            if reply.ok:
                assert reply.json() == [[FACTORS[name], 2 * FACTORS[name]]]
            else:
                assert (reply.status_code, owners[name], was_dead) == (502, slot, False)
            return reply.ok

        return send

    clients = [client(cycle(SOME[first::6])) for first in range(6)]
    with ThreadPoolExecutor() as pool, traffic(*clients) as results:
        held = pool.submit(front.post, "/predictions/held", data=bytes(tmp_path / "gate"))
        eventually(lambda: (tmp_path / "gate.held").exists() and min(map(len, results)) > 20)
        replicas.kill(address)
        dead.set()
        sent = list(map(len, results))
        eventually(lambda: all(len(one) > before + 20 for one, before in zip(results, sent, strict=True)))
    assert (held.result().status_code, held.result().json()["type"]) == (502, "ReplicaLost")
    answered = Counter(chain(*results))
    print(f"Lost {answered[False]} of {answered.total()} requests from {len(clients)} clients.")
    assert moved(front, owners) == share_of(slot, owners)

    replicas.hold_loads.touch()
    joining = replicas.start(address)
    eventually(lambda: ':predict HTTP/1.1" 503' in joining.log(), 120)
    assert slot not in slots(front)
    with traffic(clients[0]) as [while_joining]:
        replicas.hold_loads.unlink()
        eventually(lambda: slot in slots(front) and while_joining)
    assert all(while_joining)
    assert not moved(front, owners)
    assert replicas.loaded(address) == share_of(slot, owners)


def test_a_request_for_a_replica_that_died_unnoticed_goes_to_another(front, replicas, owners):
    """Last, as it leaves no replica."""
    first, second, last = [(slot, address_of(slot, front, replicas)) for slot in slots(front)]
    for _, address in (first, second):
        replicas.kill(address)
    assert {predict(front, name) for name in SOME[:30]} == {last[0]}

    replicas.kill(last[1])
    reply = front.post("/predictions/model-1", json=[[1, 2]])
    assert (reply.status_code, reply.json()["type"], reply.headers["Retry-After"]) == (503, "NoReplica", "2")


@pytest.mark.parametrize("key", ["", "short"])
def test_a_weak_key_opens_nothing(tmp_path, key):
    with proxy(tmp_path, Ports().available().inference, key) as weak:
        reply = weak.get("/_status", headers={"Authorization": f"Bearer {key}"})
    assert (reply.status_code, reply.json()["type"]) == (500, "WeakKey")


def test_the_proxy_does_not_start_without_a_key():
    done = subprocess.run([HAPROXY, "-c", "-f", CONFIG], env={}, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "Set LOADBAY_KEY" in done.stderr) == (1, True)
