"""The faults that several backends report of a model's file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from loadbay.failures import Failure, Kind, LoadError, errors, listed
from loadbay.files.formats.file_faults import fault
from loadbay.files.formats.identify import COPY_AGAIN
from loadbay.files.formats.torchscript import DamagedArchive
from loadbay.files.formats.zips import OverLimit

if TYPE_CHECKING:  # A handler's process imports this, and may have another pydantic.
    from loadbay.config import ModelSpec


@contextmanager
def failing_at_load() -> Iterator[None]:
    """A load checks its file again. What that finds belongs to the `load` stage, not to the check."""
    try:
        yield
    except LoadError as error:
        raise LoadError(*(replace(failure, stage="load") for failure in error.failures)) from error


def model_file(spec: ModelSpec, wanted: str) -> Path:
    """The entry's file. `wanted` names the kind of file, for the hint if it has no `path`."""
    if spec.file is None:
        raise LoadError(fault(spec, Kind.CONFIG_INVALID, "`path` is missing.", f"Name {wanted}."))
    return spec.file


@contextmanager
def reading_headers(spec: ModelSpec, own_loading: str) -> Iterator[None]:
    """Turn a damaged or oversized file into a `LoadError`. `own_loading` says how a class would load it."""
    try:
        yield
    except DamagedArchive as error:
        message = f"{spec.path} is damaged: {error}."
        raise LoadError(fault(spec, Kind.ARTIFACT_CORRUPT, message, COPY_AGAIN)) from error
    except OverLimit as error:
        hint = f"If the file is sound, {own_loading} in your own `class`."
        raise LoadError(fault(spec, Kind.ARTIFACT_FORMAT, f"{spec.path} {error}.", hint)) from error


def raise_errors(failures: Iterable[Failure]) -> None:
    if found := errors(failures):
        raise LoadError(*found)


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
