"""Names for a result's tensors, in the formats that hold a flat set of them."""

from typing import Any

import numpy as np
import torch

from loadbay.models.tasks.trees import leaves


def named_outputs(result: Any) -> dict[str, Any]:
    """`output_0` and so on by position, a dict's own keys, and dots between the levels of nesting."""
    named: dict[str, Any] = {}
    for path, leaf in leaves(result):
        if leaf is None:
            continue
        first, *rest = path or (0,)
        name = ".".join([first if isinstance(first, str) else f"output_{first}", *map(str, rest)])
        if name in named:
            raise ValueError(f"Two of the model's outputs would both be named `{name}`.")
        if isinstance(leaf, np.ndarray) and leaf.dtype == object:  # texts
            named[name] = leaf
        else:
            dtype = torch.float64 if isinstance(leaf, float) else None
            named[name] = torch.as_tensor(leaf, dtype=dtype, device="cpu")
    return named
