import pytest
import torch
from torch import nn

from loadbay.failures import LoadError
from loadbay.models.backends.weights import meta_tensors, weight_bytes
from tests.support.scripted import saved


class Everywhere(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.inner = nn.Linear(4, 4, bias=False, device=device)
        self.register_buffer("buffer", torch.ones(4, device=device), persistent=False)
        self.plain = torch.ones(4, device=device)
        self.several = [self.plain[2:]]

    def forward(self, x):
        return self.inner(x) + self.buffer + self.plain + self.several[0].sum()


FORMS = {"eager": lambda module: module, "scripted": torch.jit.script}


@pytest.mark.parametrize("form", FORMS)
def test_meta_tensors_are_found_wherever_they_are_kept(form):
    module = FORMS[form](Everywhere("meta"))
    assert sorted(meta_tensors(module)) == ["buffer", "inner.weight", "plain", "several.0"]
    assert weight_bytes(module) == 0


@pytest.mark.parametrize("form", FORMS)
def test_a_shared_storage_counts_once(form):
    module = FORMS[form](Everywhere("cpu"))
    assert meta_tensors(module) == []
    assert weight_bytes(module) == (16 + 4 + 4) * 4


def test_a_traced_module_is_measured_too():
    assert weight_bytes(torch.jit.trace(nn.Sequential(nn.Linear(4, 4)), torch.ones(4))) == 80


@pytest.mark.parametrize(("device", "without_data", "size"), [("meta", 2, 0), ("cpu", 0, 80)])
def test_a_frozen_graphs_constants_count(device, without_data, size):
    module = torch.jit.freeze(torch.jit.script(nn.Linear(4, 4, device=device).eval()))
    assert (len(meta_tensors(module)), weight_bytes(module)) == (without_data, size)


def test_packed_quantised_weights_count(tmp_path):
    eager = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(64, 64)), {nn.Linear})
    for module in (eager, torch.jit.load(saved(eager, tmp_path / "net.pt"))):
        assert 64 * 64 <= weight_bytes(module) < 64 * 64 * 2


def test_what_is_not_a_module_holds_nothing():
    assert (meta_tensors(None), weight_bytes(len)) == ([], 0)


def test_change_in_torchs_private_script_interface_is_a_version_mismatch(monkeypatch):
    module = torch.jit.script(torch.nn.Linear(2, 2))
    monkeypatch.delattr(torch._C.ScriptObject, "_method_names")
    with pytest.raises(LoadError) as raised:
        weight_bytes(module)
    assert [failure.kind for failure in raised.value.failures] == ["version_mismatch"]
