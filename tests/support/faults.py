"""Real load faults, each with the kind that it must be given. contributing/testing.md lists them."""

import io
import os
import re
import socket
import subprocess
import zipfile
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tests.support.archives import scaler

MEMORY_LIMIT = 1 << 30


@dataclass(frozen=True)
class Fault:
    what: str
    kind: str
    file: Callable[[Path], object] | None = None
    load: str | None = None
    """The body of a class's `load`."""
    entry: dict = field(default_factory=dict)
    fatal: bool = False

    @property
    def name(self):
        return "_".join(re.findall(r"[a-z0-9]+", self.what.lower()))


def saved(module=None):
    torch.jit.save(module or scaler(2), buffer := io.BytesIO())
    return buffer.getvalue()


def holding(content):
    return lambda path: path.write_bytes(content())


def rezipped(change):
    """A healthy file whose records have passed through `change(name, data)`, which gives None to drop one."""

    def write(path):
        with zipfile.ZipFile(io.BytesIO(saved())) as source, zipfile.ZipFile(path, "w") as target:
            for name in source.namelist():
                if (data := change(name, source.read(name))) is not None:
                    target.writestr(name, data)

    return write


def state_dict(path):
    torch.save(torch.nn.Linear(3, 3).state_dict(), path)


def four_gibibytes(path):
    path.write_bytes(b"raw weights")
    os.truncate(path, 4 << 30)


def private(path):
    state_dict(path)
    path.chmod(0)


HEALTHY = holding(saved)
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 102441032\n"
META = holding(lambda: saved(torch.jit.script(torch.nn.Linear(2, 2, device="meta"))))
VISION = rezipped(lambda name, data: data.replace(b"torch.linear(", b"ops.torchvision.nms("))

FAULTS = [
    Fault("Mistyped key", "config_invalid", HEALTHY, entry={"warmpu": {"shape": [1, 2]}}),
    Fault("Cycle in `uses`", "config_invalid", load="pass", entry={"uses": ["cycle_in_uses"]}),
    Fault("Missing file", "artifact_missing", lambda path: None),
    Fault("Missing side file", "artifact_missing", load="open('vocabulary.txt')"),
    Fault("Empty file", "artifact_corrupt", holding(bytes)),
    Fault("Truncated file", "artifact_corrupt", holding(lambda: saved()[:-200])),
    Fault("Lost record", "artifact_corrupt", rezipped(lambda name, data: None if "/data/" in name else data)),
    Fault("Git LFS pointer", "artifact_corrupt", holding(lambda: LFS)),
    Fault("Saved error page", "artifact_corrupt", holding(lambda: b"<!DOCTYPE html><h1>404 Not Found</h1>")),
    Fault("Wrong digest", "artifact_corrupt", HEALTHY, entry={"sha256": "ab" * 32}),
    Fault("Bad safetensors header", "artifact_corrupt", load="safetensors.torch.load(b'x' * 99)"),
    Fault("A state_dict as TorchScript", "artifact_format", state_dict),
    Fault(
        "TorchScript as a state_dict", "artifact_format", HEALTHY, "torch.load(self.path, weights_only=True)"
    ),
    Fault(
        "Newer format",
        "version_mismatch",
        rezipped(lambda name, data: b"99\n" if name.endswith("/version") else data),
    ),
    Fault("Absent operators", "dependency_missing", VISION),
    Fault("Absent package", "dependency_missing", load="import absent_package"),
    Fault("Absent shared library", "dependency_missing", load="ctypes.CDLL('libabsent.so.1')"),
    Fault(
        "Other layer sizes",
        "weights_mismatch",
        state_dict,
        "Linear(2, 2).load_state_dict(torch.load(self.path))",
    ),
    Fault("Missing keys", "weights_mismatch", load="Linear(2, 2).load_state_dict({})"),
    Fault("Saved with meta tensors", "meta_tensor", META),
    Fault("Copy out of meta", "meta_tensor", load="Linear(2, 2, device='meta').to('cpu')"),
    Fault("Left on meta", "meta_tensor", load="return Linear(2, 2, device='meta')"),
    Fault("Huge allocation", "host_memory", load="torch.empty(1 << 60, dtype=torch.uint8)"),
    Fault("File over the memory limit", "host_memory", four_gibibytes, "bytearray(self.path.read_bytes())"),
    Fault("Absent GPU", "device_unavailable", load="torch.zeros(1, device='cuda:63')"),
    Fault("No process group", "parallelism", load="torch.distributed.init_process_group('gloo')"),
    Fault("Full disk", "disk_full", load="Path(os.environ['FULL_DISK']).write_bytes(bytes(1 << 20))"),
    # The file-system user belongs to one thread, and makes root obey a file's mode.
    Fault("Unreadable file", "permission_denied", private, "libc.setfsuid(65534); self.path.read_bytes()"),
    Fault("Refused download", "download_failed", load="urllib.request.urlopen(os.environ['CLOSED_URL'])"),
    Fault("Hang", "timeout", load="time.sleep(600)", entry={"load_timeout": 1}),
    Fault(
        "Hang with the GIL",
        "timeout",
        load="ctypes.PyDLL(None).sleep(600)",
        entry={"load_timeout": 1},
        fatal=True,
    ),
    Fault("Segfault", "crashed", load="ctypes.string_at(0)", fatal=True),
    Fault("Abort", "crashed", load="os.write(2, b'last words'); os.abort()", fatal=True),
    Fault("SIGKILL", "crashed", load="os.kill(os.getpid(), 9)", fatal=True),
    Fault(
        "Growth past the memory limit", "crashed", load="[torch.ones(1 << 24) for _ in range(64)]", fatal=True
    ),
    Fault("Failed peer", "upstream_failed", load="pass", entry={"uses": ["truncated_file"]}),
    Fault("`sys.exit`", "unknown", load="sys.exit(1)"),
    Fault("A bug", "unknown", load="1 / 0"),
]

IMPORTS = """\
import ctypes, os, sys, time, urllib.request
from pathlib import Path
import safetensors.torch, torch
from torch.nn import Linear
libc = ctypes.CDLL(None)
"""


@contextmanager
def cramped_host(home):
    """The environment of a server whose workers meet these faults, and whether a cgroup limits them."""
    with (
        socket.socket() as closed,
        memory_limit(home / "site") as in_cgroup,
        full_disk(home / "disk") as file,
    ):
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/weights.pt"
        yield (
            {"PYTHONPATH": str(home / "site"), "FULL_DISK": file, "CLOSED_URL": url, "no_proxy": "*"},
            in_cgroup,
        )


@contextmanager
def full_disk(folder):
    """A file on a 64 KiB file system where one may be mounted, and else the kernel's always-full device."""
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        yield "/dev/full"
        return
    try:
        yield str(folder / "cache.bin")
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def memory_limit(site):
    """Limits each worker that has `site` on its PYTHONPATH. Gives whether a cgroup does it, or RLIMIT_AS."""
    group = _child_cgroup()
    if group:
        limit = f"open({str(group / 'cgroup.procs')!r}, 'w').write(str(os.getpid()))"
    else:  # Address space is more than memory: torch's libraries and threads take 2 GiB of it.
        limit = f"resource.setrlimit(resource.RLIMIT_AS, [{MEMORY_LIMIT + (3 << 30)}] * 2)"
    site.mkdir()
    (site / "sitecustomize.py").write_text(
        "import os, resource, sys\n"
        f"if '--sock-type' in sys.orig_argv or 'worker_main' in str(sys.orig_argv):\n    {limit}\n"
    )
    try:
        yield bool(group)
    finally:
        if group:
            group.rmdir()


def _child_cgroup():
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        if controllers not in ("memory", ""):
            continue
        parent = Path("/sys/fs/cgroup", controllers, own.lstrip("/"))
        group = parent / f"loadbay-test-{os.getpid()}"
        with suppress(OSError):
            if (parent / "cgroup.procs").exists():
                group.mkdir()
                with (group / ("memory.limit_in_bytes" if controllers else "memory.max")).open("r+") as file:
                    file.write(str(MEMORY_LIMIT))
                return group
        with suppress(OSError):
            group.rmdir()
    return None
