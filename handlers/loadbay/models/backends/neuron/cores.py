"""Which NeuronCores a worker takes. No other process can use them until it exits."""

import fcntl
import os
import re
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from loadbay.config.document import Document
from loadbay.failures import Failure, Kind, LoadError
from loadbay.host.state_dir import make_private

NUM_CORES, VISIBLE_CORES = "NEURON_RT_NUM_CORES", "NEURON_RT_VISIBLE_CORES"


@dataclass(frozen=True)
class WorkerCores:
    count: int
    """0 stands for every core of the host."""
    variable: str | None = None
    """The environment variable that sets the count, if the operator set one."""
    given: range | None = None
    """The cores of NEURON_RT_VISIBLE_CORES, which the workers divide."""

    @property
    def setting(self) -> str:
        return f"{self.variable}={_operators_value(self.variable or '')[:80]}"


_replaced: dict[str, tuple[str, str]] = {}
"""For each variable that this process has set: its value now, and the operator's."""
_locks = ExitStack()


def core_index(device: object) -> int | None:
    """The N of `neuron:N`."""
    found = re.fullmatch(r"neuron:(\d{1,3})", str(device).strip().lower())
    return int(found[1]) if found else None


def worker_cores(document: Document) -> WorkerCores:
    """The cores that each worker takes. Raises `ValueError` for a variable that the runtime refuses."""
    if visible := _operators_value(VISIBLE_CORES):
        given, workers = _core_range(visible), document.deployment.workers
        share = len(given) if workers.is_guess else max(1, len(given) // workers.count)
        return WorkerCores(share, VISIBLE_CORES, given)
    if number := _operators_value(NUM_CORES):
        if not re.fullmatch(r"[0-9]{1,4}", number):
            raise ValueError(f"{NUM_CORES} is `{number[:80]}`, which is not a number of cores.")
        return WorkerCores(int(number), NUM_CORES)
    return WorkerCores(1 + max(_named_cores(document), default=0))


def reserve(document: Document) -> None:
    """Limit the worker's cores before the runtime starts. By default the first worker would get them all."""
    cores = worker_cores(document)
    if not cores.variable:
        _replace(NUM_CORES, str(cores.count))
    elif cores.given and cores.count < len(cores.given) and VISIBLE_CORES not in _replaced:
        share = _claim_share(cores.given, cores.count)
        _replace(VISIBLE_CORES, f"{share[0]}-{share[-1]}" if len(share) > 1 else str(share[0]))


def _claim_share(given: range, count: int) -> range:
    """The first run of cores that no other worker has locked. The locks end with the process."""
    folder = make_private(Path(tempfile.gettempdir(), f"loadbay-{os.getuid()}"), "neuron-cores")
    for first in range(given.start, given.stop - count + 1, count):
        share = range(first, first + count)
        with suppress(BlockingIOError), ExitStack() as locks:
            for core in share:
                lock = locks.enter_context((folder / str(core)).open("ab"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _locks.push(locks.pop_all())
            return share
    message = f"Other workers hold the NeuronCores of {VISIBLE_CORES}, {given[0]} to {given[-1]}."
    hint = "Run no more workers than minWorkers, or widen the range."
    details = {"runtime": "neuron"}
    raise LoadError(
        Failure(Kind.DEVICE_UNAVAILABLE, message, stage="load", hint=hint, retryable=True, details=details)
    )


def _operators_value(variable: str) -> str:
    value = os.environ.get(variable, "").strip()
    ours, theirs = _replaced.get(variable, (None, ""))
    return theirs if value == ours else value


def _replace(variable: str, value: str) -> None:
    _replaced[variable] = (value, _operators_value(variable))
    os.environ[variable] = value


def _named_cores(document: Document) -> list[int]:
    """The cores that any model names, lazy ones included, since a worker cannot take more later."""
    data = document.data if isinstance(document.data, dict) else {}
    models = data.get("models")
    entries = [data.get("loadbay"), *(models.values() if isinstance(models, dict) else ())]
    indices = (core_index(entry.get("device")) for entry in entries if isinstance(entry, dict))
    return [index for index in indices if index is not None]


def _core_range(text: str) -> range:
    cores: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*([0-9]{1,4})(?:-([0-9]{1,4}))?\s*", part)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not span or (cores and span.start != cores[-1] + 1):
            raise ValueError(f"{VISIBLE_CORES} is `{text[:80]}`, which is not a run of cores such as `2-3`.")
        cores += span
    return range(cores[0], cores[-1] + 1)
