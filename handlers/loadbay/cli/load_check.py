"""`check --load`: loads each model in a process of its own, so that a crash or a hang costs it alone."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from graphlib import TopologicalSorter

from loadbay.checks import Findings, check_model
from loadbay.config import ModelSpec, Settings
from loadbay.engine.crash.crash_report import child_death
from loadbay.engine.lifecycle.load_checks import damaged_files, upstream_failure
from loadbay.failures import Failure, Kind, LoadError, Stage, errors
from loadbay.host.processes.launcher import Launch, launcher
from loadbay.host.processes.process import Process
from loadbay.models.downloads import Downloads, with_urls

_STARTUP_SECONDS = 300
_TRIAL = "loadbay.cli.trial_load"


def load_each(findings: Findings) -> Iterator[Failure]:
    if findings.blocking:
        return
    faulty = {failure.model for failure in errors(findings.failures)}
    specs = {name: spec for name, spec in findings.config.specs.items() if name not in faulty}
    chains: dict[str, list[ModelSpec]] = {}  # for each model that loaded: its peers in order, then itself
    settings = findings.config.settings
    with ExitStack() as held:
        held.callback(launcher.stop_idle_servers)
        for name in TopologicalSorter({name: spec.needs for name, spec in specs.items()}).static_order():
            if not (spec := specs.get(name)):
                continue
            if spec.split:  # A pipeline is tried with the member that has the most traffic.
                if loaded := [one for one, share in spec.split.items() if share and one in chains]:
                    chains[name] = [*chains[max(loaded, key=spec.split.__getitem__)], spec]
                continue
            failures = [upstream_failure(spec, peer) for peer in spec.uses if peer not in chains]
            if spec.needs_download and not failures:
                spec, failures = _downloaded(spec, settings, held)
            chain = {one.name: one for peer in spec.uses for one in chains.get(peer, [])} | {name: spec}
            failures = failures or list(damaged_files(spec)) or _in_process(list(chain.values()), settings)
            yield from (replace(f, model=name, where=f.where or spec.where()) for f in failures)
            if not errors(failures):
                chains[name] = list(chain.values())


def _downloaded(spec: ModelSpec, settings: Settings, held: ExitStack) -> tuple[ModelSpec, list[Failure]]:
    try:
        copy = Downloads(settings.cache_size).local_copy(spec, held)
    except LoadError as error:
        return spec, list(error.failures)
    return copy, [with_urls(failure, copy) for failure in errors(check_model(copy, digest=True))]


def _in_process(chain: list[ModelSpec], settings: Settings) -> list[Failure]:
    stages: list[Stage] = ["load"]
    failures: Sequence[Failure]
    with Process(chain[-1].name, time.monotonic() + _STARTUP_SECONDS, is_logged=False) as process:
        process.callbacks["stage"] = stages.append
        try:
            process.start(Launch(modules=[_TRIAL]))
            process.call(f"{_TRIAL}:set_up", chain, settings)
            for spec in chain:
                process.deadline = time.monotonic() + spec.load_timeout
                failures = process.call(f"{_TRIAL}:load", spec)
        except LoadError as error:
            failures = error.failures
        except EOFError:
            failures = [child_death(*process.ending(), stages[-1])]
        except TimeoutError:
            message = f"It was not ready within its `load_timeout` of {chain[-1].load_timeout:g} s."
            hint = "Raise `load_timeout`, or find what it waits for."
            failures = [Failure(Kind.TIMEOUT, message, hint=hint)]
    return [replace(failure, stage=stages[-1]) for failure in failures]
