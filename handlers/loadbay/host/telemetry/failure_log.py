"""Failures in the log."""

import json
import logging
from collections.abc import Iterable

from loadbay.failures import Failure

log = logging.getLogger("loadbay")


def log_failures(failures: Iterable[Failure]) -> None:
    """Log each failure as a line of JSON, which `loadbay explain` and log collectors read."""
    for failure in failures:
        level = logging.ERROR if failure.severity == "error" else logging.WARNING
        log.log(level, "loadbay: failure %s", json.dumps(failure.to_dict()))
