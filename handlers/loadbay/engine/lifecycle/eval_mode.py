"""Puts the modules that a model keeps in eval mode, unless its entry says `training: true`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError, listed
from loadbay.files.formats.training_mode import in_torchscript
from loadbay.model import Model

_MOST_LEVELS = 4
_MOST_ITEMS = 1000  # A longer container holds data.


def put_in_eval_mode(model: Model, spec: ModelSpec) -> None:
    """Raises `LoadError` for a layer that stays in training mode: a trace's, or one that was set apart."""
    if spec.training:
        return
    layers: list[str] = []
    for name, module in _kept_modules(model, spec):
        if getattr(module, "training", False):
            with suppress(NotImplementedError):  # An exported program has its mode fixed in its graph.
                module.eval()
        if spec.class_:  # The check has read any other model's file.
            layers += _layers_in_training_mode(name, module)
    if layers:
        message = f"Layers are in training mode, so answers vary or depend on the batch: {listed(layers, 3)}."
        hint = "Call `eval()` on them, before any trace is made. If that is meant, set `training: true`."
        raise LoadError(
            Failure(Kind.CONFIG_INVALID, message, stage="load", hint=hint, where=spec.where("class"))
        )


def _kept_modules(model: Model, spec: ModelSpec) -> Iterator[tuple[str, torch.nn.Module]]:
    """The modules reachable from `self` or from the class's globals, except those of its peers."""
    seen = {id(model), id(model.uses), *(id(peer.module) for peer in model.uses.values())}
    pending = [(f"self.{name}", value, 0) for name, value in vars(model).items() if "_loadbay_" not in name]
    if spec.class_:
        holders = [
            *type(model).__mro__[: type(model).__mro__.index(Model)],
            sys.modules[type(model).__module__],
        ]
        pending += [(name, value, 0) for holder in holders for name, value in vars(holder).items()]
    for name, value, level in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), torch.nn.Module):
            yield name, value
        if spec.class_ and level < _MOST_LEVELS:
            pending += [(f"{name}.{key}", item, level + 1) for key, item in _members(value)]


def _members(value: Any) -> list[tuple[Any, Any]]:
    kind = type(value)  # A peer's stand-in gives another `__class__`.
    if issubclass(kind, list | tuple):
        return list(enumerate(value)) if len(value) <= _MOST_ITEMS else []
    if issubclass(kind, dict):
        return list(value.items()) if len(value) <= _MOST_ITEMS else []
    if issubclass(kind, torch.nn.Module):  # `eval` does not reach a layer in a plain list.
        attributes = (pair for layer in value.modules() for pair in vars(layer).items())
        return [(name, item) for name, item in attributes if not name.startswith("_")]
    if kind is FunctionType:
        return list(_closure(value))
    if kind is MethodType:
        return [("__self__", value.__self__)]
    if issubclass(kind, partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if issubclass(kind, type | ModuleType | Model) or kind.__module__.startswith(("loadbay.", "logging")):
        return []
    return list(vars(value).items()) if kind.__dictoffset__ else []


def _closure(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents


def _layers_in_training_mode(name: str, module: torch.nn.Module) -> Iterator[str]:
    for place, layer in module.named_modules(prefix=name):
        if _answers_as_in_training(layer) or _is_traced_in_training(layer):
            yield place


def _answers_as_in_training(layer: Any) -> bool:
    is_dropout = "Dropout" in getattr(layer, "original_name", type(layer).__name__)
    has_mode = getattr(layer, "p", 0) > 0 if is_dropout else getattr(layer, "running_mean", None) is not None
    return has_mode and bool(getattr(layer, "training", False))


def _is_traced_in_training(layer: torch.nn.Module) -> bool:
    with suppress(AttributeError, RuntimeError):  # It has no `forward`.
        return isinstance(layer, torch.jit.ScriptModule) and bool(in_torchscript([layer.code.encode()]))
    return False
