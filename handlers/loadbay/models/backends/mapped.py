"""Runs a TorchScript module straight from a private mapping of its file.

No weight is read at load, and workers share one copy through the page cache. torch accepts ready-made
storages only from `torch.package`, so the file's code and pickles are handed over in that layout.
"""

import mmap
from io import BytesIO
from typing import Any, BinaryIO
from zipfile import ZipFile

import torch

from loadbay.files.formats.torchscript import Index, Record
from loadbay.host.private import using_private

_PRIVATE_INTERFACES = ("DeserializationStorageContext", "_import_ir_module_from_package", "PyTorchFileReader")


def can_map(device: torch.device) -> bool:
    return device.type == "cpu" and all(hasattr(torch._C, name) for name in _PRIVATE_INTERFACES)


def load_mapped(file: BinaryIO, index: Index) -> Any:
    """The module in `file`. The mapping lasts as long as any of its tensors, and writes stay in memory."""
    native: Any = torch._C
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    with using_private("torch", "torch._C._import_ir_module_from_package"):
        storages = native.DeserializationStorageContext()
        for name in {name for name, _ in index.tensors()}:
            storages.add_storage(name, _bytes_of(mapping, index.records.get(name)))
        package = native.PyTorchFileReader(_as_package(index))
        # A compilation unit of its own keeps this model's classes apart from others of the same name.
        unit = native.CompilationUnit()
        module = native._import_ir_module_from_package(unit, package, storages, torch.device("cpu"), "0")
        return torch.jit._recursive.wrap_cpp_module(module)


def _bytes_of(mapping: mmap.mmap, record: Record | None) -> torch.Tensor:
    if not record or not record.size:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(mapping, dtype=torch.uint8, offset=record.offset, count=record.size)


def _as_package(index: Index) -> BytesIO:
    buffer = BytesIO()
    with ZipFile(buffer, "w") as package:
        package.writestr("model/.data/version", f"{index.version}\n")
        for name, code in index.code.items():
            package.writestr(f"model/.data/ts_code/{name}", code)
        # Both pickles number their storages from 0, and a package has one namespace for them.
        for folder, pickle in index.pickles.items():
            package.writestr(f"model/.data/ts_code/0/{folder}.pkl", pickle.with_key_prefix(f"{folder}/"))
    buffer.seek(0)
    return buffer
