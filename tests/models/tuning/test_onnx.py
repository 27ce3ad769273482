"""ONNX Runtime as a candidate. Each export takes seconds, so one test checks several things."""

from functools import partial

import pytest
import torch
from torch import nn

from loadbay import check
from loadbay.model import BadRequest
from loadbay.models.backends.onnx.runtime import can_export
from loadbay.models.tuning import search, tuner
from loadbay.models.tuning.onnx_module import Graph, OnnxModule
from tests.support.archives import eventually

pytestmark = [
    pytest.mark.skipif(not can_export(), reason="needs the onnx extra"),
    pytest.mark.filterwarnings("ignore"),
]


@pytest.fixture(autouse=True)
def tuned_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("LOADBAY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(search, "speedup", lambda module, *_: 2.0 if type(module) is OnnxModule else 1.1)
    return tmp_path / "cache" / "tuned"


@pytest.fixture
def graph_calls(monkeypatch):
    calls, call = [], Graph.__call__
    monkeypatch.setattr(Graph, "__call__", lambda *args, **named: calls.append(1) or call(*args, **named))
    return calls


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.arange(8.0).reshape(4, 2))

    def forward(self, ids):
        return {"sum": self.table(ids).sum(1), "first": [self.table(ids[:, 0])]}


def start(archive, file="net.pt", dtype="int64"):
    entry = f"path: {file}, optimize: true, warmup: {{shape: [1, 2], dtype: {dtype}}}"
    archive.config(f"models: {{net: {{{entry}}}}}")
    client = archive.client()
    eventually(lambda: client.get("_status").json()["state"] != "loading", 120)
    return client, client.get("_status").json()["models"]["net"]


class Sum(Lookup):
    def forward(self, ids):
        return self.table(ids).sum(1)


def test_torchscript_is_served_by_onnx_runtime_and_cached(archive, graph_calls, monkeypatch):
    torch.jit.script(Sum()).save(str(archive.folder / "net.pt"))
    for cached in (False, True):
        client, entry = start(archive)
        assert entry["tuning"].items() >= {"kept": True, "steps": ["onnxruntime"], "cached": cached}.items()
        assert entry["bytes"] == 32
        graph_calls.clear()
        assert [client.post("net", json=[[1, 2, 3]]).json() for _ in range(2)] == [[[12, 15]]] * 2
        assert len(graph_calls) == 3  # A new shape is compared twice, and is then served.
        assert [client.post("net", json=[[1, 2, bad]]).status_code for bad in (-1, 4)] == [400, 400]
        monkeypatch.setattr(tuner, "search", None)


def test_a_program_keeps_its_containers_and_its_guards(archive, graph_calls):
    sizes = [{0: torch.export.Dim("rows", max=4)}]
    program = torch.export.export(Lookup(), (torch.ones(2, 2).long(),), dynamic_shapes=sizes)
    torch.export.save(program, archive.folder / "net.pt2")
    client, entry = start(archive, "net.pt2")
    assert entry["tuning"]["kept"], entry
    graph_calls.clear()
    for _ in range(2):
        assert client.post("net", json=[[1, 2]] * 3).json() == {"sum": [[6, 8]] * 3, "first": [[[2, 3]] * 3]}
        assert client.post("net", json=[[1, 2]] * 5).status_code == 400
    assert len(graph_calls) == 3  # A new shape is compared twice, and is then served.


class RefusesLargeValues(nn.Module):
    def forward(self, x):
        if bool(x.max() > 100):
            raise ValueError("too large")
        return x * 2


def test_a_model_that_branches_on_values_is_not_exported(archive, monkeypatch):
    monkeypatch.setattr(search, "_recipes", lambda *_: [])
    torch.jit.script(RefusesLargeValues()).save(str(archive.folder / "net.pt"))
    assert "depends on its input's values" in start(archive, dtype="float32")[1]["tuning"]["reason"]


class Weeks(nn.Module):
    def forward(self, x):
        return (30 - x) // 7


def test_a_model_whose_maths_the_exporter_changes_is_not_exported(archive):
    torch.jit.script(Weeks()).save(str(archive.folder / "net.pt"))
    client, entry = start(archive)
    assert entry["tuning"]["steps"] != ["onnxruntime"]
    assert client.post("net", json=[[31, 2]]).json() == [[-1, 4]]


def test_a_shape_on_which_the_graph_is_wrong_stays_with_the_original():
    def original(x):
        if len(x) > 3:
            raise BadRequest("too long")
        return x * len(x)

    module = OnnxModule(partial(torch.mul, other=2), original)
    for length in (2, 3, 2, 3):
        assert module(torch.ones(length)).tolist() == [length] * length
        with pytest.raises(BadRequest):
            module(torch.ones(4))


def test_installing_the_extra_or_a_damaged_graph_starts_a_search(archive, tuned_dir):
    torch.jit.script(Sum()).save(str(archive.folder / "net.pt"))
    with pytest.MonkeyPatch.context() as without:
        without.setattr(search, "can_export", lambda: False)
        assert "pip install loadbay[onnx]" in start(archive)[1]["tuning"]["untried"]
    for _ in range(2):
        tuning = start(archive)[1]["tuning"]
        assert (tuning["steps"], tuning["cached"], "untried" in tuning) == (["onnxruntime"], False, False)
        (graph,) = tuned_dir.glob("*.zip")
        graph.write_bytes(graph.read_bytes().replace(b"\0\0\xe0\x40", b"\1\0\xe0\x40"))  # the weight 7.0


def test_the_plan_counts_a_copy_of_the_weights_for_each_worker(archive):
    torch.jit.script(Sum()).save(str(archive.folder / "net.pt"))
    archive.config("""
        minWorkers: 3
        maxWorkers: 3
        models: {plain: {path: net.pt, device: cpu}, tuned: {path: net.pt, device: cpu, optimize: true}}
    """)
    assert {name: row.copies for name, row in check(archive.folder).plan.models.items()} == {
        "plain": 1,
        "tuned": 3,
    }
