from io import BytesIO

import pytest
import torch
from torch import nn

from loadbay.models.tuning.measures import difference
from loadbay.models.tuning.samples import Sample
from loadbay.models.tuning.search import TOLERANCES
from loadbay.models.tuning.steps import apply, frozen

NEW_TORCH = pytest.mark.skipif(torch.__version__ < "2", reason="torch 1.13 lacks the operator")


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(4, 8, 3, (2, 1), (1, 2)), nn.BatchNorm2d(8), nn.ReLU())
        self.grouped = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=2, bias=False)
        self.same = nn.Conv2d(8, 8, 3, padding="same")
        self.back = nn.ConvTranspose2d(8, 2, 2)

    def forward(self, x):
        y = self.grouped(self.first(x))
        return self.back(self.same(torch.relu(y) + y)).flatten(1)  # `y` must outlive its relu


def linears():
    return nn.Sequential(nn.Linear(256, 300), nn.ReLU(), nn.Linear(300, 256, bias=False))


IMAGES = [(1, 4, 9, 9), (3, 4, 12, 7)]
ROWS = [(1, 256), (256,), (2, 7, 256), (7, 7, 256), (0, 256)]


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("make", "recipe", "shapes"),
    [
        (Convolutions, ["channels_last"], IMAGES),
        pytest.param(Convolutions, ["channels_last", "bfloat16"], IMAGES, marks=NEW_TORCH),
        (linears, ["bfloat16"], ROWS),
        pytest.param(linears, ["float16"], ROWS, marks=NEW_TORCH),
    ],
)
def test_a_rewritten_module_answers_as_the_original(make, recipe, shapes, traced):
    torch.manual_seed(0)
    module, inputs = make().eval(), [torch.randn(shape) for shape in shapes]
    tuned = frozen(torch.jit.trace(module, inputs[0]) if traced else torch.jit.script(module))
    assert all(apply(tuned, step) for step in recipe)
    tuned = torch.jit.load(BytesIO(tuned.save_to_buffer()))
    with torch.inference_mode():
        samples = [Sample(((x,), {}), module(x)) for x in inputs * 2]
        assert difference(tuned, samples) <= TOLERANCES.get(recipe[-1], 1e-5)


@pytest.mark.parametrize(
    ("found", "wanted", "error"),
    [
        ([1.0, 3.0], [1.0, 4.0], 0.25),
        ([float("nan"), 4.0], [1.0, 4.0], float("inf")),
        ([float("-inf"), 3.0], [float("-inf"), 4.0], 0.25),
        ([1e-9], [0.0], float("inf")),
        ([1000, 1], [1001, 1], float("inf")),
        ([1], [1.0], float("inf")),
    ],
)
def test_difference_is_relative_to_the_largest_value(found, wanted, error):
    assert difference(lambda: torch.tensor(found), [Sample(((), {}), torch.tensor(wanted))]) == error
