"""The `BaseHandler` subclass."""

import os
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from ts.context import Context

from loadbay.models.backends.handler.server import ServerSettings
from loadbay.config import Config, read_config
from loadbay.models.ranks.rank_group import RankGroup
from loadbay.host.state_dir import default_state_dir
from loadbay.checks import inspect
from loadbay.host.processes.launcher import Launch, launcher
from loadbay.engine.runtime.placement import assigned_device
from loadbay.frontends.torchserve.tf32 import matmul_precision_kept
from loadbay.engine.runtime.threads import take_cpus
from loadbay.api.envelopes import take_over_envelope
from loadbay.frontends.torchserve.jvm import find_frontend, is_fresh_worker
from loadbay.frontends.torchserve.log_filter import quieten_worker
from loadbay.engine.follower import start_following
from loadbay.frontends.torchserve.prometheus import send_sample
from loadbay.frontends.torchserve.server_settings import derive_timeouts
from loadbay.frontends.torchserve.adapter import TorchServeAdapter
from loadbay.frontends.torchserve.wire import take_over_socket
from loadbay.engine.engine import Worker, WorkerContext
from loadbay.frontends.torchserve.reporter import Reporter
from loadbay.host.telemetry.tags import tag_lines
from loadbay.host.telemetry.trace import Trace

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
        properties, launch = context.system_properties, Launch()
        described = (context.manifest or {}).get("model", {})
        self.device = assigned_device(properties.get("gpu_id"))

        # TorchServe reads this for each request. Its own JSON parser is slow, and loses the body as sent.
        os.environ["TS_DECODE_INPUT_REQUEST"] = "false"
        frontend = find_frontend()
        envelope = take_over_envelope(frontend.service)
        if frontend.connection is not None:
            metrics_config = getattr(context.metrics, "config_file_path", None)
            ServerSettings.current = ServerSettings(frontend.properties, metrics_config, envelope)
        folder, config_file = Path(properties["model_dir"]), described.get("configFile")
        version = described.get("modelVersion", "1.0")
        timeouts_of = partial(derive_timeouts, frontend.properties, name=context.model_name, version=version)
        place = WorkerContext(
            archive=f"{context.model_name}/{version}",
            server=frontend.id,
            state_dir=properties.get("loadbay_state_dir") or default_state_dir(),
            device=self.device,
            connection=frontend.connection,
            launch=launch,
        )
        self._ranks = ranks = RankGroup.from_torchrun() if frontend.connection is not None else RankGroup()
        ranks.join()
        if ranks.size > 1:
            tag_lines(ranks.rank)
        if ranks.rank:
            launcher.stop_idle_servers()
            config = read_config(folder, config_file, discover=lambda _: {})
            self._set_up_process(config, place)
            ranks.step_timeout = timeouts_of(config.document).response
            start_following(ranks, config, place)
            self.initialized = True
            return

        started = time.time_ns()
        findings = inspect(folder, config_file, recall=True)
        self._set_up_process(findings.config, place)
        Trace.current.note("check", started)
        timeouts = timeouts_of(findings.config.document)
        ranks.step_timeout = timeouts.response
        self._worker = Worker(findings, place, timeouts)
        with ExitStack() as on_failure:
            if frontend.connection is not None:
                send = partial(send_sample, place.archive)
                reporter = Reporter(
                    self._worker.manager.store, self._worker.status, self._worker.traffic, send
                )
                reporter.start()
                on_failure.callback(reporter.stop)
            self._worker.load_before_registering(
                frontend.started + timeouts.startup / 2, frontend.has_registered
            )
            on_failure.pop_all()
        self._worker.open()
        self._adapter = TorchServeAdapter(self._worker, frontend, envelope, context.model_name, version)
        self.initialized = True

    def _set_up_process(self, config: Config, place: WorkerContext) -> None:
        Trace.begin(config, self.context.model_name, self._ranks.rank)
        if place.connection is not None:  # The test client's process is its caller's.
            take_cpus(config, self._ranks.rank, self._ranks.size)
            quieten_worker()
            take_over_socket()
            # The thread that talks to the frontend waits this long for the GIL whenever a model has it.
            sys.setswitchinterval(0.001)

    def handle(self, data: list[dict[str, Any]], context: Context) -> list[bytes]:
        if self._ranks.rank:  # TorchServe sends every rank each request, and reads only rank 0's answer.
            return [b""] * len(data)
        return self._adapter(data, context)
