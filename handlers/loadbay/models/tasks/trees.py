"""Tensors nested in tuples, lists and dicts, as modules take and return them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from loadbay.failures import listed


def leaves(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each value that is not a container, with the keys that lead to it."""
    if isinstance(tree, Mapping | tuple | list):
        for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(branch, (*path, key))
    else:
        yield path, tree


def tensors_in(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(change: Callable[..., Any], tree: Any, *alike: Any) -> Any:
    """`tree` with each tensor changed. `change` also gets its counterparts from the trees `alike`."""
    if isinstance(tree, torch.Tensor):
        return change(tree, *alike)
    if isinstance(tree, Mapping):
        return {key: map_tensors(change, tree[key], *(other[key] for other in alike)) for key in tree}
    if isinstance(tree, tuple | list):
        items = [map_tensors(change, *branches) for branches in zip(tree, *alike, strict=True)]
        return items if isinstance(tree, list) else getattr(tree, "_make", tuple)(items)
    return tree


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(tree: Any) -> str:
    """`float32 [1, 16]`, or `ids: int64 [1, 8], mask: bool [1, 8]`."""
    return listed(
        "".join(f"{key[:80]}: " for key in path if isinstance(key, str))
        + f"{'string' if isinstance(leaf, np.ndarray) else dtype_name(leaf.dtype)} {list(leaf.shape)}"
        for path, leaf in leaves(tree)
        if isinstance(leaf, torch.Tensor) or (isinstance(leaf, np.ndarray) and leaf.dtype == object)
    )
