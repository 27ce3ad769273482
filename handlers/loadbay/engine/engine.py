"""One worker's models, put together with their queues, its journal and its state files."""

import gc
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from loadbay.models.backends.registry import backend_for
from loadbay.config import Config, ModelSpec
from loadbay.engine.crash.journal import Journal
from loadbay.failures import Failure, Kind, listed
from loadbay.frontends.torchserve.deployment import count_workers
from loadbay.engine.lifecycle.edits import Edits
from loadbay.engine.lifecycle.loader import LoadContext
from loadbay.engine.lifecycle.manager import ModelManager
from loadbay.engine.lifecycle.write_guard import WriteGuard
from loadbay.checks import Findings
from loadbay.frontends.torchserve.mode_checks import siblings_warning
from loadbay.host.processes.launcher import Launch, launcher
from loadbay.engine.runtime.allocator import apply_allocator
from loadbay.engine.scheduling.dispatcher import Dispatcher
from loadbay.engine.isolation.isolated import Isolation
from loadbay.config.timeouts import Timeouts
from loadbay.api.report import is_ready, unready
from loadbay.engine.status.status_store import StatusStore
from loadbay.api.traffic import Traffic
from loadbay.host.telemetry.failure_log import log_failures

log = logging.getLogger("loadbay")

_OPENING_SECONDS = 5
_FORK_SERVER_IDLE_SECONDS = 60
_SIBLING_SECONDS = 0.5  # for the others to notice this one, before it takes any request
_DRAIN_SECONDS, _REPLY_SECONDS = 5, 0.1
_STALL = Failure(
    Kind.CONFIG_INVALID,
    "TorchServe's frontend repeats a `?customized=true` call, and passes on no other request.",
    stage="inference",
    hint="Restart TorchServe, or register the archive again. Under `continuousBatching`, ask BASE/_status.",
    details={"stalled": True},
)


@dataclass(frozen=True)
class WorkerContext:
    """What TorchServe has told a worker of its place in the server."""

    archive: str
    server: str
    state_dir: Path
    device: torch.device
    connection: int | None
    """Its socket to the frontend. The test client has none, and runs in its caller's process."""
    launch: Launch
    """The environment that it started with."""

    def state_dir_for(self, config: Config) -> Path:
        return config.folder / config.settings.state_dir if config.settings.state_dir else self.state_dir


class Worker:
    def __init__(self, findings: Findings, context: WorkerContext, timeouts: Timeouts) -> None:
        self.config = config = findings.config
        self._is_live = context.connection is not None
        if refused := () if findings.blocking else tuple(apply_allocator(config.settings, config.document)):
            findings = replace(findings, failures=(*findings.failures, *refused), blocking=refused)
        self.timeouts = timeouts
        state_dir = context.state_dir_for(config)
        self.status = StatusStore(state_dir, context.archive, context.server)
        self._journal = Journal(state_dir, context.connection, self.timeouts.response)
        # A caller that saves a model while it holds the GIL would wait for the guard, and the guard for it.
        guard = WriteGuard(enabled=self._is_live)
        isolation = Isolation(config.settings, context.launch)
        loads = LoadContext(context.archive, context.device, self._journal, guard, isolation)
        self.manager = ModelManager(findings, loads, self.timeouts.call, self.status.amend)
        self.traffic = Traffic()
        batch_size = config.frontend("batchSize", None) if self._is_live else None
        self.dispatcher = Dispatcher(self.manager, batch_size, self.timeouts.load, self.traffic.count_batch)
        self.traffic.depths = self.dispatcher.depths
        self.has_siblings = False
        self._restart_at: float | None = None
        self._followed, self._of_following = findings.followed, findings.of_following
        self._lasting = [one for one in findings.failures if not (one.model or one in self._of_following)]
        entries = {name: slot.entry() for name, slot in self.manager.store.items()}
        self.status.post({"failures": self._failures(), "models": entries})
        self._edits = Edits(
            findings, self.manager, self.dispatcher.depths, self.dispatcher.removed, self._show_failures
        )
        if not findings.blocking:
            self._edits.start()
        if self._is_live:
            gc.freeze()  # Else each eviction's collection would walk all that torch has imported.
        is_continuous = self._is_live and config.frontend("continuousBatching", False)
        if self._needs_fork_server():
            launcher.start_server(context.launch)
        else:
            launcher.stop_idle_servers()
        chores = [self.status.restore, self._stop_idle_fork_servers]
        self.manager.start(*chores, *[self._look_for_siblings] * is_continuous)
        if is_continuous:
            self._look_for_siblings()
            time.sleep(_SIBLING_SECONDS * self.has_siblings)

    @property
    def default(self) -> str | None:
        """The model for requests that name none."""
        return self._followed.config.settings.default

    def load_before_registering(self, deadline: float, has_registered: Callable[[], bool]) -> None:
        """Load what is safe to load before TorchServe's `startupTimeout`, and leave the rest for after."""
        eager = [name for name, slot in self.manager.store.items() if slot.state == "loading"]
        if self.config.settings.on_failure == "exit":
            self._load_or_exit(eager)
            return
        specs = [spec for name in eager if (spec := self.manager.store[name].spec) and not spec.split]
        now = [spec.name for spec in specs if not self._is_live or _loads_quickly(spec)]
        self.manager.load(now)
        self._wait_for_loads(now, deadline - time.time())

        def load_the_rest() -> None:
            # A load that holds the GIL would keep the worker's reply to the frontend from leaving.
            while not has_registered():
                time.sleep(0.01)
            self.manager.load(eager)

        if len(now) < len(specs):
            threading.Thread(target=load_the_rest, name="loadbay-registration", daemon=True).start()

    def open(self) -> None:
        """Some models load only after the registration. To spare a 503, requests wait a little for them."""
        self.manager.first_loads_awaited_until = time.monotonic() + min(_OPENING_SECONDS, self.timeouts.load)

    def wait_for_first_loads(self) -> None:
        if (left := self.manager.first_loads_awaited_until - time.monotonic()) > 0:
            self._wait_for_loads(self.manager.store, left)
            self.manager.first_loads_awaited_until = 0

    def restart(self, *, is_idle: bool) -> None:
        """Exit once the requests in hand have been answered. TorchServe then starts another worker."""
        self._restart_at = self._restart_at or time.monotonic() + _DRAIN_SECONDS
        if self._is_live and (is_idle or time.monotonic() > self._restart_at):
            log.error("loadbay: the CUDA context is spoilt, so the worker restarts")
            self._journal.forget()
            threading.Timer(_REPLY_SECONDS, os._exit, [1]).start()

    def report_stall(self) -> None:
        """No request can arrive any more. A probe that reads the state files can still learn of that."""
        if _STALL not in self._lasting:
            log_failures([_STALL])
            self._lasting.append(_STALL)
            self.status.set_failures(self._failures())

    def _needs_fork_server(self) -> bool:
        return any(slot.spec and slot.spec.wants_process for slot in self.manager.store.values())

    def _stop_idle_fork_servers(self) -> None:
        launcher.stop_idle_servers(_FORK_SERVER_IDLE_SECONDS, keep_plain=self._needs_fork_server)

    def _look_for_siblings(self) -> None:
        """An idle sibling blocks the frontend's next round, so no request may be held while there is one."""
        found = self.status.has_siblings()
        has_siblings = count_workers(self.config).count > 1 if found is None else found
        if has_siblings != self.has_siblings:
            self.has_siblings = has_siblings
            self.status.set_failures(self._failures())

    def _show_failures(self, of_following: list[Failure]) -> None:
        self._of_following = of_following
        self.status.set_failures(self._failures())

    def _failures(self) -> list[dict[str, Any]]:
        """Those of no single model, as the report gives them."""
        warning = siblings_warning(self.config)
        siblings = [warning] if self.has_siblings and warning not in self._lasting else []
        return [failure.to_dict() for failure in (*self._lasting, *self._of_following, *siblings)]

    def _wait_for_loads(self, names: Iterable[str], timeout: float | None) -> None:
        waiting, models = list(names), self.manager.store

        def have_ended() -> bool:
            while waiting and models[waiting[-1]].state != "loading":
                waiting.pop()
            return not waiting

        models.wait_for(have_ended, timeout)

    def close(self) -> None:
        self._edits.stop()
        self.status.leave()
        self.dispatcher.close()
        self.manager.stop()
        launcher.stop_idle_servers()
        self._journal.close()

    def _load_or_exit(self, names: list[str]) -> None:
        self.manager.load(names)
        self._wait_for_loads(names, timeout=None)
        if not is_ready(report := self.status.own_report()):
            self.close()
            failed = listed(unready(report) or report["models"]) or "the config"
            raise RuntimeError(
                f"loadbay: {failed} failed, and `on_failure` is `exit`. The log above says why."
            )


def _loads_quickly(spec: ModelSpec) -> bool:
    return not spec.needs_download and backend_for(spec).loads_quickly(spec)
