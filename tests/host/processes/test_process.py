"""Real fork servers and their children."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest

from loadbay.host.processes.launcher import Launch, launcher
from loadbay.host.processes.output import MOST_LINES_PER_SECOND
from loadbay.host.processes.process import Process
from tests.support.archives import eventually
from tests.support.children import fork_servers, is_alive

pytestmark = pytest.mark.stops_fork_server

# It leaves its parent, its session and its environment behind.
DAEMON = """
import os, subprocess
reader, writer = os.pipe()
if not os.fork():
    os.setsid()
    os.write(writer, str(subprocess.Popen(["/bin/sleep", "600"], env={}).pid).encode())
    os._exit(0)
result = int(os.read(reader, 20))
"""
KILLED_OWNER = """
import os, sys, time
from loadbay.host.processes.launcher import Launch
from loadbay.host.processes.process import Process

process = Process("model")
process.start(Launch())
daemon = process.call(eval, sys.argv[1], {"code": sys.argv[2]})
print(process.pid, process.call(os.getppid), daemon, flush=True)
process.call(exec, "import ctypes; ctypes.PyDLL(None).sleep(600)", {})
"""


RESULT_OF_CODE = "(exec(code, names := {}), names.get('result'))[1]"


def run(process, code):
    return process.call(eval, RESULT_OF_CODE, {"code": code})


@pytest.fixture(scope="module", autouse=True)
def server_stops():
    yield
    launcher.stop_idle_servers()
    assert not fork_servers()


@pytest.fixture
def start():
    with ExitStack() as processes:

        def started(**launch):
            process = processes.enter_context(Process("model"))
            process.start(Launch(**launch))
            return process

        yield started


def test_a_child_gets_the_environment_of_its_launch_and_its_main_thread(start, tmp_path):
    process = start(variables={"ONLY": "this"}, folder=str(tmp_path))
    seen = "import os, threading\nresult = dict(os.environ), os.getcwd(), threading.current_thread().name"
    assert run(process, seen) == ({"ONLY": "this"}, str(tmp_path), "MainThread")


def test_children_do_not_share_their_random_numbers(start):
    draw = "import random, numpy, torch\nresult = random.random(), numpy.random.rand(), torch.rand(1).item()"
    first, second = (run(start(modules=["numpy.random"]), draw) for _ in range(2))
    assert all(one != other for one, other in zip(first, second, strict=True))


def test_the_fork_server_has_run_nothing_and_imported_nothing_that_touches_cuda(start):
    modules = [
        "loadbay.models.backends.handler.host",
        "loadbay.engine.isolation.model_process",
        "loadbay.cli.trial_load",
    ]
    seen = "import sys\nresult = 'ts.torch_handler.base_handler' in sys.modules"
    assert run(start(modules=modules), seen) is False
    watched = f"""
import torch
def touched(*_): raise SystemExit("CUDA was touched")
for name in ["is_available", "device_count", "init", "_lazy_init", "get_device_capability", "current_device"]:
    setattr(torch.cuda, name, touched)
from loadbay.host.processes.fork_server import import_all
import_all(), import_all({[*modules, "loadbay.models.tuning.onnx_export"]})
"""
    subprocess.run([sys.executable, "-c", watched], check=True)


def test_a_large_library_is_imported_once_and_only_for_those_that_ask(start):
    pytest.importorskip("transformers")
    has_it = "import sys\nresult = 'transformers.modeling_utils' in sys.modules"
    first, second, plain = start(libraries=["transformers"]), start(libraries=["transformers"]), start()
    assert [run(one, has_it) for one in (first, second, plain)] == [True, True, False]
    assert first.call(os.getppid) == second.call(os.getppid) != plain.call(os.getppid)
    server = first.call(os.getppid)
    first.close(), second.close()
    launcher.stop_idle_servers()
    eventually(lambda: not is_alive(server))
    assert is_alive(plain.call(os.getppid))


@pytest.mark.parametrize("ending", ["close", "crash"])
def test_a_daemon_ends_with_the_process_that_started_it_and_no_other(start, ending):
    process, other = start(), start()
    daemon, others = run(process, DAEMON), run(other, DAEMON)
    process.close() if ending == "close" else os.kill(process.pid, signal.SIGSEGV)
    eventually(lambda: not is_alive(daemon))
    assert is_alive(others)


def test_children_outlive_their_fork_server_and_it_is_started_again(start):
    process = start()
    server = process.call(os.getppid)
    os.kill(server, signal.SIGKILL)
    assert start().call(os.getppid) != server
    assert process.call(abs, -1) == 1
    with pytest.raises(EOFError):
        process.call(os.abort)
    assert "Aborted" in process.ending()[1]


@pytest.mark.parametrize("server_dies_first", [False, True])
def test_nothing_outlives_a_killed_owner(server_dies_first):
    command = [sys.executable, "-c", KILLED_OWNER, RESULT_OF_CODE, DAEMON]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as owner:
        try:
            pids = [int(pid) for pid in owner.stdout.readline().split()]
            if server_dies_first:
                os.kill(pids[1], signal.SIGKILL)
                pids += eventually(
                    lambda: {one.pid for one in psutil.Process(owner.pid).children()} - {*pids}
                )
        finally:
            owner.kill()
    assert len(pids) >= 3
    eventually(lambda: not any(map(is_alive, pids)))


def test_a_call_ends_at_its_deadline(start):
    process = start()
    process.deadline = time.monotonic() + 0.1
    with pytest.raises(TimeoutError):
        process.call(time.sleep, 600)


def test_lines_carry_the_name_and_a_flood_loses_no_metric(start, caplog):
    process = start()
    run(process, r"print('hello\u2028[PID]1')")
    run(process, f"for n in range({5 * MOST_LINES_PER_SECOND}): print(n); print('[METRICS]Count:1')")
    eventually(lambda: caplog.text.count("[METRICS]Count:1") == 5 * MOST_LINES_PER_SECOND)
    assert caplog.messages[:2] == ["[model]: hello", "[model]: [PID]1"]
    assert "model prints too much" in caplog.text
