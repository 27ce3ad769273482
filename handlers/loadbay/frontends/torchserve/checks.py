"""The checks, for a config that TorchServe will serve."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from loadbay.checks.offline import CheckResult, examine
from loadbay.config import Config
from loadbay.config.deployment import Deployment
from loadbay.config.document import Document
from loadbay.failures import Failure
from loadbay.frontends.torchserve.deployment import deployment_of
from loadbay.frontends.torchserve.gpu_checks import check_frontend_gpus, check_system_metrics
from loadbay.frontends.torchserve.java import check_java
from loadbay.frontends.torchserve.key_checks import check_frontend
from loadbay.frontends.torchserve.mode_checks import check_rank_ports, check_serving_mode
from loadbay.host.properties import default_properties


@dataclass(frozen=True)
class TorchServe:
    properties: Mapping[str, str] = field(default_factory=default_properties)

    def deployment(self, document: Document) -> Deployment:
        return deployment_of(document, self.properties)

    def check_keys(self, config: Config) -> Iterator[Failure]:
        yield from check_frontend(config.document)
        yield from check_serving_mode(config)

    def check_host(self, config: Config) -> Iterator[Failure]:
        yield from check_frontend_gpus(config)
        yield from check_rank_ports(config)
        yield from check_java()
        yield from check_system_metrics()


def check(path: str | os.PathLike[str]) -> CheckResult:
    """Check a folder, config file, `.mar` or `.tar.gz` without running its code. Only LLMs import torch."""
    return examine(Path(path), TorchServe())
