"""How far a load has come, for the report."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar

on_progress: ContextVar[Callable[[Mapping[str, int | None]], None]] = ContextVar("on_progress")
"""Set by the thread that loads a model."""


def report_progress(**counts: int | None) -> None:
    """Add to the loading model's `progress` in the report. `None` takes an item out."""
    if listener := on_progress.get(None):
        listener(counts)
