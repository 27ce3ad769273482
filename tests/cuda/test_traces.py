"""Traces that name a device, and batching at a GPU's precision."""

import pytest
import torch

import loadbay
from tests.support.archives import WARMUP, entry_of, failure_of
from tests.support.traces import images_per_call, save_positions


def test_cpu_trace_stays_on_the_cpu_unless_a_gpu_is_demanded(archive):
    save_positions(archive.folder / "net.pt")
    entry = f"path: net.pt, warmup: {WARMUP}"
    archive.config(f"models: {{auto: {{{entry}}}, cuda: {{{entry}, device: cuda}}}}")
    client = archive.client()
    assert client.post("auto", json=[[1, 2]]).json() == [[2, 5]]
    auto = entry_of(client, "auto")
    assert (auto["device"], "so it runs on the CPU" in auto["failures"][0]["message"]) == ("cpu", True)
    assert loadbay.check(archive.folder)["plan"]["models"]["auto"]["device"] == "cpu"
    assert failure_of(client.post("cuda", json=[[1, 2]]))["kind"] == "device_unavailable"


def test_gpu_trace_runs_on_its_gpu_without_a_warning(archive):
    save_positions(archive.folder / "net.pt", "cuda:0")
    archive.config("models: {auto: {path: net.pt}, first: {path: net.pt, device: 'cuda:0'}}")
    client = archive.client()
    assert client.post("auto", json=[[1, 2]]).json() == [[2, 5]]
    assert (entry_of(client, "auto")["device"], entry_of(client, "first")["failures"]) == ("cuda:0", [])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("mixes", "together"), [(False, 4), (True, 1)])
def test_rounding_leaves_batching_on_and_mixing_turns_it_off(archive, dtype, mixes, together):
    assert torch.backends.cudnn.allow_tf32
    assert images_per_call(archive, dtype, mixes) == together


@pytest.mark.parametrize("visible", ["", "-1"])
def test_gpu_that_is_assigned_but_hidden_leaves_a_model_on_the_cpu(
    archive, fresh_process, monkeypatch, visible
):
    archive.scaler("net.pt")
    archive.config("models: {net: {path: net.pt}}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    said = fresh_process("""
        from unittest.mock import patch
        with patch("loadbay.testing.first_gpu_id", lambda: 0), Client(archive.folder) as assigned:
            print(entry_of(assigned, "net")["device"], assigned.post("net", json=[[1, 2]]).json())
    """)
    assert said == "cpu [[2.0, 4.0]]"
