"""The `BaseHandler` subclass. Every archive's multi_handler.py imports this module by its name."""

import os
from typing import Any

from ts.context import Context

from loadbay.engine.runtime.placement import assigned_device
from loadbay.frontends.torchserve.jvm import is_fresh_worker
from loadbay.frontends.torchserve.tf32 import matmul_precision_kept
from loadbay.frontends.torchserve.worker import start_worker
from loadbay.host.processes.launcher import launcher

# BaseHandler imports ONNX Runtime wherever it is installed, and its official builds report to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
if is_fresh_worker():
    launcher.split_off_server()  # This is the last moment: importing BaseHandler touches CUDA.
with matmul_precision_kept():
    from ts.torch_handler.base_handler import BaseHandler


class MultiModelHandler(BaseHandler):  # type: ignore[misc]
    """Serves every model of an archive. A model that cannot load answers 503 with the reason."""

    def initialize(self, context: Context) -> None:
        # BaseHandler.initialize is left out: it loads one file, and picks XLA whenever torch_xla imports.
        self.context, self.manifest = context, context.manifest
        self.device = assigned_device(context.system_properties.get("gpu_id"))
        self._handle = start_worker(context)
        self.initialized = True

    def handle(self, data: list[dict[str, Any]], context: Context) -> list[bytes]:
        return self._handle(data, context)
