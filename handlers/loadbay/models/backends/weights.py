"""The tensors that a loaded module holds, wherever it keeps them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, cast

import torch

from loadbay.host.private import using_private

# In the type names of the objects that hold quantised weights.
_PACKED_WEIGHTS = ".classes.quantized."


def meta_tensors(module: object) -> list[str]:
    """The names of the tensors that have a shape but no data."""
    return [name for name, tensor in _tensors(module) if tensor.is_meta]


def float_types(module: object) -> list[torch.dtype]:
    """The floating-point types of a torch module's parameters, in order. A frozen one has only constants."""
    if not isinstance(module, torch.nn.Module):
        return []
    tensors: list[torch.Tensor] = [*module.parameters()] or [
        tensor for _, tensor in _tensors(module) if tensor.dim()
    ]
    return list(dict.fromkeys(tensor.dtype for tensor in tensors if tensor.is_floating_point()))


def weight_bytes(module: object) -> int:
    """The size of the module's tensors. A storage that several share counts once."""
    return sum(bytes_by_device(module).values())


def bytes_by_device(module: object) -> Counter[torch.device]:
    parts = [part for _, tensor in _tensors(module) if not tensor.is_meta for part in _dense_parts(tensor)]
    sizes: Counter[torch.device] = Counter()
    for device, (_, size) in {(part.device, _storage(part)) for part in parts}:
        sizes[device] += size
    return sizes


def _tensors(module: object) -> Iterator[tuple[str, torch.Tensor]]:
    # Holding each value keeps its id from being reused by one of the temporaries that TorchScript returns.
    seen: dict[int, object] = {}
    pending = [("", module)]
    while pending:
        name, value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            yield name, value
        else:
            pending += reversed([(f"{name}.{key}" if name else str(key), v) for key, v in _members(value)])


def _members(value: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(value, torch.jit.ScriptModule):
        yield from _script_attributes(value)
        with using_private("torch", "ScriptModule._c"):
            for name, child in value.named_modules():
                yield from _constants(child, f"{name}." if name else "")
    elif isinstance(value, torch.nn.Module):
        own = dict(vars(value))
        for registry in ("_parameters", "_buffers", "_modules"):
            yield from own.pop(registry, {}).items()
        yield from own.items()
    elif isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, torch.ScriptObject):
        with using_private("torch", "ScriptObject._type"):
            if _is_packed_weights(value):
                yield "state", cast(Any, value).__getstate__()[0]


def _is_packed_weights(value: Any) -> bool:
    try:
        return _PACKED_WEIGHTS in value._type().qualified_name()
    except TypeError:  # torch 1.13 cannot name an object's class.
        return bool(value._has_method("unpack"))


def _script_attributes(module: Any) -> list[tuple[str, Any]]:
    """The attributes of the module and its submodules. torch has no public list of the plain ones."""
    try:
        return list(cast(Any, torch._C)._jit_debug_module_iterators(module._c)["named_attributes_r"])
    # RuntimeError is for an attribute whose class Python does not know; the others are for a change in torch.
    except (AttributeError, KeyError, TypeError, RuntimeError):
        return [*module.named_parameters(), *module.named_buffers()]


def _constants(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for method in module._c._method_names():
        graph = module._c._get_method(method).graph
        for node in graph.findAllNodes("prim::ConstantMKLDNNTensor"):
            yield f"{prefix}{method}.{node.output().debugName()}", node.t("value")
        for node in graph.findAllNodes("prim::Constant"):
            constant = node.output()
            if any(word in constant.type().annotation_str for word in ("Tensor", _PACKED_WEIGHTS)):
                yield f"{prefix}{method}.{constant.debugName()}", constant.toIValue()


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.is_sparse:
        with using_private("torch", "Tensor._values"):  # `values` refuses a tensor that is not coalesced
            return [tensor._indices(), tensor._values()]
    if tensor.layout == torch.sparse_csr:
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor]


def _storage(tensor: Any) -> tuple[object, int]:
    """What identifies the tensor's memory, and its size."""
    if tensor.layout != torch.strided:
        return id(tensor), tensor.numel() * tensor.element_size()
    # torch 1.13 has no `untyped_storage`.
    storage = tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()
    return storage.data_ptr(), storage.nbytes()
