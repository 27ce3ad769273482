"""What the frontend and a worker tell each other. A frame is a pickled list of messages, after its length."""

import pickle
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from loadbay.api.call import Call
from loadbay.failures import Failure
from loadbay.frontends.server.custom_metrics import MetricRules

_LENGTH = struct.Struct("Q")

SLOTS = 1 << 14
RUNNING_BYTES = 8 * SLOTS
"""Both map a float for each slot. The worker puts the time in a call's slot just before the call runs."""


@dataclass(frozen=True)
class Served:
    """A folder with a config, and the name under which it is served."""

    folder: Path
    name: str
    version: str = "1.0"
    config_name: str | None = None
    properties: Mapping[str, str] = field(default_factory=dict)
    """Those of TorchServe's config.properties that existing handlers see."""
    metrics_config: str | None = None
    envelope: str | None = None
    metric_rules: MetricRules = field(default_factory=MetricRules)
    stock_errors: bool = False
    """It stands in for a TorchServe deployment: existing handlers' errors and full queues are worded as
    TorchServe's, `max_queue` counts only the requests that wait, and the config may have no models."""

    @property
    def archive(self) -> str:
        return f"{self.name}/{self.version}"


class Start(NamedTuple):
    """The first message to each rank."""

    served: Served
    server: str
    worker: int
    workers: int
    group: str
    rank: int
    ranks: int
    gpu: int | None
    max_response_bytes: int
    is_restart: bool


class Run(NamedTuple):
    slot: int
    call: Call


class Cancel(NamedTuple):
    id: str


class Acknowledge(NamedTuple):
    id: str
    size: int


class ApplyEdits(NamedTuple):
    number: int


class Applied(NamedTuple):
    """The answer to `ApplyEdits`. A `Listing` follows it in the same frame."""

    number: int


class Checked(NamedTuple):
    """A worker's first message."""

    failures: Sequence[Failure]
    can_serve: bool
    state_dir: Path


class Refused(NamedTuple):
    """The worker is about to exit, since the config tells it not to serve without a model that has failed."""

    reason: str
    failures: Sequence[Failure]


class Retiring(NamedTuple):
    """The worker can no longer use its GPU, and exits once it has answered the calls that it has."""


class Listed(NamedTuple):
    state: str
    max_queue: int | None
    is_handler: bool
    replicas: int = 0


class Listing(NamedTuple):
    """The worker takes calls. It sends this again whenever a part of it changes."""

    models: Mapping[str, Listed]
    default: str | None
    has_page: bool = True


def frame(messages: list[Any]) -> bytes:
    data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


def read_frame(stream: IO[bytes]) -> list[Any]:
    """Empty once the other end has closed."""
    try:
        (size,) = _LENGTH.unpack(stream.read(_LENGTH.size))
        data = stream.read(size)
    except (struct.error, OSError):
        return []
    return list(pickle.loads(data)) if len(data) == size else []


def take_frames(buffer: bytearray) -> list[Any]:
    """The messages of the whole frames at the buffer's start, which are removed from it."""
    messages = []
    while len(buffer) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
        if len(buffer) < end:
            break
        messages += pickle.loads(buffer[_LENGTH.size : end])
        del buffer[:end]
    return messages
