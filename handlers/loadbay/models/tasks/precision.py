"""Gives a module that was saved in half, bfloat16 or double precision its input in that type."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from loadbay.model import BadRequest
from loadbay.models.backends.weights import float_types
from loadbay.models.tasks.trees import dtype_name, map_tensors, tensors_in


class Precision:
    """A module may cast its own input, and then needs float32. So float32 is tried first."""

    def __init__(self, module: Any = None) -> None:
        self._dtype = next((one for one in float_types(module) if one != torch.float32), None)
        self._must_cast = False

    def call(self, run: Callable[[Any], Any], given: Any) -> Any:
        """The first call on float32 that succeeds settles whether inputs are cast."""
        dtype = self._dtype
        types = {one.dtype for one in tensors_in(given)} if dtype else set()
        if dtype is None or torch.float32 not in types:
            return run(given)
        settles = dtype not in types
        if not self._must_cast:
            with suppress(BadRequest, RuntimeError, ValueError, torch.jit.Error):
                output = run(map_tensors(torch.clone, given))  # A module may write to its input.
                self._dtype = None if settles else dtype
                return output
        output = run(map_tensors(partial(_cast, dtype), given))
        self._must_cast |= settles
        return output


def _cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype != torch.float32:
        return tensor
    cast = tensor.to(dtype)
    if (cast.isinf() & tensor.isfinite()).any():
        raise BadRequest(f"A value is out of range for the model's {dtype_name(dtype)}.")
    return cast
