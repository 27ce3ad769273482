"""The faults that several backends report of a model's file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from loadbay.failures import Failure, Kind, LoadError, listed
from loadbay.files.formats.file_faults import fault

if TYPE_CHECKING:  # A handler's process imports this, and may have another pydantic.
    from loadbay.config import ModelSpec


@contextmanager
def failing_at_load() -> Iterator[None]:
    """A load checks its file again. What that finds belongs to the `load` stage, not to the check."""
    try:
        yield
    except LoadError as error:
        raise LoadError(*(replace(failure, stage="load") for failure in error.failures)) from error


def saved_without_data(spec: ModelSpec, meta_tensors: int, tensors: int) -> Failure:
    message = f"{spec.path} has no data for {meta_tensors} of its {tensors} tensors, saved as meta tensors."
    hint = "Load the model's weights onto a real device, then export it again."
    return fault(spec, Kind.META_TENSOR, message, hint)


def saved_in_training_mode(spec: ModelSpec, layers: list[str]) -> Iterator[Failure]:
    if layers and not spec.training:
        message = (
            f"{spec.path} has {listed(layers)} fixed in training mode, so its answers vary or are wrong."
        )
        hint = (
            "Call `eval()` on the model, and export it again. Give any `F.dropout` `training=self.training`. "
            "If it samples on purpose, set `training: true`."
        )
        yield fault(spec, Kind.ARTIFACT_FORMAT, message, hint, training=True)
