"""The installed ONNX Runtime: what it can run, and a session with this worker's settings."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.file_faults import fault
from loadbay.host.gpus import has_gpus
from loadbay.models.backends.devices import asks_for_gpu, takes_any_gpu

if TYPE_CHECKING:
    from pathlib import Path

    import torch

    from loadbay.config import ModelSpec
    from loadbay.files.formats.onnx import Graph

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_OWN_DOMAIN = re.compile(r"ai\.onnx(\.(ml|training|preview.*))?|com\.(microsoft|ms\.internal).*")
_OLD_IR, _OLD_OPSET = 7, 13  # which every release reads
_FAR_FUTURE = 100
_FATAL_ONLY = 4  # It raises every other error that it would log.
_GPU_BUILD = "Install onnxruntime-gpu in place of onnxruntime"


def can_export() -> bool:
    """Whether the `onnx` extra is installed, with which tuning tries ONNX Runtime."""
    return all(map(find_spec, ("onnxruntime", "onnx", "onnxscript")))


@cache
def has_cuda() -> bool:
    try:
        return _CUDA in _onnxruntime().get_available_providers()
    except ImportError:  # The model's check reports that.
        return False


def check_provider(spec: ModelSpec) -> Iterator[Failure]:
    is_demanded = asks_for_gpu(spec)
    if (is_demanded or (takes_any_gpu(spec) and has_gpus())) and find_spec("onnxruntime") and not has_cuda():
        outcome = "cannot run on a GPU" if is_demanded else "runs on the CPU"
        yield Failure(
            Kind.DEVICE_UNAVAILABLE,
            f"This ONNX Runtime has no {_CUDA}, so the model {outcome}.",
            severity="error" if is_demanded else "warning",
            hint=f"{_GPU_BUILD}, or set `device: cpu`.",
            model=spec.name,
            where=spec.device_where,
            details={"provider": _CUDA},
        )


def check_support(spec: ModelSpec, graph: Graph) -> Iterator[Failure]:
    for domain, operator in graph.operators.items():
        if not _OWN_DOMAIN.fullmatch(domain):
            message = f"{spec.path} uses {domain[:80]}::{operator[:80]}, which is not part of ONNX Runtime."
            hint = "Export it with standard operators, or register their library in your own `class`."
            yield fault(spec, Kind.DEPENDENCY_MISSING, message, hint, domain=domain, operator=operator)
    if not find_spec("onnxruntime"):
        return
    yield from _check_version(spec, None, graph.ir_version)
    for domain, version in graph.opsets.items():  # The load, too, checks an opset that no node uses.
        if _OWN_DOMAIN.fullmatch(domain):
            yield from _check_version(spec, domain, version)


def _check_version(spec: ModelSpec, domain: str | None, version: int) -> Iterator[Failure]:
    """Check the version of a domain's opset, or of the IR if `domain` is None."""
    newest = _newest_readable(domain, version)
    if 0 < newest < version:
        what = f"opset {version} of {domain}" if domain else f"IR version {version}"
        release = _onnxruntime().__version__
        message = f"{spec.path} has {what}, and ONNX Runtime {release} reads up to {newest}."
        lower = f"opset_version={newest}" if domain else f"model.ir_version = {newest}"
        hint = f"Upgrade onnxruntime, or save the model again with {lower}."
        yield fault(spec, Kind.VERSION_MISMATCH, message, hint, found=version, supported=newest)


def open_session(file: Path | None, device: torch.device) -> Any:
    import torch

    options = _options(torch.get_num_threads())
    on_gpu = device.type == "cuda" and has_cuda()
    providers = [(_CUDA, {"device_id": device.index or 0}), _CPU] if on_gpu else [_CPU]
    session = _onnxruntime().InferenceSession(str(file), options, providers, enable_fallback=False)
    session.disable_fallback()
    if on_gpu and _CUDA not in session.get_providers():
        message = f"ONNX Runtime could not start its {_CUDA}."
        hint = "Install the CUDA and cuDNN releases that onnxruntime-gpu was built for, or set `device: cpu`."
        raise LoadError(Failure(Kind.DEVICE_UNAVAILABLE, message, stage="load", hint=hint))
    return session


def _options(threads: int) -> Any:
    options = _onnxruntime().SessionOptions()
    # By default a session takes every core of the host, and its threads spin while they wait for work.
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # An arena keeps the memory of the model's largest request for good.
    options.enable_cpu_mem_arena = False
    options.log_severity_level = _FATAL_ONLY
    return options


@lru_cache(256)
def _newest_readable(domain: str | None, at_most: int) -> int:
    """ONNX Runtime does not list its versions, so it is given an empty model of each, until it takes one."""
    for version in range(min(at_most, _FAR_FUTURE), 0, -1):
        if domain is None:
            model = _empty_model(version, {"": _OLD_OPSET})
        else:  # It checks ONNX's own domain only under the empty name.
            model = _empty_model(_OLD_IR, {"": _OLD_OPSET, "" if domain == "ai.onnx" else domain: version})
        create, options = _onnxruntime().InferenceSession, _options(threads=1)
        try:
            create(model, options, [_CPU], enable_fallback=False)
        except Exception:  # Its errors have no base class of their own.
            continue
        return at_most if version == _FAR_FUTURE else version
    return 0


def _empty_model(ir_version: int, opsets: dict[str, int]) -> bytes:
    """A ModelProto whose one input is its output. Every number and length is under 128, and takes a byte."""

    def field(number: int, value: int | bytes) -> bytes:
        if isinstance(value, int):
            return bytes([number << 3, value])
        return bytes([number << 3 | 2, len(value), *value])

    floats = field(1, b"x") + field(2, field(1, field(1, 1)))
    graph = field(2, b"empty") + field(11, floats) + field(12, floats)
    imports = (
        field(8, field(1, name.encode()[:100]) + field(2, version)) for name, version in opsets.items()
    )
    return field(1, ir_version) + field(7, graph) + b"".join(imports)


def _onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Its official builds report to Microsoft.
    import onnxruntime

    return onnxruntime
