"""What the worker calls in the process of an isolated model."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from loadbay.api.job import Outcome
from loadbay.config import ModelSpec, Settings
from loadbay.engine.isolation import proxies
from loadbay.engine.lifecycle.attempt import failures_of
from loadbay.engine.lifecycle.load_sequence import Loaded, load_model
from loadbay.engine.runtime.allocator import apply_allocator
from loadbay.failures import Failure, LoadError, Stage
from loadbay.host.processes.channel import portable
from loadbay.host.processes.child import ask_parent
from loadbay.host.processes.launcher import launcher
from loadbay.host.telemetry.progress import on_progress
from loadbay.host.telemetry.tags import subject
from loadbay.model import BadRequest, Request
from loadbay.models.backends.registry import register

_loaded: Loaded


class Summary(NamedTuple):
    """What the worker needs to know of a loaded model."""

    bytes: int
    holds: Mapping[torch.device, int]
    facts: dict[str, Any]
    warnings: Sequence[Failure]
    generates: bool


def set_up_torch(settings: Settings, spec: ModelSpec, backend: tuple[str, str], threads: int) -> None:
    register(*backend)
    torch.set_num_threads(threads)
    os.environ.setdefault("RAYON_NUM_THREADS", str(threads))  # the tokenizers' pool
    apply_allocator(settings, spec.document)  # The worker has reported what is refused.


def load(spec: ModelSpec, devices: Mapping[str, torch.device], tune_until: float | None) -> Summary:
    """`devices` has the model's own, and those of its peers."""
    global _loaded
    subject.set(spec.name)
    on_progress.set(partial(ask_parent, "progress"))
    peers = {
        name: proxies.RemoteModel(partial(ask_parent, "peer", name), devices[name]) for name in spec.uses
    }
    stage: Stage = "load"

    def enter(next_stage: Stage) -> None:
        nonlocal stage
        stage = next_stage
        ask_parent("stage", stage)

    try:
        _loaded = load_model(spec, devices[spec.name], peers, enter, tune_until)
    except BaseException as error:
        raise LoadError(*failures_of(error, spec, stage, ask_parent("output"))) from None
    launcher.stop_idle_servers()  # Tuning's export may have started one.
    generates = _loaded.generator is not None
    return Summary(_loaded.bytes, dict(_loaded.holds), _loaded.facts(), _loaded.warnings, generates)


def run_batch(requests: Sequence[Request], threads: int) -> dict[int, Outcome]:
    outcomes: dict[int, Outcome] = {}

    def deliver(index: int, outcome: Outcome) -> None:
        outcomes[index] = portable(outcome) if isinstance(outcome, BadRequest) else outcome

    _loaded.run_batch(requests, deliver, partial(ask_parent, "part"), threads)
    return outcomes


def use(*arguments: Any) -> Any:
    return proxies.use(_loaded.model, *arguments)
