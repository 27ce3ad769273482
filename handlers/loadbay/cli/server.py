"""Runs the stock `torchserve` on loopback, and leaves no process behind."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from loadbay.cli.archiver import VERSION
from loadbay.cli.ports import LOOPBACK, Ports
from loadbay.cli.programs import Announce, ToolError, environment
from loadbay.host.processes import reaper
from loadbay.host.state_dir import default_state_dir

# torchrun's stores listen on every interface, whatever their endpoint, so its ranks meet in a file instead.
_RANKS_WITHOUT_PORTS = {
    "PET_STANDALONE": "1",
    "PET_RDZV_CONF": "store_type=file",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}


@dataclass(frozen=True)
class Server:
    """A TorchServe that has been started, and may not be listening yet."""

    name: str
    ports: Ports
    state_dir: Path
    log_file: Path
    key_file: Path
    process: subprocess.Popen[bytes]

    @property
    def base(self) -> str:
        return f"http://{LOOPBACK}:{self.ports.inference}/predictions/{self.name}/{VERSION}"

    def log(self) -> str:
        """All that TorchServe and its workers have printed."""
        return self.log_file.read_text(encoding="utf-8", errors="replace")

    def raise_if_stopped(self) -> None:
        if self.process.poll() is not None:
            ending = "\n".join(self.log().splitlines()[-20:])
            raise ToolError(f"TorchServe has stopped. Its log ends:\n{ending}")


@contextmanager
def torchserve(
    archive: Path,
    name: str,
    logs: Path,
    *,
    ports: Ports | None = None,
    properties: Mapping[str, object] | None = None,
    env: Mapping[str, str] | None = None,
    announce: Announce | None = None,
    token_auth: bool = False,
) -> Iterator[Server]:
    """Serve `archive` as `name` until the block ends. Only this host can connect."""
    require_java()
    ports = (ports or Ports()).available()
    logs = logs.resolve()
    logs.mkdir(parents=True, exist_ok=True)
    # Not under `logs`: the workers' sockets go here, and a socket's path is limited to about 100 bytes.
    with tempfile.TemporaryDirectory(prefix="loadbay-") as scratch:
        settings = Path(scratch, "config.properties")
        values = {**(properties or {}), **ports.properties()}
        settings.write_text("".join(f"{key}={value}\n" for key, value in values.items()))
        command = ["torchserve", "--start", "--models", f"{name}={archive.name}"]
        command += ["--model-store", str(archive.parent.resolve()), "--ts-config", str(settings)]
        command.append("--no-config-snapshots")
        if not token_auth:
            command.append("--disable-token-auth")
        command.append("--foreground")
        variables = {
            **environment(),
            **_RANKS_WITHOUT_PORTS,
            "TMPDIR": scratch,
            "TEMP": scratch,
            **(env or {}),
        }
        variables |= {"LOG_LOCATION": str(logs), "METRICS_LOCATION": str(logs)}
        variables.pop("TS_CONFIG_FILE", None)  # It would win over --ts-config, and so over loopback.
        # Chosen here, since under their own TMPDIR `status --local` would not find the workers.
        state_dir = Path(variables.setdefault("LOADBAY_STATE_DIR", str(default_state_dir())))
        if announce:
            announce(command)
        with (logs / "console.log").open("wb") as log:
            process = subprocess.Popen(
                command,
                cwd=scratch,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        with process, _reaped(process, scratch):
            yield Server(
                name, ports, state_dir, logs / "console.log", Path(scratch, "key_file.json"), process
            )


def require_java() -> None:
    """Raise unless TorchServe will find Java. Without it, TorchServe prints a message and exits with 0."""
    home = os.environ.get("JAVA_HOME")
    if not shutil.which(f"{home}/bin/java" if home else "java"):
        place = f"JAVA_HOME is {home}, which has no bin/java" if home else "there is no `java` on PATH"
        raise ToolError(
            f"TorchServe needs Java 17, and {place}. Install it (`apt-get install openjdk-17-jre-headless`, "
            "`dnf install java-17-openjdk-headless` or `brew install openjdk@17`), or set JAVA_HOME."
        )


@contextmanager
def _reaped(launcher: subprocess.Popen[bytes], scratch: str) -> Iterator[None]:
    """Another process stops the server, so that it is stopped even if this one is killed."""
    command = [sys.executable, reaper.__file__, str(launcher.pid), scratch]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield
        finally:
            process.communicate(b"stop")
