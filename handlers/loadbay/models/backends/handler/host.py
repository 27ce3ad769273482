"""Loads and calls an existing handler with TorchServe's own code.

This is nearly all of loadbay that a handler's process imports. It needs only torch and TorchServe, so an
archive may bring its own version of any other package.
"""

import importlib
import logging
import os
import pkgutil
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl
from ts.model_loader import TsModelLoader
from ts.utils.util import PredictionException

from loadbay.failures import Failure, Kind, LoadError, diagnose, summary, traceback_text
from loadbay.host.processes.child import ask_parent
from loadbay.models.backends.handler.rows import Message
from loadbay.models.backends.missing_modules import naming_missing_modules
from loadbay.models.backends.weights import bytes_by_device

log = logging.getLogger("loadbay")

_NEVER_HIDDEN = {"loadbay", "torch", "ts", *sys.builtin_module_names}


@dataclass(frozen=True)
class Setup:
    """What TorchServe's frontend tells a worker."""

    name: str
    folder: Path
    handler: str
    module: str
    """The name under which `handler` is imported."""
    batch_size: int
    envelope: str | None
    limits_image_pixels: bool
    metrics_config: str
    gpu_id: int | None = None


class Raised(NamedTuple):
    """A handler's exception as plain data, since another process may not be able to import its class."""

    summary: str
    failures: Sequence[Failure]


class Host:
    def __init__(self, setup: Setup, metrics_class: type = MetricsCacheYamlImpl) -> None:
        metrics = metrics_class(setup.metrics_config)
        metrics.initialize_cache()
        metrics.model_name = setup.name
        with naming_missing_modules(setup.folder):
            # TorchServe's loader would hide an ImportError in the handler's file behind one of its own.
            if (setup.folder / f"{setup.module}.py").exists():
                importlib.import_module(setup.module)
            self._service = TsModelLoader().load(
                setup.name,
                str(setup.folder),
                setup.handler,
                setup.gpu_id,
                setup.batch_size,
                setup.envelope,
                setup.limits_image_pixels,
                metrics,
            )
        self._handle, self._service._entry_point = self._service._entry_point, self._handle_and_note_error
        self._raised: Raised | None = None

    def predict(
        self, messages: Sequence[Message], send: Callable[[bytes], None]
    ) -> tuple[bytes, Raised | None]:
        """The worker's reply to its frontend. `send` takes each streamed part that comes before it."""
        self._service.set_cl_socket(SimpleNamespace(sendall=send))
        self._raised = None
        return self._service.predict([message.as_read() for message in messages]), self._raised

    def weights(self) -> Counter[torch.device]:
        """The bytes of the tensors that the handler keeps in its object, or in its module's globals."""
        owner = getattr(self.entry_point, "__self__", self.entry_point)
        values = [*getattr(owner, "__globals__", getattr(owner, "__dict__", {})).values()]
        objects = (value for value in values if not callable(value) and not isinstance(value, ModuleType))
        return bytes_by_device([*values, *(getattr(value, "__dict__", None) for value in objects)])

    @property
    def entry_point(self) -> Any:
        """The handler's own function, without any envelope around it."""
        return getattr(getattr(self._handle, "__self__", None), "_handle_fn", self._handle)

    def _handle_and_note_error(self, *arguments: Any) -> Any:
        """TorchServe's service says no more of an error than "Prediction failed"."""
        try:
            return self._handle(*arguments)
        except PredictionException:
            raise
        except Exception as error:
            self._raised = Raised(summary(error), diagnose(error))
            raise


def load_error(error: BaseException, setup: Setup, output: str = "") -> LoadError:
    """Names what a handler's load raised. `output` is what native code printed meanwhile."""
    log.error("loadbay: %s failed at its load%s", setup.name, traceback_text(error))
    failures = diagnose(error, output)
    frames = traceback.extract_tb(error.__traceback__)
    if own := [frame for frame in frames if Path(frame.filename).is_relative_to(setup.folder)]:
        hint = f"See {Path(own[-1].filename).name}:{own[-1].lineno}. The traceback is in the server's log."
        failures = [replace(one, hint=hint) if one.kind is Kind.UNKNOWN else one for one in failures]
    return LoadError(*failures)


# The rest runs only in a handler's own process.

_host: Host


def load(setup: Setup, threads: int) -> Counter[torch.device]:
    global _host
    torch.set_num_threads(threads)
    sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)
    _forget_modules_hidden_by(setup.folder)
    try:
        _host = Host(setup)
    except BaseException as error:  # SystemExit too
        raise load_error(error, setup, ask_parent("output")) from None
    return _host.weights()


def predict(messages: Sequence[Message]) -> tuple[bytes, Raised | None]:
    try:
        return _host.predict(messages, partial(ask_parent, "part"))
    except SystemExit as error:  # It would end a worker of TorchServe too.
        os._exit(error.code if isinstance(error.code, int) else 1)


def _forget_modules_hidden_by(folder: Path) -> None:
    """The fork server has imported more than a worker does, and a handler's own module comes first."""
    hidden = {module.name for module in pkgutil.iter_modules([str(folder)])} - _NEVER_HIDDEN
    for name in [name for name in sys.modules if name.partition(".")[0] in hidden]:
        del sys.modules[name]
