"""Runs warm-up samples, and probes which inputs a module accepts."""

import logging
import mimetypes
from collections.abc import Callable
from typing import Any

import torch

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.sidecar import read_sidecar
from loadbay.model import BadRequest, Miscount, Model, Request
from loadbay.models.backends.weights import float_types
from loadbay.models.tasks.forward import refuse_meta
from loadbay.models.tasks.task import Task

logger = logging.getLogger(__name__)

# Relative to the largest value. Float32 kernels differ by about 1e-6 between batch sizes.
_TOLERANCE = 2e-5
# Kernels of a coarser type differ by a few steps of that type.
_ROUNDING_STEPS = 4


def has_default_step(model: Model, step: str) -> bool:
    """Whether the model's class leaves this step to the task."""
    return getattr(getattr(model, step), "__func__", None) is getattr(Model, step)


def sample_file(spec: ModelSpec) -> Request | None:
    """The request that `warmup: FILE` names."""
    if not isinstance(spec.warmup, str):
        return None
    path = spec.folder / spec.warmup
    # A fresh table, since the shared one takes in the host's own mime.types.
    media_type = mimetypes.MimeTypes().types_map[True].get(path.suffix.lower(), "application/octet-stream")
    return Request(read_sidecar(path, spec.where("warmup")), {"content-type": media_type})


def run_sample(spec: ModelSpec, run: Callable[[], Any]) -> None:
    """Run a warm-up sample. If the model refuses it, the config is at fault."""
    try:
        refuse_meta(run())
    except BadRequest as error:
        message = f"The warm-up sample was refused. {error}"
        hint = "Make `warmup`, or the task's keys, describe an input that the model takes."
        raise LoadError(
            Failure(Kind.CONFIG_INVALID, message, stage="warmup", hint=hint, where=spec.where("warmup"))
        ) from error
    except Miscount as error:
        hint = "Return a list, such as `[self.module(one) for one in inputs]`."
        raise LoadError(
            Failure(Kind.CONFIG_INVALID, str(error), stage="warmup", hint=hint, where=spec.where("class"))
        ) from error


def verify_model(task: Task, model: Model, from_file: Request | None, built_in: Request) -> bool:
    """Run the user's sample, or else the task's own. False if the model's class lets neither run."""
    if from_file or has_default_step(model, "preprocess"):
        run_sample(task.spec, lambda: model.predict([from_file or built_in]))
        return True
    if not callable(model.module) or not has_default_step(model, "inference"):
        return False
    # The class may feed its module differently from the task, so a refusal proves nothing.
    finish = task.postprocess if has_default_step(model, "postprocess") else refuse_meta
    return probe_passes(lambda: finish(task.inference(model.module, [task.preprocess(built_in)])[0]))


def probe_passes(probe: Callable[[], Any]) -> bool:
    """Whether `probe` neither raises nor returns False."""
    try:
        return probe() is not False
    except LoadError:
        raise
    except Exception as error:
        logger.debug("A warm-up probe failed: %r", error)
        return False


def batching_agrees(run: Callable[[list[Any]], list[torch.Tensor]], inputs: list[Any], module: Any) -> bool:
    """Whether `run`, which calls `module`, gives each input the same output in a batch as alone."""

    def probe() -> bool:
        alone = [run([one])[0] for one in inputs]
        allowed = _allowed_gaps(alone, _rounding_step(module, alone[0]))
        return all(
            found.shape == wanted.shape and _gap(found, wanted) <= most
            for count in (2, len(inputs))  # A trace that fixed its batch size still passes at that one.
            for found, wanted, most in zip(run(inputs[:count]), alone, allowed, strict=False)
        )

    return probe_passes(probe)


def _rounding_step(module: Any, output: torch.Tensor) -> float:
    """The epsilon of the coarsest type in use. cuDNN convolves float32 as TF32, with float16's digits."""
    types = [*float_types(module), output.dtype, torch.float16 if output.is_cuda else torch.float32]
    return max(torch.finfo(one).eps for one in types if one.is_floating_point)


def _allowed_gaps(outputs: list[torch.Tensor], step: float) -> list[float]:
    """How far each output may differ in a batch. Rounding counts only up to a part of the outputs' spread."""
    spread = max(_gap(one, outputs[0]) for one in outputs)
    largest = [float(one.abs().max()) for one in outputs]
    return [max(_TOLERANCE * size, min(_ROUNDING_STEPS * step * size, spread / 4)) for size in largest]


def _gap(one: torch.Tensor, other: torch.Tensor) -> float:
    return float((one.double() - other.double()).abs().max())
