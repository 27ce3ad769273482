"""The reasons not to load a model that a plain check does not look for. `check --load` shares them."""

from collections.abc import Iterator
from contextlib import suppress

from loadbay.checks.model_files import weight_files
from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind
from loadbay.files.file_id import file_id
from loadbay.files.formats.identify import COPY_AGAIN


def damaged_files(spec: ModelSpec) -> Iterator[Failure]:
    """Damage inside a record leaves the headers sound. An existing archive is verified as it is unpacked."""
    for path in weight_files(spec, None) if spec.task != "handler" else ():
        with suppress(OSError):  # The model's check reports a file that cannot be read.
            if path.is_file() and (record := file_id(path).damaged_record):
                name = spec.path if path == spec.file else f"{spec.path}/{path.name}"
                message = f"{name} is damaged: its record {record} does not match its CRC."
                where = spec.where("path")
                yield Failure(Kind.ARTIFACT_CORRUPT, message, hint=COPY_AGAIN, model=spec.name, where=where)


def upstream_failure(spec: ModelSpec, peer: str) -> Failure:
    return Failure(
        Kind.UPSTREAM_FAILED,
        f"{'Its member is' if spec.split else 'It uses'} `{peer}`, which failed to load.",
        hint=f"Fix `{peer}`; its own failure says how.",
        where=spec.where("split" if spec.split else "uses"),
        details={"upstream": peer},
    )
