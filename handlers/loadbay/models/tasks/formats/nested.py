"""JSON nested lists: one, a list of them for positional inputs, or an object of named ones."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate, chain, pairwise
from math import prod
from typing import Any

import numpy as np
import orjson
import torch

from loadbay.answer import Answer, encode
from loadbay.model import BadRequest, Request
from loadbay.models.tasks.trees import dtype_name, map_tensors, tensors_in

MAX_DIMENSIONS = 32
MAX_TENSORS = 4096
_EXACT_IN_FLOAT32, _EXACT_IN_FLOAT64 = 1 << 24, 1 << 53
_LISTS_PER_WRITE = 20_000


def read(request: Request, sample: Any) -> Any:
    data = request.json()
    if isinstance(data, Mapping):
        if len(data) > MAX_TENSORS:
            raise BadRequest(f"A request holds at most {MAX_TENSORS} tensors, not {len(data)}.")
        return {name: _read_like(value, _part(sample, name)) for name, value in named_inputs(data).items()}
    if isinstance(sample, tuple) or (isinstance(data, tuple) and tensors_in(data)):
        if not isinstance(data, list | tuple) or (isinstance(sample, tuple) and len(data) != len(sample)):
            raise BadRequest(f"This model has {len(sample)} inputs. Send a list of that many nested lists.")
        return tuple(map(_read_like, data, sample if isinstance(sample, tuple) else [None] * len(data)))
    return _read_like(data, _part(sample, None))


def named_inputs(data: Mapping[str, Any]) -> dict[str, Any]:
    """The object's fields, except a `model` that holds text, which names the model to ask."""
    return {name: value for name, value in data.items() if name != "model" or not isinstance(value, str)}


def write(result: Any, request: Request, model: str) -> Answer:
    return encode(map_tensors(to_json, result))


def write_rows(tensor: torch.Tensor, counts: list[int]) -> list[Answer]:
    """An answer for each count, with that many of the tensor's rows."""
    array = _to_array(tensor)
    return [Answer(_write_in_slices(array[start:end])) for start, end in pairwise([0, *accumulate(counts)])]


def to_json(tensor: torch.Tensor) -> Any:
    """The tensor as a NumPy view where possible, since orjson writes that fastest."""
    if not tensor.dim() or not tensor.numel():
        return tensor.tolist()
    array = _to_array(tensor)
    return array if _most_lists(array) <= _LISTS_PER_WRITE else orjson.Fragment(_write_in_slices(array))


def _to_array(tensor: torch.Tensor) -> Any:
    return (tensor.float() if tensor.dtype in (torch.half, torch.bfloat16) else tensor).contiguous().numpy()


def _most_lists(array: Any) -> int:
    return int(prod(array.shape[:-1]) * array.ndim)


def _write_in_slices(array: Any) -> bytes:
    """orjson holds some hundred bytes for each of an array's lists until it has written them all."""
    lists = _most_lists(array)
    if lists <= _LISTS_PER_WRITE:
        return orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)
    if step := len(array) * _LISTS_PER_WRITE // lists:
        parts = [_write_in_slices(array[at : at + step])[1:-1] for at in range(0, len(array), step)]
    else:
        parts = [_write_in_slices(row) for row in array]
    return b"[%b]" % b",".join(parts)


def to_tensor(data: Any, dtype: torch.dtype | None) -> torch.Tensor:
    """Nested lists as a tensor. A value that the type cannot hold is refused, never wrapped or cut.

    Where nothing names a type, it is float32, and an integer that this would round is refused too.
    """
    if isinstance(data, torch.Tensor | np.ndarray):  # from a pipeline's `predict`
        return data if isinstance(data, torch.Tensor) else torch.from_numpy(data)
    shape, values = _flatten(data, {int, float, bool}, "numbers")
    if dtype is None or dtype.is_floating_point:
        return _floats(values, shape, dtype)
    name = dtype_name(dtype)
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if any(value % 1 or not low <= value <= high for value in values):
        raise BadRequest(f"The input is {name}, so its values are whole numbers from {low} to {high}.")
    if any(type(value) is float and abs(value) >= _EXACT_IN_FLOAT64 for value in values):
        raise BadRequest(f"A large value is not exact as {name}. Write it with no point and no exponent.")
    return torch.from_numpy(np.array(values, name)).reshape(shape)


def to_strings(data: Any) -> Any:
    """Nested lists of texts, as a NumPy array of objects."""
    shape, values = _flatten(data.tolist() if isinstance(data, np.ndarray) else data, {str}, "texts")
    return np.array(values, object).reshape(shape)


def _read_like(data: Any, sample: Any) -> Any:
    if isinstance(sample, np.ndarray):
        return to_strings(data)
    return to_tensor(data, sample.dtype if isinstance(sample, torch.Tensor) else None)


def _floats(values: list[Any], shape: list[int], named: torch.dtype | None) -> torch.Tensor:
    dtype = named or torch.float32
    with suppress(OverflowError):
        array = np.array(values, np.float64)
        tensor, largest = torch.from_numpy(array.reshape(shape)).to(dtype), abs(array).max(initial=0)
        # The first test is the cheaper, and the second lets through what rounds down to the largest value.
        if largest <= torch.finfo(dtype).max or tensor.isfinite().all():
            if largest > _EXACT_IN_FLOAT32 and named in (None, torch.float64):
                _refuse_rounded_integers(values, tensor)
            return tensor
    raise BadRequest(f"A value is out of range for {dtype_name(dtype)}.")


def _refuse_rounded_integers(values: list[Any], tensor: torch.Tensor) -> None:
    for value, held in zip(values, tensor.reshape(-1).tolist(), strict=True):
        if type(value) is int and value != held:
            raise BadRequest(
                f"As {dtype_name(tensor.dtype)}, {value} would become {held:.0f}. Name the input's type: "
                "with `dtype` in the model's `warmup`, or by sending .npy or the Open Inference Protocol."
            )


def _flatten(data: Any, wanted: set[type], what: str) -> tuple[list[int], list[Any]]:
    shape: list[int] = []
    values, types = [data], {type(data)}
    while types & {list, tuple}:
        if not types <= {list, tuple} or len(set(map(len, values))) > 1:
            raise BadRequest(f"The lists are ragged: the items at depth {len(shape)} differ in length.")
        if len(shape) == MAX_DIMENSIONS:
            raise BadRequest(f"A tensor has at most {MAX_DIMENSIONS} dimensions.")
        shape.append(len(values[0]))
        values = list(chain.from_iterable(values))
        types = set(map(type, values))
    if not types <= wanted:
        odd = next(value for value in values if type(value) not in wanted)
        found = {str: "text", dict: "an object", type(None): "null"}.get(type(odd), type(odd).__name__)
        raise BadRequest(f"A tensor is a nested list of {what}, but the request holds {found}.")
    return shape, values


def _part(sample: Any, name: str | None) -> Any:
    return sample.get(name, next(iter(sample.values()))) if isinstance(sample, Mapping) else sample
