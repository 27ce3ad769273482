"""The limits that control groups, v1 or v2, put on this process."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from loadbay.host.system_files import read_or_empty

SELF = Path("/proc/self")
# The files of the limit and the usage, and the prefix of the statistics that include child groups.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
# v1 writes "no limit" as a number near 2**63.
_UNLIMITED = 1 << 60
_OCTAL = re.compile(r"\\([0-7]{3})")


@dataclass(frozen=True)
class Limit:
    bytes: int
    free: int


def memory_limits(process: Path = SELF) -> Iterator[Limit]:
    """Each enclosing group's memory limit. Page cache counts as free, since it is reclaimed."""
    for group in _groups("memory", process):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            own = read_or_empty(group / limit_file)
            if not own.isdecimal():
                continue
            stats = {
                key: int(n) for key, n in re.findall(r"(\w+) (\d+)", read_or_empty(group / "memory.stat"))
            }
            # In a container, v1 shows the limit of a parent that is not mounted only here.
            limit = min(int(own), stats.get("hierarchical_memory_limit", _UNLIMITED))
            if limit < _UNLIMITED:
                cache = stats.get(f"{prefix}active_file", 0) + stats.get(f"{prefix}inactive_file", 0)
                used = max(0, int(read_or_empty(group / usage_file) or 0) - cache)
                yield Limit(limit, max(0, limit - used))


def cpu_limits(process: Path = SELF) -> Iterator[int]:
    """Each enclosing group's quota, rounded up to whole CPUs as Java rounds it."""
    for group in _groups("cpu", process):
        v1 = (group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        text = read_or_empty(group / "cpu.max") or " ".join(map(read_or_empty, v1))
        if quota := re.match(r"(\d+)\s+(\d+)", text):
            yield math.ceil(int(quota[1]) / int(quota[2]))


def in_memory(device: int, process: Path = SELF) -> bool:
    """Whether this device is a tmpfs, whose files already count as used memory."""
    number = f"{os.major(device)}:{os.minor(device)}"
    return any(fields[2] == number and fields[-3] == "tmpfs" for fields in _mounts(process))


def _groups(controller: str, process: Path) -> Iterator[Path]:
    """The folders of this process's group and of its parents, as far up as they are mounted."""
    lines = re.findall(r"^\d+:([^:]*):(.*)$", read_or_empty(process / "cgroup"), re.M)
    paths = {name: PurePosixPath(path) for names, path in lines for name in names.split(",")}
    for _, _, _, root, mount, *_, kind, _, options in _mounts(process):
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            path = paths.get("" if kind == "cgroup2" else controller, PurePosixPath())
            inner = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount, folder) for folder in (inner, *inner.parents))


def _mounts(process: Path) -> Iterator[list[str]]:
    for line in read_or_empty(process / "mountinfo").splitlines():
        yield [_OCTAL.sub(lambda code: chr(int(code[1], 8)), field) for field in line.split(" ")]
