"""Calls a module's `forward`, and tells a rejected input (400) from a fault of the model (500)."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from loadbay.failures import Failure, Kind, LoadError, listed
from loadbay.host.private import using_private
from loadbay.model import BadRequest
from loadbay.models.tasks.signature import parameters
from loadbay.models.tasks.trees import describe, tensors_in

_ABOUT_SHAPE_OR_TYPE = re.compile(
    r"\b(shapes?|sizes?|dims?|dimensions?|dimensional|\d-?D|channels|dtype|scalar ?types?|input type"
    r"|must be a matrix|to unpack|elements cannot be converted)\b|not implemented for '|missing value for arg"
    r"|expected at most \d+ arg|expected a value of type|can't be cast to",
    re.IGNORECASE,
)
_UNKNOWN_ID = "index out of range in self"


def in_order(named: Mapping[str, Any], names: list[str]) -> tuple[Any, ...]:
    """Named inputs as positional ones: by `forward`'s names, or else by the number that ends each name."""
    if named.keys() == set(names[: len(named)]):
        return tuple(named[name] for name in names[: len(named)])
    numbers = {name: re.search(r"\d{1,4}$", name) for name in named}
    by_number = {int(found[0]): named[name] for name, found in numbers.items() if found}
    if len(by_number) == len(named) and named.keys().isdisjoint(names):
        return tuple(by_number[number] for number in sorted(by_number))
    raise BadRequest(f"The model's inputs are {listed(names)}, but the request has {describe(named)}.")


def call(module: Any, given: Any, warmed_with: str | None = None) -> Any:
    """Run `module` on one value, a tuple of positional ones or a dict of named ones."""
    args, kwargs = _bind(module, given)
    try:
        output = module(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError, torch.jit.Error) as error:
        # TorchScript puts its traceback, with the model's source, before the reason.
        reason = str(error).strip().rpartition("\n")[2]
        sent = describe(given)
        if _UNKNOWN_ID not in reason and (sent == warmed_with or not _ABOUT_SHAPE_OR_TYPE.search(reason)):
            raise
        known = f" Warm-up used {warmed_with}." if warmed_with else ""
        raise BadRequest(f"The model rejected {sent}.{known} It said: {reason[:500]}") from error
    refuse_meta(output)
    return _cloned(output)  # A module may return its own buffer, which its next call overwrites.


def _cloned(output: Any) -> Any:
    if type(output) is torch.Tensor:
        return output.clone()
    # Unlike `map_tensors`, this keeps the types of containers, such as transformers' outputs.
    with using_private("torch", "torch.utils._pytree.tree_map_only"):
        from torch.utils._pytree import tree_map_only

        return tree_map_only(torch.Tensor, torch.clone, output)


def refuse_meta(output: Any) -> None:
    if any(tensor.is_meta for tensor in tensors_in(output)):
        message = "The model's output is on the meta device, so it holds no values."
        hint = "Load real weights into every parameter and buffer before saving or serving the model."
        raise LoadError(Failure(Kind.META_TENSOR, message, stage="warmup", hint=hint))


def _bind(module: Any, given: Any) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    if not isinstance(given, Mapping):
        return given if isinstance(given, tuple) else (given,), {}
    known = parameters(module)
    names = [one.name for one in known]
    required = {one.name for one in known if one.required}
    if not known or (required <= given.keys() <= set(names) and not known[0].is_dict):
        return (), given
    if known[0].is_dict or (len(known) == 1 and not isinstance(module, torch.jit.ScriptModule)):
        return (dict(given),), {}
    return in_order(given, names), {}
