"""Speeds are given here, not measured: which recipe wins depends on the machine."""

import pytest
import torch
from torch import nn

from loadbay.models.tuning import cache, samples, search, steps, tuner
from tests.support.archives import eventually

ROW = [[0.5, -1.0, 2.0, 0.25]]


@pytest.fixture(autouse=True)
def tuned_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("LOADBAY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(search, "speedup", lambda *_: 2.0)
    monkeypatch.setattr(search, "can_export", lambda: False)  # test_onnx.py covers it
    monkeypatch.setattr(tuner, "can_export", lambda: False)
    return tmp_path / "cache" / "tuned"


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 3)).eval()


def start(archive, keys="optimize: true", module=None, warmup="warmup: {shape: [1, 4]}"):
    """A new client, the model's part of its report, and a check that it answers as `module` does."""
    module = module or network()
    if not (path := archive.folder / "net.pt").exists():
        torch.jit.script(module).save(str(path))
    archive.config(f"models:\n  net: {{path: net.pt, {keys}, {warmup}}}")
    client = archive.client()
    eventually(lambda: client.get("_status").json()["state"] != "loading")
    entry = client.get("_status").json()["models"]["net"]
    assert entry["state"] == "ready", entry
    answer = torch.tensor(client.post("net", json=ROW * 3).json())
    error = entry["tuning"].get("tolerance", 1e-6)
    torch.testing.assert_close(answer, module(torch.tensor(ROW * 3)), atol=error, rtol=error)
    return entry


def test_a_later_start_in_another_folder_skips_the_search(archive, monkeypatch):
    first = start(archive)["tuning"]
    assert first.items() >= {"kept": True, "steps": ["freeze"], "speedup": 2.0, "cached": False}.items()
    assert first["difference"] <= first["tolerance"]
    monkeypatch.setattr(tuner, "search", None)
    archive.folder = archive.folder.rename(archive.folder.with_name("elsewhere"))
    assert start(archive)["tuning"] == first | {"cached": True}


def test_what_was_tuned_with_other_steps_is_not_reused(archive, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(steps.STEPS, "since_removed", None)
        start(archive)
    assert not start(archive)["tuning"]["cached"]


def test_other_weights_are_tuned_afresh(archive):
    start(archive)
    (archive.folder / "net.pt").unlink()
    assert not start(archive, module=network(1))["tuning"]["cached"]


def test_a_module_that_is_no_faster_is_not_kept_and_not_tried_again(archive, monkeypatch):
    monkeypatch.setattr(search, "speedup", lambda *_: 0.9)
    for cached in (False, True):
        wanted = {"kept": False, "speedup": 0.9, "cached": cached}
        assert start(archive)["tuning"].items() >= wanted.items()


class RightOnOnes(nn.Module):
    def forward(self, x):
        return network()(torch.ones_like(x))


class OneRowOnly(nn.Module):
    def forward(self, x):
        return network()(x[:1])


@pytest.mark.parametrize("wrong", [RightOnOnes, OneRowOnly])
def test_agreeing_on_the_warm_up_sample_alone_is_not_enough(wrong, archive, monkeypatch):
    monkeypatch.setattr(search, "build", lambda *_: wrong())
    assert start(archive)["tuning"]["reason"] == "Its answers differ from the original's."


def test_a_fault_in_tuning_leaves_the_original(archive, monkeypatch):
    monkeypatch.setattr(search, "frozen", lambda _: 1 / 0)
    assert start(archive)["tuning"]["reason"] == "Tuning failed: division by zero"


def test_a_torch_without_a_private_interface_serves_the_original_and_says_so(archive, monkeypatch):
    monkeypatch.setattr(tuner, "method_names", lambda _: steps.method_names(object()))
    reason = start(archive)["tuning"]["reason"]
    assert "_method_names, a private interface that is missing or different in torch" in reason


@pytest.mark.parametrize("damage", ["weight", "cut", "result", "gone"])
def test_a_damaged_cache_is_made_again(damage, archive, tuned_dir):
    start(archive)
    (path,) = tuned_dir.glob("*.json" if damage == "result" else "*.pt")
    content, weight = path.read_bytes(), network()[2].bias.detach().numpy().tobytes()
    path.unlink()
    if damage == "weight":  # too small a change for any comparison to see
        path.write_bytes(content.replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))
    elif damage != "gone":
        path.write_bytes(content[: len(content) // 2])
    for cached in (False, True):
        assert start(archive)["tuning"].items() >= {"kept": True, "cached": cached}.items()


def test_an_unwritable_cache_still_gives_a_tuned_model(archive, tuned_dir):
    tuned_dir.parent.write_text("a file")
    assert start(archive)["tuning"]["kept"]


def test_the_cache_drops_its_oldest_entries_and_nothing_else(archive, tuned_dir, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    start(archive)
    old = set(tuned_dir.iterdir())
    (tuned_dir / "mine.pt").write_text("not the cache's")
    start(archive, warmup="warmup: {shape: [2, 4]}")
    now = set(tuned_dir.iterdir())
    assert len(now) == 3 and old.isdisjoint(now)


def test_bfloat16_halves_the_weights_where_the_cpu_has_it(archive, monkeypatch):
    monkeypatch.setattr(search, "cpu_supports", lambda _: True)
    entry = start(archive, "dtype: bfloat16")
    assert entry["tuning"]["steps"] == ["freeze", "bfloat16"]
    assert 0 < entry["tuning"]["difference"] < 0.05
    assert entry["bytes"] == entry["estimated_bytes"] // 2


def test_a_type_that_the_cpu_lacks_falls_back_to_float32(archive, monkeypatch):
    monkeypatch.setattr(search, "cpu_supports", lambda _: False)
    tuning = start(archive, "optimize: true, dtype: float16")["tuning"]
    assert (tuning["kept"], tuning["dtype"]) == (True, "float32")
    assert tuning["reason"] == "float16 is not used. This CPU does not have it."


def test_without_a_sample_nothing_is_tuned(archive):
    assert "`warmup`" in start(archive, warmup="")["tuning"]["reason"]


def test_a_class_that_reads_the_modules_attributes_keeps_them(archive):
    archive.classes("""
        class Mine(Model):
            def inference(self, inputs):
                assert isinstance(self.module, torch.jit.ScriptModule) and list(self.module.parameters())
                return [self.module(x) for x in inputs]
    """)
    assert "reads parameters" in start(archive, "optimize: true, class: 'mine:Mine'")["tuning"]["reason"]


def test_a_file_that_is_already_frozen_is_tuned(archive):
    torch.jit.freeze(torch.jit.script(network())).save(str(archive.folder / "net.pt"))
    assert start(archive)["tuning"]["kept"]


def test_a_warm_up_is_timed_on_its_largest_single_request():
    shapes = [(1, 2), (1, 33), (3, 33), (1, 12)]
    recorded = [samples.Sample(((torch.ones(shape),), {}), None) for shape in shapes]
    assert samples.typical(recorded) is recorded[1]
