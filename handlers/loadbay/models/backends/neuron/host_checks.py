"""Checks that this host can run a Neuron model: its package, its devices, and cores for every worker."""

from collections.abc import Iterator
from importlib.util import find_spec

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, Severity
from loadbay.files.formats.file_faults import fault
from loadbay.host.neuron import host_core_numbers, inventory
from loadbay.models.backends.neuron.compiled import INF1, NEURONX, compiled_for_neuron
from loadbay.models.backends.neuron.cores import NUM_CORES, WorkerCores, core_index, worker_cores
from loadbay.models.backends.neuron.runtime import package_for, package_of

_INSTANCES = {INF1: "inf1", NEURONX: "inf2 or trn"}


def check_package(spec: ModelSpec) -> Iterator[Failure]:
    package, family = package_for(spec), inventory().family
    needs = f"{spec.path or spec.class_} needs {package}, on an {_INSTANCES[package]} instance"
    details = {"runtime": "neuron", "module": package, "family": family}
    if family and package_of(family) != package:
        hint = f"Compile it again with {package_of(family)}, or serve it on {_INSTANCES[package]}."
        yield fault(spec, Kind.ARTIFACT_FORMAT, f"{needs}, and this host is {family}.", hint, **details)
    elif not find_spec(package):
        hint = f"Install {package.replace('_', '-')} from AWS's Neuron index, in the server's environment."
        message = f"{needs}, and that package is not installed."
        yield fault(spec, Kind.DEPENDENCY_MISSING, message, hint, **details)


def check_cores(spec: ModelSpec) -> Iterator[Failure]:
    device = spec.wanted_device
    if device.startswith(("cpu", "cuda")):
        message = f"`device` is {device}, but {spec.path} is compiled for Neuron, and runs nowhere else."
        yield _failure(spec, message, "Give it `device: auto` or `device: neuron:0`.", Kind.CONFIG_INVALID)
    if spec.class_ and not compiled_for_neuron(spec.file):
        yield from check_package(spec)
    host = inventory()
    if not host.devices:
        hint = "Use an inf or trn instance with aws-neuronx-dkms, and pass /dev/neuron* to the container."
        yield _failure(spec, "It needs a Neuron device, and there is no /dev/neuron* here.", hint)
        return
    try:
        taken = worker_cores(spec.document)
    except ValueError as error:
        yield _failure(spec, str(error), "Correct it, or unset it.", Kind.CONFIG_INVALID)
        return
    if device != "none" or taken.variable:
        yield from _check_core_index(spec, taken, host.cores)
        yield from _check_core_count(spec, taken, host.cores)


def _check_core_index(spec: ModelSpec, taken: WorkerCores, cores: int | None) -> Iterator[Failure]:
    core, held = core_index(spec.wanted_device), taken.count or cores
    if core is not None and held and core >= held:
        message = f"`device` is neuron:{core}, but with {taken.setting} a worker's last core is {held - 1}."
        hint = f"The number counts from the worker's own first core. Lower it, or unset {taken.variable}."
        yield _failure(spec, message, hint)


def _check_core_count(spec: ModelSpec, taken: WorkerCores, cores: int | None) -> Iterator[Failure]:
    workers = spec.deployment.workers
    severity: Severity = "warning" if workers.is_guess else "error"
    counted = f"{workers.count} workers ({workers.reason})"
    wanted = taken.given or range(taken.count)
    is_divided = taken.given and not workers.is_guess and spec.wanted_device != "none"
    if cores is not None and wanted.stop > cores and not host_core_numbers().issuperset(wanted):
        cause = taken.setting if taken.variable else f"`device: neuron:{taken.count - 1}` in the config"
        numbered = host_core_numbers() if taken.given else set(range(cores))
        absent = max(set(wanted) - numbered)
        message = (
            f"A worker needs core {absent} for {cause}; the first here is {min(numbered, default=0)}, "
            f"and the last is {max(numbered, default=0)}."
        )
        yield _failure(spec, message, "Name only cores of the devices in /dev.", host_cores=cores)
    elif is_divided:
        if workers.count > len(wanted):
            message = f"{counted} need a NeuronCore each, and {taken.setting} names {len(wanted)}."
            hint = f"Set minWorkers and maxWorkers to {len(wanted)} or fewer."
            yield _failure(spec, message, hint, workers=workers.count)
    elif workers.count > 1 and (taken.given or not taken.count):
        message = f"With {taken.setting}, {counted} ask for the same NeuronCores, and only one can have them."
        hint = f"Unset it, or give each worker a number of free cores with {NUM_CORES}."
        if taken.given:
            hint = "For the workers to divide them, set minWorkers and maxWorkers, and not `device: none`."
        yield _failure(spec, message, hint, severity=severity, workers=workers.count)
    elif cores is None:
        message = "The NeuronCores could not be counted, so there may be too few for the workers."
        yield _failure(spec, message, "Mount /sys, or put neuron-ls on PATH.", severity="warning")
    elif (needed := workers.count * taken.count) > cores:
        message = f"{counted} need {needed} NeuronCores, {taken.count} each, and this host has {cores}."
        hint = f"Set minWorkers and maxWorkers to {cores // taken.count} or fewer."
        numbers = {"workers": workers.count, "cores_per_worker": taken.count, "host_cores": cores}
        yield _failure(spec, message, hint, Kind.DEVICE_UNAVAILABLE, severity, **numbers)


def _failure(
    spec: ModelSpec,
    message: str,
    hint: str,
    kind: Kind = Kind.DEVICE_UNAVAILABLE,
    severity: Severity = "error",
    **details: int,
) -> Failure:
    return Failure(
        kind,
        message,
        severity=severity,
        hint=hint,
        model=spec.name,
        where=spec.device_where,
        details={"runtime": "neuron", **details},
    )
