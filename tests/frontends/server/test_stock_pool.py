"""A pool that stands in for a TorchServe deployment, with a config that is rewritten while it serves."""

import asyncio
import json
import os
import signal
import time
import uuid

import pytest

from loadbay.api.call import Call
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.messages import Served
from loadbay.frontends.server.pool import Pool
from loadbay.frontends.server.reports import Reports
from tests.support.stateful import ID, START

HANDLER = """
import os, pathlib, time

def handle(rows, context):
    if rows is None:
        return None
    order = bytes(rows[0].get("body", b"")).decode()
    if order == "raise":
        raise ValueError("no")
    if order == "memory":
        raise MemoryError
    if order == "miscount":
        return []
    if order == "exit":
        os._exit(3)
    if order.startswith("/"):
        pathlib.Path(f"{order}.{os.getpid()}").touch()
        while not os.path.exists(order):
            time.sleep(0.01)
    said = {"name": context.model_name, "size": context.system_properties["batch_size"], "pid": os.getpid()}
    return [said | {"rows": len(rows), "keys": list(row)} for row in rows]
"""


class Deployment:
    def __init__(self, folder, log):
        self.folder, self.loop = folder, asyncio.new_event_loop()
        (folder / "echo.py").write_text(HANDLER)
        self._write({})
        self.pool = Pool(Served(folder, "store", stock_errors=True), Limits(), log)
        self.run = self.loop.run_until_complete
        self.run(self.pool.start())
        self.wait(lambda: self.pool.ready_workers)
        self.started_empty = self.pool.checked.can_serve and not self.pool.checked.failures

    def edit(self, **models):
        self._write({name: {"handler": "echo.py", **keys} for name, keys in models.items()})
        self.run(self.pool.apply_edits())

    def models(self):
        return Reports(self.pool).report()["models"]

    def wait(self, condition):
        deadline = time.monotonic() + 40
        while not condition():
            assert time.monotonic() < deadline
            self.run(asyncio.sleep(0.01))

    def send(self, name, body="", headers=None, **limits):
        async def submit():
            return self.pool.submit(Call(uuid.uuid4().hex, name, headers or {}, body.encode()), **limits)

        return self.run(submit())

    def answer(self, ticket):
        return self.run(ticket.next_event()).answer

    def _write(self, models):
        config = {"loadbay": {"state_dir": str(self.folder.parent / "state")}, "models": models}
        (self.folder / "next").write_text(json.dumps(config))
        (self.folder / "next").replace(self.folder / "model-config.yaml")


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    top = tmp_path_factory.mktemp("stock")
    (top / "served").mkdir()
    with (top / "log").open("ab") as log:
        started = Deployment(top / "served", log)
        yield started
        started.run(started.pool.stop())
        started.loop.close()


def test_edits_show_at_once_from_no_models_and_back(deployment):
    assert deployment.started_empty
    deployment.edit(a={"model_name": "fraud", "batch_size": 3})
    assert list(deployment.pool.listing.models) == list(deployment.models()) == ["a"]
    said = json.loads(deployment.answer(deployment.send("a")).body)
    assert (said["name"], said["size"]) == ("fraud", 3)
    deployment.edit()
    assert deployment.pool.listing.models == deployment.models() == {}
    assert deployment.answer(deployment.send("a")).status == 404


def test_a_batch_waits_to_fill_and_a_description_runs_alone(deployment):
    deployment.edit(b={"batch_size": 2, "max_batch_delay": 600_000, "replicas": 2})
    deployment.wait(lambda: deployment.models()["b"]["state"] == "ready")
    first = deployment.send("b")
    deployment.wait(lambda: first.has_run)
    tickets = [first, deployment.send("b"), deployment.send("b")]
    tickets.append(deployment.send("b", headers={"describe": "True"}))
    said = [json.loads(deployment.answer(ticket).body) for ticket in tickets]
    assert [one["rows"] for one in said] == [2, 2, 1, 1]
    assert [one["keys"] for one in said] == [["body"], ["body"], ["body"], []]


def test_replicas_change_in_place_and_surplus_ones_finish(deployment, tmp_path):
    def resize(count):
        deployment.edit(c={"replicas": count})
        deployment.wait(lambda: deployment.models()["c"]["replicas"] == count)
        return deployment.models()["c"]

    one, two = resize(1), resize(2)
    assert two["revision"] == one["revision"]
    assert two["replica_pids"][:1] == one["replica_pids"]
    tickets = [deployment.send("c", str(tmp_path / "go")) for _ in range(2)]
    deployment.wait(lambda: len(list(tmp_path.glob("go.*"))) == 2)
    assert resize(1)["replica_pids"] == one["replica_pids"]
    (tmp_path / "go").touch()
    assert {json.loads(deployment.answer(ticket).body)["pid"] for ticket in tickets} == {*two["replica_pids"]}
    deployment.wait(lambda: not os.path.exists(f"/proc/{two['replica_pids'][1]}"))  # noqa: PTH110


def test_only_waiting_requests_fill_the_queue(deployment, tmp_path):
    deployment.edit(d={"max_queue": 2})
    running = deployment.send("d", str(tmp_path / "go"))
    deployment.wait(lambda: running.has_run)
    waiting, impatient = deployment.send("d"), deployment.send("d", client_timeout=0.01)
    refused = deployment.answer(deployment.send("d", asked_as=("fraud", "2.0")))
    assert refused.status == 503
    assert json.loads(refused.body)["message"].startswith('Model "fraud" Version 2.0" has no worker')
    assert deployment.answer(impatient).status == 504
    assert deployment.answer(deployment.send("d", max_waiting=1)).status == 503
    (tmp_path / "go").touch()
    assert [deployment.answer(ticket).status for ticket in (running, waiting)] == [200, 200]


@pytest.mark.parametrize(
    ("order", "status", "message"),
    [
        ("raise", 503, "Prediction failed"),
        ("miscount", 503, "number of batch response mismatched"),
        ("memory", 507, "Out of resources"),
        ("exit", 500, "Worker died."),
        ("hang", 500, "Worker died."),
    ],
)
def test_errors_are_worded_as_torchserves(deployment, tmp_path, order, status, message):
    deployment.edit(e={"timeout": 1})
    answer = deployment.answer(deployment.send("e", str(tmp_path / "never") if order == "hang" else order))
    expected = {"code": status, "type": "InternalServerException", "message": message}
    assert (answer.status, answer.body.decode()) == (status, json.dumps(expected, indent=2) + "\n")


def test_no_sequence_moves_to_the_next_worker(deployment):
    deployment.edit(f={"options": {"sequenceBatching": True, "sequenceMaxIdleMSec": 600_000}})
    assert deployment.answer(deployment.send("f", headers={ID: "one"})).status == 200
    refused = deployment.answer(deployment.send("f", headers={ID: "two"}, asked_as=("sums", "1.0")))
    assert json.loads(refused.body)["message"].startswith('Model "sums" Version 1.0" has no worker')
    [worker] = deployment.pool.ready_workers
    os.kill(worker.pid, signal.SIGKILL)
    deployment.wait(lambda: deployment.pool.supervisor.deaths)
    assert deployment.answer(deployment.send("f", headers={ID: "one"})).status == 409
    assert deployment.answer(deployment.send("f", headers={ID: "one", START: "true"})).status == 200
