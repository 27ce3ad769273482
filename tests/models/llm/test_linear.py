from copy import deepcopy

import pytest
import torch

from loadbay.models.llm import linear


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("is_amd", "threads"), [(False, 4), (True, 1), (True, 4), (True, 5), (True, 24)])
def test_every_form_equals_torchs_own_layer(monkeypatch, is_amd, threads, bias, is_traced):
    monkeypatch.setattr(linear, "is_amd", lambda: is_amd)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(0)
    original = torch.nn.Linear(7, 12, bias).requires_grad_(False)
    linear.speed_up_linears(layer := torch.nn.Sequential(deepcopy(original)))
    if is_traced:
        layer = torch.jit.trace(layer, torch.randn(1, 2, 7))
    for rows in [(), (0,), (1,), (1, 1), (1, 3), (2, 1), (4,), (2, 5)]:
        hidden = torch.randn(*rows, 7)
        torch.testing.assert_close(layer(hidden), original(hidden))
