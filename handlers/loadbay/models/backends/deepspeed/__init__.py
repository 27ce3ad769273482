"""Language models from Hugging Face folders, split over a worker's ranks by DeepSpeed.

Each method imports the code that it needs, so that an archive with no language model pays for none of it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar

from loadbay.failures import Failure, LoadError, diagnose, errors
from loadbay.files.huggingface.hub import hub_name, is_causal_lm
from loadbay.files.huggingface.model_folder import find_folders, local_base_files
from loadbay.files.stamps import stamp
from loadbay.models.backends.base import Backend, Estimate
from loadbay.models.backends.devices import on_gpu, refuse_neuron_core
from loadbay.models.llm.engine import Engine

if TYPE_CHECKING:
    from pathlib import Path

    import torch

    from loadbay.config import ModelSpec


class DeepSpeed(Backend):
    tasks = ("text-generation",)
    requires: ClassVar[Mapping[str, str]] = dict.fromkeys(["deepspeed", "transformers"], "loadbay[llm]")
    uses_ranks = True
    checks_tokenizer = True
    applies_dtype = True
    memory_hint = "lower `max_length` and `cache_tokens`, or use a 16-bit `dtype`"

    def implied_task(self, path: Path) -> str | None:
        if stamp(path / "modules.json"):  # sentence-transformers has made an embedder of it.
            return None
        return "text-generation" if is_causal_lm(path) else None

    def is_remote(self, spec: ModelSpec) -> bool:
        return hub_name(spec) is not None

    def companions(self, spec: ModelSpec) -> list[Path]:
        try:
            return local_base_files(spec)
        except (LoadError, OSError, ValueError):  # The model's check reports it.
            return []

    def will_load(self, spec: ModelSpec) -> bool:
        """The task can run nothing but this backend's engine, so a class has to load that too."""
        return True

    def config_problems(self, spec: ModelSpec) -> Iterator[tuple[str, str]]:
        if spec.optimize and spec.deployment.ranks > 1:
            yield "optimize", "`optimize` traces a language model on one rank only. Remove it."
        if spec.class_ and not spec.path:
            yield "task", f"The task {spec.task} needs a `path`: a Hugging Face folder, or a hub name."
        if spec.wanted_device == "none" and not spec.class_:
            yield "device", "`device: none` leaves a language model's place to a `class`, but there is none."
        if spec.wanted_device.startswith("cuda:") and spec.deployment.ranks > 1:
            yield "device", "Each rank takes a GPU of its own. Set `device: cuda`, and choose by `deviceIds`."

    def check_host(self, spec: ModelSpec) -> Iterator[Failure]:
        """GPUs are left to `check`, which counts one for each rank."""
        if spec.wanted_device.startswith("neuron"):
            yield refuse_neuron_core(spec)

    def isolation_obstacle(self, spec: ModelSpec) -> str | None:
        if spec.deployment.ranks > 1:
            return "it is split over the worker's ranks"
        return "its class's steps must run beside its scheduler, in the worker" if spec.class_ else None

    def check(self, spec: ModelSpec) -> Iterator[Failure]:
        from loadbay.models.backends.deepspeed.model_check import check_model

        if find_spec("transformers"):  # preflight names what is not installed
            yield from check_model(spec).failures

    def estimate(self, spec: ModelSpec) -> Estimate:
        """For the fullest rank. It needs config.json alone, so a plan can be made on another machine."""
        from loadbay.models.backends.deepspeed.ds_config import read_ds_config
        from loadbay.models.backends.deepspeed.model_check import measure
        from loadbay.models.llm.checks.architecture import read_architecture

        try:
            architecture = read_architecture(find_folders(spec).model / "config.json")
        except ImportError as error:
            raise LoadError(*diagnose(error)) from error
        except LoadError as error:
            if errors(error.failures):
                raise
            return Estimate(0)  # it is yet to be downloaded
        sizes = measure(spec, architecture, read_ds_config(spec))
        return Estimate(
            sizes.weight_bytes + sizes.cache_bytes,
            ranks=sizes.ranks,
            cache_bytes=sizes.cache_bytes,
            device="cuda" if on_gpu(spec) else "cpu",
        )

    def features(self, spec: ModelSpec) -> set[str]:
        return {"llm"}

    def loads_quickly(self, spec: ModelSpec) -> bool:
        return False

    def load(self, spec: ModelSpec, device: torch.device) -> Any:
        from loadbay.models.backends.deepspeed.loading import load

        return load(spec, device)

    def measure(self, module: Any, device: torch.device) -> Counter[torch.device]:
        if isinstance(module, Engine):
            return Counter({device: module.weight_bytes})
        return super().measure(module, device)

    def facts(self, module: Any) -> dict[str, Any]:
        return module.facts() if isinstance(module, Engine) else {}

    def close(self, module: Any) -> None:
        if isinstance(module, Engine):
            module.close()
