"""Requests that crash, hang or flood, each sent five times beside a neighbour under traffic."""

import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import requests
import yaml

from tests.support.archives import Archive, entry_of, eventually
from tests.support.faults import memory_limit
from tests.support.frontends import FRONTENDS
from tests.support.traffic import traffic


@dataclass(frozen=True)
class Fault:
    name: str
    what: str
    code: str
    kind: str | None
    status: int
    restarts: int


FAULTS = [
    Fault("segfault", "Segfault", "ctypes.string_at(0)", "crashed", 500, 1),
    Fault("abort", "Abort", "os.abort()", "crashed", 500, 1),
    Fault("exit", "`os._exit`", "os._exit(3)", "crashed", 500, 1),
    Fault("kill", "SIGKILL", "os.kill(os.getpid(), 9)", "crashed", 500, 1),
    Fault("memory", "Out-of-memory kill", "[torch.ones(1 << 24) for _ in range(200)]", "crashed", 500, 1),
    Fault("gil", "Hang with the GIL", "ctypes.PyDLL(None).sleep(3600)", "timeout", 504, 1),
    Fault("sleep", "Sleep", "time.sleep(3600)", "timeout", 504, 0),
    Fault("spin", "Spin", "while True: pass", "timeout", 504, 0),
    Fault(
        "dtype", "Changed default dtype", "torch.set_default_dtype(torch.float16)", "config_invalid", 200, 0
    ),
    Fault(
        "flood",
        "Flood of output",
        "for _ in range(50): os.write(1, (b'x' * 99 + b'\\n') * 1000)",
        None,
        200,
        0,
    ),
]
# The frontends under which each is `long`. Any other fault is so under both.
LONG_UNDER = {"segfault": ["loadbay"], "gil": ["torchserve"], "sleep": ["torchserve"]}
NEIGHBOUR = """
    import ctypes

    class Neighbour(Model):
        def inference(self, inputs):
            return [torch.tensor(700.0) ** 2 + one for one in inputs]
"""


def write_archive(folder, fault):
    """The fault's class twice: as `auto`, and as `apart` with `isolate: true`."""
    (archive := Archive(folder)).classes(
        f"{NEIGHBOUR}\n    class Faulty(Model):\n        def inference(self, inputs):\n"
        f"            {fault.code}\n            return inputs\n"
    )
    entry = {"class": "mine:Faulty", "load": "lazy", "timeout": 1 if fault.kind == "timeout" else 100}
    models = {"neighbour": {"class": "mine:Neighbour"}, "auto": entry, "apart": entry | {"isolate": True}}
    top = {"minWorkers": 1, "maxWorkers": 1, "continuousBatching": True, "batchSize": 64, "maxBatchDelay": 1}
    archive.config(yaml.safe_dump({**top, "models": models}))
    return folder


def ask_neighbour(server):
    time.sleep(0.05)
    with suppress(requests.RequestException):
        if (reply := server.post("neighbour", json=[7])).ok:
            return reply.json()[0]
    return None


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(one, id=one.name, marks=pytest.mark.long_under(*LONG_UNDER.get(one.name, FRONTENDS)))
        for one in FAULTS
    ],
)
def test_fault_costs_one_restart_at_most_and_none_when_isolated(frontend, fault, tmp_path):
    with memory_limit(tmp_path / "site") as in_cgroup:
        if fault.name == "memory" and not in_cgroup:
            pytest.skip("The kernel kills for memory only in a cgroup, and none can be made here.")
        env = {"PYTHONPATH": ":".join([str(tmp_path / "site"), str(Path(__file__).parents[2] / "handlers")])}
        with frontend.serve(
            write_archive(tmp_path / "archive", fault), tmp_path, env=env if in_cgroup else None
        ) as server:
            server.wait_until_loaded()
            with traffic(lambda: ask_neighbour(server)) as (answers,):
                server.post("auto", json=[1])
                server.wait(lambda report: report["models"]["auto"].get("isolated") or not fault.kind)
                assert server.restarts() == fault.restarts
                eventually(lambda: any(answers[-1:]))
                since = len(answers)

                def send(name, times):
                    return {server.post(name, json=[1]).status_code for _ in range(times)}

                with ThreadPoolExecutor() as pool:
                    assert list(pool.map(send, ["auto", "apart"], [4, 5])) == [{fault.status}] * 2
            assert server.restarts() == fault.restarts
            assert set(answers) <= {490007, None} and set(answers[since:]) == {490007}
            assert entry_of(server, "neighbour")["state"] == "ready"
            assert not list(server.state_dir.glob("crashed/*"))
            if fault.kind:
                [warning] = entry_of(server, "auto")["failures"]
                assert (warning["kind"], warning["stage"], warning["model"]) == (
                    fault.kind,
                    "inference",
                    "auto",
                )
                assert "auto" in server.get("_ui").text and fault.kind in server.get("_ui").text
                (log := tmp_path / "log").write_text(server.log())
                explained = subprocess.run(
                    ["loadbay", "explain", log], capture_output=True, text=True, check=False
                )
                assert f"{fault.kind}  auto" in explained.stdout
            everyone = server.processes()
        assert psutil.wait_procs(everyone, timeout=30)[1] == []


def test_faults_are_the_ones_in_the_docs():
    page = (Path(__file__).parents[2] / "contributing/testing.md").read_text()
    listed = re.split(r" ?\| ?|, ", page.partition("## The fault matrix\n")[0])
    assert [fault.what for fault in FAULTS if fault.what not in listed] == []
