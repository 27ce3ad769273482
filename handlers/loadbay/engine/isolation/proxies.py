"""A model in another process, as a pipeline or a scheduler sees it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch

from loadbay.engine.runtime.placement import pinned
from loadbay.model import Model, Request
from loadbay.models.llm.engine import Engine

Send = Callable[..., Any]
"""Takes the arguments of `use`, without the model."""

_CALLABLE = "<callable>"


def use(model: Model, path: Sequence[str], arguments: tuple[Sequence[Any], Mapping[str, Any]] | None) -> Any:
    """In the model's own process: call the attribute at `path`, or without `arguments` give its value."""
    value: Any = model
    for name in path:
        value = getattr(value, name)
    if arguments is None:
        return _CALLABLE if callable(value) else value
    with torch.inference_mode(), pinned(model.device):
        return value(*arguments[0], **arguments[1])


class _Attribute:
    """A method or a module, which stays in its process."""

    def __init__(self, send: Send, *path: str) -> None:
        self.__send, self.__path = send, path

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__send(self.__path, (args, kwargs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = self.__send((*self.__path, name), None)
        is_callable = isinstance(value, str) and value == _CALLABLE
        return _Attribute(self.__send, *self.__path, name) if is_callable else value


class RemoteModel(Model):
    """Arguments, results and other attributes are pickled."""

    def __init__(self, send: Send, device: torch.device) -> None:
        vars(self).update(_call=partial(_Attribute, send), device=device, module=_Attribute(send, "module"))

    def preprocess(self, request: Request) -> Any:
        return self._call("preprocess")(request)

    def inference(self, inputs: list[Any]) -> Any:
        return self._call("inference")(inputs)

    def postprocess(self, output: Any) -> Any:
        return self._call("postprocess")(output)

    def predict(self, requests: Iterable[Any]) -> Any:
        return self._call("predict")(list(requests))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._call("__setattr__")(name, value)


class RemoteEngine(Engine):
    def __init__(self, engine: Any) -> None:
        self._remote = cache(partial(getattr, engine))  # Each look-up is a call to the other process.
        for name in Engine.__annotations__:
            setattr(self, name, getattr(engine, name))

    def reserve(self, key: int, capacity: int, source: int | None = None, shared: int = 0) -> None:
        self._remote("reserve")(key, capacity, source, shared)

    def step(self, tokens: Mapping[int, Sequence[int]]) -> Any:
        return self._remote("step")(tokens)

    def free(self, keys: Collection[int]) -> None:
        self._remote("free")(keys)

    def held(self) -> Any:
        return self._remote("held")()

    def facts(self) -> Any:
        return self._remote("facts")()

    def close(self) -> None:
        """The engine ends with its process."""
