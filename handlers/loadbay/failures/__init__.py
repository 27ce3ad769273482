"""What went wrong, as data."""

from loadbay.failures.diagnosis import diagnose, recognise
from loadbay.failures.failure import Failure, Kind, LoadError, Severity, Stage, by_model, errors
from loadbay.failures.wording import (
    counted,
    did_you_mean,
    human_bytes,
    listed,
    printable,
    summary,
    traceback_text,
)

__all__ = [
    "Failure",
    "Kind",
    "LoadError",
    "Severity",
    "Stage",
    "by_model",
    "counted",
    "diagnose",
    "did_you_mean",
    "errors",
    "human_bytes",
    "listed",
    "printable",
    "recognise",
    "summary",
    "traceback_text",
]
