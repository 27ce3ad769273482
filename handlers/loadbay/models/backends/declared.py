"""The base of a module whose file declares its inputs and outputs, which a task then need not guess."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class StringInput:
    """An input that takes a NumPy array of `str` objects."""

    shape: tuple[int, ...]
    dtype: str = "string"


class DeclaredModule:
    """It takes its inputs by position or by name, and raises `BadRequest` for any that do not fit."""

    inputs: Mapping[str, torch.Tensor | StringInput]
    """In order, with meta tensors for numbers. A size that may vary is 1. A name may be any text."""
    output_names: Sequence[str]
    """A lone output is returned as it is, and several as a dict."""
    sigmoid_outputs: Collection[str] = ()
    """The outputs that a sigmoid makes, and that are therefore scores."""
