"""Existing TorchServe archives and handlers, run as they are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loadbay.failures import Failure
from loadbay.models.backends.base import Backend, Estimate, ModuleHost

if TYPE_CHECKING:
    import torch

    from loadbay.config import ModelSpec
    from loadbay.host.processes.launcher import Launch

_NOT_FOR_HANDLERS = {
    "class_": "A model has a `class` or a handler, not both. A class can call a handler through `uses`.",
    "optimize": "`optimize` cannot reach a model that a handler loads itself. Remove it.",
    "dtype": "`dtype` cannot reach a model that a handler loads itself. Remove it.",
}


class Handler(Backend):
    tasks = ("handler",)
    checks_headers_only = False

    def matches(self, spec: ModelSpec) -> bool:
        return True

    def implied_task(self, path: Path) -> str | None:
        from loadbay.models.backends.handler.folder import is_archive

        with suppress(OSError):  # `path: .` names loadbay's own archive, once it has been packed.
            if b"import loadbay" in (path / "multi_handler.py").read_bytes():
                return None
        return "handler" if is_archive(path) else None

    def copies_files(self, spec: ModelSpec) -> bool:
        from loadbay.models.backends.handler.folder import is_packed

        return is_packed(spec) and not spec.handler_files

    def config_problems(self, spec: ModelSpec) -> Iterator[tuple[str, str]]:
        yield from ((key.rstrip("_"), text) for key, text in _NOT_FOR_HANDLERS.items() if getattr(spec, key))

    def check(self, spec: ModelSpec) -> Iterator[Failure]:
        from loadbay.models.backends.handler.checks import check_entry

        return (_located(failure, spec) for failure in check_entry(spec))

    def default_replicas(self, spec: ModelSpec) -> int:
        from loadbay.config.schema import MOST_REPLICAS
        from loadbay.models.backends.handler.folder import describe_entry

        return min(max(1, describe_entry(spec).workers), MOST_REPLICAS)

    def estimate(self, spec: ModelSpec) -> Estimate:
        """A handler is taken to read all its files into memory."""
        from loadbay.models.backends.handler.folder import describe_entry

        return Estimate(describe_entry(spec).size)

    def load(self, spec: ModelSpec, device: torch.device) -> Any:
        from loadbay.models.backends.handler.in_worker import InWorker

        return InWorker(spec, device)

    @contextmanager
    def module_host(self, spec: ModelSpec, launch: Launch, deadline: float) -> Iterator[ModuleHost]:
        from loadbay.host.private_folder import private_folder
        from loadbay.models.backends.handler.own_process import HandlerHost
        from loadbay.models.backends.handler.service import Unpacked

        with private_folder() as folder:
            yield HandlerHost(Unpacked(spec, folder), launch, deadline)

    def measure(self, module: Any, device: torch.device) -> Counter[torch.device]:
        return Counter(module.weights)

    def facts(self, module: Any) -> dict[str, Any]:
        described, delay = module.files.described, module.files.spec.task_keys.get("max_batch_delay")
        return {
            "batch_size": module.batch_size,
            **({} if delay is None else {"max_batch_delay": delay}),
            **({"sequences": module.files.sequences} if module.files.sequences else {}),
            **({"continuous_batching": True} if module.files.is_continuous else {}),
            "archive": described.get("modelName") or module.files.spec.name,
            "version": described.get("modelVersion") or "1.0",
        }

    def close(self, module: Any) -> None:
        module.close()


def _located(failure: Failure, spec: ModelSpec) -> Failure:
    """Move a failure to the entry's line. Its message names the archive, and the place inside it."""
    if failure.model:
        failure = replace(failure, where=None)
    places = [None if spec.handler else spec.path, failure.where]
    inside = ", ".join(place for place in places if place and Path(place).name not in failure.message)
    message = f"{inside}: {failure.message}" if inside else failure.message
    where = spec.where("handler" if spec.handler else "path")
    return replace(failure, message=message, model=spec.name, where=where)
