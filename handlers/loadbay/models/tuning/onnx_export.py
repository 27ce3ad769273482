"""Exports a model to ONNX. It runs in a process of its own, since torch's exporters patch all of torch."""

import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from loadbay.config import ModelSpec
from loadbay.host.processes.launcher import Launch
from loadbay.host.processes.process import Process
from loadbay.models.backends.registry import backend_for
from loadbay.models.tasks.trees import leaves, map_tensors, tensors_in
from loadbay.models.tuning.onnx_operators import doubtful_operator
from loadbay.models.tuning.samples import Call, Sample

GRAPH_FILE = "model.onnx"

# An exporter drops the checks that a model makes of its input's values, and no sample proves every branch.
_BRANCHES_ON_VALUES = "What the model does depends on its input's values."
_READS_VALUES = ("aten.item", "aten._local_scalar_dense", "aten._assert_async", "cond", "while_loop")
_READS_NO_VALUES = {"size", "dim", "numel", "len", "dtype", "layout", "is_floating_point", "is_nested"}
_READS_NO_VALUES |= {"is_cuda", "is_cpu", "requires_grad", "__is__", "__isnot__"}
_SCALARS = {"BoolType", "IntType", "FloatType", "NumberType"}

Axes = list[list[int]]
"""For each input, the dimensions whose size may vary."""


def export(spec: ModelSpec, samples: Sequence[Sample], folder: Path, deadline: float) -> None:
    """Write the graph into `folder`. Raises `RuntimeError`, or `TimeoutError` at the deadline."""
    calls = [sample.call for sample in samples if _inputs(sample.call) == _inputs(samples[0].call)]
    if len(tensors_in(calls[0])) != len(_inputs(calls[0])):
        raise RuntimeError("The model takes values that are not tensors.")
    shapes = [[tensor.shape for tensor in tensors_in(call)] for call in calls]
    axes = [
        [axis for axis, sizes in enumerate(zip(*seen, strict=False)) if len(set(sizes)) > 1]
        for seen in zip(*shapes, strict=True)
    ]
    # torch.export fixes every size that is 1 in its example.
    example = min(calls, key=lambda call: sum(tensor.shape.count(1) for tensor in tensors_in(call)))
    with Process(f"{spec.name}-export", deadline, is_logged=False) as process:
        try:
            process.start(Launch(modules=[__name__]))
            process.call(_export, spec, example, axes, folder / GRAPH_FILE)
        except EOFError:
            raise RuntimeError(f"The exporter ended with status {process.ending()[0]}.") from None


def _export(spec: ModelSpec, example: Call, axes: Axes, file: Path) -> None:
    try:
        _write(spec, example, axes, file)
    except Exception as error:  # The exporters' messages run to pages, and begin with the cause.
        raise RuntimeError(str(error).strip().partition("\n")[0] or type(error).__name__) from None


def _inputs(call: Call) -> list[tuple[Any, ...]]:
    return [path for path, _ in leaves(call)]


class _Flat(torch.nn.Module):
    """A module with its inputs and outputs in a row, as an ONNX graph has them."""

    def __init__(self, module: Any, example: Call) -> None:
        super().__init__()
        self.module, self._example, self.training = module, example, False

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = iter(tensors)
        args, kwargs = map_tensors(lambda _: next(given), self._example)
        return tuple(tensors_in(self.module(*args, **kwargs)))


@torch.no_grad()
def _write(spec: ModelSpec, example: Call, axes: Axes, file: Path) -> None:
    module = backend_for(spec).load(spec, torch.device("cpu"))
    write = _write_script if isinstance(module, torch.jit.ScriptModule) else _write_program
    inputs = tuple(tensor.clone() for tensor in tensors_in(example))
    write(_Flat(module, example), inputs, [f"input{place}" for place in range(len(inputs))], axes, str(file))
    if operator := doubtful_operator(file):
        raise ValueError(f"ONNX's {operator} is not known to keep the model's meaning where it stands.")


def _write_script(flat: _Flat, inputs: tuple[Any, ...], names: list[str], axes: Axes, file: str) -> None:
    traced = torch.jit.trace(flat, inputs, check_trace=False)  # It keeps a scripted module's branches.
    nodes = list(_nodes(traced.inlined_graph))
    if any(node.kind() in ("prim::If", "prim::Loop") for node in nodes) and any(map(_reads_values, nodes)):
        raise ValueError(_BRANCHES_ON_VALUES)
    # Only the older exporter takes TorchScript. Before torch 2.5 there was no other.
    older: Any = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    sizes = {name: {axis: f"{name}_{axis}" for axis in free} for name, free in zip(names, axes, strict=True)}
    torch.onnx.export(traced, inputs, file, input_names=names, dynamic_axes=sizes, opset_version=17, **older)


def _write_program(flat: _Flat, inputs: tuple[Any, ...], names: list[str], axes: Axes, file: str) -> None:
    sizes = tuple(dict.fromkeys(free, torch.export.Dim.AUTO) for free in axes)
    program = torch.export.export(flat, inputs, dynamic_shapes=(sizes,), strict=False)
    calls = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    if any(name.startswith(_READS_VALUES) for name in calls):
        raise ValueError(_BRANCHES_ON_VALUES)
    torch.onnx.export(program, (), file, input_names=names, dynamo=True, verbose=False)


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _reads_values(node: Any) -> bool:
    """Whether it turns what a tensor holds into a Python value."""
    name = node.kind().partition("::")[2]
    takes_tensor = any(value.type().kind() == "TensorType" for value in node.inputs())
    gives_scalar = name == "tolist" or any(value.type().kind() in _SCALARS for value in node.outputs())
    return takes_tensor and gives_scalar and name not in _READS_NO_VALUES
