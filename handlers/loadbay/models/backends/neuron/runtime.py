"""Chooses and imports the Neuron package, and places loads on the worker's cores."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib import import_module
from importlib.util import find_spec
from itertools import count
from types import ModuleType
from typing import Any

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError
from loadbay.host.neuron import inventory
from loadbay.models.backends.neuron.compiled import INF1, NEURONX, compiled_for_neuron
from loadbay.models.backends.neuron.cores import core_index, reserve, worker_cores

# The packages' placement is one setting for the whole process, and a load that timed out may be inside it.
_placing = threading.Lock()
_thread = threading.local()
_turns = count()


def package_of(family: str) -> str:
    return INF1 if family == "inf1" else NEURONX


def package_for(spec: ModelSpec) -> str:
    """The package that traced the file, or else the one for this host's chips, or else the installed one."""
    if (compiled := compiled_for_neuron(spec.file)) and compiled.package:
        return compiled.package
    if family := inventory().family:
        return package_of(family)
    return INF1 if find_spec(INF1) and not find_spec(NEURONX) else NEURONX


@contextmanager
def placed(spec: ModelSpec) -> Iterator[None]:
    """Makes `torch.jit.load` read Neuron files, and put them on this model's core. It may be nested."""
    if getattr(_thread, "inside", False):
        yield
        return
    if spec.wanted_device != "none":
        reserve(spec.document)
    package = import_module(package_for(spec))
    with _placing:
        _thread.core = _core_for(spec)
        _thread.inside = True
        try:
            with _on_core(package, spec, _thread.core):
                yield
        finally:
            _thread.inside = False


def move_weights(module: Any) -> None:
    """Move separated weights to the core, or every call would copy them. Call this inside `placed`."""
    if _thread.core is None:
        return
    for trace in module.modules():  # A file may wrap several.
        if {"weights", "states"} <= dict(trace.named_children()).keys():
            import_module(NEURONX).move_trace_to_device(trace, _thread.core)


def _core_for(spec: ModelSpec) -> int | None:
    """Separated weights must go to their program's core, so the runtime cannot be left to choose it."""
    compiled = compiled_for_neuron(spec.file)
    if spec.wanted_device == "auto" and compiled and compiled.separates_weights:
        return next(_turns) % (worker_cores(spec.document).count or inventory().cores or 1)
    return core_index(spec.wanted_device)


def _on_core(package: ModuleType, spec: ModelSpec, core: int | None) -> AbstractContextManager[Any]:
    if core is None:
        return nullcontext()  # The runtime takes the least used core.
    for name in (package.__name__, f"{package.__name__}.experimental"):
        with suppress(ImportError):
            if context := getattr(import_module(name), "neuron_cores_context", None):
                return context(start_nc=core)  # type: ignore[no-any-return]
    message = f"This {package.__name__} is too old to place a model on a core."
    hint = "Upgrade it, or set `device: auto`."
    raise LoadError(Failure(Kind.VERSION_MISMATCH, message, hint=hint, where=spec.device_where))
