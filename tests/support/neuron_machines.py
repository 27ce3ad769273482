"""The machine that the Neuron tests run on: a stand-in, or under scripts/test-neuron this very host."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from loadbay.host.neuron import inventory

HARDWARE = os.environ.get("LOADBAY_TEST_NEURON") == "hardware"
EXAMPLE = Path(__file__).parents[2] / "configs/neuron"
STANDIN = Path(__file__).with_name("neuron_standin")

standin_only = pytest.mark.skipif(HARDWARE, reason="a real runtime cannot be made to fail in this way")


def add_device(root, number=0, family="Inf1", cores=4):
    """What the driver shows of one device."""
    (root / "dev").mkdir(parents=True, exist_ok=True)
    (root / f"dev/neuron{number}").touch()
    device = root / f"sys/devices/virtual/neuron_device/neuron{number}"
    files = {"info/architecture/instance_type": family}
    for core in range(cores):
        files |= {f"neuron_core{core}/stats/memory_usage/{pool}_mem/total": 0 for pool in ("host", "device")}
    for name, value in files.items():
        (device / name).parent.mkdir(parents=True, exist_ok=True)
        (device / name).write_text(f"{value}\n")
    return device


class Machine:
    def __init__(self, root, family="inf1", devices=(0,)):
        """A container is given some of its host's `devices`."""
        self.root, self.env = root, {}
        if HARDWARE:
            self.cores = inventory().cores
            self.package = "torch_neuron" if inventory().family == "inf1" else "torch_neuronx"
            return
        each, self.package = (4, "torch_neuron") if family == "inf1" else (2, "torch_neuronx")
        self._numbers = [device * each + core for device in devices for core in range(each)]
        self.cores = len(self._numbers)
        for device in devices:
            add_device(root, device, family.title(), each)
        (root / "proc").symlink_to("/proc")
        (root / "ledger.json").write_text("{}")
        self.set()
        folders = [str(STANDIN / "common"), str(STANDIN / family), os.environ.get("PYTHONPATH")]
        path = os.pathsep.join(filter(None, folders))
        self.env = {"STANDIN_MACHINE": str(root), "PYTHONPATH": path}

    def set(self, host_pages=16, device_bytes=8 << 30, abort=False, syslog=False):
        """The stand-in's pools, whether busy cores abort, and whether its lines are diverted."""
        pools = {"cores": self._numbers, "host_pages": host_pages, "device_bytes": device_bytes}
        (self.root / "draft").write_text(json.dumps({**pools, "abort": abort, "syslog": syslog}))
        (self.root / "draft").replace(self.root / "settings.json")

    def ledger(self):
        return list(json.loads((self.root / "ledger.json").read_text()).values())

    def compile(self, folder):
        shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns("*.pt"))
        subprocess.run(
            [sys.executable, "compile_models.py"], cwd=folder, env=os.environ | self.env, check=True
        )
        return folder

    @contextmanager
    def occupied(self, model):
        """Another process holds every core."""
        code = f"import sys, torch, {self.package}; model = torch.jit.load(sys.argv[1])"
        code += "; print('held'); sys.stdin.read()"
        command, env = [sys.executable, "-u", "-c", code, model], os.environ | self.env
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            assert b"held\n" in holder.stdout
            yield
