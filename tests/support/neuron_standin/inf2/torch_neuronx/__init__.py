"""Stands in for torch-neuronx, which has placement at its top level."""

import torch
from standin_runtime import Program, move_trace_to_device, neuron_cores_context

__all__ = ["move_trace_to_device", "neuron_cores_context", "trace"]


class NeuronModule(Program):
    pass


class ParameterDict(torch.nn.Module):
    """Has the name of torch's, which torch 1.13 cannot script."""


class SeparatedModule(torch.nn.Module):
    """Its weights are copied on each call, until they have been moved."""

    def __init__(self, func, example_inputs):
        super().__init__()
        self.program = NeuronModule(func, example_inputs)
        self.states, self.weights = ParameterDict(), ParameterDict()
        self.weights.flat = torch.nn.Parameter(torch.nn.utils.parameters_to_vector(func.parameters()))

    def forward(self, x):
        return self.program(torch.ops.neuron.use_weights(x, self.weights.flat))


def trace(func, example_inputs, inline_weights_to_neff=True):
    kind = NeuronModule if inline_weights_to_neff else SeparatedModule
    return torch.jit.script(kind(func, example_inputs))
