"""One loaded version of a model, and the leases through which it is reached."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch

from loadbay.engine.lifecycle.isolation_policy import may_be_isolated

if TYPE_CHECKING:
    from loadbay.engine.lifecycle.peers import Peers
    from loadbay.engine.lifecycle.replicas import Instance, Replicas
    from loadbay.engine.lifecycle.running_calls import RunningCalls
    from loadbay.engine.lifecycle.write_guard import GuardedFile
    from loadbay.failures import Failure
    from loadbay.models.backends.base import Estimate


class Revision:
    """A revision is closed once the store has retired it, and its last lease has come back."""

    def __init__(
        self,
        replicas: Replicas,
        estimate: Estimate,
        mark: str,
        calls: RunningCalls,
        peers: Peers,
        id_: str,
        files: Sequence[GuardedFile] = (),
        fault_warning: Failure | None = None,
        warnings: Sequence[Failure] = (),
        **measured: float,
    ) -> None:
        self.replicas, self.estimate, self.mark, self.calls, self.id = replicas, estimate, mark, calls, id_
        self.peers, self.peer_shares = peers.leases, peers.shares
        loaded = replicas.first
        self.spec, self.device, self.holds = loaded.spec, loaded.device, replicas.holds
        self.fault_warning, self.is_isolated = fault_warning, loaded.pid != os.getpid()
        self.may_be_isolated = may_be_isolated(self.spec)
        self.facts = {"revision": id_, **loaded.facts(), "estimated_bytes": estimate.bytes, **measured}
        self.warnings = (*warnings, *loaded.warnings)
        module = None if self.is_isolated or self.spec.runs_users_code else loaded.model.module
        self._script_module = weakref.ref(module) if isinstance(module, torch.jit.ScriptModule) else None
        self.downloads = ExitStack()
        """Keeps its remote files in the cache."""
        self._own_files = files
        self._files: set[GuardedFile] = set(files)
        for peer in self.peers:
            self._files |= peer.revision._files
            peer.holder = self

        # These belong to the store, and change only under its lock.
        self.leases: set[Lease] = set()
        self.used_at = time.monotonic()
        """When its last lease came back."""
        self.is_retired = False
        self.is_withdrawn = False
        """It was not merely replaced, so no pipeline may go on using it."""

    @property
    def loaded(self) -> Instance:
        """Any replica, to read what they have in common. A call takes one through `calls.running`."""
        return self.replicas.first

    @property
    def is_stuck(self) -> bool:
        """No replica can take a call any more."""
        return not self.replicas.running

    @property
    def may_leave_garbage(self) -> bool:
        """Once it is closed. Only plain TorchScript is known to keep no weights in reference cycles."""
        return not self._script_module or self._script_module() is not None

    def was_overwritten(self) -> bool:
        """Whether a file that it or its peers have mapped was written in place."""
        return any(file.was_overwritten() for file in self._files)

    def close(self) -> None:
        try:
            self.replicas.close()
        finally:
            self.downloads.close()
            for file in self._own_files:
                file.release()
            for peer in self.peers:
                peer.release()


class Lease:
    """Keeps one revision open until it is released."""

    def __init__(self, revision: Revision, give_back: Callable[[Lease], None], *, for_pipeline: bool) -> None:
        self.revision, self._give_back, self.for_pipeline = revision, give_back, for_pipeline
        self.holder: Revision | None = None
        """The pipeline that holds it, once that has loaded."""

    def release(self) -> None:
        self.revision.replicas.let_close(self)
        self._give_back(self)

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
