"""A model's ONNX file, and the files of external data that it names."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.file_faults import fault, sound_format
from loadbay.files.formats.identify import COPY_AGAIN, FAILED_TRANSFERS, Format, by_first_bytes
from loadbay.files.formats.onnx import Graph, read_graph
from loadbay.files.formats.protobuf import DamagedMessage
from loadbay.files.stamps import until_changed
from loadbay.models.backends.files import model_file, reading_headers

if TYPE_CHECKING:
    from loadbay.config import ModelSpec

_MOST_REPORTED = 5
_SAVE_AGAIN = (
    "Save the model again with its data beside it: onnx.save(model, path, save_as_external_data=True)."
)


def graph_of(spec: ModelSpec) -> Graph:
    """The model's graph. A fault in its file raises `LoadError`."""
    path = _path(spec)
    if (found := sound_format(spec, path, spec.path)) not in (Format.ONNX, Format.OTHER):
        hint = "Point `path` at the .onnx file." if found is Format.FOLDER else "Remove `backend`."
        raise LoadError(fault(spec, Kind.ARTIFACT_FORMAT, f"{spec.path} is {found.value}, not ONNX.", hint))
    try:
        with reading_headers(spec, "give it to onnxruntime.InferenceSession"):
            return _graph(path)
    except DamagedMessage as error:
        what = "is truncated or damaged" if found is Format.ONNX else "is damaged, or is not ONNX"
        message = f"{spec.path} {what}: {error}."
        raise LoadError(fault(spec, Kind.ARTIFACT_CORRUPT, message, COPY_AGAIN)) from error


def external_files(spec: ModelSpec) -> list[Path]:
    """The files of external data that the model may use, whether or not they exist."""
    path = _path(spec)
    return [path.parent / name for name in graph_of(spec).external if not _leaves_folder(path, name)]


def total_bytes(spec: ModelSpec) -> int:
    return sum(file.stat().st_size for file in {_path(spec), *external_files(spec)})


def check_external_data(spec: ModelSpec, graph: Graph) -> Iterator[Failure]:
    """A model may have a file for each weight, so only the first few faults are reported."""
    faults = (_fault_of(spec, name, size) for name, size in graph.external.items())
    yield from list(filter(None, faults))[:_MOST_REPORTED]


def _fault_of(spec: ModelSpec, name: str, needed: int) -> Failure | None:
    file, lead = _path(spec).parent / name, f"{spec.path} keeps weights in {name[:200]}"
    if _leaves_folder(_path(spec), name):
        hint = "Replace the link with the file itself." if _is_plain(name) else _SAVE_AGAIN
        return fault(spec, Kind.ARTIFACT_FORMAT, f"{lead}, which leads out of its folder.", hint, file=name)
    if not file.is_file():
        hint = "Put that file beside the model, under that name. In an archive, it must be packed too."
        return fault(spec, Kind.ARTIFACT_MISSING, f"{lead}, which is missing.", hint, file=name)
    with file.open("rb") as content:
        found = by_first_bytes(content)
    if (size := file.stat().st_size) < needed:
        problem = (
            f"is {found.value}" if found in FAILED_TRANSFERS else f"has {size:,} of its {needed:,} bytes"
        )
        hint = FAILED_TRANSFERS.get(found, COPY_AGAIN)
        return fault(spec, Kind.ARTIFACT_CORRUPT, f"{lead}, which {problem}.", hint, file=name)
    return None


def _leaves_folder(model: Path, name: str) -> bool:
    """ONNX Runtime also allows the folder that the model's own link leads to, as in the hub's cache."""
    if not _is_plain(name):
        return True
    real = Path(os.path.realpath(model.parent / name))
    return not any(real.is_relative_to(folder) for folder in (model.parent.resolve(), model.resolve().parent))


def _is_plain(name: str) -> bool:
    return not name.startswith("/") and ".." not in PurePosixPath(name).parts


def _path(spec: ModelSpec) -> Path:
    return model_file(spec, "an .onnx file")


@until_changed
def _graph(path: Path) -> Graph:
    with path.open("rb") as file:
        return read_graph(file)
