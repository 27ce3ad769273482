"""RoPE that changes with a sequence's length, through the scheduler's limit on a step, against `generate`."""

import random

import pytest

from benchmarks.families import generated, outcome
from benchmarks.tiny_families import save_tiny

LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
ORIGINAL = {"original_max_position_embeddings": 600}
# The longest comes first, since transformers keeps its frequencies. The second crosses 600 as it is answered.
PROMPTS = [random.Random(length).choices(range(200), k=length) for length in (700, 597, 601, 9)]


@pytest.mark.parametrize(
    ("family", "positions", "rope"),
    [
        ("phi3", 1200, LONG_ROPE | ORIGINAL),
        ("llama", 1200, LONG_ROPE | ORIGINAL | {"factor": 2.0}),
        ("llama", 600, {"rope_type": "dynamic", "factor": 2.0}),
        ("qwen2", 600, {"rope_type": "yarn", "factor": 2.0} | ORIGINAL),
    ],
)
def test_text_past_the_original_positions_equals_generate(tmp_path, family, positions, rope):
    settings = {"max_position_embeddings": positions, "rope_parameters": rope | {"rope_theta": 1e4}}
    model = save_tiny(tmp_path, family, num_hidden_layers=2, layer_types=None, **settings, **ORIGINAL)
    expected = generated(model, PROMPTS)
    assert outcome(model, 1, expected, PROMPTS, max_length=1200).startswith("equal")
    assert "has 1200 positions" in outcome(model, 1, expected, PROMPTS, max_length=1201)
