"""`optimize: true`: the packed step as a TorchScript trace, which leaves only attention to Python.

On SmolLM2-135M, `torch.compile` of each layer took 105 s, and saved a fifth of what this saves in 3 s.
"""

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch.jit import TracerWarning  # type: ignore[attr-defined]
from torch.nn import functional

from loadbay.models.llm.kv_cache import KeyValueCache
from loadbay.models.llm.packed_attention import Pack
from loadbay.models.llm.packed_runner import PackedRunner, run_model

_TRACED_TOKENS = 5
# They differ from the traced step in their tokens, their lengths and their number of sequences.
_CHECKED_STEPS = ({0: [9, 8, 7, 6, 5, 4, 3], 1: [2]}, {0: [10], 1: [11]}, {1: [12]})

_pack: ContextVar[Pack] = ContextVar("pack")


class Untraceable(Exception):
    """A trace would not give the model's own logits."""


class TracedRunner(PackedRunner):
    def __init__(self, model: Any, device: torch.device) -> None:
        super().__init__(model, device)
        try:
            with torch.inference_mode():
                self._traced = _trace(model, device)
                plain = PackedRunner(model, device)
                for tokens in _CHECKED_STEPS:
                    torch.testing.assert_close(self.step(tokens), plain.step(tokens))
        except (RuntimeError, TypeError, AssertionError) as error:
            raise Untraceable(str(error).strip().partition("\n")[0]) from error
        self.sequences.clear()

    def _forward(self, pack: Pack, *inputs: torch.Tensor) -> torch.Tensor:
        # TorchScript's own optimiser would stall the first steps of each new shape.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            logits: torch.Tensor = _with_pack(pack, self._traced, *inputs)
        return logits


class _Step(torch.nn.Module):
    """What is traced. It stands in for the `Pack`, so that attention is recorded as one operator."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return run_model(self.model, self, *inputs)

    def attend(self, layer: torch.nn.Module, *arguments: Any) -> Any:
        return torch.ops.loadbay.attend(*arguments)


def _trace(model: Any, device: torch.device) -> Any:
    tokens = torch.arange(_TRACED_TOKENS, device=device)
    inputs = (tokens[None] + 1, tokens[None], tokens[-1:].clone())
    pack = Pack([KeyValueCache(_TRACED_TOKENS)], [_TRACED_TOKENS])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TracerWarning)
        traced = _with_pack(pack, lambda: torch.jit.trace(_Step(model).eval(), inputs, check_trace=False))
    # It warns of a branch on a tensor's values or shape, of which a trace keeps only one side.
    # Those in `functional` are checks of arguments, such as an embedding's padding index.
    if warned := [w for w in caught if w.category is TracerWarning and w.filename != functional.__file__]:
        raise Untraceable(f"{warned[0].filename}:{warned[0].lineno} branches on a tensor.")
    return torch.jit.freeze(traced, optimize_numerics=False)


def _with_pack(pack: Pack, function: Callable[..., Any], *arguments: Any) -> Any:
    token = _pack.set(pack)
    try:
        return function(*arguments)
    finally:
        _pack.reset(token)


def _attend(
    query: torch.Tensor, pairs: torch.Tensor, scale: float | None, window: int | None
) -> torch.Tensor:
    pack = _pack.get()
    return pack.attend(len(pack.layers), query, pairs, scale, window)


_library = torch.library.Library("loadbay", "DEF")
_library.define("attend(Tensor query, Tensor pairs, float? scale, int? window) -> Tensor")
_library.impl("attend", _attend, "CompositeExplicitAutograd")
