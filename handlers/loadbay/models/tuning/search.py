"""Tries each recipe on a module, and picks the fastest that agrees with it."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from loadbay.config import ModelSpec
from loadbay.models.backends.onnx.runtime import can_export
from loadbay.models.tuning.measures import TOLERANCES, difference, speedup
from loadbay.models.tuning.onnx_export import export
from loadbay.models.tuning.onnx_module import ONNX_STEPS, Graph, OnnxModule
from loadbay.models.tuning.samples import Sample, variations
from loadbay.models.tuning.steps import apply, frozen

log = logging.getLogger("loadbay")

_MIN_SPEEDUP = 1.03
# ONNX Runtime copies the weights into each worker, so it must be this much faster than a recipe.
_PER_WORKER_PENALTY = 1.1
_INSTALL = "With `pip install loadbay[onnx]`, tuning would also try ONNX Runtime."

Recipe = tuple[str, ...]
"""The steps that follow freezing."""


class TuningResult(BaseModel, frozen=True):
    """A model's `tuning` in the report."""

    kept: bool = False
    steps: Recipe | None = None
    dtype: str = "float32"
    speedup: float | None = None
    difference: float | None = None
    tolerance: float | None = None
    reason: str | None = None
    """Why nothing was kept, or why the type that was allowed is not used."""
    untried: str | None = None
    """Why ONNX Runtime was not tried."""
    cached: bool = False


class OutOfTime(Exception):
    """The deadline passed before the search had a result."""


def build(original: Any, recipe: Recipe) -> Any:
    module = frozen(original)
    for step in recipe:
        apply(module, step)
    return module


def search(
    spec: ModelSpec, original: Any, recorded: Sequence[Sample], request: Sample, folder: Path, deadline: float
) -> TuningResult:
    """Candidates are timed on `request`. An exported graph is left in `folder`."""
    samples = [*recorded, *variations(original, min(recorded, key=lambda sample: sample.size))]
    is_script = isinstance(original, torch.jit.ScriptModule)
    narrow = spec.dtype if is_script and spec.dtype != "float32" else None
    supported = narrow if narrow and cpu_supports(narrow) else None
    candidates, untried = [], None
    for recipe in _recipes(original, spec.optimize, supported) if is_script else ():
        if time.monotonic() > deadline:
            raise OutOfTime
        candidates.append(_try_recipe(original, recipe, samples, request))
    if spec.optimize and not can_export():
        untried = _INSTALL
    elif spec.optimize:
        try:
            candidates.append(_try_onnx(spec, original, samples, request, folder, deadline))
        except TimeoutError:
            untried = "The export for ONNX Runtime would outlast `load_timeout`."
    for candidate in candidates:
        log.info("loadbay: tuning %s: %s", spec.name, candidate.model_dump_json(exclude_none=True))
    nothing = TuningResult(reason=None if is_script else "Only ONNX Runtime can tune this kind of model.")
    best = max(candidates, key=_score, default=nothing).model_copy(update={"untried": untried})
    if not narrow or best.dtype == narrow:
        return best
    if tried := [candidate for candidate in candidates if candidate.dtype == narrow]:
        why = max(tried, key=_score).reason or "It is no faster than tuned float32."
    else:
        why = "The model has no layer to narrow." if cpu_supports(narrow) else "This CPU does not have it."
    reason = f"{best.reason or ''} {narrow} is not used. {why}".strip()
    return best.model_copy(update={"reason": reason})


def cpu_supports(dtype: str) -> bool:
    """Whether oneDNN has kernels for it on this CPU. Without them torch emulates it, many times slower."""
    name = {"bfloat16": "_is_mkldnn_bf16_supported", "float16": "_is_mkldnn_fp16_supported"}[dtype]
    return hasattr(torch.ops.mkldnn, name) and bool(getattr(torch.ops.mkldnn, name)())


def _recipes(original: Any, optimize: bool, narrow: str | None) -> Iterator[Recipe]:
    """The recipes in which every step changes something in this module."""
    # Not AOTInductor: it loses to ONNX Runtime on single requests, and needs a compiler and a minute a model.
    wanted: list[Recipe] = [(), ("channels_last",)] if optimize else []
    wanted += [(narrow,), ("channels_last", narrow)] if narrow else []
    for recipe in wanted:
        module = frozen(original)
        try:
            if all(apply(module, step) for step in recipe):
                yield recipe
        except (RuntimeError, AttributeError) as error:
            log.info("loadbay: this torch cannot apply %s: %s", recipe, last_line(error))


def _try_recipe(original: Any, recipe: Recipe, samples: Sequence[Sample], request: Sample) -> TuningResult:
    def prepare() -> tuple[Any, float]:
        module = build(original, recipe)
        return module, difference(module, samples)

    return _judge(("freeze", *recipe), prepare, original, request)


def _try_onnx(
    spec: ModelSpec, original: Any, samples: Sequence[Sample], request: Sample, folder: Path, deadline: float
) -> TuningResult:
    try:
        export(spec, samples, folder, deadline)
        graph = Graph(folder, original, samples[0].call)
    except RuntimeError as error:
        return TuningResult(steps=ONNX_STEPS, reason=f"It cannot be exported: {last_line(error)}")
    return _judge(
        ONNX_STEPS, lambda: (OnnxModule(graph, original), difference(graph, samples)), original, request
    )


def _judge(
    steps: Recipe, prepare: Callable[[], tuple[Any, float]], original: Any, request: Sample
) -> TuningResult:
    """`prepare` gives the candidate, and how far its answers are from the original's."""
    dtype = next((step for step in steps if step in TOLERANCES), "float32")
    fields: dict[str, Any] = {"steps": steps, "dtype": dtype, "tolerance": TOLERANCES[dtype]}
    try:
        module, error = prepare()
        fields["difference"] = float(f"{error:.2g}") if math.isfinite(error) else None
        if error > TOLERANCES[dtype]:
            return TuningResult(**fields, reason="Its answers differ from the original's.")
        gain = round(speedup(module, original, request), 2)
    except (RuntimeError, torch.jit.Error) as fault:
        reason = f"It fails on an input that the original takes: {last_line(fault)}"
        return TuningResult(**fields, reason=reason)
    if gain < _MIN_SPEEDUP:
        return TuningResult(**fields, speedup=gain, reason="It is no faster than the original.")
    return TuningResult(**fields, speedup=gain, kept=True)


def _score(candidate: TuningResult) -> tuple[bool, float]:
    penalty = _PER_WORKER_PENALTY if candidate.steps == ONNX_STEPS else 1
    return candidate.kept, (candidate.speedup or 0) / penalty


def last_line(error: Exception) -> str:
    """TorchScript puts its traceback, with the model's source, before the reason."""
    return str(error).strip().rpartition("\n")[2][:300]
