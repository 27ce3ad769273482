"""The backend for ONNX files, which ONNX Runtime runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from loadbay.failures import Failure, LoadError
from loadbay.files.formats.identify import Format, identify
from loadbay.models.backends.base import Backend, Estimate
from loadbay.models.backends.files import failing_at_load, raise_errors, saved_in_training_mode
from loadbay.models.backends.onnx import runtime
from loadbay.models.backends.onnx.files import check_external_data, external_files, graph_of, total_bytes
from loadbay.models.backends.onnx.task_fit import check_fit

if TYPE_CHECKING:
    import torch

    from loadbay.config import ModelSpec

# Creating a session holds the GIL, and takes several times as long as copying the weights.
_QUICK_BYTES = 256 << 20


class Onnx(Backend):
    keeps_training_mode = True
    requires: ClassVar = {"onnxruntime": "loadbay[onnx]"}

    def matches(self, spec: ModelSpec) -> bool:
        if spec.file is None:
            return False
        found = identify(spec.file)
        return found is Format.ONNX or (found is Format.OTHER and spec.file.suffix.lower() == ".onnx")

    def will_load(self, spec: ModelSpec) -> bool:
        """A class may give its file to another runtime, unless the entry names this backend."""
        return not spec.class_ or spec.backend == self.name

    def companions(self, spec: ModelSpec) -> list[Path]:
        with suppress(LoadError, OSError):
            return external_files(spec)
        return []

    def config_problems(self, spec: ModelSpec) -> Iterator[tuple[str, str]]:
        if spec.dtype and self.will_load(spec):
            yield "dtype", "An ONNX graph fixes its own types. Remove `dtype`, and export it in that type."
        if spec.optimize and self.will_load(spec):
            yield "optimize", "ONNX Runtime optimises every graph as it loads it. Remove `optimize`."

    def uses_gpus(self, spec: ModelSpec) -> bool:
        return not self.will_load(spec) or runtime.has_cuda()

    def check_host(self, spec: ModelSpec) -> Iterator[Failure]:
        yield from super().check_host(spec)
        if self.will_load(spec):
            yield from runtime.check_provider(spec)

    def check(self, spec: ModelSpec) -> Iterator[Failure]:
        if self.will_load(spec):
            yield from _faults(spec)

    def estimate(self, spec: ModelSpec) -> Estimate:
        return Estimate(total_bytes(spec))

    def loads_quickly(self, spec: ModelSpec) -> bool:
        with suppress(LoadError, OSError):
            return not spec.class_ and total_bytes(spec) < _QUICK_BYTES
        return not spec.class_

    def load(self, spec: ModelSpec, device: torch.device) -> Any:
        from loadbay.models.backends.onnx.task_sessions import session_class

        with failing_at_load():
            raise_errors([*runtime.check_provider(spec), *_faults(spec)])
            graph, size = graph_of(spec), total_bytes(spec)
        return session_class(spec.task)(runtime.open_session(spec.file, device), graph, device, size)

    def measure(self, module: Any, device: torch.device) -> Counter[torch.device]:
        from loadbay.models.backends.onnx.session import Session

        if isinstance(module, Session):
            return Counter({device: module.bytes})
        return super().measure(module, device)


def _faults(spec: ModelSpec) -> Iterator[Failure]:
    try:
        graph = graph_of(spec)
    except LoadError as error:
        yield from error.failures
        return
    yield from check_external_data(spec, graph)
    yield from saved_in_training_mode(spec, graph.training_layers)
    yield from runtime.check_support(spec, graph)
    if not spec.class_:
        yield from check_fit(spec, graph)
