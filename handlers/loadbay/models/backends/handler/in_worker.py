"""Runs a handler with `isolate: false` in the worker, with its own modules and working folder."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl

from loadbay.config import ModelSpec
from loadbay.host.private_folder import private_folder
from loadbay.models.backends.handler.host import Host, Raised, load_error
from loadbay.models.backends.handler.imports import HandlerImports
from loadbay.models.backends.handler.rows import Message
from loadbay.models.backends.handler.service import HandlerService, Send, Unpacked

_CLONE_FS = 0x200
_libc = ctypes.CDLL(None)


class InWorker(HandlerService):
    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        with ExitStack() as held:
            super().__init__(Unpacked(spec, held.enter_context(private_folder())))
            self._imports = HandlerImports(self.files.folder, spec.folder)
            held.callback(self._imports.modules.clear)
            self._wants_gradients, setup = True, self.files.setup(device)
            with self._entered():
                try:
                    self._host = Host(setup, _Metrics)
                except Exception as error:
                    raise load_error(error, setup) from None
                self._wants_gradients = torch.is_grad_enabled()
            self.weights = self._host.weights()
            self._held = held.pop_all()

    def close(self) -> None:
        # The threads of TorchServe's MicroBatching would keep the model in memory. Its own `shutdown`
        # waits for them, and one may be stuck.
        for group in getattr(self._host.entry_point, "thread_groups", {}).values():
            for thread in group:
                thread.event.set()
        self._held.close()

    def _predict(self, messages: Sequence[Message], send: Send) -> tuple[bytes, Raised | None]:
        with self._entered():
            return self._host.predict(messages, send)

    @contextmanager
    def _entered(self) -> Iterator[None]:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(self._wants_gradients),
            self._imports.entered(),
            _working_in(self.files.folder),
        ):
            yield


@contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    """For this thread, and those that it starts. Where the kernel refuses, the folder stays as it is."""
    if _libc.unshare(_CLONE_FS) != 0:
        yield
        return
    before = os.open(".", os.O_PATH)
    try:
        os.chdir(folder)
        yield
    finally:
        _libc.unshare(_CLONE_FS)  # The threads that it has started stay in the folder.
        os.fchdir(before)
        os.close(before)


class _Metrics(MetricsCacheYamlImpl):  # type: ignore[misc]
    """TorchServe appends the model's name to a default argument, which the whole worker shares."""

    def add_time(
        self,
        name: str,
        value: float,
        idx: Any = None,
        unit: str = "ms",
        dimensions: Any = (),
        *more: Any,
        **named: Any,
    ) -> None:
        super().add_time(name, value, idx, unit, dimensions, *more, **named)

    def _add_default_dims(self, idx: Any, dimensions: list[Any]) -> Any:
        return super()._add_default_dims(idx, list(dimensions))
