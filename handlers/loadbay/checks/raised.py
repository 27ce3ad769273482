"""Turns an exception that a check raised into failures."""

from dataclasses import replace

from loadbay.failures import Failure, Kind, diagnose


def check_failures(error: Exception) -> list[Failure]:
    """Diagnose the error, leaving out mentions of a load and its log, since a check has neither."""
    return [_at_check_stage(failure) for failure in diagnose(error)]


def _at_check_stage(failure: Failure) -> Failure:
    if failure.kind is Kind.UNKNOWN and failure.cause:
        return replace(failure, stage="check", message=f"The check raised {failure.cause}", hint=None)
    return replace(failure, stage="check")
