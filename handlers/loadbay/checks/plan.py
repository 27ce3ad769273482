"""The memory that an archive will need."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from loadbay.checks.gpu_room import GpuRoom
from loadbay.checks.shortage import no_room_to_start, out_of_memory, over_budget
from loadbay.config import Config, ModelSpec
from loadbay.config.deployment import Workers
from loadbay.failures import Failure, LoadError
from loadbay.files.formats.identify import files_under
from loadbay.host.memory import Room, free_memory
from loadbay.models.backends.base import Estimate
from loadbay.models.backends.devices import on_gpu
from loadbay.models.backends.onnx.runtime import can_export
from loadbay.models.backends.registry import backend_for

__all__ = ["Estimate", "Plan", "estimate", "make_plan"]

# The proportional set size of an idle worker that has imported torch.
WORKER_BYTES = 174 << 20
# What a fork server adds to the worker that it was copied from, and what each of its children adds to that.
FORK_SERVER_BYTES = 32 << 20
PROCESS_BYTES = 16 << 20


@dataclass(frozen=True)
class Row:
    estimate: Estimate
    lazy: bool
    copies: int
    """One for each process that holds it, one if mapped, and none if an earlier model maps the same file."""
    workers: int

    @property
    def process_total(self) -> int:
        return self.estimate.process_bytes * self.workers

    @property
    def total(self) -> int:
        """The weights and cache on the host."""
        return self.estimate.bytes * self.copies if self.estimate.device == "cpu" else 0

    def to_dict(self) -> dict[str, Any]:
        size = self.estimate
        cache = {"cache_bytes": size.cache_bytes} if size.cache_bytes else {}
        process = {"process_bytes": size.process_bytes} if size.process_bytes else {}
        replicas = {"replicas": size.replicas} if size.replicas > 1 else {}
        return (
            {"bytes": size.bytes, "device": size.device, "shared": size.shared} | cache | process | replicas
        )


@dataclass(frozen=True)
class Plan:
    workers: Workers
    models: Mapping[str, Row]
    room: Room
    budget: int | None
    fork_servers: int
    frontend_bytes: int
    failures: tuple[Failure, ...] = ()

    @property
    def processes(self) -> int:
        return self.workers.count * self.workers.ranks

    @property
    def runtime_bytes(self) -> int:
        return self.frontend_bytes + WORKER_BYTES * self.processes + FORK_SERVER_BYTES * self.fork_servers

    @property
    def required_bytes(self) -> int:
        """The host memory for every model, or for as many lazy ones as `memory_budget` allows."""
        rows = self.models.values()
        weights = sum(row.total for row in rows)
        if self.budget:
            caches = sum(row.estimate.cache_bytes * row.copies for row in rows if row.total)
            eager = sum(row.total for row in rows if not row.lazy)
            weights = max(eager, min(weights, self.budget * self.workers.count + caches))
        return self.runtime_bytes + weights + sum(row.process_total for row in rows)

    def to_dict(self) -> dict[str, Any]:
        return {
            "workers": self.workers.count,
            "ranks": self.workers.ranks,
            "required_bytes": self.required_bytes,
            "available_bytes": self.room.free,
            "models": {name: row.to_dict() for name, row in self.models.items()},
        }


def estimate(spec: ModelSpec, device: str | None = None, isolated: bool | None = None) -> Estimate:
    """The memory that a model needs, once it has passed its check. `device` is `cpu` or `cuda`, if known.

    `isolated` says whether it runs in a process of its own. Left out, that follows its entry.
    """
    size = _estimate_weights(spec, device)
    if not (spec.wants_process if isolated is None else isolated):
        return size
    replicas = spec.least_replicas or backend_for(spec).default_replicas(spec)
    own_interpreter = WORKER_BYTES if spec.install_requirements else 0
    return replace(size, replicas=replicas, process_bytes=PROCESS_BYTES * replicas + own_interpreter)


def _estimate_weights(spec: ModelSpec, device: str | None) -> Estimate:
    if spec.file is None:
        return Estimate(0, shared=False)
    backend = backend_for(spec)
    if backend.will_load(spec):
        size = backend.estimate(spec)
        if device == "cuda" or (device is None and on_gpu(spec)):
            return replace(size, shared=False, device="cuda")
        if spec.optimize and backend.tunable and can_export():
            # ONNX Runtime may win, and each worker then holds its copy of the weights beside the original.
            return Estimate(size.bytes * (1 if size.shared else 2), shared=False)
        return replace(size, device="cpu") if size.device == "cuda" else size
    # A class may move what it reads to a GPU, but the files pass through host memory first.
    files = files_under(spec.file) if spec.file.is_dir() else [spec.file]
    return Estimate(sum(file.stat().st_size for file in files if file.exists()), shared=False)


def make_plan(config: Config) -> Plan:
    """Simulates the loads, eager models first. A model that cannot be estimated is left out.

    A lazy model needs room beside the eager ones only, since other lazy ones are evicted for it.
    """
    workers, room, budget = config.deployment.workers, free_memory(), config.settings.memory_budget
    has_processes = any(spec.wants_process for spec in config.specs.values())
    plan = Plan(
        workers, {}, room, budget, workers.count if has_processes else 0, config.deployment.frontend_bytes
    )
    rows, failures = {}, []
    listed: set[object] = set()
    mapped: set[object] = set()
    in_worker, gpus, free = 0, GpuRoom(config, workers.count), room.free - plan.runtime_bytes
    if free < 0 and config.models:
        failures.append(no_room_to_start(plan.runtime_bytes, room, workers, config))
    for spec, wanted in _estimates(sorted(config.specs.values(), key=lambda spec: spec.load == "lazy")):
        key, lazy = wanted.pages or spec.name, spec.load == "lazy"
        copies = 1 if wanted.shared else workers.count * wanted.copies
        rows[spec.name] = row = Row(wanted, lazy, 0 if key in listed else copies, workers.count)
        listed.add(key)
        if wanted.bytes and wanted.device == "cuda":
            for failure in gpus.take(spec, wanted, keep=not lazy):
                failures.append(replace(failure, severity="warning") if lazy else failure)
        adds_weights = wanted.device == "cpu" and key not in mapped
        weights = wanted.weight_bytes if adds_weights else 0
        needed = row.process_total + (wanted.bytes * copies if adds_weights else 0)
        if not needed:
            continue
        if budget and in_worker + weights > budget:
            failure = over_budget(spec, weights, in_worker, config)
            failures.append(replace(failure, severity="warning") if lazy and weights <= budget else failure)
        elif needed > free:
            left = Room(max(0, free), f"{room.place}, after the server and the models before it")
            failure = out_of_memory(spec, needed, left, workers)
            failures.append(replace(failure, severity="warning") if lazy else failure)
        elif not lazy:
            mapped.add(key)
            in_worker, free = in_worker + weights, free - needed
    return replace(plan, models=rows, failures=tuple(failures))


def _estimates(specs: Iterable[ModelSpec]) -> Iterator[tuple[ModelSpec, Estimate]]:
    for spec in specs:
        with suppress(LoadError, OSError):
            if not spec.split and not spec.needs_download:
                yield spec, estimate(spec)
