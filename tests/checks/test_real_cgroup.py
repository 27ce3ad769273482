"""Admission under a kernel's own cgroup v1 limit, where this process may make a group inside its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.entries import config_of

WORKER = """
import mmap, os, pathlib, sys
group, folder = map(pathlib.Path, sys.argv[1:])
(group / "cgroup.procs").write_text(str(os.getpid()))
from tests.support.configs import read_config
from loadbay.checks.plan import Estimate
from loadbay.engine.lifecycle.ledger import Ledger
config = read_config(folder, "model-config.yaml", dict)

def fits(mebibytes):
    return not list(Ledger().shortages(config.specs["net"], Estimate(mebibytes << 20, True), config))

with open(folder / "net.pt", "w+b") as file:
    file.truncate(150 << 20)
    peer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    peer.find(b"x")
    print(fits(150), fits(300))
    private = b"x" * (120 << 20)
    print(fits(150))
"""


@pytest.fixture
def group():
    try:
        [own] = re.findall(r":memory:(.*)", Path("/proc/self/cgroup").read_text())
        child = Path(f"/sys/fs/cgroup/memory{own}/loadbay-test-{os.getpid()}")
        child.mkdir()
    except (OSError, ValueError):
        pytest.skip("needs a writable cgroup v1 memory controller")
    yield child
    child.rmdir()


def test_a_peers_mapping_leaves_room_and_private_memory_does_not(archive, group):
    config_of(archive, net="path: net.pt")
    (group / "memory.limit_in_bytes").write_text(str(256 << 20))
    answers = subprocess.check_output([sys.executable, "-c", WORKER, group, archive.folder], text=True)
    assert answers.split() == ["True", "False", "False"]
