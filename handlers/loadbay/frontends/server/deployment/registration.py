"""What a registration asks for, and the settings that a model gets from it by TorchServe's rules."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from loadbay.config.document import Document
from loadbay.frontends.server.deployment.properties import Settings
from loadbay.host.properties import json_section

RUNTIMES = ("python", "python3", "LSP")


class Tuning(NamedTuple):
    min_workers: int
    max_workers: int
    batch_size: int
    max_batch_delay: int
    """In milliseconds."""
    response_timeout: int
    startup_timeout: int


SNAPSHOT_KEYS = (
    "minWorkers",
    "maxWorkers",
    "batchSize",
    "maxBatchDelay",
    "responseTimeout",
    "startupTimeout",
)
"""What TorchServe calls the fields of a `Tuning`."""


@dataclass(frozen=True)
class Registration:
    """The parameters of `POST /models`. None means that one was not given."""

    url: str | None = None
    """A workflow's function has none, and its `handler` is `/FOLDER/FILE.py:FUNCTION`."""
    model_name: str | None = None
    handler: str | None = None
    runtime: str | None = None
    batch_size: int | None = None
    max_batch_delay: int | None = None
    initial_workers: int | None = None
    response_timeout: int | None = None
    startup_timeout: int | None = None
    synchronous: bool = True
    s3_sse_kms: bool = False

    # No client sets the rest.
    at_startup: bool = False
    fallback_name: str | None = None
    """For an archive whose manifest has no name."""
    restored: Tuning | None = None
    """From a snapshot. It beats every other setting."""
    is_default: bool = False


def tuning_of(asked: Registration, name: str, version: str, config: Document, settings: Settings) -> Tuning:
    """`config` is the archive's own YAML file."""
    if asked.restored:
        return asked.restored
    block = json_section(settings.text("models"), name, version) or {}

    def own(key: str) -> int:
        return max(0, int(config.top_level(key, 0)))

    def listed(key: str, default: int) -> int:
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            return max(0, int(block[key])) or default
        return default

    def batching(given: int | None, key: str, default: int) -> int:
        return given if given is not None and given >= 0 else own(key) or listed(key, default)

    def timeout(given: int | None, key: str, server_key: str) -> int:
        if isinstance(config.data, dict):  # Any YAML file brings timeouts of its own.
            return own(key) or 120
        return listed(key, given if given is not None and given >= 0 else settings.number(server_key))

    if 0 < own("minWorkers") <= own("maxWorkers"):
        least, most = own("minWorkers"), own("maxWorkers")
    elif asked.at_startup:
        least, most = (listed(key, settings.default_workers) for key in ("minWorkers", "maxWorkers"))
    elif asked.initial_workers is None:
        least = most = settings.number("default_workers_per_model")
    else:
        least = most = max(0, asked.initial_workers)
    return Tuning(
        least,
        most,
        batching(asked.batch_size, "batchSize", 1),
        batching(asked.max_batch_delay, "maxBatchDelay", 100),
        timeout(asked.response_timeout, "responseTimeout", "default_response_timeout"),
        timeout(asked.startup_timeout, "startupTimeout", "default_startup_timeout"),
    )
