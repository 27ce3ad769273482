import json
from pathlib import Path
from zipfile import ZipFile

import pytest
import yaml
from typer.testing import CliRunner

from loadbay.cli import app

VERSIONS = ["1.0", "1.10", "1.9"]


def marking(default):
    return {
        "fraud": {one: {"defaultVersion": one == default, "marName": f"fraud-{one}.mar"} for one in VERSIONS}
    }


def block(default):
    return "models=" + json.dumps(marking(default), indent=2).replace("\n", "\\\r\n") + "\r\n"


def snapshot(default):
    text = json.dumps({"models": marking(default)}, indent=2)
    return "model_snapshot=" + text.replace("\n", "\\n").replace(":", "\\:") + "\n"


LISTED = "load_models=other.mar,fraud=fraud-1.9.mar,fraud-1.0.mar\n"
SNAPSHOTS = {
    "logs/config/20240101000000000-startup.cfg": snapshot("1.9"),
    "logs/config/20240102000000000-snapshot.cfg": snapshot("1.0"),
}


@pytest.mark.parametrize(
    ("files", "default", "said"),
    [
        ({}, "1.10", "the highest"),
        ({"config.properties": block("1.9")}, "1.9", "`defaultVersion` in config.properties"),
        ({"config.properties": block("7.0")}, "1.10", "the highest"),
        ({"config.properties": "models={broken"}, "1.10", "the highest"),
        ({"config.properties": LISTED}, "1.9", "first in the `load_models`"),
        ({"config.properties": LISTED + block("1.0")}, "1.0", "began with 1.9"),
        ({"config.properties": block("1.9") + snapshot("1.0")}, "1.0", "`model_snapshot`"),
        ({"config.properties": block("1.9"), **SNAPSHOTS}, "1.0", "-snapshot.cfg"),
        ({"named": block("1.9"), "config.properties": block("1.0"), **SNAPSHOTS}, "1.9", "in named"),
    ],
)
def test_the_default_version_gets_the_plain_name(files, default, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("TS_CONFIG_FILE", "LOG_LOCATION"):
        monkeypatch.delenv(variable, raising=False)
    if "named" in files:
        monkeypatch.setenv("TS_CONFIG_FILE", "named")
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode())
    for version in VERSIONS:
        with ZipFile(f"fraud-{version}.mar", "w") as archive:
            described = {"modelName": "fraud", "modelVersion": version, "handler": "handler.py"}
            archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"runtime": "python", "model": described}))

    result = CliRunner().invoke(app, ["init", *(f"fraud-{one}.mar" for one in VERSIONS)])

    assert yaml.safe_load(Path("model-config.yaml").read_text())["models"] == {
        "fraud" if one == default else f"fraud-{one}": {"path": f"fraud-{one}.mar"} for one in VERSIONS
    }
    output = " ".join(result.output.split())
    assert f"fraud-{default}.mar answers as `fraud`" in output
    assert said in output
