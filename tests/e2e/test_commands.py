"""`init`, `serve` and `status`, as a user runs them."""

import json
import re
import signal
import socket
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest
import requests
import torch

from loadbay.cli.ports import Ports
from loadbay.cli.programs import environment
from loadbay.cli.reports import fetch_reports
from tests.support.handlers import function, mar
from tests.support.torchserve import serve


def user_env(folder):
    return environment() | {"LOADBAY_STATE_DIR": str(folder.parent / "state")}


def loadbay(folder, *words):
    command, pipes = ["loadbay", *words], {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, env=user_env(folder), text=True, **pipes) as process:
        try:
            stdout, stderr = process.communicate(timeout=60)
        finally:
            process.terminate()  # `subprocess.run` would kill it, and so leave its server running.
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def save_negation(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.jit.trace(torch.neg, torch.ones(1)).save(str(path))


@contextmanager
def serving(frontend, folder, *options):
    with subprocess.Popen(
        ["loadbay", "serve", ".", "--port", "0", "--frontend", frontend.name, *options],
        cwd=folder,
        env=user_env(folder),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A test run in the background inherits an ignored SIGINT, which a terminal's command does not.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            printed = ""
            while not (match := re.search(r"Serving at (\S+)", printed)):
                line = process.stdout.readline()
                assert line, printed
                printed += line
            yield SimpleNamespace(process=process, base=match[1], printed=printed)
        finally:
            process.terminate()


def assert_stops_everything(process, number):
    family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) >= 2  # At least a worker and its monitor.
    process.send_signal(number)
    assert process.wait(30) == (-number if number == signal.SIGKILL else 0)
    _, left = psutil.wait_procs(family, timeout=15)
    assert [one for one in left if one.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.long_under("torchserve")
def test_init_serve_and_status_lead_from_a_file_to_an_answer(frontend, tmp_path):
    folder = tmp_path / "my models, [new]"
    save_negation(folder / "weights" / "minus.pt")
    assert loadbay(folder, "init", "weights/minus.pt").returncode == 0

    with serving(frontend, folder) as served:
        assert "minus: ready" in served.printed
        assert requests.post(f"{served.base}/minus", json=[1, 2], timeout=60).json() == [-1, -2]

        table = loadbay(folder, "status", served.base)
        assert table.returncode == 0
        assert re.search(r"minus +ready +tensor +cpu .*unverified", table.stdout)
        local = loadbay(folder, "status", "--local", "--wait", "--json")
        assert local.returncode == 0
        assert json.loads(local.stdout) == requests.get(f"{served.base}/_status", timeout=60).json()

        assert_stops_everything(served.process, signal.SIGINT)
    assert (folder / "weights" / "minus.pt").exists()
    assert loadbay(folder, "status", "--local").returncode == 1


@pytest.mark.long_under("torchserve")
def test_serve_goes_on_without_a_broken_model_and_status_says_not_ready(frontend, tmp_path):
    folder = tmp_path / "zoo"
    save_negation(folder / "nested" / "minus.pt")
    (folder / "cut.pt").write_bytes((folder / "nested" / "minus.pt").read_bytes()[:200])

    with serving(frontend, folder) as served:
        assert requests.post(f"{served.base}/minus", json=[3], timeout=60).json() == [-3]
        table = loadbay(folder, "status", served.base)
        assert table.returncode == 1
        assert "artifact_corrupt" in table.stdout

        assert_stops_everything(served.process, signal.SIGTERM)


def test_an_existing_handler_finds_its_users_metrics_and_ends_when_serve_is_killed(frontend, tmp_path):
    (folder := tmp_path / "zoo").mkdir()
    lookup = function("context.metrics.get_metric('Mine').unit")
    assert loadbay(folder, "init", mar(folder, "old", files={"handler.py": lookup}).name).returncode == 0
    (declared := tmp_path / "m\u00e9triques.yaml").write_text(
        "dimensions: []\nmodel_metrics: {counter: [{name: Mine, unit: apples, dimensions: []}]}"
    )

    with serving(frontend, folder, "--metrics-config", declared) as served:
        assert requests.post(f"{served.base}/old", json=1, timeout=60).text == "apples"
        if frontend.name == "torchserve":
            for port in re.search(r"gRPC is on port (\d+) for inference, and (\d+)", served.printed).groups():
                socket.create_connection(("127.0.0.1", int(port))).close()
        assert_stops_everything(served.process, signal.SIGKILL)


def test_serve_ends_with_the_cause_when_a_load_fails_under_on_failure_exit(frontend, tmp_path):
    folder = tmp_path / "zoo"
    folder.mkdir()
    (folder / "mine.py").write_text(
        "import loadbay\nclass Broken(loadbay.Model):\n    def load(self): raise ValueError('no licence')\n"
    )
    (folder / "model-config.yaml").write_text(
        "loadbay: {on_failure: exit}\nmodels: {a: {class: 'mine:Broken'}}"
    )

    run = loadbay(folder, "serve", ".", "--port", "0", "--frontend", frontend.name)

    assert run.returncode == 1
    assert "no licence" in run.stderr


@pytest.mark.long
def test_without_a_url_the_archives_are_found_through_the_management_port(tmp_path):
    folder = tmp_path / "a, [b]"
    save_negation(folder / "minus.pt")
    with serve(folder, tmp_path) as server:
        report = server.wait_until_loaded()
        ports = Ports(urlsplit(server.inference).port, urlsplit(server.management).port)
        assert fetch_reports(ports) == {"zoo/1.0": report}
