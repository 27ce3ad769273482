"""Warms a model up, then gives it the best module that the cache or a search can find."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from loadbay.config import ModelSpec
from loadbay.failures import human_bytes, listed, traceback_text
from loadbay.host.memory import free_memory
from loadbay.model import Model
from loadbay.models.backends.onnx.runtime import can_export
from loadbay.models.backends.weights import weight_bytes
from loadbay.models.tasks.warmup import sample_file
from loadbay.models.tuning.cache import CacheEntry
from loadbay.models.tuning.measures import TOLERANCES, difference
from loadbay.models.tuning.onnx_module import ONNX_STEPS, Graph, OnnxModule
from loadbay.models.tuning.samples import Recorder, Sample, run, typical
from loadbay.models.tuning.search import OutOfTime, TuningResult, build, last_line, search
from loadbay.models.tuning.steps import method_names

log = logging.getLogger("loadbay")

# Folded, reordered and packed copies of the weights are in memory at once.
_COPIES = 3
# Trying one recipe and caching it takes up to about as long as this many warm-ups.
_WARMUPS_PER_RECIPE = 12


def warm_up_and_tune(
    spec: ModelSpec, model: Model, source: Path | None, warm_up: Callable[[], bool], deadline: float
) -> tuple[bool, TuningResult]:
    """Run `warm_up`, then replace `model.module` with a tuned one if that is faster.

    `source` is the model's file or folder, or None if it may not be tuned.
    Returns what `warm_up` returned, and the result of tuning. Only the warm-up may raise.
    """
    if source is None or model.device.type != "cpu":
        reason = "Only a torch model on the CPU is tuned, and only if no class loads it."
        return warm_up(), TuningResult(reason=reason)
    original, started = model.module, time.monotonic()
    model.module = recorder = Recorder(original)
    try:
        verified = warm_up()
        model.module = requests = Recorder(original)
        if own_request := sample_file(spec):
            with torch.inference_mode():
                model.predict([own_request])
    finally:
        model.module = original
    if not (samples := list(recorder.recorded.values())):
        return verified, TuningResult(reason="The warm-up made no call to compare with. Give it a `warmup`.")
    last_start = deadline - (time.monotonic() - started) * _WARMUPS_PER_RECIPE - 1
    try:
        methods = method_names(original) if isinstance(original, torch.jit.ScriptModule) else []
        if lost := sorted(recorder.attributes_read - {"forward", *methods}):
            return verified, TuningResult(reason=f"Its class reads {listed(lost)}, which tuning would lose.")
        request = typical(list(requests.recorded.values()) or samples)
        with torch.inference_mode():
            model.module, result = _best(spec, source, original, samples, request, last_start)
    except OutOfTime:
        result = TuningResult(reason="Tuning would outlast `load_timeout`.")
    except Exception as error:
        log.warning("loadbay: %s could not be tuned%s", spec.name, traceback_text(error))
        result = TuningResult(reason=f"Tuning failed: {last_line(error)}")
    return verified, result


def _best(
    spec: ModelSpec,
    source: Path,
    original: Any,
    samples: Sequence[Sample],
    request: Sample,
    last_start: float,
) -> tuple[Any, TuningResult]:
    entry = CacheEntry(spec, source, samples)
    result = entry.result()
    if result and not (result.untried and can_export()):
        module = _from_cache(entry, result, original, samples) if result.kept else original
        if module is not None:
            return module, result
    if time.monotonic() > last_start:
        raise OutOfTime
    if (needed := _COPIES * weight_bytes(original)) > free_memory().free:
        return original, TuningResult(reason=f"Tuning needs {human_bytes(needed)} of free memory.")
    with TemporaryDirectory(prefix="loadbay-onnx-") as name:
        folder = Path(name)
        result = search(spec, original, samples, request, folder, last_start)
        if result.kept and result.steps == ONNX_STEPS:
            entry.store(result, graph_folder=folder)
            return _onnx_module(folder, original, samples), result
    if not result.kept:
        entry.store(result)
        return original, result
    built = build(original, (result.steps or ())[1:])
    # The cached file's weights are mapped, so workers share them.
    cached = _from_cache(entry, result, original, samples) if entry.store(result, built) else None
    return _verified(built, result, samples) if cached is None else cached, result


def _from_cache(entry: CacheEntry, result: TuningResult, original: Any, samples: Sequence[Sample]) -> Any:
    try:
        if result.steps == ONNX_STEPS:
            with TemporaryDirectory(prefix="loadbay-onnx-") as name:
                entry.unpack_graph(Path(name))
                return _onnx_module(Path(name), original, samples)
        return _verified(entry.module(), result, samples)
    except Exception as error:
        log.warning("loadbay: a cached module is of no use: %s", last_line(error))
        return None


def _onnx_module(folder: Path, original: Any, samples: Sequence[Sample]) -> OnnxModule:
    module = OnnxModule(Graph(folder, original, samples[0].call), original)
    if not all(map(module.compare, samples)):
        raise ValueError("its answers differ from the original's")
    return module


def _verified(module: Any, result: TuningResult, samples: Sequence[Sample]) -> Any:
    """Compare the module that will serve with the original, after the call that TorchScript profiles."""
    run(module, samples[0].call)
    if difference(module, samples[:2]) > TOLERANCES[result.dtype]:
        raise ValueError("its answers differ from the original's")
    return module
