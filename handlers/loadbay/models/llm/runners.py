"""Makes the runner that a load plan names."""

from typing import Any

import torch

from loadbay.models.llm.load_plan import RunnerName
from loadbay.models.llm.packed_runner import PackedRunner
from loadbay.models.llm.serial_runner import SerialRunner


def make_runner(name: RunnerName, model: Any, device: torch.device) -> PackedRunner | SerialRunner:
    return PackedRunner(model, device) if name == "packed" else SerialRunner(model, device, name)
