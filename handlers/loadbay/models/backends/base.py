"""What a backend does. A new one needs `check`, `estimate` and `load`; the rest has defaults."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

from loadbay.failures import Failure, LoadError
from loadbay.models.backends.devices import check_gpu, on_gpu, refuse_neuron_core
from loadbay.models.backends.files import failing_at_load

if TYPE_CHECKING:
    from pathlib import Path

    import torch

    from loadbay.config import ModelSpec
    from loadbay.host.processes.launcher import Launch
    from loadbay.models.backends.processing import Processing

T = TypeVar("T")

_QUICK_COPY_BYTES = 1 << 30


@dataclass(frozen=True)
class Estimate:
    """The memory that a model will take."""

    bytes: int
    shared: bool = False
    """The weights will be mapped, so that every worker uses one copy."""
    file: tuple[int, int] | None = field(default=None, compare=False)
    """The file's device and inode, which show that two models map the same pages."""
    ranks: int = 1
    """How many of a worker's processes each hold `bytes`."""
    cache_bytes: int = 0
    """The part of `bytes` that is a language model's key-value cache."""
    device: str = "cpu"
    replicas: int = 1
    process_bytes: int = 0
    """The host memory of the processes that an isolated model runs in. It is no part of `bytes`."""

    @property
    def copies(self) -> int:
        """How many times one worker, with its ranks and child processes, holds `bytes`."""
        return 1 if self.shared else self.ranks * self.replicas

    @property
    def weight_bytes(self) -> int:
        """What `memory_budget` counts: the weights in all of a worker's processes, without the cache."""
        return (self.bytes - self.cache_bytes) * self.copies

    @property
    def pages(self) -> tuple[int, int] | None:
        """The identity of the mapped file, or None for a private copy."""
        return self.file if self.shared else None


class ModuleProcess(Protocol):
    callbacks: dict[str, Callable[..., Any]]
    """What the process may call with `ask_parent`."""

    def call(self, function: Callable[..., T], *arguments: Any) -> T: ...


class ModuleHost(ABC):
    """Loads one revision's module into each of its processes."""

    launch: Launch

    @abstractmethod
    def load(self, process: ModuleProcess, device: torch.device, threads: int) -> Any:
        """Returns the proxy through which the worker calls the module."""


class Backend(ABC):
    """One instance serves all of a backend's models, from several threads, so it keeps no state.

    Every `loadbay check` imports every backend's module. Import torch and other heavy packages inside
    `load`, and let the methods that run before it read headers only.
    """

    tasks: ClassVar[tuple[str, ...]] = (
        "tensor",
        "image-classification",
        "text-classification",
        "text-embedding",
        "text-ranking",
    )
    """The tasks that can call its modules. If there is only one, naming the backend implies it.

    A task may also name the backend in its own `backends`.
    """
    own_tasks: ClassVar[Mapping[str, str]] = {}
    """By task, a subclass of it as `module:Class`, for a runtime that tokenises or samples by itself."""
    needs_process: ClassVar[bool] = False
    """The models that it `matches` are isolated by default. Every entry is asked, so keep that quick."""
    requires: ClassVar[Mapping[str, str]] = {}
    """The modules that it imports, each with what to `pip install` for it."""
    tunable: ClassVar[bool] = False
    """Tuning may replace its modules."""
    serial_loads: ClassVar[bool] = False
    """Its loads must never overlap on a host."""
    uses_ranks: ClassVar[bool] = False
    """A load needs the worker's other ranks, and takes a GPU for each."""
    checks_tokenizer: ClassVar[bool] = False
    """Its models come with a tokenizer, and `check` covers it, so preflight leaves it alone."""
    applies_dtype: ClassVar[bool] = False
    """It honours or refuses `dtype` itself, and `optimize` too unless it is `tunable`."""
    keeps_training_mode: ClassVar[bool] = False
    """Its files say which layers are in training mode, and `load` honours `training`."""
    runs_remote_code: ClassVar[bool] = False
    """`load` honours `trust_remote_code`."""
    checks_headers_only: ClassVar[bool] = True
    """`check` reads no more of `path` than the headers that torch's and safetensors' files have."""
    memory_hint: ClassVar[str | None] = None
    """The settings that make a model smaller, as a clause for the hint of a shortage."""

    def __init__(self, name: str) -> None:
        self.name = name

    # Which models are its own. `matches` and `claims` may raise `OSError`, which counts as no.

    def serves(self, spec: ModelSpec) -> bool:
        return spec.task in self.tasks or self.name in spec.task_type.backends

    def matches(self, spec: ModelSpec) -> bool:
        """Whether `spec.file` is in its format, so that the config need not name the backend."""
        return False

    def claims(self, spec: ModelSpec) -> bool:
        """Whether the model is its own even if another backend is named, or matches the file."""
        return False

    def implied_task(self, path: Path) -> str | None:
        """The task that the files at `path` call for, if they tell. Never raises."""
        return None

    def is_remote(self, spec: ModelSpec) -> bool:
        """Whether `path` names something that the backend fetches, and not a file."""
        return False

    def will_load(self, spec: ModelSpec) -> bool:
        """Whether `path` is certain to reach `load`. A class may read its file in its own way instead."""
        return not spec.class_

    def companions(self, spec: ModelSpec) -> list[Path]:
        """The files outside `path` that the file at `path` names, to be watched with it. Never raises."""
        return []

    def copies_files(self, spec: ModelSpec) -> bool:
        """Whether a revision has its own copy, from which a replica can load after they have changed."""
        return False

    def source(self, spec: ModelSpec) -> Path | None:
        """The file or folder that a loaded model came from."""
        return spec.file

    # Before the load.

    def config_problems(self, spec: ModelSpec) -> Iterator[tuple[str, str]]:
        """Each key of the entry that it cannot honour, with a message that says why."""
        yield from ()

    def isolation_obstacle(self, spec: ModelSpec) -> str | None:
        """Why the model cannot run in a process of its own, as a clause such as "it is split over ranks"."""
        return None

    def default_replicas(self, spec: ModelSpec) -> int:
        """How many processes an isolated model gets if its entry has no `replicas`."""
        return 1

    def required_gpu(self, spec: ModelSpec) -> int | None:
        """The one GPU on which the model's files can run, if they name one."""
        return None

    def uses_gpus(self, spec: ModelSpec) -> bool:
        """Whether the model may be placed on a GPU. If not, `check_host` should refuse `device: cuda`."""
        return True

    def check_host(self, spec: ModelSpec) -> Iterator[Failure]:
        """Why the model cannot run on its `device` on this host. Its files may be missing."""
        yield from check_gpu(spec)
        with suppress(OSError):
            if spec.wanted_device.startswith("neuron") and self.matches(spec):
                yield refuse_neuron_core(spec)

    @abstractmethod
    def check(self, spec: ModelSpec) -> Iterator[Failure]:
        """What the headers of the model's files, which exist, show to be wrong."""

    @abstractmethod
    def estimate(self, spec: ModelSpec) -> Estimate:
        """The memory that the model will take. Raises `LoadError` or `OSError` if `check` would fail."""

    def features(self, spec: ModelSpec) -> set[str]:
        """For the version rules: what `load` uses for these files, beyond the modules in `requires`."""
        return set()

    def loads_quickly(self, spec: ModelSpec) -> bool:
        """Whether the load is known to hold the GIL only briefly. A user's code may hold it for long."""
        if spec.runs_users_code:
            return False
        try:
            size = self.estimate(spec)
        except (LoadError, OSError):
            return True  # The file has just changed, and the load will stop at its check.
        return size.bytes < _QUICK_COPY_BYTES or (size.shared and not on_gpu(spec))

    # The load, and the loaded module. With a class, `module` is whatever its `load` returned.

    def load_context(self, spec: ModelSpec) -> AbstractContextManager[None]:
        """Goes around the whole load, including a class's own `load`."""
        return nullcontext()

    def module_host(
        self, spec: ModelSpec, launch: Launch, deadline: float
    ) -> AbstractContextManager[ModuleHost | None]:
        """Gives a host if only an isolated model's module runs in its process, and its task in the worker."""
        return nullcontext()

    def processing(self, spec: ModelSpec) -> Processing:
        """What the model's own files say about its inputs and outputs. The task asks, before `load`."""
        from loadbay.models.backends.processing import read_processing

        with failing_at_load():
            return read_processing(spec)

    @abstractmethod
    def load(self, spec: ModelSpec, device: torch.device) -> Any:
        """The module, ready for the task to call."""

    def measure(self, module: Any, device: torch.device) -> Counter[torch.device]:
        """The bytes that the module holds on each device. By default, those of its torch tensors."""
        from loadbay.models.backends.weights import bytes_by_device

        return bytes_by_device(module)

    def facts(self, module: Any) -> dict[str, Any]:
        """Extra fields for the model's report."""
        return {}

    def device_name(self, spec: ModelSpec, device: torch.device) -> str:
        """The model's device, as the report gives it."""
        return "none" if spec.wanted_device == "none" else str(device)

    def close(self, module: Any) -> None:  # noqa: B027 (most backends have nothing to close)
        """Release what garbage collection would not. Called once, after the module's last use."""

    # Failures whose `details["runtime"]` is this backend's name.

    def explained(self, failure: Failure) -> Failure:
        """The failure, with any figures from the host that help to understand it."""
        return failure

    def is_retried_once(self, failure: Failure) -> bool:
        """Whether a retryable failure should count as permanent when it happens twice in a row."""
        return False

    def host_fault(self, failure: Failure) -> Failure | None:
        """If a crash was the host's fault, the failure to report while this backend's loads are paused."""
        return None
