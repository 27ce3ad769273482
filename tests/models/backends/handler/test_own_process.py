"""What a handler's own process gives it, and what ends with that process."""

import os
import sys

import psutil
import pydantic
import pytest
import torch

from loadbay.models.backends.handler.server import installs_requirements
from tests.models.backends.handler.test_environment import wheel
from tests.support.archives import entry_of, eventually, failure_of
from tests.support.children import children, fork_servers, is_alive
from tests.support.configs import read_config
from tests.support.handlers import function, mar

LEDGER = """
    def handle(rows, context):
        for row in rows or ():
            if row["body"] == b"bad":
                raise ValueError("no such account")
            with open(context.model_yaml_config["ledger"], "ab") as ledger:
                ledger.write(row["body"])
        return rows and ["done"] * len(rows)
"""
WITH_HELPER = """
    import os, subprocess

    helper = subprocess.Popen(["sleep", "600"], start_new_session=True)

    def handle(rows, context):
        return rows and [[os.getpid(), helper.pid, os.getcwd()] for _ in rows]
"""
AS_LEFT = """
    import os, signal, sqlite3, threading, torch

    class Handler:
        def initialize(self, context):
            self.database = sqlite3.connect(":memory:")
            signal.signal(signal.SIGALRM, print)
            torch.set_num_threads(3)
            torch.autocast("cpu").__enter__()

        def handle(self, rows, context):
            self.database.execute("select 1")
            product = torch.ones(1, 1, requires_grad=True) @ torch.ones(1, 1)
            main = threading.current_thread() is threading.main_thread()
            threads = torch.get_num_threads()
            return [[main, threads, str(product.dtype), product.requires_grad, os.getenv("SET")]]
"""


@pytest.mark.parametrize("isolate", [True, False])
def test_a_batch_that_raises_fails_whole_and_is_not_run_again(archive, isolate):
    mar(archive.folder, "old", files={"handler.py": LEDGER})
    options = f"{{batchSize: 2, ledger: {archive.folder / 'ledger'}}}"
    archive.config(f"models: {{old: {{path: old.mar, isolate: {isolate}, options: {options}}}}}")
    replies = archive.client().batch([("old", b"good"), ("old", b"bad")])
    assert [(one.status_code, "no such account" in one.text) for one in replies] == [(503, True)] * 2
    assert (archive.folder / "ledger").read_bytes() == b"good"


def test_what_initialize_set_up_stays_and_what_the_workers_models_changed_is_not_seen(archive, monkeypatch):
    monkeypatch.setenv("SET", "at the start")
    mar(archive.folder, "old", files={"handler.py": AS_LEFT})
    archive.classes("os.environ['SET'] = 'by a class'\nclass Sets(Model): pass")
    archive.config("models: {sets: {class: 'mine:Sets'}, old: {path: old.mar, load: lazy}}")
    client = archive.client()
    assert os.environ["SET"] == "by a class"
    for _ in range(2):
        assert client.post("old", b"x").json() == [True, 3, "torch.bfloat16", True, "at the start"]


@pytest.mark.stops_fork_server
def test_eviction_ends_its_process_with_its_helpers_its_folder_and_its_descriptors(archive):
    for name in "ab":
        mar(archive.folder, name, files={"handler.py": WITH_HELPER, "weights.bin": bytes(1 << 20)})
    archive.config("""
        loadbay: {memory_budget: 1500KiB}
        models: {a: {path: a.mar, load: lazy}, b: {path: b.mar, load: lazy}}
    """)
    client, me = archive.client(), psutil.Process()
    pid, helper, folder = client.post("a", b"x").json()
    descriptors = me.num_fds()
    assert [client.post(name, b"x").status_code for name in "ba" * 10] == [200] * 20
    assert (entry_of(client, "a")["evictions"], len(children())) == (10, 1)
    assert not (is_alive(pid) or is_alive(helper) or os.path.exists(folder))  # noqa: PTH110
    eventually(lambda: me.num_fds() <= descriptors)
    client.close()
    assert not fork_servers()


def test_a_first_segfault_or_exit_costs_only_its_own_request(archive):
    ways = "{b'segfault': lambda: ctypes.string_at(0), b'exit': sys.exit}.get(bytes(row['body']), int)()"
    mar(archive.folder, "old", files={"handler.py": "import ctypes, sys\n" + function(ways)})
    archive.scaler("a.pt")
    archive.config("models: {old: {path: old.mar}, a: {path: a.pt}}")
    client = archive.client()
    for way in (b"segfault", b"exit"):
        crashed, beside, after = client.batch([("old", way), ("a", [[1, 1]]), ("old", b"fine")])
        assert (crashed.json()["type"], beside.json(), after.json()) == ("ModelCrashed", [[2, 2]], 0)


def test_a_load_that_fails_is_named_with_its_line_or_its_native_output(archive):
    taken = "import os\nos.write(2, b'ERROR NRT:nrt_allocate_neuron_cores NeuronCore(s) not available\\n')\n"
    mar(archive.folder, "neuron", files={"handler.py": taken + "raise RuntimeError('no')\n" + function("1")})
    mar(archive.folder, "bug", files={"handler.py": "x = 1\n{}['key']\n" + function("1")})
    mar(archive.folder, "hangs", files={"handler.py": "import time\ntime.sleep(600)\n" + function("1")})
    archive.config(
        "models: {neuron: {path: neuron.mar}, bug: {path: bug.mar},"
        " hangs: {path: hangs.mar, load_timeout: 1}}"
    )
    client = archive.client()
    assert "isolate: false" in failure_of(client.post("neuron", b"x"))["hint"]
    assert "handler.py:2" in failure_of(client.post("bug", b"x"))["hint"]
    assert failure_of(client.post("hangs", b"x"))["kind"] == "timeout"
    eventually(lambda: not children())


def test_an_archive_gets_its_own_packages_only_when_it_asks_and_a_failed_install_fails_it_alone(
    archive, monkeypatch
):
    """loadbay itself needs pydantic 2."""
    own = archive.folder / wheel(archive.folder, "pydantic", "1.0", code="VERSION = 'own'")
    monkeypatch.setattr(
        "loadbay.host.processes.launcher._PATH", [str(archive.write("beside.py", "").parent), *sys.path]
    )
    handler = "import importlib.util, pydantic, torch\nassert not importlib.util.find_spec('beside')\n"
    handler += function("[pydantic.VERSION, torch.__file__]")
    for name, wanted in {"old": own.name, "bad": "no-such-package"}.items():
        files = {"handler.py": handler, "r.txt": f"--no-index\n{wanted}", own.name: own.read_bytes()}
        mar(archive.folder, name, files=files, requirements_file="r.txt")
    archive.config("""
        models:
          installs: {path: old.mar, install_requirements: true}
          plain: {path: old.mar}
          bad: {path: bad.mar, install_requirements: true}
    """)
    client = archive.client()
    assert client.post("installs", b"x").json() == ["own", torch.__file__]
    assert client.post("plain", b"x").json() == [pydantic.VERSION, torch.__file__]
    assert failure_of(client.post("bad", b"x"))["kind"] == "dependency_missing"


def test_torchserves_setting_installs_for_each_handler_that_can_have_it(archive, monkeypatch):
    archive.write("h.py", function("1"))
    archive.config("""
        models:
          plain: {handler: h.py}
          declines: {handler: h.py, install_requirements: false}
          shares: {handler: h.py, isolate: false}
    """)
    specs = read_config(archive.folder, "model-config.yaml", lambda _: {}).specs.values()
    assert not any(map(installs_requirements, specs))
    monkeypatch.setenv(
        "TS_CONFIG_FILE", str(archive.write("config.properties", "install_py_dep_per_model=true"))
    )
    assert [spec.name for spec in specs if installs_requirements(spec)] == ["plain"]
