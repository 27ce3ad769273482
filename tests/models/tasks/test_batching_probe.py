"""The warm-up's comparison of a batch with single calls, at each precision."""

import pytest
import torch

from loadbay.models.tasks.warmup import batching_agrees
from tests.support.traces import images_per_call


@pytest.mark.parametrize(
    ("dtype", "spread", "error", "agrees"),
    [
        (torch.float32, 0.5, 1e-6, True),
        (torch.float32, 0.5, 1e-3, False),
        (torch.float16, 0.5, 2e-3, True),
        (torch.float16, 0.5, 2e-2, False),
        (torch.bfloat16, 0.5, 2e-2, True),
        (torch.bfloat16, 0.02, 2e-2, False),
    ],
)
def test_gap_is_allowed_within_the_weights_rounding_if_inputs_stay_apart(dtype, spread, error, agrees):
    def run(inputs):
        return [torch.tensor([1.0, one + error * (len(inputs) > 1)]) for one in inputs]

    assert batching_agrees(run, [0, spread / 2, spread], torch.nn.Linear(1, 1).to(dtype)) is agrees


@pytest.mark.parametrize(("mixes", "together"), [(False, 4), (True, 1)])
def test_bfloat16_model_batches_unless_its_images_mix(archive, mixes, together):
    assert images_per_call(archive, torch.bfloat16, mixes) == together
