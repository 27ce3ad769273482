"""Serves a folder with `loadbay serve`, on loadbay's own frontend."""

import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.archives import eventually
from tests.support.torchserve import LOAD_TIMEOUT, TIMEOUT, RunningServer


class OwnServer(RunningServer):
    def __init__(self, process, home, key, state_dir):
        self.process, self.state_dir, self._home, self._key = process, state_dir, home, key
        self._server = self
        self.inference, self.management, self.metrics = map(
            self.address, ["inference", "management", "metrics"]
        )
        self.base = f"{self.inference}/predictions/{self._find(r'worker-0 of (.+) has')}"

    def address(self, api):
        return self._find(rf"the {api} API is at (\S+)")

    def authorization(self, api="inference"):
        return {"Authorization": f"Bearer {self._key}"} if self._key else {}

    def log(self):
        file = self._home / "console.log"
        return file.read_text(errors="replace") if file.exists() else ""

    def output(self):
        """What the command has printed."""
        return (self._home / "output.txt").read_text()

    def raise_if_stopped(self):
        assert self.process.poll() is None, self.output() + self.log()[-4000:]

    def restarts(self):
        return self.log().count(" starts again in ")

    def wait(self, until=lambda report: True, seconds=TIMEOUT):
        """As under TorchServe, only a report that some worker has a part in counts."""
        return super().wait(
            lambda report: any(w["models"] for w in report["workers"]) and until(report), seconds
        )

    def wait_until_loaded(self):
        eventually(lambda: "Serving at" in self.output() or self.raise_if_stopped(), LOAD_TIMEOUT)
        return super().wait_until_loaded()

    def _find(self, pattern):
        return eventually(lambda: re.search(pattern, self.log()) or self.raise_if_stopped())[1]


@contextmanager
def serve_own(path, tmp_path, *flags, env=None, key=None, wait=True):
    """On free ports. With `wait`, the block starts once no model is loading."""
    home = Path(tempfile.mkdtemp(prefix=".server-", dir=tmp_path))
    variables = {
        **os.environ,
        "LOADBAY_STATE_DIR": str(home / "state"),
        "LOADBAY_KEY": key or "",
        **(env or {}),
    }
    command = ["loadbay", "serve", path, "--port", "0", "--logs", home, *flags]
    with (home / "output.txt").open("wb") as output:
        process = subprocess.Popen(command, cwd=home, env=variables, stdout=output, stderr=output)
    try:
        server = OwnServer(process, home, key, Path(variables["LOADBAY_STATE_DIR"]))
        if wait:
            eventually(lambda: "Serving at" in server.output() or server.raise_if_stopped(), 420)
        yield server
    finally:
        started = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        process.terminate()
        try:
            process.wait(2)
        except subprocess.TimeoutExpired:
            process.terminate()  # It then gives up the requests in hand.
            process.wait(30)
        psutil.wait_procs(started, 10)
