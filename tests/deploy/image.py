"""Follows the Dockerfile without Docker: in a temp folder, as a non-root user, with the image's variables."""

import json
import os
import pwd
import re
import shlex
import shutil
import subprocess
import sysconfig
from contextlib import contextmanager, suppress
from importlib.metadata import distributions
from pathlib import Path

import psutil
from packaging.utils import canonicalize_name

from loadbay.cli.ports import Ports
from tests.deploy.dockerfile import PINS, ROOT, last, stages, variables
from tests.support.archives import eventually

SYSTEM_PATH = "/usr/bin:/bin"
CUDA = re.compile("nvidia-.*|cuda-.*|triton")  # A CUDA torch pins these itself.
# How this machine reaches a package index and the model hub.
NETWORK = {
    name: value for name, value in os.environ.items() if re.match("PIP_|HF_HUB_|SSL_|.*_proxy$", name, re.I)
}
NOBODY = pwd.getpwnam("nobody")
AS_USER = {"user": NOBODY.pw_uid, "group": NOBODY.pw_gid, "extra_groups": []} if os.geteuid() == 0 else {}


class Image:
    def __init__(self, root):
        self.root = root
        self.env = {name: self._inside(value) for name, value in variables("server").items()}
        self.env["TMPDIR"] = str(root / "tmp")
        self.home = Path(self.env["HOME"])
        self.store, self.cache = self.home / "model_store", self.home / ".cache"
        self.run_dir = root / "tmp/torchserve"
        self._choose_ports()

    def _choose_ports(self):
        """No network namespace hides the image's own addresses here."""
        self.ports = Ports().available()
        self.env |= {f"TS_{key.upper()}": str(value) for key, value in self.ports.properties().items()}

    def _inside(self, text):
        return re.sub(r"(?<![\w/.])(?=/(src|opt|home|tmp)/)", str(self.root), text)

    def build(self):
        """All but the steps that need root. Only the volumes and /tmp are left writable."""
        self._seed(self.root / "opt/venv")
        for name, text in stages()["build"] + stages()["server"]:
            if name == "COPY" and "--from" not in text:
                self._copy(*(word for word in text.split() if not word.startswith("--")))
            elif name == "RUN" and not re.search("install-system|apt-get", text):
                hand_over(self.root)
                env = {"PATH": SYSTEM_PATH, "TMPDIR": self.env["TMPDIR"], **NETWORK}
                done = self._run(shlex.split(self._inside(text)), env, self.root)
                assert done.returncode == 0, done.stdout + done.stderr
        shutil.rmtree(self.root / "src")
        for folder, _, _ in os.walk(self.root / "opt"):
            os.chown(folder, os.getuid(), os.getgid())
        for volume in (self.store, self.cache):
            volume.mkdir(parents=True)
            hand_over(volume)

    def _copy(self, *words):
        *sources, target = words
        for source in sources:
            place = Path(self._inside(target), Path(source).name if target.endswith("/") else "")
            place.parent.mkdir(parents=True, exist_ok=True)
            if (ROOT / source).is_dir():
                shutil.copytree(
                    ROOT / source, place, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
                )
            else:
                shutil.copy(ROOT / source, place)

    def _seed(self, venv):
        """Links the pinned packages that the tests have too, so that pip fetches only the others."""
        (self.root / "tmp").mkdir()
        site = Path(sysconfig.get_path("purelib", "venv", {"base": venv}))
        for package in distributions(path=[sysconfig.get_path("purelib")]):
            name = canonicalize_name(package.name)
            if PINS.get(name) != package.version.partition("+")[0] and not CUDA.fullmatch(name):
                continue
            for file in package.files:
                source, target = os.path.normpath(file.locate()), Path(os.path.normpath(site / file))
                target.parent.mkdir(parents=True, exist_ok=True)
                if target.parent == venv / "bin":
                    shebang = f"#!{venv}/bin/python".encode()
                    target.write_bytes(re.sub(rb"\A#!.*python.*", shebang, Path(source).read_bytes()))
                    target.chmod(0o755)
                else:
                    with suppress(FileNotFoundError):  # bytecode that was never written
                        link(source, target)

    def _run(self, command, env, cwd):
        return subprocess.run(
            command, env=env, cwd=cwd, capture_output=True, text=True, timeout=600, **AS_USER
        )

    def run(self, *command, **env):
        """As `docker exec` would."""
        return self._run(command, self.env | env, self.home)

    def key(self, *flags):
        return self.run("key", *flags).stdout.strip()

    def jvm(self):
        return psutil.Process(int((self.run_dir / ".model_server.pid").read_text()))

    def processes(self):
        found = psutil.process_iter(["environ"])
        return [one for one in found if (one.info["environ"] or {}).get("HOME") == str(self.home)]

    @contextmanager
    def started(self, command, **env):
        """As `docker run` would, but on free loopback ports. The block starts once it is healthy."""
        self._choose_ports()
        log = self.root / "container.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*json.loads(last("server", "ENTRYPOINT")), *command],
                env=self.env | env,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                **AS_USER,
            )

        def is_up():
            assert process.poll() is None, log.read_text()
            return "Model server started" in log.read_text() and self.is_healthy()

        try:
            eventually(is_up, 600)
            yield process
        finally:
            for one in self.processes():
                with suppress(psutil.NoSuchProcess):
                    one.kill()
            process.wait()
            eventually(lambda: not self.processes())

    def is_healthy(self):
        return self.run(*json.loads(last("server", "HEALTHCHECK").partition("CMD")[2])).returncode == 0


def link(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


def hand_over(tree):
    """Folders only: the files may be hard links to others' files."""
    if AS_USER:
        for folder, _, _ in os.walk(tree):
            os.chown(folder, NOBODY.pw_uid, NOBODY.pw_gid)
