from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from loadbay.cli import app
from loadbay.cli.init import _scalar
from tests.support.configs import inspect

CONFIG = Path("model-config.yaml")


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The bytes of a TorchScript file that lies outside the current folder, which is empty."""
    torch.jit.trace(torch.neg, torch.ones(1)).save(str(tmp_path / "outside.pt"))
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return (tmp_path / "outside.pt").read_bytes()


def init(*words):
    return CliRunner().invoke(app, ["init", *words])


def test_awkward_file_names_give_a_config_that_passes_its_check(model):
    names = ["a: b #c.pt", "no.pt", "1.0.pt", "v1.pt", "[red]é.pt", "two\nlines.pt", "m.pt", "m.ts", "null"]
    for name in names:
        Path(name).write_bytes(model)

    assert init(*names).exit_code == 0

    findings = inspect(Path.cwd())
    assert list(findings.failures) == []
    assert [spec.path for spec in findings.config.specs.values()] == names


def test_every_commented_key_is_a_real_one(model):
    init("../outside.pt")
    CONFIG.write_text(CONFIG.read_text().replace("    # ", "    "))
    assert not [one for one in inspect(Path.cwd()).failures if "Unknown key" in one.message]
    assert yaml.safe_load(CONFIG.read_text())["models"]["outside"]["load"] == "lazy"


def test_a_file_outside_the_folder_gets_an_absolute_path(model, tmp_path):
    init("../outside.pt")
    assert yaml.safe_load(CONFIG.read_text())["models"]["outside"]["path"] == str(tmp_path / "outside.pt")


def test_a_config_is_replaced_only_with_force(model):
    CONFIG.write_text("mine")
    refused = init("../outside.pt")
    assert (refused.exit_code, CONFIG.read_text()) == (1, "mine")
    assert "--force" in refused.output
    assert init("../outside.pt", "--force").exit_code == 0
    assert "outside" in CONFIG.read_text()


def test_a_truncated_file_is_named_and_nothing_is_written(model):
    Path("cut.pt").write_bytes(model[:200])
    result = init("cut.pt")
    assert result.exit_code == 1
    assert "cut.pt is a truncated" in result.output
    assert not CONFIG.exists()


def test_a_state_dict_is_said_to_need_a_class(model):
    torch.save({"weight": torch.ones(1)}, "weights.pt")
    assert "needs a `class`" in init("weights.pt").output
    assert "# class:" in CONFIG.read_text()


@given(st.text(min_size=1))
def test_any_path_is_read_back_as_it_was_written(text):
    assert yaml.safe_load(f"path: {_scalar(text)}\n") == {"path": text}


def test_the_config_batches_with_the_least_delay_and_without_continuous_batching(model):
    init("../outside.pt")
    wanted = {"minWorkers": 1, "maxWorkers": 1, "batchSize": 8, "maxBatchDelay": 1}
    assert yaml.safe_load(CONFIG.read_text()).items() >= wanted.items()
    assert "continuousBatching" not in CONFIG.read_text()
