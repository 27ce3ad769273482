"""GGUF files, each run by llama.cpp's server in a process of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar

from loadbay.failures import Failure, Kind, LoadError, diagnose, errors
from loadbay.files.formats.gguf import part_names
from loadbay.files.formats.identify import Format, identify
from loadbay.files.huggingface.hub_file import is_hub_file
from loadbay.models.backends.base import Backend, Estimate, ModuleHost
from loadbay.models.backends.processing import Processing
from loadbay.models.backends.settings import Settings
from loadbay.models.backends.settings.sentence import SentenceSettings

if TYPE_CHECKING:
    from pathlib import Path

    import torch

    from loadbay.config import ModelSpec
    from loadbay.host.processes.launcher import Launch

_OTHER_KEYS = {
    "class_": "A GGUF model cannot have a `class`. A class can call it through `uses`.",
    "dtype": "A GGUF file is served in the types that it was saved in. Remove `dtype`.",
    "optimize": "`optimize` cannot reach llama.cpp. Remove it.",
    "tokenizer": "A GGUF file holds its own tokenizer. Remove `tokenizer`.",
    "checkpoint": "`checkpoint` is DeepSpeed's, and cannot reach llama.cpp. Remove it.",
    "ds_config": "`ds_config` is DeepSpeed's, and cannot reach llama.cpp. Remove it.",
}
_GENERATION_SETTINGS = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("max_new_tokens", "max_length", "stop_strings"),
}


class LlamaCpp(Backend):
    own_tasks: ClassVar[Mapping[str, str]] = {
        "text-generation": "loadbay.models.tasks.llamacpp.generating:LlamaTextGeneration",
        "text-embedding": "loadbay.models.tasks.llamacpp.embedding_and_ranking:LlamaEmbedding",
        "text-ranking": "loadbay.models.tasks.llamacpp.embedding_and_ranking:LlamaRanking",
    }
    tasks = tuple(own_tasks)
    needs_process = True
    requires: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ["xllamacpp", "gguf", "transformers"], "loadbay[gguf]"
    )
    checks_tokenizer = True
    applies_dtype = True
    checks_headers_only = False
    memory_hint = "lower `max_length` and `cache_tokens`, or use a file with fewer bits"

    def matches(self, spec: ModelSpec) -> bool:
        if spec.backend:
            return spec.backend == self.name
        return spec.file is not None and not spec.class_ and _is_gguf(spec.file)

    def serves(self, spec: ModelSpec) -> bool:
        """It is never the default for a path that no backend recognises."""
        return super().serves(spec) and self.matches(spec)

    def implied_task(self, path: Path) -> str | None:
        from loadbay.models.backends.llamacpp.model_file import cached_header, task_of

        if not _is_gguf(path):
            return None
        try:
            return task_of(cached_header(path))
        except (OSError, ValueError, ImportError):  # It is yet to be downloaded, or the check will name it.
            return "text-generation"

    def is_remote(self, spec: ModelSpec) -> bool:
        return is_hub_file(spec.folder, spec.path or "")

    def companions(self, spec: ModelSpec) -> list[Path]:
        return [spec.file.with_name(name) for name in part_names(spec.file.name)[1:]] if spec.file else []

    def config_problems(self, spec: ModelSpec) -> Iterator[tuple[str, str]]:
        yield from ((key.rstrip("_"), text) for key, text in _OTHER_KEYS.items() if getattr(spec, key))
        if spec.isolate is False:
            yield "isolate", "llama.cpp always runs in a process of its own. Remove `isolate: false`."
        if spec.pooling == "max":
            yield "pooling", "llama.cpp pools by mean, cls or lasttoken."
        for key, value in spec.generation_config.items():
            if key not in _GENERATION_SETTINGS and value is not None:
                yield "generation_config", f"llama.cpp cannot honour the generation setting `{key[:80]}`."

    def uses_gpus(self, spec: ModelSpec) -> bool:
        return False

    def check_host(self, spec: ModelSpec) -> Iterator[Failure]:
        if spec.wanted_device not in ("auto", "cpu"):
            message = f"A GGUF model runs on CPUs only, and its `device` is {spec.wanted_device}."
            hint = "Give its entry `device: cpu`, or serve the model's Hugging Face folder."
            yield Failure(
                Kind.DEVICE_UNAVAILABLE, message, hint=hint, model=spec.name, where=spec.device_where
            )

    def check(self, spec: ModelSpec) -> Iterator[Failure]:
        from loadbay.models.backends.llamacpp.model_file import describe

        if find_spec("gguf"):  # preflight names what is not installed
            try:
                describe(spec)
            except LoadError as error:
                yield from error.failures

    def estimate(self, spec: ModelSpec) -> Estimate:
        from loadbay.models.backends.llamacpp.model_file import describe

        try:
            file = describe(spec)
        except ImportError as error:
            raise LoadError(*diagnose(error)) from error
        except LoadError as error:
            if errors(error.failures):
                raise
            return Estimate(0)  # it is yet to be downloaded
        return Estimate(file.weight_bytes + file.cache_bytes, cache_bytes=file.cache_bytes)

    @contextmanager
    def module_host(self, spec: ModelSpec, launch: Launch, deadline: float) -> Iterator[ModuleHost]:
        from loadbay.models.backends.llamacpp.host import hosting

        with hosting(spec, launch) as host:
            yield host

    def load(self, spec: ModelSpec, device: torch.device) -> Any:
        raise LoadError(Failure(Kind.CONFIG_INVALID, "llama.cpp runs only in a process of its own."))

    def processing(self, spec: ModelSpec) -> Processing:
        """The tokenizer comes with the module, and the folder's other files are not the model's."""
        settings = Settings(SentenceSettings(normalize=spec.normalize), activation=spec.activation)
        return Processing(settings, is_built_from_settings=True)

    def measure(self, module: Any, device: torch.device) -> Counter[torch.device]:
        return Counter({device: module.file.weight_bytes})

    def facts(self, module: Any) -> dict[str, Any]:
        return dict(module.facts)


def _is_gguf(path: Path) -> bool:
    """Ollama's files have no suffix."""
    with suppress(OSError):
        return path.suffix.lower() == ".gguf" or (not path.suffix and identify(path) is Format.GGUF)
    return False
