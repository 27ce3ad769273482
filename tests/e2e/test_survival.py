"""Crashes, stops and slow loads, under TorchServe and, where a test takes `frontend`, under both."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import requests

from loadbay.cli.archiver import pack
from tests.support.archives import eventually, failure_of
from tests.support.torchserve import serve

ONE = [[1, 1]]
CLASSES = """
    import ctypes, pathlib, signal

    class Gated(Model):
        '''Notes each load's start and end, and waits in between until the test opens the gate.'''

        def load(self):
            gate = pathlib.Path(self.options["gate"])
            with gate.with_name("events").open("a") as events:
                print("start", os.getpid(), file=events, flush=True)
                if self.options.get("gil"):
                    ctypes.PyDLL(None).system(f"until test -e {gate}; do sleep 0.1; done".encode())
                while not gate.exists():
                    time.sleep(0.05)
                time.sleep(0.5)
                print("end", os.getpid(), file=events)

    class Poison(Model):
        def inference(self, inputs):
            os.kill(os.getpid(), signal.SIGKILL)

    class Bomb(Model):
        def load(self):
            while not pathlib.Path(self.options["gate"]).with_name("events").exists():
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)

    class Killed(Model):
        def load(self):
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def gated(archive, tmp_path):
    """Writes an archive with a healthy model and one whose load waits for `gated.open()`."""

    class Gated:
        env = {"LOADBAY_STATE_DIR": str(tmp_path / "state")}  # noqa: RUF012
        open = (tmp_path / "gate").touch

        def write(self, top="", gil=False, workers=1, **first):
            archive.scaler("good.pt")
            archive.classes(CLASSES)
            slow = {"class": "mine:Gated", "options": {"gate": str(tmp_path / "gate"), "gil": gil}}
            models = json.dumps({**first, "slow": slow, "good": {"path": "good.pt"}})
            archive.config(f"minWorkers: {workers}\nmaxWorkers: {workers}\n{top}\nmodels: {models}\n")
            return archive.folder

        def events(self):
            file = tmp_path / "events"
            return [line.split() for line in file.read_text().splitlines()] if file.exists() else []

        def loader(self, number=1):
            """The pid of the worker that starts the n-th load."""
            return int(
                eventually(lambda: [pid for what, pid in self.events() if what == "start"][number - 1 :])[0]
            )

    return Gated()


def local_status(server):
    command = [Path(sys.executable).with_name("loadbay"), "status", "--local", "--json"]
    env = os.environ | {"LOADBAY_STATE_DIR": str(server.state_dir)}
    return json.loads(subprocess.run(command, env=env, capture_output=True, check=False).stdout)


@pytest.mark.long
def test_load_that_outlasts_the_startup_timeout_answers_503_and_then_serves(gated, tmp_path):
    with serve(gated.write("startupTimeout: 20"), tmp_path) as server:
        pid = gated.loader()
        reply = server.post("slow", json=ONE)
        assert (reply.status_code, reply.json()["type"], reply.headers["Retry-After"]) == (
            503,
            "ModelLoading",
            "2",
        )
        assert server.post("good", json=ONE).json() == [[2, 2]]
        eventually(lambda: time.time() > psutil.Process(pid).create_time() + 22)
        gated.open()
        assert server.wait_until_loaded()["workers"] == [
            {"pid": pid, "state": "ready", "models": {"slow": "ready", "good": "ready"}}
        ]


def test_worker_registers_before_a_load_takes_the_gil_and_local_status_still_answers(gated, tmp_path):
    with serve(gated.write(gil=True), tmp_path, wait=False) as server:
        pid = gated.loader()
        eventually(lambda: "WORKER_MODEL_LOADED" in server.log())
        assert local_status(server)["workers"][0]["models"] == {"slow": "loading", "good": "ready"}
        gated.open()
        assert server.wait_until_loaded()["workers"][0]["pid"] == pid


def test_load_that_silences_the_worker_past_the_response_timeout_costs_one_restart(gated, tmp_path):
    with serve(gated.write("responseTimeout: 3", gil=True), tmp_path, wait=False) as server:
        gated.loader()
        server.post("good", json=ONE)
        failure = server.wait_until_loaded()["models"]["slow"]["failures"][0]
        gated.open()
        assert (failure["kind"], len(gated.events())) == ("timeout", 1)
        assert "responseTimeout" in failure["hint"]


@pytest.mark.long_under("loadbay")
def test_no_stop_by_an_operator_is_a_crash(frontend, gated, tmp_path):
    folder = gated.write()
    with frontend.serve(
        folder, tmp_path, env=gated.env, properties={"enable_model_api": "true"}, wait=False
    ) as server:
        os.kill(gated.loader(1), signal.SIGTERM)
        gated.loader(2)
        for workers in (0, 1):  # TorchServe ends the worker with SIGKILL.
            url = f"{server.management}/models/zoo?min_worker={workers}&max_worker={workers}"
            requests.put(url, timeout=60).raise_for_status()
        gated.loader(3)
    gated.open()
    with frontend.serve(folder, tmp_path, env=gated.env) as server:
        assert server.wait_until_loaded()["state"] == "ready"


@pytest.mark.long_under("torchserve")
def test_workers_load_one_model_in_turn_and_a_death_ends_the_turn(frontend, gated, tmp_path):
    with frontend.serve(gated.write(workers=2), tmp_path, wait=False) as server:
        first = gated.loader()
        eventually(lambda: len(list(server.state_dir.glob("workers/*.jsonl"))) == 2)
        os.kill(first, signal.SIGKILL)
        report = server.wait(lambda report: [one["state"] for one in report["workers"]] == ["degraded"] * 2)
        [failure] = report["models"]["slow"]["failures"]
        assert (failure["kind"], len(gated.events())) == ("crashed", 1)

        gated.open()
        Path(failure["hint"].split()[-1]).unlink()  # as the hint says
        server.wait(lambda report: [one["state"] for one in report["workers"]] == ["ready"] * 2)
        assert [what for what, _ in gated.events()[1:]] == ["start", "end", "start", "end"]


@pytest.mark.long_under("torchserve")
def test_request_that_kills_the_worker_does_not_mark_a_model_that_is_loading(frontend, gated, tmp_path):
    with frontend.serve(gated.write(poison={"class": "mine:Poison", "isolate": False}), tmp_path) as server:
        for deaths in (1, 2):
            gated.loader(deaths)
            said = "Worker died." if frontend.is_torchserve else "The worker was ended by SIGKILL"
            assert server.post("poison", json=ONE).json()["message"].startswith(said)
        gated.loader(3)
        gated.open()
        assert server.wait_until_loaded()["state"] == "ready"


@pytest.mark.long_under("torchserve")
def test_of_two_loads_that_die_together_only_the_one_that_dies_alone_is_marked(frontend, gated, tmp_path):
    bomb = {"class": "mine:Bomb", "options": {"gate": str(tmp_path / "gate")}}
    with frontend.serve(gated.write(bomb=bomb), tmp_path, wait=False) as server:
        server.wait(lambda report: report["models"]["bomb"]["state"] == "failed")
        gated.open()
        report = server.wait_until_loaded()
        assert report["workers"][0]["models"] == {"bomb": "failed", "slow": "ready", "good": "ready"}
        assert report["models"]["bomb"]["failures"][0]["kind"] == "crashed"


def test_death_in_a_synchronous_registration_lets_the_second_succeed(archive, tmp_path):
    archive.scaler("good.pt")
    archive.config("models: {good: {path: good.pt}}")
    with serve(archive.folder, tmp_path, properties={"enable_model_api": "true"}) as server:
        archive.classes(CLASSES)
        archive.config("""
            loadbay: {on_failure: exit}
            models: {good: {path: good.pt}, bad: {class: "mine:Killed", required: false}}
        """)
        pack(archive.folder, next(tmp_path.glob(".torchserve-*/store")), "second")
        url = f"{server.management}/models?url=second.mar&initial_workers=1&synchronous=true"
        assert [requests.post(url, timeout=120).ok for _ in range(2)] == [False, True]
        reply = requests.post(f"{server.inference}/predictions/second/1.0/bad", json=ONE, timeout=60)
        assert failure_of(reply)["kind"] == "crashed"
