"""The steps that make one model ready: its class, its task, its weights, and a warm-up call.

A worker and `loadbay check --load` both run them.
"""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch

from loadbay.config import ModelSpec
from loadbay.config.pipeline_tasks import PIPELINE_TASKS
from loadbay.engine.lifecycle.classes import model_class
from loadbay.engine.lifecycle.eval_mode import put_in_eval_mode
from loadbay.engine.lifecycle.module_checks import check_module
from loadbay.engine.runtime.batch import Deliver, SendPart, run_batch
from loadbay.engine.runtime.placement import pinned
from loadbay.engine.runtime.reclaim import reclaim
from loadbay.failures import Failure, Kind, LoadError, Stage, errors, listed
from loadbay.host.mappings import move_to_copy
from loadbay.host.telemetry.trace import stage
from loadbay.host.thread_count import use_threads
from loadbay.model import Model, Request
from loadbay.models.backends.base import Backend
from loadbay.models.backends.missing_modules import naming_missing_modules
from loadbay.models.backends.registry import backend_for
from loadbay.models.backends.weights import bytes_by_device, meta_tensors, weight_bytes
from loadbay.models.tasks import Task, task_class
from loadbay.models.tasks.warmup import has_default_step

if TYPE_CHECKING:
    from loadbay.models.tasks.text_generation import TextGeneration


class Loaded:
    """A model that is loaded in this process."""

    def __init__(self, model: Model, task: Task, backend: Backend, peers: Mapping[str, Model]) -> None:
        self.model, self.task, self.backend, self.peers = model, task, backend, peers
        self.spec, self.device, self.pid = task.spec, task.device, os.getpid()
        self.takes_one_at_a_time = runs_singly(self.spec) and has_default_step(model, "inference")
        self.bytes, self.holds = _measure(model, backend, self.device, peers)
        self.warnings: Sequence[Failure] = ()
        self._is_verified = False
        self._tuning: Mapping[str, Any] | None = None

    @property
    def generator(self) -> "TextGeneration | None":
        """Its task, if requests may go straight to a language model's scheduler."""
        return cast("TextGeneration", self.task) if self.task.generates else None

    def run_batch(
        self, requests: Sequence[Request], deliver: Deliver, send_part: SendPart, threads: int
    ) -> float:
        use_threads(threads)
        run_batch(self, requests, deliver, send_part)
        return 0

    def move_to_copy(self, path: str) -> None:
        move_to_copy(path)

    def facts(self) -> dict[str, Any]:
        """The model's fields in the report."""
        return {
            "backend": self.backend.name if self._is_loaded_by_backend else "class",
            "device": self.backend.device_name(self.spec, self.device),
            "bytes": self.bytes,
            "warmup": "passed" if self._is_verified else "unverified",
            **({} if self.spec.task_type.runs_users_code else {"signature": self.task.signature()}),
            **({"tuning": self._tuning} if self._tuning else self.backend.facts(self.model.module)),
        }

    def close(self) -> None:
        """A module that it has borrowed from a peer stays open."""
        if not any(self.model.module is peer.module for peer in self.peers.values()):
            self.backend.close(self.model.module)

    @property
    def _is_loaded_by_backend(self) -> bool:
        return bool(self.spec.path or self.spec.handler) and type(self.model).load is Model.load

    def _warm_up(self) -> bool:
        """Answer a sample. False when no sample is known."""
        with torch.inference_mode(), pinned(self.task.device):
            return self.task.warm_up(self.model)

    def make_ready(self, tune_until: float | None) -> None:
        spec = self.task.spec
        narrows = spec.dtype in ("bfloat16", "float16") and not self.backend.applies_dtype
        wants_tuning = narrows or (spec.optimize and (self.backend.tunable or not self.backend.applies_dtype))
        if tune_until is None or not wants_tuning:
            self._is_verified = self._warm_up()
            return
        from loadbay.models.tuning.tuner import warm_up_and_tune  # most workers never need it

        tunable = self.backend.tunable and self._is_loaded_by_backend
        source = self.backend.source(spec) if tunable else None
        self._is_verified, result = warm_up_and_tune(spec, self.model, source, self._warm_up, tune_until)
        self._tuning = result.model_dump(exclude_none=True)
        if result.kept:
            self.bytes = weight_bytes(self.model.module)
        reclaim()


def runs_singly(spec: ModelSpec) -> bool:
    """Whether its task calls the module once for each request of a batch."""
    return spec.task in PIPELINE_TASKS or (spec.task == "tensor" and not spec.batch)


def load_model(
    spec: ModelSpec,
    device: torch.device,
    peers: Mapping[str, Model],
    on_stage: Callable[[Stage], None],
    tune_until: float | None = None,
    load_module: Callable[[], Any] | None = None,
) -> Loaded:
    """`tune_until` is a time of `time.monotonic`. Without it, the model is not tuned.

    `load_module` takes the place of the backend's `load`.
    """
    backend = backend_for(spec)
    load_module = load_module or partial(_load_path, spec, backend, device)
    on_stage("load")
    with stage("load", spec.name), backend.load_context(spec), naming_missing_modules(spec.folder):
        loaded = _assemble(spec, backend, device, peers, load_module)
    with ExitStack() as on_failure:
        on_failure.callback(loaded.close)
        found = list(check_module(loaded.model, loaded.task))
        if failures := errors(found):
            raise LoadError(*failures)
        loaded.task.adapt_to(loaded.model.module)
        on_stage("warmup")
        with stage("warm-up", spec.name):
            loaded.make_ready(tune_until)
        on_failure.pop_all()
    loaded.warnings = tuple(replace(one, model=spec.name) for one in [*found, *loaded.task.warnings()])
    return loaded


def _assemble(
    spec: ModelSpec,
    backend: Backend,
    device: torch.device,
    peers: Mapping[str, Model],
    load_module: Callable[[], Any],
) -> Loaded:
    cls = model_class(spec)
    task = task_class(spec)(spec, device)
    task.has_own_preprocess = cls.preprocess is not Model.preprocess

    # The attributes come before `__init__`, so that a user's constructor can read them.
    model = cls.__new__(cls)
    model.path, model.device, model.options, model.uses = spec.file, device, deepcopy(spec.options), peers
    model._loadbay_steps = task
    model._loadbay_load = load_module
    given = set(vars(model))
    with pinned(device):
        cls.__init__(model)
        module = model.load()
        if module is not None:
            model.module = module
    _refuse_echo(model, spec, kept_nothing=vars(model).keys() == given)
    put_in_eval_mode(model, spec)
    _refuse_meta_tensors([value for value in vars(model).values() if isinstance(value, torch.nn.Module)])
    return Loaded(model, task, backend, peers)


def _measure(
    model: Model, backend: Backend, device: torch.device, peers: Mapping[str, Model]
) -> tuple[int, Mapping[torch.device, int]]:
    """The bytes of its weights in all, and on each device. A module that a peer lent it does not count."""
    borrowed = {id(peer.module) for peer in peers.values()}
    own: Counter[torch.device] = Counter()
    if id(model.module) not in borrowed:
        own = backend.measure(model.module, device)
    others = [value for value in vars(model).values() if id(value) not in {*borrowed, id(model.module)}]
    size = own.total() + sum(weight_bytes(other) for other in others if isinstance(other, torch.nn.Module))
    return size, own + bytes_by_device(others if torch.cuda.is_initialized() else [])


def _load_path(spec: ModelSpec, backend: Backend, device: torch.device) -> Any:
    if not (spec.path or spec.handler):
        return None
    # Preflight leaves a class's file alone, since only now is it known that the backend will read it.
    if spec.class_ and (failures := errors(backend.check(spec))):
        raise LoadError(*failures)
    return backend.load(spec, device)


def _refuse_echo(model: Model, spec: ModelSpec, kept_nothing: bool) -> None:
    """With no module, `inference` returns its inputs. That suits a class whose other steps do the work."""
    if model.module is not None or spec.path is None or not has_default_step(model, "inference"):
        return
    if kept_nothing or (has_default_step(model, "preprocess") and has_default_step(model, "postprocess")):
        message = f"`load` of `{spec.class_}` returned nothing, so each answer would be its own request."
        hint = "End `load` with `return`, and the module. Or give the class an `inference`."
        raise LoadError(Failure(Kind.CONFIG_INVALID, message, hint=hint, where=spec.where("class")))


def _refuse_meta_tensors(modules: list[torch.nn.Module]) -> None:
    if empty := [name for module in modules for name in meta_tensors(module)]:
        raise LoadError(
            Failure(
                Kind.META_TENSOR,
                f"The model loaded, but these are meta tensors, which hold no data: {listed(empty, 5)}.",
                hint="Fill them before saving or serving: `load_state_dict(state, assign=True)`.",
                details={"tensors": len(empty)},
            )
        )
