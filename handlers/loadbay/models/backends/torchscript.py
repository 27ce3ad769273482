"""The backend for files written by `torch.jit.save`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.file_faults import fault, sound_format
from loadbay.files.formats.identify import Format, identify
from loadbay.files.formats.torchscript import Index, read_index
from loadbay.files.formats.training_mode import in_torchscript
from loadbay.files.stamps import identity, until_changed
from loadbay.host.versions import installed, minor_release
from loadbay.models.backends.base import Backend, Estimate
from loadbay.models.backends.devices import asks_for_gpu
from loadbay.models.backends.files import (
    failing_at_load,
    model_file,
    raise_errors,
    reading_headers,
    saved_in_training_mode,
    saved_without_data,
)
from loadbay.models.backends.named_devices import devices_in, only_gpu, refuse_absent_device, warn_of_devices
from loadbay.models.backends.operators import foreign_operators, installed_providers, unregistered

if TYPE_CHECKING:
    import torch

    from loadbay.config import ModelSpec

_EXPORT = "Export the model with torch.jit.trace(model, example).save(path), or load it in your own `class`."
_OTHER_FORMAT = {
    Format.FOLDER: "Point `path` at a TorchScript file, or load the folder in your own `class`.",
    Format.ZIP: "Unpack it, and point `path` at the TorchScript file.",
    Format.EXPORTED: "Remove `backend`, or set it to `export`.",
    Format.CHECKPOINT: f"A state_dict holds weights but no code. {_EXPORT}",
}
# From caffe2/serialize/versions.h. Every torch from 1.12 to the last one known here reads the same formats.
_NEWEST_FORMAT, _LAST_KNOWN_TORCH = 10, (2, 13)


@dataclass(frozen=True)
class _Summary:
    """What checks need of an index: small enough to keep for every model."""

    version: int
    weight_bytes: int
    tensors: int
    meta_tensors: int
    operators: dict[str, str]
    mappable: bool
    training_layers: list[str]
    named_devices: list[str]


class TorchScript(Backend):
    keeps_training_mode = True
    tunable = True

    def matches(self, spec: ModelSpec) -> bool:
        return spec.file is not None and identify(spec.file) is Format.TORCHSCRIPT

    def check(self, spec: ModelSpec) -> Iterator[Failure]:
        try:
            with _reading(spec) as path:
                summary = _summary(path)
        except LoadError as error:
            yield from error.failures
        else:
            yield from _faults(spec, summary)
            yield from warn_of_devices(spec, summary.named_devices)

    def uses_gpus(self, spec: ModelSpec) -> bool:
        return asks_for_gpu(spec) or _named_devices(spec) != ["cpu"]

    def required_gpu(self, spec: ModelSpec) -> int | None:
        return only_gpu(_named_devices(spec))

    def estimate(self, spec: ModelSpec) -> Estimate:
        with _reading(spec) as path:
            summary = _summary(path)
            return Estimate(summary.weight_bytes, summary.mappable, identity(path))

    def features(self, spec: ModelSpec) -> set[str]:
        with _reading(spec) as path:
            return {"torchscript", *installed_providers(_summary(path).operators)}

    def load(self, spec: ModelSpec, device: torch.device) -> Any:
        import torch

        # torch trusts the sizes in a file, so they are checked on the same open file that is mapped.
        with failing_at_load(), _reading(spec) as path, path.open("rb") as file:
            index = read_index(file)
            summary = _summarise(index)
            raise_errors(_faults(spec, summary))
            for module in installed_providers(summary.operators):
                import_module(module)
            mapped = _mapped(file, index, device) if summary.mappable else None
        module = torch.jit.load(str(path), map_location=device) if mapped is None else mapped
        # A class may call another method than `forward`.
        if set(summary.named_devices) - {"cpu"} and not spec.class_:
            refuse_absent_device(spec, module)
        return module if spec.training else module.eval()


def _mapped(file: BinaryIO, index: Index, device: torch.device) -> Any:
    from loadbay.models.backends.mapped import can_map, load_mapped

    with suppress(LoadError):  # This torch has changed the private interfaces that mapping needs.
        return load_mapped(file, index) if can_map(device) else None
    return None


@contextmanager
def _reading(spec: ModelSpec) -> Iterator[Path]:
    """The model's TorchScript file. What is wrong with its headers becomes a `LoadError`."""
    path = model_file(spec, "a TorchScript file")
    with reading_headers(spec, "call torch.jit.load on it"):
        found = sound_format(spec, path, spec.path)
        if found not in (Format.TORCHSCRIPT, Format.OVERSIZED):
            message = f"{spec.path} is {found.value}, not TorchScript."
            raise LoadError(fault(spec, Kind.ARTIFACT_FORMAT, message, _OTHER_FORMAT.get(found, _EXPORT)))
        yield path


def _named_devices(spec: ModelSpec) -> list[str]:
    with suppress(LoadError, OSError), _reading(spec) as path:  # `check` reports a bad file.
        return _summary(path).named_devices
    return []


@until_changed
def _summary(path: Path) -> _Summary:
    with path.open("rb") as file:
        return _summarise(read_index(file))


def _summarise(index: Index) -> _Summary:
    devices = [tensor.device for _, tensor in index.tensors()]
    sources = [code for name, code in index.code.items() if name.endswith(".py")]
    operators = foreign_operators(sources)
    mappable = (
        index.byte_order == sys.byteorder
        and all(record.mappable for record in index.records.values())
        and "neuron" not in operators  # Neuron's runtime supports only torch.jit.load
    )
    return _Summary(
        index.version,
        index.weight_bytes,
        len(devices),
        devices.count("meta"),
        operators,
        mappable,
        in_torchscript(sources),
        devices_in(sources, devices),
    )


def _faults(spec: ModelSpec, summary: _Summary) -> Iterator[Failure]:
    if summary.meta_tensors:
        yield saved_without_data(spec, summary.meta_tensors, summary.tensors)
    yield from saved_in_training_mode(spec, summary.training_layers)
    if summary.version > _NEWEST_FORMAT:
        yield from _too_new(spec, summary.version)
    yield from unregistered(spec, summary.operators)


def _too_new(spec: ModelSpec, version: int) -> Iterator[Failure]:
    release = installed("torch") or ""
    if minor_release(release) <= _LAST_KNOWN_TORCH:
        message = f"{spec.path} has format version {version}; torch {release} reads up to {_NEWEST_FORMAT}."
        hint = "Install the torch that exported it, or export it again with this one."
        yield fault(spec, Kind.VERSION_MISMATCH, message, hint, found=version, supported=_NEWEST_FORMAT)
