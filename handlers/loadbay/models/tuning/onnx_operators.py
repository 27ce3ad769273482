"""Finds the operators of an exported graph that may not mean what the original's did.

The exporters and ONNX Runtime differ from torch at the edges: in how they divide and round whole numbers, in
negative indices, in ties, and in what they make of a NaN. No sample would show that. So only the operators
listed here may touch the values of a request. What follows from its shapes alone may use any operator, since
each new shape is compared with the original.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_MOVE_FIRST_INPUT = {"Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split"}
_MOVE_FIRST_INPUT |= {"Expand", "Tile", "Pad", "Trilu", "Dropout"}
_MOVE_ALL_INPUTS = {"Concat", "Where"}
_LOOK_UP = {"Gather", "GatherElements", "GatherND"}
_NEVER_NEGATIVE = {"Add", "Mul", "CumSum", "ReduceSum", "Cast"}
"""Their result is not negative unless an input is."""
_EXACT = {*_NEVER_NEGATIVE, "Sub", "Neg", "Abs"}
"""On whole numbers, they give whole numbers."""
_DECIDE = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or"}
"""Rounding could tip them, so they may read only whole numbers."""
_MAKE_NAN = {"Div", "Sqrt", "Pow"}
_DROP_NAN = {"MaxPool"}
_CONTINUOUS = {"Conv", "ConvTranspose", "MatMul", "Gemm", "LayerNormalization", "BatchNormalization"}
_CONTINUOUS |= {"AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceL2", "Softmax", "IsNaN"}
_CONTINUOUS |= {"Relu", "LeakyRelu", "Clip", "Max", "Min", "HardSigmoid", "HardSwish", "Sigmoid", "Tanh"}
_CONTINUOUS |= {"Gelu", "Erf", *_MAKE_NAN, *_DROP_NAN}
"""They keep their meaning in float32."""

_FLOAT32, _INT32, _INT64, _BOOL = 1, 6, 7, 9  # ONNX's numbers for them


def doubtful_operator(file: Path) -> str | None:
    """The graph's first operator that is not known to keep its meaning where it stands."""
    import onnx

    typed = file.with_name("typed.onnx")
    onnx.shape_inference.infer_shapes_path(str(file), str(typed))
    graph = onnx.load(str(typed), load_external_data=False).graph
    typed.unlink()
    values = _Values(file.parent)
    inputs = {one.name for one in graph.input} - {one.name for one in graph.initializer}
    values.of_request |= inputs
    values.rounded |= {one.name for one in graph.input if one.type.tensor_type.elem_type == _FLOAT32}
    # The original answers any request with a negative integer.
    values.not_negative |= inputs - values.rounded
    return next(values.doubtful_in(graph), None)


@dataclass
class _Values:
    """What is known of a graph's values, by name."""

    folder: Path
    """Where the graph's larger constants lie."""
    types: dict[str, int] = field(default_factory=dict)
    of_request: set[str] = field(default_factory=set)
    """Those that depend on the request's values, and not only on its shapes."""
    rounded: set[str] = field(default_factory=set)
    may_be_nan: set[str] = field(default_factory=set)
    not_negative: set[str] = field(default_factory=set)

    def doubtful_in(self, graph: Any) -> Iterator[str]:
        for value in (*graph.input, *graph.output, *graph.value_info):
            self.types[value.name] = value.type.tensor_type.elem_type
        for constant in graph.initializer:
            self._note_constant(constant.name, constant)
        for node in graph.node:
            branches = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            for branch in branches:
                yield from self.doubtful_in(branch)
            inputs = [*filter(None, node.input), *(one.name for branch in branches for one in branch.output)]
            if node.op_type == "Constant":
                self._note_constant(node.output[0], node.attribute[0].t)
            elif node.op_type not in ("Shape", "Size"):
                if not self.of_request.isdisjoint(inputs) and not self._keeps_meaning(node, inputs):
                    yield node.op_type
                self._note_outputs(node, inputs)

    def _note_constant(self, name: str, tensor: Any) -> None:
        from onnx.numpy_helper import to_array

        self.types[name] = tensor.data_type or self.types.get(name, 0)
        if tensor.data_type in (_INT32, _INT64, _BOOL):
            if (to_array(tensor, str(self.folder)) >= 0).all():
                self.not_negative.add(name)
        elif tensor.data_type and (tensor.external_data or tensor.dims or to_array(tensor) % 1):
            self.rounded.add(name)

    def _keeps_meaning(self, node: Any, inputs: list[str]) -> bool:
        operator, others = node.op_type, inputs[1:]
        types = {self.types.get(name) for name in [*inputs, *filter(None, node.output)]}
        if node.domain or not types <= {_FLOAT32, _INT32, _INT64, _BOOL}:
            return False
        if operator in _MOVE_FIRST_INPUT:
            return self.of_request.isdisjoint(others)
        if operator in _LOOK_UP:  # torch's embeddings refuse a negative index, and ONNX counts from the end.
            return inputs[1] not in self.of_request or inputs[1] in self.not_negative
        if operator == "If":
            return inputs[0] not in self.of_request
        if operator in _DECIDE or (operator == "Cast" and self.types[node.output[0]] != _FLOAT32):
            return self.rounded.isdisjoint(self.of_request.intersection(inputs))
        if operator in _DROP_NAN and inputs[0] in self.may_be_nan:
            return False
        return operator in _MOVE_ALL_INPUTS | _EXACT or (
            operator in _CONTINUOUS and self.types[inputs[0]] == _FLOAT32
        )

    def _note_outputs(self, node: Any, inputs: list[str]) -> None:
        operator, outputs = node.op_type, set(node.output)
        is_moved = operator in _MOVE_FIRST_INPUT | _LOOK_UP
        data = inputs[:1] if is_moved else inputs
        is_bool = self.types.get(node.output[0]) == _BOOL
        if not self.of_request.isdisjoint(inputs):
            self.of_request |= outputs
        if not is_bool and (operator in _CONTINUOUS or not self.rounded.isdisjoint(data)):
            self.rounded |= outputs
        if (operator in _MAKE_NAN and outputs <= self.of_request) or not self.may_be_nan.isdisjoint(data):
            self.may_be_nan |= outputs
        keeps_sign = is_moved or operator in _MOVE_ALL_INPUTS | _NEVER_NEGATIVE
        if is_bool or (keeps_sign and self.not_negative.issuperset(data)):
            self.not_negative |= outputs
