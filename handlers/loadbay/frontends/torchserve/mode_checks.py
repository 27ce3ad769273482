"""Checks that TorchServe's keys let each model's queue and timeout work as the config says."""

import os
from collections.abc import Iterator

from loadbay.config import Config, ModelSpec
from loadbay.failures import Failure, Kind


def check_serving_mode(config: Config) -> Iterator[Failure]:
    is_continuous = config.document.top_level("continuousBatching", False)
    if is_continuous and config.deployment.workers.count > 1:
        yield siblings_warning(config)
    batch_size, response_timeout = (
        config.document.top_level("batchSize", 1),
        config.document.top_level("responseTimeout", 120),
    )
    if batch_size > 1 and config.document.top_level("maxBatchDelay", 100) == 0:
        yield Failure(
            Kind.CONFIG_INVALID,
            "TorchServe ignores `maxBatchDelay: 0`, and by default waits 100 ms for a batch to fill.",
            severity="warning",
            hint="Set `maxBatchDelay: 1`.",
            where=config.document.where("maxBatchDelay"),
        )
    for spec in config.specs.values():
        if spec.timeout and spec.timeout >= response_timeout and not is_continuous:
            yield _warning(
                spec,
                "timeout",
                f"`timeout` ({spec.timeout:g} s) is not under `responseTimeout` ({response_timeout} s), "
                "so a call gets 504 before its time is up.",
                "Raise `responseTimeout`.",
            )
        if spec.max_queue and spec.max_queue >= batch_size:
            yield _warning(
                spec,
                "max_queue",
                f"`max_queue` ({spec.max_queue}) never refuses a request, "
                f"since a worker holds at most `batchSize` ({batch_size}) of them.",
                "Lower `max_queue` or raise `batchSize`, so that other models' requests still find room.",
            )


def check_rank_ports(config: Config) -> Iterator[Failure]:
    """torchrun opens its ports before any handler runs, so the worker cannot close them."""
    if config.document.top_level("parallelType", "").lower() not in ("tp", "pp", "pptp"):
        return
    torchrun = config.document.top_level("torchrun", {})
    meets_in_a_file = "store_type=file" in os.environ.get("PET_RDZV_CONF", "")
    shares_no_store = os.environ.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") == "1"
    if torchrun.get("rdzv-backend") != "loadbay" and not (meets_in_a_file and shares_no_store):
        yield Failure(
            Kind.CONFIG_INVALID,
            "Under plain `torchserve`, torchrun listens on every interface, and takes no key.",
            severity="warning",
            hint="Add `rdzv-backend: loadbay` under `torchrun`, which opens no port. It needs torch 2.5, and "
            "loadbay installed beside TorchServe. `loadbay serve` and loadbay's image open none anyway.",
            where=config.document.where("torchrun" if torchrun else "parallelType"),
        )


def siblings_warning(config: Config) -> Failure:
    """It gives no count, since workers can be added while the archive serves."""
    return Failure(
        Kind.CONFIG_INVALID,
        "Under `continuousBatching`, a worker that has siblings finishes each batch before it returns. "
        "So models wait for each other, and streams arrive whole.",
        severity="warning",
        hint="Set `minWorkers` and `maxWorkers` to 1, and add no worker through the management API.",
        where=config.document.where("continuousBatching"),
    )


def _warning(spec: ModelSpec, key: str, message: str, hint: str) -> Failure:
    return Failure(
        Kind.CONFIG_INVALID, message, severity="warning", hint=hint, model=spec.name, where=spec.where(key)
    )
