"""A model that runs in a child process, so that its crash or its hang costs it alone."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from loadbay.engine.crash.crash_report import child_death, timed_out
from loadbay.engine.isolation import model_process
from loadbay.engine.isolation.proxies import RemoteEngine, RemoteModel, use
from loadbay.engine.lifecycle.load_sequence import load_model, runs_singly
from loadbay.engine.lifecycle.replicas import OnStage, Replicas, load_replicas
from loadbay.engine.runtime.batch import run_batch
from loadbay.engine.runtime.bursts import burst
from loadbay.engine.runtime.cuda_context import cuda_context_failure
from loadbay.engine.runtime.placement import CPU, spread
from loadbay.failures import Failure, LoadError, Stage
from loadbay.failures.request_errors import InferenceFailure, ModelCrashed, NeverRan
from loadbay.host.mappings import move_to_copy
from loadbay.host.processes.channel import Unread
from loadbay.host.processes.process import Process
from loadbay.host.telemetry.progress import on_progress
from loadbay.model import BadRequest, Model
from loadbay.models.backends.registry import backend_for
from loadbay.models.tasks import task_class

if TYPE_CHECKING:
    from loadbay.api.job import Outcome
    from loadbay.config import Settings
    from loadbay.engine.lifecycle.loader import LoadRequest
    from loadbay.engine.runtime.batch import Deliver, SendPart
    from loadbay.host.processes.launcher import Launch
    from loadbay.model import Request
    from loadbay.models.backends.base import ModuleHost
    from loadbay.models.tasks.text_generation import TextGeneration

log = logging.getLogger("loadbay")

T = TypeVar("T")


class Isolated:
    """One replica's process. Its subclasses differ in how much of the model runs there."""

    model: Model
    generator: TextGeneration | None = None
    bytes: int
    holds: Mapping[torch.device, int]
    warnings: Sequence[Failure]
    _facts: dict[str, Any]

    def __init__(self, request: LoadRequest, device: torch.device) -> None:
        self.spec, self.device, self._on_fault = request.spec, device, request.on_fault
        self.peers: Mapping[str, Model] = request.peers()
        self._process = Process(self.spec.name)
        self.callbacks = self._process.callbacks
        self._stage: Stage = "load"
        self.pid = 0
        self.takes_one_at_a_time = runs_singly(self.spec) and not self.spec.class_

    def facts(self) -> dict[str, Any]:
        return self._facts

    def move_to_copy(self, path: str) -> None:
        self._process.call(move_to_copy, path)

    def stack(self) -> str:
        return self._process.stack()

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._process.close()

    def load(self, launch: Launch, on_stage: OnStage, deadline: float) -> None:
        def enter(stage: Stage) -> None:
            self._stage = stage
            on_stage(stage)

        self._process.deadline = deadline
        try:
            self._process.start(launch)
            self.pid = self._process.pid
            self._load(enter)
        except (EOFError, ModelCrashed):
            raise LoadError(self._death()) from None
        except TimeoutError:
            log.error("loadbay: %s timed out here:\n%s", self.spec.name, self.stack())
            raise LoadError(replace(timed_out(self.spec.load_timeout), stage=self._stage)) from None
        self._stage, self._process.deadline = "inference", None
        self._process.on_exit = lambda: self._on_fault(self, self._death())

    def run_batch(
        self, requests: Sequence[Request], deliver: Deliver, send_part: SendPart, threads: int
    ) -> float:
        """Gives the CPU time that the process took."""
        before = self._process.cpu_seconds
        try:
            outcomes = self._run_batch(requests, send_part, threads)
        except ModelCrashed as error:
            outcomes = dict.fromkeys(range(len(requests)), error)
        if any(isinstance(outcome, InferenceFailure | BadRequest) for outcome in outcomes.values()):
            self._check_cuda()
        with burst:
            for index, outcome in outcomes.items():
                deliver(index, outcome)
        return self._process.cpu_seconds - before

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run a function in the process. Raises `ModelCrashed` if that dies."""
        try:
            return self._process.call(function, *arguments)
        except EOFError as error:
            failure = self._death()
            self._on_fault(self, failure)
            crash = NeverRan if isinstance(error, Unread) else ModelCrashed
            raise crash(f"{self.spec.name}: {failure.message}", [failure]) from None

    def _load(self, on_stage: OnStage) -> None:
        raise NotImplementedError

    def _run_batch(
        self, requests: Sequence[Request], send_part: SendPart, threads: int
    ) -> dict[int, Outcome]:
        raise NotImplementedError

    def _check_cuda(self) -> None:
        if self.device.type == "cuda" and (failure := self.call(cuda_context_failure)):
            self._on_fault(self, failure)

    def _death(self) -> Failure:
        return replace(child_death(*self._process.ending(), self._stage), model=self.spec.name)


class _WholeModel(Isolated):
    """Its class, its task and its module all run in the process."""

    def __init__(self, request: LoadRequest, device: torch.device, settings: Settings, threads: int) -> None:
        super().__init__(request, device)
        self._may_tune, self._settings, self._threads = request.may_tune, settings, threads
        self.model = RemoteModel(self._use, device)

    def _load(self, on_stage: OnStage) -> None:
        spec, peers, backend = self.spec, self.peers, backend_for(self.spec)
        self.callbacks["stage"] = on_stage
        self.callbacks["progress"] = on_progress.get(lambda _: None)
        self.callbacks["peer"] = lambda name, *arguments: use(peers[name], *arguments)
        registration = (backend.name, f"{type(backend).__module__}:{type(backend).__qualname__}")
        self.call(model_process.set_up_torch, self._settings, spec, registration, self._threads)
        devices = {spec.name: self.device} | {name: peer.device for name, peer in peers.items()}
        tune_until = self._process.deadline if self._may_tune else None
        summary = self.call(model_process.load, spec, devices, tune_until)
        self.bytes, self.holds, self._facts, self.warnings, generates = summary
        if generates:
            self._generate_from_here()

    def _generate_from_here(self) -> None:
        """A language model's tokenizer and scheduler stay in the worker, and only its engine is isolated."""
        model = Model()
        model.module, model.device = RemoteEngine(self.model.module), CPU
        model._loadbay_steps = task = task_class(self.spec)(self.spec, CPU)
        task.adapt_to(model.module)
        task.warm_up(model)
        self.model, self.generator = model, cast("TextGeneration", task)

    def _run_batch(
        self, requests: Sequence[Request], send_part: SendPart, threads: int
    ) -> dict[int, Outcome]:
        self.callbacks["part"] = send_part
        try:
            return self.call(model_process.run_batch, requests, threads)
        finally:
            self.callbacks.pop("part", None)

    def _use(self, *arguments: Any) -> Any:
        try:
            return self.call(model_process.use, *arguments)
        except (BadRequest, ModelCrashed, TimeoutError):
            raise
        except Exception:
            self._check_cuda()
            raise


class _ModuleAlone(Isolated):
    """Only its module runs in the process, so the process needs almost nothing of loadbay."""

    def __init__(self, request: LoadRequest, device: torch.device, host: ModuleHost, threads: int) -> None:
        super().__init__(request, device)
        self._load_module = partial(host.load, self, device, threads)

    def _load(self, on_stage: OnStage) -> None:
        self._loaded = loaded = load_model(self.spec, CPU, {}, on_stage, load_module=self._load_module)
        self.model, self.generator, self.warnings = loaded.model, loaded.generator, loaded.warnings
        self.bytes, self.holds = loaded.bytes, loaded.holds
        self._facts = loaded.facts() | {"device": loaded.backend.device_name(self.spec, self.device)}

    def _run_batch(
        self, requests: Sequence[Request], send_part: SendPart, threads: int
    ) -> dict[int, Outcome]:
        outcomes: dict[int, Outcome] = {}
        run_batch(self._loaded, requests, outcomes.__setitem__, send_part)
        return outcomes


@dataclass(frozen=True)
class Isolation:
    """Loads models into processes that start as the worker did, whatever its models have changed since."""

    settings: Settings
    launch: Launch

    def __call__(self, request: LoadRequest, on_stage: OnStage, deadline: float) -> Replicas:
        spec, backend, count = request.spec, backend_for(request.spec), len(request.devices)
        all_threads = torch.get_num_threads()
        held = ExitStack()
        host = held.enter_context(backend.module_host(spec, self.launch, deadline))
        libraries = list(backend.requires) if backend.will_load(spec) else []
        launch = replace(self.launch, modules=[model_process.__name__], libraries=libraries)

        def load_one(number: int, on_stage: OnStage, deadline: float) -> Isolated:
            devices = request.devices if number < count else spread(spec, request.devices[0], number + 1)
            device, threads = devices[number], max(1, all_threads // len(devices))
            isolated: Isolated
            if host:
                isolated = _ModuleAlone(request, device, host, threads)
            else:
                isolated = _WholeModel(request, device, self.settings, threads)
            with ExitStack() as on_failure:
                on_failure.callback(isolated.close)
                isolated.load(host.launch if host else launch, on_stage, deadline)
                on_failure.pop_all()
            return isolated

        return load_replicas(count, load_one, on_stage, deadline, held)
