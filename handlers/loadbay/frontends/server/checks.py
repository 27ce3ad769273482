"""What TorchServe's keys in a config mean to this server."""

from collections.abc import Iterable
from dataclasses import replace

from loadbay.config import Config
from loadbay.config.deployment import Deployment, Workers
from loadbay.config.document import Document
from loadbay.failures import Failure
from loadbay.frontends.torchserve.deployment import batch_limit, deployment_of
from loadbay.frontends.torchserve.key_checks import check_values

_FRONTEND_BYTES = 60 << 20
_BATCH_SIZE = 8


class OwnServer:
    def deployment(self, document: Document) -> Deployment:
        deployment = deployment_of(document, {"default_workers_per_model": "1"})
        count = document.top_level("minWorkers", 0)
        return replace(
            deployment,
            workers=Workers(max(1, count), deployment.ranks, "minWorkers" if count > 0 else "the default"),
            batch_size=batch_limit(document) or _BATCH_SIZE,
            frontend_bytes=_FRONTEND_BYTES,
        )

    def check_keys(self, config: Config) -> Iterable[Failure]:
        return check_values(config.document)

    def check_host(self, config: Config) -> Iterable[Failure]:
        return ()
