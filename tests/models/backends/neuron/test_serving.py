"""Neuron models under real TorchServe."""

import io
import json
import os
import runpy
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from PIL import Image

from loadbay.cli.programs import environment
from loadbay.cli.server import torchserve
from tests.support.archives import eventually, failure_of
from tests.support.neuron_machines import EXAMPLE, HARDWARE, standin_only
from tests.support.torchserve import QUICK_START, serve

MODELS = runpy.run_path(str(EXAMPLE / "compile_models.py"))["models"]
HOST_LINE = "Failed to alloc HOST memory: 2097152"


def assert_answers(server, name, model=None):
    module, example = MODELS()[model or name]
    reply = server.post(name, json=example.tolist())
    assert reply.status_code == 200, reply.text
    # The compiler casts to bfloat16.
    torch.testing.assert_close(torch.tensor(reply.json()), module(example), atol=0.03, rtol=0.03)


def failed(server, name):
    report = server.wait(lambda report: report["models"][name]["state"] == "failed")
    return report["models"][name]["failures"][0]


@pytest.mark.xfail(HARDWARE, reason="on a real host it depends on the state of its memory", strict=False)
def test_plain_handler_that_loads_four_models_at_once_dies_of_host_memory(machine_of, archive, tmp_path):
    """https://github.com/aws-neuron/aws-neuron-sdk/issues/460"""
    machine = machine_of("inf1")
    archive.write(
        "plain.py",
        f"""
        from concurrent.futures import ThreadPoolExecutor
        import torch, {machine.package}
        from ts.torch_handler.base_handler import BaseHandler

        class Plain(BaseHandler):
            def initialize(self, context):
                with ThreadPoolExecutor(4) as pool:
                    self.models = list(pool.map(torch.jit.load, {[f"{name}.pt" for name in MODELS()]}))
        """,
    )
    command = ["torch-model-archiver", "--model-name", "plain", "--version", "1.0", "--handler", "plain.py"]
    command += ["--config-file", "model-config.yaml", "--export-path", tmp_path]
    command += ["--extra-files", ",".join(f"{name}.pt" for name in MODELS())]
    subprocess.run(command, cwd=archive.folder, env={**environment(), "TMPDIR": str(tmp_path)}, check=True)
    env = {**machine.env, "NEURON_RT_NUM_CORES": "1"}
    with torchserve(
        tmp_path / "plain.mar", "plain", tmp_path / "logs", properties=QUICK_START, env=env
    ) as server:
        signs = (HOST_LINE, "status=4 message=Allocation Failure", "Backend worker process died")
        eventually(lambda: all(sign in server.log() for sign in signs))


def test_the_same_four_models_serve_from_two_workers(machine_of, archive, tmp_path):
    machine = machine_of("inf1")
    with serve(archive.folder, tmp_path, env=machine.env) as server:
        report = server.wait(lambda r: len(r["workers"]) == 2 and r["state"] != "loading")
        facts = {(m["state"], m.get("backend"), m.get("warmup")) for m in report["models"].values()}
        assert facts == {("ready", "neuron", "passed")}, report
        for name in ("detect", "embed", "score") * 2:
            assert_answers(server, name)
        Image.new("RGB", (300, 300), "green").save(picture := io.BytesIO(), "PNG")
        assert len(server.post("classify", data=picture.getvalue()).json()) == 4
        assert server.post("score", json=[[1.0] * 16] * 2).status_code == 400
        assert HOST_LINE not in server.log()
        if not HARDWARE:
            held = sorted((entry["cores"], len(entry["programs"])) for entry in machine.ledger())
            assert held == [([0], 4), ([1], 4)]


def test_models_and_classes_are_placed_on_the_cores_that_they_name(machine_of, archive, tmp_path):
    machine = machine_of("inf2")
    archive.scaler("double.pt")
    archive.classes("""
        class Own(Model):
            def load(self):
                return torch.jit.load("detect.pt")
    """)
    archive.config("""
        minWorkers: 1
        maxWorkers: 1
        models:
          embed: {path: embed.pt, device: "neuron:1", warmup: {shape: [1, 32]}}
          own: {class: "mine:Own", device: "neuron:1"}
          score: {path: score.pt}
          double: {path: double.pt}
    """)
    with serve(archive.folder, tmp_path, env=machine.env) as server:
        models = server.wait_until_loaded()["models"]
        assert_answers(server, "embed")
        assert_answers(server, "own", "detect")
        assert server.post("double", json=[[1, 2]]).json() == [[2, 4]]
        assert [models[name]["device"] for name in ("embed", "score", "double")] == [
            "neuron:1",
            "neuron",
            "cpu",
        ]
        assert models["score"]["warmup"] == "unverified"
        if not HARDWARE:
            [worker] = machine.ledger()
            assert sorted(core for core, _ in worker["programs"]) == [0, 1, 1]


@standin_only
def test_workers_divide_a_containers_cores_and_move_separated_weights_once(machine_of, archive, tmp_path):
    machine = machine_of("inf2", devices=(12, 13))
    code = (
        "import torch, torch_neuronx, compile_models; module, example = compile_models.models()['score'];"
        "torch_neuronx.trace(module, example, inline_weights_to_neff=False).save('apart.pt')"
    )
    subprocess.run([sys.executable, "-c", code], cwd=archive.folder, env=os.environ | machine.env, check=True)
    archive.config("""
        minWorkers: 2
        maxWorkers: 2
        models:
          any: {path: apart.pt, warmup: {shape: [1, 16]}}
          second: {path: apart.pt, device: "neuron:1", warmup: {shape: [1, 16]}}
    """)
    with serve(archive.folder, tmp_path, env={**machine.env, "NEURON_RT_VISIBLE_CORES": "24-27"}) as server:
        server.wait(lambda report: len(report["workers"]) == 2 and report["state"] != "loading")
        for name in ("any", "second") * 2:
            assert_answers(server, name, "score")
        workers = machine.ledger()
    assert sorted(worker["cores"] for worker in workers) == [[24, 25], [26, 27]]
    for worker in workers:
        assert worker["weights"] == [core for core, _ in worker["programs"]]
        assert (sorted(worker["weights"]), worker["copies"]) == (worker["cores"], 0)


@standin_only
def test_each_shortage_is_named_and_retried_only_if_it_can_pass(machine_of, archive, tmp_path):
    machine = machine_of("inf1")
    archive.config("""
        minWorkers: 1
        maxWorkers: 1
        models:
          score: {path: score.pt, device: "neuron:1"}
          device: {path: embed.pt, load: lazy}
          unnamed: {path: embed.pt, load: lazy}
          host: {path: embed.pt, load: lazy}
    """)
    with serve(archive.folder, tmp_path, env=machine.env) as server:
        server.wait_until_loaded()
        [worker] = machine.ledger()
        [(core, used)] = worker["programs"]
        assert core == 1

        machine.set(device_bytes=used + 1)
        server.post("device", json=[[0]])
        failure = failed(server, "device")
        assert (failure["kind"], failure["retryable"]) == ("device_memory", False)
        assert failure["details"]["neuron_device_bytes"] == used

        machine.set(device_bytes=used + 1, syslog=True)
        server.post("unnamed", json=[[0]])
        assert failed(server, "unnamed")["details"]["memory"] == "unknown"
        eventually(lambda: not failed(server, "unnamed")["retryable"])
        assert machine.ledger()[0]["tries"] - worker["tries"] == 1 + 2

        machine.set(host_pages=2)
        server.post("host", json=[[0]])
        failure = failed(server, "host")
        details = failure["details"]
        assert (failure["kind"], failure["retryable"], details["status"]) == ("host_memory", True, 4)
        assert details["requested_bytes"] == details["neuron_host_bytes"] == 2097152
        assert details["mem_free_bytes"] > 0 and details["cached_bytes"] > 0
        assert_answers(server, "score")

        machine.set()
        models = server.wait(lambda report: report["models"]["host"]["state"] == "ready")["models"]
        assert_answers(server, "host", "embed")
        assert models["device"]["state"] == models["unnamed"]["state"] == "failed"
        assert HOST_LINE in server.log()


def test_busy_cores_are_named_and_an_abort_on_them_leaves_no_crash_mark(machine_of, archive, tmp_path):
    machine = machine_of("inf2")
    archive.scaler("double.pt")
    archive.config("""
        minWorkers: 1
        maxWorkers: 1
        models:
          double: {path: double.pt}
          score: {path: score.pt, warmup: {shape: [1, 16]}}
          embed: {path: embed.pt, load: lazy}
    """)
    with ExitStack() as other_process:
        other_process.enter_context(machine.occupied(archive.folder / "score.pt"))
        with serve(archive.folder, tmp_path, env=machine.env) as server:
            failure = failed(server, "score")
            assert (failure["kind"], failure["details"]["cores"]) == ("device_unavailable", "unavailable")
            assert server.post("double", json=[[1, 2]]).json() == [[2, 4]]
            if HARDWARE:
                return  # Whether a real runtime raises or aborts is not ours to choose.
            assert not failure["retryable"]

            machine.set(abort=True)
            [first] = server.wait()["workers"]
            server.post("embed", json=[[0]])
            server.wait(lambda report: report["workers"][0]["pid"] != first["pid"])
            assert failed(server, "score")["details"]["wait_seconds"] > 0
            failure = failure_of(server.post("score", json=[[0]]))
            assert (failure["kind"], failure["retryable"]) == ("device_unavailable", True)
            assert server.post("double", json=[[1, 2]]).json() == [[2, 4]]
            assert list(server.state_dir.glob("crashed/*")) == []

            other_process.close()
            pause = server.state_dir / "paused/neuron.json"
            pause.write_text(json.dumps(json.loads(pause.read_text()) | {"until": 0}))
            server.wait(lambda report: report["models"]["score"]["state"] == "ready")
            assert_answers(server, "score")
            assert_answers(server, "embed")
            assert not pause.exists()
