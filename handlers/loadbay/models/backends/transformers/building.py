"""Keeps what transformers changes while it builds a model to the thread that builds it.

`from_pretrained` sets torch's default dtype, and turns `tie_weights` off, for the whole process. The first
would change the answers of models that are serving. The second would untie a model that another thread loads.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, wraps
from typing import Any

import torch

from loadbay.host.private import private
from loadbay.models.llm.empty_model import DefaultDtype
from loadbay.models.llm.imports import import_transformers, importing

_thread = threading.local()


@contextmanager
def building(*, on_meta: bool = False) -> Iterator[None]:
    """Goes around `from_pretrained`, or with `on_meta` around a model's constructor."""
    with importing:
        _patch()
    with _flag("is_building"):
        if not on_meta:
            yield
            return
        with torch.device("meta"), _flag("ties_later"), _LinspaceOnCpu():
            yield


class _LinspaceOnCpu(torch.overrides.TorchFunctionMode):
    """Many vision models read the values of a `linspace` as they are built."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        on_cpu = {"device": "cpu"} if getattr(func, "__name__", "") == "linspace" else {}
        return func(*args, **{**(kwargs or {}), **on_cpu})


@contextmanager
def _flag(name: str) -> Iterator[None]:
    before = getattr(_thread, name, False)
    setattr(_thread, name, True)
    try:
        yield
    finally:
        setattr(_thread, name, before)


@cache
def _patch() -> None:
    base = import_transformers().PreTrainedModel
    process_dtype = private("transformers", "modeling_utils.local_torch_dtype")
    private("transformers", "initialization.no_tie_weights")
    tie_weights = base.tie_weights

    def thread_dtype(dtype: torch.dtype, *names: Any) -> AbstractContextManager[Any]:
        if not getattr(_thread, "is_building", False):
            return process_dtype(dtype, *names)  # type: ignore[no-any-return]
        return nullcontext() if dtype is torch.float32 else DefaultDtype(dtype)

    @wraps(tie_weights)
    def tie_unless_later(*args: Any, **kwargs: Any) -> Any:
        return None if getattr(_thread, "ties_later", False) else tie_weights(*args, **kwargs)

    private("transformers", "modeling_utils").local_torch_dtype = thread_dtype
    private("transformers", "initialization").no_tie_weights = lambda: _flag("ties_later")
    base.tie_weights = tie_unless_later
