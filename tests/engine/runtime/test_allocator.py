import pytest

from loadbay.config import CONFIG_NAME
from loadbay.engine.runtime import allocator
from tests.support.configs import read_config


@pytest.mark.parametrize(("has_cuda", "kinds"), [(True, ["version_mismatch"]), (False, [])])
def test_settings_are_not_dropped_when_a_gpu_torch_has_no_setter(archive, monkeypatch, has_cuda, kinds):
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "")
    monkeypatch.setattr(allocator, "_SETTERS", ("_renamed_in_this_torch",))
    monkeypatch.setattr(allocator, "torch_has_cuda", lambda: has_cuda)
    archive.config("loadbay: {allocator: {max_split_size_mb: 128}}\nmodels: {a: {path: a.pt}}")
    config = read_config(archive.folder, CONFIG_NAME, lambda _: {})
    assert [one.kind for one in allocator.apply_allocator(config.settings, config.document)] == kinds
