"""The backend for TorchScript files compiled by torch-neuron (inf1) or torch-neuronx (inf2 and trn)."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.file_faults import fault
from loadbay.models.backends.base import Backend, Estimate
from loadbay.models.backends.neuron.compiled import compiled_for_neuron
from loadbay.models.backends.neuron.cores import core_index
from loadbay.models.backends.neuron.host_checks import check_cores, check_package
from loadbay.models.backends.neuron.memory import with_figures
from loadbay.models.backends.neuron.runtime import move_weights, package_for, placed
from loadbay.models.backends.operators import installed_providers, unregistered
from loadbay.models.backends.registry import backend_for_file, named

if TYPE_CHECKING:
    import torch

    from loadbay.config import ModelSpec


class Neuron(Backend):
    serial_loads = True

    def claims(self, spec: ModelSpec) -> bool:
        if spec.class_ and core_index(spec.wanted_device) is not None:
            return True
        # A Neuron file is TorchScript too, but a plain load of it would take every core of the host.
        return spec.backend in (None, "torchscript") and compiled_for_neuron(spec.file) is not None

    def uses_gpus(self, spec: ModelSpec) -> bool:
        return False

    def check_host(self, spec: ModelSpec) -> Iterator[Failure]:
        return check_cores(spec)

    def isolation_obstacle(self, spec: ModelSpec) -> str | None:
        return "NeuronCores belong to one process, and the worker has them"

    def check(self, spec: ModelSpec) -> Iterator[Failure]:
        if compiled := compiled_for_neuron(spec.file):
            yield from check_package(spec)
            yield from unregistered(spec, compiled.operators)
        elif other := self._other_backend(spec):
            yield from other.check(spec)
        else:
            yield from _not_compiled(spec)

    def estimate(self, spec: ModelSpec) -> Estimate:
        """What each worker reads into host memory. The file does not tell what it takes on the device."""
        return Estimate(spec.file.stat().st_size if spec.file else 0)

    def features(self, spec: ModelSpec) -> set[str]:
        if compiled := compiled_for_neuron(spec.file):
            return {"torchscript", package_for(spec), *installed_providers(compiled.operators)}
        other = self._other_backend(spec)
        return other.features(spec) if other else {"torchscript"}

    def load_context(self, spec: ModelSpec) -> AbstractContextManager[None]:
        return placed(spec)

    def load(self, spec: ModelSpec, device: torch.device) -> Any:
        import torch

        if not (compiled := compiled_for_neuron(spec.file)):
            if other := self._other_backend(spec):
                return other.load(spec, device)
            raise LoadError(*_not_compiled(spec))
        with placed(spec):
            for module in installed_providers(compiled.operators):
                import_module(module)
            # No `map_location`: to torch, a Neuron model and its inputs are on the CPU.
            loaded = torch.jit.load(str(spec.file)).eval()
            if compiled.separates_weights:
                move_weights(loaded)
            return loaded

    def device_name(self, spec: ModelSpec, device: torch.device) -> str:
        return spec.wanted_device if spec.wanted_device.startswith("neuron") else "neuron"

    def explained(self, failure: Failure) -> Failure:
        return with_figures(failure)

    def is_retried_once(self, failure: Failure) -> bool:
        """A full device or a hardware fault can look the same as a passing shortage."""
        return failure.details.get("memory") == "unknown" or failure.kind is Kind.TIMEOUT

    def host_fault(self, failure: Failure) -> Failure | None:
        if failure.details.get("cores") != "unavailable":
            return None
        hint = "Free the cores; neuron-ls shows who holds them."
        return replace(failure, kind=Kind.DEVICE_UNAVAILABLE, hint=hint)

    def _other_backend(self, spec: ModelSpec) -> Backend | None:
        """A class that has a NeuronCore for files of its own may still have an ordinary model at `path`."""
        backend = backend_for_file(spec)
        return None if backend is self else backend


def _not_compiled(spec: ModelSpec) -> list[Failure]:
    hint = "Compile it with torch_neuron.trace or torch_neuronx.trace, or remove `backend: neuron`."
    plain = fault(spec, Kind.ARTIFACT_FORMAT, f"{spec.path} calls no Neuron operator.", hint)
    return list(named("torchscript").check(spec)) or [plain]
