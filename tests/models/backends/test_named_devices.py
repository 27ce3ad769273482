import pytest
import torch
from torch import nn

from loadbay import check
from loadbay.checks.models import check_model
from loadbay.engine.runtime.placement import place
from loadbay.failures import recognise
from tests.support.archives import entry_of, failure_of
from tests.support.configs import read_config
from tests.support.scripted import saved, spec_of
from tests.support.traces import save_positions

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a host without a GPU")


class Makes(nn.Module):
    def forward(self, x):
        return x + torch.ones(2, device="cuda:0")


class Moves(nn.Module):
    def forward(self, x):
        return x.cuda()


class MovesTo(nn.Module):
    def forward(self, x):
        return x.to(torch.device("cuda"))


class Asks(nn.Module):
    def forward(self, x):
        return x + torch.ones(2, device="cuda:0") if x.is_cuda else x + 1


@pytest.mark.parametrize("module", [Makes(), Moves(), MovesTo(), nn.Sequential(nn.ReLU(), Makes())])
def test_code_that_names_an_absent_device_fails_at_load(archive, module):
    [warning] = check_model(spec_of(saved(module, archive.folder / "a.pt")))
    failure = failure_of(archive.client().post("net", json=[1, 2]))
    assert (failure["kind"], failure["severity"], warning.severity) == (
        "device_unavailable",
        "error",
        "warning",
    )
    assert "names the device cuda" in failure["message"]
    assert failure["hint"].startswith("Export it again")


def test_code_that_never_reaches_the_device_is_served(archive):
    spec_of(saved(Asks(), archive.folder / "a.pt"))
    assert archive.client().post("net", json=[1, 2]).json() == [2, 3]


def test_an_exported_program_is_moved_off_the_device_that_it_names(archive):
    program = torch.export.export(Asks(), (torch.ones(2),))
    add = next(node for node in program.graph.nodes if node.op == "call_function")
    with program.graph.inserting_before(add):
        ones = program.graph.call_function(
            torch.ops.aten.ones.default, ([2],), {"device": torch.device("cuda:0")}
        )
    ones.meta["val"] = add.meta["val"]
    add.args = (add.args[0], ones)
    torch.export.save(program, path := archive.folder / "a.pt2")
    spec_of(path)
    assert archive.client().post("net", json=[1, 2]).json() == [2, 3]


def test_map_location_is_suggested_only_for_weights():
    assert "map_location" in recognise("Attempting to deserialize object on a CUDA device").hint
    hint = recognise("Torch not compiled with CUDA enabled").hint
    assert ("map_location" in hint, "names a device" in hint) == (False, True)


class MakesOnSecond(nn.Module):
    def forward(self, x):
        return x + torch.ones(2, device="cuda:1")


class Compares(nn.Module):
    def forward(self, x):
        return x.cpu() if x.device != torch.device("cpu") else x


@pytest.mark.parametrize(
    ("file", "device", "placed", "warned"),
    [
        ("trace.pt", "auto", "cpu", "so it runs on the CPU"),
        ("trace.pt", "cpu", "cpu", None),
        ("trace.pt", "cuda", "cuda:0", "on a GPU it fails"),
        ("compares.pt", "auto", "cuda:0", None),
        ("second.pt", "auto", "cuda:1", "every worker runs it there"),
        ("second.pt", "cuda:1", "cuda:1", None),
        ("second.pt", "cuda:0", "cuda:0", "where the model does not run"),
    ],
)
def test_file_is_placed_on_the_device_that_its_code_names(
    archive, gpus, monkeypatch, file, device, placed, warned
):
    save_positions(archive.folder / "trace.pt")
    saved(Compares(), archive.folder / "compares.pt")
    saved(MakesOnSecond(), archive.folder / "second.pt")
    config = archive.config(f"models: {{net: {{path: {file}, device: '{device}'}}}}")
    gpus(1000, 1000)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    result = check(archive.folder)
    warnings = [one for one in result.failures if one.model]
    assert [(one.severity, warned in one.message) for one in warnings] == [("warning", True)] * bool(warned)
    assert result["plan"]["models"]["net"]["device"] == placed.partition(":")[0]
    spec = read_config(archive.folder, config.name, lambda _: {}).specs["net"]
    assert str(place(spec, torch.device("cuda", 0))) == placed


def test_cpu_trace_on_a_host_without_a_gpu_has_no_warning(tmp_path):
    save_positions(tmp_path / "a.pt")
    assert list(check_model(spec_of(tmp_path / "a.pt"))) == []


def test_cpu_trace_on_a_host_with_a_gpu_is_served_and_the_report_says_why(archive, gpus):
    save_positions(archive.folder / "a.pt")
    spec_of(archive.folder / "a.pt")
    gpus(1000)
    client = archive.client()
    assert client.post("net", json=[[1, 2]]).json() == [[2, 5]]
    [warning] = entry_of(client, "net")["failures"]
    assert "so it runs on the CPU" in warning["message"]
