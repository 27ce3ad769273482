"""Each operator that may be exported keeps its meaning at the edges, and the others are not exported."""

import itertools

import pytest
import torch
from torch.nn import functional

from loadbay.models.backends.onnx.runtime import can_export
from loadbay.models.tuning.onnx_export import GRAPH_FILE, _Flat, _write_script
from loadbay.models.tuning.onnx_module import Graph, OnnxModule
from loadbay.models.tuning.onnx_operators import doubtful_operator

pytestmark = [
    pytest.mark.skipif(not can_export(), reason="needs the onnx extra"),
    pytest.mark.filterwarnings("ignore"),
]
TABLE = torch.arange(128.0).reshape(64, 2)
WHOLE, FLOATS = torch.ones(2, 4, dtype=torch.int64), torch.ones(2, 4)


def exported(function, example, folder):
    call = ((example,), {})
    with torch.no_grad():
        _write_script(_Flat(function, call), (example,), ["input0"], [[0]], str(folder / GRAPH_FILE))
    return doubtful_operator(folder / GRAPH_FILE)


@pytest.mark.parametrize(
    ("function", "example"),
    [
        (lambda x: (30 - x) // 7, WHOLE),
        (lambda x: (30 - x) % 7, WHOLE),
        (lambda x: torch.div(30 - x, 7, rounding_mode="floor"), FLOATS),
        (lambda x: x.long() * 2, FLOATS),
        (lambda x: x.round(), FLOATS),
        (lambda x: x.argmax(1), FLOATS),
        (lambda x: x.topk(2).indices, FLOATS),
        (lambda x: (x * 0.1 > 0.3).float(), FLOATS),
        (lambda x: x.sigmoid().log(), FLOATS),
        (lambda x: functional.max_pool1d(x.sqrt(), 2), FLOATS),
        (lambda x: functional.embedding(x - 1, TABLE), WHOLE),
        (lambda x: functional.embedding(x + -1, TABLE), WHOLE),
        (lambda x: x.to(torch.uint8) + 200, WHOLE),
    ],
)
def test_an_operator_that_may_differ_is_found(tmp_path, function, example):
    assert exported(function, example, tmp_path)


@pytest.mark.parametrize(
    ("function", "example"),
    [
        (lambda x: functional.embedding(x.ne(1).long().cumsum(1) + 1, TABLE), WHOLE),
        (lambda x: (1.0 - x.float()).masked_fill((1.0 - x.float()).bool(), -1e9), WHOLE),
        (lambda x: x.reshape(x.shape[0] * 4 // 2, 2), FLOATS),
    ],
)
def test_positions_masks_and_arithmetic_on_sizes_are_exported(tmp_path, function, example):
    assert exported(function, example, tmp_path) is None


def test_the_continuous_operators_agree_at_their_edges(tmp_path):
    functions = [torch.relu, torch.sigmoid, torch.tanh, torch.erf, torch.abs, torch.neg, functional.gelu]
    functions += [functional.leaky_relu, functional.hardsigmoid, functional.hardswish, functional.relu6]
    functions += [functional.normalize, lambda x: x.softmax(1), lambda x: x**2, lambda x: x / x.flip(1)]
    functions += [lambda x: torch.maximum(x, x.flip(1)), lambda x: torch.minimum(x, x.flip(1))]
    functions += [lambda x: functional.layer_norm(x, [2]), lambda x: x.mean(1)]

    def all_of_them(x):
        return [function(one) for one in (x, x.sqrt()) for function in functions]

    example = torch.ones(2, 2)
    edges = torch.tensor([*itertools.product([0, -0.0, 1e-20, -3, 3, 6, -90, 90, 1e7], repeat=2)])
    assert exported(all_of_them, example, tmp_path) is None
    found = Graph(tmp_path, all_of_them, ((example,), {}))(edges)
    for place, (ours, wanted) in enumerate(zip(found, all_of_them(edges), strict=True)):
        served = ours.isfinite()  # The original answers in place of a NaN or an infinity.
        assert torch.allclose(ours[served], wanted[served], rtol=1e-4, atol=1e-5), place


def test_a_shape_is_not_trusted_because_zeros_agreed():
    module = OnnxModule(lambda x: x * 2, lambda x: x * 3)
    assert [module(torch.full([2], value)).tolist() for value in (0.0, 1.0)] == [[0, 0], [3, 3]]
