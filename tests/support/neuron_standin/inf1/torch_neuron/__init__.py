"""Stands in for torch-neuron, which keeps placement under `experimental`."""

import torch
from standin_runtime import Program

from torch_neuron import experimental

__all__ = ["experimental", "trace"]


class AwsNeuronGraphModule(Program):
    pass


def trace(func, example_inputs):
    return torch.jit.script(AwsNeuronGraphModule(func, example_inputs))
