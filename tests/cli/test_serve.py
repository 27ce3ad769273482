import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ts.model_server import load_properties
from typer.testing import CliRunner

from loadbay.cli import app
from loadbay.cli.under_torchserve import PROPERTIES


@pytest.fixture
def folder(tmp_path, monkeypatch):
    torch.jit.trace(torch.neg, torch.ones(1)).save(str(tmp_path / "minus.pt"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def refusal(frontend, port=0):
    arguments = ["serve", ".", "--port", str(port), "--frontend", frontend]
    if frontend == "loadbay":  # It takes over its process's signals and logging.
        done = subprocess.run(["loadbay", *arguments], capture_output=True, text=True, timeout=120)
        assert done.returncode == 1
        return done.stdout + done.stderr
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 1
    return result.output


def test_a_taken_port_is_named(frontend, folder):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert f"Port {port} cannot be used" in refusal(frontend.name, port)


def test_a_missing_java_is_named_with_what_to_install(folder, monkeypatch):
    monkeypatch.setenv("JAVA_HOME", str(folder))
    assert "openjdk-17" in refusal("torchserve")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("models: [", "config_invalid"),
        ("models: {a: {path: absent.pt}}", "artifact_missing"),
        ("loadbay: {on_failure: exit}\nmodels: {a: {path: absent.pt}, b: {path: minus.pt}}", "absent.pt"),
    ],
)
def test_nothing_starts_when_nothing_could_be_served(frontend, folder, config, cause):
    (folder / "model-config.yaml").write_text(config)
    printed = refusal(frontend.name)
    assert cause in printed
    assert "Nothing was started" in printed


def test_the_commands_start_without_torch():
    program = "import sys, loadbay.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_it_serves_with_the_shipped_settings():
    shipped = load_properties(str(Path(__file__).parents[2] / "configs/config.properties"))
    assert {key: value for key, value in shipped.items() if not key.endswith("_address")} == PROPERTIES
