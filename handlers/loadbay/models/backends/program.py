"""A `torch.export` program as a module that any task can call."""

import mmap
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature, signature
from typing import Any, BinaryIO

import torch

from loadbay.files.formats.torchscript import Record
from loadbay.host.private import using_private
from loadbay.model import BadRequest

# How the error for a rejected input begins, in torch's various releases.
_INPUT_ERRORS = (
    "Guard failed",
    "Expected input at",
    "Runtime assertion failed",
    "Trying to flatten user inputs",
)


def load_program(file: BinaryIO, mappable: Mapping[str, Record], device: torch.device) -> "Program":
    file.seek(0)
    exported = torch.export.load(file)
    if device.type != "cpu" or _names_an_accelerator(exported):
        with using_private("torch", "torch.export.passes.move_to_device_pass"):  # since torch 2.5
            from torch.export.passes import move_to_device_pass

        exported = move_to_device_pass(exported, device)
    if mappable and device.type == "cpu":
        _map_weights({**exported.state_dict, **exported.constants}, file, mappable)
    return Program(exported)


def _names_an_accelerator(exported: Any) -> bool:
    named = [node.kwargs.get("device") for node in exported.graph.nodes]
    devices = [*filter(None, named), *(tensor.device for tensor in exported.state_dict.values())]
    return any(torch.device(device).type not in ("cpu", "meta") for device in devices)


def _map_weights(tensors: Mapping[str, Any], file: BinaryIO, records: Mapping[str, Record]) -> None:
    """Replace torch's copy of each weight with a mapping of the file, which workers share."""
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    for name, record in records.items():
        tensor = tensors.get(name)
        if tensor is not None and record.size and tensor.untyped_storage().nbytes() == record.size:
            count = record.size // tensor.element_size()
            flat = torch.frombuffer(mapping, dtype=tensor.dtype, offset=record.offset, count=count)
            tensor.data = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Program(torch.nn.Module):
    """Takes each input by position or by name. torch's module takes it only as the export's example did."""

    def __init__(self, exported: Any) -> None:
        super().__init__()
        self.program = exported.module()
        self.training = False
        self.forward = _forward(self.program, exported)

    def train(self, mode: bool = True) -> "Program":
        """The mode was fixed at export, and torch's module raises if asked to change it."""
        return self


def _forward(program: Any, exported: Any) -> Callable[..., Any]:
    with using_private("torch", "torch.utils._pytree and ExportedProgram.call_spec"):
        from torch.utils._pytree import tree_leaves, tree_unflatten

        structure = exported.call_spec.in_spec
        positional, named = tree_unflatten([None] * structure.num_leaves, structure)
    names = list(signature(program.forward).parameters)
    inputs = Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])
    placeholders = [node for node in exported.graph.nodes if node.op == "placeholder"]
    examples = [
        (node.name, node.meta.get("val")) for node in placeholders[::-1][: structure.num_leaves][::-1]
    ]

    def forward(*args: Any, **kwargs: Any) -> Any:
        try:
            given = inputs.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise BadRequest(f"The model's inputs are {', '.join(names)}: {error}.") from None
        args, kwargs = tuple(given.values())[: len(positional)], {name: given[name] for name in named}
        values = tree_leaves((args, kwargs))
        if len(values) != len(examples):
            raise BadRequest(f"The model takes {len(examples)} values, not {len(values)}.")
        if not any(isinstance(arg, Mapping) for arg in given.values()):  # whose keys may come in any order
            for (name, example), value in zip(examples, values, strict=True):
                _check_form(name, example, value)
        try:
            return program(*args, **kwargs)
        except (AssertionError, RuntimeError, ValueError) as error:
            if str(error).startswith(_INPUT_ERRORS):
                raise BadRequest(f"The model was not exported for this input. {str(error)[:500]}") from error
            raise

    forward.__signature__ = inputs  # type: ignore[attr-defined]
    saved = {**dict(zip(names, positional, strict=False)), **named}
    lists = {name: "List[Tensor]" for name, value in saved.items() if isinstance(value, list | tuple)}
    forward.input_types = lists  # type: ignore[attr-defined]
    return forward


def _check_form(name: str, example: Any, value: Any) -> None:
    """torch's guards check sizes, but neither the dtype nor the number of dimensions."""
    if isinstance(example, torch.Tensor) and _form(value) != _form(example):
        raise BadRequest(f"The model was exported for `{name}` as {_form(example)}, not {_form(value)}.")


def _form(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return f"a {type(value).__name__}"
    return f"a {value.dim()}-D {str(value.dtype).removeprefix('torch.')} tensor"
