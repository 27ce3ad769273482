"""Translates TorchServe's keys, by the rules of its frontend."""

from collections.abc import Iterator, Mapping

from loadbay.config.deployment import Deployment, Workers
from loadbay.config.document import Document
from loadbay.config.timeouts import Timeouts
from loadbay.failures import Failure, Kind
from loadbay.frontends.torchserve.keys import FRONTEND_KEYS
from loadbay.host.gpus import frontend_gpu_count
from loadbay.host.processors import cpu_count
from loadbay.host.properties import json_section, server_number

JVM_BYTES = 172 << 20
"""The proportional set size of TorchServe 0.12's idle frontend."""

_DEFAULT_TIMEOUT = 120


def deployment_of(document: Document, properties: Mapping[str, str]) -> Deployment:
    """`properties` are the server's config.properties."""
    return Deployment(
        workers=_workers(document, properties),
        batch_size=document.top_level("batchSize", 1),
        response_timeout=document.top_level("responseTimeout", _DEFAULT_TIMEOUT),
        device_type=document.top_level("deviceType", "").lower(),
        gpu_ids=tuple(document.top_level("deviceIds", [])),
        gpus_per_worker=_gpus_per_worker(document),
        sets_threads="OMP_NUMBER_THREADS" in document.top_level("torchrun", {}),
        rank_failures=tuple(_rank_failures(document)),
        frontend_bytes=JVM_BYTES,
        keys=tuple(FRONTEND_KEYS),
    )


def uses_torchrun(document: Document) -> bool:
    return _parallel_type(document) in ("tp", "pp", "pptp")


def batch_limit(document: Document) -> int | None:
    """`batchSize`, if it is set. Otherwise the management API may have set one that a worker cannot see."""
    return max(0, document.top_level("batchSize", 0)) or None


def derive_timeouts(properties: Mapping[str, str], document: Document, name: str, version: str) -> Timeouts:
    """As `ModelManager.createModel` does. Those given to the management API never reach the worker."""
    restored = json_section(properties.get("model_snapshot"), "models", name, version)
    listed = json_section(properties.get("models"), name, version) or {}

    def seconds(key: str, server_key: str) -> int:
        if restored is not None:
            return _positive(restored.get(key)) or _DEFAULT_TIMEOUT
        if isinstance(document.data, dict) and not document.refused:
            return _positive(document.top_level(key, 0)) or _DEFAULT_TIMEOUT
        return _positive(listed.get(key)) or server_number(properties, server_key, _DEFAULT_TIMEOUT)

    return Timeouts(
        seconds("responseTimeout", "default_response_timeout"),
        seconds("startupTimeout", "default_startup_timeout"),
    )


def _workers(document: Document, properties: Mapping[str, str]) -> Workers:
    least, ranks = document.top_level("minWorkers", -1), _ranks(document)
    if least != -1 and document.top_level("maxWorkers", 0) >= max(1, least):
        return Workers(max(1, least), ranks, "minWorkers")
    if default := server_number(properties, "default_workers_per_model", 0):
        return Workers(default, ranks, "default_workers_per_model")
    gpus = frontend_gpu_count()
    reason = f"TorchServe's default of one per {'GPU' if gpus else 'CPU'}"
    return Workers(gpus or cpu_count(), ranks, reason, is_guess=True)


def _parallel_type(document: Document) -> str:
    return str(document.top_level("parallelType", "")).lower()


def _asked_ranks(document: Document) -> int:
    per_node = document.top_level("torchrun", {}).get("nproc-per-node")
    return max(1, per_node if type(per_node) is int else document.top_level("parallelLevel", 1))


def _ranks(document: Document) -> int:
    return _asked_ranks(document) if uses_torchrun(document) else 1


def _gpus_per_worker(document: Document) -> int:
    if _parallel_type(document) == "custom":
        return max(0, int(document.top_level("parallelLevel", 0)))
    return _ranks(document) if _ranks(document) > 1 else 0


def _rank_failures(document: Document) -> Iterator[Failure]:
    kind, torchrun = _parallel_type(document), document.top_level("torchrun", {})
    hint = "Set `parallelType: tp`."
    if kind in ("pp", "pptp", "custom"):
        message = f"DeepSpeed splits each layer, for which `parallelType` must be tp, not {kind}."
        yield Failure(Kind.PARALLELISM, message, hint=hint, where=document.where("parallelType"))
    elif kind != "tp" and _asked_ranks(document) > 1:
        message = f"Without `parallelType`, TorchServe starts one process, not {_asked_ranks(document)}."
        where = document.where("torchrun", "nproc-per-node") if torchrun else document.where("parallelLevel")
        yield Failure(Kind.PARALLELISM, message, hint=hint, where=where)
    if kind == "tp" and torchrun.get("nnodes", 1) != 1:
        message, where = "A model's ranks must all be on one host.", document.where("torchrun", "nnodes")
        yield Failure(Kind.PARALLELISM, message, hint="Remove `nnodes`.", where=where)


def _positive(value: object) -> int:
    return int(str(value)) if str(value).isdecimal() else 0
