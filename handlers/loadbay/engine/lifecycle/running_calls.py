"""The calls that are running models now: one thread in each replica, and each call with a deadline."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from loadbay.engine.runtime.interruption import Interrupted, interrupt
from loadbay.engine.runtime.torch_defaults import torch_defaults_kept
from loadbay.failures.request_errors import InferenceTimeout
from loadbay.host.telemetry.progress import on_progress
from loadbay.host.telemetry.tags import RequestTag, current_requests

if TYPE_CHECKING:
    from loadbay.engine.crash.call_table import CallTable
    from loadbay.engine.lifecycle.replicas import Replica
    from loadbay.engine.lifecycle.revision import Revision
    from loadbay.failures import Failure

_LOCK_POLL_SECONDS = 0.05


class RevisionIsStuck(InferenceTimeout):
    """Other threads' calls have ended the revision's processes, or timed out and may never leave it."""


@dataclass(eq=False)
class RunningCall:
    revision: Revision
    replica: Replica
    thread: int
    started: float
    deadline: float
    outer: RunningCall | None
    """The pipeline's call that made this one."""
    on_timeout: Callable[[InferenceTimeout], None] | None
    is_waiting: bool = False
    """It waits for a peer that is answering another thread."""
    has_timed_out: bool = False
    has_returned: bool = False
    requests: Sequence[RequestTag] = field(default_factory=current_requests.get)

    def chain(self) -> list[RunningCall]:
        """This call, and those around it from the inside out."""
        return [self, *(self.outer.chain() if self.outer else ())]


@dataclass(frozen=True)
class Overdue:
    culprit: RunningCall
    """The call that used up the time. It and the calls around it have timed out."""
    seconds: float
    """The timeout that has passed."""
    is_innermost: bool


class RunningCalls:
    def __init__(
        self, table: CallTable, default_timeout: float, on_fault: Callable[[Revision, Failure], None]
    ) -> None:
        self._table, self._default_timeout, self._on_fault = table, default_timeout, on_fault
        self._innermost: dict[int, RunningCall] = {}
        self._lock = threading.Lock()

    @contextmanager
    def running(
        self,
        revision: Revision,
        on_timeout: Callable[[InferenceTimeout], None] | None = None,
        replica: Replica | None = None,
    ) -> Iterator[RunningCall]:
        """Give this thread a replica of the model. If the worker dies meanwhile, the model is a suspect.

        `replica` is the one in which its work has begun. A language model's needs no lock.
        """
        thread = threading.get_ident()
        outer = self._innermost.get(thread)
        if not replica or replica.call_lock:
            replica = self._take_replica(revision, replica, outer)
        try:
            now = time.monotonic()
            deadline = self._deadline(revision, now, outer)
            call = RunningCall(revision, replica, thread, now, deadline, outer, on_timeout)
            if on_progress.get(None):  # A warm-up runs under its load's own timeout and record.
                with self._torch_defaults_kept(revision):
                    yield call
                return
            with self._lock:
                self._set(thread, call)
            try:
                with self._torch_defaults_kept(revision):
                    yield call
            finally:
                with self._lock:
                    call.has_returned = True
                    if not call.has_timed_out:
                        self._set(thread, call.outer)
                if call.has_timed_out or (outer and outer.has_timed_out):
                    raise Interrupted
        finally:
            revision.replicas.give_back(replica)

    def renew(self, call: RunningCall) -> None:
        """Each part of a stream restarts the default timeout, as it restarts the frontend's."""
        with self._lock:
            if not call.revision.spec.timeout and self._innermost.get(call.thread) is call:
                call.started = time.monotonic()
                call.deadline = self._deadline(call.revision, call.started, call.outer)
                self._set(call.thread, call)

    def revisions(self) -> set[Revision]:
        return {call.revision for call in list(self._innermost.values())}

    def take_overdue(self) -> list[Overdue]:
        """Gives one for each thread past its deadline, and takes its calls off the running ones."""
        now = time.monotonic()
        with self._lock:
            late = [call for call in self._innermost.values() if call.deadline < now and not call.is_waiting]
            return [self._time_out(innermost, now) for innermost in late]

    def interrupt(self, call: RunningCall) -> None:
        """Once the call has returned, its thread may be closing a model, or may have ended."""
        with self._lock:
            if not call.has_returned:
                interrupt(call.thread, Interrupted)

    def _time_out(self, innermost: RunningCall, now: float) -> Overdue:
        chain = innermost.chain()
        # The call whose own timeout has passed, unless it has spent most of that in one call of a peer.
        owner = next(call for call in reversed(chain) if call.deadline == innermost.deadline)
        culprit = next(call for call in chain if now - call.started >= (now - owner.started) / 2)
        for call in culprit.chain():
            call.has_timed_out = call.replica.is_lost = True
        # A peer that is not to blame may finish its call, within its own timeout.
        innocent, outer = chain[: chain.index(culprit)], None
        for call in reversed(innocent):
            call.outer, call.deadline = outer, self._deadline(call.revision, call.started, outer)
            outer = call
        self._set(innermost.thread, innermost if innocent else None)
        return Overdue(culprit, round(owner.deadline - owner.started, 3), not innocent)

    def _deadline(self, revision: Revision, started: float, outer: RunningCall | None) -> float:
        own = started + (revision.spec.timeout or self._default_timeout)
        return min(own, outer.deadline if outer else math.inf)

    def _take_replica(self, revision: Revision, wanted: Replica | None, outer: RunningCall | None) -> Replica:
        if replica := revision.replicas.take(0, wanted):
            return replica
        try:
            if outer:
                outer.is_waiting = True
            while True:
                if replica := revision.replicas.take(_LOCK_POLL_SECONDS, wanted):
                    return replica
                name = revision.spec.name
                if revision.is_stuck:
                    raise RevisionIsStuck(f"{name} has crashed or passed its timeout in another request.")
                if outer and outer.deadline < time.monotonic() + 2 * _LOCK_POLL_SECONDS:
                    pipeline = outer.revision.spec.name
                    raise InferenceTimeout(f"{pipeline} passed its timeout while it waited for {name}.")
        finally:
            if outer:
                outer.is_waiting = False

    def _set(self, thread: int, call: RunningCall | None) -> None:
        """The caller holds the lock."""
        if call is None:
            del self._innermost[thread]
            self._table.clear(thread)
            return
        self._innermost[thread] = call
        # An isolated model cannot kill the worker, so it is no suspect.
        self._table.write(thread, call.deadline, "" if call.revision.is_isolated else call.revision.mark)

    def _torch_defaults_kept(self, revision: Revision) -> AbstractContextManager[None]:
        if revision.is_isolated or not revision.spec.runs_users_code:
            return nullcontext()
        return torch_defaults_kept(
            partial(self._on_fault, revision), "inference", stop=revision.may_be_isolated
        )
