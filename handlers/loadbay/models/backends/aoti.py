"""An AOTInductor package as a module that any task can call."""

from pathlib import Path
from typing import Any

import torch

from loadbay.failures import Failure, Kind, LoadError, listed
from loadbay.files.formats.aoti import Input, PackageIndex
from loadbay.host.private import using_private
from loadbay.model import BadRequest
from loadbay.models.backends.declared import DeclaredModule


class Package(DeclaredModule):
    """Checks every input. The compiled code does not, and would read past the end of a wrong one."""

    def __init__(self, path: Path, index: PackageIndex) -> None:
        with using_private("torch", "torch._inductor.aoti_load_package and its call_spec"):
            from torch._inductor import aoti_load_package
            from torch.utils._pytree import tree_unflatten, treespec_loads

            self.compiled: Any = aoti_load_package(str(path))
            takes, gives = map(treespec_loads, self.compiled.loader.get_call_spec())
            positional, named = tree_unflatten([None] * takes.num_leaves, takes)
        names = [*(f"input{place}" for place in range(len(positional))), *named]
        if any(one is not None for one in (*positional, *named.values())) or len(names) != len(index.inputs):
            message = "The package takes a container or a value that is not a tensor."
            hint = "Compile a module that takes only tensors, or load the package in your own `class`."
            raise LoadError(Failure(Kind.ARTIFACT_FORMAT, message, hint=hint))
        self.bytes = index.bytes
        self._declared, self._positional = dict(zip(names, index.inputs, strict=True)), len(positional)
        self.inputs = {
            name: torch.empty([low for low, _ in one.sizes], dtype=getattr(torch, one.dtype), device="meta")
            for name, one in self._declared.items()
        }
        self.output_names = [f"output{place}" for place in range(gives.num_leaves)]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.inputs, args, strict=False)) | kwargs
        if given.keys() != self.inputs.keys() or len(given) != len(args) + len(kwargs):
            raise BadRequest(f"The model's inputs are {listed(self.inputs)}.")
        checked = [(name, _checked(name, one, given[name])) for name, one in self._declared.items()]
        sizes: dict[str, int] = {}
        for name, tensor in checked:
            for symbol, size in zip(self._declared[name].symbols, tensor.shape, strict=False):
                if sizes.setdefault(symbol, size) != size:
                    raise BadRequest(f"`{name}` has a size of {size}, where the model needs {sizes[symbol]}.")
        positional = [tensor for _, tensor in checked[: self._positional]]
        return self.compiled(*positional, **dict(checked[self._positional :]))


def _checked(name: str, wanted: Input, value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or not _fits(value, wanted):
        sizes = ", ".join(
            str(low) if low == high else f"{low} to {high or 'any'}" for low, high in wanted.sizes
        )
        sent = f"{value.dtype} {list(value.shape)}" if isinstance(value, torch.Tensor) else "another value"
        raise BadRequest(f"The model was compiled for `{name}` as {wanted.dtype} [{sizes}], not {sent}.")
    layouts = [torch.contiguous_format]
    if value.dim() == 4:
        layouts.append(torch.channels_last)
    for layout in layouts:
        tensor = value.contiguous(memory_format=layout)
        if all(
            tensor.size(axis) == 1 or tensor.stride(axis) == step for axis, step in wanted.strides.items()
        ):
            return tensor
    raise RuntimeError(f"`{name}` was compiled with unusual strides. Compile it with a contiguous example.")


def _fits(tensor: torch.Tensor, wanted: Input) -> bool:
    if tensor.dtype != getattr(torch, wanted.dtype) or tensor.dim() != len(wanted.sizes):
        return False
    return all(
        low <= size <= (high or size) for size, (low, high) in zip(tensor.shape, wanted.sizes, strict=True)
    )
