"""The engine: one worker's models, their queues and their report. It is all that a frontend talks to."""

import gc
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from loadbay.api.call import Call, OnEvent
from loadbay.api.report import Report, is_ready, unready
from loadbay.api.router import Router
from loadbay.api.traffic import Activity, Traffic
from loadbay.checks import Findings
from loadbay.config import ModelSpec, Settings
from loadbay.engine.calls import Calls
from loadbay.engine.isolation.isolated import Isolation
from loadbay.engine.lifecycle.demand import Demand
from loadbay.engine.lifecycle.edits import Edits
from loadbay.engine.lifecycle.entries import Entries
from loadbay.engine.lifecycle.loader import LoadContext
from loadbay.engine.lifecycle.manager import ModelManager
from loadbay.engine.lifecycle.store import Slot
from loadbay.engine.lifecycle.write_guard import WriteGuard
from loadbay.engine.options import EngineOptions
from loadbay.engine.process import set_up_process
from loadbay.engine.releases.results import Results
from loadbay.engine.runtime.allocator import apply_allocator
from loadbay.engine.scheduling.cpu_shares import CpuShares
from loadbay.engine.scheduling.dispatcher import Dispatcher
from loadbay.engine.scheduling.executor import QueueContext
from loadbay.engine.scheduling.overdue_calls import end_overdue_calls
from loadbay.engine.status.metrics import Sample
from loadbay.engine.status.model_entry import model_entry
from loadbay.engine.status.status import Status
from loadbay.engine.status.status_store import StatusStore
from loadbay.failures import Failure, listed
from loadbay.failures.request_errors import RequestError
from loadbay.files.watching.polling import Poller
from loadbay.host.processes.launcher import launcher
from loadbay.host.telemetry.spans import Spans
from loadbay.host.telemetry.trace import Trace
from loadbay.models.backends.registry import backend_for

_FORK_SERVER_IDLE_SECONDS = 60
_TIMEOUT_POLL_SECONDS = 0.1
_IDLE_POLL_SECONDS = 0.5


class NotServing(RuntimeError):
    """A model has failed under `on_failure: exit`."""

    def __init__(self, failed: str, failures: Sequence[Failure]) -> None:
        self.reason, self.failures = f"{failed} failed, and `on_failure` is `exit`.", failures
        super().__init__(f"loadbay: {self.reason} The log above says why.")


class Engine:
    """One in a process. Any thread may call it."""

    def __init__(self, findings: Findings, options: EngineOptions) -> None:
        self.config, self.options = findings.config, options
        self._journal = set_up_process(self.config, options)
        Trace.current.note("check", findings.began_ns)
        self._findings = findings = _with_allocator(findings)
        files = StatusStore(options.state_dir_for(self.config), options.archive, options.server)
        self._guard, self._poller, self._traffic = WriteGuard(), Poller(), Traffic()
        isolation = Isolation(self.config.settings, options.launch)
        loads = LoadContext(options.archive, options.device, self._journal, self._guard, isolation)
        entries, on_change = Entries(findings), partial(_report_model, files)
        manager = ModelManager(findings, entries, loads, options.timeouts.call, on_change, options.on_fatal)
        self._manager, self._store = manager, manager.store
        queues = QueueContext(
            self._store,
            manager.lease,
            options.batch_size,
            patience=options.timeouts.load,
            on_batch=self._traffic.count_batch,
            on_tokens=self._traffic.count_tokens,
            on_error=manager.blame.check_cuda,
            cpus=CpuShares(torch.get_num_threads()),
            limits_depth=not options.stock_errors,
            restarted_at=time.monotonic() if options.is_restart else -math.inf,
            has_siblings=lambda: bool(files.has_siblings()),
        )
        self._dispatcher = Dispatcher(queues)
        self._traffic.depths = self._dispatcher.depths
        self.status = Status(findings, self._store, files, self._traffic)
        self._edits = Edits(
            findings,
            manager,
            self._store,
            entries,
            self._poller,
            busy=self._dispatcher.depths,
            on_removed=self._removed,
            on_failures=partial(self.status.show, "config"),
        )
        router = Router(self, options.envelope, options.version, options.stock_errors)
        self._results = Results(self._store, manager.load, manager.shares_changed)
        self._calls = Calls(router, self._dispatcher, self._store, self._results, self._traffic, options)
        manager.on_new_version = self._calls.model_changed
        self._demand = Demand(
            manager, self._dispatcher.depths, self._calls.count_waiting, self._dispatcher.wake
        )
        self._loading: list[str] = []

    # Starting and stopping

    def start(self, *, only_quick_loads: bool = False) -> None:
        """Begin to load the eager models, or only those that hold the GIL briefly.

        Under `on_failure: exit` it waits for them all, and raises `NotServing` if one has failed.
        """
        end_overdue = partial(end_overdue_calls, self._manager.calls, self._manager.blame)
        self._poller.every(_TIMEOUT_POLL_SECONDS, "timeouts", end_overdue, self._demand.scale)
        self._poller.every(_IDLE_POLL_SECONDS, "idle-models", self._demand.unload_idle)
        if not self._findings.blocking:
            self._edits.start()
        if self.options.owns_process:
            # In another's process, a caller that saves a model holds the GIL, which the guard would need.
            self._guard.start()
            gc.freeze()  # Else each eviction's collection would walk all that torch has imported.
        if self._needs_fork_server():
            launcher.start_server(self.options.launch)
        else:
            launcher.stop_idle_servers()
        self._manager.start(
            self._poller,
            self._journal.keep_alive,
            self._calls.report,
            self.status.keep_up,
            self._stop_idle_fork_servers,
        )
        must_load = self.config.settings.on_failure == "exit"
        self.load_eager(only_quick=only_quick_loads and not must_load)
        if must_load:
            self.wait_for_loads(None)
            self._raise_unless_ready()

    def load_eager(self, *, only_quick: bool = False) -> None:
        specs = [slot.spec for slot in self._store.values() if slot.state == "loading" and slot.spec]
        if only_quick:
            specs = [spec for spec in specs if not spec.split and _loads_quickly(spec)]
        self._loading = [spec.name for spec in specs]
        self.load(self._loading)

    def wait_for_loads(self, timeout: float | None) -> None:
        """Wait for the loads that `load_eager` has begun."""
        waiting = list(self._loading)

        def have_ended() -> bool:
            while waiting and self._store[waiting[-1]].state != "loading":
                waiting.pop()
            return not waiting

        self._store.wait_for(have_ended, timeout)

    def hold_requests_for_loads(self, seconds: float) -> None:
        """For this long, a request waits for its model's first load, where it would get a 503."""
        self._manager.first_loads_awaited_until = time.monotonic() + seconds

    def close(self, drain_seconds: float = 0) -> None:
        """Give the calls in hand this long to finish, then unload every model."""
        self._calls.drain(drain_seconds)
        self._poller.stopped.set()
        self._edits.close()
        self.status.leave()
        self._dispatcher.close()
        self._manager.stop()
        launcher.stop_idle_servers()
        self._journal.close()
        Spans.flush()

    def abandon(self) -> None:
        """Before an exit without `close`, which the next worker would otherwise take for a crash."""
        self._journal.forget()

    # Calls

    def submit(self, calls: Sequence[Call], on_event: OnEvent) -> None:
        """Each call gets any number of `Part`s, then one `Done`. Those for one model can form one batch."""
        for call in calls:
            self.accept(call, on_event)
        self.run([call.id for call in calls])

    def accept(self, call: Call, on_event: OnEvent) -> str | None:
        """The first half of `submit`: route the call, and give the name of its model."""
        return self._calls.accept(call, on_event)

    def run(self, call_ids: Iterable[str]) -> None:
        """The second half of `submit`: put these calls in their models' queues."""
        self._calls.run(call_ids)

    def acknowledge(self, call_id: str, size: int) -> None:
        """This many bytes of the call's parts have been sent on."""
        self._calls.acknowledge(call_id, size)

    def cancel(self, call_id: str, error: RequestError | None = None) -> None:
        """End the call with this error. If it waits it will not run, and a generation stops."""
        self._calls.cancel(call_id, error)

    # Models

    @property
    def models(self) -> Mapping[str, Slot]:
        return self._store

    @property
    def settings(self) -> Settings:
        """As the config has them now."""
        return self._findings.followed.config.settings

    def load(self, names: Iterable[str]) -> None:
        self._manager.load(names)

    def resize(self, name: str, count: int) -> None:
        """Begin to give an isolated model this many replicas. It holds until its entry is edited."""
        self._manager.resize(name, count)

    def apply_edits(self) -> None:
        """Read the config file now. Its writer must have finished. The loads that follow take their time."""
        if not self._findings.blocking:
            self._edits.apply_now()

    def report(self) -> Report:
        self._calls.report()
        return self.status.report()

    def activities(self) -> Sequence[Activity]:
        return self.status.activities()

    def metrics(self) -> Iterable[Sample]:
        return self.status.metrics()

    def _removed(self, name: str) -> None:
        self._dispatcher.removed(name)
        self._results.forget(name)

    def _needs_fork_server(self) -> bool:
        specs = (slot.spec for slot in self._store.values())
        return self.options.expects_handlers or any(spec and spec.wants_process for spec in specs)

    def _stop_idle_fork_servers(self) -> None:
        launcher.stop_idle_servers(_FORK_SERVER_IDLE_SECONDS, keep_plain=self._needs_fork_server)

    def _raise_unless_ready(self) -> None:
        report = self.status.own_report()
        if not is_ready(report):
            failures = [failure for slot in self._store.values() for failure in slot.failures]
            self.close()
            raise NotServing(listed(unready(report) or report["models"]) or "the config", failures)


def _report_model(files: StatusStore, name: str, slot: Slot | None) -> None:
    files.amend(name, model_entry(slot) if slot else None)


def _with_allocator(findings: Findings) -> Findings:
    """Applies `loadbay.allocator`. What torch refuses stops every model."""
    if findings.blocking:
        return findings
    refused = tuple(apply_allocator(findings.config.settings, findings.config.document))
    return replace(findings, failures=(*findings.failures, *refused), blocking=refused)


def _loads_quickly(spec: ModelSpec) -> bool:
    return not spec.needs_download and backend_for(spec).loads_quickly(spec)
