"""What a module's `forward` takes, and whether a task can give it that."""

import inspect
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from loadbay.failures import listed
from loadbay.host.private import using_private
from loadbay.models.backends.declared import DeclaredModule

_DICT_OF_TENSORS = re.compile(r"Dict\[str, ?(Tensor|Any|Optional\[Tensor\])\]")
# TorchScript takes a tensor of one element for a number.
_TAKES_A_TENSOR = re.compile(r"Tensor|Any|int|float|bool|number|complex|Union\[(.*, )?Tensor(, .*)?\]")


@dataclass(frozen=True)
class Parameter:
    name: str
    required: bool
    type: str | None = None
    """As TorchScript writes it, without `Optional`. None where nothing enforces a type."""

    @property
    def is_dict(self) -> bool:
        return bool(self.type and self.type.startswith("Dict["))

    @property
    def takes_a_tensor(self) -> bool:
        return self.type is None or bool(_TAKES_A_TENSOR.fullmatch(self.type))

    def __str__(self) -> str:
        return f"{self.name}: {self.type}" if self.type else self.name


def parameters(module: Any) -> list[Parameter]:
    """The named parameters of a module's `forward`."""
    if isinstance(module, DeclaredModule):
        return [Parameter(name, required=True) for name in module.inputs]
    forward = _forward(module)
    if schema := getattr(forward, "schema", None):
        arguments = schema.arguments[1:] if isinstance(forward, torch.ScriptMethod) else schema.arguments
        return [Parameter(one.name, not one.has_default_value(), _type_name(one.type)) for one in arguments]
    try:
        declared = inspect.signature(forward).parameters.values()
    except ValueError:  # a built-in function, such as `torch.relu`
        return []
    enforced = getattr(forward, "input_types", {})
    return [
        Parameter(one.name, one.default is one.empty, enforced.get(one.name))
        for one in declared
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    ]


def missing_forward(module: Any) -> str | None:
    """Why no task can call the module at all."""
    if isinstance(module, torch.jit.ScriptModule):
        if hasattr(module, "forward"):
            return None
        with using_private("torch", "ScriptModule._c._method_names"):
            methods = list(module._c._method_names())
    elif isinstance(module, torch.nn.Module):
        calls_forward = type(module).__call__ is torch.nn.Module.__call__
        if not calls_forward or getattr(module.forward, "__func__", None) is not torch.nn.Module.forward:
            return None
        methods = [name for name, value in vars(type(module)).items() if inspect.isfunction(value)]
    elif callable(module):
        return None
    else:
        return f"The module is of type {type(module).__name__}, which cannot be called."
    public = listed(f"`{name}`" for name in methods if not name.startswith("_"))
    return "The module has no `forward`." + (f" Its methods are {public}." if public else "")


def unfilled(module: Any, gives: str, names: Collection[str] | None = None) -> str | None:
    """Why `forward` cannot take tensors for `names`, or None if it can. `gives` describes the tensors."""
    known = parameters(module)
    if names is None:
        names = [one.name for one in known if one.required or one is known[0]]
    fits = all(one.takes_a_tensor if one.name in names else not one.required for one in known)
    if fits and (known or _takes_any_arguments(module)):
        return None
    return f"The module has `forward({listed(map(str, known))})`, but the task gives it {gives}."


def takes_one_dict(module: Any) -> bool:
    """Whether a dict of tensors is all that `forward` needs."""
    known = parameters(module)
    is_first = bool(known and _DICT_OF_TENSORS.fullmatch(known[0].type or ""))
    return is_first and not any(one.required for one in known[1:])


def _forward(module: Any) -> Any:
    return getattr(module, "forward", module)


def _takes_any_arguments(module: Any) -> bool:
    forward = _forward(module)
    try:
        return not hasattr(forward, "schema") and bool(inspect.signature(forward).parameters)
    except ValueError:
        return True


def _type_name(declared: Any) -> str:
    inner = declared.getElementType() if declared.kind() == "OptionalType" else declared
    return str(inner.annotation_str)
