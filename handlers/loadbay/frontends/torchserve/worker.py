"""An engine in one of TorchServe's workers."""

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ts.context import Context
from ts.service import Service
from ts.torch_handler.request_envelope.base import BaseEnvelope

from loadbay.checks import inspect
from loadbay.checks.config_entries import read_config
from loadbay.config import Config
from loadbay.engine.engine import Engine
from loadbay.engine.follower import start_following
from loadbay.engine.options import EngineOptions
from loadbay.engine.runtime.placement import assigned_device
from loadbay.frontends.torchserve.adapter import Adapter
from loadbay.frontends.torchserve.checks import TorchServe
from loadbay.frontends.torchserve.deployment import batch_limit, derive_timeouts
from loadbay.frontends.torchserve.jvm import Jvm, find_jvm
from loadbay.frontends.torchserve.log_filter import quieten_worker
from loadbay.frontends.torchserve.prometheus import send_sample
from loadbay.frontends.torchserve.reporter import Reporter
from loadbay.frontends.torchserve.rounds import RoundWatch
from loadbay.frontends.torchserve.wire import take_over_socket
from loadbay.host.processes.launcher import Launch
from loadbay.models.backends.handler.server import ServerSettings
from loadbay.models.ranks.rank_group import RankGroup

log = logging.getLogger("loadbay")

Handle = Callable[[Sequence[Mapping[str, Any]], Context], list[bytes]]

_OPENING_SECONDS = 5
_DRAIN_SECONDS, _REPLY_SECONDS = 5, 0.1


def start_worker(context: Context) -> Handle:
    """Gives the function that answers a batch."""
    jvm, launch, ranks = find_jvm(), Launch(), RankGroup.from_torchrun()
    ranks.join()
    envelope = _take_over_envelope(jvm.service)
    metrics_config = getattr(context.metrics, "config_file_path", None)
    ServerSettings.current = ServerSettings(jvm.properties, metrics_config, envelope)
    if jvm.connection is not None:
        quieten_worker()
        take_over_socket()
    described = (context.manifest or {}).get("model", {})
    version = described.get("modelVersion", "1.0")

    def options(config: Config, on_fatal: Callable[[], None] = lambda: None) -> EngineOptions:
        return EngineOptions(
            name=context.model_name,
            version=version,
            device=assigned_device(context.system_properties.get("gpu_id")),
            ranks=ranks,
            workers=config.deployment.workers.count,
            server=jvm.id,
            batch_size=batch_limit(config.document),
            timeouts=derive_timeouts(jvm.properties, config.document, context.model_name, version),
            max_response_bytes=jvm.max_response_size,
            envelope=envelope,
            owns_process=jvm.connection is not None,
            connection=jvm.connection,
            launch=launch,
            on_fatal=on_fatal,
        )

    folder, frontend = Path(context.system_properties["model_dir"]), TorchServe(jvm.properties)
    if ranks.rank:
        config = read_config(folder, described.get("configFile"), lambda _: {}, frontend.deployment)
        start_following(config, options(config))
        # TorchServe sends every rank each request, and reads only rank 0's answer.
        return lambda batch, _: [b""] * len(batch)
    findings = inspect(folder, frontend, described.get("configFile"), recall=True)
    must_restart = threading.Event()
    worker = _Worker(Engine(findings, options(findings.config, must_restart.set)), must_restart)
    worker.start(jvm)
    return worker.handle


class _Worker:
    def __init__(self, engine: Engine, must_restart: threading.Event) -> None:
        self._engine, self._must_restart = engine, must_restart
        self._watch = RoundWatch(engine)
        self._adapter = Adapter(engine, self._watch)
        self._restart_at: float | None = None
        self._opens_at = 0.0
        self._loads_begun = threading.Event()

    def start(self, jvm: Jvm) -> None:
        """Load what is safe to load before TorchServe's `startupTimeout`, and leave the rest for after."""
        engine, timeouts = self._engine, self._engine.options.timeouts
        reporter = Reporter(engine.status, partial(send_sample, engine.options.archive))
        reporter.start()
        try:
            engine.start(only_quick_loads=True)
        except RuntimeError:
            reporter.stop()
            raise
        self._watch.start()
        engine.wait_for_loads(jvm.started + timeouts.startup / 2 - time.time())
        threading.Thread(target=self._load_the_rest, args=[jvm], name="loadbay-start", daemon=True).start()
        # To spare a 503, the first requests wait a little for the models that load after the registration.
        seconds = min(_OPENING_SECONDS, timeouts.load)
        engine.hold_requests_for_loads(seconds)
        self._opens_at = time.monotonic() + seconds

    def handle(self, batch: Sequence[Mapping[str, Any]], context: Context) -> list[bytes]:
        if self._opens_at and not self._watch.may_hold:
            self._loads_begun.wait(self._opens_at - time.monotonic())
            self._engine.wait_for_loads(self._opens_at - time.monotonic())
            self._opens_at = 0
        try:
            return self._adapter(batch, context)
        finally:
            if self._must_restart.is_set():
                self._restart()

    def _load_the_rest(self, jvm: Jvm) -> None:
        # A load that holds the GIL would keep the worker's reply to the frontend from leaving.
        while not jvm.has_registered():
            time.sleep(0.01)
        self._engine.load_eager()
        self._loads_begun.set()

    def _restart(self) -> None:
        """Exit once the requests in hand have been answered. TorchServe then starts another worker."""
        self._restart_at = self._restart_at or time.monotonic() + _DRAIN_SECONDS
        if self._adapter.is_idle or time.monotonic() > self._restart_at:
            log.error("loadbay: the CUDA context is unusable, so the worker restarts")
            self._engine.abandon()
            threading.Timer(_REPLY_SECONDS, os._exit, [1]).start()


def _take_over_envelope(service: Service | None) -> str | None:
    """Take TorchServe's envelope off the handler, since it fails a batch for one request. Gives its name."""
    wrapper = getattr(service._entry_point, "__self__", None) if service else None
    if not service or not isinstance(wrapper, BaseEnvelope):
        return None
    service._entry_point = wrapper._handle_fn
    return type(wrapper).__module__.rpartition(".")[2]
