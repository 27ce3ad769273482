"""The index of a file written by `torch.export.save`: its version, operators and weights."""

import json
import os
import re
from dataclasses import dataclass
from typing import Any, BinaryIO

from loadbay.files.formats.torchscript import DamagedArchive, Record, locate_records
from loadbay.files.formats.training_mode import in_exported_graph
from loadbay.files.formats.zips import ZIP_ERRORS, OverLimit, open_zip

FLAT_GRAPH = "serialized_exported_program.json"
"""Up to torch 2.7 the zip had no root folder."""

_GRAPH = "models/model.json"
_TABLES = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
_WEIGHTS = ("data/weights/", "data/constants/", "serialized_state_dict", "serialized_constants")
_MAX_JSON_BYTES = 256 << 20
_OPERATOR = re.compile(rb'"target": ?"torch\.ops\.(\w+)\.(\w+)')
_TORCH_VERSION = re.compile(rb'"torch_version": ?"(\d+)\.(\d+)')
# By ScalarType, from torch/_export/serde/schema.py. Every other type takes one byte.
_WIDTHS = {3: 2, 4: 4, 5: 8, 6: 2, 7: 4, 8: 8, 9: 4, 10: 8, 11: 16, 13: 2, 28: 2, 34: 4, 35: 8}


class NoProgram(Exception):
    """The archive is sound, but holds compiled code or nothing in place of a graph."""


@dataclass(frozen=True)
class ProgramIndex:
    torch_version: tuple[int, int] | None
    operators: dict[str, str]
    """One example of an operator for each namespace."""
    weight_bytes: int
    tensors: dict[str, Record]
    """The tensors that are saved as plain bytes, by their names in the module."""
    meta_tensors: int
    """How many were saved on the meta device, without data."""
    all_plain: bool
    """Whether every weight is saved as plain bytes, and none inside a pickle."""
    training_layers: list[str]


def read_program(file: BinaryIO) -> ProgramIndex:
    """Raises `OverLimit`, or `DamagedArchive` unless every tensor with data lies within its own record."""
    try:
        return _read(file)
    except KeyError as error:
        raise DamagedArchive(f"it has no {error.args[0]}") from error
    except (*ZIP_ERRORS, TypeError, AttributeError) as error:
        raise DamagedArchive(str(error) or "a record ends early") from error


def _read(file: BinaryIO) -> ProgramIndex:
    size = file.seek(0, os.SEEK_END)
    archive = open_zip(file)
    entries = {entry.filename.split("/", 1)[-1]: entry for entry in archive.infolist() if not entry.is_dir()}
    if not (graph_name := next((name for name in (_GRAPH, FLAT_GRAPH) if name in entries), None)):
        raise NoProgram

    def read(name: str) -> bytes:
        if entries[name].file_size > _MAX_JSON_BYTES:
            raise OverLimit(f"has a {name} over the limit of {_MAX_JSON_BYTES >> 20} MiB")
        return archive.read(entries[name])

    weights = {name: e for name, e in entries.items() if name.startswith(_WEIGHTS) and name not in _TABLES}
    records = locate_records(file, archive, weights, size)
    tensors, meta_tensors, plain = {}, 0, set()
    for table in filter(entries.__contains__, _TABLES):
        for name, payload in json.loads(read(table))["config"].items():
            path, meta = f"{table.rpartition('/')[0]}/{payload['path_name']}", payload["tensor_meta"]
            if meta and meta["device"]["type"] == "meta":
                meta_tensors += 1
            elif not payload["use_pickle"]:
                held, needed = records[path].size, _needed_bytes(meta)
                if held < needed:  # torch would fill an empty record's tensor with zeros, and say nothing.
                    raise ValueError(f"record {path} has {held} of the {needed} bytes of {name}")
                tensors[name] = records[path]
                plain.add(path)
    graph = read(graph_name)  # Scanned, since parsing a large graph would take most of a check's time.
    version = _TORCH_VERSION.search(graph)
    calls = ((space.decode(), name.decode()) for space, name in _OPERATOR.findall(graph))
    return ProgramIndex(
        torch_version=(int(version[1]), int(version[2])) if version else None,
        operators={space: f"{space}::{name}" for space, name in calls},
        weight_bytes=sum(record.size for record in records.values()),
        tensors=tensors,
        meta_tensors=meta_tensors,
        all_plain=plain == records.keys(),
        training_layers=in_exported_graph(graph),
    )


def _needed_bytes(meta: dict[str, Any]) -> int:
    sizes, strides = ([number["as_int"] for number in meta[key]] for key in ("sizes", "strides"))
    span = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    elements = 0 if 0 in sizes else int(meta["storage_offset"]["as_int"] + span + 1)
    return elements * _WIDTHS.get(meta["dtype"], 1)
