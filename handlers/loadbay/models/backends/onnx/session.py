"""An ONNX Runtime session as a module that takes and returns torch tensors."""

import re
from typing import Any

import numpy as np
import torch

from loadbay.failures import listed
from loadbay.files.formats.onnx import Graph, Value
from loadbay.model import BadRequest
from loadbay.models.backends.declared import DeclaredModule, StringInput
from loadbay.models.backends.onnx.task_fit import NUMBERS

_ABOUT_THE_INPUT = re.compile(
    r"INVALID_ARGUMENT|broadcast|cannot be reshaped|(dimension|shape)s? mismatch|mismatched dimension"
    r"|out of (data )?(bounds|range)|(invalid|incompatible) (input |expand )?(shape|dimension)",
    re.IGNORECASE,
)
# The place in ONNX Runtime's source, and the C++ function's signature.
_SOURCE = re.compile(r"/\S+\.(cc|h|cu):\d+ (.{0,600}?\)( const)?( \[with .*?\])? )?")


class Session(DeclaredModule):
    def __init__(self, session: Any, graph: Graph, device: torch.device, size: int) -> None:
        self.session = session
        """The `onnxruntime.InferenceSession`, for a class to use."""
        self.bytes = size
        self._declared, self._device = {one.name: one for one in graph.inputs}, device
        self.inputs = {name: _described(one) for name, one in self._declared.items()}
        self.output_names = [one.name for one in graph.outputs]
        self.sigmoid_outputs = graph.sigmoid_outputs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outputs = self._run(self._named(args, kwargs))
        return outputs[0] if len(outputs) == 1 else dict(zip(self.output_names, outputs, strict=True))

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = dict(zip(self.inputs, args, strict=False)) | kwargs
        if len(named) < len(args) + len(kwargs):
            raise self._refusal(f"{len(args) + len(kwargs)} values")
        return named

    def _run(self, given: dict[str, Any]) -> list[Any]:
        if given.keys() != self._declared.keys():
            raise self._refusal(listed(name[:80] for name in given))
        feed = {name: self._array(self._declared[name], value) for name, value in given.items()}
        try:
            outputs = self.session.run(self.output_names, feed)
        except Exception as error:  # Its errors have no base class of their own.
            if not _ABOUT_THE_INPUT.search(str(error)):
                raise
            reason = " ".join(_SOURCE.sub("", str(error).rpartition("Status Message: ")[2]).split())
            sent = listed(str(_form(name, array)) for name, array in feed.items())
            raise BadRequest(f"The model rejected {sent}. It said: {reason[:500]}") from error
        return list(map(self._from_numpy, outputs))

    def _array(self, declared: Value, value: Any) -> Any:
        """Anything but a torch tensor or strings comes from a class, and is passed on as it is."""
        if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
            if declared.type != "string" or not _fits(value.shape, declared.shape):
                raise self._refusal(str(Value(declared.name, "string", value.shape)))
            return np.array(list(map(_text, value.flat)), dtype=object).reshape(value.shape)
        if not isinstance(value, torch.Tensor):
            return value
        found = _form(declared.name, value)
        if found.type != declared.type or not _fits(value.shape, declared.shape):
            raise self._refusal(str(found))
        return value.detach().cpu().numpy()

    def _from_numpy(self, output: Any) -> Any:
        if isinstance(output, list):
            return list(map(self._from_numpy, output))
        if not isinstance(output, np.ndarray):  # a map
            return output
        return torch.from_numpy(output).to(self._device) if output.dtype.kind in "biuf" else output.tolist()

    def _refusal(self, sent: str) -> BadRequest:
        return BadRequest(f"The model takes {listed(map(str, self._declared.values()))}, not {sent}.")


def meta_tensor(value: Value) -> torch.Tensor:
    shape = [1, 1] if value.shape is None else [size or 1 for size in value.shape]
    dtype = getattr(torch, value.type) if value.type in NUMBERS else torch.float32
    return torch.empty(shape, dtype=dtype, device="meta")


def _described(value: Value) -> torch.Tensor | StringInput:
    tensor = meta_tensor(value)
    return StringInput(tuple(tensor.shape)) if value.type == "string" else tensor


def _text(value: Any) -> str:
    """ONNX Runtime would take the `repr` of anything else, bytes too."""
    try:
        text = value.decode() if isinstance(value, bytes) else value
        if isinstance(text, str):
            text.encode()
            return str(text)
    except UnicodeError:
        raise BadRequest("A string is not valid Unicode in UTF-8.") from None
    raise BadRequest(f"An input of strings holds a value of type {type(value).__name__}.")


def _form(name: str, value: Any) -> Value:
    dtype = str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
    return Value(name, dtype, getattr(value, "shape", None))


def _fits(shape: tuple[int, ...], declared: tuple[int | None, ...] | None) -> bool:
    if declared is None:
        return True
    return len(shape) == len(declared) and all(
        size in (None, one) for one, size in zip(shape, declared, strict=True)
    )
