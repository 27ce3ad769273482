"""Hugging Face folders and hub names, other than causal language models.

Each method imports the code that it needs, so that an archive with no such model pays for none of it.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar

from loadbay.config.pipeline_tasks import PIPELINE_TASKS, valid_parameters
from loadbay.config.schema import IMAGE_KEYS
from loadbay.failures import LoadError, diagnose, errors
from loadbay.files.huggingface.hub import hub_name, lacks_task, partial_snapshot
from loadbay.files.huggingface.model_folder import find_folder
from loadbay.models.backends.base import Backend, Estimate
from loadbay.models.backends.files import failing_at_load

if TYPE_CHECKING:
    from pathlib import Path

    import torch

    from loadbay.config import ModelSpec
    from loadbay.failures import Failure
    from loadbay.models.backends.processing import Processing


class Transformers(Backend):
    tasks = (*Backend.tasks, *PIPELINE_TASKS)
    requires: ClassVar[Mapping[str, str]] = {"transformers": "loadbay[hf]"}
    checks_tokenizer = True
    tunable = True
    applies_dtype = True
    runs_remote_code = True
    memory_hint = "use a 16-bit `dtype`"

    def matches(self, spec: ModelSpec) -> bool:
        if name := hub_name(spec):
            # With no task, it is more likely a mistyped path, unless the hub has answered for the name.
            return spec.task != "tensor" or (lacks_task(spec) and partial_snapshot(name) is not None)
        # Such an entry is complete without this backend: its class reads the folder in its own way.
        if spec.class_ and (spec.tokenizer or spec.task in ("tensor", "image-classification")):
            return False
        return spec.file is not None and (spec.file / "config.json").exists()

    def implied_task(self, path: Path) -> str | None:
        if not os.path.isfile(path / "config.json") or not find_spec("transformers"):  # noqa: PTH113 (pathlib may raise)
            return None
        from loadbay.models.backends.transformers.inferred_task import infer_task

        return infer_task(path)

    def is_remote(self, spec: ModelSpec) -> bool:
        return hub_name(spec) is not None

    def will_load(self, spec: ModelSpec) -> bool:
        """The task reads the folder's tokenizer and processors, whatever a class loads."""
        return True

    def source(self, spec: ModelSpec) -> Path:

        return find_folder(spec)

    def config_problems(self, spec: ModelSpec) -> Iterator[tuple[str, str]]:
        if not spec.path:
            yield "task", f"The task {spec.task} needs a `path`: a Hugging Face folder, or a hub name."
        if spec.optimize and spec.task in PIPELINE_TASKS:
            yield "optimize", f"`optimize` cannot tune the pipeline that runs {spec.task}. Remove it."
        if spec.sha256 and hub_name(spec):
            yield "sha256", f"`sha256` is the digest of one file, and {spec.path} is a hub name."
        for key in IMAGE_KEYS:
            if key in spec.model_fields_set and spec.task == "image-classification":
                yield key, f"The model's own image processor prepares its images. Remove `{key}`."
        if spec.task in PIPELINE_TASKS and not spec.class_:
            try:
                valid_parameters(spec.task, spec.options)
            except ValueError as error:
                yield "options", str(error)

    def check(self, spec: ModelSpec) -> Iterator[Failure]:
        from loadbay.models.backends.transformers.model_check import check_model

        if find_spec("transformers"):  # preflight names what is not installed
            yield from check_model(spec)

    def estimate(self, spec: ModelSpec) -> Estimate:
        from loadbay.models.backends.transformers.stored_weights import estimate_weights

        try:
            return estimate_weights(spec, find_folder(spec))
        except ImportError as error:
            raise LoadError(*diagnose(error)) from error
        except LoadError as error:
            if errors(error.failures):
                raise
            return Estimate(0)  # it is yet to be downloaded

    def loads_quickly(self, spec: ModelSpec) -> bool:
        return False

    @contextmanager
    def load_context(self, spec: ModelSpec) -> Iterator[None]:
        """Downloads the model before its task asks for the tokenizer, and checks what has come."""
        from loadbay.models.backends.transformers.folder import download

        with failing_at_load():
            if download(spec) and (failures := errors(self.check(spec))):
                raise LoadError(*failures)
        yield

    def processing(self, spec: ModelSpec) -> Processing:
        from loadbay.models.backends.transformers.processors import read_processing

        with failing_at_load():
            return read_processing(spec, find_folder(spec))

    def load(self, spec: ModelSpec, device: torch.device) -> Any:
        from loadbay.models.backends.transformers.loading import load

        with failing_at_load():
            return load(spec, device)

    def measure(self, module: Any, device: torch.device) -> Counter[torch.device]:
        import torch

        is_pipeline = not isinstance(module, torch.nn.Module) and hasattr(module, "model")
        return super().measure(module.model if is_pipeline else module, device)
