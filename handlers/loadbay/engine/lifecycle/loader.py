"""One load of one model, from its checks to a revision that is ready to serve."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from loadbay.checks import Findings
from loadbay.checks.findings import check_entries
from loadbay.checks.model_files import weight_files
from loadbay.checks.model_id import mark_name, model_id, revision_id
from loadbay.checks.models import check_model
from loadbay.checks.plan import estimate
from loadbay.config import ModelSpec
from loadbay.engine.crash.journal import Excluded, Journal
from loadbay.engine.lifecycle.admission import Admission, Claim, NoRoomYet, clear_gpu
from loadbay.engine.lifecycle.attempt import Attempt, Load
from loadbay.engine.lifecycle.isolation_policy import fault_warning, is_to_be_isolated, may_be_isolated
from loadbay.engine.lifecycle.load_checks import damaged_files
from loadbay.engine.lifecycle.load_sequence import load_model
from loadbay.engine.lifecycle.oom_details import ran_out, with_holders
from loadbay.engine.lifecycle.peers import Peers
from loadbay.engine.lifecycle.replicas import Instance, OnStage, Replicas, load_replicas
from loadbay.engine.lifecycle.revision import Revision
from loadbay.engine.lifecycle.running_calls import RunningCalls
from loadbay.engine.lifecycle.store import ModelStore
from loadbay.engine.lifecycle.waits import QUIET_SECONDS, Postponed, Waits
from loadbay.engine.lifecycle.write_guard import GuardedFile, WriteGuard
from loadbay.engine.runtime.placement import place, spread
from loadbay.engine.runtime.reclaim import reclaim
from loadbay.engine.runtime.torch_defaults import torch_defaults_kept
from loadbay.failures import Failure, Kind, LoadError, errors
from loadbay.files.stamps import stamp
from loadbay.host.mappings import file_mappings
from loadbay.host.memory import private_bytes
from loadbay.host.processes.process import NO_PROCESS
from loadbay.host.telemetry.trace import stage
from loadbay.model import Model
from loadbay.models.backends.base import Estimate
from loadbay.models.backends.registry import backend_for

log = logging.getLogger("loadbay")

_SLOW_TO_READ_BYTES = 1 << 30
_WRITER_SECONDS = 5
_FATAL_TO_A_WORKER = (Kind.CRASHED, Kind.TIMEOUT)


OnFault = Callable[[Instance, Failure], None]


@dataclass(frozen=True)
class LoadRequest:
    """Asks for a model to be loaded in processes of its own."""

    spec: ModelSpec
    devices: Sequence[torch.device]
    """One for each replica."""
    peers: Callable[[], Mapping[str, Model]]
    """Makes the `uses` of one replica."""
    on_fault: OnFault
    may_tune: bool = True


@dataclass(frozen=True)
class LoadContext:
    """What the worker gives its loads."""

    archive: str
    device: torch.device
    journal: Journal
    guard: WriteGuard
    load_isolated: Callable[[LoadRequest, OnStage, float], Replicas]


class Loader:
    """Several threads may load through it at once, each a different model."""

    def __init__(
        self,
        findings: Findings,
        context: LoadContext,
        store: ModelStore,
        admission: Admission,
        calls: RunningCalls,
        waits: Waits,
        on_fault: OnFault,
    ) -> None:
        self._findings, self._store, self._admission, self._calls = findings, store, admission, calls
        self._journal, self._guard, self._context = context.journal, context.guard, context
        self._waits, self._on_fault = waits, on_fault
        self.requests_may_run = threading.Event()
        self.requests_may_run.set()

    def _claim_for(self, spec: ModelSpec, peers: Peers, *, isolated: bool = False) -> Claim:
        """A class without a `path` has no size until it has loaded once."""
        device = place(spec, self._context.device, peers.models().values())
        size = estimate(spec, device.type, isolated)
        if not spec.file and (measured := self._store[spec.name].last_estimate):
            size = replace(size, bytes=measured.bytes)
        return Claim(spec, size, device, [peer.revision for peer in peers.leases], isolated)

    def load(self, spec: ModelSpec, peers: Peers, *, waited: float) -> Revision:
        """Raises `LoadError` or `Postponed`. It takes over the leases on `peers`, whatever happens.

        `waited` is for how long this load has been postponed.
        """
        with ExitStack() as held, ExitStack() as during_load:
            for peer in peers.leases:
                held.enter_context(peer)
            files = self._guard_files(spec, held, may_wait=waited < _WRITER_SECONDS)
            self._refuse_if_it_never_fits(spec, peers)
            content = model_id(spec)
            mark = mark_name(spec, content)
            isolated = is_to_be_isolated(spec, self._journal.marks.fault(mark))
            record = self._take_turn(spec, mark, isolated, during_load)
            warnings = self._check(spec)
            claim = self._claim_for(spec, peers, isolated=isolated)
            held.callback(self._admission.settle, claim)
            self._find_room(claim, record, may_wait=waited < spec.load_timeout)
            self._waits.end(spec.name)
            self._try_replacement_in_child(claim, peers, mark, record, held)

            started, private = time.monotonic(), private_bytes()
            replicas = self._load_replicas(claim, peers, mark, record, held)
            held.callback(replicas.close)
            revision = Revision(
                replicas,
                _held_estimate(claim, replicas.first),
                mark,
                self._calls,
                peers,
                revision_id(content, peers.ids()),
                self._guard_mapped_files(replicas, claim.size, files),
                fault_warning(spec, self._journal.marks, mark),
                warnings,
                load_seconds=round(time.monotonic() - started, 3),
                private_bytes=max(0, private_bytes() - private),
            )
            held.pop_all()
            self._admission.settle(claim, revision)
        self._journal.loaded(mark)
        self._journal.pauses.end(backend_for(spec).name)
        return revision

    def refuse_if_never_together(self, specs: Sequence[ModelSpec]) -> None:
        """`specs` are all that a pipeline needs, and lastly the pipeline itself."""
        claims = []
        for spec in specs:
            if not self._store[spec.name].revision:
                with suppress(LoadError, OSError):  # Its own load will say what is wrong with it.
                    claims.append(self._claim_for(spec, Peers()))
        loaded = filter(None, (self._store[spec.name].revision for spec in specs[:-1]))
        self._admission.refuse_if_never_together(self._store, claims, loaded)

    def _refuse_if_it_never_fits(self, spec: ModelSpec, peers: Peers) -> None:
        """Spares reading a large file whole, for its identity, only to refuse it afterwards."""
        file = stamp(spec.file) if spec.file else None
        if not file or file.size < _SLOW_TO_READ_BYTES or self._store[spec.name].revision:
            return
        try:
            claim = self._claim_for(spec, peers)
        except (LoadError, OSError):
            return  # The check says what is wrong with it.
        if claim.device.type == "cpu":
            self._admission.refuse_if_never_together(self._store, [claim], claim.peers)

    def _take_turn(self, spec: ModelSpec, mark: str, isolated: bool, during_load: ExitStack) -> Path:
        """One worker at a time loads a model, so that it is tuned or downloaded once, and kills only one."""
        backend = backend_for(spec)
        excludes = [f"{self._context.archive}/{spec.name}"]
        if backend.serial_loads:
            excludes.append(backend.name)
        try:
            record = during_load.enter_context(
                self._journal.load(mark, spec.load_timeout, excludes, isolated=isolated)
            )
        except Excluded:
            raise Postponed("other_load") from None
        if crash := self._journal.marks.crash(mark) or self._journal.pauses.obstacle(backend.name):
            raise LoadError(crash)
        if self._journal.marks.must_load_alone(mark):
            self.requests_may_run.clear()
            during_load.callback(self.requests_may_run.set)
        return record

    @stage("check")
    def _check(self, spec: ModelSpec) -> list[Failure]:
        """Raises the errors, and gives the warnings."""
        config = self._findings.config
        of_versions: list[Failure] = []
        if self._store[spec.name].state == "failed":  # A package may have been installed since.
            of_versions += check_entries(replace(config, models={spec.name: spec}), self._findings.frontend)
        found = list(check_model(spec, digest=True))
        if faults := errors([*of_versions, *found]) or list(damaged_files(spec)):
            raise LoadError(*faults)
        return found

    def _find_room(self, claim: Claim, record: Path, *, may_wait: bool) -> None:
        reserved = self._journal.reserve(record, claim.reservation())
        try:
            leaving = self._admission.admit(self._store, claim, reserved)
        except LoadError as error:
            if isinstance(error, NoRoomYet) and (may_wait or not error.failures):
                raise Postponed("memory") from None
            raise LoadError(*self._with_holders(error.failures, claim.device)) from None
        self._store.want(claim.spec.name, quietly=False)  # It is idle, if its old revision had to go.
        if not self._store.wait_until_closed(leaving, claim.spec.load_timeout):
            raise Postponed("memory")

    def _try_replacement_in_child(
        self, claim: Claim, peers: Peers, mark: str, record: Path, held: ExitStack
    ) -> None:
        """A load that crashed or hung in the worker would take the version that serves with it.

        Any other failure is left to the real load, since it may come from being in another process.
        """
        spec, serving = claim.spec, self._store[claim.spec.name].revision
        if claim.is_isolated or not serving or serving.mark == mark or not may_be_isolated(spec):
            return
        request = LoadRequest(spec, [claim.device], peers.models, lambda *_: None, may_tune=False)
        outcome = self._attempt(claim, partial(self._context.load_isolated, request), record, held)
        if isinstance(outcome, Replicas):
            outcome.close()
        elif fatal := [one for one in outcome if one.kind in _FATAL_TO_A_WORKER and one != NO_PROCESS]:
            raise LoadError(*fatal)

    def _load_replicas(
        self, claim: Claim, peers: Peers, mark: str, record: Path, held: ExitStack
    ) -> Replicas:
        spec, load = claim.spec, partial(self._load_in_worker, claim, peers.models(), mark)
        if claim.is_isolated:
            devices = spread(spec, claim.device, claim.size.replicas)
            load = partial(
                self._context.load_isolated, LoadRequest(spec, devices, peers.models, self._on_fault)
            )
        outcome = self._attempt(claim, load, record, held)
        if isinstance(outcome, list) and self._make_room_on_device(claim, outcome):
            log.warning("loadbay: %s ran out of device memory, and gets one more try", spec.name)
            outcome = self._attempt(claim, load, record, held)
        if isinstance(outcome, list):
            raise LoadError(*self._with_holders(outcome, claim.device))
        return outcome

    def _load_in_worker(
        self, claim: Claim, peers: Mapping[str, Model], mark: str, on_stage: OnStage, deadline: float
    ) -> Replicas:
        spec = claim.spec

        def note_fault(failure: Failure) -> None:
            self._journal.marks.note_fault(mark, replace(failure, model=spec.name))

        def load(_: int, on_stage: OnStage, tune_until: float) -> Instance:
            guard = torch_defaults_kept(note_fault, "load", stop=may_be_isolated(spec))
            with guard if spec.runs_users_code else nullcontext():
                return load_model(spec, claim.device, peers, on_stage, tune_until)

        return load_replicas(1, load, on_stage, deadline)

    def _attempt(self, claim: Claim, load: Load, record: Path, held: ExitStack) -> Replicas | list[Failure]:
        attempt = Attempt(claim.spec, load)
        with self._journal.watch(record) as output:
            outcome = attempt.outcome(self._beat(claim.spec.name), output)
        if attempt.has_timed_out:
            self._admission.settle(claim)
            attempt.clean_up_after(held.pop_all().close)
        return outcome

    def _make_room_on_device(self, claim: Claim, failures: Sequence[Failure]) -> bool:
        """After a load has run out of device memory, free what can go. False if it failed otherwise."""
        old = self._store[claim.spec.name].revision
        if not any(ran_out(f) or (old and f.kind is Kind.DEVICE_MEMORY) for f in failures):
            return False
        clear_gpu(self._store, claim.device)
        if old:
            self._store.withdraw(old)
            self._store.want(claim.spec.name, quietly=False)
            self._store.wait_until_closed([old], claim.spec.load_timeout)
        reclaim()
        return True

    def _beat(self, name: str) -> Callable[[Mapping[str, int]], None]:
        loud_at = time.monotonic() + QUIET_SECONDS
        shown: Mapping[str, int] | None = None

        def beat(progress: Mapping[str, int]) -> None:
            nonlocal shown
            self._journal.beat()
            if progress != shown and (progress or time.monotonic() >= loud_at):
                shown = progress
                self._store.show_progress(name, progress)

        return beat

    def _guard_files(self, spec: ModelSpec, held: ExitStack, *, may_wait: bool) -> list[GuardedFile]:
        """A user's code may open its files for writing as it loads, so those are guarded only afterwards."""
        if not spec.file or spec.runs_users_code:
            return []
        files = [self._guard.take(path) for path in weight_files(spec) if path.is_file()]
        for file in files:
            held.callback(file.release)
        if may_wait and any(file.is_being_written for file in files):
            raise Postponed("writer")
        return files

    def _guard_mapped_files(
        self, replicas: Replicas, size: Estimate, files: list[GuardedFile]
    ) -> list[GuardedFile]:
        """Go on guarding only the files that the model has mapped, since it has copied the others."""
        spec = replicas.first.spec
        if spec.file and not (size.shared and len(files) == 1):
            mapped = {mapping.path for mapping in file_mappings(replicas.first.pid)}
            paths = {path for path in weight_files(spec) if str(path.resolve()) in mapped}
            for file in files:
                if file.path not in paths:
                    file.release()
            files = [file for file in files if file.path in paths]
            files = files or [self._guard.take(path) for path in paths]
        for file in files:
            file.loaded(replicas.move_to_copy)
        return files

    def _with_holders(self, failures: Iterable[Failure], device: torch.device) -> list[Failure]:
        return [with_holders(failure, device, self._store.open_revisions()) for failure in failures]


def _held_estimate(claim: Claim, loaded: Instance) -> Estimate:
    if claim.spec.file:
        return claim.size
    on_gpus = sum(size for device, size in loaded.holds.items() if device.type != "cpu")
    return replace(claim.size, bytes=max(0, loaded.bytes - on_gpus))
