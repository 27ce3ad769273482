"""What only the loaded module shows: that its task cannot call it."""

from collections.abc import Iterator

import torch

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind
from loadbay.model import Model
from loadbay.models.tasks import Task
from loadbay.models.tasks.signature import missing_forward
from loadbay.models.tasks.warmup import has_default_step


def check_module(model: Model, task: Task) -> Iterator[Failure]:
    spec, module = task.spec, model.module
    is_called = task.calls_forward and module is not None and has_default_step(model, "inference")
    if is_called and (obstacle := missing_forward(module) or task.obstacle(module)):
        yield Failure(
            Kind.CONFIG_INVALID,
            obstacle,
            # A pipeline may call the module in its own way, and needs it loaded.
            severity="warning" if _is_used_by_a_pipeline(spec) else "error",
            stage="load",
            hint=_hint(module),
            where=spec.where("class" if spec.class_ else "path"),
        )


def _hint(module: object) -> str:
    if isinstance(module, dict) and any(isinstance(value, torch.Tensor) for value in module.values()):
        return "This looks like a state_dict. Build the model in `load`, and pass it to `load_state_dict`."
    return "Write a `class` whose `inference` calls the module, or export it with a `forward` that fits."


def _is_used_by_a_pipeline(spec: ModelSpec) -> bool:
    data = spec.document.data
    entries = data.get("models", {}).values() if isinstance(data, dict) else ()
    used = (entry.get("uses") for entry in entries if isinstance(entry, dict))
    return any(spec.name in (names if isinstance(names, list) else [names]) for names in used)
