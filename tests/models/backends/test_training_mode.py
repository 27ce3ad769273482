import pytest
import torch
from torch import nn
from torch.nn import functional

from loadbay.checks.models import check_model
from tests.support.archives import failure_of
from tests.support.scripted import layers, saved, spec_of

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = torch.arange(24.0).reshape(2, 3, 4)


class Attention(nn.Module):
    def forward(self, x):
        return functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1 if self.training else 0.0)


class AlwaysDrops(nn.Module):
    def forward(self, x):
        return functional.dropout(x, 0.5)


def traced(module, path, example=ROWS):
    return saved(torch.jit.trace(module, example, check_trace=False), path)


def exported(module, path):
    torch.export.save(torch.export.export(module, (ROWS,)), path := path.with_suffix(".pt2"))
    return path


@pytest.mark.parametrize("save", [traced, exported])
@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (nn.Dropout(), "dropout"),
        (nn.Dropout1d(), "dropout"),
        (nn.BatchNorm1d(3), "batch norm"),
        (nn.RReLU(), "RReLU"),
        (nn.GRU(4, 4, 2, dropout=0.5), "dropout"),
        (Attention(), "dropout"),
    ],
)
def test_a_layer_saved_without_eval_is_refused(tmp_path, save, layer, name):
    [failure] = check_model(spec_of(save(layer.train(), tmp_path / "a.pt")))
    assert (failure.severity, name in failure.message, "eval()" in failure.hint) == ("error", True, True)
    assert not list(check_model(spec_of(save(layer.eval(), tmp_path / "b.pt"))))


@pytest.mark.parametrize("save", [traced, exported, saved])
@pytest.mark.parametrize(
    "layer",
    [
        nn.Dropout(0.0),
        nn.BatchNorm1d(3, track_running_stats=False),
        nn.InstanceNorm1d(3, affine=True),
        nn.GRU(4, 4),
    ],
)
def test_a_layer_that_is_the_same_in_both_modes_passes(tmp_path, save, layer):
    assert not list(check_model(spec_of(save(layer, tmp_path / "a.pt"))))


def test_a_scripted_module_is_refused_only_if_it_ignores_its_mode(tmp_path):
    assert not list(check_model(spec_of(saved(nn.Sequential(layers(), Attention()), tmp_path / "a.pt"))))
    [failure] = check_model(spec_of(saved(AlwaysDrops().eval(), tmp_path / "b.pt")))
    assert "training=self.training" in failure.hint


def test_a_trace_in_training_mode_is_served_only_with_the_key(archive):
    traced(layers(), archive.folder / "a.pt", ROWS[0])
    archive.classes("class Own(Model):\n    def load(self): return torch.jit.load(self.path)")
    archive.config(
        "models: {a: {path: a.pt}, own: {path: a.pt, class: 'mine:Own'}, on1: {path: a.pt, training: true}}"
    )
    client = archive.client()
    for name in ("a", "own"):
        assert (
            "batch norm, dropout fixed in training mode" in failure_of(client.post(name, json=[1]))["message"]
        )
    assert client.post("on1", json=ROWS[0].tolist()).status_code == 200


@pytest.mark.parametrize(
    ("nodes", "mode", "names"),
    [
        ("y = Dropout(x, half, mode)", True, ["dropout"]),
        ("y = Dropout(x, half, mode)", False, []),
        ("on = Constant<value = bool {1}>()  y = Dropout(x, half, on)", False, ["dropout"]),
        (
            "y, mean, var = BatchNormalization<training_mode = 1>(x, one, one, one, one)",
            False,
            ["batch norm"],
        ),
        ("y = BatchNormalization(x, one, one, one, one)", True, []),
    ],
)
def test_an_onnx_graph_in_training_mode_is_refused(tmp_path, nodes, mode, names):
    from tests.support.onnx_graphs import graph, save

    weights = {"half": torch.tensor(0.5), "one": torch.ones(2), "mode": mode}
    path = save(graph(f"(float[n, 2] x) => (float[n, 2] y) {{ {nodes} }}", **weights), tmp_path / "a.onnx")
    found = [failure.message.partition(" fixed")[0] for failure in check_model(spec_of(path))]
    assert found == [f"a.onnx has {name}" for name in names]
