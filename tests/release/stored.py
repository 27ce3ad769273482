"""Writes what release 0.1.0 (commit 55ed720) stored, without any of loadbay's own code.

Users have such files on disk. When a test that uses one fails, change loadbay and not this file.
The multi_handler.py beside it is that release's, byte for byte.
"""

import io
import json
import tarfile
import zipfile
from pathlib import Path


def write_archive(folder, path):
    """Pack `folder` as `path`, which is NAME.mar or NAME.tar.gz."""
    name = path.name.partition(".")[0]
    manifest = {
        "createdOn": "01/12/2026 12:00:00",
        "runtime": "python",
        "model": {
            "modelName": name,
            "handler": "multi_handler.py",
            "modelVersion": "1.0",
            "configFile": "model-config.yaml",
        },
        "archiverVersion": "0.12.0",
    }
    members = {str(f.relative_to(folder)): f.read_bytes() for f in sorted(folder.rglob("*")) if f.is_file()}
    members["multi_handler.py"] = Path(__file__).with_name("multi_handler.py").read_bytes()
    members["MAR-INF/MANIFEST.json"] = json.dumps(manifest, indent=2).encode()
    if path.suffix == ".mar":
        with zipfile.ZipFile(path, "w") as packed:
            for member, content in members.items():
                packed.writestr(member, content)
    else:
        with tarfile.open(path, "w:gz") as packed:
            for member, content in members.items():
                header = tarfile.TarInfo(f"{name}/{member}")
                header.size = len(content)
                packed.addfile(header, io.BytesIO(content))
    return path
