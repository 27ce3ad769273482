"""Keeps a user's code from changing torch's default dtype or device under the worker's other models."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, wraps
from typing import Any

import torch

from loadbay.failures import Failure, Kind, Stage

_IS_UNCHANGED: dict[str, Callable[[Any], bool]] = {
    "set_default_dtype": lambda dtype: dtype == torch.get_default_dtype(),
    "set_default_device": lambda device: str(device) in ("cpu", "None"),
    "set_default_tensor_type": lambda kind: "torch.FloatTensor" in str(kind),
}

_thread = threading.local()


class NeedsOwnProcess(BaseException):
    """Stops the code that was about to make the change. `except Exception` there does not catch it."""


@dataclass
class _Guard:
    stops: bool
    changes: set[str] = field(default_factory=set)
    failure: Failure | None = None


@contextmanager
def torch_defaults_kept(report: Callable[[Failure], None], stage: Stage, *, stop: bool) -> Iterator[None]:
    """With `stop`, a change raises `NeedsOwnProcess` and is not made. Without, it is undone afterwards."""
    _patch_setters()
    outer, dtype = getattr(_thread, "guard", None), torch.get_default_dtype()
    guard = _thread.guard = _Guard(stop)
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
        raise NeedsOwnProcess  # The code has caught it after all.


def _restore(changes: set[str], dtype: torch.dtype) -> None:
    if "set_default_tensor_type" in changes:
        torch.set_default_tensor_type(torch.FloatTensor)
    torch.set_default_dtype(dtype)
    if hasattr(torch, "set_default_device"):
        torch.set_default_device(None)


@cache
def _patch_setters() -> None:
    for name in _IS_UNCHANGED:
        if hasattr(torch, name):
            setattr(torch, name, _guarded(name, getattr(torch, name)))


def _guarded(name: str, setter: Callable[..., None]) -> Callable[..., None]:
    @wraps(setter)
    def guarded(*args: Any, **kwargs: Any) -> None:
        value = next(iter([*args, *kwargs.values()]), None)
        guard = getattr(_thread, "guard", None)
        if guard and not _IS_UNCHANGED[name](value):
            message = f"It called torch.{name}({value}), which would change other models' answers."
            hint = "Give its tensors a `dtype` and a `device` of their own instead."
            guard.failure = guard.failure or Failure(Kind.CONFIG_INVALID, message, hint=hint)
            if guard.stops:
                raise NeedsOwnProcess
            guard.changes.add(name)
        setter(*args, **kwargs)

    return guarded
