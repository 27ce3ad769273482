"""`check` and `init`, given a config.properties."""

import json
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from loadbay.cli import app
from tests.support.deployments import write_mar

HANDLER = "def handle(rows, context):\n    return rows\n"
PROPERTIES = """\
model_store=store
load_models=fraud-2.mar,fraud-1.mar,renamed=own.mar
vmargs=-Xmx1g
default_workers_per_model=1
models={"fraud": {\\
  "1.0": {"defaultVersion": true, "responseTimeout": 300},\\
  "2.0": {"minWorkers": 3, "maxWorkers": 3, "batchSize": 16, "maxBatchDelay": 50}}}
"""


@pytest.fixture(autouse=True)
def deployment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LOG_LOCATION", raising=False)
    monkeypatch.setenv("TS_CONFIG_FILE", "another.properties")
    for number in "12":
        write_mar(Path(f"store/fraud-{number}.mar"), HANDLER, name="fraud", version=f"{number}.0")
    write_mar(Path("store/own.mar"), HANDLER, config="batchSize: 4\nmaxBatchDelay: 7\n")
    Path("config.properties").write_text(PROPERTIES)


def run(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


def test_check_shows_each_version_and_what_changes():
    status, said = run("check", "config.properties")
    assert status == 0, said
    assert (
        "fraud 2.0 (default) 3 16 50 ms 120 s fraud 1.0 1 1 100 ms 300 s renamed 1.0 (default) 1 4 7 ms"
        in said
    )
    assert "passed over: vmargs" in said and "`allowed_urls` is not set" in said
    assert "fraud 1.0 has `defaultVersion`, which TorchServe ignores" in said
    assert said.endswith("0 errors, 0 warnings.")


def test_the_flags_beat_the_file():
    Path("store").rename("moved")
    _, said = run("check", "config.properties", "--json", "--model-store", "moved", "--models", "a=own.mar")
    result = json.loads(said)
    assert [(one["modelName"], one["batchSize"]) for one in result["models"]] == [("a", 4)]
    assert result["ok"] and list(result["plan"]["models"]) == ["a"]


@pytest.mark.parametrize("command", ["check", "init"])
@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("cpu_launcher_enable=true", "cannot honour `cpu_launcher_enable`"),
        ("job_queue_size=many", "`job_queue_size` cannot be read"),
        ("load_models=absent.mar", "absent.mar would not load"),
        ("load_models=https://models.invalid/a.mar", "allowed_urls"),
        ("model_store=", "--model-store"),
    ],
)
def test_what_the_server_would_refuse_is_named(command, line, named):
    Path("config.properties").write_text(PROPERTIES + line)
    status, said = run(command, "config.properties")
    assert status == 1 and named in said
    assert not Path("model-config.yaml").exists()


def test_check_tries_the_certificate():
    tls = "inference_address=https://127.0.0.1:8443\ncertificate_file=a.pem\nprivate_key_file=a.pem\n"
    Path("config.properties").write_text(PROPERTIES + tls)
    Path("a.pem").write_text("not a certificate")
    status, said = run("check", "config.properties")
    assert status == 1 and "`private_key_file` cannot be used" in said


def test_check_looks_inside_each_archive():
    write_mar(Path("store/own.mar"), "def handle(:\n")
    status, said = run("check", "config.properties")
    assert status == 1 and "renamed" in said and "handler.py" in said
    assert "model-config.yaml" not in said


def test_init_keeps_batches_workers_timeouts_and_the_default():
    status, said = run("init", "config.properties")
    assert status == 0 and "no place for vmargs" in said
    config = yaml.safe_load(Path("model-config.yaml").read_text())
    keys = ("path", "model_name", "batch_size", "max_batch_delay", "replicas", "timeout")
    assert {name: tuple(map(entry.get, keys)) for name, entry in config["models"].items()} == {
        "fraud": ("store/fraud-2.mar", "fraud", 16, 50, 3, None),
        "fraud-1.0": ("store/fraud-1.mar", "fraud", 1, None, 1, 300),
        "renamed": ("store/own.mar", "renamed", 4, 7, 1, None),
    }
    assert config["batchSize"] == 16
    status, said = run("check", ".", "--frontend", "loadbay")
    assert said.endswith("0 errors, 0 warnings."), said
