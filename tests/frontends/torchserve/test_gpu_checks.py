"""CUDA_VISIBLE_DEVICES as TorchServe's frontend reads it, against a stand-in for nvidia-smi."""

import pytest
from typer.testing import CliRunner

import loadbay
from loadbay.cli import app
from loadbay.engine.runtime.placement import assigned_device

RANKS = "parallelType: tp\ntorchrun: {nproc-per-node: 2, rdzv-backend: loadbay}\n"


@pytest.fixture
def checked(archive, gpus, monkeypatch):
    def check(visible, head="", free=(900,) * 4):
        gpus(*free)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        archive.scaler("net.pt")
        archive.config(f"{head}\nmodels: {{net: {{path: net.pt}}}}")
        return loadbay.check(archive.folder)

    return check


@pytest.mark.parametrize(
    ("visible", "device", "workers"),
    [(None, "cuda", 4), ("2,3", "cuda", 2), ("-1", "cpu", 1), ("", "cpu", 4), ("7", "cpu", 1)],
)
def test_plan_and_worker_agree_on_the_device(checked, visible, device, workers):
    """The stand-in has no /dev/nvidiaN, as WSL2 has none."""
    result = checked(visible)
    assert (result.ok, result["plan"]["models"]["net"]["device"]) == (True, device)
    assert (assigned_device(0).type, result["plan"]["workers"]) == (device, workers)


@pytest.mark.parametrize(
    ("visible", "head", "severity", "words"),
    [
        ("GPU-1abc", "", "error", "only numbers"),
        ("MIG-1abc", "deviceType: cpu", "error", "only numbers"),
        ("0, 1", "", "error", "only numbers"),
        ("0,1,", "", None, None),
        ("2,3", RANKS, "error", "`deviceIds: [2, 3]`"),
        ("-1", RANKS, "error", "`deviceType: cpu`"),
        ("", RANKS, "error", "`deviceType: cpu`"),
        ("2,3", RANKS + "deviceType: cpu", None, None),
        ("1,0", RANKS, None, None),
        (None, RANKS + "deviceIds: [2, 3]", None, None),
        ("2,3", "deviceIds: [3]", "warning", "ignores all of `deviceIds`"),
    ],
)
def test_variable_that_torchserve_cannot_honour_is_named(checked, visible, head, severity, words):
    found = [one for one in checked(visible, head).failures if one.kind == "device_unavailable"]
    assert [one.severity for one in found] == [severity] * bool(severity)
    assert all(words in f"{one.message} {one.hint}" for one in found)


def test_device_ids_count_within_the_variable(checked):
    assert checked("2,3", "deviceIds: [0]", free=(0, 0, 900, 0)).ok
    assert not checked("2,3", "deviceIds: [1]", free=(0, 0, 900, 0)).ok


def test_serve_starts_nothing_under_a_variable_that_would_end_the_frontend(checked, archive):
    checked("GPU-1abc")
    result = CliRunner().invoke(app, ["serve", str(archive.folder), "--frontend", "torchserve"])
    assert (result.exit_code, "Nothing was started" in result.output) == (1, True)


def test_absent_nvgpu_is_a_warning_until_system_metrics_are_off(checked, tmp_path, monkeypatch):
    assert [one.severity for one in checked(None).failures if "nvgpu" in one.message] == ["warning"]
    (tmp_path / "config.properties").write_text("disable_system_metrics=true\n")
    monkeypatch.setenv("TS_CONFIG_FILE", str(tmp_path / "config.properties"))
    assert not any("nvgpu" in one.message for one in checked(None).failures)
