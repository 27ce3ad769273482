"""The table of backends, and which of them a model or a failure belongs to."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from loadbay.failures import Failure, LoadError

if TYPE_CHECKING:
    from loadbay.config import ModelSpec
    from loadbay.models.backends.base import Backend

# A file that no backend recognises goes to the first one here that serves the model's task.
_BACKENDS = {
    "torchscript": "loadbay.models.backends.torchscript:TorchScript",
    "export": "loadbay.models.backends.export:Export",
    "onnx": "loadbay.models.backends.onnx:Onnx",
    "neuron": "loadbay.models.backends.neuron:Neuron",
    "handler": "loadbay.models.backends.handler:Handler",
    "transformers": "loadbay.models.backends.transformers:Transformers",
    "llamacpp": "loadbay.models.backends.llamacpp:LlamaCpp",
    # After transformers, which knows the embedders and rankers that are built on a language model.
    "deepspeed": "loadbay.models.backends.deepspeed:DeepSpeed",
}


def register(name: str, import_string: str) -> None:
    """Add a backend, given as `module:Class`. `name` is its value for the `backend` key, in lower case."""
    if _BACKENDS.setdefault(name, import_string) != import_string:
        raise ValueError(f"The backend name `{name}` is taken by {_BACKENDS[name]}.")


def names() -> list[str]:
    return list(_BACKENDS)


def named(name: str) -> Backend:
    return _instance(name, _BACKENDS[name])


def backend_for(spec: ModelSpec) -> Backend:
    """The model's backend. Never raises: a model with a missing file or no `path` has one too."""
    claimants = (backend for backend in _serving(spec) if _says_yes(backend.claims, spec))
    return next(claimants, None) or backend_for_file(spec)


def backend_for_file(spec: ModelSpec) -> Backend:
    """The backend that the config names, or else the one that recognises the file."""
    if spec.backend:
        return named(spec.backend)
    return matching_backend(spec) or _serving(spec)[0]


def matching_backend(spec: ModelSpec) -> Backend | None:
    """The first backend that serves the model's task and recognises its file."""
    return next((backend for backend in _serving(spec) if _says_yes(backend.matches, spec)), None)


def needs_process(spec: ModelSpec) -> bool:
    return any(one.needs_process and _says_yes(one.matches, spec) for one in map(named, _BACKENDS))


def explained(failure: Failure) -> Failure:
    """The failure, with what its runtime's backend knows about the host."""
    backend = _runtime_of(failure)
    return backend.explained(failure) if backend else failure


def is_retried_once(failure: Failure) -> bool:
    """Whether a retryable failure should count as permanent when it happens twice in a row."""
    backend = _runtime_of(failure)
    return backend is not None and backend.is_retried_once(failure)


def host_fault(failure: Failure) -> tuple[str, Failure] | None:
    """For a crash that is the host's fault: the backend to pause, and the failure to report meanwhile."""
    backend = _runtime_of(failure)
    reported = backend.host_fault(failure) if backend else None
    return (backend.name, reported) if backend and reported else None


def _runtime_of(failure: Failure) -> Backend | None:
    """The backend whose runtime failed. A class may use another runtime than its model's backend."""
    name = str(failure.details.get("runtime"))
    return named(name) if name in _BACKENDS else None


def _serving(spec: ModelSpec) -> list[Backend]:
    return [backend for backend in map(named, _BACKENDS) if backend.serves(spec)]


def _says_yes(question: Callable[[ModelSpec], bool], spec: ModelSpec) -> bool:
    try:
        return question(spec)
    except (OSError, ValueError, LoadError):  # The model's check reports a file that cannot be read.
        return False


@cache
def _instance(name: str, import_string: str) -> Backend:
    backend_class: type[Backend] = resolve_name(import_string)
    return backend_class(name)
