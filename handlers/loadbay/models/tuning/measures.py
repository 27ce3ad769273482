"""How far a tuned module is from the original, and how much faster."""

import math
import time
from collections.abc import Sequence
from typing import Any

import torch

from loadbay.models.tasks.trees import leaves
from loadbay.models.tuning.samples import Sample, run

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_MIN_ROUNDS, _MAX_ROUNDS, _ENOUGH_SECONDS = 6, 200, 0.6


def difference(module: Any, samples: Sequence[Sample]) -> float:
    """The largest error in any output, as a fraction of that output's largest value."""
    worst = 0.0
    for sample in samples:
        found, wanted = dict(leaves(run(module, sample.call))), dict(leaves(sample.output))
        if found.keys() != wanted.keys():
            return math.inf
        worst = max([worst, *(_error(found[path], wanted[path]) for path in wanted)])
    return worst


def _error(found: Any, wanted: Any) -> float:
    if isinstance(wanted, float):
        found, wanted = torch.tensor(found), torch.tensor(wanted)
    if not isinstance(wanted, torch.Tensor):
        return 0 if found == wanted else math.inf
    # Contiguity counts too, since a class may call `view` on an output.
    if _layout(found) != _layout(wanted):
        return math.inf
    if not wanted.is_floating_point():
        return 0 if torch.equal(found, wanted) else math.inf
    finite = wanted.isfinite()
    if not torch.allclose(found[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    found, wanted = found[finite], wanted[finite]
    if torch.equal(found, wanted):
        return 0
    error = float((found - wanted).abs().max() / wanted.abs().max())
    return math.inf if math.isnan(error) else error


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.is_contiguous()


def speedup(module: Any, original: Any, sample: Sample) -> float:
    """Compares the fastest of several alternating calls."""
    rounds: list[tuple[float, float]] = []
    enough = time.monotonic() + _ENOUGH_SECONDS
    while len(rounds) < _MIN_ROUNDS or (len(rounds) < _MAX_ROUNDS and time.monotonic() < enough):
        rounds.append((_seconds(original, sample), _seconds(module, sample)))
    before, after = map(min, zip(*rounds, strict=True))
    return float(before / after)


def _seconds(module: Any, sample: Sample) -> float:
    """One call's time. It is this thread's CPU time, so requests and other workers do not disturb it."""
    started = time.thread_time()
    run(module, sample.call)
    return max(time.thread_time() - started, 1e-9)
