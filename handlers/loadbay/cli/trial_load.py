"""What `check --load` calls in its child process, which plays the part of a worker."""

import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from loadbay.config import ModelSpec, Settings
from loadbay.engine.follower import start_ranks
from loadbay.engine.isolation.isolated import Isolation
from loadbay.engine.lifecycle.isolation_policy import is_to_be_isolated
from loadbay.engine.lifecycle.load_sequence import load_model
from loadbay.engine.lifecycle.loader import LoadRequest
from loadbay.engine.lifecycle.replicas import Instance, Replicas
from loadbay.engine.runtime.allocator import apply_allocator
from loadbay.engine.runtime.placement import assigned_device, first_gpu_id, place
from loadbay.failures import Failure, Kind, LoadError, diagnose
from loadbay.host.processes.child import ask_parent
from loadbay.host.processes.launcher import Launch, launcher
from loadbay.models.backends.registry import backend_for

_isolation: Isolation
_loaded: dict[str, Instance] = {}
_replicas: list[Replicas] = []
"""Held so that their files last as long as this process."""


def set_up(chain: Sequence[ModelSpec], settings: Settings) -> None:
    global _isolation
    sys.dont_write_bytecode = True
    if any(spec.wants_process for spec in chain):
        launcher.split_off_server()
    _isolation = Isolation(settings, Launch())
    if any(backend_for(spec).uses_ranks for spec in chain):
        start_ranks(chain[0].deployment.ranks)
    if refused := apply_allocator(settings, chain[0].document):
        raise LoadError(*refused)


def load(spec: ModelSpec) -> Sequence[Failure]:
    """Load a model, after those that it uses, and return its warnings."""
    if spec.split:
        _loaded[spec.name] = _loaded[max(spec.split.keys() & _loaded, key=spec.split.__getitem__)]
        return ()
    try:
        _loaded[spec.name] = _load(spec)
    except BaseException as error:  # SystemExit too
        found = diagnose(error, ask_parent("output"))
        # There is no log for a hint to point to.
        raise LoadError(*(replace(f, hint=None) if f.kind is Kind.UNKNOWN else f for f in found)) from None
    return _loaded[spec.name].warnings


def _load(spec: ModelSpec) -> Instance:
    os.chdir(spec.folder)  # as in a worker
    peers = {peer: _loaded[peer].model for peer in spec.uses}
    device = place(spec, assigned_device(first_gpu_id()), peers.values())
    on_stage = partial(ask_parent, "stage")
    if not is_to_be_isolated(spec, None):
        return load_model(spec, device, peers, on_stage)
    request = LoadRequest(spec, [device], lambda: peers, lambda *_: None, may_tune=False)
    _replicas.append(_isolation(request, on_stage, time.monotonic() + spec.load_timeout))
    return _replicas[-1].first
