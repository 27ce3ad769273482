"""What all contenders have in common: settings, a family of processes, and checked traffic."""

import ctypes
import json
import math
import os
import signal
import subprocess
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import requests

from benchmarks import answers
from benchmarks.environments import ROOT
from benchmarks.traffic import Refused, Traffic, drive, drive_at_random
from benchmarks.workloads import Served, onnx_file
from loadbay.cli.ports import LOOPBACK, Ports
from loadbay.cli.programs import environment

KEY = "the-key-of-the-benchmark"
_REQUEST_ID = "0b6f2c1e-7d54-4f0a-9a53-3c8e1d2b7f60"
_START_SECONDS = 600
_PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Settings:
    workers: int = 1  # in all for loadbay, MLServer and Ray Serve, for each model in the others
    threads: int = 1  # torch's, in each worker; with 0, the server decides
    batch: int = 1
    delay: int = 1  # the milliseconds that a batch waits to fill
    dtype: str = "float32"
    optimize: bool = False
    onnx: bool = False  # a peer is handed the models as ONNX files
    fast_queue: bool = True  # LitServe's ZeroMQ transport
    continuous: bool = False  # loadbay's continuousBatching, under which `batch` is the requests it may hold
    own_server: bool = False  # loadbay's own frontend, in place of TorchServe's
    keys: bool = False  # on the own server, a request has an id, and a key with a scope and a rate
    access_log: bool = False  # the own server's
    model_threads: bool = False  # MLServer or Ray Serve runs each model on a thread of its own
    ranks: int = 1  # over which loadbay splits a language model
    replicas: int = 1  # loadbay's processes for an image model
    memory_budget: int = 0  # loadbay's, in bytes
    checkout: str = "."  # the repository whose loadbay the workers import


CONTINUOUS = Settings(threads=0, batch=64, continuous=True)
"""loadbay's mode in which no model waits for another."""
OWN_SERVER = Settings(threads=0, batch=64, own_server=True)


class Contender(ABC):
    is_jvm = False

    def __init__(self, models: list[Served], settings: Settings) -> None:
        self.models, self.settings = models, settings

    @abstractmethod
    def prepare(self, home: Path) -> list:
        """Write the server's files into `home`, and return the command that starts it."""

    @abstractmethod
    def request(self, model: Served, payload) -> bytes: ...

    @abstractmethod
    def is_loaded(self) -> bool:
        """Whether every worker has every model."""

    def parse(self, body: bytes):
        return json.loads(body)

    def remarks(self) -> dict:
        """What the server says of itself, to be kept with the figures."""
        return {}

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {KEY}", "X-Request-ID": _REQUEST_ID} if self.settings.keys else {}

    def python_path(self) -> list[Path]:
        return [ROOT]

    def variables(self, home: Path) -> dict[str, str]:
        """What the server needs in its environment."""
        return {}

    def plain_options(self, model: Served) -> dict:
        """The arguments of `plain.steps`."""
        tuning = {"dtype": self.settings.dtype, "optimize": self.settings.optimize}
        if self.settings.onnx:
            tuning["onnx"] = str(onnx_file(model))
        return {"task": model.task, "folder": str(model.folder), **tuning}

    def get(self, path: str, port: int | None = None) -> requests.Response:
        url = f"http://{LOOPBACK}:{port or self.ports.inference}{path}"
        return requests.get(url, headers=self.headers(), timeout=_START_SECONDS)

    @contextmanager
    def running(self):
        """The block begins once all is loaded. `start_seconds` is the time until every model answered."""
        with tempfile.TemporaryDirectory(prefix="bench-") as home:
            self.ports, self._log = Ports().available(), Path(home, "console.log")
            command = self.prepare(Path(home))
            firsts = [self.request(model, model.inputs[0]) for model in self.models]
            env = self._environment(home) | self.variables(Path(home))
            with self._log.open("wb") as log:
                started = time.perf_counter()
                self._process = subprocess.Popen(
                    command,
                    cwd=home,
                    env=env,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    preexec_fn=_adopt_orphans,
                )
            try:
                for request in firsts:
                    self._wait(lambda request=request: drive(self.ports.inference, [request], 1, 0))
                self.start_seconds = time.perf_counter() - started
                self._wait(self.is_loaded)
                yield self
            finally:
                self._kill()

    def traffic(
        self, seconds: float, clients: int = 8, models: list[Served] | None = None, **pace
    ) -> Traffic:
        """Send every input at least once, and afterwards check every answer. `pace` goes to `drive`."""
        return self._checked(partial(drive, clients=clients, seconds=seconds, **pace), models or self.models)

    def random_traffic(self, seconds: float, rate: float, models: list[Served]) -> Traffic:
        """Send `rate` requests a second at random times, and afterwards check every answer."""
        return self._checked(partial(drive_at_random, rate=rate, seconds=seconds), models)

    def _checked(self, send, models: list[Served]) -> Traffic:
        cases = [(model, index) for model in models for index in range(len(model.inputs))]
        prepared = [self.request(model, model.inputs[index]) for model, index in cases]
        traffic = send(self.ports.inference, prepared)
        for number, (model, index) in enumerate(cases):
            for body in traffic.bodies[number]:
                try:
                    answers.check(self.parse(body), model.expected[index], self.settings.dtype)
                except answers.WrongAnswer as error:
                    raise answers.WrongAnswer(f"{type(self).__name__}, {model.name}: {error}") from None
        return traffic

    @contextmanager
    def busy_with(self, model: Served, clients: int):
        """Keep clients on one model for the length of the block."""
        stop = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            traffic = thread.submit(self.traffic, math.inf, clients, [model], stop=stop)
            try:
                time.sleep(0.2)  # for their first requests to arrive
                yield
            finally:
                stop.set()
            traffic.result()

    def cpu_seconds(self) -> Counter[str]:
        """So far, in the JVM and in Python."""
        spent = Counter[str]()
        for process in self.processes():
            spent["JVM" if process.name() == "java" else "Python"] += sum(process.cpu_times()[:2])
        return spent

    def pss(self, *, with_jvm: bool = True) -> int:
        return self._total(lambda one: one.memory_full_info().pss if with_jvm or one.name() != "java" else 0)

    def descriptors(self) -> int:
        return self._total(psutil.Process.num_fds)

    def processes(self) -> list[psutil.Process]:
        """The launcher and every descendant, in any session. It adopts orphans, but does not reap them."""
        launcher = psutil.Process(self._process.pid)
        found = [launcher]
        for process in launcher.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE or process.ppid() != launcher.pid:
                    found.append(process)
        return found

    def pause(self) -> None:
        """An idle server still polls and compiles, which would take time from the one being measured."""
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def _environment(self, home: str) -> dict[str, str]:
        env, threads = environment(), ["OMP_NUM_THREADS", "MKL_NUM_THREADS"]
        for name in ["TS_CONFIG_FILE", *threads]:
            env.pop(name, None)
        if self.settings.threads:
            env |= dict.fromkeys(threads, str(self.settings.threads))
        env |= {
            "PYTHONPATH": os.pathsep.join(map(str, self.python_path())),
            "TOKENIZERS_PARALLELISM": "false",
        }
        return env | dict.fromkeys(["TMPDIR", "TEMP", "LOG_LOCATION", "METRICS_LOCATION"], home)

    def _kill(self) -> None:
        """Also remove the shared memory and semaphores that Triton and Python would remove at their exit."""
        inodes = set()
        for process in self.processes() if self._process.poll() is None else ():
            with suppress(OSError):
                regions = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
                inodes |= {int(region.split()[4]) for region in regions if " /dev/shm/" in region}
        self._signal(signal.SIGKILL)
        self._process.wait()
        for file in os.scandir("/dev/shm"):
            if file.inode() in inodes:
                Path(file).unlink(missing_ok=True)

    def _total(self, measure) -> int:
        total = 0
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                total += measure(process)
        return total

    def _signal(self, number: int) -> None:
        """A model's process may have left the launcher's group."""
        for process in self.processes() if self._process.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _wait(self, condition) -> None:
        deadline, last = time.monotonic() + _START_SECONDS, None
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                if condition():
                    return
            except (OSError, Refused) as error:
                last = error
                if str(error).startswith("500") or "ModelLoadFailure" in str(error):
                    break
            time.sleep(0.05)
        ending = self._log.read_text(errors="replace")[-3000:]
        raise RuntimeError(f"{type(self).__name__} did not start: {last}\nIts log ends:\n{ending}")


def _adopt_orphans() -> None:
    """So that a process whose parent has ended is still the launcher's descendant."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
