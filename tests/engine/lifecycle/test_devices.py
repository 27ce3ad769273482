"""What placement and allocation do that needs no GPU. tests/cuda has the rest."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from loadbay.config import CONFIG_NAME
from loadbay.engine.runtime.placement import assigned_device, place
from loadbay.failures import LoadError
from tests.support.archives import failure_of
from tests.support.configs import read_config

TWO_GPUS = "parallelType: tp\ntorchrun: {nproc-per-node: 2}\n"
OUT_OF_MEMORY = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 16.00 GiB of which "
    "1.00 GiB is free. Of the allocated memory 9.00 GiB is allocated by PyTorch, and 5.00 GiB is reserved by "
    "PyTorch but unallocated."
)


@pytest.fixture
def three_gpus(monkeypatch):
    """Stands in for torch's view of them. The last has the most free, and the first the least."""
    monkeypatch.setattr("torch.version.cuda", "12.8")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    monkeypatch.setattr("loadbay.engine.runtime.placement.usable_bytes", lambda gpu: gpu.index)


def spec_of(archive, head, device):
    archive.config(f"{head}\nmodels: {{net: {{path: net.pt, device: '{device}'}}}}")
    return read_config(archive.folder, CONFIG_NAME, dict).specs["net"]


@pytest.mark.parametrize(
    ("head", "device", "gpu_id", "expected"),
    [
        ("", "auto", None, "cpu"),
        ("", "auto", 1, "cuda:1"),
        ("deviceType: cpu", "auto", 1, "cpu"),
        ("", "cpu", 1, "cpu"),
        ("", "none", 1, "cpu"),
        ("", "cuda", 1, "cuda:1"),
        ("", "cuda", None, "cuda:2"),
        ("", "cuda:0", 1, "cuda:0"),
        (TWO_GPUS, "auto", 0, "cuda:1"),
    ],
)
def test_model_is_placed(archive, three_gpus, head, device, gpu_id, expected):
    assert str(place(spec_of(archive, head, device), assigned_device(gpu_id))) == expected


def test_spread_model_stays_beside_one_that_it_uses(archive, three_gpus):
    first = torch.device("cuda", 0)
    assert place(spec_of(archive, TWO_GPUS, "auto"), first, [SimpleNamespace(device=first)]) == first


def test_rank_takes_its_local_gpu_whatever_the_frontends_count(three_gpus, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "x")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert str(assigned_device(2)) == "cuda:1"


def test_assigned_gpu_that_torch_cannot_use_is_no_move_to_the_cpu(archive, three_gpus, monkeypatch, gpus):
    gpus(900)  # as under a driver that is too old
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(LoadError, match="no GPU is visible"):
        place(spec_of(archive, "", "auto"), assigned_device(0))


def test_absent_gpu_costs_only_its_model(archive):
    archive.scaler("net.pt")
    archive.config(
        "loadbay: {device: 'cuda:99'}\nmodels: {a: {path: net.pt}, b: {path: net.pt, device: none}}"
    )
    client = archive.client()
    assert failure_of(client.post("a", json=[[1, 2]]))["kind"] == "device_unavailable"
    assert client.post("b", json=[[1, 2]]).json() == [[2, 4]]
    assert client.get("_status").json()["models"]["b"]["device"] == "none"


def test_importing_the_handler_keeps_the_matmul_precision():
    code = """
import torch
torch.version.cuda, torch.cuda.is_available = "12", lambda: True
torch.cuda.get_device_capability = lambda: (9, 0)
real, seen = torch.set_float32_matmul_precision, []
torch.set_float32_matmul_precision = lambda value: (seen.append(value), real(value))
import loadbay.handler
print(seen[0], torch.get_float32_matmul_precision())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split()[-2:] == [
        "high",
        "highest",
    ]


def test_allocator_is_told_before_a_model_loads_and_keeps_the_environments(archive, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64")
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "")

    def tell(text):
        monkeypatch.setenv("TOLD", text)

    monkeypatch.setattr("torch._C._accelerator_setAllocatorSettings", tell, raising=False)
    archive.classes("""
        class Told(Model):
            def load(self):
                told = os.environ["TOLD"]
                return lambda _: told
    """)
    archive.config("loadbay: {allocator: {expandable_segments: true}}\nmodels: {a: {class: 'mine:Told'}}")
    assert archive.client().post("a", json=[1]).text == "max_split_size_mb:64,expandable_segments:True"
    assert os.environ["PYTORCH_NPU_ALLOC_CONF"] == "expandable_segments:True"


def test_setting_for_an_absent_framework_fails_the_models(archive):
    archive.scaler("net.pt")
    archive.config("loadbay: {allocator: {mempool_block_size: 2GB}}")
    assert failure_of(archive.client().post("net", json=[[1, 2]]))["kind"] == "dependency_missing"


@pytest.mark.parametrize(("failing", "status"), [(1, 200), (2, 503)])
def test_load_that_runs_out_is_tried_once_more_with_the_first_try_freed(archive, failing, status):
    archive.classes(f"""
        import weakref
        tries = []

        class Greedy(Model):
            def load(self):
                assert not any(earlier() for earlier in tries)
                self.cycle = self
                tries.append(weakref.ref(self))
                if len(tries) <= {failing}:
                    raise RuntimeError({OUT_OF_MEMORY!r})
    """)
    archive.config("models: {a: {class: 'mine:Greedy'}}")
    reply = archive.client().post("a", json=[1])
    assert reply.status_code == status
    if status == 503:
        failure = failure_of(reply)
        sizes = [
            failure["details"][f"{word}_bytes"] >> 30 for word in ("requested", "free", "reserved", "total")
        ]
        assert sizes == [2, 1, 14, 16]
        assert "allocator: {expandable_segments: true}" in failure["hint"]


def test_batch_that_runs_out_is_halved_and_a_request_too_big_fails_alone(archive):
    archive.classes("""
        class Hungry(Model):
            def preprocess(self, request):
                return int(request.text)

            def inference(self, sizes):
                if sum(sizes) > 2:
                    torch.empty(1 << 60, dtype=torch.uint8)
                return [len(sizes)] * len(sizes)
    """)
    archive.config("models: {a: {class: 'mine:Hungry'}}")
    client = archive.client()
    *fine, big, last = client.batch([("a", b"%d" % n) for n in (1, 1, 1, 1, 1, 1, 9, 1)])
    assert [reply.content for reply in (*fine, last)] == [b"2"] * 6 + [b"1"]
    assert big.status_code == 500 and b'"kind":"host_memory"' in big.content
