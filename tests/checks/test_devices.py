"""The check of `device` and `allocator`, and the plan for GPUs, against a stand-in for nvidia-smi."""

import subprocess
import sys

import pytest

import loadbay
from loadbay.config import CONFIG_NAME
from loadbay.failures import errors
from tests.support.configs import read_config

ONE = "minWorkers: 1\nmaxWorkers: 1\n"
TWO_GPUS = "parallelType: tp\ntorchrun: {nproc-per-node: 2, rdzv-backend: loadbay}\n"


def problems(archive, config):
    archive.config(config)
    return [(f.kind, f.model) for f in errors(loadbay.check(archive.folder).failures)]


@pytest.mark.parametrize(
    ("free", "visible", "head", "device", "absent"),
    [
        ((), None, "", "cuda", True),
        ((), None, "", "auto", False),
        ((), None, "deviceType: gpu", "auto", True),
        ((), None, "deviceType: gpu", "cpu", False),
        ((), None, "loadbay: {device: cuda}", "null", True),
        ((), None, "loadbay: {device: cuda}", "none", False),
        ((9, 9), None, "", "CUDA:1", False),
        ((9, 9), None, "", "cuda:2", True),
        ((9, 9), "1", "", "cuda:1", True),
        ((9, 9), "1,0", "", "cuda:1", False),
        ((9, 9), "1,-1,0", "", "cuda:1", True),
        ((9, 9), "", "", "cuda", True),
        ((9, 9, 9), None, TWO_GPUS, "cuda:2", True),
    ],
)
def test_absent_gpu_is_found_by_the_check(archive, gpus, monkeypatch, free, visible, head, device, absent):
    gpus(*free)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    archive.scaler("net.pt")
    found = problems(archive, f"{ONE}{head}\nmodels:\n  net:\n    path: net.pt\n    device: {device}")
    assert found == [("device_unavailable", "net")] * absent


def test_torch_without_cuda_is_named_and_never_imported(archive, gpus):
    gpus(900)
    archive.scaler("net.pt")
    archive.config(ONE + "loadbay:\n  device: cuda\nmodels: {net: {path: net.pt}}")
    code = (
        "import sys, loadbay; print(*loadbay.check(sys.argv[1]).failures); assert 'torch' not in sys.modules;"
        "import torch; print(torch.version.cuda)"
    )
    said = subprocess.check_output([sys.executable, "-c", code, archive.folder], text=True)
    has_cuda = said.split()[-1] != "None"
    assert ("model-config.yaml:4" in said and "built without CUDA" in said) != has_cuda


@pytest.mark.parametrize(
    ("free", "head", "device", "short"),
    [
        ((9,), ONE, "cuda", "c"),
        ((9, 5), ONE, "cuda", "c"),
        ((9, 5), ONE + TWO_GPUS, "cuda", ""),
        ((9, 5), ONE + "deviceIds: [1]", "cuda", "bc"),
        ((99, 5), ONE, "'cuda:1'", "bc"),
        ((13, 13), "minWorkers: 2\nmaxWorkers: 2", "cuda", ""),
        ((13, 13), "minWorkers: 2\nmaxWorkers: 2", "'cuda:0'", "bc"),
    ],
)
def test_plan_fills_each_gpu_as_the_workers_would(archive, gpus, free, head, device, short):
    gpus(*free)
    archive.scaler("net.pt", width=1024)  # 4 MiB
    models = "models: {a: &net {path: net.pt}, b: *net, c: *net}"
    found = problems(archive, f"{head}\nloadbay: {{device: {device}}}\n{models}")
    assert found == [("device_memory", name) for name in short]


@pytest.mark.parametrize(
    ("settings", "severity", "says"),
    [
        ("expandable_segments: 1", "error", "true or false"),
        ("{expandable_segments:True}", "error", "a space after the colon"),
        ("roundup_power2_divisions: [256:1,512:2]", "error", "in quotes"),
        ("max_split_size_mb: 8", "error", "20 or more"),
        ("garbage_collection_threshold: 1.5", "error", "between 0 and 1"),
        ("backend: cudaMallocAsync", "error", "PYTORCH_CUDA_ALLOC_CONF"),
        ("newer: '1,backend:native'", "error", "one word"),
        ("expandable_segment: true", "warning", "`expandable_segments`"),
    ],
)
def test_allocator_setting_is_checked(archive, settings, severity, says):
    archive.scaler("net.pt")
    archive.config(f"{ONE}loadbay:\n  allocator:\n    {settings}")
    [failure] = loadbay.check(archive.folder).failures
    assert (failure.severity, failure.where) == (severity, "model-config.yaml:5")
    assert says in failure.message


@pytest.mark.parametrize(
    ("setting", "says"),
    [
        *((f"device: {typed}", "`cuda:N`") for typed in ("GPU", "0", "'cuda: 0'", "{cuda: 0}", "neuron")),
        ("allocator: expandable_segments:True", "`{expandable_segments: true}`"),
        ("trace: true", "`{dir: "),
        ("trace: {dir: traces, request: 3}", "Did you mean `requests`?"),
    ],
)
def test_mistyped_setting_is_shown_its_form(archive, setting, says):
    archive.scaler("net.pt")
    archive.config(f"{ONE}loadbay:\n  {setting}")
    [failure] = loadbay.check(archive.folder).failures
    assert (failure.kind, failure.where) == ("config_invalid", "model-config.yaml:4")
    assert says in failure.message


def test_quoted_allocator_values_mean_the_same(archive):
    settings = "{expandable_segments: 'true', release_lock_on_cudamalloc: 'FALSE', max_split_size_mb: ' 64'}"
    archive.config(f"loadbay: {{allocator: {settings}}}\nmodels: {{net: {{path: net.pt}}}}")
    config = read_config(archive.folder, CONFIG_NAME, dict)
    assert (config.failures, list(config.settings.allocator.values())) == ((), [True, False, "64"])
