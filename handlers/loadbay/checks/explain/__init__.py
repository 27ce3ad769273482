"""Finds the load failures and the serving faults in a log of any length, in bounded memory."""

from typing import TextIO

from loadbay.checks.explain.root_causes import distinct_failures
from loadbay.checks.explain.worker_streams import occurrences
from loadbay.failures.failure import Failure

__all__ = ["explain_log"]


def explain_log(stream: TextIO) -> list[Failure]:
    """Each distinct failure once, root cause first, with `details["count"]`."""
    return distinct_failures(occurrences(stream))
