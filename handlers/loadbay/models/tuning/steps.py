"""Rewrites of a frozen module's graph. Each leaves the types of its inputs and outputs as they were."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from loadbay.host.private import using_private

_CONVOLUTIONS = ("aten::conv2d", "aten::_convolution")
_TRANSPOSED = 6
_ALLOCATING = {*_CONVOLUTIONS, "aten::linear", "aten::add"}


def method_names(module: Any) -> list[str]:
    """The compiled methods of a TorchScript module."""
    with using_private("torch", "ScriptModule._c._method_names"):
        return list(module._c._method_names())


def frozen(module: Any) -> Any:
    """A copy whose weights are constants, with batch norms folded away and activations run in place."""
    methods = [name for name in method_names(module) if name != "forward" and name[:2] != "__"]
    copy = torch.jit.freeze(module, preserved_attrs=methods)
    graph = copy.graph
    for node in graph.findAllNodes("aten::relu"):
        if _is_unshared(node.input(), node):
            with graph.insert_point_guard(node):
                node.output().replaceAllUsesWith(graph.insert("aten::relu_", [node.input()]))
                node.destroy()
    return copy


def _channels_last(graph: Any) -> Iterator[Any]:
    for node, weight in _convolutions(graph):
        # Not `contiguous`, which leaves a 1x1 kernel with the strides of the other layout.
        reordered = torch.empty_like(weight, memory_format=torch.channels_last).copy_(weight)
        with graph.insert_point_guard(node):
            node.replaceInput(1, graph.insertConstant(reordered))
        yield node


def _narrow(dtype: torch.dtype, graph: Any) -> Iterator[Any]:
    """Run linear layers and convolutions in `dtype`. Sums, norms and softmaxes need float32's precision."""
    for node, _ in _layers(graph, "aten::linear", "aten::conv1d", *_CONVOLUTIONS):
        with graph.insert_point_guard(node):
            narrow, wide = (graph.insertConstant(torch.empty(0, dtype=one)) for one in (dtype, torch.float32))
            for place, value in enumerate(list(node.inputs())[:3]):
                if value.type().kind() == "TensorType":
                    node.replaceInput(place, graph.insert("aten::type_as", [value, narrow]))
            widened = graph.insert("aten::type_as", [node.output(), wide]).node()
        widened.moveAfter(node)
        node.output().replaceAllUsesAfterNodeWith(widened, widened.output())
        yield node
    torch._C._jit_pass_constant_propagation(graph)


STEPS: dict[str, Callable[[Any], Iterator[Any]]] = {
    "channels_last": _channels_last,
    "bfloat16": partial(_narrow, torch.bfloat16),
    "float16": partial(_narrow, torch.float16),
}


def apply(module: Any, step: str) -> bool:
    """Rewrite a frozen module that has not been called yet. False if the step found nothing to change."""
    changed = list(STEPS[step](module.graph))
    torch._C._jit_pass_dce(module.graph)
    return bool(changed)


def _layers(graph: Any, *operators: str) -> Iterator[tuple[Any, torch.Tensor]]:
    """The calls of these operators whose weight is a float32 constant."""
    for node in [node for operator in operators for node in graph.findAllNodes(operator)]:
        weight = node.inputsAt(1).toIValue()
        if isinstance(weight, torch.Tensor) and weight.dtype == torch.float32:
            yield node, weight


def _convolutions(graph: Any) -> Iterator[tuple[Any, torch.Tensor]]:
    for node, weight in _layers(graph, *_CONVOLUTIONS):
        transposed = node.kind() == "aten::_convolution" and node.inputsAt(_TRANSPOSED).toIValue()
        if weight.dim() == 4 and not transposed and node.inputsAt(4).type().kind() == "ListType":
            yield node, weight


def _is_unshared(value: Any, reader: Any) -> bool:
    """Whether nothing but `reader` can see this tensor's memory."""
    source = value.node()
    if len(value.uses()) != 1 or source.owningBlock().returnNode() != reader.owningBlock().returnNode():
        return False
    if source.kind() == "aten::add_":
        return _is_unshared(source.inputsAt(0), source)
    return source.kind() in _ALLOCATING
