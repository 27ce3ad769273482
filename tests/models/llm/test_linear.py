from copy import deepcopy

import pytest
import torch

from loadbay.models.llm import linear


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("stored", [(12, 7), (12, 14), (24, 7)], ids=["whole", "columns", "rows"])
def test_it_equals_torchs_own_layer(stored, bias, is_traced):
    torch.manual_seed(0)
    original = torch.nn.Linear(7, 12, bias).requires_grad_(False)
    original.weight.data = torch.randn(stored)[-12:, -7:]  # A rank's weight may be a slice of a file's.
    linear.speed_up_linears(layer := torch.nn.Sequential(deepcopy(original)))
    if is_traced:
        layer = torch.jit.trace(layer, torch.randn(1, 2, 7))
    for rows in [(), (0,), (1,), (1, 1), (1, 3), (2, 1), (4,), (2, 5)]:
        hidden = torch.randn(*rows, 14)[..., ::2]
        torch.testing.assert_close(layer(hidden), original(hidden))
