"""Small TorchScript files of every kind, and ways to damage them."""

from zipfile import ZIP_STORED, ZipFile, ZipInfo

import torch
from torch import nn

from loadbay.files.formats.identify import discover
from tests.support.configs import read_config

CPU = torch.device("cpu")


def spec_of(path):
    config = path.parent / "model-config.yaml"
    config.write_text(f"models:\n  net:\n    path: {path.name}\n")
    return read_config(path.parent, config.name, discover).models["net"]


def saved(module, path):
    (module if isinstance(module, torch.jit.ScriptModule) else torch.jit.script(module)).save(str(path))
    return path


def layers():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(), nn.Linear(8, 4))


def aligned_entry(archive, name, misalignment=0):
    entry = ZipInfo(name)
    padding = (misalignment - (archive.start_dir + 30 + len(name) + 4)) % 64
    entry.extra = b"FB" + padding.to_bytes(2, "little") + bytes(padding)
    return entry


def rewritten(path, changes=None, compression=ZIP_STORED, misalignment=0):
    """`changes` maps a record's name to a function of its bytes, which returns None to drop it."""
    with ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with ZipFile(path, "w") as archive:
        for name, data in records.items():
            data = (changes or {}).get(name.partition("/")[2], bytes)(data)
            if data is not None:
                archive.writestr(aligned_entry(archive, name, misalignment), data, compression)
    return path
