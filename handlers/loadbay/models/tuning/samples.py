"""The calls that a warm-up makes, and variations on them."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from loadbay.model import BadRequest
from loadbay.models.tasks.trees import describe, map_tensors, tensors_in

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""Positional and named arguments."""


@dataclass(frozen=True)
class Sample:
    """A call, and the original module's answer."""

    call: Call
    output: Any

    @property
    def size(self) -> int:
        return sum(tensor.numel() for tensor in tensors_in(self.call))


class Recorder:
    """Wraps a module during its warm-up, and records one call of each shape."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.recorded: dict[str, Sample] = {}
        self.attributes_read: set[str] = set()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._module)

    def __getattr__(self, name: str) -> Any:
        # A task looks at the module during the warm-up only, but a class may do so at every request.
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("loadbay."):
            self.attributes_read.add(name)
        return getattr(self._module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = _copy((args, kwargs))
        output = self._module(*args, **kwargs)
        self.recorded.setdefault(describe(call), Sample(call, _copy(output)))
        return output


def run(module: Any, call: Call) -> Any:
    args, kwargs = _copy(call)  # A module may write to its input.
    return module(*args, **kwargs)


def variations(module: Any, sample: Sample) -> Iterator[Sample]:
    """The sample with other values, batch size and length, where the original module accepts them."""
    noise = torch.Generator().manual_seed(0)

    def varied(tensor: torch.Tensor, draw: Callable[..., torch.Tensor] = torch.randn) -> torch.Tensor:
        if tensor.numel() and (tensor != tensor.flatten()[0]).any():
            return tensor
        # A sample of all ones exercises little. For integer types, only 0 and 1 are sure to be valid.
        values = draw(tensor.shape, generator=noise)
        return (values if tensor.is_floating_point() else values.abs() > 0.3).to(tensor.dtype)

    changes: list[Callable[[torch.Tensor], torch.Tensor]] = [
        varied,
        lambda tensor: varied(tensor, torch.rand),
        lambda tensor: varied(torch.cat([tensor, tensor.flip(-1)])),
        lambda tensor: varied(torch.cat([tensor, tensor], 1)),
    ]
    seen = tensors_in(sample.call)
    for change in changes:
        with suppress(BadRequest, RuntimeError, IndexError, ValueError, torch.jit.Error):
            call = map_tensors(change, sample.call)
            if not all(map(torch.equal, tensors_in(call), seen)):
                yield Sample(call, _copy(run(module, call)))


def with_noise(module: Any, sample: Sample) -> Iterator[Sample]:
    """The same shapes with other values, if the module takes them. Zeros would hide most differences."""
    noise = torch.Generator().manual_seed(0)

    def other(tensor: torch.Tensor) -> torch.Tensor:
        values = torch.rand(tensor.shape, generator=noise)
        # For integer types, only 0 and 1 are sure to be valid.
        return (values + 0.5 if tensor.is_floating_point() else values > 0.2).to(tensor.dtype)

    with suppress(BadRequest, RuntimeError, IndexError, ValueError, torch.jit.Error):
        call = map_tensors(other, sample.call)
        yield Sample(call, _copy(run(module, call)))


def typical(recorded: Sequence[Sample]) -> Sample:
    """The largest call with the fewest rows: one picture, or one text of a few dozen tokens."""

    def rows(sample: Sample) -> int:
        return max((len(tensor) for tensor in tensors_in(sample.call) if tensor.dim()), default=0)

    return min(recorded, key=lambda sample: (rows(sample), -sample.size))


def _copy(tree: Any) -> Any:
    return map_tensors(torch.clone, tree)
