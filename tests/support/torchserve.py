"""Serves a folder with the real archiver and the real TorchServe."""

import json
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import requests

from loadbay.cli.archiver import pack
from loadbay.cli.ports import LOOPBACK
from loadbay.cli.server import torchserve

TIMEOUT = 120
LOAD_TIMEOUT = 420  # The first load of ranks on a host compiles DeepSpeed's op, beside other tests.
# Tests are short, so the JVM's optimising compiler and the metrics collector only take a core from them.
QUICK_START = {"vmargs": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC", "disable_system_metrics": "true"}


class RunningServer:
    def __init__(self, server):
        self._server = server
        self.base, self.state_dir, self.log = server.base, server.state_dir, server.log
        self.inference = f"http://{LOOPBACK}:{server.ports.inference}"
        self.management = f"http://{LOOPBACK}:{server.ports.management}"
        self.metrics = f"http://{LOOPBACK}:{server.ports.metrics}"
        self.grpc = f"{LOOPBACK}:{server.ports.grpc}"
        self.ports, self.key_file = server.ports, server.key_file

    def key(self, api="inference"):
        return json.loads(self.key_file.read_text())[api]["key"]

    def authorization(self, api="inference"):
        """The header that carries a key, once TorchServe has written one."""
        with suppress(FileNotFoundError, json.JSONDecodeError):
            return {"Authorization": f"Bearer {self.key(api)}"}
        return {}

    def get(self, route, **options):
        return self._request("GET", route, options)

    def post(self, route, **options):
        return self._request("POST", route, options)

    def _request(self, method, route, options):
        url = f"{self.base}/{route.lstrip('/')}" if route else self.base
        return requests.request(method, url, **{"timeout": TIMEOUT, **options})

    def restarts(self):
        return self.log().count("Retry worker: ")

    def processes(self):
        """The JVM and its workers."""
        return psutil.Process(self._server.process.pid).children(recursive=True)

    def wait(self, until=lambda report: True, seconds=TIMEOUT):
        """Return the first report that satisfies `until`."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._server.raise_if_stopped()
            with suppress(requests.ConnectionError, requests.Timeout):
                answer = self.get("_status", timeout=10, headers=self.authorization())
                if "state" in answer.json() and until(answer.json()):
                    return answer.json()
            time.sleep(0.1)
        raise TimeoutError(f"No such report in {seconds} s. The log ends:\n{self.log()[-4000:]}")

    def wait_until_loaded(self):
        """Return the report once no worker is loading."""
        return self.wait(
            lambda report: all(one["state"] != "loading" for one in report["workers"]), LOAD_TIMEOUT
        )


@contextmanager
def serve(folder, tmp_path, name="zoo", *, archive_format="zip-store", **options):
    """Pack `folder`, and serve it as `serve_archive` does."""
    home = Path(tempfile.mkdtemp(prefix=".torchserve-", dir=tmp_path))  # The archiver skips hidden folders.
    archive = pack(Path(folder), home / "store", name, archive_format)
    with serve_archive(archive, tmp_path, name, **options) as server:
        yield server


@contextmanager
def serve_archive(archive, tmp_path, name="zoo", *, properties=None, env=None, wait=True, token_auth=False):
    """Serve on free ports. With `wait`, the block starts once `_status` answers."""
    home = Path(tempfile.mkdtemp(prefix=".torchserve-", dir=tmp_path))
    properties = {**QUICK_START, "default_workers_per_model": 1, **(properties or {})}
    env = {"LOADBAY_STATE_DIR": str(home / "state"), **(env or {})}
    with torchserve(
        archive, name, home / "logs", properties=properties, env=env, token_auth=token_auth
    ) as started:
        server = RunningServer(started)
        if wait:
            server.wait()
        yield server
