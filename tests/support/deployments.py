"""Starts one TorchServe deployment under either `torchserve` or `loadbay serve`."""

import json
import subprocess
import tempfile
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import dedent

import psutil
import requests

from loadbay.cli.ports import LOOPBACK, Ports
from loadbay.cli.programs import environment
from tests.support.archives import eventually

COMMANDS = {"torchserve": ["torchserve"], "loadbay": ["loadbay", "serve"]}
OPEN = ("--disable-token-auth", "--enable-model-api")
TIMEOUT = 120
_QUICK = {
    "vmargs": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    "disable_system_metrics": "true",
    "default_workers_per_model": 1,
}


def write_mar(path, handler, *, name=None, version="1.0", config=None, files=None):
    """`handler` is the source of handler.py, and `config` the text of the archive's YAML file."""
    model = {"modelName": name or path.stem, "modelVersion": version, "handler": "handler.py"}
    files = {"handler.py": dedent(handler), **(files or {})}
    if config is not None:
        model["configFile"], files["config.yaml"] = "config.yaml", config
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"runtime": "python", "model": model}))
        for file, content in files.items():
            archive.writestr(file, content)
    return path


class Deployment:
    """Its `home` is the server's working folder, with config.properties, logs/ and key_file.json."""

    def __init__(self, server, store, tmp_path, properties=None, env=None):
        self.command, self.store = COMMANDS[server], store
        self.home = Path(tempfile.mkdtemp(prefix=f"{server}-", dir=tmp_path))
        # Each server keeps its pid file in the temp folder. A short one leaves room for sockets' paths.
        self._temp = tempfile.TemporaryDirectory(prefix="ts-", ignore_cleanup_errors=True)
        own = {
            "TMPDIR": self._temp.name,
            "TEMP": self._temp.name,
            "LOADBAY_STATE_DIR": str(self.home / "state"),
        }
        self.env = {**environment(), **own, **(env or {})}
        self.ports = ports = Ports().available()
        settings = {**ports.properties(), **_QUICK, **(properties or {})}
        lines = (f"{key}={value}\n" for key, value in settings.items() if value is not None)
        (self.home / "config.properties").write_text("".join(lines))
        self.inference, self.management, self.metrics = (
            settings[f"{api}_address"] for api in ("inference", "management", "metrics")
        )
        self.grpc, self.grpc_management = f"{LOOPBACK}:{ports.grpc}", f"{LOOPBACK}:{ports.grpc_management}"
        self.process = None

    def run(self, *arguments):
        """Run the server's command, and give its exit status."""
        with (self.home / "output.txt").open("ab") as output:
            command = [*self.command, *map(str, arguments)]
            return subprocess.call(
                command, cwd=self.home, env=self.env, stdout=output, stderr=output, timeout=TIMEOUT
            )

    def start(self, *flags, from_snapshot=False):
        starts = self.log().count("Model server started")
        config = () if from_snapshot else ("--ts-config", "config.properties")
        assert self.run("--start", "--model-store", self.store, *config, *flags) == 0, self.log()
        temp = Path(self._temp.name)
        [pid_file] = [*temp.glob(".model_server.pid"), *temp.glob("loadbay-*/server/server.pid")]
        self.process = psutil.Process(int(pid_file.read_text()))

        def has_started():
            assert self.is_running(), self.log()[-4000:]
            return self.log().count("Model server started") > starts

        eventually(has_started, TIMEOUT)

    def is_running(self):
        with suppress(psutil.NoSuchProcess):
            return bool(self.process) and self.process.is_running() and self.process.status() != "zombie"
        return False

    def stop(self):
        if not self.is_running():
            return
        started = [self.process, *self.process.children(recursive=True)]
        try:
            self.run("--stop")
            eventually(lambda: not self.is_running(), 30)
        finally:
            for process in started:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def close(self):
        self.stop()
        self._temp.cleanup()

    def log(self):
        file = self.home / "output.txt"
        return file.read_text(errors="replace") if file.exists() else ""

    def key(self, api):
        return json.loads((self.home / "key_file.json").read_text())[api]["key"]

    def manage(self, method, route, **options):
        return requests.request(method, f"{self.management}/{route}", **{"timeout": TIMEOUT, **options})

    def infer(self, route, method="POST", **options):
        return requests.request(method, f"{self.inference}/{route}", **{"timeout": TIMEOUT, **options})


@contextmanager
def deploy(server, store, tmp_path, *flags, properties=None, env=None):
    """`server` is `torchserve` or `loadbay`. Without flags, it gets those of `OPEN`."""
    deployment = Deployment(server, store, tmp_path, properties, env)
    try:
        deployment.start(*(flags or OPEN))
        yield deployment
    finally:
        deployment.close()
