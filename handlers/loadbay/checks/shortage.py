"""The ways for a model or its workers not to fit, each with its numbers and its fix."""

from loadbay.config import Config, ModelSpec
from loadbay.config.deployment import Workers
from loadbay.failures import Failure, Kind, human_bytes
from loadbay.host.memory import Room
from loadbay.models.backends.base import Estimate
from loadbay.models.backends.registry import backend_for


def over_budget(spec: ModelSpec, wanted: int, taken: int, config: Config) -> Failure:
    budget = config.settings.memory_budget or 0
    room = Room(max(0, budget - taken), f"in the `memory_budget` of {human_bytes(budget)}")
    mebibytes = -(-(taken + wanted) >> 20)
    hint = f"Raise `memory_budget` to {mebibytes}MiB or more, or move {spec.name} to another archive."
    return _shortage(spec, wanted, room, hint, retryable=False)


def out_of_memory(spec: ModelSpec, wanted: int, room: Room, workers: Workers) -> Failure:
    fixes = _fixes(wanted - room.free, workers)
    if (spec.least_replicas or 1) > 1:
        fixes.append(f"give {spec.name} fewer `replicas`")
    if smaller := backend_for(spec).memory_hint:
        fixes.append(smaller)
    elif spec.load == "eager":
        fixes.append(f"set `load: lazy` on {spec.name} if it is seldom used")
    return _shortage(spec, wanted, room, ", or ".join(fixes) + ".", retryable=True)


def gpu_shortage(spec: ModelSpec, wanted: Estimate, free: int, sharing: int = 1) -> Failure:
    """`sharing` workers would each put the model on a GPU that has `free` bytes."""
    needed = wanted.bytes * sharing
    backend, size = backend_for(spec), f"{human_bytes(needed)} on each GPU"
    if wanted.cache_bytes:
        size += f" ({human_bytes(wanted.cache_bytes * sharing)} of it cache)"
    if sharing > 1:
        first = f"Run fewer workers, since {sharing} share a GPU"
    else:
        first = "Raise `nproc-per-node`" if backend.uses_ranks else f"Free {human_bytes(needed - free)} there"
    second = backend.memory_hint or f"or give {spec.name} another `device`"
    return Failure(
        Kind.DEVICE_MEMORY,
        f"{spec.path} needs {size}, and one has {human_bytes(free)} free.",
        hint=f"{first}, {second}.",
        retryable=True,
        model=spec.name,
        where=spec.where("path"),
        details={"requested_bytes": needed, "free_bytes": free},
    )


def no_room_to_start(wanted: int, room: Room, workers: Workers, config: Config) -> Failure:
    return Failure(
        Kind.HOST_MEMORY,
        f"The server and its workers need {human_bytes(wanted)} before any model loads, "
        f"and {human_bytes(room.free)} is free {room.place}.",
        hint=", or ".join(_fixes(wanted - room.free, workers)) + ".",
        retryable=True,
        where=config.document.where("minWorkers"),
        details={"requested_bytes": wanted, "free_bytes": room.free},
    )


def _fixes(lacking: int, workers: Workers) -> list[str]:
    fixes = [f"Make {human_bytes(lacking)} more memory available"]
    if workers.count > 1 and workers.reason == "minWorkers":
        fixes.append(f"lower minWorkers and maxWorkers from {workers.count} to 1")
    elif workers.count > 1:
        fixes.append(f"set minWorkers and maxWorkers to 1 (without both, {workers.count} workers start)")
    return fixes


def out_of_addresses(spec: ModelSpec, wanted: int, room: Room) -> Failure:
    hint = f"Raise `ulimit -v` by {human_bytes(wanted - room.free)} or more: mapped weights count against it."
    return _shortage(spec, wanted, room, hint, retryable=True)


def _shortage(spec: ModelSpec, wanted: int, room: Room, hint: str, *, retryable: bool) -> Failure:
    return Failure(
        Kind.HOST_MEMORY,
        f"{spec.path or spec.name} needs {human_bytes(wanted)}, "
        f"and {human_bytes(room.free)} is free {room.place}.",
        hint=hint,
        retryable=retryable,
        model=spec.name,
        where=spec.where("path"),
        details={"requested_bytes": wanted, "free_bytes": room.free},
    )
