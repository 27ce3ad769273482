"""A model's exported graph in ONNX Runtime, and the module that serves it in the original's place."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from loadbay.host.private import private
from loadbay.models.backends.onnx.runtime import open_session
from loadbay.models.tasks.trees import describe, leaves, tensors_in
from loadbay.models.tuning.measures import TOLERANCES, difference
from loadbay.models.tuning.onnx_export import GRAPH_FILE
from loadbay.models.tuning.samples import Call, Sample, run, with_noise

log = logging.getLogger("loadbay")

ONNX_STEPS = ("onnxruntime",)
_MOST_SHAPES = 1 << 14
_LARGEST = 1 << 24  # Up to here, float32 holds each whole number, and products are far from overflow.


class Graph:
    """Takes the arguments that `example` has, and answers in the containers that the original uses."""

    def __init__(self, folder: Path, original: Any, example: Call) -> None:
        self._paths = [path for path, _ in leaves(example)]
        self._unflatten = private("torch", "utils._pytree.tree_unflatten")
        _, self._containers = private("torch", "utils._pytree.tree_flatten")(run(original, example))
        try:
            self._session = open_session(folder / GRAPH_FILE, torch.device("cpu"))
        except Exception as error:  # Its errors have no base class of their own.
            raise RuntimeError(str(error)) from error
        self._used = {one.name for one in self._session.get_inputs()}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Raises `RuntimeError` for an input that it cannot take."""
        given = dict(leaves((args, kwargs)))
        if len(given) != len(self._paths):
            raise RuntimeError("It was exported for other arguments.")
        try:
            arrays = {f"input{place}": given[path].numpy() for place, path in enumerate(self._paths)}
            outputs = self._session.run(None, {name: arrays[name] for name in self._used})
            return self._unflatten(list(map(torch.from_numpy, outputs)), self._containers)
        except Exception as error:
            raise RuntimeError(str(error)) from error


class OnnxModule:
    """Runs the graph on shapes for which it has agreed with the original, and the original on all else.

    An export can fix a size or drop a guard without saying so. So the first call of each shape runs both.
    """

    def __init__(self, graph: Graph, original: Any) -> None:
        self._graph, self._original = graph, original
        self._agrees: dict[tuple[Any, ...], bool] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = (args, kwargs)
        shapes = _shapes(call)
        if shapes and self._agrees.get(shapes):
            with suppress(RuntimeError):  # The original then answers, or refuses in its own words.
                output = self._graph(*args, **kwargs)
                if all(map(_is_finite, tensors_in(output))):
                    return output
        elif shapes and shapes not in self._agrees and len(self._agrees) < _MOST_SHAPES:
            output = run(self._original, call)
            self.compare(Sample(call, output))
            return output
        return self._original(*args, **kwargs)

    def compare(self, sample: Sample) -> bool:
        """Whether the graph agrees on this sample and on noise. If so, it serves calls of these shapes."""
        agrees = False
        with suppress(RuntimeError):
            samples = [sample, *with_noise(self._original, sample)]
            agrees = difference(self._graph, samples) <= TOLERANCES["float32"]
        if not agrees:
            log.info("loadbay: the original, not ONNX Runtime, serves %s", describe(sample.call))
        if shapes := _shapes(sample.call):
            self._agrees[shapes] = agrees
        return agrees


def _shapes(call: Call) -> tuple[Any, ...] | None:
    """None for a call that only the original may answer."""
    given = list(leaves(call))
    if len(tensors_in(call)) != len(given) or not all(_is_ordinary(tensor) for _, tensor in given):
        return None
    return tuple((path, tensor.dtype, tensor.shape) for path, tensor in given)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """ONNX takes a negative id that an embedding refuses, and treats NaN and overflow in other ways."""
    try:
        values = tensor.numpy()
    except (TypeError, RuntimeError):  # bfloat16, sparse, or part of a gradient
        return False
    if not values.size:
        return False
    least = -_LARGEST if values.dtype.kind == "f" else 0
    return bool(least <= values.min() and values.max() <= _LARGEST)


def _is_finite(tensor: torch.Tensor) -> bool:
    return bool(np.isfinite(tensor.numpy()).all())
