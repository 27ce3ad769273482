"""Keeps a user's code from changing torch's defaults, or seeding a shared generator, under other models."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, wraps
from importlib import import_module
from typing import Any, NamedTuple

import torch

from loadbay.failures import Failure, Kind, Stage


class _Setter(NamedTuple):
    module: str
    name: str
    changes_nothing: Callable[[Any], bool] = lambda _: False
    hint: str = "Give its tensors a `dtype` and a `device` of their own instead."
    stages: tuple[Stage, ...] = ("load", "inference")


_SEEDS = {
    "torch": ("manual_seed", "set_rng_state"),
    "torch.random": ("manual_seed", "set_rng_state"),
    "torch.cuda": ("manual_seed", "manual_seed_all"),
    "numpy.random": ("seed", "set_state"),
    "random": ("seed", "setstate"),
}
_SETTERS = [
    _Setter("torch", "set_default_dtype", lambda dtype: dtype == torch.get_default_dtype()),
    _Setter("torch", "set_default_device", lambda device: str(device) in ("cpu", "None")),
    _Setter("torch", "set_default_tensor_type", lambda kind: "torch.FloatTensor" in str(kind)),
    _Setter(
        "torch",
        "set_float32_matmul_precision",
        lambda name: name == "highest",
        "Give its entry `isolate: true`.",
    ),
    # A seed in a request is there to fix the answer, and a neighbour's draws would change that.
    *(
        _Setter(module, name, hint="Draw from a generator of its own instead.", stages=("inference",))
        for module, names in _SEEDS.items()
        for name in names
    ),
]

_thread = threading.local()


class NeedsOwnProcess(BaseException):
    """Stops the code that was about to make the change. `except Exception` there does not catch it."""


@dataclass
class _Guard:
    stage: Stage
    stops: bool
    changes: set[str] = field(default_factory=set)
    failure: Failure | None = None


@contextmanager
def torch_defaults_kept(report: Callable[[Failure], None], stage: Stage, *, stop: bool) -> Iterator[None]:
    """With `stop`, a change raises `NeedsOwnProcess` and is not made. Without, it is undone afterwards."""
    _patch_setters()
    outer, dtype = getattr(_thread, "guard", None), torch.get_default_dtype()
    guard = _thread.guard = _Guard(stage, stop)
    try:
        yield
    finally:
        _thread.guard = None
        if guard.changes:
            _restore(guard.changes, dtype)
        _thread.guard = outer
        if guard.failure:
            report(replace(guard.failure, stage=stage))
    if guard.failure and stop:
        raise NeedsOwnProcess  # The user's code has swallowed the first one.


def _restore(changes: set[str], dtype: torch.dtype) -> None:
    if "set_default_tensor_type" in changes:
        torch.set_default_tensor_type(torch.FloatTensor)
    if "set_float32_matmul_precision" in changes:
        torch.set_float32_matmul_precision("highest")
    torch.set_default_dtype(dtype)
    if hasattr(torch, "set_default_device"):
        torch.set_default_device(None)


@cache
def _patch_setters() -> None:
    for setter in _SETTERS:
        module = import_module(setter.module)
        if hasattr(module, setter.name):
            setattr(module, setter.name, _guarded(setter, getattr(module, setter.name)))


def _guarded(setter: _Setter, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        value = next(iter([*args, *kwargs.values()]), None)
        guard = getattr(_thread, "guard", None)
        # torch's own code, such as its compiler, puts back what it changes.
        is_torchs = sys._getframe(1).f_globals.get("__name__", "").startswith("torch._")
        if guard and guard.stage in setter.stages and not is_torchs and not setter.changes_nothing(value):
            message = f"It called {setter.module}.{setter.name}, which all of the worker's models share."
            guard.failure = guard.failure or Failure(Kind.CONFIG_INVALID, message, hint=setter.hint)
            if guard.stops:
                raise NeedsOwnProcess
            guard.changes.add(setter.name)
        return function(*args, **kwargs)

    return guarded
