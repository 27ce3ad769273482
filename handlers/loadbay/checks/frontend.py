"""What the checks ask of the frontend that will serve a config."""

from collections.abc import Iterable
from typing import Protocol

from loadbay.config import Config
from loadbay.config.deployment import Deployment
from loadbay.config.document import Document
from loadbay.failures import Failure


class Frontend(Protocol):
    def deployment(self, document: Document) -> Deployment:
        """What its keys in this file mean."""

    def check_keys(self, config: Config) -> Iterable[Failure]: ...

    def check_host(self, config: Config) -> Iterable[Failure]:
        """Whether it can start here. Only the commands ask, since a worker has been started."""
