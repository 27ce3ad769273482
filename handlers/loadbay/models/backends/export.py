"""The backend for files written by `torch.export.save`, and for packages compiled by AOTInductor."""

from __future__ import annotations

import platform
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.aoti import PackageIndex, read_package
from loadbay.files.formats.exported import NoProgram, ProgramIndex, read_program
from loadbay.files.formats.file_faults import fault, sound_format
from loadbay.files.formats.identify import Format, identify
from loadbay.files.stamps import identity, until_changed
from loadbay.host.processors import cpu_info
from loadbay.host.versions import installed, minor_release
from loadbay.models.backends.base import Backend, Estimate
from loadbay.models.backends.devices import asks_for_gpu, check_gpu, refuse_neuron_core
from loadbay.models.backends.files import (
    failing_at_load,
    model_file,
    raise_errors,
    reading_headers,
    saved_in_training_mode,
    saved_without_data,
)
from loadbay.models.backends.operators import installed_providers, only_foreign, unregistered

if TYPE_CHECKING:
    import torch

    from loadbay.config import ModelSpec

_EXPORT = "Write it with torch.export.save(torch.export.export(model, example), path)."
_FIRST_TORCH = (2, 2)
_CPU_FLAGS = {"AVX2": "avx2", "AVX512": "avx512f", "AVX512_VNNI": "avx512_vnni", "AMX_TILE": "amx_tile"}


class Export(Backend):
    keeps_training_mode = True
    tunable = True

    def matches(self, spec: ModelSpec) -> bool:
        return spec.file is not None and identify(spec.file) is Format.EXPORTED

    def uses_gpus(self, spec: ModelSpec) -> bool:
        return not _is_package(spec)

    def config_problems(self, spec: ModelSpec) -> Iterator[tuple[str, str]]:
        for key in ("optimize", "dtype"):
            if getattr(spec, key) and self.will_load(spec) and _is_package(spec):
                yield key, f"An AOTInductor package is already compiled. Remove `{key}`."

    def check_host(self, spec: ModelSpec) -> Iterator[Failure]:
        yield from check_gpu(spec)
        if spec.wanted_device.startswith("neuron"):  # It runs on the CPU, and configs rely on that.
            yield replace(refuse_neuron_core(spec), severity="warning")

    def check(self, spec: ModelSpec) -> Iterator[Failure]:
        try:
            with _reading(spec) as path:
                index = _index(path)
        except LoadError as error:
            yield from error.failures
        else:
            yield from (
                _package_faults(spec, index) if isinstance(index, PackageIndex) else _faults(spec, index)
            )

    def estimate(self, spec: ModelSpec) -> Estimate:
        with _reading(spec) as path:
            index = _index(path)
            if isinstance(index, PackageIndex):
                return Estimate(index.bytes)
            return Estimate(index.weight_bytes, _mappable(index), identity(path))

    def features(self, spec: ModelSpec) -> set[str]:
        with _reading(spec) as path:
            index = _index(path)
            return set() if isinstance(index, PackageIndex) else set(installed_providers(index.operators))

    def load(self, spec: ModelSpec, device: torch.device) -> Any:
        from loadbay.models.backends.aoti import Package
        from loadbay.models.backends.program import load_program

        with failing_at_load(), _reading(spec) as path, path.open("rb") as file:
            if package := read_package(path):
                raise_errors(_package_faults(spec, package))
                return Package(path, package)
            index = read_program(file)
            raise_errors(_faults(spec, index))
            for module in installed_providers(index.operators):
                import_module(module)
            return load_program(file, index.tensors if _mappable(index) else {}, device)

    def measure(self, module: Any, device: torch.device) -> Counter[torch.device]:
        from loadbay.models.backends.aoti import Package

        if isinstance(module, Package):
            return Counter({device: module.bytes})
        return super().measure(module, device)


@contextmanager
def _reading(spec: ModelSpec) -> Iterator[Path]:
    """The model's file. What is wrong with its headers becomes a `LoadError`."""
    path = model_file(spec, "a .pt2 file")
    try:
        with reading_headers(spec, "call torch.export.load on it"):
            if (found := sound_format(spec, path, spec.path)) not in (Format.EXPORTED, Format.OVERSIZED):
                message = f"{spec.path} is {found.value}, not {Format.EXPORTED.value}."
                hint = "Remove `backend`." if found is Format.TORCHSCRIPT else _EXPORT
                raise LoadError(fault(spec, Kind.ARTIFACT_FORMAT, message, hint))
            yield path
    except NoProgram as error:
        message = f"{spec.path} holds neither an exported graph nor a compiled model named `model`."
        hint = f"{_EXPORT} Or load it in your own `class`."
        raise LoadError(fault(spec, Kind.ARTIFACT_FORMAT, message, hint)) from error


@until_changed
def _index(path: Path) -> ProgramIndex | PackageIndex:
    with path.open("rb") as file:
        return read_package(path) or read_program(file)


def _is_package(spec: ModelSpec) -> bool:
    with suppress(LoadError, OSError), _reading(spec) as path:  # `check` reports a bad file.
        return isinstance(_index(path), PackageIndex)
    return False


def _package_faults(spec: ModelSpec, index: PackageIndex) -> Iterator[Failure]:
    """Check that the package suits this CPU, since an unknown instruction would end the worker."""
    if index.device != "cpu" or asks_for_gpu(spec):
        message = (
            f"{spec.path} is an AOTInductor package for {index.device[:20]}. Those serve on the CPU only."
        )
        hint = "Compile it for the CPU and set `device: cpu`, or load it in your own `class`."
        yield fault(spec, Kind.DEVICE_UNAVAILABLE, message, hint)
    elif index.machine not in (None, platform.machine()) or _lacks(index.instructions):
        message = f"{spec.path} was compiled for {index.machine} {index.instructions}, which this CPU is not."
        yield fault(spec, Kind.DEVICE_UNAVAILABLE, message, "Compile it on a CPU of this host's kind.")


def _lacks(instructions: str) -> bool:
    flags = [_CPU_FLAGS[name] for name in instructions.split() if name in _CPU_FLAGS]
    info = cpu_info()
    return bool(info) and not set(flags) <= set(info.split())


def _mappable(index: ProgramIndex) -> bool:
    return index.all_plain and all(record.mappable for record in index.tensors.values())


def _faults(spec: ModelSpec, index: ProgramIndex) -> Iterator[Failure]:
    if index.meta_tensors:
        yield saved_without_data(spec, index.meta_tensors, index.meta_tensors + len(index.tensors))
    yield from saved_in_training_mode(spec, index.training_layers)
    # torch does not promise to run a program from a later release, whose operators may have changed.
    needed, release = max(index.torch_version or _FIRST_TORCH, _FIRST_TORCH), installed("torch")
    if release and minor_release(release) < needed:
        wanted = ".".join(map(str, needed))
        message = f"{spec.path} is a torch.export program that needs torch {wanted}, and this is {release}."
        hint = f"Install torch {wanted} or later, or save the model again with this torch."
        yield fault(spec, Kind.VERSION_MISMATCH, message, hint, found=release, needed=wanted)
    yield from unregistered(spec, only_foreign(index.operators))
